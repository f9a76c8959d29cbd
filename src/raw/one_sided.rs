//! Puts, gets, signals, atomics and waits on one element.
//!
//! A remote array is named by this rank's own copy of it. Every unsafe block here relies on the
//! contract of [`Span::new`]: the memory is valid and not borrowed, and its allocation outlives the
//! call.

use symcoll_core::{copied, with_type, zeroed};

use super::registry::WindowOffset;
use super::span::{At, Number, Span};
use super::target::Target;
use crate::{Bitwise, Cmp, DType, Error, Result, Scalar, Signal, Slot, Update, device};

/// The data of a put or a get. The two arrays have the same type.
#[derive(Clone, Copy)]
pub struct Transfer {
    /// Where the elements go.
    pub target: At,
    /// Where they come from.
    pub source: At,
    /// How many there are.
    pub count: Number,
}

impl Transfer {
    /// The target and the source.
    #[inline(always)]
    fn on_host(self) -> Result<(Span, Span)> {
        let count = self.count.on_host()? as usize;
        Ok((self.target.take("target", count)?, self.source.take("source", count)?))
    }

    fn on_device(
        self,
    ) -> Result<(device::At<'static>, device::At<'static>, device::Number<'static>)> {
        Ok((self.target.on_device()?, self.source.on_device()?, self.count.on_device(DType::U64)?))
    }
}

/// A change to a 32- or 64-bit signal.
#[derive(Clone, Copy)]
pub struct SignalOp {
    /// The signal.
    pub slot: At,
    /// The operand.
    pub value: Number,
    /// Whether the operand is added to the signal, or replaces it.
    pub adds: bool,
}

impl SignalOp {
    #[inline(always)]
    fn with<T>(self, value: T) -> Signal<T> {
        if self.adds { Signal::Add(value) } else { Signal::Set(value) }
    }

    #[inline(always)]
    fn on_host<'a, T: Bitwise>(self, rank: usize) -> Result<(Slot<'a, T>, Signal<T>)> {
        // SAFETY: see the module's comment.
        let place = unsafe { WindowOffset::of("signal", self.slot.take("signal", 1)?) }?;
        Ok((place.slot(rank)?, self.with(T::from_word(self.value.on_host()?))))
    }

    fn on_device(self) -> Result<(device::At<'static>, Signal<device::Number<'static>>)> {
        Ok((self.slot.on_device()?, self.with(self.value.on_device(self.slot.0.dtype())?)))
    }
}

