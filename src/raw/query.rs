//! Waits and tests on a set of elements: `wait_until_all`, `_any` and `_some`, and their `test`
//! forms.

use symcoll_core::with_type;

use super::one_sided::unsupported;
use super::registry::WindowOffset;
use super::span::{At, Span};
use super::target::Target;
use crate::device::{self, DeviceOperand, Quantifier};
use crate::{Cmp, DType, Operand, Result, Scalar};

/// A comparison over a set of this rank's symmetric elements.
#[derive(Clone, Copy)]
pub struct Query {
    /// The set.
    pub elements: Span,
    /// An integer for each element. One that is not zero leaves its element out.
    pub status: Option<Span>,
    /// The comparison, which has the element on its left.
    pub cmp: Cmp,
    /// The bits of the value on its right, unless there are `values`.
    pub value: u64,
    /// A value for each element.
    pub values: Option<Span>,
    /// How many elements must satisfy the comparison.
    pub quantifier: Quantifier,
    /// Whether to wait for that, or only to test.
    pub blocks: bool,
}

impl Query {
    /// Runs it in host memory, and writes the positions that it finds to the `u64`s of `indices`.
    /// It returns their number, or for [`Quantifier::All`] 1 if all satisfy the comparison and
    /// otherwise 0.
    #[inline]
    pub fn search(&self, indices: Span) -> Result<usize> {
        let Self { elements, status, cmp, quantifier, .. } = *self;
        if elements.count() == 0 {
            return Ok((quantifier == Quantifier::All).into());
        }
        // SAFETY: `Span::new` requires valid memory. `indices` is borrowed only after the search.
        unsafe {
            let place = WindowOffset::of("set", elements)?;
            let excluded = status
                .map(|status| {
                    let entries = status.as_slice::<u8>()?.chunks(status.dtype().size());
                    Result::Ok(Vec::from_iter(
                        entries.map(|entry| entry.iter().any(|&byte| byte != 0)),
                    ))
                })
                .transpose()?;
            let report = |found: &[usize]| {
                let room = At::from(indices).take("result", found.len())?.as_mut_slice::<u64>()?;
                Ok(room.iter_mut().zip(found).map(|(cell, &index)| *cell = index as u64).count())
            };
            with_type!(elements.dtype(), T in scalars => {
                let (window, first) = place.element::<T>(place.region.context.rank())?;
                let set = window.range(first..first + elements.count());
                let set = excluded.iter().fold(set, |set, status| set.excluding(status));
                let values = self.values.map(|values| values.as_slice()).transpose()?;
                let operand = values.map_or(Operand::Scalar(T::from_word(self.value)), Operand::Vector);
                match (quantifier, self.blocks) {
                    (Quantifier::All, true) => set.wait_until_all(cmp, operand).map(|()| 1),
                    (Quantifier::All, false) => set.test_all(cmp, operand).map(usize::from),
                    (Quantifier::Any, true) => report(set.wait_until_any(cmp, operand)?.as_slice()),
                    (Quantifier::Any, false) => report(set.test_any(cmp, operand)?.as_slice()),
                    (Quantifier::Some, true) => report(&set.wait_until_some(cmp, operand)?),
                    (Quantifier::Some, false) => report(&set.test_some(cmp, operand)?),
                }
            }, Err(unsupported("a wait", elements.dtype())))
        }
    }
}

impl Target<'_> {
    /// Runs `query`. The `u64`s of `result` get what [`Query::search`] returns, and then the
    /// positions.
    pub fn query(&self, query: &Query, result: Span) -> Result<()> {
        let Self::Device(team, stream) = *self else {
            let first = At::from(result).take("result", 1)?;
            let found =
                query.search(result.view(first.bytes(), result.count() - 1, result.dtype()))?;
            // SAFETY: `Span::new` requires valid memory.
            return unsafe { first.as_mut_slice() }.map(|first| first.fill(found as u64));
        };
        let Query { elements, cmp, quantifier, blocks, .. } = *query;
        let value = DeviceOperand::Scalar(device::Number::Host(elements.dtype(), query.value));
        let query = device::Query {
            elements: elements.on_device()?,
            status: query.status.map(Span::on_device).transpose()?,
            cmp,
            operand: query
                .values
                .map(Span::on_device)
                .transpose()?
                .map_or(value, DeviceOperand::Vector),
            quantifier,
            result: result.on_device()?.cast(DType::U64)?,
        };
        let stream = team.borrow(stream);
        if blocks { team.wait(query, &stream) } else { team.test(query, &stream) }
    }
}
