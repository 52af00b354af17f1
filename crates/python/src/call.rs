//! The tensors of one call, and how a plan is run on them.

use std::sync::LazyLock;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rapt_attn::{Addresses, Operand, Operands, Plan, Stream, TensorSpec, cpu};

use crate::arguments::Tensors;
use crate::error::raise;
use crate::framework::{Allocator, Framework};
use crate::memory::{Memory, Place, Reader};
use crate::tensor;

/// The specs of a call's tensors, in the order in which they were added.
pub type Specs = Vec<(Operand, TensorSpec)>;

/// Tensors on one device. Whoever adds one keeps its object alive for as long as this lives.
pub struct Call<'a, 'py> {
    pub reader: Reader<'a, 'py>,
    pub place: Place,
    pub addresses: Addresses,
    /// The tensor whose device the others have to share.
    first: &'static str,
}

impl<'a, 'py> Call<'a, 'py> {
    pub fn new(framework: &'a Framework<'py>) -> Self {
        Self { reader: Reader::new(framework), place: Place::Host, addresses: Operands::default(), first: "" }
    }

    pub fn add_all(&mut self, tensors: &Tensors<'py>) -> PyResult<Specs> {
        let mut specs = Vec::with_capacity(tensors.0.len());
        for (operand, object) in &tensors.0 {
            specs.push((*operand, self.add(*operand, object, |memory| tensor::spec(*operand, object, memory))?));
        }
        Ok(specs)
    }

    /// Also gives what `describe` makes of the tensor.
    #[inline]
    pub fn add<T>(
        &mut self,
        operand: Operand,
        object: &Bound<'py, PyAny>,
        describe: impl FnOnce(&Memory) -> PyResult<T>,
    ) -> PyResult<T> {
        let (address, description) = self.read(operand.name(), object, describe)?;
        self.addresses.set(operand, address);
        Ok(description)
    }

    /// Checks that `object` is on the call's device. Gives its address, and what `describe` makes of it.
    #[inline]
    pub fn read<T>(
        &mut self,
        name: &'static str,
        object: &Bound<'py, PyAny>,
        describe: impl FnOnce(&Memory) -> PyResult<T>,
    ) -> PyResult<(u64, T)> {
        self.reader.read(name, object, |memory| {
            if self.first.is_empty() {
                (self.first, self.place) = (name, memory.place);
            }
            if memory.place != self.place {
                return Err(PyValueError::new_err(format!(
                    "{name} is on {}, but {} is on {}; all tensors must be on one device",
                    memory.place, self.first, self.place
                )));
            }
            Ok((memory.address, describe(memory)?))
        })
    }

    /// Runs `on_host` without the GIL, or `on_gpu` with a workspace's address and the framework's current stream.
    ///
    /// The framework's allocator hands the memory of the tensors and the workspace only to work that comes later on
    /// that stream. As with the framework's own operations, other threads must leave the tensors alone meanwhile.
    pub fn run(
        &mut self,
        workspace: Workspace,
        on_host: impl FnOnce(&Addresses) -> rapt_attn::Result<()> + Send,
        on_gpu: impl FnOnce(&Addresses, u64, Stream) -> rapt_attn::Result<()>,
    ) -> PyResult<()> {
        let py = self.reader.framework.py();
        let Place::Cuda(ordinal) = self.place else {
            static CORES: LazyLock<usize> = LazyLock::new(cpu::threads);
            let (cores, addresses) = (*CORES, &self.addresses);
            cpu::set_threads(self.reader.framework.threads()?.unwrap_or(cores));
            return py.detach(|| on_host(addresses)).map_err(raise);
        };
        let stream = self.reader.stream(ordinal)?;
        let allocated;
        let scratch = match workspace {
            Workspace::At(address) => address,
            Workspace::From(None) => 0,
            Workspace::From(Some(allocator)) => {
                allocated = allocator.allocate(py)?;
                self.read("workspace", &allocated, |_| Ok(()))?.0
            }
        };
        on_gpu(&self.addresses, scratch.next_multiple_of(Plan::WORKSPACE_ALIGNMENT), stream).map_err(raise)
    }
}

/// Where a call's scratch lies. It has room for its address to be rounded up.
pub enum Workspace<'a> {
    At(u64),
    From(Option<&'a Allocator>),
}
