//! Times plans in turns, from CUDA graphs, so that neither the host nor the card's temperature favours one.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use rapt_core::Addresses;
use rapt_cuda::{Prepared, Stream};

use crate::Result;

const SAMPLE_MICROSECONDS: f32 = 1000.0;
const ROUNDS: usize = 5;

pub struct Clock(Arc<CudaStream>);

impl Clock {
    pub fn new() -> Result<Self> {
        Ok(Self(CudaContext::new(0)?.new_stream()?))
    }

    /// Each plan's median microseconds.
    pub fn race(&self, plans: &[Prepared], addresses: &Addresses, workspace: u64) -> Result<Vec<f32>> {
        let once = self.capture(&plans[0], addresses, workspace, 1)?;
        let estimate = self.time(&once)?.min(self.time(&once)?);
        let calls = ((SAMPLE_MICROSECONDS / estimate) as usize).clamp(1, 20);
        let graphs = plans.iter().map(|plan| self.capture(plan, addresses, workspace, calls));
        let graphs = graphs.collect::<Result<Vec<_>>>()?;
        let mut samples = vec![Vec::new(); plans.len()];
        let mut order: Vec<usize> = (0..plans.len()).collect();
        for _ in 0..ROUNDS {
            fastrand::shuffle(&mut order);
            for &index in &order {
                let microseconds = self.time(&graphs[index])?;
                samples[index].push(microseconds / calls as f32);
                // A short rest keeps the card's average power, and so its clock, steady.
                std::thread::sleep(Duration::from_micros(microseconds as u64 / 2));
            }
        }
        Ok(samples.iter_mut().map(|times| *times.select_nth_unstable_by(ROUNDS / 2, f32::total_cmp).1).collect())
    }

    fn capture(&self, plan: &Prepared, addresses: &Addresses, workspace: u64, calls: usize) -> Result<CudaGraph> {
        self.0.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        // SAFETY: the tensors were sized for this problem and are never freed.
        (0..calls).try_for_each(|_| unsafe { plan.run(addresses, workspace, Stream(self.0.cu_stream() as usize)) })?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        Ok(self.0.end_capture(flags)?.ok_or("nothing was captured")?)
    }

    fn time(&self, graph: &CudaGraph) -> Result<f32> {
        let record = || self.0.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        // The first launch keeps the card busy while the host queues the second.
        graph.launch()?;
        let start = record()?;
        graph.launch()?;
        Ok(start.elapsed_ms(&record()?)? * 1e3)
    }
}
