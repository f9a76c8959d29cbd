//! The loops of the kernel. They work on fixed-size arrays, which the compiler keeps in vectors.

use fearless_simd::{Level, Simd};
use symcoll_core::executor::{Combine, LINE};

use crate::fold::Fold;
use crate::lanes::{Accumulator, Lane, map};
use crate::store::store;
use crate::{Pass, Target, copy, prefetch};

/// Bytes by which a prefetch leads the loads.
const AHEAD: usize = 2048;

/// A reduction for one type and operator. The last argument is the factor of a scaled sum.
pub type Body = unsafe fn(Level, &Pass, f64);

/// Compiles `$body` for three levels. A fourth, for SSE4, would add build time and little speed.
macro_rules! at_level {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx512($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            fearless_simd::Level::Avx2($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            level => level.as_sse2().map_or((), |$simd| {
                $simd.vectorize(
                    #[inline(always)]
                    || $body,
                )
            }),
            #[cfg(target_arch = "aarch64")]
            level => level.as_neon().map_or((), |$simd| $body),
        }
    };
}
pub(crate) use at_level;

/// Where the first streaming target reaches a cache line, if it does between two elements.
#[inline(always)]
fn aligned_start(pass: &Pass, element: usize) -> usize {
    let streaming = pass.targets.iter().find(|target| target.streaming);
    let gap =
        streaming.map_or(0, |target| (target.address.addr() + pass.start).wrapping_neg() % LINE);
    if gap.is_multiple_of(element) { pass.end.min(pass.start + gap) } else { pass.start }
}

/// # Safety
///
/// As for [`Kernel::run`](crate::Kernel::run).
pub unsafe fn run<T: Lane, F: Fold<T::Wide>>(level: Level, pass: &Pass, factor: f64) {
    let factor = T::Wide::from_factor(factor);
    // SAFETY: the caller guarantees `start..end`, and each loop stays within it.
    at_level!(level, simd => unsafe {
        let (mut at, mut scalar_end) = (pass.start, aligned_start(pass, size_of::<T>()));
        loop {
            at = reduce::<T, F, 1>(simd, pass, factor, at, scalar_end);
            if scalar_end == pass.end {
                break;
            }
            at = reduce_pair::<T, F, 1>(simd, pass, factor, at);
            at = reduce_pair::<T, F, 2>(simd, pass, factor, at);
            at = reduce::<T, F, 64>(simd, pass, factor, at, pass.end);
            at = reduce::<T, F, 16>(simd, pass, factor, at, pass.end);
            scalar_end = pass.end;
        }
    });
}

/// [`reduce`], if there are two sources and `M` plain targets. With those as constants the loop is
/// so short that many more cache misses overlap.
#[inline(always)]
unsafe fn reduce_pair<T: Lane, F: Fold<T::Wide>, const M: usize>(
    simd: impl Simd,
    pass: &Pass,
    factor: T::Wide,
    at: usize,
) -> usize {
    match (pass.how, pass.sources, <[Target; M]>::try_from(pass.targets)) {
        (Combine::Reduce, &[a, b], Ok(targets))
            if targets.iter().all(|target| !target.streaming) =>
        {
            let targets = targets.map(|target| Target { streaming: false, ..target });
            let pair = Pass { how: Combine::Reduce, sources: &[a, b], targets: &targets, ..*pass };
            // SAFETY: it is the same pass.
            unsafe { reduce::<T, F, 64>(simd, &pair, factor, at, pass.end) }
        }
        _ => at,
    }
}

/// Reduces as many blocks of `N` elements as fit in `at..end`, and returns where it stopped.
#[inline(always)]
unsafe fn reduce<T: Lane, F: Fold<T::Wide>, const N: usize>(
    simd: impl Simd,
    pass: &Pass,
    factor: T::Wide,
    mut at: usize,
    end: usize,
) -> usize {
    let Pass { how, sources, targets, .. } = *pass;
    // A prefix stops to write after every source, and a plain reduction after all of them.
    let stride = if how == Combine::Prefix { 1 } else { sources.len() };
    while end - at >= size_of::<[T; N]>() {
        // SAFETY: the caller guarantees these bytes.
        let mut total = unsafe { widen_input::<T, F, N>(simd, sources[0].add(at), factor) };
        let (mut taken, mut wanted) = (1, stride);
        while wanted <= sources.len() {
            for source in &sources[taken..wanted] {
                // SAFETY: as above.
                let input = unsafe { widen_input::<T, F, N>(simd, source.add(at), factor) };
                for lane in 0..N {
                    total[lane] = F::combine(total[lane], input[lane]);
                }
            }
            let result = T::narrow_all(
                simd,
                map(
                    total,
                    #[inline(always)]
                    |lane| F::finish(lane, wanted),
                ),
            );
            for &target in
                if how == Combine::Prefix { &targets[wanted - 1..wanted] } else { targets }
            {
                // SAFETY: as above.
                unsafe { store(simd, target, at, result) };
            }
            (taken, wanted) = (wanted, wanted + stride);
        }
        at += size_of::<[T; N]>();
    }
    at
}

#[inline(always)]
unsafe fn widen_input<T: Lane, F: Fold<T::Wide>, const N: usize>(
    simd: impl Simd,
    source: *const u8,
    factor: T::Wide,
) -> [T::Wide; N] {
    // Converting takes so many instructions that the processor would not look far enough ahead.
    if size_of::<T>() < size_of::<T::Wide>() {
        for line in 0..size_of::<[T; N]>() / LINE {
            prefetch(source.wrapping_add(AHEAD + line * LINE));
        }
    }
    // SAFETY: the caller guarantees these bytes, and any bytes are a valid `T`.
    let lanes = unsafe { source.cast::<[T; N]>().read_unaligned() };
    map(
        T::widen_all(simd, lanes),
        #[inline(always)]
        |lane| F::scale(lane, factor),
    )
}

/// Copies past the cache.
///
/// # Safety
///
/// As for [`Kernel::run`](crate::Kernel::run).
pub unsafe fn stream(level: Level, pass: &Pass) {
    type Block = [u64; 32];
    let Pass { sources, targets, start, end, .. } = *pass;
    let first = aligned_start(pass, 1);
    let last = end - (end - first) % size_of::<Block>();
    // SAFETY: the caller guarantees `start..end`, which the blocks and the two edges make up.
    at_level!(level, simd => unsafe {
        for at in (first..last).step_by(size_of::<Block>()) {
            let block = sources[0].add(at).cast::<Block>().read_unaligned();
            for &target in targets {
                store(simd, target, at, block);
            }
        }
        for edge in [start..first, last..end] {
            for target in targets {
                copy(target.address.add(edge.start), sources[0].add(edge.start), edge.len());
            }
        }
    });
}
