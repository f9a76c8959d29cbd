//! What only the host's memory has: slices, pointers, locks and threads.

use memmap2::MmapMut;
use nix::sys::mman::{ProtFlags, mprotect};
use symcoll::{Cmp, DType, Error, Op, Result, Signal, Team};

use crate::support::oracle::{Arena, KINDS, Placement, Spec};

pub fn several_cores(world: &Team) -> Result<()> {
    const COUNT: usize = 1_200_003;
    let mut arena = Arena::new(world, COUNT * 2 * world.size())?;
    for kind in KINDS {
        arena.run(
            world,
            Spec::new(kind, DType::F16, COUNT),
            Placement { symmetric: true, in_place: false, shift: 6 },
        )?;
    }
    let (window, data) = (world.window::<u32>(COUNT)?, Vec::from_iter(0..COUNT as u32));
    let source = world.start_put(&window, 0, data, 1 - world.rank()).wait()?;
    assert!(world.start_get(vec![0; COUNT], &window, 0, 1 - world.rank()).wait()? == source);
    Ok(())
}

/// A read or write past the end of the buffer would fault.
pub fn unmapped_neighbour(world: &Team) -> Result<()> {
    const BYTES: usize = 1 << 20;
    let mut memory = MmapMut::map_anon(2 * BYTES).unwrap();
    let beyond = std::ptr::NonNull::from(&mut memory[BYTES..]).cast();
    // SAFETY: the second half of the mapping is never used again.
    unsafe { mprotect(beyond, BYTES, ProtFlags::PROT_NONE) }.unwrap();
    let (floats, size) = (bytemuck::cast_slice_mut::<u8, f32>(&mut memory[..BYTES]), world.size());
    for count in (1..=70).chain([1021, 50_021]).map(|count| count * size) {
        let view = &mut floats[BYTES / 4 - count..];
        view.fill(1.0);
        world.allreduce_in_place(view, Op::Sum)?;
        world.alltoall_in_place(view)?;
        world.broadcast(view, count % 2)?;
        assert!(view.iter().all(|&sum| sum == size as f32));
    }
    Ok(())
}

/// Each typed method, on three ranks.
pub fn typed_calls(world: &Team) -> Result<()> {
    let (rank, own) = (world.rank(), world.rank() as i32 + 1);
    let (mut one, mut three, mut six) = ([0], [0; 3], [0; 6]);
    let row = [own, 10 * own, 100 * own];
    world.allreduce(&row, &mut three, Op::Max)?;
    assert_eq!(three, [3, 30, 300]);
    world.broadcast_from(&row, &mut three, 1)?;
    assert_eq!(three, [2, 20, 200]);
    world.alltoall(&row, &mut three)?;
    assert_eq!(three, [1, 2, 3].map(|from| from * 10i32.pow(rank as u32)));
    world.alltoallv(&[own; 3], &mut three, &[1; 3], &[1; 3])?;
    assert_eq!(three, [1, 2, 3]);
    world.allgather(&[-own], &mut three)?;
    assert_eq!(three, [-1, -2, -3]);
    world.allgatherv(&row[..=rank], &mut six, &[1, 2, 3])?;
    assert_eq!(six, [1, 2, 20, 3, 30, 300]);
    world.reduce_scatter(&row, &mut one, Op::Sum)?;
    assert_eq!(one, [[6, 60, 600][rank]]);
    world.reduce_scatterv(&row, &mut three[..[2, 0, 1][rank]], Op::Min, &[2, 0, 1])?;
    assert_eq!(three, [[1, 10, -3], [-1, -2, -3], [100, -2, -3]][rank]);
    world.reduce(&[own], &mut one, Op::Prod, 2)?;
    assert_eq!(one, [[6, 60, 6][rank]]);
    world.gather(&[own], &mut six[..3], 0)?;
    assert_eq!(six[..3], if rank == 0 { [1, 2, 3] } else { [1, 2, 20] });
    world.scatter(&row, &mut one, 2)?;
    assert_eq!(one, [[3, 30, 300][rank]]);
    world.scan(&[own], &mut one, Op::Sum)?;
    assert_eq!(one, [[1, 3, 6][rank]]);
    Ok(())
}

