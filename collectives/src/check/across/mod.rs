//! Proves a collective across hosts right for one layout.
//!
//! Every rank's steps are recorded and then played. A message is a copy, and each channel is a queue
//! that one rank fills and one drains, so there is no race and one play decides every run. A call
//! within a host is played as one step of all its ranks: [`prove`](super::prove) covers its inside.

mod memory;
mod play;
mod record;

use symcoll_core::hosts::Hosts;
use symcoll_core::{CallKind, DType};

use super::{Flaw, Memory, Scenario};
use crate::across::Sizes;

/// What a call puts on the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The longest chain of messages, where a rank sends one at a time.
    pub rounds: usize,
    /// Bytes that the busiest host sends, or receives.
    pub bytes: usize,
}

/// Proves every collective on `hosts`, and returns how many calls that took.
///
/// The sizes are shrunk, so that a few elements reach every algorithm and take several tiles.
pub fn prove_all(hosts: &Hosts) -> Result<usize, Flaw> {
    let (size, grain) = (hosts.size(), 8);
    let message = (2 * grain * hosts.widest()).next_power_of_two();
    let shrunk =
        Sizes { message, tile: (2 * message).max(grain * size), overhead: 2 * grain, grain };
    let mut proofs = 0;
    for kind in CallKind::COLLECTIVES.into_iter().chain([CallKind::Barrier]) {
        let long = if kind.has_blocks() { 7 } else { shrunk.tile + 3 };
        let variants = [
            (Sizes::REAL, 1),
            (shrunk, long),
            (shrunk, 0),
            (shrunk, 1),
            (Sizes { overhead: 1 << 20, ..shrunk }, long),
        ];
        for (turn, (sizes, count)) in
            variants.into_iter().take(if size > 64 { 2 } else { 5 }).enumerate()
        {
            for form in if size > 64 { turn..turn + 1 } else { 0..4 } {
                let dtype = if form % 2 == 0 { DType::F32 } else { DType::F16 };
                let scenario = Scenario {
                    dtype,
                    in_place: form % 3 > 0,
                    root: (size - 1) * form / 3,
                    ..plain(kind, count)
                };
                play::play(hosts, &scenario, sizes, true)?;
                proofs += 1;
            }
        }
    }
    Ok(proofs)
}

/// The traffic of one real call, with `count` x f32 in its buffer or in each block.
pub fn measure(hosts: &Hosts, kind: CallKind, count: usize) -> Result<Traffic, Flaw> {
    play::play(hosts, &plain(kind, count), Sizes::REAL, false)
}

/// The least traffic that any algorithm can have in that call, if it is not an uneven one.
pub fn lower_bound(hosts: &Hosts, kind: CallKind, count: usize) -> Traffic {
    let (bytes, others) = (count * DType::F32.size(), hosts.count() - 1);
    let most = |of: &dyn Fn(usize) -> usize| {
        (0..=others).map(|host| of(hosts.members(host).len())).max().unwrap_or(0)
    };
    let bytes = match kind {
        CallKind::Allreduce => 2 * others * bytes / hosts.count(),
        CallKind::Allgather | CallKind::ReduceScatter => most(&|here| hosts.size() - here) * bytes,
        CallKind::Gather | CallKind::Scatter => (hosts.size() - hosts.members(0).len()) * bytes,
        CallKind::Alltoall => most(&|here| here * (hosts.size() - here)) * bytes,
        _ => bytes,
    };
    Traffic { rounds: hosts.count().next_power_of_two().ilog2() as usize, bytes }
}

fn plain(kind: CallKind, count: usize) -> Scenario {
    Scenario {
        is_crowded: false,
        kind,
        dtype: DType::F32,
        count,
        is_ragged: true,
        root: 0,
        in_place: false,
        memory: Memory::Private,
        algorithm: None,
    }
}

#[cfg(test)]
mod tests {
    use super::record::{Event, record};
    use super::*;

    #[test]
    fn even_uneven_and_interleaved_layouts_are_right() {
        let mut random = fastrand::Rng::with_seed(1);
        for turn in 0..40 {
            let mut labels = Vec::from_iter(
                (0..2 + turn % 9).chain((0..turn % 7).map(|_| random.usize(..2 + turn % 9))),
            );
            if turn % 3 > 0 {
                labels.sort();
            }
            assert_eq!(prove_all(&Hosts::new(labels.clone())), Ok(13 * 20), "{labels:?}");
        }
    }

    #[test]
    fn every_step_between_hosts_is_needed() {
        let (hosts, scenario) = (Hosts::new([0, 0, 1, 2, 2]), plain(CallKind::Allreduce, 3));
        let scripts = record(&hosts, &scenario, Sizes::REAL).unwrap();
        for (rank, index) in
            (0..5).flat_map(|rank| (0..scripts[rank].events.len()).map(move |index| (rank, index)))
        {
            let mut mutant = scripts.clone();
            if matches!(mutant[rank].events.remove(index), Event::Copy { source, target } if source == target)
            {
                continue;
            }
            assert!(
                play::run(&hosts, &scenario, &mutant, Sizes::REAL, true).is_err(),
                "rank {rank}, step {index}"
            );
        }
    }

    #[test]
    fn another_order_of_hosts_is_wrong() {
        let (hosts, scenario) = (Hosts::new([0, 1, 2]), plain(CallKind::Reduce, 1));
        let mut scripts = record(&hosts, &scenario, Sizes::REAL).unwrap();
        for event in &mut scripts[0].events {
            if let Event::ReceiveFolded { rank, .. } = event {
                *rank = 3 - *rank;
            }
        }
        assert!(matches!(
            play::run(&hosts, &scenario, &scripts, Sizes::REAL, true),
            Err(Flaw::Wrong(_))
        ));
    }
}
