//! Estimates how long a tiling takes.

use rapt_core::Problem;
use rapt_ptx::device::Properties;

use crate::Tiling;
use crate::kernels::Structure;

pub fn cheapest(classes: Vec<Tiling>, _: &Problem, _: &Structure, _: &Properties) -> Tiling {
    classes[0]
}
