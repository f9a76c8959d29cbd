//! An allgather overlapped with a matrix product, as in a tensor-parallel layer.
//!
//! Each rank makes a block of the activations' rows, and needs all the blocks times its own weights.
//! Higher ranks take longer to make theirs. A collective makes all wait for the slowest; with
//! `put_signal` and `wait_until_any`, a rank multiplies each block as it lands.

mod stopwatch;

use symcoll::{Cmp, Result, Signal};

const ROWS: usize = 32;
const INNER: usize = 512;
const COLUMNS: usize = 128;
const BLOCK: usize = ROWS * INNER;

fn multiply(block: &[f32], weights: &[f32], product: &mut [f32]) {
    for (row, sums) in block.chunks(INNER).zip(product.chunks_mut(COLUMNS)) {
        sums.fill(0.0);
        for (factor, weights) in row.iter().zip(weights.chunks(COLUMNS)) {
            sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += factor * weight);
        }
    }
}

/// The layer before, which takes longer on higher ranks.
fn produce(rank: usize, block: &mut [f32]) {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    for _ in 0..1 + 8 * rank {
        std::hint::black_box(&mut *block).fill_with(|| random.f32());
    }
}

fn main() -> Result<()> {
    let world = symcoll::init()?;
    let (me, size) = (world.rank(), world.size());
    let weights = Vec::from_iter((0..INNER * COLUMNS).map(|index| ((index + me) % 7) as f32));
    let (mut block, mut expected) = (vec![0.0; BLOCK], vec![0.0; size * ROWS * COLUMNS]);
    for (rank, product) in expected.chunks_mut(ROWS * COLUMNS).enumerate() {
        produce(rank, &mut block);
        multiply(&block, &weights, product);
    }

    let mut gathered = world.buffer(size * BLOCK)?;
    stopwatch::time(&world, "collectives", &expected, |_, result| {
        produce(me, &mut gathered[me * BLOCK..][..BLOCK]);
        world.allgather_in_place(&mut gathered)?;
        multiply(&gathered, &weights, result);
        Ok(())
    })?;

    // A fast rank may be one round ahead, so the inbox is double-buffered.
    let (inbox, arrived) = (world.window(2 * size * BLOCK)?, world.signals(size)?);
    stopwatch::time(&world, "one-sided", &expected, |round, result| {
        let place = |rank: usize| (round as usize % 2 * size + rank) * BLOCK;
        produce(me, &mut block);
        let (word, signal) = (arrived.at(me), Signal::Set(round));
        for peer in (1..=size).map(|step| (me + step) % size) {
            world.put_signal(&inbox, place(me), &block, word, signal, peer)?;
        }
        let mut handled = vec![false; size];
        while let Some(rank) = arrived.all().excluding(&handled).wait_until_any(Cmp::Ge, round)? {
            inbox.read(place(rank), &mut block)?;
            multiply(&block, &weights, &mut result[rank * ROWS * COLUMNS..]);
            handled[rank] = true;
        }
        Ok(())
    })?;
    world.close()
}
