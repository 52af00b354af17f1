//! Remembers plans, so that a repeated call is neither validated nor planned again.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::mem;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use rapt_attn::{Device, Layout, Pairing, Pass};
use rustc_hash::FxHashMap;

use crate::arguments::Settings;
use crate::call::{Call, Specs};
use crate::error::raise;
use crate::memory::Place;

/// Forgetting costs little: compiled kernels belong to the device, not to its plans.
const CAPACITY: usize = 1024;

/// What a call asks for, beside its tensors. Each kind has its own type of plan.
#[derive(PartialEq)]
pub enum Request {
    Attention(Pass, Settings),
    Append(Layout, Pairing),
    /// With the number of tensors in each group.
    Merge(Layout, Vec<usize>),
}

impl Request {
    pub fn settings(&self) -> &Settings {
        let Self::Attention(_, settings) = self else { unreachable!("only attention asks for its settings") };
        settings
    }
}

/// Everything that a plan depends on.
#[derive(PartialEq)]
struct Key {
    /// The address of the adapter, whose allocators a plan holds.
    framework: usize,
    place: Place,
    request: Request,
    specs: Specs,
}

// Only a NaN option is unequal to itself, and that never gets a plan.
impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.place, &self.specs).hash(state);
        if let Request::Attention(_, Settings { options, functions, .. }) = &self.request {
            // Adding zero makes the two zeros, which are equal, hash alike.
            (options.scale.map(|scale| (scale + 0.0).to_bits()), functions).hash(state);
        }
    }
}

type Shared = Arc<dyn Any + Send + Sync>;

#[derive(Default)]
struct Plans {
    known: FxHashMap<Key, Shared>,
    latest: Option<Shared>,
    /// What stands in for the CPU.
    host: Option<Device>,
}

/// Locked only briefly and under the GIL, so neither a waiting thread nor a fork can leave it held.
///
/// Plans are dropped after it is released, since they hold Python objects.
fn plans() -> MutexGuard<'static, Plans> {
    static PLANS: LazyLock<Mutex<Plans>> = LazyLock::new(Mutex::default);
    PLANS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The plan that `make` gave for an earlier call like this one, or gives now.
pub fn find<P: Any + Send + Sync>(
    call: &Call,
    request: Request,
    specs: Specs,
    make: impl FnOnce(&Device, &Request, &Specs) -> PyResult<P>,
) -> PyResult<Arc<P>> {
    let key = Key { framework: call.reader.framework.0.as_ptr() as usize, place: call.place, request, specs };
    let known = plans().known.get(&key).cloned();
    let plan = match known {
        Some(plan) => plan,
        None => {
            let plan: Shared =
                Arc::new(make(&device(call.reader.framework.py(), call.place)?, &key.request, &key.specs)?);
            let _forgotten = remember(key, plan.clone());
            plan
        }
    };
    let _previous = plans().latest.replace(plan.clone());
    Ok(plan.downcast().expect("a kind of request has one type of plan"))
}

/// Gives what had to make room.
fn remember(key: Key, plan: Shared) -> impl Sized {
    let known = &mut plans().known;
    ((known.len() >= CAPACITY).then(|| mem::take(known)), known.insert(key, plan))
}

pub fn device(py: Python, place: Place) -> PyResult<Device> {
    match place {
        Place::Host => Ok(plans().host.clone().unwrap_or_else(Device::cpu)),
        Place::Cuda(ordinal) => py.detach(|| Device::cuda(ordinal)).map_err(raise),
    }
}

/// The latest call's plan, if it is a `P`.
pub fn latest<P: Any + Send + Sync>() -> Option<Arc<P>> {
    plans().latest.clone()?.downcast().ok()
}

/// Runs host tensors on `device` from now on, or on the CPU again.
#[cfg(feature = "simulator")]
pub fn serve_host_with(device: Option<Device>) {
    let _forgotten = mem::replace(&mut *plans(), Plans { host: device, ..Plans::default() });
}
