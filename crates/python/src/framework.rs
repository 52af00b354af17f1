//! What the binding asks of a tensor library.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rapt_attn::{DType, Stream};

/// One of the package's adapter modules, such as `rapt_attn._torch`.
pub struct Framework<'py>(pub Bound<'py, PyAny>);

impl<'py> Framework<'py> {
    /// A new contiguous tensor on `like`'s device, with its dtype unless another is given.
    pub fn empty(
        &self,
        like: &Bound<'py, PyAny>,
        shape: &[usize],
        dtype: Option<DType>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = self.0.py();
        self.0
            .call_method1(intern!(py, "empty"), (like, PyTuple::new(py, shape)?, dtype.map(|dtype| dtype.to_string())))
    }

    /// The name of one of the library's dtypes; none for anything else.
    pub fn dtype_name(&self, dtype: &Bound<'py, PyAny>) -> PyResult<Option<String>> {
        self.0.call_method1(intern!(self.0.py(), "dtype_name"), (dtype,))?.extract()
    }

    /// A DLPack capsule or producer for `tensor`, made without waiting for any stream.
    pub fn export(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.call_method1(intern!(self.0.py(), "export"), (tensor,))
    }

    /// The library's current stream on a GPU.
    pub fn stream(&self, ordinal: usize) -> PyResult<Stream> {
        self.0.call_method1(intern!(self.0.py(), "stream"), (ordinal,))?.extract().map(Stream)
    }

    /// How many CPU threads the library has been told to use, if it has such a setting.
    pub fn threads(&self) -> PyResult<Option<usize>> {
        self.0.call_method0(intern!(self.0.py(), "threads"))?.extract()
    }
}
