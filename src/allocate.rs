//! Collective allocation: each member reserves a part, and they exchange where the parts lie.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use symcoll_core::{CallKind, Signature};
use symcoll_cpu::{Block, Exclusive, Reservation};

use crate::{Buffer, Buffers, Collective, DType, Element, Error, Result, Signals, Team, Window};

impl Team {
    /// Allocates `count` zeroed elements on every member, for collectives to use with no staging.
    ///
    /// If any member lacks the memory, all get [`Error::Exhausted`] and the team goes on.
    pub fn buffer<T: Element>(&self, count: usize) -> Result<Buffer<T>> {
        let block = self.allocate(CallKind::Buffer, T::DTYPE, count)?;
        Ok(Buffer::new(Exclusive::new(block, self.rank())))
    }

    /// Allocates `count` zeroed elements on every member, which all members can reach at any time.
    ///
    /// If any member lacks the memory, all get [`Error::Exhausted`] and the team goes on.
    pub fn window<T: Element>(&self, count: usize) -> Result<Window<T>> {
        let block = self.allocate(CallKind::Window, T::DTYPE, count)?;
        Ok(Window::new(Arc::clone(&self.group), block, count))
    }

    /// Allocates `count` 64-bit signals on every member, all zero.
    pub fn signals(&self, count: usize) -> Result<Signals> {
        self.window(count)
    }

    fn allocate(&self, kind: CallKind, dtype: DType, count: usize) -> Result<Block> {
        let signature = Signature::new(kind).dtype(dtype).count(count);
        let reservation = self.group.job().reserve(count.saturating_mul(dtype.size()), self.size());
        let everyone = Vec::from_iter(0..self.size());
        let block = self.assemble(signature, &everyone, reservation.map(Some))?;
        block.ok_or_else(|| Error::Invalid("a member took no part in an allocation".into()))
    }

    /// Joins the reservations of `members` into a block. Every rank of this team calls it, each
    /// with the list that it is on, or with no reservation if it is on none.
    pub(crate) fn assemble(
        &self,
        signature: Signature,
        members: &[usize],
        reservation: Result<Option<Reservation>>,
    ) -> Result<Option<Block>> {
        let offset = reservation.as_ref().map(|own| own.as_ref().map_or(0, Reservation::offset));
        let offsets = self.agree(signature, offset.map_err(Error::clone));
        let reservation = reservation.ok().flatten();
        let parts = offsets.and_then(|offsets| {
            let part = |&member: &usize| (self.group.job_rank(member), offsets[member]);
            let parts = Vec::from_iter(members.iter().map(part));
            let mapped = reservation.as_ref().map_or(Ok(()), |own| own.map_peers(&parts));
            self.agree(signature, mapped.map(|()| 0)).map(|_| parts)
        });
        match (parts, reservation) {
            (Ok(parts), Some(reservation)) => reservation.into_block(&parts).map(Some),
            // Only when all ranks got this error is it certain that none will write there.
            (Err(error @ Error::Exhausted(_)), Some(reservation)) => {
                reservation.cancel();
                Err(error)
            }
            (parts, _) => parts.map(|_| None),
        }
    }

    /// Gathers a number from every rank, or gives all of them the first rank's shortage.
    fn agree(&self, signature: Signature, own: Result<usize>) -> Result<Vec<usize>> {
        const FAILED: usize = usize::MAX;
        let numbers = self.exchange(signature, &[*own.as_ref().unwrap_or(&FAILED)])?;
        let Some(root) = numbers.iter().position(|&number| number == FAILED) else {
            return Ok(numbers);
        };
        let mut message = own.err().map(|error| error.to_string().into_bytes()).unwrap_or_default();
        message.resize(512, b' ');
        self.broadcast(&mut message, root)?;
        Err(Error::Exhausted(String::from_utf8_lossy(&message).trim_end().into()))
    }

    /// An allgather that peers see, and messages name, as the call with `signature`.
    pub(crate) fn exchange(&self, signature: Signature, own: &[usize]) -> Result<Vec<usize>> {
        let mut all = vec![0; own.len() * self.size()];
        let buffers = Buffers::Apart(cast_slice(own), cast_slice_mut(&mut all));
        self.call(Collective::Allgather, DType::U8, buffers, Some(signature))?;
        Ok(all)
    }
}
