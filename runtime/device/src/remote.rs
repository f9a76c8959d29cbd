//! The engine of a device team that spans hosts. No rank maps another's device memory.
//!
//! A call waits for its stream, and stages its data through host memory. A collective is then the
//! host team's, and a put, get or atomic operation is the network's, even between ranks of one
//! host. Waits, and copies within a rank, stay on the stream: the device's own engine runs them.

use std::sync::Arc;

use symcoll_core::executor::Buffers;
use symcoll_core::{Halted, Result, zeroed};
use symcoll_runtime::{Address, Group, RemotePeers};

use crate::calls::{Atomic, OneSided, Transfer, out_of_bounds};
use crate::exposed::Server;
use crate::{Engine, Heap, Host, Launch, Operation, Segments, Stream, StreamInner, Target};

/// Wraps a device's own engine, for a team that spans hosts.
pub struct RemoteEngine {
    local: Arc<dyn Engine>,
    group: Arc<Group>,
    segments: Segments,
    server: Arc<Server>,
}

impl RemoteEngine {
    /// Wraps `local` if the team spans hosts, and otherwise returns it. This is a collective call.
    pub fn wrap(local: Arc<dyn Engine>, host: &dyn Host, heap: &Heap) -> Result<Arc<dyn Engine>> {
        let Some(server) = heap.server.clone() else { return Ok(local) };
        host.agree(local.prime(&server.stream))?;
        let (group, segments) = (Arc::clone(host.group()), heap.segments.clone());
        Ok(Arc::new(Self { local, group, segments, server }))
    }

    fn transfer(&self, call: &Transfer, peer: Target, stream: &Stream) -> Result<()> {
        let (target, source, bytes) = call.resolve(&|bytes, at| stream.download(bytes, at))?;
        let mut data = zeroed(bytes)?;
        if peer.is_get {
            self.on_network(source, bytes, |remote, at| remote.get(peer.rank, &mut data, at))?;
            return stream.upload(target, &data);
        }
        stream.download(&mut data, source)?;
        // Later work on the stream must follow the put, so it completes before this returns.
        self.on_network(target, bytes, |remote, at| {
            remote.put(peer.rank, at, &data, None).and_then(|()| remote.quiet())
        })
    }

    fn atomic(&self, call: &Atomic, rank: usize, stream: &Stream) -> Result<()> {
        let (address, update) = call.resolve(&|bytes, at| stream.download(bytes, at))?;
        let dtype = call.element.kind.dtype();
        let earlier = if rank == self.group.rank() {
            self.server.update(address, dtype, update)?
        } else {
            self.on_network(address, dtype.size(), |remote, at| {
                remote.fetch_op(rank, (at, dtype, update))
            })?
        };
        let earlier = &earlier.to_le_bytes()[..dtype.size()];
        if call.earlier == 0 { Ok(()) } else { stream.upload(call.earlier, earlier) }
    }

    /// Makes a network call on the peers' copy of the `bytes` at this rank's `address`.
    fn on_network<R>(
        &self,
        address: u64,
        bytes: usize,
        call: impl FnOnce(&dyn RemotePeers, Address) -> Result<R, Halted>,
    ) -> Result<R> {
        let at =
            self.segments.on_network(address..address + bytes as u64).ok_or_else(out_of_bounds)?;
        let outcome = self.group.remote().ok_or(Halted).and_then(|remote| call(remote, at));
        outcome.map_err(|halted| self.group.error(halted))
    }
}

impl Engine for RemoteEngine {
    fn collective(&self, Launch { call, buffers, host, stream, .. }: &Launch) -> Result<()> {
        let (read, written) = (call.extents.input.clone(), call.extents.output.clone());
        let (shared, apart) = if call.in_place { (written.end, 0) } else { (0, written.end) };
        let (mut input, mut output) = (zeroed(read.end.max(shared))?, zeroed(apart)?);
        stream.download(&mut input[read], buffers[0].start)?;
        self.check()?;
        let result = if call.in_place {
            host.run(call, Buffers::InPlace(&mut input)).map(|()| input)
        } else {
            host.run(call, Buffers::Apart(&input, &mut output)).map(|()| output)
        };
        self.check().and_then(|()| stream.upload(buffers[1].start, &result?[written]))
    }

    fn one_sided(&self, call: &OneSided, target: Target, stream: &Stream) -> Result<()> {
        let drain = || stream.synchronize().and_then(|()| self.check());
        let atomic = match call {
            OneSided::Query(_) => return self.local.one_sided(call, target, stream),
            OneSided::Atomic(call) => call,
            OneSided::Transfer(call) if target.rank == self.group.rank() => {
                let copy = Transfer { signal: Atomic::default(), ..*call };
                self.local.one_sided(&OneSided::Transfer(copy), target, stream)?;
                &call.signal
            }
            OneSided::Transfer(call) => {
                drain().and_then(|()| self.transfer(call, target, stream)).map(|()| &call.signal)?
            }
        };
        if atomic.is_none() {
            Ok(())
        } else {
            drain().and_then(|()| self.atomic(atomic, target.rank, stream))
        }
    }

    fn prime(&self, stream: &Stream) -> Result<()> {
        self.local.prime(stream)
    }

    fn check(&self) -> Result<()> {
        if let Some(error) = self.server.error.get() {
            self.group.abort(&error.to_string());
        }
        self.local.check()
    }

    fn operations(&self) -> Vec<Operation> {
        let name = "atomics, signals, and every call that involves another rank".into();
        vec![Operation { name, is_native: false }]
    }
}
