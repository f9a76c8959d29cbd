//! Keeps a thread's flush-to-zero or rounding mode from changing the bits of a reduction.

use std::arch::asm;

/// Holds the IEEE default mode, and puts the thread's own back when dropped.
pub struct Standard {
    own: Option<usize>,
}

impl Standard {
    #[inline]
    pub fn enter() -> Self {
        let own = Some(read()).filter(|mode| mode & DEVIATIONS != 0);
        if let Some(mode) = own {
            write(mode & !DEVIATIONS);
        }
        Self { own }
    }
}

impl Drop for Standard {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = self.own {
            write(mode);
        }
    }
}

/// Flush-to-zero, rounding direction and denormals-are-zero, in MXCSR.
#[cfg(target_arch = "x86_64")]
const DEVIATIONS: usize = 0xe040;

/// Flush-to-zero and rounding direction, in FPCR.
#[cfg(target_arch = "aarch64")]
const DEVIATIONS: usize = 0x1c0_0000;

#[inline]
fn read() -> usize {
    // SAFETY: this reads a control register into a local, and changes nothing else.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            let mut mode = 0u32;
            asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags));
            mode as usize
        }
        #[cfg(target_arch = "aarch64")]
        {
            let mode;
            asm!("mrs {}, fpcr", out(reg) mode, options(nomem, nostack, preserves_flags));
            mode
        }
    }
}

fn write(mode: usize) {
    // SAFETY: the mode is the one that Rust assumes, or the one that the caller came with.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &(mode as u32), options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("msr fpcr, {}", in(reg) mode, options(nostack));
    }
}
