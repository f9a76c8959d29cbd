//! An allreduce on a backend that implements only the one-sided primitives. See `backend.rs`.

mod backend;

use symcoll::{Buffers, Collective, DType, Op};

fn main() -> symcoll::Result<()> {
    let world = symcoll::init()?;
    let mut collectives = backend::Minimal::collectives(&world)?;
    let mut ranks = [1u32];
    let buffers = Buffers::InPlace(bytemuck::cast_slice_mut(&mut ranks));
    collectives.call(Collective::Allreduce(Op::Sum), DType::U32.into(), buffers)?;
    collectives.verify_calls()?;
    assert_eq!(ranks[0] as usize, world.size());
    println!("rank {} counted {} ranks", world.rank(), ranks[0]);
    world.close()
}
