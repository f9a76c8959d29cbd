//! Finds out which reductions this device gets exactly right.
//!
//! The reference does not say how an NPU treats NaN, signed zeros and subnormals, or how it rounds
//! a quotient. So each type and operator is tried, and one whose bits differ from the CPU's is
//! left to the host.

use strum::VariantArray;
use symcoll_core::executor::Combine;
use symcoll_core::{DType, Op, OpKind, Result, reference};
use symcoll_device::{Device, Stream, StreamInner};

use crate::Npu;
use crate::queue::DevicePointer;
use crate::reducer::{Pass, Reducer, TYPES};

/// Bytes in each input.
const BYTES: usize = 4096;

/// Each type and operator, and whether the device is exact for teams of up to `size`.
pub(crate) fn run(
    npu: &'static Npu,
    reducer: &mut Reducer,
    stream: &Stream,
    size: usize,
) -> Result<Vec<(DType, OpKind, bool)>> {
    let size = size.max(2);
    let memory = npu.allocate(2 * size * BYTES)?;
    let pointers = Vec::from_iter(
        (0..2 * size).map(|index| DevicePointer::own(memory.address()).skip(index * BYTES)),
    );
    let (sources, targets) = pointers.split_at(size);
    let (mut verdicts, mut results) = (Vec::new(), vec![0; size * BYTES]);
    for dtype in TYPES {
        let inputs = Vec::from_iter((0..size).map(|rank| input(dtype, rank)));
        stream.upload(sources[0].address, &inputs.concat())?;
        let ops = OpKind::VARIANTS
            .iter()
            .map(|kind| kind.with_factor(if dtype.is_integer() { -3.0 } else { 0.3 }));
        for op in ops.filter(|op| op.check(dtype).is_ok()) {
            let pass = Pass {
                dtype,
                op,
                how: Combine::Prefix,
                sources: sources.into(),
                targets: targets.into(),
                bytes: BYTES,
            };
            npu.queue(stream, |queue| reducer.run(queue, &pass))?;
            stream.download(&mut results, targets[0].address)?;
            verdicts.push((dtype, op.into(), is_exact(dtype, op, &inputs, &results)));
        }
    }
    Ok(verdicts)
}

fn is_exact(dtype: DType, op: Op, inputs: &[Vec<u8>], prefixes: &[u8]) -> bool {
    let expected = crate::host_copier::reduce((dtype, op), Combine::Prefix, inputs).concat();
    reference::differences(dtype, prefixes, &expected) == 0
}

/// The first two ranks meet in every pair of edge values. Then come ordinary numbers, and any bits.
fn input(dtype: DType, rank: usize) -> Vec<u8> {
    let (least, most) = (f32::from_bits(1).into(), f32::MAX.into());
    let edges = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        f64::NAN,
        f64::INFINITY,
        least,
        1e-39,
        6e-8,
        65504.0,
        most,
        i32::MIN.into(),
        i32::MAX.into(),
    ];
    let pairs = (0..edges.len().pow(2))
        .map(|pair| edges[if rank == 0 { pair / edges.len() } else { pair % edges.len() }]);
    let mut random = fastrand::Rng::with_seed(rank as u64);
    let ordinary = Vec::from_iter((0..400).map(|_| 200.0 * random.f64() - 100.0));
    let mut bytes = reference::encode(dtype, pairs.chain(ordinary));
    bytes.resize_with(BYTES, || random.u8(..));
    bytes
}
