//! Brings host tensors to a plan's device, and the results back.

use std::slice;

use rapt_cuda::DeviceError;

use crate::guard::Footprint;
use crate::runner::Runner;
use crate::{Addresses, Error, Result, Stream, TensorSpec};

/// Host tensors that a plan's device can reach: copies on a GPU, the tensors themselves on the CPU.
///
/// ```
/// # use rapt_attn::{Attention, Device, Tensor, TensorMut, Tensors};
/// # let (x, mut out, shape) = ([1.0_f32; 64], [0.0_f32; 64], [1, 8, 1, 8]);
/// # let x = Tensor::new(&x, &shape);
/// # let mut tensors = Tensors::new(x.clone(), x.clone(), x, TensorMut::new(&mut out, &shape));
/// # let plan = Attention::new().plan(&Device::cpu(), &tensors)?;
/// let mut staged = plan.stage(&mut tensors)?;
/// let start = std::time::Instant::now();
/// for _ in 0..10 {
///     staged.run()?;
/// }
/// staged.wait()?;
/// println!("{:?} a call", start.elapsed() / 10);
/// staged.finish()?;
/// # assert_eq!(out, [1.0; 64]);
/// # Ok::<(), rapt_attn::Error>(())
/// ```
pub struct Staged<'a> {
    plan: &'a dyn Runner,
    gpu: Option<&'a dyn rapt_cuda::Device>,
    footprints: &'a [Footprint],
    host: Vec<Addresses>,
    placed: Vec<Addresses>,
    workspace: u64,
    allocations: Vec<u64>,
}

impl<'a> Staged<'a> {
    /// # Safety
    /// As for [`Plan::stage_raw`](crate::Plan::stage_raw).
    pub(crate) unsafe fn new(plan: &'a dyn Runner, host: &[Addresses]) -> Result<Self> {
        let (device, guard) = plan.context();
        guard.check(host)?;
        let (gpu, footprints) = (device.gpu().map(|gpu| gpu.device()), guard.footprints());
        let mut staged = Self {
            plan,
            gpu,
            footprints,
            host: host.to_vec(),
            placed: host.to_vec(),
            workspace: 0,
            allocations: Vec::new(),
        };
        let Some(gpu) = gpu else { return Ok(staged) };

        for (number, footprint) in footprints.iter().enumerate() {
            // A view of another operand stays one.
            let owner = footprints[..number].iter().find(|owner| footprint.is_view_of(owner, host));
            let first = match owner {
                Some(owner) => owner.first(&staged.placed),
                // SAFETY: the caller vouches for the host's bytes.
                None => unsafe { staged.upload(gpu, footprint) }?,
            };
            staged.placed[footprint.group].set(footprint.operand, first);
        }
        if plan.workspace_bytes() > 0 {
            staged.workspace = staged.allocate(gpu, plan.workspace_bytes())?;
        }
        Ok(staged)
    }

    /// Starts one run. A GPU may still be working when this returns.
    pub fn run(&mut self) -> Result<()> {
        // SAFETY: `new` placed every operand and the workspace on the device, and `drop` waits before freeing them.
        unsafe { self.plan.run_guarded(&self.placed, self.workspace, Stream::default()) }
    }

    /// Waits for the runs started so far.
    pub fn wait(&self) -> Result<()> {
        self.gpu.map_or(Ok(()), |gpu| gpu.synchronize().map_err(failed))
    }

    /// Waits for the runs started so far, and leaves their results in the host's outputs.
    pub fn finish(self) -> Result<()> {
        self.wait()?;
        let mut outputs = self.footprints.iter().filter(|footprint| footprint.is_output);
        self.gpu.map_or(Ok(()), |gpu| outputs.try_for_each(|output| self.download(gpu, output)))
    }

    pub(crate) fn run_once(mut self) -> Result<()> {
        self.run()?;
        self.finish()
    }

    fn allocate(&mut self, gpu: &dyn rapt_cuda::Device, bytes: usize) -> Result<u64> {
        gpu.allocate(bytes).inspect(|&address| self.allocations.push(address)).map_err(failed)
    }

    /// Gives the address of the copy's first element. Outputs go up too, so that their gaps come back unchanged.
    ///
    /// # Safety
    /// The footprint's bytes on the host are readable.
    unsafe fn upload(&mut self, gpu: &dyn rapt_cuda::Device, footprint: &Footprint) -> Result<u64> {
        let (first, range) = (footprint.first(&self.host), footprint.range(&self.host));
        let (before, bytes) = (first - range.start, (range.end - range.start) as usize);
        let residue = if footprint.spec.aligned() { 0 } else { first };
        let padding = residue.wrapping_sub(before) % TensorSpec::ALIGNMENT;
        let start = self.allocate(gpu, padding as usize + bytes)? + padding;
        // Kernels may read the whole 16 bytes in which a row starts.
        // SAFETY: the padding was just allocated.
        unsafe { gpu.upload(start - padding, &vec![0; padding as usize]) }.map_err(failed)?;
        // SAFETY: the caller vouches for the host's bytes, and the device's were just allocated.
        unsafe { gpu.upload(start, slice::from_raw_parts(range.start as *const u8, bytes)) }.map_err(failed)?;
        Ok(start + before)
    }

    fn download(&self, gpu: &dyn rapt_cuda::Device, output: &Footprint) -> Result<()> {
        let [to, from] = [&self.host, &self.placed].map(|addresses| output.range(addresses));
        let len = (to.end - to.start) as usize;
        let is_alone =
            self.footprints.iter().filter(|other| output.meets(&other.range(&self.host), &self.host)).count() == 1;
        // SAFETY: the caller of `new` lent these host bytes exclusively.
        let host = unsafe { slice::from_raw_parts_mut(to.start as *mut u8, len) };
        // SAFETY: the device's bytes are this value's own.
        let fetch = |bytes: &mut [u8]| unsafe { gpu.download(bytes, from.start) }.map_err(failed);
        if is_alone {
            return fetch(host);
        }

        // Where outputs interleave, each one's copy is stale in the others' places.
        let (mut copy, view) = (vec![0; len], output.spec.broadcast_view());
        fetch(&mut copy)?;
        let (first, size) = (-view.byte_range().start, view.dtype.bytes());
        for start in view.indices().map(|index| (first + view.offset(index) * size as isize) as usize) {
            host[start..][..size].copy_from_slice(&copy[start..][..size]);
        }
        Ok(())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        let Some(gpu) = self.gpu else { return };
        // A device that has failed runs nothing more, so its memory is as safe to free.
        let _ = gpu.synchronize();
        // SAFETY: the addresses came from `allocate`, and the work that used them has ended.
        self.allocations.iter().for_each(|&address| unsafe { gpu.free(address) });
    }
}

pub(crate) fn failed(error: DeviceError) -> Error {
    Error::Device(error.0)
}
