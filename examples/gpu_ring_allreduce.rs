//! A ring allreduce inside one kernel of the program's own: see `ring_allreduce.cu`.
//!
//! `symcoll run -n 2 -- target/release/examples/gpu_ring_allreduce hip` (or `cuda`).

use bytemuck::bytes_of;
use symcoll::device::{Backend, DeviceTeam};
use symcoll::{DType, Result};

const COUNT: usize = 1_000_003;
const BLOCKS: usize = 8;

fn main() -> Result<()> {
    let backend =
        if std::env::args().any(|word| word == "cuda") { Backend::Cuda } else { Backend::Hip };
    let world = symcoll::init()?;
    let team = DeviceTeam::new(&world, backend, world.rank() % backend.devices()?)?;
    let [kernel] = team.compile(include_str!("ring_allreduce.cu"), ["ring_allreduce"])?;

    let (stream, data) = (team.stream()?, team.private(DType::F32, COUNT)?);
    let (inbox, arrived) =
        (team.symmetric(DType::F32, 2 * COUNT)?, team.symmetric(DType::U64, BLOCKS)?);
    let input = |rank: usize, index: usize| ((rank + 1) * (index % 13)) as f32;
    let own = Vec::from_iter((0..COUNT).map(|index| input(team.rank(), index)));
    team.upload(data.all(), &own, &stream)?;

    let context = team.context();
    let words =
        [data.all().address(), COUNT as u64, inbox.all().address(), arrived.all().address()];
    let arguments =
        Vec::from_iter([bytes_of(&context)].into_iter().chain(words.iter().map(bytes_of)));
    // SAFETY: these are the kernel's parameters, and the arrays are as large as it expects.
    unsafe { kernel.launch(BLOCKS as u32, 256, &arguments, &stream) }?;

    for (index, sum) in team.download::<f32>(data.all(), &stream)?.into_iter().enumerate() {
        assert_eq!(sum, (0..team.size()).map(|rank| input(rank, index)).sum::<f32>());
    }
    println!("rank {}: all {COUNT} sums are right", team.rank());
    team.close(&stream)
}
