//! A launch's arguments, as the driver takes them.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;
use rapt_ptx::device::{Argument, DeviceError, Swizzle, TensorMap};

use super::check;

type Result<T> = std::result::Result<T, DeviceError>;

/// Buffers that one launch leaves to the next, which encodes only the tensor maps that differ.
#[derive(Default)]
pub struct Encoded {
    maps: Vec<(TensorMap, sys::CUtensorMap)>,
    pointers: Vec<*mut c_void>,
}

impl Encoded {
    /// The address of each argument's value. They are valid until `self` or `arguments` changes.
    pub fn pointers_to(&mut self, arguments: &[Argument]) -> Result<&mut [*mut c_void]> {
        let maps = arguments.iter().filter_map(|argument| match argument {
            Argument::TensorMap(map) => Some(map),
            Argument::Scalar(_) => None,
        });
        for (index, map) in maps.enumerate() {
            match self.maps.get_mut(index) {
                Some((known, _)) if known == map => {}
                Some(stale) => *stale = (*map, encode(map)?),
                None => self.maps.push((*map, encode(map)?)),
            }
        }
        let mut maps = self.maps.iter_mut();
        self.pointers.clear();
        self.pointers.extend(arguments.iter().map(|argument| match argument {
            // The driver reads a parameter's own size, which on a little-endian host is the low bytes.
            Argument::Scalar(bits) => ptr::from_ref(bits).cast_mut().cast::<c_void>(),
            Argument::TensorMap(_) => ptr::from_mut(&mut maps.next().expect("every map was encoded").1).cast(),
        }));
        Ok(&mut self.pointers)
    }
}

fn encode(map: &TensorMap) -> Result<sys::CUtensorMap> {
    use sys::{CUtensorMapDataType as Element, CUtensorMapL2promotion as Fetch, CUtensorMapSwizzle as Pattern};
    let element = match map.element_bytes {
        1 => Element::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => Element::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => Element::CU_TENSOR_MAP_DATA_TYPE_UINT32,
    };
    let swizzle = match map.swizzle {
        Swizzle::B32 => Pattern::CU_TENSOR_MAP_SWIZZLE_32B,
        Swizzle::B64 => Pattern::CU_TENSOR_MAP_SWIZZLE_64B,
        Swizzle::B128 => Pattern::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: every array has the length that rank 5 requires; the address is only recorded.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut encoded,
            element,
            5,
            map.address as *mut c_void,
            map.shape.as_ptr(),
            map.strides.as_ptr(),
            map.tile.as_ptr(),
            [1; 5].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            if map.fetches_wide {
                Fetch::CU_TENSOR_MAP_L2_PROMOTION_L2_256B
            } else {
                Fetch::CU_TENSOR_MAP_L2_PROMOTION_L2_128B
            },
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    check(status, "describe a tensor").map(|()| encoded)
}
