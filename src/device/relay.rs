//! A team of devices that spans hosts. Its calls wait for their stream, and go through host memory.
//!
//! Each rank has a team of its own device alone, and no rank maps another's memory. A collective is
//! the host's. A one-sided call is a message to an agent thread of its target, which makes it there.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of};
use symcoll_core::{lock, spawn_quietly, zeroed};
use symcoll_device::calls::{Atomic, Change, Element, Number, OUT_OF_BOUNDS, OneSided, Transfer};
use symcoll_device::{Allocation, Operation, Stream, StreamInner};

use super::heap::{Heap, agree};
use super::runner::{LaunchArguments, Runner, Target};
use super::{Backend, DeviceTeam};
use crate::{Buffers, Cause, Context, DType, Error, Result, Team};

/// The tags of requests, of the bytes that follow a put's, and of replies.
const REQUEST: u64 = 0;
const PAYLOAD: u64 = 1;
const REPLY: u64 = 2;

/// A one-sided call with every number known. Addresses are a segment of the heap, and an offset.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    kind: u64,
    place: [u64; 2],
    bytes: u64,
    dtype: u64,
    change: u64,
    operands: [u64; 2],
}

impl Request {
    const PUT: u64 = 0;
    const GET: u64 = 1;
    const ATOMIC: u64 = 2;
    const STOP: u64 = 3;
}

/// What the caller's threads and the agent share.
struct Post {
    alone: DeviceTeam,
    /// For failures.
    team: Context,
    /// For messages. Its waits have no limit, since the agent is always in one.
    messages: Context,
    /// This rank's segments of the heap.
    segments: Arc<Mutex<Vec<Range<u64>>>>,
}

pub(super) struct Relay {
    post: Arc<Post>,
    /// Held from a request to its reply.
    turn: Mutex<()>,
    agent: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn new(backend: Backend, host: &Team, heap: &mut Heap) -> Result<Self> {
        let (device, solo, messages) =
            (heap.stream.device(), host.split(host.rank(), 0)?, host.split(0, 0)?.context());
        messages.set_timeout(Duration::MAX);
        solo.replace_timeout(host.group.attributed_timeout());
        let segments = Arc::<Mutex<Vec<_>>>::default();
        let listed = Arc::clone(&segments);
        heap.listener = Some(Box::new(move |number, bytes, copies, segments| {
            let mut listed = lock(&listed);
            listed.resize(segments, 0..0);
            listed[number] = copies[0]..copies[0] + bytes as u64;
            Ok(())
        }));
        let start = || {
            let alone = DeviceTeam::new(&solo, backend, device.ordinal())?;
            let (stream, earlier) = (alone.stream()?, device.allocate(size_of::<u64>())?);
            let post = Arc::new(Post { alone, team: host.context(), messages, segments });
            let served = Arc::clone(&post);
            let agent = spawn_quietly("agent", move || served.serve(&stream, &earlier))?;
            Ok(Self { post, turn: Mutex::default(), agent: Some(agent) })
        };
        agree(host, start())
    }

    fn ask(&self, rank: usize, request: Request, payload: &[u8], reply: &mut [u8]) -> Result<()> {
        let (_turn, messages) =
            (self.post.team.group.lock("a one-sided call", &self.turn), &self.post.messages);
        messages.send(bytes_of(&request), rank, REQUEST)?;
        if request.kind == Request::PUT {
            messages.send(payload, rank, PAYLOAD)?;
        }
        let mut replied = messages.start_recv::<u8, _>(zeroed(reply.len())?, rank, REPLY);
        self.post
            .team
            .group
            .wait_local("a one-sided call", Some(rank), || replied.is_done().then_some(()))
            .map_err(|halted| self.post.team.group.error(halted))?;
        replied.wait().map(|(bytes, _)| reply.copy_from_slice(&bytes))
    }

