//! Reads where a Python tensor's elements lie, through DLPack.

use std::fmt;

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::tensor::TensorRef;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use rapt_attn::{DType, Operand, Stream, TensorSpec};

use crate::error::raise;
use crate::framework::Framework;

/// The memory that a tensor is in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Host,
    Cuda(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// A tensor whose memory stays valid for as long as this lives.
pub struct Tensor<'py> {
    pub object: Bound<'py, PyAny>,
    pub spec: TensorSpec,
    pub address: u64,
    pub place: Place,
    /// The framework's current stream on `place`, where DLPack's C interface tells it.
    pub stream: Option<Stream>,
    _export: Option<ImportedDlpack>,
}

impl<'py> Tensor<'py> {
    pub fn read(framework: &Framework<'py>, operand: Operand, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let unreadable = |cause| unreadable(operand, object, cause);
        if let Some(api) = ExchangeApi::from_object(object.as_borrowed())? {
            let tensor = api.with_tensor_view_no_sync(object.as_borrowed(), |view, stream| -> PyResult<Self> {
                // SAFETY: the framework keeps the view's shape and strides valid until this closure returns.
                let view = unsafe { TensorRef::from_raw(view) }.map_err(|error| invalid(operand, error))?;
                Ok(Self { stream: Some(Stream(stream as usize)), ..Self::new(operand, object, &view)? })
            });
            return tensor.map_err(unreadable)?;
        }
        let export = framework.export(object).and_then(|exported| from_dlpack(exported.as_borrowed(), None, None));
        let export = export.map_err(unreadable)?;
        let tensor = Self::new(operand, object, &export.validate().map_err(|error| invalid(operand, error))?)?;
        Ok(Self { _export: Some(export), ..tensor })
    }

    fn new(operand: Operand, object: &Bound<'py, PyAny>, view: &TensorRef) -> PyResult<Self> {
        let (dtype, place) = (dtype(operand, object, view.dtype())?, place(operand, object, view.device())?);
        let address = view.data_ptr() as u64 + view.byte_offset();
        let strides = view.strides_or_compact().map_err(|error| invalid(operand, error))?;
        let spec =
            TensorSpec::new(operand, dtype, bytemuck::cast_slice(view.shape()), bytemuck::cast_slice(&strides), true);
        let spec = spec.map_err(raise)?.at(address);
        if spec.elements() > 0 && view.data_ptr().is_null() {
            return Err(invalid(operand, "it has no memory; was its storage freed?"));
        }
        Ok(Self { object: object.clone(), spec, address, place, stream: None, _export: None })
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
                Operand::Q | Operand::K | Operand::V | Operand::Out | Operand::Bias => "float16, bfloat16 or float32",
                Operand::Lse | Operand::Stats => "float32",
                Operand::Mask => "bool",
                Operand::Seed => "int64",
                _ => "int32 or int64",
            };
            let found = attribute(object, "dtype");
            return Err(PyValueError::new_err(format!("{operand} has dtype {found}, but it must be {accepted}")));
        }
    })
}

fn place(operand: Operand, object: &Bound<PyAny>, device: DLDevice) -> PyResult<Place> {
    match (device.device_type, usize::try_from(device.device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Ok(Place::Host),
        (DLDeviceType::CUDA, Ok(ordinal)) => Ok(Place::Cuda(ordinal)),
        _ => Err(invalid(operand, format!("it is on {}, not the CPU or an NVIDIA GPU", attribute(object, "device")))),
    }
}

fn invalid(operand: Operand, reason: impl fmt::Display) -> PyErr {
    PyValueError::new_err(format!("{operand} cannot be read: {reason}"))
}

fn unreadable(operand: Operand, object: &Bound<PyAny>, cause: PyErr) -> PyErr {
    // torch appends a C++ backtrace to the reason.
    let reason = cause.value(object.py()).to_string();
    PyTypeError::new_err(format!(
        "{operand} must be a dense tensor of numbers on the CPU or an NVIDIA GPU, but this one ({} on {}) is not: {}",
        attribute(object, "dtype"),
        attribute(object, "device"),
        reason.lines().next().unwrap_or_default()
    ))
}

fn attribute(object: &Bound<PyAny>, name: &str) -> String {
    object.getattr(name).map_or_else(|_| format!("an unknown {name}"), |value| value.to_string())
}
