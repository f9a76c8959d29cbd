//! The one-sided calls as the host thread does them, while the stream waits.

use symcoll_core::{Cmp, Condition, Error, Operand, Result, Scalar, Unmet, Update, with_type};
use symcoll_device::calls::{
    Atomic, Change, Element, Extent, Number, OUT_OF_BOUNDS, Query, Transfer,
};

use crate::host_copier::HostCopier;
use crate::queue::DevicePointer;

impl HostCopier {
    pub fn transfer(&self, call: &Transfer) -> Result<()> {
        let count = self.number(call.count)?;
        let (target, source) = (self.locate(call.target, count)?, self.locate(call.source, count)?);
        self.copy(target, source, (count * call.size) as usize)
    }

    /// No NPU before the 950 has remote atomics, so the team's host threads take turns.
    pub fn atomic(&self, call: &Atomic) -> Result<()> {
        with_type!(call.element.kind.dtype(), T in atomics => self.update::<T>(call), Ok(()))
    }

    /// Looks once, and says whether the query is over.
    pub fn query(&self, call: &Query) -> Result<bool> {
        with_type!(call.elements.kind.dtype(), T in scalars => self.compare::<T, _>(call, |condition, elements| self.search(call, condition, elements)), Ok(true))
    }

    /// The element that a query is still waiting for.
    pub fn unmet(&self, call: &Query) -> Result<Option<Unmet>> {
        let first = self.number::<u64>(call.elements.index)? as usize;
        let unmet = with_type!(call.elements.kind.dtype(), T in scalars => self.compare::<T, _>(call, |condition, elements| Ok(condition.first_unmet(|at| elements[at])))?, None);
        Ok(unmet.map(|unmet| Unmet { index: unmet.index.map(|index| first + index), ..unmet }))
    }

    fn update<T: Scalar>(&self, call: &Atomic) -> Result<()> {
        let (operand, expected) = (self.number::<T>(call.operand)?, self.number(call.expected)?);
        let update = match call.change {
            Change::Load | Change::None => Update::Load,
            Change::Store => Update::Store(operand),
            Change::Exchange => Update::Exchange(operand),
            Change::CompareExchange => Update::CompareExchange { expected, new: operand },
            Change::Add => Update::Add(operand),
            Change::Min => Update::Min(operand),
            Change::Max => Update::Max(operand),
            Change::And => Update::And(operand),
            Change::Or => Update::Or(operand),
            Change::Xor => Update::Xor(operand),
        };
        let (element, mut earlier) =
            (DevicePointer { address: self.locate(call.element, 1)?, is_own: false }, operand);
        (self.exclusively)(&mut || {
            if call.change == Change::Store {
                return self.write(element, &[operand]);
            }
            earlier = self.read(element, 1)?[0];
            let later = update.applied_to(earlier);
            if later.to_word() == earlier.to_word() {
                Ok(())
            } else {
                self.write(element, &[later])
            }
        })?;
        self.report(call.earlier, &[earlier])
    }

    /// Reads a query's condition and elements, for `examine`.
    fn compare<T: Scalar, R>(
        &self,
        call: &Query,
        examine: impl FnOnce(&Condition<T>, &[T]) -> Result<R>,
    ) -> Result<R> {
        let count = if call.extent == Extent::One { 1 } else { call.elements.count as usize };
        let list =
            |address: u64| (DevicePointer::own(address), if address == 0 { 0 } else { count });
        let ((status, entries), (operands, values)) = (list(call.status), list(call.operands));
        let excluded =
            Vec::from_iter(self.read::<u8>(status, entries)?.iter().map(|&entry| entry != 0));
        let operands = self.read::<T>(operands, values)?;
        let condition = Condition {
            elements: 0..count,
            excluded: &excluded,
            cmp: Cmp::from_repr(call.cmp as usize).unwrap_or(Cmp::Eq),
            operand: if values == 0 {
                Operand::Scalar(self.number(call.operand)?)
            } else {
                Operand::Vector(&operands)
            },
        };
        let elements =
            self.read::<T>(DevicePointer::own(self.locate(call.elements, count as u64)?), count)?;
        examine(&condition, &elements)
    }

    fn search<T: Scalar>(
        &self,
        call: &Query,
        condition: &Condition<T>,
        elements: &[T],
    ) -> Result<bool> {
        let first =
            if call.extent == Extent::Any { condition.fair_start(&self.searches) } else { 0 };
        let holds = |&position: &usize| condition.holds(position, |index| elements[index]);
        let mut found = Vec::from_iter(
            condition.positions(first).filter(holds).map(|position| position as u64),
        );
        let included = condition.positions(0).count();
        let is_met = if call.extent == Extent::All {
            found.len() == included
        } else {
            included == 0 || !found.is_empty()
        };
        if !is_met && (call.blocks != 0 || call.extent == Extent::One) {
            return Ok(false);
        }
        found.truncate(if call.extent == Extent::Any { 1 } else { elements.len() });
        match call.extent {
            Extent::One => self.report(call.result, elements),
            Extent::All => self.report(call.result, &[u64::from(is_met)]),
            _ => self.report(call.result, &[&[found.len() as u64], &found[..]].concat()),
        }
        .map(|()| true)
    }

    fn report<T: Scalar>(&self, address: u64, values: &[T]) -> Result<()> {
        if address == 0 { Ok(()) } else { self.write(DevicePointer::own(address), values) }
    }

    fn locate(&self, element: Element, count: u64) -> Result<u64> {
        element
            .address(self.number(element.index)?, count)
            .ok_or_else(|| Error::Invalid(OUT_OF_BOUNDS.into()))
    }

    fn number<T: Scalar>(&self, number: Number) -> Result<T> {
        let read = |bytes: &mut [u8], address| {
            self.read::<u8>(DevicePointer::own(address), bytes.len())
                .map(|read| bytes.copy_from_slice(&read))
        };
        number.resolve(T::DTYPE, read).map(T::from_word)
    }
}
