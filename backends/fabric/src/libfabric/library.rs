//! The few functions that libfabric exports. The rest are in its objects' tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use nix::libc;
use symcoll_core::{Error, Result};

use super::abi::{Opaque, fi_fabric_attr, fi_info, fid_fabric};

pub struct Library {
    pub getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const fi_info,
        *mut *mut fi_info,
    ) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Opaque) -> c_int,
    pub version: unsafe extern "C" fn() -> u32,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let missing = |what| {
            Error::Startup(format!(
                "a job across hosts needs libfabric 1.17 or later: cannot load {what}"
            ))
        };
        // SAFETY: the library does nothing unsound as it loads, and is never unloaded.
        let library = keeping_signal_handlers(|| unsafe {
            libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW)
        });
        if library.is_null() {
            return Err(missing("libfabric.so.1"));
        }
        macro_rules! symbol {
            ($name:literal, $version:literal) => {
                // SAFETY: this version of the symbol has the field's type, whatever the library's
                // own.
                unsafe { function(libc::dlvsym(library, $name.as_ptr(), $version.as_ptr())) }
                    .ok_or_else(|| missing($name.to_str().unwrap_or_default()))?
            };
        }
        Ok(Self {
            getinfo: symbol!(c"fi_getinfo", c"FABRIC_1.3"),
            dupinfo: symbol!(c"fi_dupinfo", c"FABRIC_1.3"),
            freeinfo: symbol!(c"fi_freeinfo", c"FABRIC_1.3"),
            fabric: symbol!(c"fi_fabric", c"FABRIC_1.1"),
            version: symbol!(c"fi_version", c"FABRIC_1.0"),
            strerror: symbol!(c"fi_strerror", c"FABRIC_1.0"),
        })
    }

    /// Turns a negative status into an error.
    pub fn check(&self, name: &str, status: c_int) -> Result<()> {
        // SAFETY: it returns a static string.
        let text = || unsafe { CStr::from_ptr((self.strerror)(-status)) }.to_string_lossy();
        (status >= 0)
            .then_some(())
            .ok_or_else(|| Error::Startup(format!("{name} failed with {status}: {}", text())))
    }
}

/// # Safety
///
/// `F` is the type of the function at `address`, if that is not null.
unsafe fn function<F>(address: *mut c_void) -> Option<F> {
    // SAFETY: the caller guarantees the type, which is as large as a pointer.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// Some builds link a library that takes over Ctrl-C and the crash signals as it loads.
fn keeping_signal_handlers<R>(load: impl FnOnce() -> R) -> R {
    let signals =
        [libc::SIGINT, libc::SIGTERM, libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGSEGV];
    // SAFETY: each action is read from the kernel, and put back as it was.
    unsafe {
        let actions = signals.map(|signal| {
            let mut action = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            (signal, action)
        });
        let loaded = load();
        for (signal, action) in actions {
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
        loaded
    }
}
