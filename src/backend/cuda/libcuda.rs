//! The functions of NVIDIA's driver that the back end calls, loaded at run time.
//!
//! cudarc can load them too, but it panics if one is missing, and it tries `libcuda.so` first. On a
//! machine with the CUDA toolkit, that name can be a stub that hides the driver.

#![expect(non_snake_case, reason = "these are the driver's own names")]

use std::{
    ffi::{CStr, c_char, c_void},
    fmt, mem, ptr,
    sync::LazyLock,
};

use anyhow::{Result, anyhow};
use cudarc::driver::sys::{self, *};
use libloading::Library;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A `CUresult`. It is kept as a number, since a newer driver may return one that we do not know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DriverError(u32);

impl DriverError {
    pub const NOT_READY: Self = Self(CUresult::CUDA_ERROR_NOT_READY as u32);
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut text = ptr::null();
        // SAFETY: the driver gives a static C string, or leaves `text` null.
        let text = unsafe {
            (loaded().describe)(self.0, &raw mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        write!(f, "{} (CUDA error {})", text.to_string_lossy(), self.0)
    }
}

impl std::error::Error for DriverError {}

static FUNCTIONS: LazyLock<Result<Functions, String>> = LazyLock::new(|| {
    // SAFETY: loading the driver runs only its own initialisers.
    let library = unsafe { Library::new(LIBRARY) }
        .map_err(|_| format!("the NVIDIA driver ({LIBRARY}) is not installed"))?;
    Functions::find(library).map_err(|name| format!("the NVIDIA driver is too old to have {name}"))
});

/// This must succeed before any other function of this module is called.
pub fn load() -> Result<()> {
    FUNCTIONS.as_ref().map(drop).map_err(|reason| anyhow!("{reason}"))
}

pub fn is_installed() -> bool {
    // SAFETY: as above.
    unsafe { Library::new(LIBRARY) }.is_ok()
}

fn loaded() -> &'static Functions {
    FUNCTIONS.as_ref().expect("`load` has succeeded")
}

/// Returns what `call` writes through its pointer.
///
/// # Safety
/// Zeroes must be a valid `T`.
pub unsafe fn output<T>(
    call: impl FnOnce(*mut T) -> Result<(), DriverError>,
) -> Result<T, DriverError> {
    // SAFETY: the caller has promised it.
    let mut value = unsafe { mem::zeroed() };
    call(&raw mut value).map(|()| value)
}

macro_rules! driver_functions {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($kind),*) -> u32,)*
            describe: unsafe extern "C" fn(u32, *mut *const c_char) -> u32,
            _library: Library,
        }

        impl Functions {
            /// The error is the name of a missing function.
            fn find(library: Library) -> Result<Self, &'static str> {
                // SAFETY: the signatures are the driver's, and `Self` keeps the library loaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).or(Err(stringify!($name)))?,)*
                        describe: *library.get("cuGetErrorString").or(Err("cuGetErrorString"))?,
                        _library: library,
                    })
                }
            }
        }

        $(
            // This compiles only if cudarc's bindings, made from NVIDIA's header, agree.
            const _: unsafe fn($($kind),*) -> CUresult = sys::$name;

            #[allow(clippy::too_many_arguments, reason = "the signature is the driver's")]
            pub unsafe fn $name($($argument: $kind),*) -> Result<(), DriverError> {
                // SAFETY: the caller follows the driver's documentation.
                match unsafe { (loaded().$name)($($argument),*) } {
                    0 => Ok(()),
                    code => Err(DriverError(code)),
                }
            }
        )*
    };
}

driver_functions! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: *mut i32);
    cuDeviceGetCount(count: *mut i32);
    cuDeviceGet(device: *mut CUdevice, ordinal: i32);
    cuDeviceGetName(name: *mut c_char, capacity: i32, device: CUdevice);
    cuDeviceGetAttribute(value: *mut i32, which: CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuFuncSetAttribute(function: CUfunction, which: CUfunction_attribute, value: i32);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemFree_v2(address: u64);
    cuMemHostAlloc(memory: *mut *mut c_void, bytes: usize, flags: u32);
    cuMemFreeHost(memory: *mut c_void);
    cuMemHostRegister_v2(memory: *mut c_void, bytes: usize, flags: u32);
    cuMemHostUnregister(memory: *mut c_void);
    cuMemsetD8Async(to: u64, byte: u8, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream);
    cuStreamCreate(stream: *mut CUstream, flags: u32);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamQuery(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    cuLaunchKernel(
        function: CUfunction, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared_bytes: u32, stream: CUstream, arguments: *mut *mut c_void,
        extra: *mut *mut c_void
    );
    cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: u32);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
}
