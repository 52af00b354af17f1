//! One call, from Python's tensors to a launch.

use std::sync::LazyLock;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use rapt_attn::Operand::{
    Bias, CuSeqlensK, CuSeqlensQ, DBias, DK, DLse, DOut, DQ, DV, K, KStart, Lse, Mask, Out, Q, Seed, SequsedK,
    SequsedQ, Stats, V,
};
use rapt_attn::{Addresses, DType, Operand, Operands, Options, Pass, Plan, TensorSpec, cpu};

use crate::arguments::Results;
use crate::error::raise;
use crate::framework::Framework;
use crate::plans::{self, Key};
use crate::tensor::{Place, Tensor};

/// The tensors that Python passes, in order. A forward call's list ends with `out`.
pub const OPERANDS: [Operand; 20] = [
    Q, K, V, Mask, Bias, CuSeqlensQ, CuSeqlensK, SequsedQ, SequsedK, KStart, Seed, Out, Lse, Stats, DOut, DLse, DQ, DK,
    DV, DBias,
];

pub struct Call<'a, 'py> {
    framework: &'a Framework<'py>,
    tensors: Operands<Tensor<'py>>,
}

impl<'a, 'py> Call<'a, 'py> {
    /// Gives `out`, or a tuple of it and the other results asked for. On a GPU, their work has only been queued.
    pub fn forward(
        framework: &'a Framework<'py>,
        tensors: &Bound<'py, PyList>,
        options: Options,
        results: &Results,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut call = Self { framework, tensors: Operands::default() };
        call.add_given(tensors, &[Q, K, V])?;
        call.add_outputs(&options, results)?;
        call.run(tensors.py(), options)?;

        if !results.lse && !results.stats {
            return Ok(call.tensors[Out].object.clone());
        }
        let outputs = Pass::Forward.outputs().iter().filter_map(|&operand| call.tensors.get(operand));
        PyTuple::new(tensors.py(), outputs.map(|tensor| &tensor.object).collect::<Vec<_>>()).map(Bound::into_any)
    }

    /// Fills the gradients that are among `tensors`.
    pub fn backward(framework: &'a Framework<'py>, tensors: &Bound<'py, PyList>, options: Options) -> PyResult<()> {
        let mut call = Self { framework, tensors: Operands::default() };
        call.add_given(tensors, &[Q, K, V, Out, DOut])?;
        call.run(tensors.py(), options)
    }

    fn run(&self, py: Python, options: Options) -> PyResult<()> {
        let (place, specs) = (self.tensors[Q].place, self.tensors.map(|_, tensor| tensor.spec));
        let plan = plans::find(py, &Key { place, options, specs })?;
        let addresses = self.tensors.map(|_, tensor| tensor.address);
        match place {
            Place::Host => self.run_on_host(py, &plan, &addresses),
            Place::Cuda(ordinal) => self.launch(ordinal, &plan, &addresses),
        }
    }

    fn add_given(&mut self, tensors: &Bound<'py, PyList>, required: &[Operand]) -> PyResult<()> {
        for (operand, object) in OPERANDS.into_iter().zip(tensors).filter(|(_, object)| !object.is_none()) {
            self.add(operand, &object)?;
        }
        let missing = required.iter().find(|&&operand| self.tensors.get(operand).is_none());
        missing.map_or(Ok(()), |operand| Err(PyTypeError::new_err(format!("{operand} must be a tensor, not None"))))
    }

    fn add_outputs(&mut self, options: &Options, results: &Results) -> PyResult<()> {
        let (q, v) = (self.tensors[Q].spec, self.tensors[V].spec);
        match (self.tensors.get(Out).map(|out| out.spec.dtype()), results.out_dtype) {
            (None, dtype) => {
                self.allocate(Out, options.out_spec(&q, &v, dtype.unwrap_or(q.dtype())).map_err(raise)?)?
            }
            (Some(found), Some(dtype)) if found != dtype => {
                return Err(PyValueError::new_err(format!("out_dtype is {dtype}, but out has dtype {found}")));
            }
            _ => {}
        }
        if results.lse {
            self.allocate(Lse, options.lse_spec(&q).map_err(raise)?)?;
        }
        if results.stats { self.allocate(Stats, options.stats_spec(&q).map_err(raise)?) } else { Ok(()) }
    }

    fn allocate(&mut self, operand: Operand, spec: TensorSpec) -> PyResult<()> {
        self.add(operand, &self.empty(spec.shape(), spec.dtype())?)
    }

    fn empty(&self, shape: &[usize], dtype: DType) -> PyResult<Bound<'py, PyAny>> {
        let q = &self.tensors[Q];
        self.framework.empty(&q.object, shape, (dtype != q.spec.dtype()).then_some(dtype))
    }

    fn add(&mut self, operand: Operand, object: &Bound<'py, PyAny>) -> PyResult<()> {
        let tensor = Tensor::read(self.framework, operand, object)?;
        if let Some(q) = self.tensors.get(Q).filter(|q| q.place != tensor.place) {
            return Err(PyValueError::new_err(format!(
                "{operand} is on {}, but q is on {}; all tensors must be on one device",
                tensor.place, q.place
            )));
        }
        self.tensors.set(operand, tensor);
        Ok(())
    }

    fn run_on_host(&self, py: Python, plan: &Plan, addresses: &Addresses) -> PyResult<()> {
        static CORES: LazyLock<usize> = LazyLock::new(cpu::threads);
        let cores = *CORES;
        cpu::set_threads(self.framework.threads()?.unwrap_or(cores));
        // SAFETY: the plan was made for these tensors' specs, and `self` keeps the tensors alive. As with the
        // frameworks' own operations, other threads must leave them alone meanwhile.
        py.detach(|| unsafe { plan.run_host(addresses) }).map_err(raise)
    }

    fn launch(&self, ordinal: usize, plan: &Plan, addresses: &Addresses) -> PyResult<()> {
        let stream = self.tensors[Q].stream.map_or_else(|| self.framework.stream(ordinal), Ok)?;
        let workspace = (plan.workspace_bytes() > 0).then(|| self.workspace(plan.workspace_bytes())).transpose()?;
        let scratch = workspace.as_ref().map_or(0, |tensor| tensor.address.next_multiple_of(Plan::WORKSPACE_ALIGNMENT));
        // SAFETY: the plan was made for these tensors' specs and device. The framework's allocator hands their memory,
        // and the workspace's, only to work that comes later on this stream.
        unsafe { plan.run_raw(addresses, scratch, stream) }.map_err(raise)
    }

    /// At least `bytes` of device memory that start at an aligned address.
    fn workspace(&self, bytes: usize) -> PyResult<Tensor<'py>> {
        // Rows keep even a huge workspace within the limit on one axis. The spare one leaves room to align.
        let row = Plan::WORKSPACE_ALIGNMENT as usize;
        let object = self.empty(&[bytes.div_ceil(row) + 1, row / DType::I64.bytes()], DType::I64)?;
        Tensor::read(self.framework, Out, &object)
    }
}
