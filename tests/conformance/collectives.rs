//! The collectives.

use std::time::Duration;

use strum::VariantArray;
use symcoll::{Collective, DType, Op, Result};
use symcoll_collectives::select::Table;
use symcoll_core::executor::{Platform, SLOTS};
use symcoll_core::{CallKind, OpKind, reference};

use crate::repeats;
use crate::support::backend::Backend;
use crate::support::oracle::{Arena, KINDS, Placement, Spec, Values};
use crate::support::random::{Dice, MOST_BYTES};

const REDUCTIONS: [CallKind; 4] =
    [CallKind::Allreduce, CallKind::Reduce, CallKind::ReduceScatter, CallKind::Scan];

/// Symmetric or not, in place or not, and for turn 4 each rank differently.
fn placement(turn: usize, rank: usize) -> Placement {
    let bits = if turn % 5 == 4 { rank + turn / 5 } else { turn % 5 };
    Placement { symmetric: bits & 1 == 0, in_place: bits & 2 != 0, shift: 0 }
}

pub fn small_counts<B: Backend>(backend: &B) -> Result<()> {
    let (rank, size) = (backend.team().rank(), backend.team().size());
    let mut arena = Arena::new(backend, 130 * 4 * size)?;
    for count in 0..=130 {
        for kind in KINDS {
            let spec = Spec { root: count % size, ..Spec::new(kind, DType::F32, count) };
            arena.run(backend, spec, placement(count, rank))?;
        }
    }
    Ok(())
}

pub fn thresholds<B: Backend>(backend: &B) -> Result<()> {
    let (rank, size) = (backend.team().rank(), backend.team().size());
    let table = |oversubscribed| {
        Table::new(
            Platform {
                oversubscribed,
                first_cache: symcoll_runtime::host::cores::caches().0,
                forced: None,
            },
            size,
        )
    };
    let mut edges = [table(false).thresholds(), table(true).thresholds()].concat();
    edges.extend([256, symcoll_kernels::LONG_COPY, edges[1] * (SLOTS + 1)]);
    let mut cases = Vec::from_iter(edges.iter().flat_map(|&bytes| KINDS.map(|kind| (bytes, kind))));
    cases.extend(KINDS.map(|kind| (table(false).direct_above(kind), kind)));
    cases.sort_by_key(|&(bytes, kind)| (bytes, kind as u8));
    cases.dedup();
    let mut arena = Arena::new(backend, (cases[cases.len() - 1].0 + 4) * size)?;
    let counts = cases
        .iter()
        .flat_map(|&(bytes, kind)| (bytes / 4 - 1..=bytes / 4 + 1).map(move |count| (count, kind)));
    for (turn, (count, kind)) in counts.enumerate() {
        let spec = Spec { root: turn % size, ..Spec::new(kind, DType::F32, count) };
        for choice in [0, 1, 2 + turn % 3] {
            arena.run(backend, spec, placement(choice, rank))?;
        }
    }
    Ok(())
}

pub fn ten_million_elements<B: Backend>(backend: &B) -> Result<()> {
    const COUNT: usize = 10_556_587;
    let (rank, size) = (backend.team().rank(), backend.team().size());
    let mut arena = Arena::new(backend, COUNT * 2)?;
    // Few ranks try every collective, and the others the first two.
    for (turn, kind) in KINDS.into_iter().take(if size == 3 { KINDS.len() } else { 2 }).enumerate()
    {
        let is_whole = matches!(
            kind,
            CallKind::Allreduce | CallKind::Broadcast | CallKind::Reduce | CallKind::Scan
        );
        let spec = Spec::new(kind, DType::BF16, if is_whole { COUNT } else { COUNT / size });
        for symmetric in [false, true] {
            arena.run(
                backend,
                spec,
                Placement { symmetric, in_place: (turn + rank) % 3 == 2, shift: 2 * (rank % 3) },
            )?;
        }
    }
    Ok(())
}

pub fn types_and_operators<B: Backend>(backend: &B) -> Result<()> {
    let mut arena = Arena::new(backend, 30_001 * 8 * backend.team().size())?;
    for (turn, &dtype) in DType::VARIANTS.iter().enumerate() {
        let ops = OpKind::VARIANTS
            .iter()
            .map(|kind| kind.with_factor(if dtype.is_integer() { -3.0 } else { 0.3 }));
        for op in ops.filter(|op| op.check(dtype).is_ok()) {
            for (kind, count) in
                REDUCTIONS.into_iter().flat_map(|kind| [(kind, 211), (kind, 30_001)])
            {
                let spec = Spec { op, ..Spec::new(kind, dtype, count) };
                arena.run(backend, spec, placement(turn + kind as usize, backend.team().rank()))?;
            }
        }
    }
    Ok(())
}

/// Inputs whose sum shows the order and the width in which it was taken.
pub fn one_answer<B: Backend>(backend: &B) -> Result<()> {
    let (mut arena, mut dice) =
        (Arena::new(backend, 64 << 20)?, Dice::new(1, backend.team().rank()));
    let cases: [(DType, Values, f64); 2] = [
        (DType::BF16, |rank, _, _| [256.0, 1.0, 1.0][rank], 258.0),
        (DType::F32, |rank, _, _| [1e8, 1.0, -1e8][rank], 0.0),
    ];
    for (dtype, values, sum) in cases {
        for (turn, count) in (0..=24).step_by(2).map(|bits| 1 << bits).enumerate() {
            dice.dawdle();
            let spec =
                Spec { values: Some(values), ..Spec::new(CallKind::Allreduce, dtype, count) };
            let result = arena.run(backend, spec, placement(turn, backend.team().rank()))?;
            // Where hosts interleave, rank order is not that of the tree.
            let is_in_order = backend.team().hosts().is_sorted();
            assert!(!is_in_order || result == reference::encode(dtype, [sum]).repeat(count));
        }
    }
    Ok(())
}

