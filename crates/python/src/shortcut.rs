//! Lets an ordinary call go straight to its launch, since Python's own checks would take as long as that does.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyTuple, PyType};
use rapt_attn::Operand::{K, Out, Q, V};

use crate::arguments::{self, Tensors};
use crate::attention;
use crate::framework::Framework;
use crate::planned::Planned;

/// An adapter's account of an ordinary call. Its methods give None for any other, which the adapter then handles.
#[pyclass(frozen)]
pub struct Shortcut {
    framework: Py<PyAny>,
    /// The options that go to the extension as they are.
    options: Py<PyFrozenSet>,
    /// Questions about the framework's state, each with the very object that it must answer.
    state: Vec<(Py<PyAny>, Py<PyAny>)>,
    /// The exact type of an ordinary tensor, and what must be false of it.
    tensor: (Py<PyType>, Py<PyAny>),
    /// Whether gradients are being recorded, and whether any of its arguments needs one.
    gradients: (Py<PyAny>, Py<PyAny>),
    /// Is told a tuple of the caller's tensors that a call has written.
    written: Py<PyAny>,
}

#[pymethods]
impl Shortcut {
    #[new]
    fn new(
        framework: Py<PyAny>,
        options: Py<PyFrozenSet>,
        state: Vec<(Py<PyAny>, Py<PyAny>)>,
        tensor: (Py<PyType>, Py<PyAny>),
        gradients: (Py<PyAny>, Py<PyAny>),
        written: Py<PyAny>,
    ) -> Self {
        Self { framework, options, state, tensor, gradients, written }
    }

    fn attention<'py>(
        &self,
        q: Bound<'py, PyAny>,
        k: Bound<'py, PyAny>,
        v: Bound<'py, PyAny>,
        options: &Bound<'py, PyDict>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = options.py();
        for (name, _) in options {
            if !self.options.bind(py).contains(name)? {
                return Ok(None);
            }
        }
        if !self.is_state_ordinary(py)? {
            return Ok(None);
        }
        let framework = Framework(self.framework.bind(py).clone());
        let (tensors, settings) = arguments::read_after(Tensors(vec![(Q, q), (K, k), (V, v)]), &framework, options)?;
        let objects = || tensors.0.iter().map(|(_, object)| object);
        if !self.are_ordinary(py, objects())? || self.is_recorded(py, || PyTuple::new(py, objects()))? {
            return Ok(None);
        }
        let result = attention::forward(&framework, &tensors, settings)?;
        if let Some(out) = tensors.get(Out) {
            self.written.call1(py, ((out,),))?;
        }
        Ok(Some(result))
    }

    /// `given` holds tensors by name, and None for those that stay as planned.
    fn run<'py>(&self, plan: &Bound<'py, Planned>, given: &Bound<'py, PyDict>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, plan) = (plan.py(), plan.get());
        let objects: Vec<_> = given.iter().map(|(_, object)| object).filter(|object| !object.is_none()).collect();
        if !self.is_state_ordinary(py)?
            || !self.are_ordinary(py, objects.iter())?
            || self.is_recorded(py, || Ok(plan.floats.bind(py).clone()))?
            || (!objects.is_empty() && self.is_recorded(py, || PyTuple::new(py, &objects))?)
        {
            return Ok(None);
        }
        let result = plan.run(given)?;
        match result.cast_exact::<PyTuple>() {
            Ok(several) => self.written.call1(py, (several,)),
            Err(_) => self.written.call1(py, ((&result,),)),
        }?;
        Ok(Some(result))
    }
}

impl Shortcut {
    fn is_state_ordinary(&self, py: Python) -> PyResult<bool> {
        for (question, answer) in &self.state {
            if !question.bind(py).call0()?.is(answer) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn are_ordinary<'a, 'py: 'a>(
        &self,
        py: Python<'py>,
        objects: impl Iterator<Item = &'a Bound<'py, PyAny>>,
    ) -> PyResult<bool> {
        let (kind, is_odd) = &self.tensor;
        for object in objects {
            if !object.is_exact_instance(kind.bind(py)) || is_odd.bind(py).call1((object,))?.is_truthy()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn is_recorded<'py>(
        &self,
        py: Python<'py>,
        tensors: impl FnOnce() -> PyResult<Bound<'py, PyTuple>>,
    ) -> PyResult<bool> {
        let (is_recording, any_needs) = &self.gradients;
        Ok(is_recording.bind(py).call0()?.is_truthy()? && any_needs.bind(py).call1(tensors()?)?.is_truthy()?)
    }
}
