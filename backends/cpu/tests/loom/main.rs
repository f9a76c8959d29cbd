//! The shipped protocols under loom: every memory ordering, with up to four preemptions.

#[path = "../../../../runtime/src/doorbell.rs"]
mod doorbell;
#[path = "../../src/protocol/mod.rs"]
mod protocol;
mod sync;

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use loom::cell::Cell;
use loom::sync::Arc;
use loom::thread;
use symcoll_core::executor::{DONE, POSTED};
use symcoll_core::{CallKind, Signature};

use crate::doorbell::Doorbell;
use crate::protocol::{Cursor, Descriptor, Entry};
use crate::sync::AtomicU64;

/// Plain memory: loom objects if two accesses to it are not ordered.
#[derive(Default)]
struct Payload(Cell<u64>);

// SAFETY: loom runs one thread at a time, and reports any race.
unsafe impl Sync for Payload {}

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(4);
    builder.check(model);
}

/// Runs `one` and `other` against each other.
fn model<T: Default + Send + Sync + 'static>(one: fn(&T), other: fn(&T)) {
    explore(move || {
        let shared = Arc::new(T::default());
        let theirs = Arc::clone(&shared);
        let thread = thread::spawn(move || other(&theirs));
        one(&shared);
        thread.join().unwrap();
    });
}

/// Sleeps here never time out, so a lost wake-up is a deadlock, which loom reports.
fn sleep_until(bell: &Doorbell, is_ready: impl Fn() -> bool) {
    while !bell.sleep(Duration::MAX, false, &is_ready) {}
}

#[test]
fn a_signal_wakes_its_sleeper_and_brings_its_payload() {
    model::<([Payload; 2], AtomicU64, Doorbell)>(
        |(payloads, signal, bell)| {
            for (round, payload) in (1..).zip(payloads) {
                payload.0.set(round);
                signal.store(round, Release);
                bell.ring();
            }
        },
        |(payloads, signal, bell)| {
            for (round, payload) in (1..).zip(payloads) {
                sleep_until(bell, || signal.load(Acquire) >= round);
                assert_eq!(payload.0.get(), round);
            }
        },
    );
}

#[test]
fn of_two_ringers_neither_is_lost() {
    explore(|| {
        let shared = Arc::new(<(AtomicU64, Doorbell)>::default());
        let ringers = [Arc::clone(&shared), Arc::clone(&shared)].map(|shared| {
            thread::spawn(move || {
                shared.0.fetch_add(1, Release);
                shared.1.ring();
            })
        });
        sleep_until(&shared.1, || shared.0.load(Acquire) == 2);
        ringers.into_iter().for_each(|ringer| ringer.join().unwrap());
    });
}

/// Two calls share one entry and one eager buffer, across the wrap of the call's number.
#[test]
fn a_packet_comes_whole_with_its_signature_and_is_not_reused_early() {
    const CALLS: [u64; 2] = [u32::MAX as u64, 1 << 32];
    fn call(number: u64) -> (Signature, Descriptor) {
        (Signature::new(CallKind::Broadcast).count(number as usize), [number; 4])
    }
    fn spin_until(is_ready: impl Fn() -> bool) {
        while !is_ready() {
            thread::yield_now();
        }
    }
    model::<(Entry, Payload, Entry)>(
        |(entry, packet, reader)| {
            for number in CALLS {
                packet.0.set(number);
                entry.describe(call(number).0, call(number).1);
                entry.advance(number, POSTED);
                spin_until(|| reader.stage(number) >= DONE);
            }
        },
        |(entry, packet, own)| {
            for number in CALLS {
                spin_until(|| entry.stage(number) >= POSTED);
                assert!(entry.agrees(call(number).0));
                assert_eq!(
                    ((entry.signature(), entry.descriptor()), packet.0.get()),
                    (call(number), number)
                );
                own.advance(number, DONE);
            }
        },
    );
}

/// Three values pass through a FIFO that holds two, while both ends sleep.
#[test]
fn a_fifo_neither_overwrites_nor_stalls() {
    model::<([Payload; 2], [Cursor; 2], [Doorbell; 2])>(
        |(bytes, [written, released], [writer, reader])| {
            for position in 0..3 {
                if position == 2 {
                    sleep_until(writer, || released.position() > 0);
                }
                bytes[position as usize % 2].0.set(position);
                if position > 0 {
                    written.publish(position + 1);
                    reader.ring();
                }
            }
        },
        |(bytes, [written, released], [writer, reader])| {
            for position in [0, 2] {
                sleep_until(reader, || written.position() > position);
                assert_eq!(bytes[0].0.get(), position);
                released.publish(position + 1);
                writer.ring();
            }
        },
    );
}
