//! The one-sided calls as the proxy thread runs them, while the stream waits. Each returns whether
//! it is finished; the proxy repeats one that is not.

use symcoll_core::{Cmp, Condition, DType, Operand, Result, Scalar, Unmet, with_type};
use symcoll_device::calls::{Atomic, Quantifier, Query, Transfer, read_modify_write};

use crate::host_copier::HostCopier;
use crate::queue::DevicePointer;

impl HostCopier {
    pub fn transfer(&self, call: &Transfer) -> Result<bool> {
        let (target, source, bytes) = call.resolve(&self.reader())?;
        self.copy(target, source, bytes).map(|()| true)
    }

    /// No NPU before the 950 has remote atomics, so this reads and writes under the team's lock.
    pub fn atomic(&self, call: &Atomic) -> Result<bool> {
        let ((address, update), dtype) = (call.resolve(&self.reader())?, call.element.kind.dtype());
        let (element, mut earlier) = (DevicePointer { address, is_own: false }, 0);
        (self.exclusively)(&mut || {
            let read = |bytes: &mut [u8]| self.read_into(element, bytes);
            earlier = read_modify_write(dtype, update, read, |bytes| self.write(element, bytes))?;
            Ok(())
        })?;
        self.report(call.earlier, &earlier.to_le_bytes()[..dtype.size()])
    }

    /// Tests the query once, and writes its result if it is finished.
    pub fn query(&self, call: &Query) -> Result<bool> {
        with_type!(call.elements.kind.dtype(), T in scalars => self.compare::<T, _>(call, |condition, elements| self.search(call, condition, elements)), Ok(true))
    }

    /// The element that a query is still waiting for.
    pub fn unmet(&self, call: &Query) -> Result<Option<Unmet>> {
        let first = call.elements.index.resolve(DType::U64, &self.reader())? as usize;
        let unmet = with_type!(call.elements.kind.dtype(), T in scalars => self.compare::<T, _>(call, |condition, elements| Ok(condition.first_unmet(|at| elements[at])))?, None);
        Ok(unmet.map(|unmet| Unmet { index: unmet.index.map(|index| first + index), ..unmet }))
    }

    /// Reads a query's condition and elements from the device, and passes them to `examine`.
    fn compare<T: Scalar, R>(
        &self,
        call: &Query,
        examine: impl FnOnce(&Condition<T>, &[T]) -> Result<R>,
    ) -> Result<R> {
        let count = if call.quantifier == Query::ONE { 1 } else { call.elements.count as usize };
        let length = |address: u64| if address == 0 { 0 } else { count };
        let status = self.read::<u8>(call.status, length(call.status))?;
        let excluded = &Vec::from_iter(status.iter().map(|&entry| entry != 0));
        let operands = self.read::<T>(call.operands, length(call.operands))?;
        let operand = match operands[..] {
            [] => Operand::Scalar(T::from_word(call.operand.resolve(T::DTYPE, &self.reader())?)),
            _ => Operand::Vector(&operands),
        };
        let cmp = Cmp::from_repr(call.cmp as usize).unwrap_or(Cmp::Eq);
        let elements = self.read(call.elements.resolve(count as u64, &self.reader())?, count)?;
        examine(&Condition { elements: 0..count, excluded, cmp, operand }, &elements)
    }

    fn search<T: Scalar>(
        &self,
        call: &Query,
        condition: &Condition<T>,
        elements: &[T],
    ) -> Result<bool> {
        let quantifier = Quantifier::from_repr(call.quantifier as usize);
        let is_any = quantifier == Some(Quantifier::Any);
        let first = if is_any { condition.fair_start(&self.searches) } else { 0 };
        let found = condition.matches(first, |index| elements[index]).map(|at| at as u64);
        let found = Vec::from_iter(found.take(if is_any { 1 } else { elements.len() }));
        let is_all = found.len() == condition.positions(0).count();
        match quantifier {
            None if is_all => self.report(call.result, elements),
            Some(Quantifier::All) if is_all || call.blocks == 0 => {
                self.report(call.result, &[u64::from(is_all)])
            }
            None | Some(Quantifier::All) => Ok(false),
            // An empty set has `is_all`, and is never waited for.
            Some(_) if found.is_empty() && !is_all && call.blocks != 0 => Ok(false),
            Some(_) => self.report(call.result, &[&[found.len() as u64], &found[..]].concat()),
        }
    }

    /// Finishes a call by writing its result, if the caller asked for one.
    fn report<T: Scalar>(&self, address: u64, values: &[T]) -> Result<bool> {
        if address == 0 {
            Ok(true)
        } else {
            self.write(DevicePointer::own(address), values).map(|()| true)
        }
    }

    fn reader(&self) -> impl Fn(&mut [u8], u64) -> Result<()> {
        |bytes, address| self.read_into(DevicePointer::own(address), bytes)
    }
}
