//! Calls that do not block.

use symcoll::{Cmp, Op, Request, Result, Signal, Team};

fn start_sum(team: &Team, value: u32, count: usize) -> Request<Vec<u32>> {
    team.start(move |team| {
        let mut data = vec![value; count];
        team.allreduce_in_place(&mut data, Op::Sum).map(|()| data)
    })
}

/// Started calls keep their order among blocking ones, however they are waited for.
pub fn any_order(world: &Team) -> Result<()> {
    for round in 0..20 {
        let mut requests =
            Vec::from_iter((0..6).map(|value| (value, start_sum(world, value, 1 << (3 * value)))));
        if round % 2 == 0 {
            world.barrier()?;
            assert!(requests.iter_mut().all(|(_, request)| request.is_done()));
        }
        requests.rotate_left((round + world.rank()) % 6);
        for (value, request) in requests {
            assert!(request.wait()?.iter().all(|&sum| sum == 3 * value));
        }
    }
    world.start(|team| start_sum(team, 2, 1).wait()).wait().map(|nested| assert_eq!(nested, [6]))
}

/// Rank 0 waits for a signal that rank 1 sends only once rank 0's requests have run.
pub fn progress_without_waiting(world: &Team) -> Result<()> {
    const COUNT: usize = 1 << 20;
    let done = world.signals(1)?;
    if world.rank() == 0 {
        let (mut sum, sent) =
            (start_sum(world, 1, COUNT), world.start_send(vec![5u8; COUNT], 1, 0));
        let received = world.start_recv(vec![0u8; COUNT], 1, 0);
        assert!(!sum.is_done());
        world.signal_op(done.at(0), Signal::Set(1), 1)?;
        done.wait_until(0, Cmp::Eq, 1)?;
        assert!(sum.wait()? == vec![2; COUNT] && sent.wait()? == received.wait()?.0);
    } else {
        done.wait_until(0, Cmp::Eq, 1)?;
        let mut message = vec![0u8; COUNT];
        world.allreduce_in_place(&mut vec![1u32; COUNT], Op::Sum)?;
        world.recv(&mut message, 0, 0)?;
        world.send(&message, 0, 0)?;
        world.signal_op(done.at(0), Signal::Set(1), 0)?;
    }
    Ok(())
}

pub fn forgotten_requests(world: &Team) -> Result<()> {
    const COUNT: usize = 300_000;
    let mut buffer = world.buffer::<u32>(COUNT)?;
    buffer.fill(9);
    if world.rank() == 0 {
        std::mem::forget(start_sum(world, 1, COUNT));
        drop(start_sum(world, 2, COUNT));
        std::mem::forget(world.start_send(buffer, 1, 1));
        drop(world.start_send(vec![8u32; COUNT], 1, 2));
        return Ok(());
    }
    assert!(start_sum(world, 1, COUNT).wait()? == vec![2; COUNT]);
    assert!(start_sum(world, 2, COUNT).wait()? == vec![4; COUNT]);
    for (tag, value) in [(2, 8), (1, 9)] {
        buffer.fill(0);
        world.recv(&mut buffer, 0, tag)?;
        assert!(buffer.iter().all(|&element| element == value));
    }
    Ok(())
}
