//! The lower layer. On this host a put is a copy and an atomic is the processor's own, and the
//! network takes the rest.

use std::sync::atomic::Ordering::{self, Release, SeqCst};
use std::sync::atomic::fence;

use symcoll_core::{
    Atomic, Halted, OneSided, Remote, Result, Scalar, Scope, Signal, Unmet, Update,
};

use crate::memory::Region;
use crate::{Abroad, Address, Block, Change, Group};

impl Group {
    /// Reads this rank's own part of `memory`. It works on a failed team too.
    #[inline]
    pub fn read(&self, target: &mut [u8], memory: &Block, offset: usize) {
        self.read_seat(target, memory, self.seat, offset);
    }

    #[inline(always)]
    fn read_seat(&self, target: &mut [u8], memory: &Block, seat: usize, offset: usize) {
        let bytes = memory.region(seat).part(offset, target.len());
        self.job.muscle.copy(Region::writable(target), bytes);
    }

    #[inline(always)]
    fn admit(&self) -> Result<()> {
        self.check().map_err(|halted| self.error(halted))
    }

    #[cold]
    fn afar<R>(&self, call: impl FnOnce(&dyn Abroad) -> Result<R, Halted>) -> Result<R> {
        self.abroad().ok_or(Halted).and_then(call).map_err(|halted| self.error(halted))
    }
}

fn address(at: &Remote<Block>) -> Address {
    Address { key: at.memory.key(), offset: at.offset }
}

fn change<T: Atomic>(at: &Remote<Block>, update: Update<T>) -> Change {
    (address(at), T::DTYPE, update.map(T::to_word))
}

impl OneSided for Group {
    type Memory = Block;

    #[inline]
    fn put(&self, target: Remote<Block>, source: &[u8]) -> Result<()> {
        self.admit()?;
        let Some(seat) = self.seat_of(target.rank) else {
            return self
                .afar(|abroad| abroad.put(self, target.rank, address(&target), source, None));
        };
        target.memory.write_with(Some(&self.job.muscle), seat, target.offset, source);
        self.doorbell(seat).ring();
        Ok(())
    }

    #[inline]
    fn get(&self, target: &mut [u8], source: Remote<Block>) -> Result<()> {
        self.admit()?;
        let Some(seat) = self.seat_of(source.rank) else {
            return self.afar(|abroad| abroad.get(self, source.rank, target, address(&source)));
        };
        self.read_seat(target, source.memory, seat, source.offset);
        Ok(())
    }

    #[inline]
    fn signal<T: Atomic>(&self, target: Remote<Block>, signal: Signal<T>) -> Result<()> {
        self.put_signal((Remote { ..target }, &[]), (target, signal))
    }

    #[inline(always)]
    fn put_signal<T: Atomic>(
        &self,
        (target, source): (Remote<Block>, &[u8]),
        (word, signal): (Remote<Block>, Signal<T>),
    ) -> Result<()> {
        self.admit()?;
        let Some(seat) = self.seat_of(target.rank) else {
            let signal = Some(change(&word, signal.into()));
            return self
                .afar(|abroad| abroad.put(self, target.rank, address(&target), source, signal));
        };
        if !source.is_empty() {
            target.memory.write_with(Some(&self.job.muscle), seat, target.offset, source);
        }
        word.memory.update(seat, word.offset, signal.into(), Release);
        self.doorbell(seat).ring();
        Ok(())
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
        let Some(seat) = self.seat_of(target.rank) else {
            return self
                .afar(|abroad| abroad.update(self, target.rank, change(&target, update)))
                .map(T::from_word);
        };
        let earlier = target.memory.update(seat, target.offset, update, order);
        if !matches!(update, Update::Load) {
            self.doorbell(seat).ring();
        }
        Ok(earlier)
    }

    #[inline(always)]
    fn observe<T: Scalar>(&self, memory: &Block, index: usize) -> T {
        T::from_word(memory.region(self.seat).part(index * size_of::<T>(), size_of::<T>()).load())
    }

    #[inline]
    fn wait<R>(
        &self,
        call: &'static str,
        unmet: impl Fn() -> Option<Unmet>,
        look: impl FnMut() -> Option<R>,
    ) -> Result<R> {
        self.admit()?;
        self.wait_on_window(call, None, &unmet, look).map_err(|halted| self.error(halted))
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
        self.admit()?;
        if self.abroad().is_some() { self.afar(|abroad| abroad.quiet(self)) } else { Ok(()) }
    }
}