    fn transfer(
        &self,
        call: &Transfer,
        Target { rank, is_read }: Target,
        stream: &Stream,
    ) -> Result<()> {
        let count = known(call.count, DType::U64, stream)?;
        let (target, source) =
            (locate(call.target, count, stream)?, locate(call.source, count, stream)?);
        let mut bytes = zeroed((count * call.size) as usize)?;
        let request = |kind, address| self.post.request(kind, address, count * call.size);
        if is_read {
            self.ask(rank, request(Request::GET, source)?, &[], &mut bytes)?;
            stream.upload(target, &bytes)
        } else {
            stream.download(&mut bytes, source)?;
            self.ask(rank, request(Request::PUT, target)?, &bytes, &mut [])
        }
    }

    fn atomic(&self, call: &Atomic, rank: usize, stream: &Stream) -> Result<()> {
        if call.change == Change::None {
            return Ok(());
        }
        let dtype = call.element.kind.dtype();
        let request = Request {
            dtype: dtype as u64,
            change: call.change as u64,
            operands: [known(call.operand, dtype, stream)?, known(call.expected, dtype, stream)?],
            ..self.post.request(
                Request::ATOMIC,
                locate(call.element, 1, stream)?,
                dtype.size() as u64,
            )?
        };
        let mut earlier = vec![0; dtype.size()];
        self.ask(rank, request, &[], &mut earlier)?;
        if call.earlier == 0 { Ok(()) } else { stream.upload(call.earlier, &earlier) }
    }
}

impl Runner for Relay {
    fn collective(
        &self,
        &LaunchArguments { call, buffers: [ref input, ref output], host, stream, .. }: &LaunchArguments,
    ) -> Result<()> {
        let (read, written) = (call.extents.input.clone(), call.extents.output.clone());
        let (mut first, mut second) = (
            zeroed(read.end.max(written.end * usize::from(call.in_place)))?,
            zeroed(written.end * usize::from(!call.in_place))?,
        );
        stream.download(&mut first[read], input.start)?;
        self.check()?;
        let buffers = if call.in_place {
            Buffers::InPlace(&mut first)
        } else {
            Buffers::Apart(&first, &mut second)
        };
        let element = call.signature.element().unwrap_or(call.dtype.into());
        if call.signature.kind() == symcoll_core::CallKind::Refused {
            let refusal = host.refuse(Error::Invalid(String::new()));
            return refusal.cause().map_or(Ok(()), |_| Err(refusal.clone()));
        }
        host.collective(call.collective, element, buffers)?;
        stream.upload(output.start, &if call.in_place { first } else { second }[written])
    }

    fn one_sided(&self, call: &OneSided, target: Target, stream: &Stream) -> Result<()> {
        let alone = &self.post.alone;
        alone.replace_timeout(self.post.team.group.attributed_timeout());
        if target.rank == self.post.team.rank() {
            return alone.runner.one_sided(call, Target { rank: 0, ..target }, stream);
        }
        stream.synchronize().and_then(|()| self.check())?;
        match call {
            OneSided::Transfer(call) => self
                .transfer(call, target, stream)
                .and_then(|()| self.atomic(&call.signal, target.rank, stream)),
            OneSided::Atomic(call) => self.atomic(call, target.rank, stream),
            OneSided::Query(_) => Ok(()),
        }
    }

    fn check(&self) -> Result<()> {
        self.post.check()
    }

    fn operations(&self) -> Vec<Operation> {
        vec![Operation { name: "every call that involves another rank".into(), is_native: false }]
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let messages = &self.post.messages;
        // If this fails, so has the agent's wait.
        let _ = messages.send(
            bytes_of(&Request { kind: Request::STOP, ..Request::zeroed() }),
            messages.rank(),
            REQUEST,
        );
        drop(self.agent.take().map(JoinHandle::join));
    }
}

