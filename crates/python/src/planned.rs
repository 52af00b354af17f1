//! A forward call that was planned ahead, behind `rapt_attn.Plan`.

use std::ops::Range;
use std::sync::Arc;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rapt_attn::DType::{BF16, F16, F32, F64};
use rapt_attn::{Operand, TensorSpec};

use crate::arguments;
use crate::attention::Prepared;
use crate::call::{Call, Workspace};
use crate::framework::{Framework, with_room_to_align};
use crate::memory::{Memory, Place};
use crate::tensor;

#[pyclass(frozen)]
pub struct Planned {
    framework: Py<PyAny>,
    prepared: Arc<Prepared>,
    place: Place,
    /// The plan's operands, and the tensors that it was made with.
    operands: Vec<(Operand, Option<Py<PyAny>>)>,
    /// Those of them that could need a gradient.
    pub floats: Py<PyTuple>,
}

#[pymethods]
impl Planned {
    #[new]
    fn new<'py>(framework: Bound<'py, PyAny>, arguments: &Bound<'py, PyDict>) -> PyResult<Self> {
        let framework = Framework(framework);
        let (mut call, (tensors, settings)) = (Call::new(&framework), arguments::read(&framework, arguments)?);
        let prepared = Prepared::forward(&mut call, &tensors, settings)?;
        let operands =
            prepared.specs.iter().map(|(operand, _)| (operand, tensors.get(operand).cloned().map(Bound::unbind)));
        let is_float = |operand| matches!(prepared.specs[operand].dtype(), F16 | BF16 | F32 | F64);
        let floats: Vec<_> =
            tensors.0.iter().filter(|(operand, _)| is_float(*operand)).map(|(_, object)| object).collect();
        let floats = PyTuple::new(framework.py(), floats)?.unbind();
        Ok(Self {
            operands: operands.collect(),
            floats,
            framework: framework.0.clone().unbind(),
            place: call.place,
            prepared,
        })
    }

    #[getter]
    fn workspace_size(&self) -> usize {
        with_room_to_align(self.prepared.plan.workspace_bytes())
    }

    #[getter]
    fn results(&self) -> Vec<(&'static str, Vec<usize>, String)> {
        let results = [Operand::Out, Operand::Lse].map(|operand| Some((operand, self.prepared.specs.get(operand)?)));
        let describe =
            |(operand, spec): (Operand, &TensorSpec)| (operand.name(), spec.shape().to_vec(), spec.dtype().to_string());
        results.into_iter().flatten().map(describe).collect()
    }

    fn explain(&self) -> String {
        self.prepared.plan.explain()
    }

    /// `given` holds tensors by name, and None for those that stay as planned.
    pub fn run<'py>(&self, given: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyAny>> {
        let py = given.py();
        let framework = Framework(self.framework.bind(py).clone());
        let (mut replaced, mut workspace) = (Vec::with_capacity(given.len()), None);
        for (name, object) in given.iter().filter(|(_, object)| !object.is_none()) {
            match name.extract()? {
                "workspace" => workspace = Some(object),
                name => replaced.push((self.operand(name)?, object)),
            }
        }
        let replacement = |operand| replaced.iter().find(|(own, _)| *own == operand).map(|(_, object)| object);
        let mut call = Call::new(&framework);
        for (operand, own) in &self.operands {
            if let Some(object) = replacement(*operand).or(own.as_ref().map(|own| own.bind(py))) {
                call.add(*operand, object, |memory| self.require_planned(*operand, object, memory))?;
            }
        }
        let tensor = |operand| {
            let planned = || self.operands.iter().find(|(own, _)| *own == operand)?.1.as_ref().map(|own| own.bind(py));
            replacement(operand).or_else(planned)
        };
        let scratch = match &workspace {
            Some(object) => Workspace::At(self.workspace(&mut call, object)?),
            None => Workspace::From(self.prepared.workspace.as_ref()),
        };
        self.prepared.run_forward(&mut call, |operand| tensor(operand).cloned(), scratch)
    }
}

impl Planned {
    fn operand(&self, name: &str) -> PyResult<Operand> {
        let operands = || self.operands.iter().map(|(operand, _)| *operand).filter(|&own| own != Operand::Status);
        operands().find(|operand| operand.name() == name).ok_or_else(|| {
            let names = operands().map(Operand::name).collect::<Vec<_>>().join(", ");
            PyTypeError::new_err(format!("{name} is not a tensor of this plan, which takes {names} and workspace"))
        })
    }

    /// The plan checks alignment itself.
    #[inline]
    fn require_planned(&self, operand: Operand, object: &Bound<PyAny>, memory: &Memory) -> PyResult<()> {
        let (planned, place) = (&self.prepared.specs[operand], memory.place);
        if place == self.place && tensor::is_like(planned, operand, object, memory)? {
            return Ok(());
        }
        let found = tensor::spec(operand, object, memory)?;
        let message = format!("{operand} is {found} on {place}, but in the plan it is {planned} on {}", self.place);
        Err(PyValueError::new_err(message))
    }

    /// The address of the caller's workspace, if that is large enough and apart from the tensors.
    fn workspace<'py>(&self, call: &mut Call<'_, 'py>, object: &Bound<'py, PyAny>) -> PyResult<u64> {
        let ((address, bytes), needed) = (call.read("workspace", object, contiguous_bytes)?, self.workspace_size());
        if bytes < needed {
            return Err(PyValueError::new_err(format!("workspace has {bytes} bytes, but the plan needs {needed}")));
        }
        let overlaps = |&(operand, &first): &(Operand, &u64)| {
            let Range { start, end } = self.prepared.specs[operand].byte_range();
            let at = |offset| first.wrapping_add_signed(offset as i64);
            at(start).max(address) < at(end).min(address + needed as u64)
        };
        match call.addresses.iter().find(overlaps) {
            Some((operand, _)) => Err(PyValueError::new_err(format!("workspace overlaps {operand}"))),
            None => Ok(address),
        }
    }
}

fn contiguous_bytes(memory: &Memory) -> PyResult<usize> {
    match (memory.shape, memory.strides) {
        (&[size], &[stride]) if stride == 1 || size < 2 => Ok(size as usize * usize::from(memory.dtype.bits) / 8),
        (shape, strides) => Err(PyValueError::new_err(format!(
            "workspace has shape {shape:?} and strides {strides:?}, but must have one axis and no gaps"
        ))),
    }
}
