//! Every kernel, at every SIMD level, against the serial reference on arbitrary bits.

use strum::VariantArray;
use symcoll_core::executor::Combine;
use symcoll_core::{DType, Op, OpKind, Simd, reference};
use symcoll_kernels::{Kernel, Pass, Processor, Target, finish_streaming};

const GUARD: u8 = 0xa5;

fn check(processor: Processor, dtype: DType, op: Op, how: Combine, random: &mut fastrand::Rng) {
    let most = if random.u8(..16) == 0 { 70_000 } else { 1500 };
    let bytes = random.usize(..most / dtype.size()) * dtype.size();
    let ranks = if how == Combine::Copy { 1 } else { random.usize(1..=4) };
    let inputs =
        Vec::from_iter((0..ranks).map(|_| Vec::from_iter((0..=bytes).map(|_| random.u8(..)))));
    let inputs = Vec::from_iter(inputs.iter().map(|input| &input[random.usize(..2)..][..bytes]));
    let mut outputs =
        Vec::from_iter((0..ranks.max(2)).map(|_| (vec![GUARD; bytes + 128], random.usize(..64))));

    let addresses =
        Vec::from_iter(outputs.iter_mut().map(|(output, shift)| output[*shift..].as_mut_ptr()));
    let direct =
        if how == Combine::Prefix { addresses.len() } else { random.usize(..=addresses.len()) };
    let targets = Vec::from_iter(
        addresses[..direct].iter().map(|&address| Target { address, streaming: random.bool() }),
    );
    let sources = Vec::from_iter(inputs.iter().map(|input| input.as_ptr()));
    let pass = Pass {
        how,
        sources: &sources,
        targets: &targets,
        copy_targets: &addresses[direct..],
        start: 0,
        end: bytes,
    };
    // SAFETY: all the buffers are separate, and hold `bytes`.
    unsafe { Kernel::new(dtype, op).run(processor, &pass) };
    finish_streaming();

    for (index, (output, shift)) in
        outputs.iter().enumerate().take(if how == Combine::Prefix { ranks } else { 4 })
    {
        let expected = match how {
            Combine::Copy => inputs[0].to_vec(),
            Combine::Reduce => reference::reduce(dtype, op, &inputs),
            Combine::Prefix => reference::reduce(dtype, op, &inputs[..=index]),
        };
        let wrong = reference::differences(dtype, &output[*shift..][..bytes], &expected);
        assert_eq!(
            wrong,
            0,
            "{how:?} of {ranks} x {bytes} bytes, {dtype} {op:?}, {}",
            processor.name()
        );
        assert!(output[..*shift].iter().chain(&output[shift + bytes..]).all(|&byte| byte == GUARD));
    }
}

#[test]
fn every_kernel_agrees_with_the_reference() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut processors =
        Vec::from_iter(Simd::VARIANTS.iter().map(|&limit| Processor::detect(limit)));
    processors.dedup_by_key(|processor| processor.name());
    for processor in processors {
        for &dtype in DType::VARIANTS {
            let ops = OpKind::VARIANTS
                .iter()
                .map(|kind| kind.with_factor(if dtype.is_integer() { -77.0 } else { 0.3 }));
            for op in ops.filter(|op| op.check(dtype).is_ok()) {
                for how in [Combine::Copy, Combine::Reduce, Combine::Prefix].repeat(4) {
                    check(processor, dtype, op, how, &mut random);
                }
            }
        }
    }
}

#[test]
fn integer_averages_of_the_most_ranks_are_exact() {
    let (processor, mut random) = (Processor::detect(Simd::Avx512), fastrand::Rng::with_seed(2));
    for &dtype in DType::VARIANTS.iter().filter(|dtype| dtype.is_integer()) {
        for ranks in [2, 3, 127, 128, 129, 1023, 1024] {
            // Each element is near an extreme of the type, where sums overflow and floats round.
            let element = |top: u8, rest: u8, low: u8| {
                let mut bytes = vec![rest; dtype.size()];
                bytes[dtype.size() - 1] = top;
                bytes[0] ^= low;
                bytes
            };
            let extremes = [(0xff, 0xff), (0x7f, 0xff), (0x80, 0), (0, 0)].repeat(40);
            let mut input = || {
                Vec::from_iter(
                    extremes.iter().flat_map(|&(top, rest)| element(top, rest, random.u8(..2))),
                )
            };
            let inputs = Vec::from_iter((0..ranks).map(|_| input()));
            let mean =
                Kernel::new(dtype, Op::Avg).apply(processor, Combine::Reduce, &inputs).concat();
            let inputs = Vec::from_iter(inputs.iter().map(Vec::as_slice));
            assert_eq!(mean, reference::reduce(dtype, Op::Avg, &inputs), "{ranks} x {dtype}");
        }
    }
}

#[test]
fn a_word_access_touches_only_its_own_bytes() {
    for (bytes, mask) in [(1, 0xff), (2, 0xffff), (4, 0xffff_ffff), (8, u64::MAX)] {
        let (mut memory, word) = (u64::MAX, 0x0102_0304_0506_0708);
        let address = (&raw mut memory).cast();
        // SAFETY: `memory` has eight aligned bytes.
        let loaded = unsafe {
            symcoll_kernels::store_word(address, bytes, word);
            symcoll_kernels::load_word(address, bytes)
        };
        assert_eq!((loaded, memory), (word & mask, word | !mask));
    }
}
