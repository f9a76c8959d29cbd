//! Ending the process, and work to do once its exit status is known.

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    /// glibc's `atexit` that passes the status.
    fn on_exit(hook: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Ends the process at once. Exit handlers could wait for a device that will never be idle.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: it takes no pointers.
    unsafe { nix::libc::_exit(status) }
}

/// Calls `hook` with the status that is passed to `exit`. Later hooks run first.
pub fn at_exit<F: FnOnce(i32) + Send + 'static>(hook: F) {
    extern "C" fn run<F: FnOnce(i32)>(status: c_int, hook: *mut c_void) {
        // SAFETY: it is the box from below, and each registration runs once.
        let hook = unsafe { Box::from_raw(hook.cast::<F>()) };
        hook(status);
    }
    // SAFETY: the C library is linked so that it is never unloaded, and Python unloads no module.
    unsafe { on_exit(run::<F>, Box::into_raw(Box::new(hook)).cast()) };
}
