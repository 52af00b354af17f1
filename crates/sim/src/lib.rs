//! Runs GPU kernels on a CPU, a warp at a time, and reports their faults. `docs/simulator.md` lists the checks.

mod barrier;
mod clock;
mod cluster;
mod control;
mod execute;
mod fault;
mod global;
mod lanes;
mod product;
mod program;
mod registers;
mod schedule;
mod shared;
mod tensor_map;
mod warp;

use std::sync::{Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use rapt_ptx::Capability;
use rapt_ptx::device::{CLUSTER_SIZES, Device, DeviceError, Function, Launch, Properties};
use rapt_ptx::ir::Kernel;

use crate::global::{Global, Writer};
use crate::program::Program;

/// A simulated GPU. A launch runs to its end before it returns, and its first fault is its error.
pub struct Simulator {
    properties: Properties,
    state: Mutex<State>,
}

struct State {
    programs: Vec<Program>,
    global: Global,
    rng: Rng,
}

impl Simulator {
    /// A Hopper GPU with four multiprocessors. The seed decides the order of CTAs, warps and asynchronous copies.
    pub fn new(seed: u64) -> Self {
        let (name, clusters) = ("simulator".into(), [0; _]);
        let properties = Properties {
            name,
            capability: (9, 0),
            multiprocessors: 0,
            shared_bytes: 228 << 10,
            l2_bytes: 1 << 20,
            clusters,
        };
        let state = State { programs: Vec::new(), global: Global::new(), rng: Rng::with_seed(seed) };
        Self { properties, state: Mutex::new(state) }.with_multiprocessors(4)
    }

    /// Changes the number of multiprocessors that planners see.
    #[must_use]
    pub fn with_multiprocessors(mut self, count: u32) -> Self {
        self.properties.multiprocessors = count;
        let has_clusters = self.properties.capability == (9, 0);
        self.properties.clusters = CLUSTER_SIZES.map(|size| if has_clusters { count / size } else { 0 });
        self
    }

    /// Changes the compute capability, and the shared memory of a multiprocessor. Kernels that need more are refused.
    #[must_use]
    pub fn with_capability(mut self, capability: Capability, shared_bytes: u32) -> Self {
        (self.properties.capability, self.properties.shared_bytes) = (capability, shared_bytes);
        let count = self.properties.multiprocessors;
        self.with_multiprocessors(count)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Device for Simulator {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn load(&self, kernel: &Kernel) -> Result<Function, DeviceError> {
        let program = Program::new(kernel, &self.properties)?;
        let programs = &mut self.state().programs;
        programs.push(program);
        Ok(Function(programs.len() - 1))
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<(), DeviceError> {
        let State { programs, global, rng } = &mut *self.state();
        let program = programs.get(launch.function.0);
        let program = program.ok_or_else(|| DeviceError(format!("{:?} was never loaded", launch.function)))?;
        program.check_launch(launch)?;
        schedule::run_grid(program, launch, global, rng)
    }

    fn allocate(&self, bytes: usize) -> Result<u64, DeviceError> {
        Ok(self.state().global.allocate(bytes)?)
    }

    unsafe fn free(&self, address: u64) {
        self.state().global.free(address);
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<(), DeviceError> {
        Ok(self.state().global.write(to, from, Writer::ORDERED)?)
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<(), DeviceError> {
        Ok(self.state().global.download(from, to)?)
    }

    fn synchronize(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}
