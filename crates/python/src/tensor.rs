//! A Python tensor as an operand.

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rapt_attn::Operand::{Bias, Cos, K, KNew, Lse, Mask, Out, Q, Qv, Seed, Sin, Stats, Status, V, VNew};
use rapt_attn::{DType, Operand, TensorSpec};

use crate::error::raise;
use crate::framework::Framework;
use crate::memory::{Memory, attribute, invalid};

pub struct Tensor {
    pub spec: TensorSpec,
    pub memory: Memory,
}

impl Tensor {
    pub fn read<'py>(framework: &Framework<'py>, operand: Operand, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let (memory, spec) = Memory::read(framework, operand.name(), object, |view| {
            let dtype = dtype(operand, object, view.dtype())?;
            let strides = view.strides_or_compact().map_err(|error| invalid(operand.name(), error))?;
            TensorSpec::new(operand, dtype, bytemuck::cast_slice(view.shape()), bytemuck::cast_slice(&strides), true)
                .map_err(raise)
        })?;
        Ok(Self { spec: spec.at(memory.address), memory })
    }
}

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
