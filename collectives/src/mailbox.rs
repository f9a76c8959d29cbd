//! Tagged send and receive, as a state machine over [`Pipes`].
//!
//! A message is a header and then its bytes, or a header that lends symmetric memory to be read in
//! place. Messages from one rank arrive in order, and each goes to the oldest receive that wants
//! it. One that nobody wants yet is *kept* on the heap. A pipe is read only while a receive listens
//! to it or this rank has a send under way, so opposing sends of any size cannot deadlock.

use std::collections::VecDeque;

use bytemuck::{Pod, Zeroable};
use symcoll_core::{Cause, DType, ElementType, Halted, Loan, Pipes};

/// Names a send or a receive until its result is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// The memory of the sends and receives that are under way.
pub trait Storage {
    /// The bytes of a send, unless they are out of this caller's reach.
    fn source(&mut self, ticket: Ticket) -> Option<&[u8]>;

    /// The buffer of a receive, unless it is out of this caller's reach.
    fn target(&mut self, ticket: Ticket) -> Option<&mut [u8]>;
}

/// What a send or receive moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The rank at the other end.
    pub peer: usize,
    /// The number of elements.
    pub count: usize,
}

/// What a send carries, or what a receive has room for.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// Sends match receives with the same tag.
    pub tag: u64,
    /// The type of the elements.
    pub element: ElementType,
    /// Their size.
    pub bytes: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    tag: u64,
    element: u64,
    bytes: u64,
    loan: u64,
}

struct Sending {
    ticket: Ticket,
    envelope: Envelope,
    /// `None` until the header is out.
    written: Option<usize>,
    lent: bool,
}

struct Listening {
    ticket: Ticket,
    source: Option<usize>,
    room: Envelope,
}

/// A message whose header has come.
struct Arrival {
    source: usize,
    envelope: Envelope,
    loan: Option<Loan>,
    /// Bytes taken from the pipe so far, or `None` once that is all of them.
    read: Option<usize>,
    receiver: Option<Ticket>,
    /// Where the bytes go if there was no receiver when the header came.
    kept: Option<Vec<u8>>,
}

/// One rank's sends and receives on one team.
pub struct Mailbox {
    rank: usize,
    issued: u64,
    /// Sends by peer, oldest first.
    sending: Vec<VecDeque<Sending>>,
    listening: Vec<Listening>,
    arrivals: Vec<Arrival>,
    finished: Vec<(Ticket, Receipt)>,
    /// The pipe to read first, which rotates so that no source is starved.
    turn: usize,
}

impl Mailbox {
    /// The mailbox of `rank`, in a team of `size`.
    pub fn new(rank: usize, size: usize) -> Self {
        let sending = (0..size).map(|_| VecDeque::new()).collect();
        let (listening, arrivals, finished) = Default::default();
        Self { rank, issued: 0, sending, listening, arrivals, finished, turn: 0 }
    }

    /// Queues a send.
    pub fn send(&mut self, peer: usize, envelope: Envelope) -> Ticket {
        let ticket = self.ticket();
        self.sending[peer].push_back(Sending { ticket, envelope, written: None, lent: false });
        ticket
    }

    /// Queues a receive from one source, or from any.
    pub fn receive(&mut self, source: Option<usize>, room: Envelope) -> Ticket {
        let ticket = self.ticket();
        self.listening.push(Listening { ticket, source, room });
        ticket
    }

    /// The result of a send or receive, if it has finished. It is given once.
    pub fn take(&mut self, ticket: Ticket) -> Option<Receipt> {
        let position = self.finished.iter().position(|entry| entry.0 == ticket)?;
        Some(self.finished.swap_remove(position).1)
    }

    /// Whether a send or receive has yet to finish.
    pub fn is_busy(&self) -> bool {
        !self.listening.is_empty()
            || self.next_addressee().is_some()
            || self.arrivals.iter().any(|arrival| arrival.receiver.is_some())
    }

    /// The first peer to which a send has yet to finish.
    pub fn next_addressee(&self) -> Option<usize> {
        self.sending.iter().position(|queue| !queue.is_empty())
    }

    /// Moves whatever can move without waiting, and says whether anything did.
    pub fn advance(
        &mut self,
        pipes: &mut impl Pipes,
        storage: &mut impl Storage,
    ) -> Result<bool, Halted> {
        let size = self.sending.len();
        let mut moved = false;
        for peer in 0..size {
            moved |= self.write(peer, pipes, storage);
        }
        // What was kept came earlier than anything still in a pipe.
        if !self.listening.is_empty() {
            for index in 0..self.arrivals.len() {
                self.assign(index, pipes)?;
            }
        }
        let is_sending = self.next_addressee().is_some();
        self.turn = if self.turn + 1 < size { self.turn + 1 } else { 0 };
        for source in (self.turn..size).chain(0..self.turn) {
            moved |= self.read(source, is_sending, pipes, storage)?;
        }
        Ok(self.deliver(storage) | moved)
    }

    fn ticket(&mut self) -> Ticket {
        self.issued += 1;
        Ticket(self.issued)
    }

    fn write(&mut self, peer: usize, pipes: &mut impl Pipes, storage: &mut impl Storage) -> bool {
        let mut moved = false;
        while let Some(send) = self.sending[peer].front_mut()
            && let Some(bytes) = storage.source(send.ticket)
        {
            let before = send.written;
            let done = send.write(peer, bytes, pipes);
            if send.written != before {
                pipes.flush(peer);
                moved = true;
            }
            if !done {
                break;
            }
            self.finished.push((send.ticket, send.envelope.receipt(peer)));
            self.sending[peer].pop_front();
            moved = true;
        }
        moved
    }

