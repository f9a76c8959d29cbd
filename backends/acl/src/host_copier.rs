//! How the host thread reads and writes device memory while a stream waits for it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use symcoll_core::executor::Combine;
use symcoll_core::{DType, Op, Result, Simd};
use symcoll_device::{Allocation, Device, Stream};
use symcoll_kernels::{Kernel, Processor};
use symcoll_runtime::Group;

use crate::Npu;
use crate::queue::DevicePointer;
use crate::reducer::Pass;

/// The most bytes of a peer's that move at a time.
const BOUNCE: usize = 1 << 20;

/// Runs some work while no other member of the team runs any.
pub type Exclusively = Box<dyn Fn(&mut dyn FnMut() -> Result<()>) -> Result<()> + Send>;

pub(crate) struct HostCopier {
    npu: &'static Npu,
    pub group: Arc<Group>,
    pub exclusively: Exclusively,
    /// Counts the searches for any element.
    pub searches: AtomicU64,
    /// Nothing on it ever waits.
    stream: Stream,
    /// The host cannot copy to or from a peer's memory, so those bytes stop here.
    bounce: Allocation,
}

impl HostCopier {
    pub fn new(npu: &'static Npu, group: Arc<Group>, exclusively: Exclusively) -> Result<Self> {
        let (stream, bounce) = (npu.stream()?, npu.allocate(BOUNCE)?);
        Ok(Self { npu, group, exclusively, searches: AtomicU64::new(0), stream, bounce })
    }

    pub fn copy(&self, target: u64, source: u64, bytes: usize) -> Result<()> {
        self.npu.queue(&self.stream, |queue| queue.copy(target, source, bytes))?;
        self.stream.synchronize()
    }

    pub fn read<T: Pod>(&self, source: DevicePointer, count: usize) -> Result<Vec<T>> {
        let mut elements = symcoll_core::zeroed(count)?;
        for (index, part) in cast_slice_mut::<T, u8>(&mut elements).chunks_mut(BOUNCE).enumerate() {
            let mut address = source.skip(index * BOUNCE).address;
            if !source.is_own {
                self.copy(self.bounce.address(), address, part.len())?;
                address = self.bounce.address();
            }
            self.npu.download(part, address, &self.stream)?;
        }
        Ok(elements)
    }

    pub fn write<T: Pod>(&self, target: DevicePointer, elements: &[T]) -> Result<()> {
        for (index, part) in cast_slice::<T, u8>(elements).chunks(BOUNCE).enumerate() {
            let address = target.skip(index * BOUNCE).address;
            if target.is_own {
                self.npu.upload(address, part, &self.stream)?;
            } else {
                self.npu.upload(self.bounce.address(), part, &self.stream)?;
                self.copy(address, self.bounce.address(), part.len())?;
            }
        }
        Ok(())
    }

    /// Does on the CPU what the device cannot, or not exactly.
    pub fn reduce(&self, pass: &Pass) -> Result<()> {
        for Pass { dtype, op, how, sources, targets, bytes } in pass.chunks(BOUNCE) {
            let inputs = sources
                .iter()
                .map(|&source| self.read(source, bytes))
                .collect::<Result<Vec<_>>>()?;
            let results = reduce((dtype, op), how, &inputs);
            let mut deliveries = targets.iter().zip(results.iter().cycle());
            deliveries.try_for_each(|(&target, result)| self.write(target, result))?;
        }
        Ok(())
    }
}

/// The reduction of `inputs` on the CPU, or that of each prefix of them.
pub(crate) fn reduce((dtype, op): (DType, Op), how: Combine, inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    Kernel::new(dtype, op).apply(Processor::detect(Simd::Avx512), how, inputs)
}
