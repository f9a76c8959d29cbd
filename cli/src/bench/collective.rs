//! Times and verifies the collectives, and sendrecv, on the CPU.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use symcoll::{Buffers, Result, Team};
use symcoll_core::executor::Extents;

use super::arguments::{Case, Memory, Mode};
use super::geometry::Geometry;
use super::pattern::Toucher;
use super::timing::Trial;

const PAGE: usize = 4096;

pub type Buffer = Box<dyn DerefMut<Target = [u8]>>;

/// A buffer that has `bytes` from its first page boundary on.
pub fn allocate(world: &Team, memory: Memory, bytes: usize) -> Result<Buffer> {
    Ok(match memory {
        Memory::Symmetric => Box::new(world.buffer::<u8>(bytes)?),
        Memory::Private => Box::new(symcoll_core::zeroed::<u8>(bytes + PAGE)?),
    })
}

pub struct CollectiveTrial<'a> {
    world: &'a Team,
    geometry: Geometry,
    input: &'a mut [u8],
    /// `None` if `input` serves as both.
    output: Option<&'a mut [u8]>,
    toucher: Toucher,
}

impl<'a> CollectiveTrial<'a> {
    pub fn new(world: &'a Team, case: Case, buffers: &'a mut [Buffer; 2]) -> Result<Self> {
        let [input, output] = buffers.each_mut().map(|buffer| {
            let gap = buffer.as_ptr().align_offset(PAGE);
            &mut buffer[gap..]
        });
        let geometry = Geometry::new(case, world)?;
        let output = (!geometry.is_one_buffer).then_some(output);
        Ok(Self { world, geometry, input, output, toucher: Toucher::new(case.dtype, world.rank()) })
    }

    fn result(&self) -> &[u8] {
        self.output.as_deref().unwrap_or(self.input)
    }

    #[inline]
    fn call(&mut self) -> Result<()> {
        let (world, Extents { input, output }) = (self.world, self.geometry.extents().clone());
        let buffers = match &mut self.output {
            Some(buffer) => Buffers::Apart(&self.input[input], &mut buffer[output]),
            None => Buffers::InPlace(&mut self.input[..input.end.max(output.end)]),
        };
        match (self.geometry.collective(), buffers) {
            (Some(call), buffers) => world.collective(call, self.geometry.case.dtype, buffers),
            (None, Buffers::Apart(input, output)) => {
                let (rank, size) = (world.rank(), world.size());
                world
                    .sendrecv(input, (rank + 1) % size, output, (rank + size - 1) % size, 0)
                    .map(drop)
            }
            (None, Buffers::InPlace(_)) => unreachable!("sendrecv has no in-place form"),
        }
    }
}

impl Trial for CollectiveTrial<'_> {
    fn run(&mut self, calls: usize) -> Result<Duration> {
        self.world.barrier()?;
        let (mode, started, mut in_calls) =
            (self.geometry.case.mode, Instant::now(), Duration::ZERO);
        for turn in 0..calls {
            self.geometry.begin(turn);
            if mode != Mode::Loop {
                self.toucher.write(&mut self.input[self.geometry.extents().input.clone()], turn);
            }
            if mode == Mode::Fresh {
                self.world.barrier()?;
                let called = Instant::now();
                self.call()?;
                in_calls += called.elapsed();
            } else {
                self.call()?;
            }
            if mode != Mode::Loop {
                self.toucher.read(&self.result()[self.geometry.extents().output.clone()]);
            }
        }
        Ok(if mode == Mode::Fresh { in_calls } else { started.elapsed() })
    }

    fn count_wrong(&mut self, turn: usize) -> Result<usize> {
        self.geometry.begin(turn);
        self.geometry.write_input(self.input);
        self.output.iter_mut().for_each(|output| output[..self.geometry.whole].fill(0));
        self.call().map(|()| self.geometry.count_wrong(self.result()))
    }
}