    /// Reads on from where this pipe's current message stands, or starts its next one.
    fn read(
        &mut self,
        source: usize,
        is_sending: bool,
        pipes: &mut impl Pipes,
        storage: &mut impl Storage,
    ) -> Result<bool, Halted> {
        let current = |arrival: &Arrival| arrival.source == source && arrival.read.is_some();
        let (index, is_new) = match self.arrivals.iter().rposition(current) {
            Some(index) => (index, false),
            None => {
                let is_heard = self.listening.iter().any(|listening| listening.hears(source));
                if !((is_sending || is_heard) && self.read_header(source, pipes)?) {
                    return Ok(false);
                }
                (self.arrivals.len() - 1, true)
            }
        };
        let moved = self.arrivals[index].read(pipes, storage)? | is_new;
        // A lender takes the release of its header to mean that its bytes have been copied.
        let arrival = &self.arrivals[index];
        if moved && (arrival.loan.is_none() || arrival.read.is_none()) {
            pipes.release(source);
        }
        Ok(moved)
    }

    fn read_header(&mut self, source: usize, pipes: &mut impl Pipes) -> Result<bool, Halted> {
        let mut header = Header::zeroed();
        if pipes.read(source, bytemuck::bytes_of_mut(&mut header)) == 0 {
            return Ok(false);
        }
        let element = ElementType::from_bits(header.element as u32).unwrap_or(DType::U8.into());
        let envelope = Envelope { tag: header.tag, element, bytes: header.bytes as usize };
        let loan = Loan::new(header.loan);
        let index = self.arrivals.len();
        let arrival = Arrival { source, envelope, loan, read: Some(0), receiver: None, kept: None };
        self.arrivals.push(arrival);
        if !self.assign(index, pipes)? {
            let kept = bytemuck::try_zeroed_vec(envelope.bytes).map_err(|()| {
                let reason =
                    format!("no memory to keep {} bytes from rank {source}", envelope.bytes);
                pipes.fail(Cause::Aborted { rank: self.rank, reason })
            })?;
            self.arrivals[index].kept = Some(kept);
        }
        Ok(true)
    }

    /// Gives an arrival to the oldest receive that wants it, and says whether there was one.
    fn assign(&mut self, index: usize, pipes: &mut impl Pipes) -> Result<bool, Halted> {
        let Arrival { source, envelope: sent, receiver: None, .. } = self.arrivals[index] else {
            return Ok(false);
        };
        let wants =
            |listening: &Listening| listening.hears(source) && listening.room.tag == sent.tag;
        let Some(position) = self.listening.iter().position(wants) else {
            return Ok(false);
        };
        let Listening { ticket, room, .. } = self.listening.remove(position);
        if sent.element != room.element || sent.bytes > room.bytes {
            return Err(pipes.fail(Cause::mismatch(
                (source, format_args!("send of {sent}")),
                (self.rank, format_args!("recv of up to {room}")),
            )));
        }
        self.arrivals[index].receiver = Some(ticket);
        Ok(true)
    }

    /// Finishes the receives whose messages are complete.
    fn deliver(&mut self, storage: &mut impl Storage) -> bool {
        let before = self.arrivals.len();
        self.arrivals.retain(|arrival| {
            let Arrival { read: None, receiver: Some(ticket), .. } = *arrival else {
                return true;
            };
            if let Some(kept) = &arrival.kept {
                let Some(target) = storage.target(ticket) else {
                    return true;
                };
                target[..kept.len()].copy_from_slice(kept);
            }
            self.finished.push((ticket, arrival.envelope.receipt(arrival.source)));
            false
        });
        self.arrivals.len() < before
    }
}

impl Envelope {
    fn receipt(self, peer: usize) -> Receipt {
        Receipt { peer, count: self.bytes / self.element.dtype.size() }
    }
}

impl std::fmt::Display for Envelope {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "{} x {} with tag {}",
            self.bytes / self.element.dtype.size(),
            self.element,
            self.tag
        )
    }
}

impl Listening {
    fn hears(&self, source: usize) -> bool {
        self.source.is_none_or(|wanted| wanted == source)
    }
}

impl Sending {
    /// Writes what fits, and says whether the caller may have its bytes back.
    fn write(&mut self, peer: usize, bytes: &[u8], pipes: &mut impl Pipes) -> bool {
        if self.written.is_none() {
            let loan = pipes.lend(peer, bytes);
            let header = Header {
                tag: self.envelope.tag,
                element: self.envelope.element.to_bits().into(),
                bytes: bytes.len() as u64,
                loan: loan.map_or(0, Loan::get),
            };
            if pipes.write(peer, bytemuck::bytes_of(&header)) > 0 {
                (self.written, self.lent) = (Some(0), loan.is_some());
            }
        }
        match &mut self.written {
            None => false,
            Some(_) if self.lent => pipes.drained(peer),
            Some(written) => {
                *written += pipes.write(peer, &bytes[*written..]);
                *written == bytes.len()
            }
        }
    }
}

impl Arrival {
    /// Takes what has come, and says whether that was anything.
    fn read(&mut self, pipes: &mut impl Pipes, storage: &mut impl Storage) -> Result<bool, Halted> {
        let target = match &mut self.kept {
            Some(kept) => Some(&mut kept[..]),
            None => self.receiver.and_then(|ticket| storage.target(ticket)),
        };
        let (Some(target), Some(before)) = (target, self.read) else {
            return Ok(false);
        };
        let rest = &mut target[before..self.envelope.bytes];
        let taken = match self.loan {
            Some(loan) => pipes.borrow(self.source, loan, rest).map(|()| rest.len())?,
            None => pipes.read(self.source, rest),
        };
        self.read = (taken < rest.len()).then_some(before + taken);
        Ok(self.read != Some(before))
    }
}
