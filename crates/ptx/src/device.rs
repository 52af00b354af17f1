//! What runs kernels: the CUDA driver, or the simulator.

use crate::Capability;
use std::any::Any;

use crate::ir::Kernel;

/// A failure of the driver, or a fault that the simulator found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

/// The numbers of CTAs that a cluster may have.
pub const CLUSTER_SIZES: [u32; 6] = [2, 3, 4, 6, 8, 16];

/// What a planner needs to know about a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Properties {
    /// The product name.
    pub name: String,
    /// The compute capability.
    pub capability: Capability,
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// The shared memory of a multiprocessor.
    pub shared_bytes: u32,
    /// The size of the second-level cache.
    pub l2_bytes: u64,
    /// How many clusters of each of the [`CLUSTER_SIZES`] run at once, if each CTA fills a multiprocessor.
    pub clusters: [u32; CLUSTER_SIZES.len()],
}

impl Properties {
    /// The most shared memory that each of `residents` CTAs on a multiprocessor may ask for.
    pub fn shared_bytes_each(&self, residents: u32) -> u32 {
        const KEPT_BY_THE_SYSTEM: u32 = 1024;
        self.shared_bytes / residents - KEPT_BY_THE_SYSTEM
    }
}

/// How the 16-byte pieces of a shared-memory row are permuted. The value is the row's length in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Swizzle {
    /// Rows of 32 bytes.
    B32 = 32,
    /// Rows of 64 bytes.
    B64 = 64,
    /// Rows of 128 bytes.
    B128 = 128,
}

impl Swizzle {
    /// The 16-bit elements in a row.
    pub fn columns(self) -> u32 {
        self as u32 / 2
    }
}

/// The arguments of `cuTensorMapEncodeTiled` for a five-dimensional tensor, innermost axis first.
///
/// Loads give zero outside `shape`, and stores skip those elements. Only addresses that a copy touches need be
/// mapped, and axes may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMap {
    /// Where the element with coordinates zero would be.
    pub address: u64,
    /// The size of an element.
    pub element_bytes: u32,
    /// The size of each axis.
    pub shape: [u64; 5],
    /// The step, in bytes, along each axis but the first.
    pub strides: [u64; 4],
    /// How many elements one copy moves along each axis.
    pub tile: [u32; 5],
    /// The layout of a tile in shared memory.
    pub swizzle: Swizzle,
    /// Whether the cache fetches 256 bytes at a time from memory, instead of 128.
    pub fetches_wide: bool,
}

/// The value of one kernel parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// A scalar's bits, zero-extended.
    Scalar(u64),
    /// A tensor map.
    TensorMap(TensorMap),
}

/// A `CUstream`; zero is the legacy default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub usize);

/// A kernel that a device has loaded. It stays loaded for as long as the device lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function(pub usize);

/// One run of a kernel.
///
/// The grid may start while earlier work on its stream is finishing, so a kernel must pass
/// [`AwaitEarlierGrids`](crate::ir::Op::AwaitEarlierGrids) before it touches global memory.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// The kernel.
    pub function: Function,
    /// The number of CTAs, a multiple of the cluster size.
    pub ctas: u32,
    /// CTAs in a cluster: 1, or one of the [`CLUSTER_SIZES`].
    pub cluster: u32,
    /// One value for each of the kernel's parameters.
    pub arguments: &'a [Argument],
    /// Where the work is queued.
    pub stream: Stream,
}

/// What a device has worked out for one launch, and need not work out again for its repeats.
pub type Kept = Option<Box<dyn Any>>;

/// A GPU, real or simulated. Any thread may call any method.
pub trait Device: Send + Sync {
    /// What the device is.
    fn properties(&self) -> &Properties;

    /// Compiles and loads `kernel`.
    fn load(&self, kernel: &Kernel) -> Result<Function, DeviceError>;

    /// Queues a kernel.
    ///
    /// # Safety
    /// The function and stream belong to this device, and the memory that the kernel touches stays valid until it ends.
    unsafe fn launch(&self, launch: &Launch) -> Result<(), DeviceError>;

    /// [`Device::launch`], for a launch that may be repeated.
    ///
    /// # Safety
    /// As for that; and `kept` is empty, or was left by a launch here that differs only in its stream.
    unsafe fn launch_keeping(&self, launch: &Launch, _kept: &mut Kept) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(launch) }
    }

    /// Reserves `bytes` (at least one) of uninitialised memory, aligned to 256 bytes.
    fn allocate(&self, bytes: usize) -> Result<u64, DeviceError>;

    /// Returns memory to the device.
    ///
    /// # Safety
    /// `address` came from [`Device::allocate`], and nothing uses it afterwards.
    unsafe fn free(&self, address: u64);

    /// Copies host memory to the device, in order with the default stream.
    ///
    /// # Safety
    /// The destination is device memory that the caller may write.
    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<(), DeviceError>;

    /// Waits for the default stream, then copies device memory to the host.
    ///
    /// # Safety
    /// The source is device memory that the caller may read.
    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<(), DeviceError>;

    /// Waits for all work on the device.
    fn synchronize(&self) -> Result<(), DeviceError>;
}