pub fn edge_values<B: Backend>(backend: &B) -> Result<()> {
    let size = backend.team().size();
    let mut arena = Arena::new(backend, 67 * 8)?;
    let mut check = |dtype: DType, op, seed, values: Values, right: f64| {
        let spec =
            Spec { op, seed, values: Some(values), ..Spec::new(CallKind::Allreduce, dtype, 67) };
        let result = arena.run(backend, spec, Placement::default())?;
        assert_eq!(
            reference::differences(dtype, &result, &reference::encode(dtype, [right; 67])),
            0,
            "{spec:?}"
        );
        Ok(())
    };
    for dtype in DType::VARIANTS.iter().copied().filter(|dtype| !dtype.is_integer()) {
        for odd_one in 0..size as u64 {
            for op in [Op::Min, Op::Max] {
                check(
                    dtype,
                    op,
                    odd_one,
                    |rank, _, odd| if rank as u64 == odd { f64::NAN } else { 1.0 },
                    f64::NAN,
                )?;
            }
            check(
                dtype,
                Op::Min,
                odd_one,
                |rank, _, odd| if rank as u64 == odd { -0.0 } else { 0.0 },
                -0.0,
            )?;
            check(
                dtype,
                Op::Max,
                odd_one,
                |rank, _, odd| if rank as u64 == odd { 0.0 } else { -0.0 },
                0.0,
            )?;
        }
    }
    check(DType::F16, Op::Avg, 0, |_, _, _| 60000.0, 60000.0)?;
    check(DType::I8, Op::Avg, 0, |_, _, _| 100.0, 100.0)?;
    check(DType::U16, Op::Avg, 0, |_, _, _| 65535.0, 65535.0)?;
    check(DType::I32, Op::Avg, 0, |_, _, _| i32::MIN.into(), i32::MIN.into())?;
    check(DType::I64, Op::Avg, 0, |_, _, _| i64::MIN as f64, i64::MIN as f64)?;
    check(DType::U64, Op::Avg, 0, |_, _, _| 1.5e19, 1.5e19)?;
    check(DType::F16, Op::Sum, 0, |_, _, _| 60000.0, f64::INFINITY)?;
    check(DType::F8E4M3, Op::Sum, 0, |_, _, _| -448.0, -448.0)?;
    check(DType::F8E5M2, Op::Sum, 0, |_, _, _| 57344.0, 57344.0)?;
    check(
        DType::F32,
        Op::Sum,
        0,
        |_, _, _| f32::from_bits(1).into(),
        f32::from_bits(size as u32).into(),
    )?;
    check(DType::U64, Op::Min, 0, |rank, _, _| if rank == 0 { 0.0 } else { -1.0 }, 0.0)?;
    match size {
        2 => check(DType::I16, Op::Sum, 0, |_, _, _| 16384.0, -32768.0),
        _ => check(DType::I32, Op::Avg, 0, |rank, _, _| [-1.0, -2.0, -2.0][rank], -1.0),
    }
}

pub fn shifted_views<B: Backend>(backend: &B) -> Result<()> {
    let (rank, size) = (backend.team().rank(), backend.team().size());
    let mut arena = Arena::new(backend, 20_011 * 4 * size)?;
    for turn in 0..15 {
        for (kind, count) in KINDS.into_iter().flat_map(|kind| [(kind, 77), (kind, 20_011)]) {
            let dtype = [DType::F32, DType::F16, DType::U8][turn % 3];
            let shift = (1 + (turn + 4 * rank) % 15) * dtype.size();
            arena.run(
                backend,
                Spec::new(kind, dtype, count),
                Placement { shift, ..placement(turn, rank) },
            )?;
        }
    }
    Ok(())
}

pub fn random_splits<B: Backend>(backend: &B) -> Result<()> {
    random(backend, repeats(10_000), Some(CallKind::Alltoallv))
}

pub fn random_calls<B: Backend>(backend: &B) -> Result<()> {
    random(backend, repeats(100_000), None)
}

pub fn few_random_calls<B: Backend>(backend: &B) -> Result<()> {
    random(backend, 100, None)
}

fn random<B: Backend>(backend: &B, calls: usize, kind: Option<CallKind>) -> Result<()> {
    let (rank, size) = (backend.team().rank(), backend.team().size());
    // A large team takes smaller blocks, so that the whole stays the same.
    let shrink = size.div_ceil(8);
    let (mut arena, mut dice) =
        (Arena::new(backend, MOST_BYTES * size / shrink)?, Dice::new(calls as u64, rank));
    for _ in 0..calls {
        let (spec, placement) = dice.call(size);
        dice.dawdle();
        arena.run(
            backend,
            Spec { kind: kind.unwrap_or(spec.kind), count: spec.count / shrink, ..spec },
            placement,
        )?;
    }
    Ok(())
}

pub fn sleeping_receiver<B: Backend>(backend: &B) -> Result<()> {
    let (rank, all) = (backend.team().rank(), Vec::from_iter(0..1000u32));
    let mut memory = backend.allocate(4000, false)?;
    match rank {
        0 => backend.upload(&mut memory, 0, bytemuck::cast_slice(&all)),
        1 => std::thread::sleep(Duration::from_millis(200)),
        _ => {}
    }
    for index in 0..1000 {
        backend.collective(
            Collective::Broadcast { root: 0 },
            DType::U32,
            (&mut memory, 4 * index..4 * index + 4),
            None,
        )?;
    }
    assert_eq!(backend.download(&memory, 0..4000)?, bytemuck::cast_slice(&all));
    Ok(())
}
