//! Seeded random calls.

use std::time::Duration;

use fastrand::Rng;
use strum::VariantArray;
use symcoll::{DType, Op};
use symcoll_core::OpKind;

use super::oracle::{KINDS, Placement, Spec};

/// The most bytes in a block of a random call: several tiles.
pub const MOST_BYTES: usize = 400 << 10;

/// One rank's source of chance.
pub struct Dice {
    /// Rolls the same on every rank.
    pub shared: Rng,
    pub own: Rng,
}

impl Dice {
    pub fn new(seed: u64, rank: usize) -> Self {
        Self { shared: Rng::with_seed(seed), own: Rng::with_seed(!seed ^ (rank as u64) << 32) }
    }

    /// A call for a team of `size`, and this rank's own choices for it. Most calls are small.
    pub fn call(&mut self, size: usize) -> (Spec, Placement) {
        let shared = &mut self.shared;
        let dtype = DType::VARIANTS[shared.usize(..DType::VARIANTS.len())];
        let op = OpKind::VARIANTS[shared.usize(..OpKind::VARIANTS.len())].with_factor(-3.0);
        let most = [MOST_BYTES, 32 << 10, 32 << 10, 2 << 10, 2 << 10]
            .get(shared.usize(..40))
            .copied()
            .unwrap_or(200);
        let spec = Spec {
            op: if op.check(dtype).is_ok() { op } else { Op::ScaledSum(0.1) },
            root: shared.usize(..size),
            seed: shared.u64(..),
            ..Spec::new(
                KINDS[shared.usize(..KINDS.len())],
                dtype,
                shared.usize(..=most / dtype.size()),
            )
        };
        // Left to each rank, all would rarely be symmetric at once.
        let symmetric = [true, true, false, self.own.bool()][shared.usize(..4)];
        let in_place = [true, false, self.own.bool()][shared.usize(..3)];
        (spec, Placement { symmetric, in_place, shift: self.own.usize(..16) * dtype.size() })
    }

    /// Now and then, falls behind the other ranks.
    pub fn dawdle(&mut self) {
        match self.own.u32(..300) {
            0 => std::thread::sleep(Duration::from_micros(self.own.u64(..3000))),
            1..10 => std::thread::yield_now(),
            _ => {}
        }
    }
}
