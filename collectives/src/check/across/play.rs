//! Plays the steps of a collective across hosts.

use std::collections::{HashMap, VecDeque};

use symcoll_core::CallKind;
use symcoll_core::hosts::Hosts;
use symcoll_core::pieces::{MESSAGES_AHEAD, Piece, SCRATCH, Store};
use symcoll_core::reference::Order;

use super::Traffic;
use super::memory::{self, CELL, Cell, Memory};
use super::record::{Event, Script, Within, record};
use crate::across::Sizes;
use crate::check::{Flaw, Scenario};

struct Message {
    bytes: usize,
    cells: Vec<Cell>,
    round: usize,
}

struct Player<'a> {
    hosts: &'a Hosts,
    scripts: &'a [Script],
    sizes: Sizes,
    /// Cells of accumulator for each cell of input.
    width: usize,
    /// By rank. It is empty if only traffic is counted.
    memory: Vec<Memory>,
    next: Vec<usize>,
    rounds: Vec<usize>,
    channels: HashMap<(usize, usize), VecDeque<Message>>,
    /// By host: bytes sent, and received.
    bytes: Vec<[usize; 2]>,
}

/// Without `values` it checks all but the result, which lets it play long calls.
pub fn play(
    hosts: &Hosts,
    scenario: &Scenario,
    sizes: Sizes,
    values: bool,
) -> Result<Traffic, Flaw> {
    run(hosts, scenario, &record(hosts, scenario, sizes)?, sizes, values)
}

pub fn run(
    hosts: &Hosts,
    scenario: &Scenario,
    scripts: &[Script],
    sizes: Sizes,
    values: bool,
) -> Result<Traffic, Flaw> {
    let size = hosts.size();
    let memory = scripts
        .iter()
        .enumerate()
        .filter(|_| values)
        .map(|(rank, script)| Memory::new(rank, &script.extents, scenario.in_place));
    let mut player = Player {
        hosts,
        scripts,
        sizes,
        width: symcoll_core::Op::Sum.accumulator(scenario.dtype).1,
        memory: memory.collect(),
        next: vec![0; size],
        rounds: vec![0; size],
        channels: HashMap::new(),
        bytes: vec![[0; 2]; hosts.count()],
    };
    let wrong = |rank, problem| Flaw::Wrong(format!("rank {rank}, in {scenario:?}, {problem}"));
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for rank in 0..size {
            while player.step(rank).map_err(|problem| wrong(rank, problem))? {
                has_moved = true;
            }
        }
    }
    if let Some((rank, event)) = (0..size).find_map(|rank| Some((rank, player.due(rank)?))) {
        return Err(Flaw::Deadlock(format!("rank {rank}, in {scenario:?}, is stuck at {event:?}")));
    }
    if let Some((&(from, to), _)) = player.channels.iter().find(|channel| !channel.1.is_empty()) {
        return Err(wrong(to, format!("leaves a message from rank {from} behind")));
    }
    (0..player.memory.len()).try_for_each(|rank| {
        player.verify(rank, scenario).map_err(|problem| wrong(rank, problem))
    })?;
    let most = |values: &[usize]| values.iter().copied().max().unwrap_or(0);
    Ok(Traffic { rounds: most(&player.rounds), bytes: most(player.bytes.as_flattened()) })
}

