//! A TCP listener that hears each caller's first words without waiting for any one caller.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::marker::PhantomData;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use bytemuck::Pod;
use nix::poll::{PollFd, PollFlags, poll};
use symcoll_runtime::bootstrap::TICK;

/// Callers that may stay silent beside the job's own. Past that, the oldest is dropped.
const STRANGERS: usize = 64;

pub struct HandshakeListener<Words> {
    listener: TcpListener,
    pub address: SocketAddr,
    /// Each with what it has said so far.
    callers: VecDeque<(TcpStream, Vec<u8>)>,
    words: PhantomData<Words>,
}

impl<Words: Pod> HandshakeListener<Words> {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        // Every other rank may call at once.
        rustix::net::listen(&listener, i32::MAX)?;
        Ok(Self {
            address: listener.local_addr()?,
            listener,
            callers: VecDeque::new(),
            words: PhantomData,
        })
    }

    /// Waits a tick at most, gives new callers `challenge`, and returns those that have now spoken.
    pub fn listen(
        &mut self,
        challenge: &[u8],
        expected: usize,
    ) -> io::Result<Vec<(TcpStream, Words)>> {
        let sockets =
            self.callers.iter().map(|caller| caller.0.as_fd()).chain([self.listener.as_fd()]);
        // An interrupted poll only brings the look forward.
        let _ = poll(
            &mut Vec::from_iter(sockets.map(|socket| PollFd::new(socket, PollFlags::POLLIN))),
            TICK.as_millis() as u8,
        );
        for _ in 0..STRANGERS {
            match self.listener.accept() {
                Ok((mut socket, _)) => {
                    let greeted =
                        socket.set_nonblocking(true).and_then(|()| socket.write_all(challenge));
                    self.callers.extend(greeted.ok().map(|()| (socket, Vec::new())));
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::WouldBlock | ErrorKind::ConnectionAborted
                    ) =>
                {
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        let mut heard = Vec::new();
        for (socket, mut said) in std::mem::take(&mut self.callers) {
            match (&socket).take((size_of::<Words>() - said.len()) as u64).read_to_end(&mut said) {
                Ok(_) if said.len() == size_of::<Words>() => {
                    heard.push((socket, bytemuck::pod_read_unaligned(&said)))
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.callers.push_back((socket, said))
                }
                _ => {}
            }
        }
        self.callers.drain(..self.callers.len().saturating_sub(expected + STRANGERS));
        Ok(heard)
    }
}
