//! The lower layer on shared memory: a put is a copy, and an atomic is the processor's own.

use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use bytemuck::pod_read_unaligned as word;
use symcoll_core::{Atomic, OneSided, Remote, Result, Scalar, Scope, Signal, Update};

use crate::memory::Region;
use crate::{Block, Group};

impl Group {
    /// A get that works on a failed team too.
    #[inline]
    pub fn read(&self, target: &mut [u8], source: Remote<Block>) {
        let bytes = source.memory.region(source.rank).part(source.offset, target.len());
        self.job.muscle.copy(Region::writable(target), bytes);
    }

    #[inline(always)]
    fn admit(&self) -> Result<()> {
        self.check().map_err(|halted| self.error(halted))
    }
}

impl OneSided for Group {
    type Memory = Block;

    #[inline]
    fn put(&self, target: Remote<Block>, source: &[u8]) -> Result<()> {
        self.admit()?;
        let bytes = target.memory.region(target.rank).part(target.offset, source.len());
        // One element goes in one store, so that a wait on it never sees half, or sees it twice.
        match (source, target.offset & source.len().wrapping_sub(1)) {
            (&[a], 0) => bytes.get::<AtomicU8>(0).store(a, Release),
            (&[a, b], 0) => bytes.get::<AtomicU16>(0).store(u16::from_ne_bytes([a, b]), Release),
            (&[_, _, _, _], 0) => bytes.get::<AtomicU32>(0).store(word(source), Release),
            (_, 0) if source.len() == 8 => bytes.get::<AtomicU64>(0).store(word(source), Release),
            _ => self.job.muscle.copy(bytes, Region::readable(source)),
        }
        self.doorbell(target.rank).ring();
        Ok(())
    }

    #[inline]
    fn get(&self, target: &mut [u8], source: Remote<Block>) -> Result<()> {
        self.admit()?;
        self.read(target, source);
        Ok(())
    }

    #[inline]
    fn signal<T: Atomic>(&self, target: Remote<Block>, signal: Signal<T>) -> Result<()> {
        self.update(target, signal.into(), Release, Scope::System).map(drop)
    }

    #[inline(always)]
    fn update<T: Atomic>(
        &self,
        target: Remote<Block>,
        update: Update<T>,
        order: Ordering,
        _: Scope,
    ) -> Result<T> {
        self.admit()?;
        let region = target.memory.region(target.rank);
        macro_rules! on {
            ($atomic:ty) => {{
                let word: &$atomic = region.get(target.offset);
                let bits = |value: T| value.to_word() as _;
                let change = |with: fn(T, T) -> T, operand: T| {
                    let next = |old| Some(bits(with(T::from_word(u64::from(old)), operand)));
                    word.fetch_update(order, reading(order), next).unwrap_or_else(|seen| seen)
                };
                u64::from(match update {
                    Update::Load => return Ok(T::from_word(word.load(reading(order)).into())),
                    Update::Store(value) => {
                        word.store(bits(value), writing(order));
                        bits(value)
                    }
                    Update::Exchange(value) => word.swap(bits(value), order),
                    Update::CompareExchange { expected, new } => word
                        .compare_exchange(bits(expected), bits(new), order, reading(order))
                        .unwrap_or_else(|seen| seen),
                    Update::Add(value) if T::DTYPE.is_integer() => {
                        word.fetch_add(bits(value), order)
                    }
                    Update::Add(value) => change(T::plus, value),
                    Update::Min(value) => change(T::least, value),
                    Update::Max(value) => change(T::greatest, value),
                    Update::And(value) => word.fetch_and(bits(value), order),
                    Update::Or(value) => word.fetch_or(bits(value), order),
                    Update::Xor(value) => word.fetch_xor(bits(value), order),
                })
            }};
        }
        let earlier = if size_of::<T>() == 4 { on!(AtomicU32) } else { on!(AtomicU64) };
        self.doorbell(target.rank).ring();
        Ok(T::from_word(earlier))
    }

    #[inline(always)]
    fn observe<T: Scalar>(&self, memory: &Block, index: usize) -> T {
        let (region, offset) = (memory.region(self.rank()), index * size_of::<T>());
        T::from_word(match size_of::<T>() {
            1 => region.get::<AtomicU8>(offset).load(Acquire).into(),
            2 => region.get::<AtomicU16>(offset).load(Acquire).into(),
            4 => region.get::<AtomicU32>(offset).load(Acquire).into(),
            _ => region.get::<AtomicU64>(offset).load(Acquire),
        })
    }

    #[inline]
    fn wait<R>(&self, call: &'static str, look: impl FnMut() -> Option<R>) -> Result<R> {
        self.admit()?;
        self.wait_at_home(call, None, look).map_err(|halted| self.error(halted))
    }

    #[inline]
    fn test<R>(&self, call: &'static str, look: impl FnMut() -> Option<R>) -> Result<Option<R>> {
        self.admit()?;
        self.test_at_home(call, None, look).map_err(|halted| self.error(halted))
    }

    #[inline]
    fn fence(&self) -> Result<()> {
        fence(Release);
        self.admit()
    }

    #[inline]
    fn quiet(&self) -> Result<()> {
        fence(SeqCst);
        self.admit()
    }
}

/// The part of `order` that a load can have.
#[inline(always)]
fn reading(order: Ordering) -> Ordering {
    match order {
        Release => Relaxed,
        AcqRel => Acquire,
        order => order,
    }
}

/// The part of `order` that a store can have.
#[inline(always)]
fn writing(order: Ordering) -> Ordering {
    match order {
        Acquire => Relaxed,
        AcqRel => Release,
        order => order,
    }
}
