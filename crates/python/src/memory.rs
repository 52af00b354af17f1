//! Reads where a Python tensor's elements lie, through DLPack.

use std::fmt;

use dlpark::ffi::{DLDevice, DLDeviceType};
use dlpark::python::consumer::exchange::ExchangeApi;
use dlpark::python::{ImportedDlpack, from_dlpack};
use dlpark::tensor::TensorRef;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use rapt_attn::Stream;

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

/// A tensor's first element. It stays valid for as long as the tensor's object and `export` live.
pub struct Memory {
    pub address: u64,
    pub place: Place,
    /// The framework's current stream on `place`, where DLPack's C interface tells it.
    pub stream: Option<Stream>,
    pub export: Option<ImportedDlpack>,
}

impl Memory {
    /// Also gives what `describe` makes of the tensor. `name` is for errors.
    pub fn read<'py, T>(
        framework: &Framework<'py>,
        name: &str,
        object: &Bound<'py, PyAny>,
        describe: impl FnOnce(&TensorRef) -> PyResult<T>,
    ) -> PyResult<(Self, T)> {
        let unreadable = |cause| unreadable(name, object, cause);
        if let Some(api) = ExchangeApi::from_object(object.as_borrowed())? {
            let read = api.with_tensor_view_no_sync(object.as_borrowed(), |view, stream| {
                // SAFETY: the framework keeps the view's shape and strides valid until this closure returns.
                let view = unsafe { TensorRef::from_raw(view) }.map_err(|error| invalid(name, error))?;
                Ok((
                    Self { stream: Some(Stream(stream as usize)), ..Self::new(name, object, &view)? },
                    describe(&view)?,
                ))
            });
            return read.map_err(unreadable)?;
        }
        let export = framework.export(object).and_then(|exported| from_dlpack(exported.as_borrowed(), None, None));
        let export = export.map_err(unreadable)?;
        let view = export.validate().map_err(|error| invalid(name, error))?;
        let (memory, description) = (Self::new(name, object, &view)?, describe(&view)?);
        Ok((Self { export: Some(export), ..memory }, description))
    }

    fn new(name: &str, object: &Bound<PyAny>, view: &TensorRef) -> PyResult<Self> {
        let place = place(name, object, view.device())?;
        if view.data_ptr().is_null() && !view.shape().contains(&0) {
            return Err(invalid(name, "it has no memory; was its storage freed?"));
        }
        Ok(Self { address: view.data_ptr() as u64 + view.byte_offset(), place, stream: None, export: None })
    }
}

fn place(name: &str, object: &Bound<PyAny>, device: DLDevice) -> PyResult<Place> {
    match (device.device_type, usize::try_from(device.device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Ok(Place::Host),
        (DLDeviceType::CUDA, Ok(ordinal)) => Ok(Place::Cuda(ordinal)),
        _ => Err(invalid(name, format!("it is on {}, not the CPU or an NVIDIA GPU", attribute(object, "device")))),
    }
}

pub fn invalid(name: &str, reason: impl fmt::Display) -> PyErr {
    PyValueError::new_err(format!("{name} cannot be read: {reason}"))
}

fn unreadable(name: &str, object: &Bound<PyAny>, cause: PyErr) -> PyErr {
    // torch appends a C++ backtrace to the reason.
    let reason = cause.value(object.py()).to_string();
    PyTypeError::new_err(format!(
        "{name} must be a dense tensor of numbers on the CPU or an NVIDIA GPU, but this one ({} on {}) is not: {}",
        attribute(object, "dtype"),
        attribute(object, "device"),
        reason.lines().next().unwrap_or_default()
    ))
}

pub fn attribute(object: &Bound<PyAny>, name: &str) -> String {
    object.getattr(name).map_or_else(|_| format!("an unknown {name}"), |value| value.to_string())
}
