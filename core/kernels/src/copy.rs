//! The fastest copy of a run of bytes into memory that another core may hold.

use std::ffi::c_void;

/// From this many bytes, the string instruction has paid for its start-up.
pub const LONG_COPY: usize = 512;

/// Copies `bytes` as machine code does, so a race with a peer, or an overlap, only mixes bytes.
///
/// A vector store to a line that another core has read must first fetch that line. `rep movsb`
/// overwrites whole lines without fetching them, which is five times as fast between two dies.
///
/// # Safety
///
/// `source` must be readable and `target` writable for `bytes`.
#[inline(always)]
pub unsafe fn copy(target: *mut u8, source: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= LONG_COPY && is_x86_feature_detected!("ermsb") {
        // SAFETY: the caller guarantees the bytes, and the direction flag is clear in Rust.
        return unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rdi") target => _, inout("rsi") source => _, inout("rcx") bytes => _,
                options(nostack, preserves_flags),
            )
        };
    }
    unsafe extern "C" {
        fn memmove(target: *mut c_void, source: *const c_void, bytes: usize) -> *mut c_void;
    }
    static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        memmove;
    // SAFETY: the caller guarantees the bytes. The volatile read hides which function this is.
    unsafe { (&raw const MEMMOVE).read_volatile()(target.cast(), source.cast(), bytes) };
}

/// Starts to fetch the line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch cannot fault, and changes nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
}
