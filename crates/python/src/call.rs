//! The tensors of one call, and how a plan is run on them.

use std::sync::LazyLock;

use dlpark::python::ImportedDlpack;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rapt_attn::{Addresses, Operand, Operands, Plan, Stream, TensorSpec, cpu};

use crate::arguments::Tensors;
use crate::error::raise;
use crate::framework::{Allocator, Framework};
use crate::memory::{Memory, Place};
use crate::tensor::Tensor;

/// The specs of a call's tensors, in the order in which they were added.
pub type Specs = Vec<(Operand, TensorSpec)>;

/// Tensors on one device. Whoever adds one keeps its object alive for as long as this lives.
pub struct Call<'a, 'py> {
    pub framework: &'a Framework<'py>,
    pub place: Place,
    pub addresses: Addresses,
    /// The tensor whose device the others have to share.
    first: &'static str,
    stream: Option<Stream>,
    exports: Vec<ImportedDlpack>,
}

impl<'a, 'py> Call<'a, 'py> {
    pub fn new(framework: &'a Framework<'py>) -> Self {
        Self {
            framework,
            place: Place::Host,
            addresses: Operands::default(),
            first: "",
            stream: None,
            exports: Vec::new(),
        }
    }

    pub fn add_all(&mut self, tensors: &Tensors<'py>) -> PyResult<Specs> {
        let mut specs = Vec::with_capacity(tensors.0.len());
        for (operand, object) in &tensors.0 {
            specs.push((*operand, self.add(*operand, object)?));
        }
        Ok(specs)
    }

    pub fn add(&mut self, operand: Operand, object: &Bound<'py, PyAny>) -> PyResult<TensorSpec> {
        let Tensor { spec, memory } = Tensor::read(self.framework, operand, object)?;
        let address = self.hold(operand.name(), memory)?;
        self.addresses.set(operand, address);
        Ok(spec)
    }

    /// Checks that `memory` is on the call's device, and gives its address.
    pub fn hold(&mut self, name: &'static str, memory: Memory) -> PyResult<u64> {
        if self.first.is_empty() {
            (self.first, self.place, self.stream) = (name, memory.place, memory.stream);
        }
        if memory.place != self.place {
            return Err(PyValueError::new_err(format!(
                "{name} is on {}, but {} is on {}; all tensors must be on one device",
                memory.place, self.first, self.place
            )));
        }
        self.exports.extend(memory.export);
        Ok(memory.address)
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
        let py = self.framework.py();
        let Place::Cuda(ordinal) = self.place else {
            static CORES: LazyLock<usize> = LazyLock::new(cpu::threads);
            let (cores, addresses) = (*CORES, &self.addresses);
            cpu::set_threads(self.framework.threads()?.unwrap_or(cores));
            return py.detach(|| on_host(addresses)).map_err(raise);
        };
        let stream = self.stream.map_or_else(|| self.framework.stream(ordinal), Ok)?;
        let allocated;
        let scratch = match workspace {
            Workspace::At(address) => address,
            Workspace::From(None) => 0,
            Workspace::From(Some(allocator)) => {
                allocated = allocator.allocate(py)?;
                let (memory, ()) = Memory::read(self.framework, "workspace", &allocated, |_| Ok(()))?;
                self.hold("workspace", memory)?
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
