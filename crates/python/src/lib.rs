//! `rapt_attn._native`: reads tensors through DLPack, finds a plan and runs it. `_native.pyi` describes the module.

mod arguments;
mod attention;
mod call;
mod error;
mod framework;
mod memory;
mod planned;
mod plans;
mod serving;
mod tensor;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::{PyList, PyTuple};
    use rapt_attn::{Fault, Layout, Operand};

    use crate::arguments::{self, Results, choice};
    use crate::attention::{BACKWARD, Prepared, SHARED};
    use crate::error::raise;
    use crate::framework::Framework;
    #[pymodule_export]
    use crate::planned::Planned;
    use crate::{plans, serving};

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("APPEND_OPERANDS", PyTuple::new(module.py(), serving::APPEND.map(Operand::name))?)?;
        let names: Vec<_> = SHARED.into_iter().chain(BACKWARD).map(Operand::name).collect();
        module.add("OPERANDS", PyTuple::new(module.py(), names)?)
    }

    #[pyfunction]
    fn attention<'py>(
        framework: Bound<'py, PyAny>,
        tensors: &Bound<'py, PyList>,
        options: &Bound<'py, PyTuple>,
        results: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let framework = Framework(framework);
        crate::attention::forward(
            &framework,
            tensors,
            arguments::options(options)?,
            Results::read(&framework, results)?,
        )
    }

    #[pyfunction]
    fn backward<'py>(
        framework: Bound<'py, PyAny>,
        tensors: &Bound<'py, PyList>,
        options: &Bound<'py, PyTuple>,
    ) -> PyResult<()> {
        crate::attention::backward(&Framework(framework), tensors, arguments::options(options)?)
    }

    #[pyfunction]
    fn append<'py>(
        framework: Bound<'py, PyAny>,
        tensors: &Bound<'py, PyList>,
        layout: &Bound<'py, PyAny>,
        pairing: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        serving::append(&Framework(framework), tensors, choice("layout", layout)?, choice("pairing", pairing)?)
    }

    #[pyfunction]
    fn merge<'py>(
        framework: Bound<'py, PyAny>,
        groups: Vec<Bound<'py, PyList>>,
        layout: &Bound<'py, PyAny>,
    ) -> PyResult<()> {
        serving::merge(&Framework(framework), &groups, choice("layout", layout)?)
    }

    #[pyfunction]
    fn has_heads_first(options: &Bound<PyTuple>) -> PyResult<bool> {
        Ok(arguments::options(options)?.layout == Layout::Bhsd)
    }

    #[pyfunction]
    fn check_status(status: i64) -> PyResult<()> {
        Fault::check(status).map_err(raise)
    }

    #[pyfunction]
    fn last_plan() -> Option<String> {
        plans::latest::<Prepared>().map(|prepared| prepared.plan.to_string())
    }

    #[cfg(feature = "simulator")]
    #[pyfunction]
    fn use_simulator(enabled: bool) {
        plans::serve_host_with(enabled.then(|| rapt_attn::Device::simulator(0)));
    }
}
