//! The messages of start-up, each one datagram on a Unix sequenced-packet socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};

use symcoll_core::Result;

/// The longest message, in bytes.
pub const MAX_MESSAGE: usize = 1024;

/// What a rank and rank 0 tell each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// A rank asks to join. `proof` shows that it knows the job's id.
    #[expect(missing_docs, reason = "described above")]
    Hello { version: String, proof: u128, rank: usize, size: usize },
    /// How a phase of start-up went: for the sender, or from rank 0 for all.
    Outcome(Result<()>),
}

impl Message {
    /// The bytes on the socket.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).unwrap_or_default()
    }

    /// The message that `bytes` hold, exactly.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (message, rest) = postcard::take_from_bytes(bytes).ok()?;
        rest.is_empty().then_some(message)
    }

    pub(super) fn send(&self, socket: impl AsFd, file: Option<BorrowedFd>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let bytes = self.encode();
        rustix::net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Reads from a socket that is ready. Junk and a closed socket both give `None`.
    pub(super) fn receive(socket: impl AsFd) -> Option<(Self, Option<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = [0; MAX_MESSAGE];
        let mut receive = || {
            let into = &mut [IoSliceMut::new(&mut bytes)];
            rustix::net::recvmsg(&socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)
        };
        // A peer that closed with unread mail shows as one reset, ahead of its last words.
        let length = receive().or_else(|_| receive()).ok()?.bytes;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Some((Self::decode(&bytes[..length])?, file))
    }
}
