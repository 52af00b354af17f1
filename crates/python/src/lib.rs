//! `rapt_attn._native`: reads tensors through DLPack, finds a plan and runs it. `_native.pyi` describes the module.

mod arguments;
mod call;
mod error;
mod framework;
mod plans;
mod tensor;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::{PyList, PyTuple};
    use rapt_attn::Layout;

    use crate::arguments::{self, Results};
    use crate::call::{Call, OPERANDS};
    use crate::framework::Framework;
    use crate::plans;

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("OPERANDS", PyTuple::new(module.py(), OPERANDS.map(|operand| operand.name()))?)
    }

    #[pyfunction]
    fn attention<'py>(
        framework: Bound<'py, PyAny>,
        tensors: &Bound<'py, PyList>,
        options: &Bound<'py, PyTuple>,
        results: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let framework = Framework(framework);
        Call::forward(&framework, tensors, arguments::options(options)?, &Results::read(&framework, results)?)
    }

    #[pyfunction]
    fn backward<'py>(
        framework: Bound<'py, PyAny>,
        tensors: &Bound<'py, PyList>,
        options: &Bound<'py, PyTuple>,
    ) -> PyResult<()> {
        Call::backward(&Framework(framework), tensors, arguments::options(options)?)
    }

    #[pyfunction]
    fn has_heads_first(options: &Bound<PyTuple>) -> PyResult<bool> {
        Ok(arguments::options(options)?.layout == Layout::Bhsd)
    }

    #[pyfunction]
    fn last_plan() -> Option<String> {
        plans::latest().map(|plan| plan.to_string())
    }

    #[cfg(feature = "simulator")]
    #[pyfunction]
    fn use_simulator(enabled: bool) {
        plans::serve_host_with(enabled.then(|| rapt_attn::Device::simulator(0)));
    }
}
