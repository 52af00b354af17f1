//! DLPack's C interface, which describes a tensor without making an object for it.
//!
//! `dlpark`'s own wrapper finds the interface and the stream anew for each tensor, which would double a call's cost.

use std::ffi::{c_int, c_void};
use std::ptr;

use dlpark::ffi::{DLDevice, DLPACK_MAJOR_VERSION, DLPackExchangeAPI, DLTensor};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};
use pyo3::{ffi, intern};
use rapt_attn::Stream;

/// The interface of one type of tensor.
pub struct Exchange<'py> {
    kind: Bound<'py, PyType>,
    describe: unsafe extern "C" fn(*mut c_void, *mut DLTensor) -> c_int,
    api: &'static DLPackExchangeAPI,
}

impl<'py> Exchange<'py> {
    /// That of `object`'s type, if it has one of our version.
    pub fn of(object: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let kind = object.get_type();
        let Some(capsule) = kind.getattr_opt(intern!(object.py(), "__dlpack_c_exchange_api__"))? else {
            return Ok(None);
        };
        let api =
            capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<DLPackExchangeAPI>();
        // SAFETY: a capsule of that name holds a table that lasts as long as the process, whose header never changes.
        if unsafe { (*api.as_ptr()).header.version.major } != DLPACK_MAJOR_VERSION {
            return Ok(None);
        }
        // SAFETY: as above, and it has this version's layout.
        let api = unsafe { api.as_ref() };
        Ok(api.dltensor_from_py_object_no_sync.map(|describe| Self { kind, describe, api }))
    }

    /// Absent if `object` is of another type. Its shape and strides are valid until Python code next runs.
    #[inline]
    pub fn describe(&self, object: &Bound<'py, PyAny>) -> Option<PyResult<DLTensor>> {
        // SAFETY: the object is alive.
        (unsafe { ffi::Py_TYPE(object.as_ptr()) } == self.kind.as_type_ptr()).then(|| {
            let mut tensor = DLTensor::default();
            // SAFETY: the object is of the interface's type, and the GIL is held.
            self.check(unsafe { (self.describe)(object.as_ptr().cast(), &mut tensor) }).map(|()| tensor)
        })
    }

    /// The framework's current stream on `device`, if the interface tells it.
    pub fn stream(&self, device: DLDevice) -> Option<PyResult<Stream>> {
        let (current, mut stream) = (self.api.current_work_stream?, ptr::null_mut());
        // SAFETY: the pointer is valid, and the GIL is held.
        let status = unsafe { current(device.device_type, device.device_id, &mut stream) };
        Some(self.check(status).map(|()| Stream(stream as usize)))
    }

    #[inline]
    fn check(&self, status: c_int) -> PyResult<()> {
        let cause = || PyErr::take(self.kind.py()).unwrap_or_else(|| PyRuntimeError::new_err("DLPack gave no reason"));
        if status == 0 { Ok(()) } else { Err(cause()) }
    }
}
