//! Collective allocation: each member reserves a part, and they exchange where the parts lie.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use symcoll_core::{CallKind, Signature};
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

/// What a rank tells the others while allocating: an offset, or else what it is short of.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Report {
    offset: usize,
    /// The first member's becomes the name by which other hosts know the allocation.
    key: u64,
    shortage: [u8; 256],
}

impl Context {
    /// Joins the reservations of `members` into a block. A rank that takes part without being a
    /// member has no reservation. `gather` returns every rank's report, by rank in this team.
    ///
    /// If the team fails so late that some peers may have their blocks, `unconfirmed` gets this one.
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
        let agree = |own: Result<usize>| {
            let mut report =
                Report { offset: *own.as_ref().unwrap_or(&0), key, ..Report::zeroed() };
            let message = own.err().map(|error| error.to_string()).unwrap_or_default();
            report.shortage.iter_mut().zip(message.bytes()).for_each(|(cell, byte)| *cell = byte);
            let reports = gather(&[report])?;
            let Some(rank) = reports.iter().position(|report| report.shortage[0] != 0) else {
                return Ok(reports);
            };
            let message = String::from_utf8_lossy(&reports[rank].shortage);
            Err(self.group.shortage(rank, &message.trim_end_matches('\0')))
        };
        let offset = reservation.as_ref().map(|own| own.as_ref().map_or(0, Reservation::offset));
        let reports = agree(offset.map_err(Error::clone));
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
                .filter_map(|&member| Some((local_rank(member)?, reports[member].offset))),
        );
        let mapped = reservation.as_ref().map_or(Ok(()), |own| own.map_peers(&parts));
        let (is_mapped, agreed) = (mapped.is_ok(), agree(mapped.map(|()| 0)));
        let Some(reservation) = reservation else { return agreed.map(|_| None) };
        if !is_mapped || matches!(agreed, Err(Error::Exhausted(_))) {
            reservation.cancel();
            return agreed.map(|_| None);
        }
        // SAFETY: each member reported the offset that it had reserved for this allocation.
        let block = unsafe { reservation.into_block(&parts) }?.with_key(reports[members[0]].key);
        match agreed {
            Ok(_) => Ok(Some(block)),
            Err(error) => {
                unconfirmed(block.unconfirmed());
                Err(error)
            }
        }
    }
}
