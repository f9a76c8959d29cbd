//! Send and receive.

use symcoll::{Receipt, Result, Team};

use crate::repeats;

pub fn tags_and_sources(world: &Team) -> Result<()> {
    let rank = world.rank() as u64;
    if rank > 0 {
        return (0..6)
            .try_for_each(|turn| world.send(&vec![10 * rank + turn; turn as usize], 0, turn % 2));
    }
    // Odd turns first, from anyone; each sender's messages with one tag stay in order.
    let (mut buffer, mut next_odd) = ([0u64; 8], [1; 4]);
    for _ in 0..9 {
        let Receipt { peer, count } = world.recv(&mut buffer, None, 1)?;
        assert_eq!(
            buffer[..count],
            vec![10 * peer as u64 + next_odd[peer]; next_odd[peer] as usize]
        );
        next_odd[peer] += 2;
    }
    for (peer, count) in [3, 1, 2].into_iter().flat_map(|peer| [0, 2, 4].map(|count| (peer, count)))
    {
        buffer.fill(0);
        assert_eq!(world.recv(&mut buffer, peer, 0)?, Receipt { peer, count });
        assert!(
            buffer.iter().enumerate().all(
                |(at, &found)| found == if at < count { (10 * peer + count) as u64 } else { 0 }
            )
        );
    }
    Ok(())
}

/// Both ranks send far more than a pipe holds before either receives.
pub fn opposing_sends(world: &Team) -> Result<()> {
    const COUNT: usize = 2_000_003;
    let (rank, peer) = (world.rank(), world.size() - 1 - world.rank());
    let data = |rank: usize| Vec::from_iter((0..COUNT).map(|at| (at * (rank + 2)) as u32));
    let (mut symmetric, mut received) = (world.buffer::<u32>(COUNT)?, vec![0; COUNT]);
    symmetric.copy_from_slice(&data(rank));
    for message in [&data(rank)[..], &symmetric] {
        world.send(message, peer, 3)?;
        world.recv(&mut received, peer, 3)?;
        assert!(received == data(peer));
        received.fill(0);
        world.sendrecv(message, peer, &mut received, None, 4)?;
        assert!(received == data(peer));
    }
    Ok(())
}

/// Two threads of each rank exchange messages of random sizes with random peers.
pub fn random_messages(world: &Team) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let exchange = |context: symcoll::Context, tag: u64| {
        let (mut shared, mut own) =
            (fastrand::Rng::with_seed(tag), fastrand::Rng::with_seed(rank as u64));
        for turn in 0..repeats(20_000) {
            let (shift, most) =
                (shared.usize(..size), [100, 100, 5000, 300_000][shared.usize(..4)]);
            let (to, from, count) =
                ((rank + shift) % size, (rank + size - shift) % size, shared.usize(..most));
            let data =
                |rank: usize| Vec::from_iter((0..count).map(|at| (at + turn + 31 * rank) as u8));
            let mut received = vec![0; count];
            if own.bool() {
                let incoming = context.start_recv(received, from, tag);
                context.send(&data(rank), to, tag)?;
                received = incoming.wait()?.0;
            } else {
                let mut outgoing = context.start_send(data(rank), to, tag);
                context.recv(&mut received, from, tag)?;
                while own.bool() && !outgoing.is_done() {}
                outgoing.wait()?;
            }
            assert!(received == data(from));
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1, 2]
            .map(|tag| (tag, world.context()))
            .map(|(tag, context)| scope.spawn(move || exchange(context, tag)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
