//! What a backend supplies in order to run the cases of the lower layer.

use std::ops::Range;
use std::sync::atomic::Ordering;

use symcoll::{
    Atomic, Bitwise, Cmp, Element, Operand, Result, Scalar, Scope, Signal, Team, Window,
};
use symcoll_core::Update;

use crate::support::backend::Backend;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantifier {
    All,
    Any,
    Some,
}

/// One call of the wait and test family.
#[derive(Clone, Debug)]
pub struct Query<'a, T> {
    pub blocks: bool,
    pub quantifier: Quantifier,
    pub elements: Range<usize>,
    pub status: Option<&'a [bool]>,
    pub cmp: Cmp,
    pub operand: Operand<'a, T>,
}

/// One rank's one-sided calls. Each has finished when it returns.
pub trait Lower: Backend {
    type Window<T: Element>;

    fn window<T: Element>(&self, count: usize) -> Result<Self::Window<T>>;

    fn barrier(&self) -> Result<()>;

    fn put<T: Element>(
        &self,
        window: &Self::Window<T>,
        offset: usize,
        source: &[T],
        rank: usize,
    ) -> Result<()>;

    fn get<T: Element>(
        &self,
        window: &Self::Window<T>,
        elements: Range<usize>,
        rank: usize,
    ) -> Result<Vec<T>>;

    fn put_signal<T: Element, S: Bitwise>(
        &self,
        data: (&Self::Window<T>, usize, &[T]),
        signal: (&Self::Window<S>, usize, Signal<S>),
        rank: usize,
    ) -> Result<()>;

    fn signal_op<S: Bitwise>(
        &self,
        signal: (&Self::Window<S>, usize, Signal<S>),
        rank: usize,
    ) -> Result<()>;

    fn wait_until<T: Scalar>(
        &self,
        window: &Self::Window<T>,
        index: usize,
        cmp: Cmp,
        value: T,
    ) -> Result<T>;

    /// The positions found. For [`Quantifier::All`], `[0]` stands for true.
    fn query<T: Scalar>(&self, window: &Self::Window<T>, query: Query<T>) -> Result<Vec<usize>>;

    /// Any update but a bitwise one, on an element and a rank.
    fn update<T: Atomic>(
        &self,
        at: (&Self::Window<T>, usize, usize),
        update: Update<T>,
        how: (Ordering, Scope),
    ) -> Result<T>;

    fn update_bits<T: Bitwise>(
        &self,
        at: (&Self::Window<T>, usize, usize),
        update: Update<T>,
    ) -> Result<T>;
}

impl Lower for Team {
    type Window<T: Element> = Window<T>;

    fn window<T: Element>(&self, count: usize) -> Result<Window<T>> {
        Team::window(self, count)
    }

    fn barrier(&self) -> Result<()> {
        Team::barrier(self)
    }

    fn put<T: Element>(
        &self,
        window: &Window<T>,
        offset: usize,
        source: &[T],
        rank: usize,
    ) -> Result<()> {
        (**self).put(window, offset, source, rank).and_then(|()| self.quiet())
    }

    fn get<T: Element>(
        &self,
        window: &Window<T>,
        elements: Range<usize>,
        rank: usize,
    ) -> Result<Vec<T>> {
        self.start_get(vec![T::zeroed(); elements.len()], window, elements.start, rank).wait()
    }

    fn put_signal<T: Element, S: Bitwise>(
        &self,
        (window, offset, source): (&Window<T>, usize, &[T]),
        (signals, index, signal): (&Window<S>, usize, Signal<S>),
        rank: usize,
    ) -> Result<()> {
        (**self).put_signal(window, offset, source, signals.at(index), signal, rank)
    }

    fn signal_op<S: Bitwise>(
        &self,
        (signals, index, signal): (&Window<S>, usize, Signal<S>),
        rank: usize,
    ) -> Result<()> {
        (**self).signal_op(signals.at(index), signal, rank)
    }

    fn wait_until<T: Scalar>(
        &self,
        window: &Window<T>,
        index: usize,
        cmp: Cmp,
        value: T,
    ) -> Result<T> {
        window.wait_until(index, cmp, value)
    }

    fn query<T: Scalar>(&self, window: &Window<T>, query: Query<T>) -> Result<Vec<usize>> {
        let Query { blocks, quantifier, elements, status, cmp, operand } = query;
        let set =
            status.into_iter().fold(window.range(elements), |set, status| set.excluding(status));
        match (quantifier, blocks) {
            (Quantifier::All, true) => set.wait_until_all(cmp, operand).map(|()| vec![0]),
            (Quantifier::All, false) => {
                Ok(Vec::from_iter(set.test_all(cmp, operand)?.then_some(0)))
            }
            (Quantifier::Any, true) => set.wait_until_any(cmp, operand).map(Vec::from_iter),
            (Quantifier::Any, false) => set.test_any(cmp, operand).map(Vec::from_iter),
            (Quantifier::Some, true) => set.wait_until_some(cmp, operand),
            (Quantifier::Some, false) => set.test_some(cmp, operand),
        }
    }

    fn update<T: Atomic>(
        &self,
        (window, index, rank): (&Window<T>, usize, usize),
        update: Update<T>,
        (order, scope): (Ordering, Scope),
    ) -> Result<T> {
        let atomic = self.atomic(window.at(index), rank).with_order(order).with_scope(scope);
        match update {
            Update::Store(value) => atomic.store(value).map(|()| value),
            Update::Exchange(value) => atomic.exchange(value),
            Update::CompareExchange { expected, new } => {
                let outcome = atomic.compare_exchange(expected, new)?;
                let seen = outcome.unwrap_or_else(|seen| seen);
                assert_eq!(outcome.is_ok(), seen.to_word() == expected.to_word());
                Ok(seen)
            }
            Update::Add(value) if order == Ordering::Relaxed => atomic.fetch_sub(value.negated()),
            Update::Add(value) => atomic.fetch_add(value),
            Update::Min(value) => atomic.fetch_min(value),
            Update::Max(value) => atomic.fetch_max(value),
            _ => atomic.load(),
        }
    }

    fn update_bits<T: Bitwise>(
        &self,
        (window, index, rank): (&Window<T>, usize, usize),
        update: Update<T>,
    ) -> Result<T> {
        let atomic = self.atomic(window.at(index), rank);
        match update {
            Update::And(value) => atomic.fetch_and(value),
            Update::Or(value) => atomic.fetch_or(value),
            Update::Xor(value) => atomic.fetch_xor(value),
            _ => atomic.load(),
        }
    }
}
