//! A real GPU, through the driver API.

use std::ffi::{CStr, CString, c_void};
use std::sync::{PoisonError, RwLock};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as Setting};
use rapt_core::Error;
use rapt_ptx::device::{CLUSTER_SIZES, Device, DeviceError, Function, Kept, Launch, Properties, Stream};
use rapt_ptx::ir::Kernel;
use rapt_ptx::{Target, WARP, record};

use super::arguments::Encoded;
use super::{check, device_count, driver_version};
use crate::Architecture;
use crate::gpu::device_error;

type Result<T> = std::result::Result<T, DeviceError>;

/// Older drivers cannot capture overlapping launches in a graph.
const OLDEST_CUDA_WITH_OVERLAP: (u32, u32) = (12, 3);

/// Older drivers lack the instruction by which the CTAs of a cluster send to each other.
const OLDEST_CUDA_WITH_CLUSTERS: (u32, u32) = (12, 1);

/// A GPU's primary context, which frameworks share. It and its modules last as long as the process, since captured
/// graphs may refer to them.
pub struct Driver {
    context: usize,
    properties: Properties,
    overlaps_launches: bool,
    functions: RwLock<Vec<Loaded>>,
}

#[derive(Clone, Copy)]
struct Loaded {
    handle: usize,
    threads: u32,
    shared_bytes: u32,
}

impl Loaded {
    fn handle(self) -> sys::CUfunction {
        self.handle as sys::CUfunction
    }

    fn config(self, ctas: u32, stream: Stream, attributes: &mut [sys::CUlaunchAttribute]) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: ctas,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream.0 as sys::CUstream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        }
    }
}

fn attribute(id: sys::CUlaunchAttributeID) -> sys::CUlaunchAttribute {
    // SAFETY: an attribute is plain data, for which zero is valid.
    sys::CUlaunchAttribute { id, ..unsafe { mem::zeroed() } }
}

fn cluster_attribute(size: u32) -> sys::CUlaunchAttribute {
    let mut cluster = attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
    (cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z) = (size, 1, 1);
    cluster
}

impl Driver {
    /// Opens the GPU with this ordinal, which may `pose` as another kind.
    pub fn open(ordinal: usize, pose: Option<Architecture>) -> rapt_core::Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::Device(format!("there is no GPU {ordinal}; the driver sees {count}")));
        }
        let version = driver_version()?;
        let mut driver = Self::retain(ordinal as i32, version >= OLDEST_CUDA_WITH_OVERLAP).map_err(device_error)?;
        if let Some(pose) = pose {
            driver.properties = pose.posed_by(driver.properties)?;
        }
        if version >= OLDEST_CUDA_WITH_CLUSTERS && driver.properties.capability == (9, 0) {
            driver.properties.clusters = driver.count_clusters().map_err(device_error)?;
        }
        Ok(driver)
    }

    /// Multiprocessors come in groups whose sizes differ from card to card, and only a kernel can be asked about them.
    fn count_clusters(&self) -> Result<[u32; CLUSTER_SIZES.len()]> {
        let filler = record::<()>("rapt_filler", WARP, 1, |_, shared| _ = shared.reserve(200 << 10));
        let function = self.loaded(self.load(&filler.kernel)?);
        let mut counts = [0; _];
        for (count, size) in counts.iter_mut().zip(CLUSTER_SIZES) {
            let (mut found, mut attributes) = (0, [cluster_attribute(size)]);
            let config = function.config(size, Stream::default(), &mut attributes);
            // SAFETY: the function is loaded, and the configuration's attributes are alive.
            let query = || Ok(unsafe { sys::cuOccupancyMaxActiveClusters(&mut found, function.handle(), &config) });
            // A part of a GPU refuses clusters larger than itself.
            *count = if self.within(query)? == sys::CUresult::CUDA_SUCCESS { found as u32 } else { 0 };
        }
        Ok(counts)
    }

    /// Planning refuses a GPU that has no target.
    fn target(&self) -> Target {
        Target::of(self.properties.capability).unwrap_or(Target::Sm80)
    }

    fn loaded(&self, function: Function) -> Loaded {
        self.functions.read().unwrap_or_else(PoisonError::into_inner)[function.0]
    }

    fn retain(ordinal: i32, overlaps_launches: bool) -> Result<Self> {
        let (mut device, mut context, mut name) = (0, ptr::null_mut(), [0u8; 256]);
        // SAFETY: the driver has started, and each pointer is valid for what is written through it.
        unsafe {
            check(sys::cuDeviceGet(&mut device, ordinal), "find the GPU")?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device), "name the GPU")?;
            check(sys::cuDevicePrimaryCtxRetain(&mut context, device), "open the GPU")?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: as above.
            let status = unsafe { sys::cuDeviceGetAttribute(&mut value, which, device) };
            check(status, "describe the GPU").map(|()| value as u32)
        };
        let properties = Properties {
            name: text(&name),
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
            clusters: [0; _],
        };
        Ok(Self { context: context as usize, properties, overlaps_launches, functions: RwLock::default() })
    }

    /// Runs `work` with this GPU's context current, and leaves the thread's as it was.
    fn within<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut context = ptr::null_mut();
        // SAFETY: the context was retained and is never released; pushes and pops pair up.
        unsafe {
            check(sys::cuCtxGetCurrent(&mut context), "find the current GPU")?;
            if context as usize == self.context {
                return work();
            }
            check(sys::cuCtxPushCurrent_v2(self.context as sys::CUcontext), "select the GPU")?;
            let result = work();
            check(sys::cuCtxPopCurrent_v2(&mut context), "restore the current GPU").and(result)
        }
    }
}

fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}

/// Compiles `kernel` in the current context.
fn compile(kernel: &Kernel, target: Target) -> Result<sys::CUfunction> {
    let c_string = |text: String| CString::new(text).expect("PTX holds no NUL");
    let (ptx, name) = (c_string(kernel.ptx(target)), c_string(kernel.name.clone()));
    let (mut module, mut function, mut log) = (ptr::null_mut(), ptr::null_mut(), [0u8; 2048]);
    let mut options =
        [sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER, sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(log.len())];
    let settings = [
        (Setting::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes as i32),
        // All of it, or else the driver's choice.
        (Setting::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, if kernel.residents > 1 { 100 } else { -1 }),
    ];
    let large_clusters =
        (target > Target::Sm80).then_some((Setting::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
    // SAFETY: both strings end in NUL, and the options describe `log` truly.
    unsafe {
        let status =
            sys::cuModuleLoadDataEx(&mut module, ptx.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr());
        check(status, "compile a kernel").map_err(|error| DeviceError(format!("{error} {}", text(&log))))?;
        check(sys::cuModuleGetFunction(&mut function, module, name.as_ptr()), "load a kernel")?;
        for (setting, value) in settings.into_iter().chain(large_clusters) {
            check(sys::cuFuncSetAttribute(function, setting, value), "configure a kernel")?;
        }
    }
    Ok(function)
}

impl Device for Driver {
    fn properties(&self) -> &Properties {
        &self.properties
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        let handle = self.within(|| {
            // Loading touches no stream, so it may happen while a graph is being captured.
            let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the pointer is valid; the second exchange undoes the first.
            let mut exchange = || check(unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }, "load a kernel");
            exchange()?;
            let function = compile(kernel, self.target());
            exchange().and(function)
        })?;
        let mut functions = self.functions.write().unwrap_or_else(PoisonError::into_inner);
        functions.push(Loaded { handle: handle as usize, threads: kernel.threads, shared_bytes: kernel.shared_bytes });
        Ok(Function(functions.len() - 1))
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise, and nothing is kept.
        unsafe { self.launch_keeping(launch, &mut None) }
    }

    unsafe fn launch_keeping(&self, launch: &Launch, kept: &mut Kept) -> Result<()> {
        let kept = match kept {
            Some(kept) => kept,
            None => {
                kept.insert(Box::new((self.loaded(launch.function), self.within(|| Encoded::new(launch.arguments))?)))
            }
        };
        let (function, encoded): &mut (Loaded, Encoded) = kept.downcast_mut().expect("this device kept it");
        let mut overlap = attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let mut attributes = [overlap, cluster_attribute(launch.cluster)];
        let overlaps = self.overlaps_launches && self.target() > Target::Sm80;
        let wanted = usize::from(!overlaps)..1 + usize::from(launch.cluster > 1);
        let config = function.config(launch.ctas, launch.stream, &mut attributes[wanted]);
        let pointers = encoded.pointers();
        self.within(|| {
            // SAFETY: there is one live value for each parameter, and the caller vouches for the memory.
            check(unsafe { sys::cuLaunchKernelEx(&config, function.handle(), pointers, ptr::null_mut()) }, "launch")
        })
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is valid.
        self.within(|| check(unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) }, "allocate memory"))?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: the caller's promise. Freeing fails only in a broken context, which the next call reports.
        _ = self.within(|| check(unsafe { sys::cuMemFree_v2(address) }, "free memory"));
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the device's side, and the slice for the host's.
        self.within(|| check(unsafe { sys::cuMemcpyHtoD_v2(to, from.as_ptr().cast(), from.len()) }, "copy to the GPU"))
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        let (host, bytes) = (to.as_mut_ptr().cast(), to.len());
        // SAFETY: the caller vouches for the device's side, and the slice for the host's.
        self.within(|| check(unsafe { sys::cuMemcpyDtoH_v2(host, from, bytes) }, "copy from the GPU"))
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: a context is current.
        self.within(|| check(unsafe { sys::cuCtxSynchronize() }, "finish its work"))
    }
}
