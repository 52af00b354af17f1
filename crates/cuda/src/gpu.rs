//! A device and the kernels compiled for it.

use std::collections::HashMap;
use std::env;
use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use rapt_core::{Error, Result};
use rapt_ptx::Program;
use rapt_ptx::device::{Device, DeviceError, Function};

use crate::kernels::{Call, Kind};
use crate::runtime::{self, Driver};
use crate::{Architecture, serving};

/// A device and the kernels compiled for it. Clones share both.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    device: Arc<dyn Device>,
    attention: Kernels<Kind, Call>,
    serving: Kernels<serving::Kind, serving::Shapes>,
}

/// A kernel that is ready to launch.
pub(crate) struct Compiled<C = Call> {
    pub program: Program<C>,
    pub function: Function,
}

type Compilation<C> = OnceLock<Result<Arc<Compiled<C>>>>;

/// A device's kernels of one family, by kind.
pub(crate) struct Kernels<K, C>(Mutex<HashMap<K, Arc<Compilation<C>>>>);

impl<K: Clone + Eq + Hash, C> Kernels<K, C> {
    /// Compiles a kernel, once however many threads ask. Other kernels compile meanwhile.
    pub fn compile(&self, device: &dyn Device, kind: K, generate: fn(&K) -> Program<C>) -> Result<Arc<Compiled<C>>> {
        let entry = self.lock().entry(kind.clone()).or_default().clone();
        let compiled = entry.get_or_init(|| {
            let program = generate(&kind);
            let function = device.load(&program.kernel).map_err(device_error)?;
            Ok(Arc::new(Compiled { program, function }))
        });
        // The cause, such as a full card, may pass.
        compiled.clone().inspect_err(|_| drop(self.lock().remove(&kind)))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<K, Arc<Compilation<C>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn device_error(error: DeviceError) -> Error {
    Error::Device(error.0)
}

impl Gpu {
    /// How many GPUs the driver sees; an error if there is no usable driver.
    pub fn count() -> Result<usize> {
        runtime::device_count()
    }

    /// The GPU with this ordinal, in its primary context. Every call gives the same instance.
    ///
    /// If the environment variable `RAPT_ARCH` names an [`Architecture`], this is [`Gpu::open_as`].
    pub fn open(ordinal: usize) -> Result<Self> {
        static POSE: LazyLock<Result<Option<Architecture>>> = LazyLock::new(|| {
            let name = env::var_os("RAPT_ARCH").filter(|name| !name.is_empty());
            let pose = name.map(|name| name.to_string_lossy().parse()).transpose();
            pose.map_err(|error| Error::Invalid(format!("RAPT_ARCH: {error}")))
        });
        Self::open_posing(ordinal, POSE.clone()?)
    }

    /// The same GPU, running the kernels of another architecture within that one's shared memory.
    pub fn open_as(ordinal: usize, architecture: Architecture) -> Result<Self> {
        Self::open_posing(ordinal, Some(architecture))
    }

    fn open_posing(ordinal: usize, pose: Option<Architecture>) -> Result<Self> {
        static OPEN: Mutex<Vec<(usize, Option<Architecture>, Gpu)>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., gpu)) = open.iter().find(|known| (known.0, known.1) == (ordinal, pose)) {
            return Ok(gpu.clone());
        }
        let gpu = Self::new(Arc::new(Driver::open(ordinal, pose)?));
        open.push((ordinal, pose, gpu.clone()));
        Ok(gpu)
    }

    /// Runs kernels on any [`Device`], such as the simulator.
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self(Arc::new(Shared { device, attention: Kernels(Mutex::default()), serving: Kernels(Mutex::default()) }))
    }

    /// The device itself.
    pub fn device(&self) -> &dyn Device {
        &*self.0.device
    }

    /// How many kernels have been compiled so far.
    pub fn compiled_kernels(&self) -> usize {
        self.0.attention.lock().len() + self.0.serving.lock().len()
    }

    pub(crate) fn compile(&self, kind: Kind) -> Result<Arc<Compiled>> {
        self.0.attention.compile(self.device(), kind, Kind::generate)
    }

    pub(crate) fn serving_kernels(&self) -> &Kernels<serving::Kind, serving::Shapes> {
        &self.0.serving
    }
}
