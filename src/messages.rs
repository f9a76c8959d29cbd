//! Tagged send and receive.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use symcoll_collectives::tag_matcher::{Envelope, RequestId, TagMatcher};

use crate::point_to_point::{Borrowed, Owned, PointToPoint};
use crate::request::Pending;
use crate::{Context, Element, ElementType, Error, Receipt, Request, Result};

impl Context {
    /// Sends `message` to `rank`, which takes it with a receive that has the same tag and type.
    ///
    /// Messages between two ranks with one tag arrive in order. This returns once `message` may be
    /// reused, which for a large one is when `rank` is in a receive or a send of its own. Two
    /// ranks may therefore both send first.
    ///
    /// ```
    /// # let world = symcoll::init()?;
    /// world.send(&[7u32, 8], (world.rank() + 1) % world.size(), 0)?;
    /// let mut message = [0u32; 16];
    /// let receipt = world.recv(&mut message, None, 0)?;
    /// assert_eq!(message[..receipt.count], [7, 8]);
    /// # Ok::<(), symcoll::Error>(())
    /// ```
    pub fn send<T: Element>(&self, message: &[T], rank: usize, tag: u64) -> Result<()> {
        self.admit("send", Some(rank))?;
        let id =
            self.p2p.submit(|tag_matcher| tag_matcher.send(rank, envelope(message, tag)), None);
        let borrowed = &mut Borrowed { source: Some((id, cast_slice(message))), target: None };
        self.p2p.wait("send", id, Some(rank), borrowed).map(drop)
    }

    /// Receives the next message with `tag` from `rank`, or from any rank for `None`.
    ///
    /// The message may be shorter than `buffer`. A longer one, or another type, fails the team.
    pub fn recv<T: Element>(
        &self,
        buffer: &mut [T],
        rank: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<Receipt> {
        let rank = self.admit("recv", rank.into())?;
        let id =
            self.p2p.submit(|tag_matcher| tag_matcher.receive(rank, envelope(buffer, tag)), None);
        let borrowed = &mut Borrowed { source: None, target: Some((id, cast_slice_mut(buffer))) };
        self.p2p.wait("recv", id, rank, borrowed)
    }

    /// [`Self::send`] to rank `to` and [`Self::recv`] from rank `from`, both at once.
    pub fn sendrecv<T: Element>(
        &self,
        message: &[T],
        to: usize,
        buffer: &mut [T],
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<Receipt> {
        self.admit("sendrecv", Some(to))?;
        let from = self.admit("sendrecv", from.into())?;
        let incoming =
            self.p2p.submit(|tag_matcher| tag_matcher.receive(from, envelope(buffer, tag)), None);
        let outgoing =
            self.p2p.submit(|tag_matcher| tag_matcher.send(to, envelope(message, tag)), None);
        let borrowed = &mut Borrowed {
            source: Some((outgoing, cast_slice(message))),
            target: Some((incoming, cast_slice_mut(buffer))),
        };
        self.p2p.wait("sendrecv", outgoing, Some(to), borrowed)?;
        self.p2p.wait("sendrecv", incoming, from, borrowed)
    }

    /// [`Self::send`] that returns at once. The request gives `message` back.
    pub fn start_send<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        message: B,
        rank: usize,
        tag: u64,
    ) -> Request<B> {
        self.start_send_of(T::DTYPE.into(), message, rank, tag)
    }

    /// [`Self::start_send`] where the `T`s are the bytes of another type, known only at run time.
    pub fn start_send_of<T: Element, B: AsRef<[T]> + Send + 'static>(
        &self,
        element: ElementType,
        message: B,
        rank: usize,
        tag: u64,
    ) -> Request<B> {
        let envelope = Envelope { element, ..envelope(message.as_ref(), tag) };
        let queue = |tag_matcher: &mut TagMatcher| tag_matcher.send(rank, envelope);
        self.start_message("send", Some(rank), queue, Outgoing(message, PhantomData), |sent, _| {
            sent.0
        })
    }

