//! Reads where a Python tensor's elements lie, through DLPack.

use std::fmt;

use dlpark::ffi::{DLDataType, DLDevice, DLDeviceType};
use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use rapt_attn::Stream;

use crate::exchange::Exchange;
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

/// What DLPack says of a tensor.
pub struct Memory<'a> {
    /// That of its first element. It stays valid for as long as the tensor's object and its `Reader` live.
    pub address: u64,
    pub place: Place,
    pub dtype: DLDataType,
    pub shape: &'a [i64],
    pub strides: &'a [i64],
}

/// Reads the tensors of one call.
pub struct Reader<'a, 'py> {
    pub framework: &'a Framework<'py>,
    /// That of the latest tensor, which the next usually shares.
    exchange: Option<Exchange<'py>>,
    exports: Vec<ImportedDlpack>,
}

impl<'a, 'py> Reader<'a, 'py> {
    pub fn new(framework: &'a Framework<'py>) -> Self {
        Self { framework, exchange: None, exports: Vec::new() }
    }

    /// Gives what `describe` makes of the tensor; it may run Python code only to fail. `name` is for errors.
    #[inline]
    pub fn read<T>(
        &mut self,
        name: &str,
        object: &Bound<'py, PyAny>,
        describe: impl FnOnce(&Memory) -> PyResult<T>,
    ) -> PyResult<T> {
        let describe = |device, data: u64, offset, dtype, shape: &[i64], strides: &[i64]| {
            let place = place(name, object, device)?;
            if data == 0 && !shape.contains(&0) {
                return Err(invalid(name, "it has no memory; was its storage freed?"));
            }
            describe(&Memory { address: data + offset, place, dtype, shape, strides })
        };
        let unreadable = |cause| unreadable(name, object, cause);
        let mut tensor = self.exchange.as_ref().and_then(|exchange| exchange.describe(object));
        if tensor.is_none() {
            self.exchange = Exchange::of(object)?;
            tensor = self.exchange.as_ref().and_then(|exchange| exchange.describe(object));
        }
        if let Some(tensor) = tensor.transpose().map_err(unreadable)? {
            // SAFETY: the framework keeps the shape and the strides valid until Python code next runs.
            let axes = unsafe { tensor.shape().and_then(|shape| Ok((shape, tensor.strides_or_compact()?))) };
            let (shape, strides) = axes.map_err(|error| invalid(name, error))?;
            return describe(tensor.device, tensor.data as u64, tensor.byte_offset, tensor.dtype, shape, &strides);
        }
        let view = self.export(object).map_err(unreadable)?.validate().map_err(|error| invalid(name, error))?;
        let strides = view.strides_or_compact().map_err(|error| invalid(name, error))?;
        describe(view.device(), view.data_ptr() as u64, view.byte_offset(), view.dtype(), view.shape(), &strides)
    }

    #[inline(never)]
    fn export(&mut self, object: &Bound<'py, PyAny>) -> PyResult<&ImportedDlpack> {
        Ok(self.exports.push_mut(from_dlpack(self.framework.export(object)?.as_borrowed(), None, None)?))
    }

    /// The framework's current stream on a GPU.
    pub fn stream(&self, ordinal: usize) -> PyResult<Stream> {
        let device = DLDevice { device_type: DLDeviceType::CUDA, device_id: ordinal as i32 };
        let stream = self.exchange.as_ref().and_then(|exchange| exchange.stream(device));
        stream.unwrap_or_else(|| self.framework.stream(ordinal))
    }
}

#[inline]
fn place(name: &str, object: &Bound<PyAny>, device: DLDevice) -> PyResult<Place> {
    match (device.device_type, usize::try_from(device.device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Ok(Place::Host),
        (DLDeviceType::CUDA, Ok(ordinal)) => Ok(Place::Cuda(ordinal)),
        _ => Err(invalid(name, format!("it is on {}, not the CPU or an NVIDIA GPU", attribute(object, "device")))),
    }
}

#[cold]
pub fn invalid(name: &str, reason: impl fmt::Display) -> PyErr {
    PyValueError::new_err(format!("{name} cannot be read: {reason}"))
}

#[cold]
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
