//! Transfers, signals, atomics and waits, in stream order.

use bytemuck::Zeroable;
use symcoll_gpu::layout::{self, THREADS};

use super::launch::Launch;
use super::{DeviceSlice, DeviceTeam, Number, Stream, Update};
use crate::{Cmp, DType, Error, Result, Signal};

/// Bytes that one block copies at a time.
const SWEEP: usize = THREADS * 64;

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
    All = 1,
    /// One, chosen fairly. The result is 0 or 1, and then its index.
    Any,
    /// All that compare true. The result is their number, and then their indices.
    Some,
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
        self.launch(Launch::Atomic(&self.signal_call(slot, signal, rank)?), stream)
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
        let call = layout::Atomic {
            earlier: result(earlier, slot.0.dtype(), 1)?,
            ..self.atomic_call(slot, update, rank)?
        };
        self.launch(Launch::Atomic(&call), stream)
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
        let call = layout::Query {
            elements: self.element(comparable(slot)?, Some(1), Some(self.rank()))?,
            cmp: cmp as u64,
            operand: value.into().layout()?,
            result: result(seen, slot.0.dtype(), 1)?,
            ..Zeroable::zeroed()
        };
        self.launch(Launch::Query(&call), stream)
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
        let indices = match quantifier {
            Quantifier::All => 0,
            Quantifier::Any => 1,
            Quantifier::Some => elements.count(),
        };
        let call = layout::Query {
            elements: self.element(comparable(elements.at(0))?, Some(0), Some(self.rank()))?,
            status: each("status", status, DType::U8)?,
            quantifier: quantifier as u64,
            blocks: blocks.into(),
            cmp: cmp as u64,
            operand: scalar.layout()?,
            operands: each("values", vector, elements.dtype())?,
            result: result(Some(query.result), DType::U64, 1 + indices)?,
        };
        self.launch(Launch::Query(&call), stream)
    }

    /// Each end comes with the rank whose copy it is, or `None` for memory of any kind here.
    fn transfer(
        &self,
        (target, target_rank): (At, Option<usize>),
        (source, source_rank): (At, Option<usize>),
        count: Number,
        signal: Option<layout::Atomic>,
        stream: &Stream,
    ) -> Result<()> {
        let (dtype, known) = (target.0.dtype(), count.known()?);
        if source.0.dtype() != dtype {
            return Err(Error::Invalid(format!(
                "the source holds {}, and the target {dtype}",
                source.0.dtype()
            )));
        }
        let mut call = layout::Transfer {
            target: self.element(target, known, target_rank)?,
            source: self.element(source, known, source_rank)?,
            count: count.layout()?,
            size: dtype.size() as u64,
            signal: layout::Atomic { update: layout::Atomic::NO_UPDATE, ..Zeroable::zeroed() },
        };
        let most = known.unwrap_or(target.0.count().min(source.0.count())) * dtype.size();
        let blocks = most.div_ceil(SWEEP).clamp(1, 8 * self.max_lanes);
        match signal {
            Some(signal) if blocks > 1 => {
                self.launch(Launch::Transfer(&call, blocks), stream)?;
                self.launch(Launch::Atomic(&signal), stream)
            }
            _ => {
                call.signal = signal.unwrap_or(call.signal);
                self.launch(Launch::Transfer(&call, blocks), stream)
            }
        }
    }

    fn signal_call(&self, slot: At, signal: Signal<Number>, rank: usize) -> Result<layout::Atomic> {
        if !slot.0.dtype().is_integer() {
            return Err(Error::Invalid(format!("a signal cannot be {}", slot.0.dtype())));
        }
        self.atomic_call(slot, signal.into(), rank)
    }

    fn atomic_call(&self, slot: At, update: Update<Number>, rank: usize) -> Result<layout::Atomic> {
        let (dtype, zero) = (slot.0.dtype(), Number::from(0));
        let (code, operand, expected) = match update {
            Update::Load => (0, zero, zero),
            Update::Store(value) => (1, value, zero),
            Update::Exchange(value) => (2, value, zero),
            Update::CompareExchange { expected, new } => (3, new, expected),
            Update::Add(value) => (4, value, zero),
            Update::Min(value) => (5, value, zero),
            Update::Max(value) => (6, value, zero),
            Update::And(value) => (7, value, zero),
            Update::Or(value) => (8, value, zero),
            Update::Xor(value) => (9, value, zero),
        };
        let is_bitwise = matches!(update, Update::And(_) | Update::Or(_) | Update::Xor(_));
        if dtype.size() < 4 || (is_bitwise && !dtype.is_integer()) {
            return Err(Error::Invalid(format!("{dtype} has no such atomic operation")));
        }
        let (element, operand, expected) =
            (self.element(slot, Some(1), Some(rank))?, operand.layout()?, expected.layout()?);
        Ok(layout::Atomic { element, update: code, operand, expected, earlier: 0 })
    }

    /// Checks what is known now of `count` elements from `at`, and finds them on `rank`.
    fn element(
        &self,
        At(array, offset): At,
        count: Option<usize>,
        rank: Option<usize>,
    ) -> Result<layout::Element> {
        let first = offset.known()?.unwrap_or(0);
        array.slice(first..first.saturating_add(count.unwrap_or(0)))?;
        let start = rank.map_or(Ok(array.address()), |rank| self.peer_address(array, rank))?;
        Ok(layout::Element {
            start,
            count: array.count() as u64,
            dtype: array.dtype() as u64,
            index: offset.layout()?,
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
