//! Times and verifies the collectives on the CPU.

use std::ops::DerefMut;

use symcoll::{Buffers, Error, Result, Team};

use super::arguments::Memory;
use super::geometry::Geometry;
use super::pattern::Toucher;
use super::report::Measurement;
use super::timing::{self, Workload};
use super::{Arguments, Case};

const PAGE: usize = 4096;

/// An input and an output, each large enough for every case.
pub struct Workspace([Box<dyn DerefMut<Target = [u8]>>; 2]);

impl Workspace {
    pub fn new(world: &Team, memory: Memory, bytes: usize) -> Result<Self> {
        let allocate = || -> Result<Box<dyn DerefMut<Target = [u8]>>> {
            Ok(match memory {
                Memory::Symmetric => Box::new(world.buffer::<u8>(bytes)?),
                Memory::Private => Box::new(private(bytes + PAGE)?),
            })
        };
        Ok(Self([allocate()?, allocate()?]))
    }

    /// Measures the out-of-place form of `case`, and then the in-place one if it has one.
    pub fn measure(
        &mut self,
        world: &Team,
        arguments: &Arguments,
        case: Case,
    ) -> Result<Vec<Measurement>> {
        let measure = |&in_place: &bool| {
            let [input, output] = self.0.each_mut().map(|buffer| {
                let gap = buffer.as_ptr().align_offset(PAGE);
                &mut buffer[gap..]
            });
            let geometry = Geometry::new(case, in_place, world);
            let (output, toucher) = (
                (!geometry.is_one_buffer).then_some(output),
                Toucher::new(case.dtype, world.rank()),
            );
            let mut trial = Trial { world, geometry, input, output, toucher };
            let time_us =
                timing::measure(world, arguments, arguments.mode.unwrap_or_default(), &mut trial)?;
            let wrong = timing::verify(world, arguments, |turn| trial.count_wrong(turn + 1))?;
            Ok(Measurement { in_place, bytes: trial.geometry.whole, time_us, wrong })
        };
        Geometry::forms(case).iter().map(measure).collect()
    }
}

pub fn private(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(bytes)
        .map_err(|()| Error::Exhausted(format!("cannot allocate {bytes} bytes")))
}

struct Trial<'a> {
    world: &'a Team,
    geometry: Geometry,
    input: &'a mut [u8],
    /// `None` in place.
    output: Option<&'a mut [u8]>,
    toucher: Toucher,
}

impl Trial<'_> {
    fn result(&self) -> &[u8] {
        self.output.as_deref().unwrap_or(self.input)
    }

    fn count_wrong(&mut self, turn: usize) -> Result<usize> {
        self.begin(turn);
        self.geometry.write_input(self.input);
        self.output.iter_mut().for_each(|output| output[..self.geometry.whole].fill(0));
        self.call().map(|()| self.geometry.count_wrong(self.result()))
    }
}

impl Workload for Trial<'_> {
    fn begin(&mut self, turn: usize) {
        self.geometry.begin(turn);
    }

    fn produce(&mut self, turn: usize) {
        self.toucher.write(&mut self.input[self.geometry.shape().input.clone()], turn);
    }

    #[inline]
    fn call(&mut self) -> Result<()> {
        let shape = self.geometry.shape();
        let buffers = match &mut self.output {
            Some(output) => {
                Buffers::Apart(&self.input[shape.input.clone()], &mut output[shape.output.clone()])
            }
            None => Buffers::InPlace(&mut self.input[..shape.both]),
        };
        match self.geometry.collective() {
            Some(collective) => {
                self.world.collective(collective, self.geometry.case.dtype, buffers)
            }
            None => shift(self.world, buffers),
        }
    }

    fn consume(&mut self) {
        self.toucher.read(&self.result()[self.geometry.shape().output.clone()]);
    }
}

/// Sends to the next rank, and receives from the one before.
fn shift(world: &Team, buffers: Buffers) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let Buffers::Apart(input, output) = buffers else {
        return Err(Error::Invalid("sendrecv has no in-place form".into()));
    };
    world.sendrecv(input, (rank + 1) % size, output, (rank + size - 1) % size, 0).map(drop)
}
