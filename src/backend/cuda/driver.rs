//! Loads the embedded kernels on a GPU, and holds the driver's handles for it.

use std::{
    collections::BTreeMap,
    ffi::CString,
    sync::{Mutex, PoisonError},
};

use anyhow::anyhow;
use cudarc::driver::{
    result::{self, DriverError},
    sys,
};

use super::kernel::Kernel;

#[repr(align(16))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

/// The most shared memory that consumer GPUs allow a block.
const MAX_SHARED_BYTES: i32 = 99 << 10;

pub fn describe_error(error: DriverError) -> anyhow::Error {
    let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    anyhow!("{text} ({:?})", error.0)
}

/// Each `Device` has its own stream, and destroys it. The context and the functions are shared, and
/// last as long as the process, since a context takes up to a second to create.
#[derive(Clone)]
pub struct Handles {
    pub context: sys::CUcontext,
    pub stream: sys::CUstream,
    /// Indexed by `Kernel as usize`.
    pub functions: Vec<sys::CUfunction>,
}

// SAFETY: a handle is only a name; `Device` guards its use.
unsafe impl Send for Handles {}

impl Handles {
    pub fn new(device: sys::CUdevice) -> Result<Self, DriverError> {
        static LOADED: Mutex<BTreeMap<sys::CUdevice, Handles>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = loaded.get(&device).cloned().map_or_else(|| Self::load(device), Ok)?;
        loaded.insert(device, shared.clone());
        // SAFETY: the context is never released.
        unsafe { result::ctx::set_current(shared.context) }?;
        Ok(Self {
            stream: result::stream::create(result::stream::StreamKind::NonBlocking)?,
            ..shared
        })
    }

    fn load(device: sys::CUdevice) -> Result<Self, DriverError> {
        // SAFETY: each handle is used straight after the call that made it, and the image is a
        // whole fatbin.
        unsafe {
            let context = result::primary_ctx::retain(device)?;
            result::ctx::set_current(context)?;
            let module = result::module::load_data(FATBIN.0.as_ptr().cast())?;
            let function = |kernel: Kernel| {
                let function = result::module::get_function(
                    module,
                    CString::new(kernel.name()).unwrap_or_default(),
                )?;
                let attribute =
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                result::function::set_function_attribute(function, attribute, MAX_SHARED_BYTES)
                    .map(|()| function)
            };
            let functions = Kernel::ALL.into_iter().map(function).collect::<Result<_, _>>()?;
            Ok(Self { context, functions, stream: result::stream::null() })
        }
    }
}
