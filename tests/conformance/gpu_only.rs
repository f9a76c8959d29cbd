//! What only a GPU has: graphs, streams, numbers in device memory, users' kernels, and its faults.

use std::time::Duration;

use bytemuck::bytes_of;
use symcoll::device::{DeviceSlice, Kernel, Number};
use symcoll::{Cause, Cmp, Collective, DType, Op, Result, Signal};

use crate::gpu::Gpu;
use crate::support::job::{Launch, variable};

fn launch(gpu: &Gpu, kernel: &Kernel, (blocks, threads): (u32, u32), words: &[u64]) -> Result<()> {
    let context = gpu.team.context();
    let arguments =
        Vec::from_iter([bytes_of(&context)].into_iter().chain(words.iter().map(bytes_of)));
    // SAFETY: each caller passes its kernel's parameters.
    unsafe { kernel.launch(blocks, threads, &arguments, &gpu.stream) }
}

/// Each replay must see new data, with plain calls and calls on another stream in between.
pub fn graphs_replay(gpu: &Gpu) -> Result<()> {
    let Gpu { team, stream, .. } = gpu;
    let (size, other) = (team.size() as u32, team.stream()?);
    let arrays = [team.symmetric(DType::U32, 300_000)?, team.private(DType::U32, 300_000)?];
    for (array, count) in arrays.iter().flat_map(|array| [(array, 5), (array, 300_000)]) {
        let data = array.slice(0..count)?;
        let graph = stream.capture(|| {
            team.collective(Collective::Broadcast { root: 1 }, data, None, stream)?;
            team.allreduce_in_place(data, Op::Sum, stream)
        })?;
        gpu.world.barrier()?;
        for turn in 0..6 {
            team.upload(data, &vec![turn + team.rank() as u32; count], stream)?;
            graph.launch(stream)?;
            team.allreduce_in_place(data, Op::Sum, stream)?;
            team.allreduce_in_place(data, Op::Sum, &other)?;
            assert!(team.download::<u32>(data, &other)? == vec![(turn + 1) * size.pow(3); count]);
        }
        gpu.world.barrier()?;
    }
    Ok(())
}

pub fn numbers_in_device_memory(gpu: &Gpu) -> Result<()> {
    let Gpu { team, stream, .. } = gpu;
    let (inbox, flags) = (team.symmetric(DType::I16, 100_000)?, team.symmetric(DType::I32, 4)?);
    let source = gpu.stage(0, &Vec::from_iter((0..100_000).map(|at| at as i16)))?;
    let numbers = gpu.stage(1, &[3i64, 7, 70_000, 2, -9])?;
    let number = |index: usize| numbers.slice(index..index + 1).map(Number::from);
    let (data, slot) = (
        (inbox.all().at(number(0)?), source.at(number(1)?), number(2)?),
        flags.all().at(number(3)?),
    );
    team.put_signal(
        data,
        (slot, Signal::Add(number(4)?)),
        (team.rank() + 1) % team.size(),
        stream,
    )?;
    team.wait_until(slot, Cmp::Eq, number(4)?, None, stream)?;
    let expected =
        (0..100_000).map(|at| if (3..70_003).contains(&at) { (at + 4) as i16 } else { 0 });
    assert!(gpu.read::<i16>(inbox.all())?.into_iter().eq(expected));
    gpu.read::<i32>(flags.all()).map(|flags| assert_eq!(flags, [0, 0, -9, 0]))
}

pub fn dropped_memory_is_reused(gpu: &Gpu) -> Result<()> {
    let mut addresses = std::collections::HashSet::new();
    for _ in 0..10 {
        let array = gpu.team.symmetric(DType::U8, 100 << 20)?;
        assert_eq!(gpu.read::<u8>(array.slice(5..8)?)?, [0; 3]);
        gpu.team.upload(array.all(), &[1u8; 9], &gpu.stream)?;
        addresses.insert(array.all().address());
    }
    assert_eq!(addresses.len(), 1);
    assert!(matches!(gpu.team.symmetric(DType::U8, 1 << 39), Err(symcoll::Error::Exhausted(_))));
    Ok(())
}

