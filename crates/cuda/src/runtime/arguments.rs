//! A launch's arguments, as the driver takes them.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;
use rapt_ptx::device::{Argument, DeviceError, Swizzle, TensorMap};

use super::check;

type Result<T> = std::result::Result<T, DeviceError>;

/// The values of a launch's arguments, with its tensor maps encoded.
pub struct Encoded {
    /// Into the two buffers below, which never change.
    pointers: Box<[*mut c_void]>,
    _scalars: Vec<u64>,
    _maps: Vec<sys::CUtensorMap>,
}

impl Encoded {
    pub fn new(arguments: &[Argument]) -> Result<Self> {
        let (mut scalars, mut maps) = (Vec::with_capacity(arguments.len()), Vec::new());
        for argument in arguments {
            match argument {
                Argument::Scalar(bits) => scalars.push(*bits),
                Argument::TensorMap(map) => maps.push(encode(map)?),
            }
        }
        // The driver reads a parameter's own size, which on a little-endian host is the low bytes.
        let (mut scalar, mut map) = (scalars.iter_mut(), maps.iter_mut());
        let pointers = arguments.iter().filter_map(|argument| match argument {
            Argument::Scalar(_) => scalar.next().map(|bits| ptr::from_mut(bits).cast()),
            Argument::TensorMap(_) => map.next().map(|map| ptr::from_mut(map).cast()),
        });
        Ok(Self { pointers: pointers.collect(), _scalars: scalars, _maps: maps })
    }

    /// The address of each argument's value.
    pub fn pointers(&mut self) -> *mut *mut c_void {
        self.pointers.as_mut_ptr()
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
