//! Launching the library's kernels.

use bytemuck::bytes_of;
use symcoll_device::calls::{Atomic, Change, OneSided, Transfer};
use symcoll_device::{Operation, Stream};
use symcoll_gpu::Kernel;
use symcoll_gpu::layout::THREADS;

use super::GpuRunner;
use crate::Result;
use crate::device::runner::{LaunchArguments, Runner, Target};

/// Bytes that one block copies at a time.
const SWEEP: usize = THREADS * 64;

impl Runner for GpuRunner {
    fn collective(&self, turn: &LaunchArguments) -> Result<()> {
        let (program, lanes) = self.record(turn)?;
        let kernel = &self.gpu.library()?.collectives[turn.call.dtype as usize];
        launch(kernel, (lanes, THREADS), &[bytes_of(&program)], turn.stream)
    }

    fn one_sided(&self, call: &OneSided, _: Target, stream: &Stream) -> Result<()> {
        let (library, context) = (self.gpu.library()?, self.context(stream.is_borrowed()));
        let run = |kernel, shape, call| launch(kernel, shape, &[bytes_of(&context), call], stream);
        match call {
            OneSided::Atomic(call) => run(&library.atomic, (1, 1), bytes_of(call)),
            OneSided::Query(call) => run(&library.query, (1, 1), bytes_of(call)),
            OneSided::Transfer(call) => {
                let most = call.count.known().unwrap_or(call.target.count.min(call.source.count));
                let blocks =
                    ((most * call.size) as usize).div_ceil(SWEEP).clamp(1, 8 * self.max_lanes);
                // Only a lone block knows when the whole copy is done.
                if blocks == 1 || call.signal.change == Change::None {
                    return run(&library.transfer, (blocks, THREADS), bytes_of(call));
                }
                let copy = Transfer { signal: Atomic::default(), ..*call };
                launch(
                    &library.transfer,
                    (blocks, THREADS),
                    &[bytes_of(&context), bytes_of(&copy)],
                    stream,
                )?;
                run(&library.atomic, (1, 1), bytes_of(&call.signal))
            }
        }
    }

    /// A stream's first launch can wait for the work that other streams have queued, and a peer's
    /// may be waiting for this rank. So each stream starts with a copy of nothing.
    fn prime(&self, stream: &Stream) -> Result<()> {
        let nothing = Transfer { size: 1, ..Transfer::default() };
        self.one_sided(&OneSided::Transfer(nothing), 0.into(), stream)
            .and_then(|()| stream.synchronize())
    }

    fn check(&self) -> Result<()> {
        self.watchdog.monitor.check()
    }

    fn operations(&self) -> Vec<Operation> {
        vec![Operation { name: "every call".into(), is_native: true }]
    }
}

fn launch(
    kernel: &Kernel,
    (blocks, threads): (usize, usize),
    arguments: &[&[u8]],
    stream: &Stream,
) -> Result<()> {
    // SAFETY: the callers above pass each kernel's parameters. Their addresses come from slices, or
    // from the heap, whose memory is freed or reused only once the device is idle.
    unsafe { kernel.launch(blocks as u32, threads as u32, arguments, stream) }
}