    /// [`Self::recv`] that returns at once. The request gives `buffer` back, with the receipt.
    pub fn start_recv<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        buffer: B,
        rank: impl Into<Option<usize>>,
        tag: u64,
    ) -> Request<(B, Receipt)> {
        self.start_recv_of(T::DTYPE.into(), buffer, rank.into(), tag)
    }

    /// The [`Self::start_recv`] for a message from [`Self::start_send_of`].
    pub fn start_recv_of<T: Element, B: AsMut<[T]> + Send + 'static>(
        &self,
        element: ElementType,
        mut buffer: B,
        rank: Option<usize>,
        tag: u64,
    ) -> Request<(B, Receipt)> {
        let room = Envelope { element, ..envelope(buffer.as_mut(), tag) };
        let queue = |tag_matcher: &mut TagMatcher| tag_matcher.receive(rank, room);
        self.start_message("recv", rank, queue, Incoming(buffer, PhantomData), |filled, receipt| {
            (filled.0, receipt)
        })
    }

    fn start_message<O: Owned, R: 'static>(
        &self,
        call: &'static str,
        peer: Option<usize>,
        queue: impl FnOnce(&mut TagMatcher) -> RequestId,
        buffer: O,
        result: fn(O, Receipt) -> R,
    ) -> Request<R> {
        let started = self.admit(call, peer).and_then(|_| {
            let id = self.p2p.submit(queue, Some(Box::new(buffer)));
            let p2p = Arc::clone(&self.p2p);
            let message = Message { p2p, call, peer, id, is_collected: false, result };
            self.p2p.dispatch().map(|()| message)
        });
        started.map_or_else(|error| Request::done(Err(error)), Request::pending)
    }

    #[inline]
    fn admit(&self, call: &str, peer: Option<usize>) -> Result<Option<usize>> {
        self.check()?;
        match (peer, self.size()) {
            (Some(rank), size) if rank >= size => Err(Error::invalid(format_args!(
                "{call}: there is no rank {rank} in a team of {size}"
            ))),
            _ => Ok(peer),
        }
    }
}

fn envelope<T: Element>(elements: &[T], tag: u64) -> Envelope {
    Envelope { tag, element: T::DTYPE.into(), bytes: size_of_val(elements) }
}

struct Outgoing<B, T>(B, PhantomData<T>);

impl<T: Element, B: AsRef<[T]> + Send + 'static> Owned for Outgoing<B, T> {
    fn source(&self) -> Option<&[u8]> {
        Some(cast_slice(self.0.as_ref()))
    }
}

struct Incoming<B, T>(B, PhantomData<T>);

impl<T: Element, B: AsMut<[T]> + Send + 'static> Owned for Incoming<B, T> {
    fn target(&mut self) -> Option<&mut [u8]> {
        Some(cast_slice_mut(self.0.as_mut()))
    }
}

/// A send or receive whose buffer, an `O`, the post holds.
struct Message<O, R> {
    p2p: Arc<PointToPoint>,
    call: &'static str,
    peer: Option<usize>,
    id: RequestId,
    is_collected: bool,
    result: fn(O, Receipt) -> R,
}

impl<O: Owned, R> Message<O, R> {
    fn collect(&mut self, receipt: Receipt) -> Result<R> {
        self.is_collected = true;
        let buffer =
            self.p2p.collect(self.id).and_then(|buffer| (buffer as Box<dyn Any>).downcast().ok());
        let buffer =
            buffer.ok_or_else(|| Error::Invalid("a request has lost its buffer".into()))?;
        Ok((self.result)(*buffer, receipt))
    }
}

impl<O: Owned, R> Pending<R> for Message<O, R> {
    fn poll(&mut self) -> Option<Result<R>> {
        let receipt = self.p2p.poll(self.call, self.id, self.peer).transpose()?;
        Some(receipt.and_then(|receipt| self.collect(receipt)))
    }

    fn wait(&mut self) -> Result<R> {
        let receipt = self.p2p.wait(self.call, self.id, self.peer, &mut Borrowed::default())?;
        self.collect(receipt)
    }
}

impl<O, R> Drop for Message<O, R> {
    fn drop(&mut self) {
        if !self.is_collected {
            self.p2p.orphan(self.id);
        }
    }
}