/// When every rank passes the same bad argument, each gets told, and the team goes on.
pub fn bad_arguments(world: &Team) -> Result<()> {
    let other = world.split(0, 0)?.window::<u8>(1)?;
    let (mut ints, mut floats) = ([7; 4], [7.0f32; 4]);
    let outcomes = [
        (
            world.allreduce(&[1; 3], &mut ints, Op::Sum),
            "allreduce: the output holds 4 x i32, but in a team of 2 it must hold 3",
        ),
        (world.allreduce_in_place(&mut floats, Op::Xor), "xor needs integers, not f32"),
        (world.allreduce_in_place(&mut ints, Op::ScaledSum(0.5)), "i32 cannot be scaled by 0.5"),
        (world.broadcast(&mut ints, 2), "broadcast: there is no root 2 in a team of 2"),
        (
            world.alltoall_in_place(&mut ints[..3]),
            "alltoall: 3 elements do not divide evenly among 2 ranks",
        ),
        (
            world.allgatherv_in_place(&mut ints, &[4]),
            "allgatherv: a team of 2 needs 2 counts, not 1",
        ),
        (world.allgatherv_in_place(&mut ints, &[usize::MAX, 5]), "allgatherv: the counts overflow"),
        (
            world.alltoallv_in_place(&mut ints, &[1, 3], &[3, 1]),
            "must send and receive the same counts",
        ),
        (world.subteam(&[0, 0]).map(drop), "rank 0 is listed twice"),
        (world.split_strided(0, -1, 2).map(drop), "run off the team"),
        (world.split_strided(0, 1, usize::MAX).map(drop), "there is no rank 2"),
        (world.split_2d(0).map(drop), "a row cannot have 0 ranks"),
        (world.send(&ints, 2, 0), "send: there is no rank 2"),
        (world.put(&other, 0, &[1], 0), "the window was allocated by another team"),
    ];
    for (outcome, message) in outcomes {
        assert!(
            matches!(&outcome, Err(Error::Invalid(found)) if found.contains(message)),
            "{outcome:?} lacks {message}"
        );
    }
    assert_eq!((ints, floats), ([7; 4], [7.0; 4]));
    world.allreduce_in_place(&mut ints, Op::Sum).map(|()| assert_eq!(ints, [14; 4]))
}

pub fn strides_and_pointers(world: &Team) -> Result<()> {
    let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    let (window, flag) = (world.window::<u16>(8)?, world.window::<u32>(2)?);
    let source = [1, 0, 2, 0, 3].map(|value| value + 10 * world.rank() as u16);
    world.put_strided(window.at(1), 3, source.iter().step_by(2), next)?;
    assert!(world.put_strided(window.at(2), 3, source.iter().step_by(2), next).is_err());
    world.fence()?;
    world.start_put_signal(&window, 0, [99], flag.at(0), Signal::Set(1), next).wait()?;

    assert_eq!(flag.wait(0, 0)?, 1);
    assert!(flag.test(0, Cmp::Eq, 1)? && flag.fetch(0)? == 1);
    let (mut all, mut picked, base) = ([0; 8], [0; 3], 10 * previous as u16);
    window.read(0, &mut all)?;
    assert_eq!(all, [99, base + 1, 0, 0, base + 2, 0, 0, base + 3]);
    world.get_strided(picked.iter_mut().rev(), window.at(1), 3, world.rank())?;
    assert_eq!(picked, [base + 3, base + 2, base + 1]);

    if world.hosts()[next] != world.hosts()[world.rank()] {
        assert!(flag.peer_ptr(next).unwrap_err().to_string().contains("on another host"));
        world.put_one(flag.at(1), 5, next)?;
        return flag.wait_until(1, Cmp::Eq, 5).map(drop);
    }
    // This store rings no doorbell, and comes once its reader is asleep.
    std::thread::sleep(std::time::Duration::from_millis(20 * world.rank() as u64));
    // SAFETY: the element exists, and its owner only loads it atomically.
    unsafe { flag.peer_ptr(next)?.add(1).write_volatile(5) };
    flag.wait_until(1, Cmp::Eq, 5).map(drop)
}

/// Far more than the limit passes through the heap, although ranks drop at different times.
pub fn memory_is_reused(world: &Team) -> Result<()> {
    let mut held = std::collections::VecDeque::new();
    for turn in 0..30 {
        let mut buffer = world.buffer::<u8>((8 << 20) + turn * 4099)?;
        assert!(
            buffer.as_ptr().addr().is_multiple_of(4096)
                && buffer.iter().step_by(509).all(|&byte| byte == 0)
        );
        buffer.fill(1);
        held.push_back(buffer);
        held.drain(..held.len().saturating_sub(world.rank()));
        assert!(held.iter().all(|buffer| buffer[0] == 1 && buffer[buffer.len() - 1] == 1));
    }
    Ok(())
}

pub fn lock_excludes(world: &Team) -> Result<()> {
    let (lock, total) = (world.lock()?, world.window::<u32>(1)?);
    let (lock, total) = (&lock, &total);
    let add_up = |context: symcoll::Context| {
        for _ in 0..100 {
            let _guard = lock.try_acquire().transpose().unwrap_or_else(|| lock.acquire())?;
            assert!(lock.try_acquire()?.is_none());
            let seen = context.get_one(total.at(0), 0)?;
            std::thread::yield_now();
            context.put_one(total.at(0), seen + 1, 0)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads =
            [world.context(), world.context()].map(|context| scope.spawn(move || add_up(context)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    world.barrier()?;
    world.get_one(total.at(0), 0).map(|total| assert_eq!(total, 600))
}
