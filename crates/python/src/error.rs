//! Rapt's errors as Python's exceptions.

use pyo3::PyErr;
use pyo3::exceptions::{PyNotImplementedError, PyRuntimeError, PyValueError};
use rapt_attn::Error;

pub fn raise(error: Error) -> PyErr {
    match error {
        Error::Invalid(message) => PyValueError::new_err(message),
        Error::Unsupported(message) => PyNotImplementedError::new_err(message),
        other => PyRuntimeError::new_err(other.to_string()),
    }
}
