//! Transfers, signals, atomics and waits, in stream order.

use symcoll_device::calls::{self, Change, Extent, OneSided};

use super::runner::Target;
use super::{DeviceSlice, DeviceTeam, Number, Stream, Update};
use crate::{Cmp, DType, Error, Result, Signal};

/// An array, and an offset in it in elements. An offset in device memory is checked there, and fails
/// the team if it is out of bounds.
#[derive(Clone, Copy, Debug)]
pub struct At<'a>(DeviceSlice<'a>, Number<'a>);

impl<'a> DeviceSlice<'a> {
    /// The position `offset` elements in.
    pub fn at(self, offset: impl Into<Number<'a>>) -> At<'a> {
        At(self, offset.into())
    }
}

/// How many of a set's elements a query is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantifier {
    /// Every one. The result is 1 if they all compare true, and otherwise 0.
    All,
    /// One, chosen fairly. The result is 0 or 1, and then its index.
    Any,
    /// All that compare true. The result is their number, and then their indices.
    Some,
}

impl Quantifier {
    /// The most words in the result for a set of `count` elements.
    pub fn result_length(self, count: usize) -> usize {
        match self {
            Self::All => 1,
            Self::Any => 2,
            Self::Some => count.saturating_add(1),
        }
    }
}

/// What a set's elements are compared with.
#[derive(Clone, Copy, Debug)]
pub enum DeviceOperand<'a> {
    /// One value for all.
    Scalar(Number<'a>),
    /// One value for each.
    Vector(DeviceSlice<'a>),
}

/// A wait or test on a set of this rank's elements, as in [`WaitSet`](crate::WaitSet).
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    /// The set, in symmetric memory.
    pub elements: DeviceSlice<'a>,
    /// A `u8` for each element. One that is not zero leaves that element out.
    pub status: Option<DeviceSlice<'a>>,
    /// The comparison.
    pub cmp: Cmp,
    /// Its right side.
    pub operand: DeviceOperand<'a>,
    /// What to look for.
    pub quantifier: Quantifier,
    /// The `u64`s that get the result.
    pub result: DeviceSlice<'a>,
}

