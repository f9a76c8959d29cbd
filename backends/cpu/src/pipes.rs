//! The byte streams under send and receive: a ring for each pair of ranks, in the writer's memory.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use symcoll_core::steps::LINE;
use symcoll_core::{Cause, Halted, Loan, Pipes};

use crate::Group;
use crate::control::PipeEnds;
use crate::memory::Region;

/// The most that one write or read moves, so that the two ends work at once.
const BURST: usize = 16 << 10;

/// One rank's ends of a team's pipes.
pub struct SharedPipes {
    group: Arc<Group>,
    outgoing: Vec<End>,
    incoming: Vec<End>,
}

#[derive(Clone, Copy, Default)]
struct End {
    /// Bytes that this end has dealt with.
    position: u64,
    /// The other end's position when last looked at.
    other: u64,
}

impl SharedPipes {
    /// A rank makes only one for each team.
    pub fn new(group: Arc<Group>) -> Self {
        let ends = vec![End::default(); group.seats()];
        Self { group, outgoing: ends.clone(), incoming: ends }
    }
}

impl Group {
    #[inline]
    fn pipe_ends(&self, writer: usize, reader: usize) -> &PipeEnds {
        self.block.region(writer).get(self.layout.pipe(reader))
    }

    /// Up to `wanted` bytes of a pipe from `end`, which moves past them. `limit` is where it must stop.
    #[inline]
    fn pipe_bytes(
        &self,
        (writer, reader): (usize, usize),
        end: &mut End,
        limit: u64,
        wanted: usize,
    ) -> Region<'_> {
        let capacity = self.layout.pipe_capacity;
        let start = (end.position % capacity as u64) as usize;
        let length = wanted.min(BURST).min((limit - end.position) as usize).min(capacity - start);
        end.position += length.next_multiple_of(LINE) as u64;
        self.block
            .region(writer)
            .part(self.layout.pipe(reader) + size_of::<PipeEnds>() + start, length)
    }

    /// Wakes this rank's other threads, for whom one thread has moved a message.
    pub fn wake_own_threads(&self) {
        if !self.is_inherited() {
            self.doorbell(self.seat).ring();
        }
    }
}

impl Pipes for SharedPipes {
    #[inline]
    fn write(&mut self, rank: usize, bytes: &[u8]) -> usize {
        let Some(peer) = self.group.seat_of(rank) else {
            return self.group.abroad().map_or(0, |abroad| abroad.write_pipe(rank, bytes));
        };
        let (group, end) = (&self.group, &mut self.outgoing[peer]);
        let capacity = group.layout.pipe_capacity as u64;
        if end.position + bytes.len().min(BURST) as u64 > end.other + capacity {
            end.other = group.pipe_ends(group.seat, peer).released.position();
        }
        let room = group.pipe_bytes((group.seat, peer), end, end.other + capacity, bytes.len());
        room.copy_from(Region::readable(&bytes[..room.len()]));
        room.len()
    }

    #[inline]
    fn flush(&mut self, rank: usize) {
        let Some(peer) = self.group.seat_of(rank) else {
            return self.group.abroad().map_or((), |abroad| abroad.flush_pipe(rank));
        };
        self.group.pipe_ends(self.group.seat, peer).written.publish(self.outgoing[peer].position);
        self.group.doorbell(peer).ring();
    }

    fn drained(&mut self, rank: usize) -> bool {
        let Some(peer) = self.group.seat_of(rank) else { return true };
        self.group.pipe_ends(self.group.seat, peer).released.position()
            == self.outgoing[peer].position
    }

    #[inline]
    fn read(&mut self, rank: usize, bytes: &mut [u8]) -> usize {
        let Some(peer) = self.group.seat_of(rank) else {
            return self.group.abroad().map_or(0, |abroad| abroad.read_pipe(rank, bytes));
        };
        let (group, end) = (&self.group, &mut self.incoming[peer]);
        if end.position == end.other {
            end.other = group.pipe_ends(peer, group.seat).written.position();
            if end.position == end.other {
                return 0;
            }
        }
        let come = group.pipe_bytes((peer, group.seat), end, end.other, bytes.len());
        Region::writable(&mut bytes[..come.len()]).copy_from(come);
        come.len()
    }

    #[inline]
    fn release(&mut self, rank: usize) {
        let Some(peer) = self.group.seat_of(rank) else { return };
        self.group.pipe_ends(peer, self.group.seat).released.publish(self.incoming[peer].position);
        self.group.doorbell(peer).ring();
    }

    #[inline]
    fn lend(&self, rank: usize, bytes: &[u8]) -> Option<Loan> {
        self.group.seat_of(rank)?;
        // What fits in the pipe goes there, so that the sender need not wait.
        let is_large = bytes.len() > BURST.min(self.group.layout.pipe_capacity - LINE);
        Loan::new(is_large.then(|| self.group.job.heap.locate(Region::readable(bytes)))?? as u64)
    }

    fn borrow(&mut self, rank: usize, loan: Loan, bytes: &mut [u8]) -> Result<(), Halted> {
        let peer = self.group.seat_of(rank).ok_or(Halted)?;
        let (job, offset) = (&self.group.job, loan.get() as usize);
        match job.heap.region(self.group.job_seat(peer), offset..offset + bytes.len()) {
            Ok(lent) => job.muscle.copy(Region::writable(bytes), lent),
            Err(error) => {
                let reason = format!("cannot map a peer's buffer: {error}");
                self.fail(Cause::Aborted { rank: self.group.rank(), reason });
            }
        }
        // A lender that failed took its bytes back, perhaps while they were being read.
        fence(Ordering::Acquire);
        self.group.check()
    }

    fn fail(&mut self, cause: Cause) -> Halted {
        self.group.fail("recv".into(), cause)
    }
}
