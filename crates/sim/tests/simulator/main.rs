//! The simulator passes correct kernels, with the right results, and names the fault in broken ones.

mod copies;
mod faults;
mod instructions;
mod product;
mod warp_product;

use std::ops::Range;

use rapt_ptx::device::{Device, DeviceError, Launch, Stream};
use rapt_ptx::{Global, Program, SharedMemory, await_earlier_grids, record};
use rapt_sim::Simulator;

/// A verdict must not depend on the schedule.
const SEEDS: Range<u64> = 0..8;

fn launch<C>(device: &Simulator, program: &Program<C>, [ctas, cluster]: [u32; 2], call: &C) -> Result<(), DeviceError> {
    let (function, arguments) = (device.load(&program.kernel)?, &program.arguments(call));
    // SAFETY: the simulator checks every access.
    unsafe { device.launch(&Launch { function, ctas, cluster, arguments, stream: Stream::default() }) }
}

fn upload(device: &Simulator, bytes: &[u8]) -> u64 {
    let address = device.allocate(bytes.len()).unwrap();
    // SAFETY: the simulator checks every access.
    unsafe { device.upload(address, bytes) }.unwrap();
    address
}

fn download<const SIZE: usize>(device: &Simulator, address: u64, count: usize) -> Vec<[u8; SIZE]> {
    let mut elements = vec![[0; SIZE]; count];
    // SAFETY: the simulator checks every access.
    unsafe { device.download(elements.as_flattened_mut(), address) }.unwrap();
    elements
}

/// A small kernel whose only argument is a buffer of 32 words that nobody has written.
struct Small {
    program: Program<u64>,
    ctas: u32,
    cluster: u32,
}

impl Small {
    fn new(threads: u32, body: impl FnOnce(Global, &mut SharedMemory)) -> Self {
        let program = record("small", threads, 1, |parameters, shared| {
            let buffer = Global(parameters.scalar(|&address| address));
            await_earlier_grids();
            body(buffer, shared);
        });
        Self { program, ctas: 1, cluster: 1 }
    }

    fn run(&self, seed: u64) -> Result<Vec<i32>, DeviceError> {
        let device = Simulator::new(seed);
        let buffer = device.allocate(128)?;
        launch(&device, &self.program, [self.ctas, self.cluster], &buffer)?;
        Ok(download(&device, buffer, 32).into_iter().map(i32::from_le_bytes).collect())
    }
}

/// Checks that every schedule ends in a report that holds all of `phrases`. A `|` separates alternatives.
#[track_caller]
fn assert_reports<T>(run: impl Fn(u64) -> Result<T, DeviceError>, phrases: &[&str]) {
    for seed in SEEDS {
        let Err(DeviceError(report)) = run(seed) else { panic!("seed {seed} found no fault") };
        assert!(
            phrases.iter().all(|phrase| phrase.split('|').any(|words| report.contains(words))),
            "seed {seed} lacks one of {phrases:?}:\n{report}"
        );
    }
}