impl DeviceTeam {
    /// Copies `count` elements from `source` to `rank`'s copy of `target`.
    ///
    /// Later work on `stream` follows it, so no fence or quiet is needed.
    pub fn put<'a>(
        &self,
        target: At,
        source: At,
        count: impl Into<Number<'a>>,
        rank: usize,
        stream: &Stream,
    ) -> Result<()> {
        self.transfer((target, Some(rank)), (source, None), count.into(), None, stream)
    }

    /// Copies `count` elements from `rank`'s copy of `source` to `target`.
    pub fn get<'a>(
        &self,
        target: At,
        source: At,
        count: impl Into<Number<'a>>,
        rank: usize,
        stream: &Stream,
    ) -> Result<()> {
        self.transfer((target, None), (source, Some(rank)), count.into(), None, stream)
    }

    /// [`Self::put`] and then [`Self::signal_op`]. Whoever sees the signal sees the data.
    pub fn put_signal<'a>(
        &self,
        (target, source, count): (At, At, impl Into<Number<'a>>),
        (slot, signal): (At, Signal<Number>),
        rank: usize,
        stream: &Stream,
    ) -> Result<()> {
        let signal = self.signal_call(slot, signal, rank)?;
        self.transfer((target, Some(rank)), (source, None), count.into(), Some(signal), stream)
    }

    /// Sets or adds to a 32- or 64-bit signal on `rank`, after the stream's earlier work.
    pub fn signal_op(
        &self,
        slot: At,
        signal: Signal<Number>,
        rank: usize,
        stream: &Stream,
    ) -> Result<()> {
        self.submit(OneSided::Atomic(self.signal_call(slot, signal, rank)?), rank.into(), stream)
    }

    /// A sequentially consistent atomic operation on `rank`. `earlier` gets the value before it.
    pub fn atomic(
        &self,
        slot: At,
        update: Update<Number>,
        earlier: Option<DeviceSlice>,
        rank: usize,
        stream: &Stream,
    ) -> Result<()> {
        let call = calls::Atomic {
            earlier: result(earlier, slot.0.dtype(), 1)?,
            ..self.atomic_call(slot, update, rank)?
        };
        self.submit(OneSided::Atomic(call), rank.into(), stream)
    }

    /// Holds `stream` until an element of this rank compares true. `seen` gets the value that did.
    pub fn wait_until<'a>(
        &self,
        slot: At,
        cmp: Cmp,
        value: impl Into<Number<'a>>,
        seen: Option<DeviceSlice>,
        stream: &Stream,
    ) -> Result<()> {
        let call = calls::Query {
            elements: self.element(comparable(slot)?, Some(1), Some(self.rank()))?,
            cmp: cmp as u64,
            operand: value.into().described()?,
            result: result(seen, slot.0.dtype(), 1)?,
            ..Default::default()
        };
        self.submit(OneSided::Query(call), self.rank().into(), stream)
    }

    /// Holds `stream` until `query` is satisfied, or at once if its set is empty.
    pub fn wait(&self, query: Query, stream: &Stream) -> Result<()> {
        self.query(query, true, stream)
    }

    /// Writes the result of `query` as things stand when `stream` gets there.
    pub fn test(&self, query: Query, stream: &Stream) -> Result<()> {
        self.query(query, false, stream)
    }

    fn query(&self, query: Query, blocks: bool, stream: &Stream) -> Result<()> {
        let Query { elements, status, cmp, operand, quantifier, .. } = query;
        let each = |name: &str, list: Option<DeviceSlice>, dtype| match list {
            Some(list) if (list.count(), list.dtype()) != (elements.count(), dtype) => {
                Err(Error::Invalid(format!(
                    "the {name} must be {} x {dtype}, not {} x {}",
                    elements.count(),
                    list.count(),
                    list.dtype()
                )))
            }
            _ => Ok(list.map_or(0, DeviceSlice::address)),
        };
        let (scalar, vector) = match operand {
            DeviceOperand::Scalar(number) => (number, None),
            DeviceOperand::Vector(values) => (0.into(), Some(values)),
        };
        let extent = match quantifier {
            Quantifier::All => Extent::All,
            Quantifier::Any => Extent::Any,
            Quantifier::Some => Extent::Some,
        };
        let call = calls::Query {
            elements: self.element(comparable(elements.at(0))?, Some(0), Some(self.rank()))?,
            status: each("status", status, DType::U8)?,
            extent,
            blocks: blocks.into(),
            cmp: cmp as u64,
            operand: scalar.described()?,
            operands: each("values", vector, elements.dtype())?,
            result: result(
                Some(query.result),
                DType::U64,
                quantifier.result_length(elements.count()),
            )?,
        };
        self.submit(OneSided::Query(call), self.rank().into(), stream)
    }

    /// Each end comes with the rank whose copy it is, or `None` for memory of any kind here.
    fn transfer(
        &self,
        (target, target_rank): (At, Option<usize>),
        (source, source_rank): (At, Option<usize>),
        count: Number,
        signal: Option<calls::Atomic>,
        stream: &Stream,
    ) -> Result<()> {
        let (dtype, known) = (target.0.dtype(), count.known()?);
        if source.0.dtype() != dtype {
            return Err(Error::Invalid(format!(
                "the source holds {}, and the target {dtype}",
                source.0.dtype()
            )));
        }
        let call = calls::Transfer {
            target: self.element(target, known, target_rank)?,
            source: self.element(source, known, source_rank)?,
            count: count.described()?,
            size: dtype.size() as u64,
            signal: signal.unwrap_or_default(),
        };
        let target = Target {
            rank: target_rank.or(source_rank).unwrap_or(0),
            is_read: source_rank.is_some(),
        };
        self.submit(OneSided::Transfer(call), target, stream)
    }

    fn submit(&self, call: OneSided, target: Target, stream: &Stream) -> Result<()> {
        self.admit(stream)
            .and_then(|()| self.or_abort(self.runner.one_sided(&call, target, stream)))
    }

    fn signal_call(&self, slot: At, signal: Signal<Number>, rank: usize) -> Result<calls::Atomic> {
        if !slot.0.dtype().is_integer() {
            return Err(Error::Invalid(format!("a signal cannot be {}", slot.0.dtype())));
        }
        self.atomic_call(slot, signal.into(), rank)
    }

    fn atomic_call(&self, slot: At, update: Update<Number>, rank: usize) -> Result<calls::Atomic> {
        let (dtype, zero) = (slot.0.dtype(), Number::from(0));
        let (change, operand, expected) = match update {
            Update::Load => (Change::Load, zero, zero),
            Update::Store(value) => (Change::Store, value, zero),
            Update::Exchange(value) => (Change::Exchange, value, zero),
            Update::CompareExchange { expected, new } => (Change::CompareExchange, new, expected),
            Update::Add(value) => (Change::Add, value, zero),
            Update::Min(value) => (Change::Min, value, zero),
            Update::Max(value) => (Change::Max, value, zero),
            Update::And(value) => (Change::And, value, zero),
            Update::Or(value) => (Change::Or, value, zero),
            Update::Xor(value) => (Change::Xor, value, zero),
        };
        update.check(dtype)?;
        let (element, operand, expected) =
            (self.element(slot, Some(1), Some(rank))?, operand.described()?, expected.described()?);
        Ok(calls::Atomic { element, change, operand, expected, earlier: 0 })
    }

    /// Checks what is known now of `count` elements from `at`, and finds them on `rank`.
    fn element(
        &self,
        At(array, offset): At,
        count: Option<usize>,
        rank: Option<usize>,
    ) -> Result<calls::Element> {
        let first = offset.known()?.unwrap_or(0);
        array.slice(first..first.saturating_add(count.unwrap_or(0)))?;
        let start = rank.map_or(Ok(array.address()), |rank| self.address_on(array, rank))?;
        Ok(calls::Element {
            start,
            count: array.count() as u64,
            kind: array.dtype().into(),
            index: offset.described()?,
        })
    }
}

fn comparable(at: At) -> Result<At> {
    at.0.dtype()
        .is_scalar()
        .then_some(at)
        .ok_or_else(|| Error::Invalid(format!("a wait cannot compare {}", at.0.dtype())))
}

/// The address for `count` results of `dtype`, or zero for none.
fn result(place: Option<DeviceSlice>, dtype: DType, count: usize) -> Result<u64> {
    match place {
        Some(place) if place.dtype() != dtype || place.count() < count => {
            Err(Error::Invalid(format!(
                "the result needs {count} x {dtype}, not {} x {}",
                place.count(),
                place.dtype()
            )))
        }
        _ => Ok(place.map_or(0, DeviceSlice::address)),
    }
}