impl Post {
    /// Carries a failure of any of the three teams to the others.
    fn check(&self) -> Result<()> {
        let (group, rank) = (&self.team.group, self.team.rank());
        let own = |cause| match cause {
            Cause::Timeout { after, set_by, unmet, .. } => {
                Cause::Timeout { rank, after, set_by, awaited: Vec::new(), unmet }
            }
            Cause::Aborted { reason, .. } => Cause::Aborted { rank, reason },
            other => Cause::Aborted { rank, reason: other.to_string() },
        };
        let cause = |outcome: Result<()>| outcome.err()?.cause().cloned();
        if let Some(cause) =
            cause(self.messages.check()).or_else(|| cause(self.alone.check()).map(own))
        {
            group.fail("a call on the device".into(), cause);
        }
        self.team.check().inspect_err(|error| self.alone.abort(&error.to_string()))
    }

    fn request(&self, kind: u64, address: u64, bytes: u64) -> Result<Request> {
        let segments = lock(&self.segments);
        let segment = segments
            .iter()
            .position(|segment| segment.start <= address && address + bytes <= segment.end)
            .ok_or_else(out_of_bounds)?;
        Ok(Request {
            kind,
            place: [segment as u64, address - segments[segment].start],
            bytes,
            ..Request::zeroed()
        })
    }

    /// Answers requests until it is stopped. Meanwhile it sees to it that a failure releases the streams.
    fn serve(&self, stream: &Stream, earlier: &Allocation) {
        loop {
            let mut next =
                self.messages.start_recv::<u8, _>(vec![0; size_of::<Request>()], None, REQUEST);
            self.team.group.idle_local(|| self.check().is_err() || next.is_done());
            let Ok((bytes, receipt)) = self.check().and_then(|()| next.wait()) else {
                return drop(self.check());
            };
            let request: Request = bytemuck::pod_read_unaligned(&bytes);
            if request.kind == Request::STOP {
                return;
            }
            let reply = self.answer(request, receipt.peer, stream, earlier.address());
            if let Err(error) =
                reply.and_then(|reply| self.messages.send(&reply, receipt.peer, REPLY))
            {
                self.team.abort(&error.to_string());
            }
        }
    }

    fn answer(
        &self,
        request: Request,
        peer: usize,
        stream: &Stream,
        earlier: u64,
    ) -> Result<Vec<u8>> {
        let [segment, offset] = request.place;
        let address =
            lock(&self.segments).get(segment as usize).ok_or_else(out_of_bounds)?.start + offset;
        let mut bytes = zeroed(request.bytes as usize)?;
        match request.kind {
            Request::GET => stream.download(&mut bytes, address).map(|()| bytes),
            Request::PUT => self
                .messages
                .recv(&mut bytes, peer, PAYLOAD)
                .and_then(|_| stream.upload(address, &bytes))
                .map(|()| Vec::new()),
            _ => {
                let kind = DType::from_repr(request.dtype as u8).unwrap_or(DType::U64).into();
                let [operand, expected] =
                    request.operands.map(|bits| Number { address: 0, bits, kind });
                let (element, change) = (
                    Element { start: address, count: 1, kind, index: Number::default() },
                    Change::from_repr(request.change).unwrap_or_default(),
                );
                let call = OneSided::Atomic(Atomic { element, change, operand, expected, earlier });
                self.alone.runner.one_sided(&call, 0.into(), stream)?;
                stream.download(&mut bytes, earlier).map(|()| bytes)
            }
        }
    }
}

/// The bits of `number` as a `dtype`, once `stream` has come to it.
fn known(number: Number, dtype: DType, stream: &Stream) -> Result<u64> {
    number.resolve(dtype, |bytes, address| stream.download(bytes, address))
}

fn locate(element: Element, count: u64, stream: &Stream) -> Result<u64> {
    element.address(known(element.index, DType::U64, stream)?, count).ok_or_else(out_of_bounds)
}

fn out_of_bounds() -> Error {
    Error::Invalid(OUT_OF_BOUNDS.into())
}
