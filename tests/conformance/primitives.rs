//! The lower layer.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::{cast_slice, pod_collect_to_vec};
use symcoll::{
    Atomic, Bitwise, Cmp, Element, Error, F8E4M3, F8E5M2, Operand, Result, Scalar, Scope, Signal,
    bf16, f16,
};
use symcoll_core::{Update, reference};

use crate::lower::{Lower, Quantifier, Query};
use crate::repeats;

const DEFAULT: (Ordering, Scope) = (Ordering::SeqCst, Scope::System);

macro_rules! for_types {
    ($case:ident($backend:expr): $($type:ty),*) => {{
        $($case::<$type>($backend)?;)*
    }};
}

fn values<T: Element>(values: impl IntoIterator<Item = f64>) -> Vec<T> {
    pod_collect_to_vec(&reference::encode(T::DTYPE, values))
}

fn value<T: Element>(value: f64) -> T {
    values([value])[0]
}

#[track_caller]
fn same<T: Element>(found: &[T], expected: &[T]) {
    assert_eq!(cast_slice::<T, u8>(found), cast_slice::<T, u8>(expected), "{}", T::DTYPE);
}

/// This rank, the next and the one before.
fn ring(backend: &impl Lower) -> (usize, usize, usize) {
    let (rank, size) = (backend.team().rank(), backend.team().size());
    (rank, (rank + 1) % size, (rank + size - 1) % size)
}

pub fn transfers(backend: &impl Lower) -> Result<()> {
    fn of<T: Element>(backend: &impl Lower) -> Result<()> {
        let (rank, next, previous) = ring(backend);
        let data = |rank: usize, count| {
            values::<T>((0..count).map(|at: usize| (1 + (rank + at) % 7) as f64))
        };
        let window = backend.window::<T>(9010)?;
        for count in [0, 1, 2, 3, 8, 67, 9001] {
            backend.put(&window, 3, &data(rank, count), next)?;
            backend.barrier()?;
            let guarded = |rank| [values([0.0; 3]), data(rank, count), values([0.0; 6])].concat();
            same(&backend.get(&window, 0..count + 9, rank)?, &guarded(previous));
            same(&backend.get(&window, 0..count + 9, next)?, &guarded(rank));
            backend.barrier()?;
        }
        for (offset, rank) in [(9009, 0), (usize::MAX, 0), (0, backend.team().size())] {
            assert!(matches!(
                backend.put(&window, offset, &data(0, 2), rank),
                Err(Error::Invalid(_))
            ));
        }
        Ok(())
    }
    for_types!(of(backend): i8, u8, i16, u16, i32, u32, i64, u64, F8E4M3, F8E5M2, f16, bf16, f32, f64);
    Ok(())
}

/// Reused memory is zero again, and a signal sent straight after allocating is never erased.
pub fn allocations_are_zero(backend: &impl Lower) -> Result<()> {
    let (rank, next, _) = ring(backend);
    for count in (0..40).map(|turn| 2 + turn % 5 * 3001) {
        let window = backend.window::<u64>(count)?;
        backend.signal_op((&window, 0, Signal::Add(1)), next)?;
        assert_eq!(backend.wait_until(&window, 0, Cmp::Ne, 0)?, 1);
        assert!(backend.get(&window, 1..count, rank)?.iter().all(|&word| word == 0));
        backend.put(&window, 0, &vec![u64::MAX; count], rank)?;
    }
    backend.window::<u8>(0).map(drop)
}

pub fn signals(backend: &impl Lower) -> Result<()> {
    fn of<S: Bitwise>(backend: &impl Lower) -> Result<()> {
        let ((rank, next, previous), size) = (ring(backend), backend.team().size());
        let (inbox, signals) = (backend.window::<u32>(size)?, backend.window::<S>(3)?);
        for peer in 0..size {
            backend.put_signal(
                (&inbox, rank, &[rank as u32 + 1]),
                (&signals, 0, Signal::Add(value(2.0))),
                peer,
            )?;
        }
        backend.wait_until(&signals, 0, Cmp::Eq, value(2.0 * size as f64))?;
        assert_eq!(backend.get(&inbox, 0..size, rank)?, Vec::from_iter(1..=size as u32));

        backend.put_signal(
            (&inbox, size, &[]),
            (&signals, 1, Signal::Set(value(10.0 + rank as f64))),
            next,
        )?;
        same(
            &[backend.wait_until(&signals, 1, Cmp::Gt, value(0.0))?],
            &[value(10.0 + previous as f64)],
        );

        // All ones plus six wraps to five, and carries into no neighbour.
        backend.signal_op((&signals, 2, Signal::Set(value(-1.0))), next)?;
        backend.signal_op((&signals, 2, Signal::Add(value(6.0))), next)?;
        backend.wait_until(&signals, 2, Cmp::Eq, value(5.0))?;
        same(
            &backend.get(&signals, 0..3, rank)?,
            &values([2.0 * size as f64, 10.0 + previous as f64, 5.0]),
        );
        Ok(())
    }
    for_types!(of(backend): u64, i64, u32, i32);
    Ok(())
}

