//! Every kernel of a call, assembled for the GPUs that have no `wgmma`.

use std::sync::{Arc, Mutex};

use rapt_core::Pass;
use rapt_cuda::{Architecture, Device, DeviceError, Gpu, Prepared, Properties};
use rapt_ptx::device::{Function, Launch, Swizzle};
use rapt_ptx::ir::{Half, Kernel};
use rapt_ptx::*;
use rayon::prelude::*;

use super::{Form, assemblers, complaint, problem};

/// What only starts and ends a tile may wait in memory meanwhile. A loop that lacks registers spills far more.
const SPILL_BYTES: u32 = 160;

/// A device that only collects what it is asked to load.
struct Collector {
    properties: Properties,
    kernels: Mutex<Vec<Kernel>>,
}

impl Device for Collector {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn load(&self, kernel: &Kernel) -> Result<Function, DeviceError> {
        self.kernels.lock().unwrap().push(kernel.clone());
        Ok(Function(0))
    }

    unsafe fn launch(&self, _: &Launch) -> Result<(), DeviceError> {
        unreachable!("planning launches nothing")
    }

    fn allocate(&self, _: usize) -> Result<u64, DeviceError> {
        unreachable!("planning allocates nothing")
    }

    unsafe fn free(&self, _: u64) {}

    unsafe fn upload(&self, _: u64, _: &[u8]) -> Result<(), DeviceError> {
        unreachable!("planning copies nothing")
    }

    unsafe fn download(&self, _: &mut [u8], _: u64) -> Result<(), DeviceError> {
        unreachable!("planning copies nothing")
    }

    fn synchronize(&self) -> Result<(), DeviceError> {
        Ok(())
    }
}

/// What the assemblers that know `architecture` find wrong with `kernel`.
fn complaints(architecture: Architecture, kernel: &Kernel) -> Vec<String> {
    let ptx = kernel.ptx(Target::of(architecture.capability).unwrap());
    let logs =
        assemblers().into_iter().filter_map(|ptxas| complaint(&ptxas, &architecture.to_string(), &ptx, SPILL_BYTES));
    logs.map(|log| format!("{architecture}, {}\n{log}", kernel.name)).collect()
}

#[test]
fn calls_without_wgmma() {
    use Pass::*;
    let calls = [
        (Architecture::SM_80, Forward, Form::Causal, [128, 128]),
        (Architecture::SM_80, Backward, Form::Packed, [128, 128]),
        (Architecture::SM_86, Forward, Form::Paged(16), [72, 72]),
        (Architecture::SM_86, Forward, Form::Latent, [576, 512]),
        (Architecture::SM_86, Backward, Form::Plain, [256, 256]),
        (Architecture::SM_89, Forward, Form::MaskAndBias, [36, 21]),
        (Architecture::SM_89, Backward, Form::Dropout, [64, 64]),
        (Architecture::SM_100, Forward, Form::Packed, [256, 256]),
        (Architecture::SM_100, Backward, Form::Causal, [96, 96]),
        (Architecture::SM_120, Forward, Form::Invariant, [128, 128]),
        (Architecture::SM_120, Backward, Form::MaskAndBias, [64, 64]),
    ];
    let found = calls.into_par_iter().flat_map_iter(|(architecture, pass, form, widths)| {
        let device = Arc::new(Collector { properties: architecture.typical(), kernels: Mutex::default() });
        Prepared::new(&Gpu::new(device.clone()), &problem(pass, form, widths)).unwrap();
        let kernels = device.kernels.lock().unwrap();
        assert!(kernels.iter().any(|kernel| kernel.to_string().contains("mma.sync")), "{architecture}, {form:?}");
        kernels.iter().flat_map(|kernel| complaints(architecture, kernel)).collect::<Vec<_>>()
    });
    let found: Vec<_> = found.collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn stand_ins_for_newer_instructions() {
    let program = record("stand_ins", WARP, 1, |parameters: &mut Parameters<u64>, shared| {
        let (counter, ring) = (Global(parameters.scalar(|&address| address)), Ring::new(shared, 1, 2048, 1));
        when(elect(), || shared.initialise_barriers());
        admit_later_grids();
        await_earlier_grids();
        counter.await_count(counter.read_count());
        let slot = ring.sender().acquire();
        TileShape::holding(16, 16, Swizzle::B128)
            .at(&slot.data)
            .write(var(0), &Accumulator::zeros(16).round(Half::F16));
        slot.hand_over();
    });
    assert!(program.kernel.ptx(Target::Sm80).contains(".target sm_80"));
    assert_eq!(complaints(Architecture::SM_80, &program.kernel), [""; 0]);
}
