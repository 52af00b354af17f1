//! Which tensor maps the driver accepts, and which bytes a copy through one moves.

use std::ops::Range;

use rapt_ptx::device::TensorMap;

use crate::fault::{Result, ensure};

pub type Coordinates = [i32; 5];

/// The rules of `cuTensorMapEncodeTiled`, with rows that fill the swizzle's span.
pub fn check(map: &TensorMap) -> Result {
    let rules = [
        (matches!(map.element_bytes, 1 | 2 | 4 | 8), "elements have 1, 2, 4 or 8 bytes"),
        (map.address.is_multiple_of(16), "the address is a multiple of 16"),
        (map.strides.iter().all(|stride| stride.is_multiple_of(16)), "strides are multiples of 16"),
        (map.strides.iter().all(|&stride| stride < 1 << 40), "strides are below 2^40"),
        (map.shape.iter().all(|size| (1..=1 << 32).contains(size)), "axes have 1 to 2^32 elements"),
        (map.tile.iter().all(|size| (1..=256).contains(size)), "a tile has 1 to 256 elements along each axis"),
        (
            map.tile[0].checked_mul(map.element_bytes) == Some(map.swizzle as u32),
            "a tile's rows are as long as the swizzle",
        ),
    ];
    for (holds, rule) in rules {
        ensure!(holds, Invalid, "a tensor map breaks the rule that {rule}: {map:?}");
    }
    Ok(())
}

/// The part of one row of a tile that lies inside the tensor.
pub struct Row {
    /// Which of the row's bytes; empty if none.
    pub inside: Range<usize>,
    /// The global address of the first of them.
    pub address: u64,
}

/// The rows of the tile at `corner`, in the order in which shared memory holds them.
pub fn rows(map: &TensorMap, corner: Coordinates) -> impl Iterator<Item = Row> {
    let (left, element) = (i64::from(corner[0]), i64::from(map.element_bytes));
    let byte_of = |column: i64| (column - left).clamp(0, map.tile[0].into()) * element;
    let (start, end) = (byte_of(0), byte_of(map.shape[0] as i64));
    let count: u64 = map.tile[1..].iter().map(|&size| u64::from(size)).product();
    (0..count).map(move |mut index| {
        let mut address = map.address.wrapping_add_signed(left * element + start);
        for (axis, stride) in (1..).zip(map.strides) {
            let size = u64::from(map.tile[axis]);
            let position = (index % size).wrapping_add_signed(corner[axis].into());
            if position >= map.shape[axis] {
                return Row { inside: 0..0, address };
            }
            address = address.wrapping_add(position.wrapping_mul(stride));
            index /= size;
        }
        Row { inside: start as usize..end as usize, address }
    })
}
