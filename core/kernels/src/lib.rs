//! The one kernel under every collective: it reads N sources, combines them in order, and writes M
//! targets, in a single pass. It is built for each SIMD level, and chosen at run time.

mod arguments;
mod convert;
mod copy;
mod float_mode;
mod fold;
mod lanes;
mod mean;
mod pass;
mod store;
mod word;

use std::mem::MaybeUninit;

use symcoll_core::executor::Combine;
use symcoll_core::{DType, F8E4M3, F8E5M2, Op, Scalar, bf16, f16};

pub use arguments::{Pass, Processor, Target};
pub use convert::{finish, widen_input};
pub use copy::{LONG_COPY, copy, prefetch};
pub use store::finish_streaming;
pub use word::{load_word, store_word};

use crate::fold::{And, Avg, Max, Min, Or, Prod, ScaledSum, Sum, Xor};
use crate::lanes::Lane;
use crate::mean::Averaged;
use crate::pass::{Body, run};

/// The kernel for one element type and operator.
#[derive(Clone, Copy)]
pub struct Kernel {
    body: Body,
    factor: f64,
}

impl Kernel {
    /// The kernel that only copies.
    pub const COPY: Self = Self { body: run::<u32, Or>, factor: 1.0 };

    /// The kernel that reduces `dtype` by `op`. A pair that [`Op::check`] refuses gets a copy.
    #[inline]
    pub fn new(dtype: DType, op: Op) -> Self {
        let row = &BODIES[dtype as usize];
        Self { body: row[symcoll_core::OpKind::from(op) as usize], factor: op.factor() }
    }

    /// Runs one pass.
    ///
    /// # Safety
    ///
    /// Bytes `start..end` of every source must be readable, and of every target writable. They need
    /// no alignment. For a reduction both bounds are whole elements, and a target that overlaps a
    /// source is equal to it. A copy target overlaps nothing.
    #[inline]
    pub unsafe fn run(self, processor: Processor, pass: &Pass) {
        // SAFETY: the caller guarantees the memory.
        unsafe {
            match pass.copy_targets {
                [] => self.run_targets(processor, pass),
                _ => self.run_with_copies(processor, pass),
            }
        }
    }

    /// [`Self::run`] on vectors of one length. It returns the result, or one for each prefix.
    pub fn apply(self, processor: Processor, how: Combine, inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let end = inputs[0].len();
        assert!(inputs.iter().all(|input| input.len() == end));
        let mut results = vec![vec![0; end]; if how == Combine::Prefix { inputs.len() } else { 1 }];
        let sources = &Vec::from_iter(inputs.iter().map(Vec::as_ptr));
        let target = |bytes: &mut Vec<u8>| Target { address: bytes.as_mut_ptr(), streaming: false };
        let targets = &Vec::from_iter(results.iter_mut().map(target));
        // SAFETY: each vector holds `end` bytes, and the results overlap nothing.
        unsafe {
            self.run(processor, &Pass { how, sources, targets, copy_targets: &[], start: 0, end })
        };
        results
    }

    #[inline(always)]
    unsafe fn run_targets(self, processor: Processor, pass: &Pass) {
        if pass.how == Combine::Copy {
            // SAFETY: the caller guarantees the memory.
            return unsafe { pass::stream(processor.0, pass) };
        }
        let _mode = float_mode::Standard::enter();
        // SAFETY: the caller guarantees the memory.
        unsafe { (self.body)(processor.0, pass, self.factor) }
    }

    /// Works in chunks, each of which stays in this core's cache until it has been copied to the
    /// `copy_targets`.
    #[inline(never)]
    unsafe fn run_with_copies(self, processor: Processor, pass: &Pass) {
        const CHUNK: usize = 64 << 10;
        #[repr(align(64))]
        struct Bounce {
            _bytes: [u8; CHUNK / 4],
        }
        let mut bounce = MaybeUninit::<Bounce>::uninit();
        let is_copy = pass.how == Combine::Copy;
        let bounces = pass.targets.is_empty() && !is_copy;
        let chunk = if bounces { size_of::<Bounce>() } else { CHUNK };
        for start in (pass.start..pass.end).step_by(chunk) {
            let end = pass.end.min(start + chunk);
            let address = bounce.as_mut_ptr().cast::<u8>().wrapping_sub(start);
            let spare = [Target { address, streaming: false }];
            let targets = if bounces { &spare } else { pass.targets };
            let result = if is_copy { pass.sources[0] } else { targets[0].address };
            // SAFETY: the caller guarantees its memory, and the bounce holds `start..end`.
            unsafe {
                if !targets.is_empty() {
                    self.run_targets(processor, &Pass { targets, start, end, ..*pass });
                }
                for target in pass.copy_targets {
                    copy(target.add(start), result.wrapping_add(start), end - start);
                }
            }
        }
    }
}

/// Bodies by [`symcoll_core::OpKind`].
type Row = [Body; 9];

const fn float<T: Lane<Wide: Scalar>>() -> Row {
    let none = Kernel::COPY.body;
    let (sum, prod, min, max) = (run::<T, Sum>, run::<T, Prod>, run::<T, Min>, run::<T, Max>);
    [sum, prod, min, max, run::<T, Avg>, run::<T, ScaledSum>, none, none, none]
}

/// Only comparing and dividing see a sign, so the other bodies are those of the unsigned twin `U`.
const fn integer<T: Lane<Wide: Scalar>, U: Lane<Wide: Scalar>>() -> Row
where
    Averaged<T>: Lane,
{
    let (sum, prod, min, max) = (run::<U, Sum>, run::<U, Prod>, run::<T, Min>, run::<T, Max>);
    let (and, or, xor) = (run::<U, And>, run::<U, Or>, run::<U, Xor>);
    [sum, prod, min, max, run::<Averaged<T>, Avg>, run::<U, ScaledSum>, and, or, xor]
}

/// Rows by [`DType`].
static BODIES: [Row; 14] = [
    integer::<i8, u8>(),
    integer::<u8, u8>(),
    integer::<i16, u16>(),
    integer::<u16, u16>(),
    integer::<i32, u32>(),
    integer::<u32, u32>(),
    integer::<i64, u64>(),
    integer::<u64, u64>(),
    float::<F8E4M3>(),
    float::<F8E5M2>(),
    float::<f16>(),
    float::<bf16>(),
    float::<f32>(),
    float::<f64>(),
];
