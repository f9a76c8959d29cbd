use symcoll_core::steps::{Combine, POSTED, RING_DEPTH};
use symcoll_core::{Algorithm, CallKind};

use super::play::play;
use super::record::{Event, Script};
use super::suite::{algorithms, main_scenario};
use super::{Flaw, Scenario};

const SIZE: usize = 3;

fn last_entry(script: &Script) -> usize {
    script.events.iter().rposition(|event| matches!(event, Event::Enter { .. })).unwrap()
}

/// The scripts with one wait of one rank taken out, for every such wait in the last call.
fn without_each_wait(scripts: &[Script]) -> Vec<(String, Vec<Script>)> {
    let mut mutants = Vec::new();
    for (rank, script) in scripts.iter().enumerate() {
        for (index, event) in script.events.iter().enumerate().skip(last_entry(script)) {
            if matches!(event, Event::Wait { .. } | Event::EachArrival { .. }) {
                let mut mutant = scripts.to_vec();
                mutant[rank].events.remove(index);
                mutants.push((format!("rank {rank} without {event:?}"), mutant));
            }
        }
    }
    mutants
}

#[test]
fn every_wait_of_every_algorithm_is_needed() {
    for (kind, algorithm) in algorithms() {
        // After this call, every rank's slots are still being read by some peer.
        let before = main_scenario(CallKind::Allgather, Algorithm::OneShot, SIZE);
        let before = Scenario { count: before.count / 6, ..before };
        // A wait for an empty block guards only the signature.
        let calls = [before, Scenario { is_ragged: false, ..main_scenario(kind, algorithm, SIZE) }];
        let mut scripts = Script::record(SIZE, &calls).unwrap();
        // A rank that tries to go direct posts before it fills, so no wait may count on a post
        // to bring a packet with it.
        for script in scripts.iter_mut().filter(|_| algorithm != Algorithm::Direct) {
            script.events.insert(last_entry(script) + 1, Event::Signal(POSTED));
        }
        play(&calls, &scripts).unwrap();
        let mutants = without_each_wait(&scripts);
        assert!(!mutants.is_empty());
        let missed = Vec::from_iter(
            mutants
                .iter()
                .filter(|(_, mutant)| play(&calls, mutant).is_ok())
                .map(|mutant| &mutant.0),
        );
        assert!(missed.is_empty(), "{kind} {algorithm} passes with {missed:?}");
    }
}

#[test]
fn a_root_must_not_lap_the_ring() {
    let call =
        Scenario { count: 1, ..main_scenario(CallKind::Broadcast, Algorithm::OneShot, SIZE) };
    let calls = [call; RING_DEPTH + 1];
    let mut scripts = Script::record(SIZE, &calls).unwrap();
    scripts[call.root].events.retain(|event| !matches!(event, Event::Wait { .. }));
    assert!(matches!(play(&calls, &scripts), Err(Flaw::Race(_))));
}

#[test]
fn a_missing_signal_is_a_deadlock() {
    let calls = [main_scenario(CallKind::Allreduce, Algorithm::Direct, SIZE)];
    let mut scripts = Script::record(SIZE, &calls).unwrap();
    let last = scripts[0].events.iter().rposition(|event| matches!(event, Event::Signal(_)));
    scripts[0].events.remove(last.unwrap());
    assert!(matches!(play(&calls, &scripts), Err(Flaw::Deadlock(_))));
}

#[test]
fn inputs_out_of_rank_order_are_wrong() {
    let calls = [main_scenario(CallKind::Allreduce, Algorithm::Direct, SIZE)];
    let mut scripts = Script::record(SIZE, &calls).unwrap();
    assert!(
        scripts[0]
            .events
            .iter()
            .any(|event| matches!(event, Event::Combine { how: Combine::Reduce, .. }))
    );
    scripts[0].places.swap(1, 2);
    assert!(matches!(play(&calls, &scripts), Err(Flaw::Wrong(_))));
}
