//! What ranks send each other: a header, and then a payload.

use serde::{Deserialize, Serialize};
use symcoll_core::Signature;
use symcoll_core::executor::MAX_MESSAGE;
use symcoll_runtime::{Address, Change, Message};

/// Bytes that a header takes, however short it is.
pub const HEADER: usize = 64;
pub const MAX_FRAME: usize = HEADER + MAX_MESSAGE;

/// The fewest credits that a frame costs. This bounds how many frames, and so calls, a sender can
/// be ahead.
pub const LEAST_CREDITS: usize = 4 << 10;

pub fn credits(bytes: usize) -> usize {
    bytes.max(LEAST_CREDITS)
}

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// The sender's rank in the world.
    pub source: usize,
    /// How many frames it had sent to this rank before. Some networks reorder them.
    pub sequence: u32,
    pub kind: Kind,
}

/// A request has an id, which its reply repeats.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Kind {
    /// Only opens the connection.
    Hello,
    /// Writes the payload, and then applies the signal.
    Put {
        target: Address,
        signal: Option<Change>,
    },
    Request {
        request_id: u64,
        request: Request,
    },
    Reply {
        request_id: u64,
    },
    /// The sender has dropped the window with this key.
    Dropped {
        key: u64,
    },
    Team {
        id: u64,
        control: Control,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Request {
    Get {
        source: Address,
        bytes: usize,
    },
    /// The reply is the earlier value.
    Update(Change),
    /// The empty reply says that all earlier frames have been dealt with.
    Ping,
}

/// A collective, by its number and its signature.
pub type CallId = (u64, Signature);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Control {
    /// The payload is a message of this collective.
    Message(CallId),
    /// The sender is making this collective, and wants [`Control::Began`] once the receiver is too.
    Probe(CallId),
    /// The sender has begun the collectives up to this one.
    Began(u64),
    /// The sender has not begun this collective, because it is waiting in an earlier one.
    HeldUp(u64),
    /// The payload continues the FIFO from the sender.
    Fifo,
    /// The sender returns so many credits.
    Credits { class: TrafficClass, bytes: usize },
    /// The sender has raised these flags, after making so many collectives.
    Flags { flags: u32, calls: u64 },
    /// The payload is the team's failure.
    Failed,
    /// The sender has reserved this offset for a shrunk team, and regards the receiver as the
    /// coordinator.
    Shrinking { offset: usize },
    /// The payload is the shrunk team.
    Shrunk,
}

/// What a team's payload is for. Each class has its own credits.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum TrafficClass {
    Messages,
    Fifo,
}

/// The bytes of a frame, in a buffer that may be longer.
pub struct Frame {
    buffer: Box<[u8]>,
    length: usize,
}

impl Frame {
    /// An empty one with room for any frame.
    pub fn large() -> symcoll_core::Result<Self> {
        Ok(Self { buffer: symcoll_core::zeroed(MAX_FRAME)?.into(), length: 0 })
    }

    /// An empty one with room for a few `bytes`.
    pub fn with_room(bytes: usize) -> Self {
        Self { buffer: vec![0; bytes].into(), length: 0 }
    }

    /// A copy in a buffer of exactly its length.
    pub fn compact(&self) -> Self {
        Self { buffer: self.bytes().into(), length: self.length }
    }

    pub fn room(&mut self) -> &mut [u8] {
        &mut self.buffer
    }

    pub fn filled(self, length: usize) -> Self {
        Self { length: length.min(self.buffer.len()), ..self }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    pub fn header(&self) -> Option<Header> {
        postcard::from_bytes(self.bytes().get(..HEADER)?).ok()
    }

    pub fn payload(&self) -> &[u8] {
        self.bytes().get(HEADER..).unwrap_or_default()
    }
}

impl From<Frame> for Message {
    fn from(Frame { buffer, length }: Frame) -> Self {
        Self { buffer, payload: HEADER..length }
    }
}

impl From<Message> for Frame {
    fn from(Message { buffer, payload }: Message) -> Self {
        Self { buffer, length: payload.end }
    }
}

#[cfg(test)]
mod tests {
    use symcoll_core::{DType, Update};

    use super::*;

    #[test]
    fn the_longest_headers_fit() {
        let (most, far) =
            (u64::MAX, Address { key: u64::MAX, offset: symcoll_core::limits::MAX_ALLOCATION });
        let exchange = (far, DType::U64, Update::CompareExchange { expected: most, new: most });
        for kind in [
            Kind::Put { target: far, signal: Some((far, DType::U64, Update::Add(most))) },
            Kind::Request { request_id: most, request: Request::Update(exchange) },
            Kind::Team { id: most, control: Control::Message((most, Signature([most; 3]))) },
        ] {
            let header =
                Header { source: symcoll_core::limits::MAX_RANKS, sequence: u32::MAX, kind };
            assert!(postcard::to_slice(&header, &mut [0; HEADER]).is_ok());
        }
    }
}
