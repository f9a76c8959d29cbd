//! Loads and stores of one aligned word of a window, as single instructions.
//!
//! A window may be viewed as several types, and a put of 8 bytes may cover two 32-bit signals.
//! Rust's atomics must not race with atomics of another size, but the processors define what such
//! races do. So these are written in assembly, which the compiler treats as opaque.

use std::arch::asm;

/// Reads the `bytes` at `address`, which are 1, 2, 4 or 8, with acquire ordering.
///
/// # Safety
///
/// They must be readable, and aligned to their size.
#[inline(always)]
pub unsafe fn load_word(address: *const u8, bytes: usize) -> u64 {
    let word;
    macro_rules! by {
        ($x86:literal, $arm:literal) => {{
            #[cfg(target_arch = "x86_64")]
            asm!($x86, in(reg) address, lateout(reg) word, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!($arm, in(reg) address, lateout(reg) word, options(nostack, preserves_flags));
        }};
    }
    // SAFETY: the caller guarantees the bytes.
    unsafe {
        match bytes {
            1 => by!("movzx {1:e}, byte ptr [{0}]", "ldarb {1:w}, [{0}]"),
            2 => by!("movzx {1:e}, word ptr [{0}]", "ldarh {1:w}, [{0}]"),
            4 => by!("mov {1:e}, [{0}]", "ldar {1:w}, [{0}]"),
            _ => by!("mov {1}, [{0}]", "ldar {1}, [{0}]"),
        }
    }
    word
}

/// Writes the low `bytes` of `word`, which are 1, 2, 4 or 8, with release ordering.
///
/// # Safety
///
/// They must be writable, and aligned to their size.
#[inline(always)]
pub unsafe fn store_word(address: *mut u8, bytes: usize, word: u64) {
    macro_rules! by {
        ($x86:literal, $arm:literal) => {{
            #[cfg(target_arch = "x86_64")]
            asm!($x86, in(reg) address, in(reg) word, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!($arm, in(reg) address, in(reg) word, options(nostack, preserves_flags));
        }};
    }
    // SAFETY: the caller guarantees the bytes.
    unsafe {
        match bytes {
            1 => by!("mov [{0}], {1:l}", "stlrb {1:w}, [{0}]"),
            2 => by!("mov [{0}], {1:x}", "stlrh {1:w}, [{0}]"),
            4 => by!("mov [{0}], {1:e}", "stlr {1:w}, [{0}]"),
            _ => by!("mov [{0}], {1}", "stlr {1}, [{0}]"),
        }
    }
}
