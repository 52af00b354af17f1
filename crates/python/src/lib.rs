//! `rapt_attn._native`: reads tensors through DLPack, finds a plan and runs it. `_native.pyi` describes the module.

mod arguments;
mod attention;
mod block_mask;
mod call;
mod error;
mod exchange;
mod framework;
mod functions;
mod memory;
mod planned;
mod plans;
mod serving;
mod shortcut;
mod tensor;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::{PyDict, PyList, PyTuple};
    use rapt_attn::{Fault, Layout, Operand};

    use crate::arguments::{self, choice};
    use crate::attention::Prepared;
    use crate::error::raise;
    use crate::framework::Framework;
    #[pymodule_export]
    use crate::planned::Planned;
    #[pymodule_export]
    use crate::shortcut::Shortcut;
    use crate::{plans, serving};

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("APPEND_OPERANDS", PyTuple::new(module.py(), serving::APPEND.map(Operand::name))?)?;
        module.add("TABLES", PyTuple::new(module.py(), Operand::TABLES.map(Operand::name))?)
    }

    #[pyfunction]
    fn attention<'py>(framework: Bound<'py, PyAny>, call: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyAny>> {
        let framework = Framework(framework);
        let (tensors, settings) = arguments::read(&framework, call)?;
        crate::attention::forward(&framework, &tensors, settings)
    }

    #[pyfunction]
    fn backward<'py>(framework: Bound<'py, PyAny>, call: &Bound<'py, PyDict>) -> PyResult<()> {
        crate::attention::backward(&Framework(framework), call)
    }

    #[pyfunction]
    fn block_mask<'py>(
        framework: Bound<'py, PyAny>,
        like: &Bound<'py, PyAny>,
        call: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        crate::block_mask::make(&Framework(framework), like, call)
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
    fn has_heads_first(layout: &Bound<PyAny>) -> PyResult<bool> {
        Ok(choice::<Layout>("layout", layout)? == Layout::Bhsd)
    }

    #[pyfunction]
    fn check_status(status: i64) -> PyResult<()> {
        Fault::check(status).map_err(raise)
    }

    #[pyfunction]
    fn last_plan() -> Option<String> {
        plans::latest::<Prepared>().map(|prepared| prepared.plan.to_string())
    }

    #[pyfunction]
    fn compiled_kernels() -> Option<usize> {
        Some(plans::latest::<Prepared>()?.plan.device().gpu()?.compiled_kernels())
    }

    #[cfg(feature = "simulator")]
    #[pyfunction]
    fn use_simulator(enabled: bool) {
        plans::serve_host_with(enabled.then(|| rapt_attn::Device::simulator(0)));
    }
}
