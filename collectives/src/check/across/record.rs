//! Writes down the steps of a collective across hosts.

use symcoll_core::hosts::Hosts;
use symcoll_core::pieces::Piece;
use symcoll_core::steps::Extents;
use symcoll_core::{CallKind, DType};

use crate::Collective;
use crate::across::{self, Sizes, Step, Tiers};
use crate::check::{Flaw, Scenario};

/// A call within a host. Its counts are those of an alltoallv: to send, and to receive.
#[derive(Clone, Debug)]
pub struct Within {
    pub kind: CallKind,
    pub root: usize,
    pub counts: [Vec<usize>; 2],
    pub input: Piece,
    pub output: Piece,
}

/// One call of [`Tiers`].
#[derive(Clone, Debug)]
pub enum Event {
    Within(Box<Within>),
    Send { rank: usize, pieces: Vec<Piece> },
    Receive { rank: usize, pieces: Vec<Piece> },
    ReceiveFolded { rank: usize, own: Piece, target: Piece },
    Copy { source: Piece, target: Piece },
    Admit { source: Piece, target: Piece },
    Fold { left: Piece, right: Piece, target: Piece },
    Finish { source: Piece, target: Piece, inputs: usize },
}

#[derive(Clone)]
pub struct Script {
    pub extents: Extents,
    pub events: Vec<Event>,
}

pub fn record(hosts: &Hosts, scenario: &Scenario, sizes: Sizes) -> Result<Vec<Script>, Flaw> {
    let of = |rank| {
        scenario.with_call(rank, hosts.size(), |call| {
            let mut script = Script { extents: call.extents.clone(), events: Vec::new() };
            // Only a step can fail, and recording one does not.
            let _ = across::run(&mut script, hosts, rank, call, sizes);
            script
        })
    };
    (0..hosts.size()).map(of).collect()
}

impl Script {
    fn step(&mut self, event: Event) -> Step {
        self.events.push(event);
        Ok(())
    }
}

impl Tiers for Script {
    fn within(&mut self, collective: Collective, _: DType, input: Piece, output: Piece) -> Step {
        let counts = match collective {
            Collective::Alltoallv { send, receive } => [send.into(), receive.into()],
            _ => Default::default(),
        };
        let (kind, root) = (collective.kind(), collective.root().unwrap_or(0));
        self.step(Event::Within(Box::new(Within { kind, root, counts, input, output })))
    }

    fn send(&mut self, rank: usize, pieces: &[Piece]) -> Step {
        self.step(Event::Send { rank, pieces: pieces.into() })
    }

    fn receive(&mut self, rank: usize, pieces: &[Piece]) -> Step {
        self.step(Event::Receive { rank, pieces: pieces.into() })
    }

    fn receive_folded(&mut self, rank: usize, own: Piece, target: Piece) -> Step {
        self.step(Event::ReceiveFolded { rank, own, target })
    }

    fn copy(&mut self, source: Piece, target: Piece) {
        self.events.push(Event::Copy { source, target });
    }

    fn admit(&mut self, source: Piece, target: Piece) {
        self.events.push(Event::Admit { source, target });
    }

    fn fold(&mut self, left: Piece, right: Piece, target: Piece) {
        self.events.push(Event::Fold { left, right, target });
    }

    fn finish(&mut self, source: Piece, target: Piece, inputs: usize) {
        self.events.push(Event::Finish { source, target, inputs });
    }
}
