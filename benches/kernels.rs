//! The reduce-copy kernel on one core: every type and operator, at each SIMD level.

use criterion::{BenchmarkId, Criterion, Throughput};
use strum::VariantArray;
use symcoll_core::executor::Combine;
use symcoll_core::{DType, OpKind, Simd, reference};
use symcoll_kernels::{Kernel, Pass, Processor, Target};

/// Two sources and a target of this size stay in the second-level cache.
const BYTES: usize = 64 << 10;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut levels = Vec::from_iter(Simd::VARIANTS.iter().map(|&limit| Processor::detect(limit)));
    levels.dedup_by_key(|level| level.name());
    let valid_pairs = |&dtype| {
        let pairs = OpKind::VARIANTS.iter().map(move |kind| (dtype, kind));
        pairs.filter(|&(dtype, kind)| kind.with_factor(3.0).check(dtype).is_ok())
    };
    for processor in levels {
        let mut group = criterion.benchmark_group(processor.name());
        group.throughput(Throughput::Bytes(BYTES as u64));
        for (dtype, kind) in DType::VARIANTS.iter().flat_map(valid_pairs) {
            let (op, count) = (kind.with_factor(3.0), BYTES / dtype.size());
            let input = |step| reference::encode(dtype, (0..count).map(|i| (i * step % 11) as f64));
            let (inputs, mut output) = ([input(3), input(7)], vec![0; BYTES]);
            let sources = &inputs.each_ref().map(|input| input.as_ptr());
            let targets = &[Target { address: output.as_mut_ptr(), streaming: false }];
            let pass = Pass {
                how: Combine::Reduce,
                sources,
                targets,
                copy_targets: &[],
                start: 0,
                end: BYTES,
            };
            // SAFETY: the two sources and the target are separate, and hold `BYTES` each.
            let run = || unsafe { Kernel::new(dtype, op).run(processor, &pass) };
            run();
            assert!(output == reference::reduce(dtype, op, &[&inputs[0], &inputs[1]]));
            group.bench_function(BenchmarkId::new(dtype.to_string(), kind), |bencher| {
                bencher.iter(run)
            });
        }
    }
    criterion.final_summary();
}
