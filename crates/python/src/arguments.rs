//! Reads an attention call's arguments from their dictionary.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString};
use rapt_attn::{DType, Error, Operand, Options};

use crate::error::raise;
use crate::framework::Framework;
use crate::functions::Traced;

/// What a forward call gives back.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Results {
    pub lse: bool,
    pub stats: bool,
    pub out_dtype: Option<DType>,
}

/// What a call says beside its tensors.
#[derive(Default, PartialEq)]
pub struct Settings {
    pub options: Options,
    pub results: Results,
    pub functions: Option<Box<Traced>>,
}

/// The tensors that a call was given.
pub struct Tensors<'py>(pub Vec<(Operand, Bound<'py, PyAny>)>);

impl<'py> Tensors<'py> {
    /// Each object that is not None, as the operand in the same position.
    pub fn listed(operands: &[Operand], objects: &Bound<'py, PyList>) -> Self {
        Self(operands.iter().copied().zip(objects).filter(|(_, object)| !object.is_none()).collect())
    }

    pub fn get(&self, operand: Operand) -> Option<&Bound<'py, PyAny>> {
        self.0.iter().find(|(own, _)| *own == operand).map(|(_, object)| object)
    }

    pub fn require(&self, operand: Operand) -> PyResult<&Bound<'py, PyAny>> {
        self.get(operand).ok_or_else(|| missing(operand))
    }
}

pub fn missing(operand: Operand) -> PyErr {
    PyTypeError::new_err(format!("{operand} must be a tensor, not None"))
}

pub fn read<'py>(framework: &Framework<'py>, call: &Bound<'py, PyDict>) -> PyResult<(Tensors<'py>, Settings)> {
    read_after(Tensors(Vec::with_capacity(call.len())), framework, call)
}

/// Adds the call's tensors to those at hand. Only the names that are present cost time.
pub fn read_after<'py>(
    Tensors(mut tensors): Tensors<'py>,
    framework: &Framework<'py>,
    call: &Bound<'py, PyDict>,
) -> PyResult<(Tensors<'py>, Settings)> {
    let mut settings = Settings::default();
    let Settings { options, results, functions } = &mut settings;
    for (name, value) in call {
        match name.cast::<PyString>()?.to_str()? {
            "layout" => options.layout = choice("layout", &value)?,
            "align" => options.align = choice("align", &value)?,
            "causal" => options.causal = flag("causal", &value)?,
            "deterministic" => options.deterministic = flag("deterministic", &value)?,
            "batch_invariant" => options.batch_invariant = flag("batch_invariant", &value)?,
            "return_lse" => results.lse = flag("return_lse", &value)?,
            "return_stats" => results.stats = flag("return_stats", &value)?,
            _ if value.is_none() => {}
            "scale" => options.scale = Some(number("scale", &value)?),
            "dropout" => options.dropout = number("dropout", &value)?,
            "softcap" => options.softcap = Some(number("softcap", &value)?),
            "left" => options.window.0 = Some(count("window[0]", &value, 0)?),
            "right" => options.window.1 = Some(count("window[1]", &value, 0)?),
            "chunk" => options.chunk = Some(count("chunk", &value, 1)?),
            "out_dtype" => results.out_dtype = Some(float_dtype(framework, "out_dtype", &value)?),
            "program" => functions.get_or_insert_default().program = value.extract()?,
            "mapped" => {
                let sizes: [i64; 4] = value.extract()?;
                functions.get_or_insert_default().mapped = sizes.map(|size| size.try_into().ok());
            }
            "integers" => functions.get_or_insert_default().set_integers(&value)?,
            "floats" => functions.get_or_insert_default().set_floats(&value)?,
            name => {
                let operand = Operand::ALL.iter().find(|operand| operand.name() == name);
                tensors.push((*operand.ok_or_else(|| PyTypeError::new_err(format!("{name} is no argument")))?, value));
            }
        }
    }
    Ok((Tensors(tensors), settings))
}

pub fn choice<T: std::str::FromStr<Err = Error>>(name: &str, value: &Bound<PyAny>) -> PyResult<T> {
    value.cast::<PyString>().map_err(|_| wrong_type(name, "a str", value))?.to_str()?.parse().map_err(raise)
}

fn flag(name: &str, value: &Bound<PyAny>) -> PyResult<bool> {
    value.extract().map_err(|_| wrong_type(name, "a bool", value))
}

/// Refuses tensors, which convert to floats by stalling their device and dropping their gradient.
fn number(name: &str, value: &Bound<PyAny>) -> PyResult<f64> {
    let is_real = || value.is_instance(&value.py().import("numbers")?.getattr("Real")?);
    if value.is_instance_of::<PyFloat>() || value.is_instance_of::<PyInt>() || is_real()? {
        return value.extract();
    }
    Err(wrong_type(name, "a float or None", value))
}

fn count(name: &str, value: &Bound<PyAny>, least: usize) -> PyResult<usize> {
    let is_integral = || value.is_instance(&value.py().import("numbers")?.getattr("Integral")?);
    if value.is_instance_of::<PyBool>() || !(value.is_instance_of::<PyInt>() || is_integral()?) {
        return Err(wrong_type(name, "an int or None", value));
    }
    if value.lt(least)? {
        return Err(PyValueError::new_err(format!(
            "{name} is {value}, but must be at least {least}, or None for no limit"
        )));
    }
    // A count past any length is no limit.
    Ok(value.extract().unwrap_or(usize::MAX))
}

fn float_dtype<'py>(framework: &Framework<'py>, name: &str, value: &Bound<'py, PyAny>) -> PyResult<DType> {
    let found = framework.dtype_name(value)?.ok_or_else(|| wrong_type(name, "a dtype of q's library", value))?;
    let dtype = [DType::F32, DType::BF16, DType::F16].into_iter().find(|dtype| dtype.to_string() == found);
    dtype.ok_or_else(|| PyValueError::new_err(format!("{name} is {found}, but must be float32 or the same as q's")))
}

fn wrong_type(name: &str, accepted: &str, value: &Bound<PyAny>) -> PyErr {
    let found = value.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{name} must be {accepted}, not {found}"))
}
