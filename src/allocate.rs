//! Collective allocation: each member reserves a part, and they exchange where the parts lie.

use std::sync::Arc;

use symcoll_core::{CallKind, Signature};
use symcoll_runtime::Report;
use symcoll_runtime::memory::{Block, Exclusive, Reservation};

use crate::{Buffer, Context, Element, ElementType, Error, JobId, Result, Signals, Team, Window};

impl Team {
    /// Allocates `count` zeroed elements on every member, for collectives to use with no staging.
    ///
    /// If any member lacks the memory, all get [`Error::Exhausted`] and the team goes on.
    pub fn buffer<T: Element>(&self, count: usize) -> Result<Buffer<T>> {
        let block = self.allocate(CallKind::Buffer, T::DTYPE.into(), count)?;
        // SAFETY: the signatures matched, so every member is making a buffer of this block too.
        Ok(Buffer::new(unsafe { Exclusive::new(block, self.group.local_rank()) }))
    }

    /// Allocates `count` zeroed elements on every member, which all members can reach at any time.
    ///
    /// If any member lacks the memory, all get [`Error::Exhausted`] and the team goes on.
    pub fn window<T: Element>(&self, count: usize) -> Result<Window<T>> {
        self.window_of(T::DTYPE.into(), count).map(|bytes| bytes.cast())
    }

    /// [`Self::window`] for elements whose type is known only at run time. It gives their bytes.
    pub fn window_of(&self, element: ElementType, count: usize) -> Result<Window<u8>> {
        let block = self.allocate(CallKind::Window, element, count)?;
        let window = Window::new(Arc::clone(&self.group), Arc::new(block));
        // No rank may reach for it from another host before its owner can answer.
        if self.group.remote().is_some() {
            self.exchange(Signature::new(CallKind::Window).dtype(element).count(count), &[0u8; 0])?;
        }
        Ok(window)
    }

    /// Allocates `count` 64-bit signals on every member, all zero.
    pub fn signals(&self, count: usize) -> Result<Signals> {
        self.window(count)
    }

    fn allocate(&self, kind: CallKind, element: ElementType, count: usize) -> Result<Block> {
        self.check()?;
        let signature = Signature::new(kind).dtype(element).count(count);
        let reservation = self
            .group
            .job()
            .reserve(count.saturating_mul(element.dtype.size()), self.group.local_size());
        let everyone = Vec::from_iter(0..self.size());
        let block = self.assemble(
            &everyone,
            reservation.map(Some),
            |own| self.exchange(signature, own),
            drop,
        )?;
        block.ok_or_else(|| Error::Invalid("a member took no part in an allocation".into()))
    }
}

impl Context {
    /// Joins the reservations of `members` into a block. A rank that takes part without being a
    /// member has no reservation. `gather` returns every rank's report, by rank in this team.
    ///
    /// If the team fails so late that some peers may have their blocks, `unconfirmed` gets this
    /// one.
    pub(crate) fn assemble(
        &self,
        members: &[usize],
        reservation: Result<Option<Reservation>>,
        gather: impl Fn(&[Report]) -> Result<Vec<Report>>,
        unconfirmed: impl FnOnce(Block),
    ) -> Result<Option<Block>> {
        let key = self
            .group
            .remote()
            .map_or(Ok(0), |_| JobId::random().map(|id| id.digest(()) as u64))?;
        // Each rank reports its offset and a random key. Other hosts know the block by the first
        // member's key.
        let agree = |offset: Result<usize, &Error>| {
            let own = offset.map(|offset| [offset as u64, key]);
            symcoll_runtime::agree(own, &gather, |rank, what, _| self.group.shortage(rank, &what))
        };
        let reports =
            agree(reservation.as_ref().map(|own| own.as_ref().map_or(0, Reservation::offset)));
        let reservation = reservation.ok().flatten();
        let reports = match reports {
            Ok(reports) => reports,
            // No peer can go on without this rank's second report.
            Err(error) => {
                reservation.into_iter().for_each(Reservation::cancel);
                return Err(error);
            }
        };
        let local_rank =
            |member: usize| Some(self.group.host_rank(self.group.local_rank_of(member)?));
        let parts = Vec::from_iter(
            members
                .iter()
                .filter_map(|&member| Some((local_rank(member)?, reports[member][0] as usize))),
        );
        let mapped = reservation.as_ref().map_or(Ok(()), |own| own.map_peers(&parts));
        let (is_mapped, agreed) = (mapped.is_ok(), agree(mapped.as_ref().map(|()| 0)));
        let Some(reservation) = reservation else { return agreed.map(|_| None) };
        if !is_mapped || matches!(agreed, Err(Error::Exhausted(_))) {
            reservation.cancel();
            return agreed.map(|_| None);
        }
        // SAFETY: each member reported the offset that it had reserved for this allocation.
        let block = unsafe { reservation.into_block(&parts) }?.with_key(reports[members[0]][1]);
        match agreed {
            Ok(_) => Ok(Some(block)),
            Err(error) => {
                unconfirmed(block.unconfirmed());
                Err(error)
            }
        }
    }
}
