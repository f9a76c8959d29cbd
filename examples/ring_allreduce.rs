//! An allreduce built from `put_signal` and `wait_until` alone.
//!
//! The data is cut into one chunk for each rank. In every step a rank passes one chunk to the next
//! rank, and takes one from the rank before. For the first lap it adds what it takes, so that each
//! chunk ends up complete on one rank. For the second it copies, so that all get every chunk.

use symcoll::{Cmp, Result, Signal, Team};

const COUNT: usize = 1_000_003;

fn ring_allreduce(team: &Team, data: &mut [f32]) -> Result<()> {
    let (rank, size) = (team.rank(), team.size());
    let (next, steps) = ((rank + 1) % size, 2 * (size - 1));
    let (count, longest) = (data.len(), data.len().div_ceil(size));
    let chunk = |index: usize| count * (index % size) / size..count * (index % size + 1) / size;

    // Each step has its own place in the inbox, so a fast neighbour never overwrites a chunk.
    let inbox = team.window::<f32>(steps * longest)?;
    let arrived = team.signals(1)?;
    let mut received = vec![0.0; longest];

    for step in 0..steps {
        let outgoing = &data[chunk(rank + 2 * size - step)];
        team.put_signal(&inbox, step * longest, outgoing, arrived.at(0), Signal::Add(1), next)?;

        arrived.wait_until(0, Cmp::Gt, step as u64)?;
        let own = &mut data[chunk(rank + 2 * size - step - 1)];
        if step < size - 1 {
            inbox.read(step * longest, &mut received[..own.len()])?;
            own.iter_mut().zip(&received).for_each(|(sum, addend)| *sum += addend);
        } else {
            inbox.read(step * longest, own)?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let world = symcoll::init()?;
    let input = |rank: usize, index: usize| ((rank + 1) * (index % 13)) as f32;
    let mut data: Vec<_> = (0..COUNT).map(|index| input(world.rank(), index)).collect();

    ring_allreduce(&world, &mut data)?;

    for (index, &sum) in data.iter().enumerate() {
        assert_eq!(sum, (0..world.size()).map(|rank| input(rank, index)).sum::<f32>());
    }
    println!("rank {}: all {COUNT} sums are right", world.rank());
    world.close()
}
