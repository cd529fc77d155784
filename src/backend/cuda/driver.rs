//! Checks that a GPU and its driver can run the embedded kernels, loads them, and holds the
//! driver's handles.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::{CStr, CString},
    ptr,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute as Attribute, CUfunction, CUfunction_attribute,
    CUstream, CUstream_flags,
};

use super::{
    kernel::Kernel,
    libcuda::{self, *},
};

#[repr(align(16))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));
const NVCC_VERSION: &str = env!("NVCC_VERSION");

/// `cp.async` and bf16 tensor cores arrived with Ampere.
const OLDEST_CAPABILITY: i32 = 8;
/// The most shared memory that consumer GPUs allow a block.
pub const MAX_SHARED_BYTES: usize = 99 << 10;

pub struct OpenGpu {
    pub name: String,
    /// The nominal memory bandwidth, in bytes per second.
    pub bandwidth: f64,
    pub handles: Handles,
}

pub fn count_gpus() -> Result<u16> {
    libcuda::load()?;
    check_version()?;
    // SAFETY: these calls write only their plain outputs.
    unsafe {
        cuInit(0).context("the NVIDIA driver does not start")?;
        Ok(output(|count| cuDeviceGetCount(count))?.try_into()?)
    }
}

pub fn open(index: u16) -> Result<OpenGpu> {
    let (count, versions) = (count_gpus()?, check_version()?);
    ensure!(index < count, "there is no GPU {index}; the driver sees {count}");
    // SAFETY: these calls write only their plain outputs, and the device is the driver's own.
    let (device, name) = unsafe {
        let device = output(|device| cuDeviceGet(device, index.into()))?;
        (device, output::<[u8; 256]>(|name| cuDeviceGetName(name.cast(), 255, device))?)
    };
    let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
    // SAFETY: as above.
    let attribute = |which| unsafe { output(|value| cuDeviceGetAttribute(value, which, device)) };
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    ensure!(
        major >= OLDEST_CAPABILITY,
        "{name} has compute capability {major}.{minor}, and {OLDEST_CAPABILITY}.0 is needed"
    );
    let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0);
    let bus_bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0);
    let handles = Handles::new(device)
        .with_context(|| format!("the kernels do not load on {name} ({versions})"))?;
    Ok(OpenGpu { name, bandwidth: 2e3 * f64::from(kilohertz) * f64::from(bus_bits) / 8.0, handles })
}

/// Machine code runs on any driver for its major version of CUDA. Returns both versions in words.
fn check_version() -> Result<String> {
    // SAFETY: the call writes one integer.
    let version = unsafe { output(|version| cuDriverGetVersion(version)) }?;
    let (major, minor) = (version / 1000, version % 1000 / 10);
    let needed: i32 = NVCC_VERSION.split('.').next().unwrap_or_default().parse()?;
    let versions = format!(
        "the NVIDIA driver is for CUDA {major}.{minor}, and this build is for {NVCC_VERSION}"
    );
    ensure!(major >= needed, "{versions}; install a driver for CUDA {needed}.0 or later");
    Ok(versions)
}

/// # Safety
/// A context must be current.
pub unsafe fn new_stream() -> Result<CUstream, DriverError> {
    let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: the caller's promise.
    unsafe { output(|stream| cuStreamCreate(stream, flags)) }
}

/// Each `Device` has its own stream. Those of one GPU share its context and the functions, since a
/// context takes up to a second to create.
#[derive(Clone)]
pub struct Handles {
    device: CUdevice,
    pub context: CUcontext,
    pub stream: CUstream,
    /// Indexed by `Kernel as usize`, and then by variant.
    pub functions: Vec<Vec<CUfunction>>,
}

// SAFETY: a handle is only a name; `Device` guards its use.
unsafe impl Send for Handles {}

/// For each GPU in use, its shared handles and the number of their users.
static LOADED: Mutex<BTreeMap<CUdevice, (Handles, usize)>> = Mutex::new(BTreeMap::new());

impl Handles {
    fn new(device: CUdevice) -> Result<Self> {
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let (shared, users) = match loaded.entry(device) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((Self::load(device)?, 0)),
        };
        *users += 1;
        // SAFETY: the context is not released while it has a user.
        unsafe {
            cuCtxSetCurrent(shared.context)?;
            Ok(Self { stream: new_stream()?, ..shared.clone() })
        }
    }

    /// The last user gives the context back, which takes several hundred MB of the GPU's memory.
    ///
    /// # Safety
    /// These handles must not be used again.
    pub unsafe fn close(&self) -> Result<(), DriverError> {
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise.
        unsafe { cuStreamDestroy_v2(self.stream) }?;
        loaded.entry(self.device).and_modify(|(_, users)| *users -= 1);
        if loaded.get(&self.device).is_some_and(|&(_, users)| users == 0) {
            loaded.remove(&self.device);
            // SAFETY: it has no user left.
            unsafe { cuDevicePrimaryCtxRelease_v2(self.device) }?;
        }
        Ok(())
    }

    fn load(device: CUdevice) -> Result<Self> {
        // SAFETY: after a failure, nothing uses the context.
        unsafe {
            let context = output(|context| cuDevicePrimaryCtxRetain(context, device))?;
            let functions = Self::load_kernels(context)
                .inspect_err(|_| _ = cuDevicePrimaryCtxRelease_v2(device))?;
            Ok(Self { device, context, functions, stream: ptr::null_mut() })
        }
    }

    fn load_kernels(context: CUcontext) -> Result<Vec<Vec<CUfunction>>> {
        // SAFETY: each handle is used straight after the call that made it, and the image is a
        // whole fatbin.
        unsafe {
            cuCtxSetCurrent(context)?;
            let module = output(|module| cuModuleLoadData(module, FATBIN.0.as_ptr().cast()))?;
            let function = |name: String| {
                let name = CString::new(name)?;
                let function = output(|found| cuModuleGetFunction(found, module, name.as_ptr()))?;
                let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                cuFuncSetAttribute(function, limit, MAX_SHARED_BYTES as i32)?;
                Ok(function)
            };
            let variants = |kernel: Kernel| kernel.variants().into_iter().map(function).collect();
            Kernel::ALL.into_iter().map(variants).collect()
        }
    }
}
