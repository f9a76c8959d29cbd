//! Keeps a thread's flush-to-zero or rounding mode from changing the bits of a reduction.

use std::arch::asm;

/// Holds the IEEE default mode, and puts the thread's own back when dropped.
pub struct Standard {
    own: Option<usize>,
}

impl Standard {
    #[inline(always)]
    pub fn enter() -> Self {
        if is_standard() {
            return Self { own: None };
        }
        let own = read();
        write(own & !DEVIATIONS);
        Self { own: Some(own) }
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

/// Three sums show every deviation, in a fraction of the time that reading the mode takes.
#[inline(always)]
fn is_standard() -> bool {
    const TINY: f32 = f32::from_bits(1);
    const SMALL: f32 = 0.75 * f32::EPSILON;
    static ADDENDS: [f32; 4] = [TINY, SMALL, -SMALL, 0.0];
    // SAFETY: it reads a static. Being volatile, it keeps the sums from being done at compile time.
    let addends = unsafe { (&raw const ADDENDS).read_volatile() };
    let sums: [f32; 4] = std::array::from_fn(|lane| [TINY, 1.0, -1.0, 0.0][lane] + addends[lane]);
    sums.map(f32::to_bits) == [2, 0x3f80_0001, 0xbf80_0001, 0]
}

/// Flush-to-zero, rounding direction and denormals-are-zero, in MXCSR.
#[cfg(target_arch = "x86_64")]
const DEVIATIONS: usize = 0xe040;

/// Flush-to-zero and rounding direction, in FPCR.
#[cfg(target_arch = "aarch64")]
const DEVIATIONS: usize = 0x1c0_0000;

#[cold]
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
