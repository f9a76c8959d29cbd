//! The smallest job: `symcoll run -n 4 -- target/release/examples/hello`.

use symcoll::Op;

fn main() -> symcoll::Result<()> {
    let world = symcoll::init()?;
    let mut sum = [world.rank() as u64];
    world.allreduce_in_place(&mut sum, Op::Sum)?;
    println!("rank {} of {}: the ranks add up to {}", world.rank(), world.size(), sum[0]);
    world.close()
}
