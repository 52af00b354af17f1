//! Remembers plans, so that a repeated call is neither validated nor planned again.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use rapt_attn::{Attention, Device, Operands, Options, Plan, TensorSpec};
use rustc_hash::FxHashMap;

use crate::error::raise;
use crate::tensor::Place;

/// Forgetting costs little: compiled kernels belong to the device, not to its plans.
const CAPACITY: usize = 1024;

/// Everything that a plan depends on.
#[derive(Clone, PartialEq)]
pub struct Key {
    pub place: Place,
    pub options: Options,
    pub specs: Operands<TensorSpec>,
}

// Only a NaN option is unequal to itself, and that never gets a plan.
impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Adding zero makes the two zeros, which are equal, hash alike.
        (self.place, self.options.scale.map(|scale| (scale + 0.0).to_bits()), &self.specs).hash(state);
    }
}

#[derive(Default)]
struct Plans {
    known: FxHashMap<Key, Arc<Plan>>,
    latest: Option<Arc<Plan>>,
    /// What stands in for the CPU.
    host: Option<Device>,
}

/// Locked only briefly and under the GIL, so neither a waiting thread nor a fork can leave it held.
fn plans() -> MutexGuard<'static, Plans> {
    static PLANS: LazyLock<Mutex<Plans>> = LazyLock::new(Mutex::default);
    PLANS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn find(py: Python, key: &Key) -> PyResult<Arc<Plan>> {
    let known = plans().known.get(key).cloned();
    let plan = known.map_or_else(|| make(py, key), Ok)?;
    plans().latest = Some(plan.clone());
    Ok(plan)
}

fn make(py: Python, key: &Key) -> PyResult<Arc<Plan>> {
    let host = plans().host.clone();
    let plan = py.detach(|| {
        let device = match key.place {
            Place::Host => host.unwrap_or_else(Device::cpu),
            Place::Cuda(ordinal) => Device::cuda(ordinal)?,
        };
        Attention::from(key.options).plan_raw(&device, &key.specs).map(Arc::new)
    });
    let plan = plan.map_err(raise)?;
    let known = &mut plans().known;
    if known.len() >= CAPACITY {
        known.clear();
    }
    known.insert(key.clone(), plan.clone());
    Ok(plan)
}

pub fn latest() -> Option<Arc<Plan>> {
    plans().latest.clone()
}

/// Runs host tensors on `device` from now on, or on the CPU again.
#[cfg(feature = "simulator")]
pub fn serve_host_with(device: Option<Device>) {
    *plans() = Plans { host: device, ..Plans::default() };
}
