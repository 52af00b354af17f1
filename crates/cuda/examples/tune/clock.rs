//! Times plans in turns, from CUDA graphs, so that neither the host nor the card's temperature favours one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream};
use rapt_core::Addresses;
use rapt_cuda::{Prepared, Stream};

use crate::Result;

const SAMPLE_MICROSECONDS: f32 = 1000.0;
const ROUNDS: usize = 5;
/// Writing this much empties the cache.
const EVICTION_BYTES: usize = 128 << 20;
const COLD_CALLS: usize = 8;
const HOST_CALLS: usize = 31;

pub struct Clock(Arc<CudaStream>);

fn median(mut samples: Vec<f32>) -> f32 {
    let middle = samples.len() / 2;
    *samples.select_nth_unstable_by(middle, f32::total_cmp).1
}

impl Clock {
    pub fn new() -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: buffers are used on this one stream only.
        unsafe { context.disable_event_tracking() };
        Ok(Self(context.new_stream()?))
    }

    /// Each plan's median microseconds, when it runs again and again.
    pub fn warm(&self, plans: &[Prepared], addresses: &Addresses, workspace: u64) -> Result<Vec<f32>> {
        let once = self.capture(1, || self.run(&plans[0], addresses, workspace))?;
        let calls = ((SAMPLE_MICROSECONDS / self.time(&once)?) as usize).clamp(1, 20);
        let graphs = plans.iter().map(|plan| self.capture(calls, || self.run(plan, addresses, workspace)));
        Ok(self.race(&graphs.collect::<Result<Vec<_>>>()?)?.into_iter().map(|time| time / calls as f32).collect())
    }

    /// What each plan adds to the emptying of the cache.
    pub fn cold(&self, plans: &[Prepared], addresses: &Addresses, workspace: u64) -> Result<Vec<f32>> {
        let mut buffer = self.0.alloc_zeros::<u8>(EVICTION_BYTES)?;
        let graphs = [None].into_iter().chain(plans.iter().map(Some)).map(|plan| {
            self.capture(COLD_CALLS, || {
                self.0.memset_zeros(&mut buffer)?;
                plan.map_or(Ok(()), |plan| self.run(plan, addresses, workspace))
            })
        });
        let times = self.race(&graphs.collect::<Result<Vec<_>>>()?)?;
        Ok(times[1..].iter().map(|time| (time - times[0]) / COLD_CALLS as f32).collect())
    }

    /// The host's time to queue each plan on an idle card.
    pub fn host(&self, plans: &[Prepared], addresses: &Addresses, workspace: u64) -> Result<Vec<f32>> {
        let once = |plan| {
            let start = Instant::now();
            self.run(plan, addresses, workspace)?;
            let microseconds = start.elapsed().as_secs_f32() * 1e6;
            self.0.synchronize()?;
            Ok(microseconds)
        };
        plans.iter().map(|plan| (0..HOST_CALLS).map(|_| once(plan)).collect::<Result<_>>().map(median)).collect()
    }

    fn run(&self, plan: &Prepared, addresses: &Addresses, workspace: u64) -> Result<()> {
        // SAFETY: the tensors were sized for this problem and are never freed.
        Ok(unsafe { plan.run(addresses, workspace, Stream(self.0.cu_stream() as usize)) }?)
    }

    fn race(&self, graphs: &[CudaGraph]) -> Result<Vec<f32>> {
        let mut samples = vec![Vec::new(); graphs.len()];
        let mut order: Vec<usize> = (0..graphs.len()).collect();
        for _ in 0..ROUNDS {
            fastrand::shuffle(&mut order);
            for &index in &order {
                let microseconds = self.time(&graphs[index])?;
                samples[index].push(microseconds);
                // A short rest keeps the card's average power, and so its clock, steady.
                std::thread::sleep(Duration::from_micros(microseconds as u64 / 2));
            }
        }
        Ok(samples.into_iter().map(median).collect())
    }

    fn capture(&self, calls: usize, mut call: impl FnMut() -> Result<()>) -> Result<CudaGraph> {
        self.0.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        (0..calls).try_for_each(|_| call())?;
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
