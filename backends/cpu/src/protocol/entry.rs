//! One call of one rank, as its peers see it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use symcoll_core::Signature;
use symcoll_core::executor::Stage;

use crate::sync::AtomicU64;

/// Heap offsets and lengths of a rank's input and output. All zeros means no descriptor.
pub type Descriptor = [u64; 4];

/// One cache line of a rank's call queue. Only that rank writes it, and the call's eager buffer
/// follows it.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Entry {
    /// The low 32 bits of the call's number, above its stage. Ranks are never a whole queue apart,
    /// so those bits tell the calls apart.
    progress: AtomicU64,
    signature: [AtomicU64; 3],
    descriptor: [AtomicU64; 4],
}

impl Entry {
    /// Describes the call. Peers read this once they see the first [`Self::advance`].
    #[inline(always)]
    pub fn describe(&self, signature: Signature, descriptor: Descriptor) {
        for (word, value) in self.signature.iter().zip(signature.0) {
            word.store(value, Relaxed);
        }
        for (word, value) in self.descriptor.iter().zip(descriptor) {
            word.store(value, Relaxed);
        }
    }

    /// Publishes a stage, and with it all that this thread has written.
    #[inline(always)]
    pub fn advance(&self, call: u64, stage: Stage) {
        self.progress.store(call << 32 | u64::from(stage), Release);
    }

    /// The stage reached in `call`, or zero if the entry still holds an earlier one.
    #[inline(always)]
    pub fn stage(&self, call: u64) -> Stage {
        let progress = self.progress.load(Acquire);
        if progress >> 32 == call & 0xffff_ffff { progress as Stage } else { 0 }
    }

    #[inline(always)]
    pub fn signature(&self) -> Signature {
        Signature(self.signature.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Compares word by word: a vector compare would stall on the stores that built `signature`.
    #[inline(always)]
    pub fn agrees(&self, signature: Signature) -> bool {
        let words = self.signature.iter().zip(signature.0);
        words.fold(0, |differences, (word, ours)| differences | (word.load(Relaxed) ^ ours)) == 0
    }

    #[inline]
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor.each_ref().map(|word| word.load(Relaxed))
    }
}
