//! Ranks that make different calls.

use symcoll::{Buffers, Cause, Collective, DType, ElementType, Op, Result, Team};

use crate::support::job::{Launch, variable};
use crate::{fails, pause};

const BIG: usize = 8 << 20;

/// What rank 1 does is chosen by the flag. Then come the two calls as the error must show them.
type Quarrel = (fn(&Team, bool) -> Result<()>, &'static str, &'static str);

/// Sums `count` elements, and checks that nothing after them is written.
fn sum(world: &Team, count: usize, symmetric: bool) -> Result<()> {
    let (mut buffer, mut vector) = (world.buffer::<f32>(BIG + 16)?, vec![0.0; BIG + 16]);
    let data = if symmetric { &mut buffer[..] } else { &mut vector[..] };
    data.fill(1.0);
    let outcome = world.allreduce_in_place(&mut data[..count], Op::Sum);
    pause(20);
    assert!(outcome.is_err() && data[count..].iter().all(|&one| one == 1.0));
    outcome
}

fn pick<T>(odd: bool, usual: T, other: T) -> T {
    if odd { other } else { usual }
}

const QUARRELS: [Quarrel; 20] = [
    (
        |world, odd| {
            let element = pick(odd, DType::U8.into(), ElementType::BOOL);
            world.collective(Collective::Broadcast { root: 1 }, element, Buffers::InPlace(&mut [1]))
        },
        "1 x u8",
        "1 x bool",
    ),
    (
        |world, odd| {
            world
                .window_of(pick(odd, DType::F32.into(), ElementType::complex(DType::F32)), 2)
                .map(drop)
        },
        "2 x f32",
        "complex",
    ),
    // Rank 1's second call must not pass for the one that was refused.
    (
        |world, odd| {
            let _ = odd.then(|| world.subteam_among(&[0, 1, 2, 9], 5));
            world.subteam_among(&[0, 1, 2], 5).map(drop)
        },
        "split with a list",
        "split with a list",
    ),
    (
        |world, odd| sum(world, pick(odd, 0, 1), false),
        "allreduce of 0 x f32 sum",
        "allreduce of 1 x f32 sum",
    ),
    (|world, odd| sum(world, pick(odd, 8, BIG), false), "of 8 x f32", "of 8388608 x f32"),
    (|world, odd| sum(world, pick(odd, 8, BIG), true), "of 8 x f32", "of 8388608 x f32"),
    (
        |world, odd| sum(world, pick(odd, 409_600, 409_598), true),
        "of 409600 x f32",
        "of 409598 x f32",
    ),
    (
        |world, odd| world.allreduce_in_place(&mut [1], pick(odd, Op::Sum, Op::Max)),
        "i32 sum",
        "i32 max",
    ),
    (
        |world, odd| world.allreduce_in_place(&mut [1.0], Op::ScaledSum(pick(odd, 0.5, 0.25))),
        "by 0.5",
        "by 0.25",
    ),
    (
        |world, odd| {
            if odd {
                world.allreduce_in_place(&mut [1u32], Op::Sum)
            } else {
                world.allreduce_in_place(&mut [1f32], Op::Sum)
            }
        },
        "1 x f32",
        "1 x u32",
    ),
    (
        |world, odd| if odd { world.barrier() } else { world.broadcast(&mut [1u8], 0) },
        "broadcast of 1 x u8",
        "barrier",
    ),
    // Two roots, which wait for nobody; and then no root, so that all wait.
    (|world, odd| world.broadcast(&mut [1u8], pick(odd, 0, 1)), "root 0", "root 1"),
    (|world, odd| world.broadcast(&mut [1u8], pick(odd, 1, 0)), "root 1", "root 0"),
    (
        |world, odd| world.buffer::<u8>(pick(odd, 100, 200)).map(drop),
        "buffer of 100 x u8",
        "buffer of 200 x u8",
    ),
    (
        |world, odd| {
            if odd { world.window::<u8>(9).map(drop) } else { world.buffer::<u8>(9).map(drop) }
        },
        "buffer of 9",
        "window of 9",
    ),
    (
        |world, odd| world.subteam(pick(odd, &[0, 1], &[1, 0])).map(drop),
        "split with a list",
        "split with a list",
    ),
    (
        |world, odd| world.allgatherv_in_place(&mut [0u8; 3], pick(odd, &[1, 1, 1], &[2, 1, 0])),
        "allgatherv of 3",
        "allgatherv of 3",
    ),
    (
        |world, odd| {
            world.alltoallv(
                &[0u8; 4][..pick(odd, 3, 4)],
                &mut [0; 3],
                &[pick(odd, 1, 2), 1, 1],
                &[1; 3],
            )
        },
        "alltoallv of 1 x u8 from rank 1",
        "alltoallv of 2 x u8 to rank 0",
    ),
    // Rank 1 ignores its own error. Its next call must not pass for the one that was refused.
    (
        |world, odd| {
            world
                .allreduce(&[1, 1][..pick(odd, 1, 2)], &mut [0], Op::Sum)
                .or_else(|_| world.allreduce(&[1], &mut [0], Op::Sum))
        },
        "allreduce of 1 x i32 sum",
        "a call with invalid arguments",
    ),
    (
        |world, odd| {
            if odd {
                world.send(&[0u8; 9], 0, 5)
            } else if world.rank() == 0 {
                world.recv(&mut [0u8; 8], 1, 5).map(drop)
            } else {
                Ok(())
            }
            .and_then(|()| world.barrier())
        },
        "recv of up to 8 x u8 with tag 5",
        "send of 9 x u8 with tag 5",
    ),
];

#[test]
fn every_rank_learns_of_both_calls() {
    for quarrel in 0..QUARRELS.len() {
        let mut job = Launch::new(3).set("QUARREL", quarrel).start(|| {
            let (world, (call, usual, odd)) =
                (symcoll::init()?, QUARRELS[variable::<usize>("QUARREL").unwrap()]);
            // Across hosts, a rank that has no dealings with rank 1 may be done before anyone knows.
            let is_bystander = world.rank() == 2 && world.hosts()[2] > 0;
            let error = match call(&world, world.rank() == 1).and_then(|()| world.close()) {
                Ok(()) if is_bystander => return Ok(()),
                outcome => outcome.unwrap_err(),
            };
            let Some(Cause::Mismatch { ranks, calls }) = error.cause() else { panic!("{error}") };
            let of_rank_1 = ranks.iter().position(|&rank| rank == 1).unwrap();
            assert!(
                calls[of_rank_1].contains(odd) && calls[1 - of_rank_1].contains(usual),
                "{error}"
            );
            Ok(())
        });
        job.succeeds_without(&[]);
    }
}

#[test]
fn roots_that_never_close_learn_within_the_ring() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        let calls = (0..5).try_for_each(|_| world.broadcast(&mut [0u8], world.rank()));
        fails(calls, &["broadcast #1 on team \"world\": rank 0 made broadcast of 1 x u8 with root 0, but rank 1 made"]);
        Ok(())
    });
    job.succeeds_without(&[]);
}