impl<'a> Player<'a> {
    fn due(&self, rank: usize) -> Option<&'a Event> {
        self.scripts[rank].events.get(self.next[rank])
    }

    /// Takes the next step of `me`, unless it has none or has to wait.
    fn step(&mut self, me: usize) -> Result<bool, String> {
        let total = |pieces: &[Piece]| pieces.iter().map(|piece| piece.bytes).sum();
        let Some(event) = self.due(me) else { return Ok(false) };
        match *event {
            Event::Within(_) => return self.meet(self.hosts.host(me)),
            Event::Send { rank, ref pieces } => {
                if self.channels.get(&(me, rank)).is_some_and(|queue| queue.len() == MESSAGES_AHEAD)
                {
                    return Ok(false);
                }
                let (bytes, [from, to]) =
                    (total(pieces), [me, rank].map(|rank| self.hosts.host(rank)));
                if bytes > self.sizes.message || from == to {
                    return Err(format!("cannot send {bytes} bytes to rank {rank}"));
                }
                let cells = pieces
                    .iter()
                    .map(|&piece| self.read(me, piece))
                    .collect::<Result<Vec<_>, _>>()?
                    .concat();
                self.rounds[me] += 1;
                self.bytes[from][0] += bytes;
                self.bytes[to][1] += bytes;
                self.channels.entry((me, rank)).or_default().push_back(Message {
                    bytes,
                    cells,
                    round: self.rounds[me],
                });
            }
            Event::Receive { rank, ref pieces } => {
                let Some(cells) = self.receive(me, rank, total(pieces))? else { return Ok(false) };
                let mut rest = &cells[..];
                pieces.iter().try_for_each(|&piece| {
                    self.write(me, piece, rest.split_off(..piece.bytes / CELL).unwrap_or_default())
                })?;
            }
            Event::ReceiveFolded { rank, own, target } => {
                let Some(cells) = self.receive(me, rank, own.bytes)? else { return Ok(false) };
                self.read(me, own).and_then(|own| self.write(me, target, &fold(&own, &cells)))?;
            }
            Event::Copy { source, target } => self.change(me, source, target, |cells| cells)?,
            Event::Admit { source, target } => {
                let width = self.width;
                self.change(me, source, target, |cells| {
                    cells.into_iter().flat_map(|cell| memory::admit(cell, width)).collect()
                })?;
            }
            Event::Fold { left, right, target } => {
                let right = self.read(me, right)?;
                self.change(me, left, target, |left| fold(&left, &right))?;
            }
            Event::Finish { source, target, inputs } => {
                let width = self.width;
                self.change(me, source, target, |cells| {
                    cells.chunks(width).map(|total| memory::finish(total, inputs)).collect()
                })?;
            }
        }
        self.next[me] += 1;
        Ok(true)
    }

    fn receive(
        &mut self,
        me: usize,
        from: usize,
        bytes: usize,
    ) -> Result<Option<Vec<Cell>>, String> {
        let Some(message) = self.channels.get_mut(&(from, me)).and_then(VecDeque::pop_front) else {
            return Ok(None);
        };
        self.rounds[me] = self.rounds[me].max(message.round);
        let differs =
            || format!("expects {bytes} bytes from rank {from}, and gets {}", message.bytes);
        if message.bytes == bytes { Ok(Some(message.cells)) } else { Err(differs()) }
    }

    /// Makes a call within `host`, if all its ranks have come to one.
    fn meet(&mut self, host: usize) -> Result<bool, String> {
        let ranks = self.hosts.members(host);
        let call = |&rank: &usize| {
            if let Some(Event::Within(call)) = self.due(rank) { Some(&**call) } else { None }
        };
        let Some(calls) = ranks.iter().map(call).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let &Within { kind, root, .. } = calls[0];
        if calls.iter().any(|call| (call.kind, call.root) != (kind, root)) {
            return Err(format!("is on a host whose ranks make {calls:?}"));
        }
        let is_read =
            |seat| seat == root || !matches!(kind, CallKind::Broadcast | CallKind::Scatter);
        let inputs = (0..ranks.len()).map(|seat| {
            self.read(ranks[seat], if is_read(seat) { calls[seat].input } else { Piece::NONE })
        });
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let round = ranks.iter().map(|&rank| self.rounds[rank]).max().unwrap_or(0);
        for (seat, &rank) in ranks.iter().enumerate() {
            let part = |cells: &[Cell], start: usize, bytes: usize| {
                cells.iter().copied().skip(start / CELL).take(bytes / CELL).collect()
            };
            let total = |inputs: &[Vec<Cell>]| {
                inputs.iter().cloned().reduce(|left, right| fold(&left, &right)).unwrap_or_default()
            };
            let dealt = |(call, input): (&&Within, &Vec<Cell>)| {
                part(input, call.counts[0][..seat].iter().sum(), call.counts[0][seat])
            };
            let output = calls[seat].output;
            let cells = match kind {
                CallKind::Reduce | CallKind::Gather if seat != root => Vec::new(),
                CallKind::Reduce => total(&inputs),
                CallKind::Scan => total(&inputs[..=seat]),
                CallKind::Gather => inputs.concat(),
                CallKind::Broadcast => inputs[root].clone(),
                CallKind::Scatter => part(&inputs[root], seat * output.bytes, output.bytes),
                _ if calls
                    .iter()
                    .map(|call| call.counts[0][seat])
                    .ne(calls[seat].counts[1].iter().copied()) =>
                {
                    return Err(format!("is on a host whose counts differ: {calls:?}"));
                }
                _ => calls.iter().zip(&inputs).map(dealt).collect::<Vec<Vec<_>>>().concat(),
            };
            self.write(rank, output, &cells)?;
            (self.rounds[rank], self.next[rank]) = (round, self.next[rank] + 1);
        }
        Ok(true)
    }

    fn verify(&mut self, me: usize, scenario: &Scenario) -> Result<(), String> {
        let order = match scenario.kind {
            CallKind::Scan => Some(Order::up_to(self.hosts, me)),
            kind => kind.reduces().then(|| Order::of_all(self.hosts)),
        };
        for expected in scenario.expected(me, self.hosts.size()) {
            let found = self.read(me, Store::Output.piece(expected.output.clone()))?;
            let right = |offset: usize| {
                let Some(order) = &order else {
                    return memory::input(expected.ranks.start, offset);
                };
                let admitted =
                    |rank| Vec::from_iter(memory::admit(memory::input(rank, offset), self.width));
                memory::finish(
                    &order.fold(&admitted, &|left, right| fold(&left, &right)),
                    expected.ranks.len(),
                )
            };
            // Every rank of a large team would otherwise fold every input.
            let stride = if self.hosts.size() > 64 && order.is_some() {
                found.len().div_ceil(4).max(1)
            } else {
                1
            };
            if (me % stride..found.len())
                .step_by(stride)
                .any(|cell| found[cell] != right(expected.offset + cell * CELL))
            {
                return Err(format!("has a wrong result at {:?}", expected.output));
            }
        }
        Ok(())
    }

    fn change(
        &mut self,
        me: usize,
        source: Piece,
        target: Piece,
        how: impl FnOnce(Vec<Cell>) -> Vec<Cell>,
    ) -> Result<(), String> {
        self.read(me, source).and_then(|cells| self.write(me, target, &how(cells)))
    }

    fn read(&mut self, rank: usize, piece: Piece) -> Result<Vec<Cell>, String> {
        self.memory.get_mut(rank).map_or(Ok(Vec::new()), |memory| memory.read(piece))
    }

    fn write(&mut self, rank: usize, piece: Piece, cells: &[Cell]) -> Result<(), String> {
        if piece.store == Store::Scratch && piece.start + piece.bytes > SCRATCH {
            return Err(format!("overruns {piece:?}"));
        }
        self.memory.get_mut(rank).map_or(Ok(()), |memory| memory.write(piece, cells))
    }
}

fn fold(left: &[Cell], right: &[Cell]) -> Vec<Cell> {
    left.iter().zip(right).map(|(&left, &right)| memory::fold(left, right)).collect()
}
