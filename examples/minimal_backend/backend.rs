//! The smallest backend: each primitive is one public call on a `Window`.
//!
//! To write a backend for another transport, replace the body of each method. `Composed` then gives it
//! every collective, with signatures compared and with the same bits as on every other backend. Later,
//! a tuned backend can implement `Executor` itself, to fuse steps or to keep inboxes elsewhere.

use std::sync::atomic::Ordering;

use symcoll::backend::{Composed, Condition, OneSided, Remote};
use symcoll::{
    Atomic, Bitwise, Cause, Context, Error, Result, Scalar, Signal, Slot, Team, Update, WaitSet,
    Window,
};

/// One rank's primitives.
pub struct Minimal(Context);

impl Minimal {
    /// The collectives of `team`, built on nothing but its one-sided calls.
    pub fn collectives(team: &Team) -> Result<Composed<Self>> {
        Composed::new(Self(team.context()), team.rank(), team.size(), |bytes| team.window(bytes))
    }
}

impl OneSided for Minimal {
    type Memory = Window<u8>;

    fn put(&self, target: Remote<Window<u8>>, source: &[u8], rank: usize) -> Result<()> {
        self.0.put(target.memory, target.offset, source, rank)
    }

    fn get(&self, target: &mut [u8], source: Remote<Window<u8>>, rank: usize) -> Result<()> {
        self.0.get(target, source.memory, source.offset, rank)
    }

    /// A transport with multicast would send to all `ranks` at once. It must keep this order: a rank
    /// that sees the signal also sees every earlier put to it.
    fn put_signal<T: Bitwise>(
        &self,
        (target, source): (Remote<Window<u8>>, &[u8]),
        (word, signal): (Remote<Window<u8>>, Signal<T>),
        ranks: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        let (window, offset) = (target.memory, target.offset);
        ranks.into_iter().try_for_each(|rank| {
            self.0.put_signal(window, offset, source, slot(word), signal, rank)
        })
    }

    /// No collective calls this, so a transport without remote atomics may return an error.
    fn fetch_op<T: Atomic>(
        &self,
        target: Remote<Window<u8>>,
        update: Update<T>,
        order: Ordering,
        rank: usize,
    ) -> Result<T> {
        self.0.atomic(slot(target), rank).with_order(order).update(update)
    }

    /// A wait must not hang: it ends with an error if a peer dies or the team fails.
    fn wait_until_all<T: Scalar>(
        &self,
        memory: &Window<u8>,
        condition: &Condition<T>,
    ) -> Result<()> {
        elements(memory, condition).wait_until_all(condition.cmp, condition.operand)
    }

    fn wait_until_any<T: Scalar>(
        &self,
        memory: &Window<u8>,
        condition: &Condition<T>,
        _first: usize,
    ) -> Result<Option<usize>> {
        elements(memory, condition).wait_until_any(condition.cmp, condition.operand)
    }

    fn wait_until_some<T: Scalar>(
        &self,
        memory: &Window<u8>,
        condition: &Condition<T>,
    ) -> Result<Vec<usize>> {
        elements(memory, condition).wait_until_some(condition.cmp, condition.operand)
    }

    fn fence(&self) -> Result<()> {
        self.0.fence()
    }

    fn quiet(&self) -> Result<()> {
        self.0.quiet()
    }

    fn fail(&self, cause: Cause) -> Error {
        self.0.abort(&cause.to_string());
        self.0.check().err().unwrap_or(Error::Invalid(cause.to_string()))
    }
}

/// The element of type `T` at a byte address.
fn slot<T: Scalar>(address: Remote<Window<u8>>) -> Slot<T> {
    address.memory.as_type().at(address.offset / size_of::<T>())
}

fn elements<'a, T: Scalar>(memory: &'a Window<u8>, condition: &Condition<'a, T>) -> WaitSet<'a, T> {
    let all = memory.as_type().range(condition.elements.clone());
    if condition.excluded.is_empty() { all } else { all.excluding(condition.excluded) }
}