impl Target<'_> {
    /// Copies `data` to `rank`, and then applies `signal` there. Nothing is written unless both are
    /// valid.
    #[inline(always)]
    pub fn put(&self, data: Transfer, signal: Option<SignalOp>, rank: usize) -> Result<()> {
        let context = match (self, signal) {
            (Self::Host(context), _) => context,
            (_, Some(signal)) if data.count == Number::Host(0) => return self.signal(signal, rank),
            (&Self::Device(team, stream), signal) => {
                let (data @ (target, source, count), stream) =
                    (data.on_device()?, team.borrow(stream));
                return match signal {
                    Some(signal) => team.put_signal(data, signal.on_device()?, rank, &stream),
                    None => team.put(target, source, count, rank, &stream),
                };
            }
        };
        let (target, source) = data.on_host()?;
        if source.count() == 0 {
            let Some(signal) = signal else { return context.check() };
            return self.signal(signal, rank);
        }
        // SAFETY: see the module's comment. A source that the put would overwrite is only copied.
        let (place, bytes) =
            unsafe { (WindowOffset::of("target", target)?, source.as_slice::<u8>()?) };
        let copy;
        let bytes = if place.overlaps(source, rank) {
            copy = copied(bytes)?;
            &copy
        } else {
            bytes
        };
        let (window, offset) = (&place.region.window, place.offset(rank));
        let Some(signal) = signal else { return context.put(window, offset, bytes, rank) };
        with_type!(signal.slot.0.dtype(), T in signals => {
            let (slot, signal) = signal.on_host::<T>(rank)?;
            context.put_signal(window, offset, bytes, slot, signal, rank)
        }, Err(unsupported("a signal", signal.slot.0.dtype())))
    }

    /// Copies `data` from `rank`.
    #[inline(always)]
    pub fn get(&self, data: Transfer, rank: usize) -> Result<()> {
        let context = match *self {
            Self::Host(context) => context,
            Self::Device(team, stream) => {
                let (target, source, count) = data.on_device()?;
                return team.get(target, source, count, rank, &team.borrow(stream));
            }
        };
        let (target, source) = data.on_host()?;
        if target.count() == 0 {
            return context.check();
        }
        // SAFETY: see the module's comment. A target that overlaps the source is borrowed only
        // afterwards.
        unsafe {
            let place = WindowOffset::of("source", source)?;
            let (window, offset) = (&place.region.window, place.offset(rank));
            if !place.overlaps(target, rank) {
                return context.get(target.as_mut_slice()?, window, offset, rank);
            }
            let copy = context.start_get(zeroed(target.bytes())?, window, offset, rank).wait()?;
            target.as_mut_slice().map(|target| target.copy_from_slice(&copy))
        }
    }

    /// Applies `signal` on `rank`, after the earlier puts to that rank.
    #[inline(always)]
    pub fn signal(&self, signal: SignalOp, rank: usize) -> Result<()> {
        let dtype = signal.slot.0.dtype();
        match *self {
            Self::Host(context) => with_type!(dtype, T in signals => {
                let (slot, signal) = signal.on_host::<T>(rank)?;
                context.signal_op(slot, signal, rank)
            }, Err(unsupported("a signal", dtype))),
            Self::Device(team, stream) => {
                let (slot, signal) = signal.on_device()?;
                team.signal_op(slot, signal, rank, &team.borrow(stream))
            }
        }
    }

    /// A sequentially consistent atomic operation on `rank`. Its operands are the bits of elements.
    /// `earlier` gets the value that the element had before.
    #[inline(always)]
    pub fn atomic(
        &self,
        slot: At,
        update: Update<u64>,
        earlier: Option<Span>,
        rank: usize,
    ) -> Result<()> {
        let dtype = slot.0.dtype();
        match *self {
            Self::Host(context) => {
                // SAFETY: see the module's comment.
                let place = unsafe { WindowOffset::of("element", slot.take("array", 1)?) }?;
                with_type!(dtype, T in atomics => {
                    let element = context.atomic(place.slot(rank)?, rank);
                    store(earlier, element.update(update.map(T::from_word))?)
                }, Err(unsupported("an atomic operation", dtype)))
            }
            Self::Device(team, stream) => {
                let update = update.map(|bits| device::Number::Host(dtype, bits));
                let earlier = earlier.map(Span::on_device).transpose()?;
                team.atomic(slot.on_device()?, update, earlier, rank, &team.borrow(stream))
            }
        }
    }

    /// Waits until an element of this rank satisfies the comparison with `value`. `seen` gets the
    /// value that did.
    #[inline(always)]
    pub fn wait_until(&self, slot: At, cmp: Cmp, value: Number, seen: Option<Span>) -> Result<()> {
        let dtype = slot.0.dtype();
        match *self {
            Self::Host(_) => {
                // SAFETY: see the module's comment.
                let place = unsafe { WindowOffset::of("element", slot.take("array", 1)?) }?;
                with_type!(dtype, T in scalars => {
                    let (window, index) = place.element(place.region.context.rank())?;
                    store(seen, window.wait_until(index, cmp, T::from_word(value.on_host()?))?)
                }, Err(unsupported("a wait", dtype)))
            }
            Self::Device(team, stream) => {
                let (value, seen) =
                    (value.on_device(dtype)?, seen.map(Span::on_device).transpose()?);
                team.wait_until(slot.on_device()?, cmp, value, seen, &team.borrow(stream))
            }
        }
    }
}

#[inline(always)]
fn store<T: Scalar>(result: Option<Span>, value: T) -> Result<()> {
    if let Some(result) = result {
        // SAFETY: see the module's comment.
        unsafe { result.as_mut_slice() }?.fill(value);
    }
    Ok(())
}

#[inline(always)]
pub(super) fn unsupported(call: &str, dtype: DType) -> Error {
    Error::invalid(format_args!("{call} cannot work on {dtype}"))
}