pub fn device_header(gpu: &Gpu) -> Result<()> {
    let names = ["make_default", "every_transfer", "every_wait", "every_atomic"];
    let [make_default, kernels @ ..] = gpu.team.compile(include_str!("header.cu"), names)?;
    let (memory, tally) = (gpu.team.symmetric(DType::U8, 3 * 8192)?, gpu.stage(0, &[0u64; 2])?);
    launch(gpu, &make_default, (1, 1), &[])?;
    for (kernel, start) in kernels.iter().zip((0..).step_by(8192)) {
        launch(gpu, kernel, (1, 160), &[memory.all().address() + start, tally.address()])?;
    }
    // Transfers, waits and atomics: the variants, times the checks in each.
    assert_eq!(gpu.read::<u64>(tally)?, [(15 * 3 + 3) * 8 + 11 * 8 + 6 * (5 * 5 * 3 + 1), 0]);
    gpu.world.barrier()
}

pub fn ring_example(gpu: &Gpu) -> Result<()> {
    const COUNT: usize = 100_003;
    let Gpu { team, .. } = gpu;
    let [ring] =
        team.compile(include_str!("../../examples/ring_allreduce.cu"), ["ring_allreduce"])?;
    let (inbox, arrived) = (team.symmetric(DType::F32, 2 * COUNT)?, team.symmetric(DType::U64, 4)?);
    let data = gpu.stage(0, &Vec::from_iter((0..COUNT).map(|at| (at + team.rank()) as f32)))?;
    launch(
        gpu,
        &ring,
        (4, 256),
        &[data.address(), COUNT as u64, inbox.all().address(), arrived.all().address()],
    )?;
    let sums = (0..COUNT).map(|at| (0..team.size()).map(|rank| (at + rank) as f32).sum::<f32>());
    assert!(gpu.read::<f32>(data)?.into_iter().eq(sums));
    gpu.world.barrier()
}

/// What rank 1 does wrong while rank 0 reduces or waits, and the error that both must get.
type Fault = (fn(&Gpu, DeviceSlice) -> Result<()>, &'static str);

const FAULTS: [Fault; 7] = [
    (|_, _| std::process::abort(), "rank 1 (pid"),
    (|gpu, _| late(gpu), "gave up after waiting 1s for"),
    (
        |gpu, data| gpu.team.allreduce_in_place(data, Op::Max, &gpu.stream),
        "u64 sum, but rank 1 made allreduce of 1000000 x u64 max",
    ),
    (
        |gpu, data| gpu.team.allreduce_in_place(data.slice(0..8)?, Op::Sum, &gpu.stream),
        "but rank 1 made allreduce of 8 x u64",
    ),
    (
        |gpu, data| {
            gpu.team
                .collective(Collective::Broadcast { root: 9 }, data, None, &gpu.stream)
                .or_else(|_| late(gpu))
        },
        "invalid arguments",
    ),
    (
        |gpu, data| gpu.team.put(data.at(gpu.stage(0, &[999_999])?), data.at(0), 2, 0, &gpu.stream),
        "outside its symmetric array",
    ),
    (
        |gpu, _| {
            gpu.team.abort("enough");
            Ok(())
        },
        "rank 1 aborted: enough",
    ),
];

fn late(gpu: &Gpu) -> Result<()> {
    loop {
        gpu.team.check()?;
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn faults_end_spinning_kernels() {
    let in_a_signal_wait = [0, 1, 6].map(|fault| (fault, true));
    for (fault, waits) in (0..FAULTS.len()).map(|fault| (fault, false)).chain(in_a_signal_wait) {
        let launch = Launch::new(2).set("FAULT", fault).set("WAITS", waits);
        let mut job = launch.start(|| {
            let (world, fault) = (symcoll::init()?, variable::<usize>("FAULT").unwrap());
            let gpu = Gpu::new(&world)?;
            let data = gpu.team.symmetric(DType::U64, 1_000_000)?;
            if fault == 1 {
                gpu.team.set_timeout(Duration::from_secs(1));
            }
            let started = match (world.rank(), variable("WAITS").unwrap()) {
                (0, true) => gpu.team.wait_until(data.all().at(0), Cmp::Ne, 0, None, &gpu.stream),
                (0, false) => gpu.team.allreduce_in_place(data.all(), Op::Sum, &gpu.stream),
                _ => {
                    std::thread::sleep(Duration::from_millis(100));
                    FAULTS[fault].0(&gpu, data.all())
                }
            };
            let error = started.and_then(|()| gpu.team.synchronize(&gpu.stream)).unwrap_err();
            assert!(error.to_string().contains(FAULTS[fault].1), "{error}");
            assert_eq!(matches!(error.cause(), Some(Cause::Died { .. })), fault == 0);
            Ok(())
        });
        job.succeeds_without(if fault == 0 { &[1] } else { &[] });
    }
}
