//! A Python tensor as an operand.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rapt_attn::Operand::{Bias, Cos, K, KNew, Lse, Mask, Out, Q, Qv, Seed, Sin, Stats, Status, V, VNew};
use rapt_attn::{DType, Operand, TensorSpec};

use crate::error::raise;
use crate::memory::{Memory, attribute};

#[inline]
pub fn spec(operand: Operand, object: &Bound<PyAny>, memory: &Memory) -> PyResult<TensorSpec> {
    let (shape, strides) = (bytemuck::cast_slice(memory.shape), bytemuck::cast_slice(memory.strides));
    let is_aligned = memory.address.is_multiple_of(TensorSpec::ALIGNMENT);
    TensorSpec::new(operand, dtype(operand, object, memory.dtype)?, shape, strides, is_aligned).map_err(raise)
}

/// Whether the tensor has `spec`'s dtype, shape and strides. An empty tensor's strides mean nothing.
#[inline]
pub fn is_like(spec: &TensorSpec, operand: Operand, object: &Bound<PyAny>, memory: &Memory) -> PyResult<bool> {
    let (shape, mut strides) = (spec.shape(), spec.strides().iter().zip(memory.strides));
    let is_axis_like = |(&size, (&own, &found)): (&usize, (&isize, &i64))| size < 2 || own as i64 == found;
    Ok(bytemuck::cast_slice::<_, usize>(memory.shape) == shape
        && (shape.iter().zip(&mut strides).all(is_axis_like) || shape.contains(&0))
        && dtype(operand, object, memory.dtype)? == spec.dtype())
}

#[inline]
fn dtype(operand: Operand, object: &Bound<PyAny>, dtype: DLDataType) -> PyResult<DType> {
    Ok(match (dtype.code, dtype.bits, dtype.lanes) {
        (Code::FLOAT, 16, 1) => DType::F16,
        (Code::BFLOAT, 16, 1) => DType::BF16,
        (Code::FLOAT, 32, 1) => DType::F32,
        (Code::FLOAT, 64, 1) => DType::F64,
        (Code::BOOL, 8, 1) => DType::Bool,
        (Code::INT, 32, 1) => DType::I32,
        (Code::INT, 64, 1) => DType::I64,
        // An array whose library cannot export bfloat16 exports its bits.
        (Code::UINT, 16, 1) if attribute(object, "dtype") == "bfloat16" => DType::BF16,
        _ => {
            let accepted = match operand.primal().unwrap_or(operand) {
                Lse | Stats => "float32",
                Mask => "bool",
                Seed | Status => "int64",
                Q | Qv | K | V | KNew | VNew | Out | Bias | Cos | Sin => "float16, bfloat16 or float32",
                table if Operand::TABLES.contains(&table) => "bool, int32, int64 or a float type",
                _ => "int32 or int64",
            };
            let found = attribute(object, "dtype");
            return Err(PyValueError::new_err(format!("{operand} has dtype {found}, but it must be {accepted}")));
        }
    })
}
