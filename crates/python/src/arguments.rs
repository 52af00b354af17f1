//! Reads the arguments that are not tensors.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyTuple};
use rapt_attn::{DType, Error, Options};

use crate::error::raise;
use crate::framework::Framework;

/// What a forward call gives back.
#[derive(Clone, Copy, PartialEq)]
pub struct Results {
    pub lse: bool,
    pub stats: bool,
    pub out_dtype: Option<DType>,
}

impl Results {
    pub fn read<'py>(framework: &Framework<'py>, results: &Bound<'py, PyTuple>) -> PyResult<Self> {
        let (lse, stats, out_dtype): (Bound<PyAny>, Bound<PyAny>, Option<Bound<PyAny>>) = results.extract()?;
        Ok(Self {
            lse: flag("return_lse", &lse)?,
            stats: flag("return_stats", &stats)?,
            out_dtype: out_dtype.map(|dtype| float_dtype(framework, "out_dtype", &dtype)).transpose()?,
        })
    }
}

pub fn options(options: &Bound<PyTuple>) -> PyResult<Options> {
    let [layout, scale, causal, align, dropout, left, right, chunk, softcap, batch_invariant, deterministic]: [Bound<
        PyAny,
    >;
        11] = options.extract()?;
    Ok(Options {
        layout: choice("layout", &layout)?,
        scale: optional_number("scale", &scale)?,
        causal: flag("causal", &causal)?,
        align: choice("align", &align)?,
        dropout: optional_number("dropout", &dropout)?.unwrap_or(0.0),
        deterministic: flag("deterministic", &deterministic)?,
        batch_invariant: flag("batch_invariant", &batch_invariant)?,
        window: (optional_count("window[0]", &left, 0)?, optional_count("window[1]", &right, 0)?),
        chunk: optional_count("chunk", &chunk, 1)?,
        softcap: optional_number("softcap", &softcap)?,
        v_in_k: false,
    })
}

pub fn choice<T: std::str::FromStr<Err = Error>>(name: &str, value: &Bound<PyAny>) -> PyResult<T> {
    value.cast::<PyString>().map_err(|_| wrong_type(name, "a str", value))?.to_str()?.parse().map_err(raise)
}

fn flag(name: &str, value: &Bound<PyAny>) -> PyResult<bool> {
    value.extract().map_err(|_| wrong_type(name, "a bool", value))
}

/// Refuses tensors, which convert to floats by stalling their device and dropping their gradient.
fn optional_number(name: &str, value: &Bound<PyAny>) -> PyResult<Option<f64>> {
    let is_real = || value.is_instance(&value.py().import("numbers")?.getattr("Real")?);
    if value.is_none() || value.is_instance_of::<PyFloat>() || is_real()? {
        return value.extract();
    }
    Err(wrong_type(name, "a float or None", value))
}

fn optional_count(name: &str, value: &Bound<PyAny>, least: usize) -> PyResult<Option<usize>> {
    if value.is_none() {
        return Ok(None);
    }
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
    Ok(Some(value.extract().unwrap_or(usize::MAX)))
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
