//! The two libraries, and the devices that they know.

use super::{
    outcome::{created, returned},
    sys::*,
};
use std::{
    ffi::CStr,
    fmt, io,
    ptr::{NonNull, null_mut},
    sync::OnceLock,
};

/// Loaded once and never unloaded, because the libraries keep state for the whole process.
pub(super) struct Library {
    pub(super) verbs: Ibverbs,
    pub(super) cm: Rdmacm,
}

impl Library {
    pub(super) fn get() -> io::Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(|cause| {
            let reason = format!("{cause}; install libibverbs and librdmacm, version 35 or later");
            io::Error::new(io::ErrorKind::NotFound, reason)
        })
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: these names stand for the ABI that the bindings were made from.
        let library = unsafe {
            Self {
                verbs: Ibverbs::new("libibverbs.so.1")?,
                cm: Rdmacm::new("librdmacm.so.1")?,
            }
        };
        library.protect_against_fork();
        Ok(library)
    }

    /// On older kernels a fork would leave the device writing to pages that the parent has lost.
    fn protect_against_fork(&self) {
        // SAFETY: neither call has a precondition.
        let protected = unsafe {
            match self.verbs.ibv_is_fork_initialized() {
                IBV_FORK_DISABLED => returned(self.verbs.ibv_fork_init()),
                _ => Ok(()),
            }
        };
        if let Err(error) = protected {
            tracing::warn!(%error, "registered memory is not protected against fork");
        }
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Library").finish_non_exhaustive()
    }
}

/// A snapshot of the host's devices.
pub(super) struct DeviceList {
    library: &'static Library,
    devices: NonNull<*mut ibv_device>,
}

impl DeviceList {
    pub(super) fn new(library: &'static Library) -> io::Result<Self> {
        // SAFETY: the count is optional.
        match created(unsafe { library.verbs.ibv_get_device_list(null_mut()) }) {
            Ok(devices) => Ok(Self { library, devices }),
            Err(cause) if cause.raw_os_error() == Some(libc::ENOSYS) => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "the kernel has no RDMA support, or its module ib_uverbs is not loaded",
            )),
            Err(cause) => Err(cause),
        }
    }

    /// The devices with reliable connections, by name. The pointers last as long as the list.
    pub(super) fn iter(&self) -> impl Iterator<Item = (String, NonNull<ibv_device>)> {
        (0..)
            // SAFETY: the array ends with a null pointer, where this stops.
            .map_while(|index| NonNull::new(unsafe { self.devices.add(index).read() }))
            .filter_map(|pointer| {
                // SAFETY: the list keeps its devices alive.
                let device = unsafe { pointer.as_ref() };
                matches!(
                    device.transport_type,
                    IBV_TRANSPORT_IB | IBV_TRANSPORT_IWARP
                )
                .then(|| (name_of(device), pointer))
            })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        let devices = self.devices.as_ptr();
        // SAFETY: the list is freed once. Open contexts hold their devices themselves.
        unsafe { self.library.verbs.ibv_free_device_list(devices) }
    }
}

pub(super) fn name_of(device: &ibv_device) -> String {
    let bytes = device.name.map(|byte| byte.to_ne_bytes()[0]);
    let name = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    name.to_string_lossy().into_owned()
}
