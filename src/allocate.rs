//! Collective allocation: each member reserves a part, and they exchange where the parts lie.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use symcoll_core::{CallKind, Signature};
use symcoll_cpu::{Block, Exclusive, Reservation};

use crate::{
    Buffer, Buffers, Collective, Context, DType, Element, Error, JobId, Result, Signals, Team,
    Window,
};

impl Team {
    /// Allocates `count` zeroed elements on every member, for collectives to use with no staging.
    ///
    /// If any member lacks the memory, all get [`Error::Exhausted`] and the team goes on.
    pub fn buffer<T: Element>(&self, count: usize) -> Result<Buffer<T>> {
        let block = self.allocate(CallKind::Buffer, T::DTYPE, count)?;
        Ok(Buffer::new(Exclusive::new(block, self.group.seat())))
    }

    /// Allocates `count` zeroed elements on every member, which all members can reach at any time.
    ///
    /// If any member lacks the memory, all get [`Error::Exhausted`] and the team goes on.
    pub fn window<T: Element>(&self, count: usize) -> Result<Window<T>> {
        let block = self.allocate(CallKind::Window, T::DTYPE, count)?;
        let window = Window::new(Arc::clone(&self.group), Arc::new(block));
        // No rank may reach for it from another host before its owner can answer.
        if self.group.abroad().is_some() {
            self.exchange(
                Signature::new(CallKind::Window).dtype(T::DTYPE).count(count),
                &[0u8; 0],
            )?;
        }
        Ok(window)
    }

    /// Allocates `count` 64-bit signals on every member, all zero.
    pub fn signals(&self, count: usize) -> Result<Signals> {
        self.window(count)
    }

    fn allocate(&self, kind: CallKind, dtype: DType, count: usize) -> Result<Block> {
        self.check()?;
        let signature = Signature::new(kind).dtype(dtype).count(count);
        let reservation =
            self.group.job().reserve(count.saturating_mul(dtype.size()), self.group.seats());
        let everyone = Vec::from_iter(0..self.size());
        let block =
            self.assemble(&everyone, reservation.map(Some), |own| self.exchange(signature, own))?;
        block.ok_or_else(|| Error::Invalid("a member took no part in an allocation".into()))
    }

    /// An allgather that peers see, and messages name, as the call with `signature`.
    pub(crate) fn exchange<T: Pod>(&self, signature: Signature, own: &[T]) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); own.len() * self.size()];
        let buffers = Buffers::Apart(cast_slice(own), cast_slice_mut(&mut all));
        self.call(Collective::Allgather, DType::U8, buffers, Some(signature))?;
        Ok(all)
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
    pub(crate) fn assemble(
        &self,
        members: &[usize],
        reservation: Result<Option<Reservation>>,
        gather: impl Fn(&[Report]) -> Result<Vec<Report>>,
    ) -> Result<Option<Block>> {
        let key = self
            .group
            .abroad()
            .map_or(Ok(0), |_| JobId::random().map(|id| id.digest(()) as u64))?;
        let agree = |own: Result<usize>| {
            let mut report =
                Report { offset: *own.as_ref().unwrap_or(&0), key, ..Report::zeroed() };
            let message = own.err().map(|error| error.to_string()).unwrap_or_default();
            report.shortage.iter_mut().zip(message.bytes()).for_each(|(cell, byte)| *cell = byte);
            let reports = gather(&[report])?;
            match reports.iter().find(|report| report.shortage[0] != 0) {
                Some(report) => Err(Error::Exhausted(
                    String::from_utf8_lossy(&report.shortage).trim_end_matches('\0').into(),
                )),
                None => Ok(reports),
            }
        };
        let offset = reservation.as_ref().map(|own| own.as_ref().map_or(0, Reservation::offset));
        let reports = agree(offset.map_err(Error::clone));
        let reservation = reservation.ok().flatten();
        let parts = reports.and_then(|reports| {
            let seat = |member: usize| self.group.job().seat_of(self.group.world_ranks()[member]);
            let parts = Vec::from_iter(
                members.iter().filter_map(|&member| Some((seat(member)?, reports[member].offset))),
            );
            let mapped = reservation.as_ref().map_or(Ok(()), |own| own.map_peers(&parts));
            agree(mapped.map(|()| 0))
                .map(|_| (parts, members.first().map_or(0, |&first| reports[first].key)))
        });
        match (parts, reservation) {
            (Ok((parts, key)), Some(reservation)) => {
                reservation.into_block(&parts).map(|block| Some(block.with_key(key)))
            }
            // Only when all ranks got this error is it certain that none will write there.
            (Err(error @ Error::Exhausted(_)), Some(reservation)) => {
                reservation.cancel();
                Err(error)
            }
            (parts, _) => parts.map(|_| None),
        }
    }
}
