//! The arguments of the kernel.

use fearless_simd::Level;
use symcoll_core::Simd;
use symcoll_core::executor::Combine;

/// The memory of one pass.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    /// What to do with the sources.
    pub how: Combine,
    /// Where to read, in the order of combination. There is at least one.
    pub sources: &'a [*const u8],
    /// Where to write.
    pub targets: &'a [Target],
    /// More targets, in memory that other cores hold. They get a [`copy`](crate::copy) of the
    /// result from this core's cache.
    pub copy_targets: &'a [*mut u8],
    /// Bytes to skip at every source and target.
    pub start: usize,
    /// The byte at which to stop.
    pub end: usize,
}

/// A place to write.
#[derive(Clone, Copy)]
pub struct Target {
    /// Its first byte.
    pub address: *mut u8,
    /// Whether to bypass the cache. If so, call [`finish_streaming`](crate::finish_streaming)
    /// before telling anyone.
    pub streaming: bool,
}

/// A SIMD level that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Processor(pub(crate) Level);

impl Processor {
    /// The widest level available, up to `limit`.
    pub fn detect(limit: Simd) -> Self {
        let level = Level::new();
        Self(match limit {
            Simd::Baseline => Level::baseline(),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2 => level.as_avx2().map_or(level, Level::Avx2),
            _ => level,
        })
    }

    /// The name of the instruction set.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "AVX2",
            _ if cfg!(target_arch = "x86_64") => "SSE2",
            _ if cfg!(target_arch = "aarch64") => "NEON",
            _ => "scalar",
        }
    }
}
