//! Reads masks, biases and tables into a score program's registers.

use bytemuck::{Pod, cast};
use half::{bf16, f16};
use rapt_core::{DType, saturate};

use crate::isa::{Isa, Vector};
use crate::tensor::{Element, Row, Tensor};

/// How many queries ahead a mask or a bias is fetched: one of the forward pass's bands.
const PREFETCH_QUERIES: usize = 12;

/// The index along each axis of a table, for each lane. An axis whose lanes agree may have just one.
pub(crate) type Indices<'a> = [&'a [i32]; 4];

/// One lane's index. It is still to be clamped from above.
#[inline(always)]
pub(crate) fn index_of(indices: &[i32], lane: usize) -> usize {
    indices[lane.min(indices.len() - 1)].max(0) as usize
}

/// The element at `index` of a tensor of floats.
pub(crate) fn float(tensor: Tensor, index: [usize; 4]) -> f32 {
    let (index, mut result) = (index.map(|n| [n as i32]), [0.0]);
    gather(tensor, index.each_ref().map(|n| &n[..]), &mut result);
    result[0]
}

/// Reads an element for each lane. Integers keep their bits.
#[inline(never)]
pub(super) fn gather(table: Tensor, indices: Indices, results: &mut [f32]) {
    match table.dtype() {
        DType::F16 => gather_as(table, indices, results, f16::to_f32),
        DType::BF16 => gather_as(table, indices, results, bf16::to_f32),
        DType::F32 | DType::I32 => gather_as(table, indices, results, |word: f32| word),
        DType::F64 => gather_as(table, indices, results, saturate),
        DType::Bool => gather_as(table, indices, results, |byte: u8| byte.into()),
        DType::I64 => {
            gather_as(table, indices, results, |n: i64| cast(n.clamp(i32::MIN.into(), i32::MAX.into()) as i32))
        }
    }
}

#[inline(always)]
fn gather_as<T: Pod>(table: Tensor, [outer @ .., columns]: Indices, results: &mut [f32], each: impl Fn(T) -> f32) {
    let row_of = |lane| table.row::<T>(outer.map(|indices| index_of(indices, lane)));
    let shared = outer.iter().all(|indices| indices.len() == 1).then(|| row_of(0));
    for (lane, result) in results.iter_mut().enumerate() {
        *result = each(shared.unwrap_or_else(|| row_of(lane)).get(index_of(columns, lane)));
    }
}

/// Reads the entries of a run of scores, the first of which is at (sequence, head, query, key).
#[inline(always)]
pub(super) fn load<I: Isa>(isa: I, tensor: Tensor, at @ [.., key]: [usize; 4], results: &mut [Vector<I>]) {
    let floats = bytemuck::cast_slice_mut(results);
    let len = floats.len();
    match tensor.dtype() {
        DType::F16 => load_halves(isa, fetch(isa, tensor, at, len), key, results, f16::to_f32),
        DType::BF16 => load_halves(isa, fetch(isa, tensor, at, len), key, results, bf16::to_f32),
        DType::F32 => fetch(isa, tensor, at, len).convert(key, floats, |float: f32| float),
        DType::F64 => fetch(isa, tensor, at, len).convert(key, floats, saturate),
        DType::Bool => fetch(isa, tensor, at, len).convert(key, floats, |byte: u8| byte.into()),
        DType::I32 => fetch(isa, tensor, at, len).convert(key, floats, |integer: i32| integer as f32),
        DType::I64 => fetch(isa, tensor, at, len).convert(key, floats, |integer: i64| integer as f32),
    }
}

/// The query's row. Also starts fetching `len` keys of a row that the next band will want.
#[inline(always)]
fn fetch<T: Pod>(isa: impl Isa, tensor: Tensor, [sequence, head, query, key]: [usize; 4], len: usize) -> Row<T> {
    tensor.row::<T>([sequence, head, query + PREFETCH_QUERIES]).prefetch(isa, key..key + len);
    tensor.row([sequence, head, query])
}

#[inline(always)]
fn load_halves<I: Isa, E: Element>(
    isa: I,
    row: Row<E>,
    key: usize,
    results: &mut [Vector<I>],
    each: impl Fn(E) -> f32,
) {
    let whole = row.run_from(key).min(results.len() * I::LANES) / I::LANES;
    let (inside, rest) = results.split_at_mut(whole);
    for (index, result) in inside.iter_mut().enumerate() {
        *result = row.floats(isa, key + index * I::LANES);
    }
    row.convert(key + whole * I::LANES, bytemuck::cast_slice_mut(rest), each);
}