pub fn stamped_rounds(backend: &impl Lower) -> Result<()> {
    let (rank, peer, _) = ring(backend);
    let (inbox, arrived) = (backend.window::<u64>(300)?, backend.window::<u64>(1)?);
    let mut payload = [0; 300];
    for round in 1..=repeats(10_000_000) as u64 {
        let payload = &mut payload[..[1, 9, 40, 300][round as usize / 2 % 4]];
        payload.fill(round);
        if round as usize % 2 == rank {
            backend.put_signal((&inbox, 0, payload), (&arrived, 0, Signal::Set(round)), peer)?;
        } else {
            assert_eq!(backend.wait_until(&arrived, 0, Cmp::Ge, round)?, round);
            assert_eq!(backend.get(&inbox, 0..payload.len(), rank)?, payload);
        }
    }
    Ok(())
}

pub fn waits(backend: &impl Lower) -> Result<()> {
    for_types!(every_form(backend): i8, u8, i16, u16, i32, u32, i64, u64, f32, f64);
    for_types!(woken_by_a_peer(backend): u8, i16, f32, u64);
    Ok(())
}

/// Each form against the elements 1, 2, 3 and -1, which is the largest of an unsigned type.
fn every_form<T: Scalar>(backend: &impl Lower) -> Result<()> {
    let elements = values::<T>([1.0, 2.0, 3.0, -1.0]);
    let window = backend.window::<T>(6)?;
    backend.put(&window, 1, &elements, backend.team().rank())?;
    let vector = values::<T>([1.0, 3.0, 2.0, 0.0]);
    type Holds<T> = fn(&T, &T) -> bool;
    let comparisons: [(Cmp, Holds<T>); 6] = [
        (Cmp::Eq, T::eq),
        (Cmp::Ne, T::ne),
        (Cmp::Gt, T::gt),
        (Cmp::Ge, T::ge),
        (Cmp::Lt, T::lt),
        (Cmp::Le, T::le),
    ];
    let masks = [None, Some(&[true, false, true, false][..]), Some(&[true; 4])];
    for ((cmp, holds), status) in
        comparisons.into_iter().flat_map(|cmp| masks.map(|status| (cmp, status)))
    {
        for (operand, right) in [
            (Operand::Scalar(elements[1]), &[elements[1]; 4][..]),
            (Operand::Vector(&vector), &vector),
        ] {
            let included =
                Vec::from_iter((0..4).filter(|&at| status.is_none_or(|status| !status[at])));
            let some = Vec::from_iter(
                included.iter().copied().filter(|&at| holds(&elements[at], &right[at])),
            );
            for blocks in [false, true] {
                let ask = |quantifier| {
                    backend.query(
                        &window,
                        Query { blocks, quantifier, elements: 1..5, status, cmp, operand },
                    )
                };
                if !blocks || some == included {
                    assert_eq!(ask(Quantifier::All)?.len(), usize::from(some == included));
                }
                if !blocks || !some.is_empty() || included.is_empty() {
                    assert_eq!(ask(Quantifier::Some)?, some, "{cmp:?} on {}", T::DTYPE);
                    let any = ask(Quantifier::Any)?;
                    assert!(
                        any.len() == some.len().min(1) && any.iter().all(|at| some.contains(at))
                    );
                }
            }
        }
    }
    for (quantifier, found) in [(Quantifier::All, 1), (Quantifier::Any, 0), (Quantifier::Some, 0)] {
        let (cmp, operand) = (Cmp::Eq, Operand::Scalar(elements[0]));
        let empty = Query { blocks: true, quantifier, elements: 6..6, status: None, cmp, operand };
        assert_eq!(backend.query(&window, empty.clone())?.len(), found);
        assert!(matches!(
            backend.query(&window, Query { elements: 5..7, ..empty.clone() }),
            Err(Error::Invalid(_))
        ));
        assert!(matches!(
            backend.query(&window, Query { status: Some(&[false]), ..empty }),
            Err(Error::Invalid(_))
        ));
    }
    Ok(())
}

fn woken_by_a_peer<T: Scalar>(backend: &impl Lower) -> Result<()> {
    let window = backend.window::<T>(3)?;
    for (turn, quantifier) in
        [Quantifier::Any, Quantifier::Some, Quantifier::All].into_iter().enumerate()
    {
        let mark = value::<T>(turn as f64 + 1.0);
        let changed = if quantifier == Quantifier::All { 0..3 } else { turn..turn + 1 };
        if backend.team().rank() == 0 {
            let query = Query {
                blocks: true,
                quantifier,
                elements: 0..3,
                status: None,
                cmp: Cmp::Eq,
                operand: mark.into(),
            };
            assert_eq!(backend.query(&window, query)?, [changed.start]);
            same(&backend.get(&window, changed.clone(), 0)?, &vec![mark; changed.len()]);
        } else {
            for index in changed {
                std::thread::sleep(Duration::from_millis(3));
                backend.put(&window, index, &[mark], 0)?;
            }
        }
        backend.barrier()?;
    }
    Ok(())
}

