//! What the binding asks of a tensor library.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rapt_attn::{DType, Plan, Stream};

/// One of the package's adapter modules, such as `rapt_attn._torch`.
pub struct Framework<'py>(pub Bound<'py, PyAny>);

impl<'py> Framework<'py> {
    pub fn py(&self) -> Python<'py> {
        self.0.py()
    }

    /// What makes contiguous tensors of this shape and dtype, at aligned addresses, on `like`'s device.
    pub fn allocator(&self, like: &Bound<'py, PyAny>, shape: &[usize], dtype: DType) -> PyResult<Allocator> {
        let arguments = (like, PyTuple::new(self.py(), shape)?, dtype.to_string());
        Ok(Allocator(self.0.call_method1(intern!(self.py(), "allocator"), arguments)?.unbind()))
    }

    /// What makes workspaces of `bytes`, with room to align them, if any are needed.
    pub fn workspace_allocator(&self, like: &Bound<'py, PyAny>, bytes: usize) -> PyResult<Option<Allocator>> {
        let words = with_room_to_align(bytes).div_ceil(DType::I64.bytes());
        (words > 0).then(|| self.allocator(like, &[words], DType::I64)).transpose()
    }

    /// The name of one of the library's dtypes; none for anything else.
    pub fn dtype_name(&self, dtype: &Bound<'py, PyAny>) -> PyResult<Option<String>> {
        self.0.call_method1(intern!(self.py(), "dtype_name"), (dtype,))?.extract()
    }

    /// A DLPack capsule or producer for `tensor`, made without waiting for any stream.
    pub fn export(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.0.call_method1(intern!(self.py(), "export"), (tensor,))
    }

    /// The library's current stream on a GPU.
    pub fn stream(&self, ordinal: usize) -> PyResult<Stream> {
        self.0.call_method1(intern!(self.py(), "stream"), (ordinal,))?.extract().map(Stream)
    }

    /// How many CPU threads the library has been told to use, if it has such a setting.
    pub fn threads(&self) -> PyResult<Option<usize>> {
        self.0.call_method0(intern!(self.py(), "threads"))?.extract()
    }
}

/// The size of a workspace that holds `bytes` from an aligned address on, wherever it starts.
pub fn with_room_to_align(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { bytes + Plan::WORKSPACE_ALIGNMENT as usize }
}

/// A Python function that makes a new tensor of one shape, dtype and device.
pub struct Allocator(Py<PyAny>);

impl Allocator {
    pub fn allocate<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.0.bind(py).call0()
    }
}
