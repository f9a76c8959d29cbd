//! What a rank keeps for one team that spans hosts. Peers here go by their ranks in the world.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Weak;

use symcoll_core::executor::{MAX_MESSAGE, MESSAGES_AHEAD};
use symcoll_core::{Failure, Signature};
use symcoll_runtime::{Group, Survivors};

use crate::frame::{CallId, Control, Frame, Kind, LEAST_CREDITS, TrafficClass, credits};
use crate::wire::Wire;

/// Bytes that a lane holds. Room is given back half at a time, so half is always to be had.
pub const CAPACITY: usize = 2 * MESSAGES_AHEAD * MAX_MESSAGE;

/// The calls whose signatures are remembered: more than a sender can be ahead.
const HISTORY: usize = 2 * CAPACITY / LEAST_CREDITS;

/// Why a team must fail.
#[derive(Clone)]
pub enum PendingError {
    Failed(Failure),
    /// A frame was dropped for want of memory.
    Exhausted(String),
    /// `peer` made the call that it claims, and this rank made `own`.
    Mismatch {
        peer: usize,
        call_id: CallId,
        own: Signature,
    },
}

/// One lane, in both directions.
#[derive(Default)]
pub struct Flow {
    /// Frames that have come. Those of collectives have a claim.
    pub inbox: VecDeque<(Option<CallId>, Frame)>,
    /// The weight of frames that have been read, and whose room the peer has yet to hear of.
    pub owed: usize,
    /// The weight of this rank's frames for which the peer has yet to give room back.
    pub outstanding: usize,
}

#[derive(Default)]
pub struct Peer {
    pub flags: u32,
    pub flows: [Flow; 2],
    /// Bytes that are yet to go down its pipe, and that have been read from the first frame from it.
    pub unflushed: Vec<u8>,
    pub read: usize,
    /// The latest collective in which it was sent a message, and the latest that it is known to have begun.
    pub addressed: Option<CallId>,
    pub began: u64,
    /// The latest collective that it could not begin, as it was waiting in an earlier one.
    pub held_up: u64,
    /// What it has reserved for a shrunk team.
    pub offset: Option<usize>,
    /// The id of the shrunk team that it has accepted.
    pub accepted: Option<u64>,
}

#[derive(Default)]
pub struct TeamState {
    /// Empty until this rank has formed the team, which a peer may do first.
    pub group: Weak<Group>,
    pub pending_error: Option<PendingError>,
    pub peers: BTreeMap<usize, Peer>,
    /// The number of the latest collective, and the signatures up to it.
    pub call: u64,
    history: VecDeque<Signature>,
    /// Whether that collective is in a slow wait.
    pub is_waiting: bool,
    /// Claims of collectives that this rank has yet to begin: from whom, and whether it wants to hear.
    early: BTreeMap<u64, Vec<(usize, Signature, bool)>>,
    /// By rank in the team, those that have writes with no answer after them, and a count that tells
    /// later writes from those.
    pub written: BTreeMap<usize, u64>,
    puts: u64,
    /// The peers that the latest collective has sent to.
    pub addressees: Vec<usize>,
    pub shrunk: Option<(u64, Survivors)>,
}

impl TeamState {
    pub fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers.entry(rank).or_default()
    }

    pub fn note_write(&mut self, member: usize) {
        self.puts += 1;
        self.written.insert(member, self.puts);
    }

    pub fn call_id(&self) -> CallId {
        (self.call, self.history.back().copied().unwrap_or(Signature([0; 3])))
    }

    pub fn begin(&mut self, wire: &mut Wire, id: u64, signature: Signature) {
        self.call += 1;
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(signature);
        for (peer, theirs, wants_answer) in self.early.remove(&self.call).unwrap_or_default() {
            self.compare(wire, id, peer, (self.call, theirs), wants_answer);
        }
    }

    /// Takes in a frame of the team `id`.
    pub fn hear(
        &mut self,
        wire: &mut Wire,
        id: u64,
        source: usize,
        control: Control,
        frame: Frame,
    ) {
        let peer = self.peers.entry(source).or_default();
        match control {
            Control::Message(call_id) => {
                peer.flows[TrafficClass::Messages as usize].inbox.push_back((Some(call_id), frame));
                self.compare(wire, id, source, call_id, false);
            }
            Control::Asks(call_id) => self.compare(wire, id, source, call_id, true),
            Control::Began(call) => peer.began = peer.began.max(call),
            Control::HeldUp(call) => peer.held_up = call,
            Control::Fifo => peer.flows[TrafficClass::Fifo as usize].inbox.push_back((None, frame)),
            Control::Credits { class, bytes } => peer.flows[class as usize].outstanding -= bytes,
            Control::Flags { flags, calls } => {
                (peer.flags, peer.began) = (peer.flags | flags, peer.began.max(calls))
            }
            Control::Failed => {
                self.pending_error =
                    self.pending_error
                        .take()
                        .or(postcard::from_bytes(frame.payload()).ok().map(PendingError::Failed))
            }
            Control::Shrinking { offset } => peer.offset = Some(offset),
            Control::Shrunk => {
                let decision: Option<(u64, Survivors)> = postcard::from_bytes(frame.payload()).ok();
                peer.accepted = decision.as_ref().map(|decision| decision.0);
                self.shrunk = self.shrunk.take().or(decision);
            }
        }
    }

    /// Notes that a frame of `bytes` from `source` has been read.
    pub fn consume(
        &mut self,
        wire: &mut Wire,
        id: u64,
        source: usize,
        class: TrafficClass,
        bytes: usize,
    ) {
        let flow = &mut self.peer(source).flows[class as usize];
        flow.owed += credits(bytes);
        if flow.owed >= CAPACITY / 2 {
            wire.send(
                source,
                Kind::Team {
                    id,
                    control: Control::Credits { class, bytes: std::mem::take(&mut flow.owed) },
                },
                &[],
            );
        }
    }

    /// Compares a peer's collective with this rank's of the same number, now or once that begins.
    fn compare(
        &mut self,
        wire: &mut Wire,
        id: u64,
        peer: usize,
        call_id @ (call, theirs): CallId,
        wants_answer: bool,
    ) {
        let Some(age) = self.call.checked_sub(call) else {
            if wants_answer && self.is_waiting {
                wire.send(peer, Kind::Team { id, control: Control::HeldUp(call) }, &[]);
            }
            return self.early.entry(call).or_default().push((peer, theirs, wants_answer));
        };
        match self.history.iter().nth_back(age as usize) {
            Some(&own) if own != theirs => {
                self.pending_error.get_or_insert(PendingError::Mismatch { peer, call_id, own });
            }
            _ if wants_answer => {
                wire.send(peer, Kind::Team { id, control: Control::Began(call) }, &[])
            }
            _ => {}
        }
    }
}