/// Calls on one set must not starve the elements of another.
pub fn fairness(backend: &impl Lower) -> Result<()> {
    let window = backend.window::<u32>(8)?;
    let mut seen = HashSet::new();
    for turn in 0..200 {
        let elements = if turn % 2 == 0 { 0..8 } else { 0..2 };
        let (cmp, operand) = (Cmp::Eq, Operand::Scalar(0));
        let query = Query {
            blocks: turn % 4 < 2,
            quantifier: Quantifier::Any,
            elements,
            status: None,
            cmp,
            operand,
        };
        seen.insert((turn % 4, backend.query(&window, query)?[0]));
    }
    assert_eq!(seen.len(), 2 * (8 + 2));
    Ok(())
}

pub fn atomics(backend: &impl Lower) -> Result<()> {
    for_types!(arithmetic(backend): i32, u32, i64, u64, f32, f64);
    for_types!(bitwise(backend): i32, u32, i64, u64);
    for_types!(float_edges(backend): f32, f64);
    Ok(())
}

fn arithmetic<T: Atomic>(backend: &impl Lower) -> Result<()> {
    use Ordering::*;
    let ((_, next, _), window) = (ring(backend), backend.window::<T>(3)?);
    let scopes = [Scope::WorkItem, Scope::SubGroup, Scope::WorkGroup, Scope::Device, Scope::System];
    let is_signed = value::<T>(-1.0) < value(0.0);
    for how in [Relaxed, Acquire, Release, AcqRel, SeqCst].into_iter().zip(scopes) {
        let steps = [
            (Update::Store(value(5.0)), 5.0),
            (Update::Exchange(value(7.0)), 5.0),
            (Update::CompareExchange { expected: value(5.0), new: value(1.0) }, 7.0),
            (Update::CompareExchange { expected: value(7.0), new: value(9.0) }, 7.0),
            (Update::Add(value(-2.0)), 9.0),
            (Update::Min(value(8.0)), 7.0),
            (Update::Max(value(8.0)), 7.0),
            (Update::Min(value(-1.0)), 8.0),
            (Update::Load, if is_signed { -1.0 } else { 8.0 }),
        ];
        for (update, earlier) in steps {
            same(&[backend.update((&window, 1, next), update, how)?], &[value(earlier)]);
        }
    }
    for _ in 0..100 {
        backend.update((&window, 2, 0), Update::Add(value(1.0)), DEFAULT)?;
    }
    backend.barrier()?;
    let total = 100.0 * backend.team().size() as f64;
    same(
        &backend.get(&window, 0..3, 0)?,
        &values([0.0, if is_signed { -1.0 } else { 8.0 }, total]),
    );
    Ok(())
}

fn bitwise<T: Bitwise>(backend: &impl Lower) -> Result<()> {
    let ((_, next, _), window) = (ring(backend), backend.window::<T>(1)?);
    let steps = [
        (Update::Or(value(12.0)), 0.0),
        (Update::And(value(10.0)), 12.0),
        (Update::Xor(value(9.0)), 8.0),
        (Update::Or(value(1.0)), 1.0),
    ];
    for (update, earlier) in steps {
        same(&[backend.update_bits((&window, 0, next), update)?], &[value(earlier)]);
    }
    Ok(())
}

fn float_edges<T: Atomic>(backend: &impl Lower) -> Result<()> {
    let ((_, next, _), window) = (ring(backend), backend.window::<T>(1)?);
    let apply = |update| backend.update((&window, 0, next), update, DEFAULT);
    apply(Update::Min(value(-0.0)))?;
    // As bits, -0 is not +0, so this changes nothing.
    same(
        &[apply(Update::CompareExchange { expected: value(0.0), new: value(1.0) })?],
        &[value(-0.0)],
    );
    same(&[apply(Update::Max(value(0.0)))?], &[value(-0.0)]);
    same(&[apply(Update::Max(value(f64::NAN)))?], &[value(0.0)]);
    apply(Update::Min(value(1.0)))?;
    let nan = apply(Update::Load)?;
    assert!(nan.partial_cmp(&nan).is_none());
    apply(Update::CompareExchange { expected: nan, new: value(2.0) })?;
    same(&[apply(Update::Load)?], &[value(2.0)]);
    Ok(())
}

pub fn fetch_add_tickets(backend: &impl Lower) -> Result<()> {
    let (team, each) = (backend.team(), repeats(100_000));
    let counter = backend.window::<u32>(1)?;
    let own = (0..each)
        .map(|_| backend.update((&counter, 0, 0), Update::Add(1), DEFAULT))
        .collect::<Result<Vec<_>>>()?;
    let mut all = vec![0; each * team.size()];
    team.allgather(&own, &mut all)?;
    all.sort();
    assert!(all.iter().copied().eq(0..all.len() as u32));
    Ok(())
}
