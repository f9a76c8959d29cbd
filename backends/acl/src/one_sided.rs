//! Sorts the one-sided calls into those that a stream can do, and errands for the host.

use std::sync::Arc;

use symcoll_core::{Cmp, DType, Result};
use symcoll_device::Stream;
use symcoll_device::calls::{Atomic, Change, Element, Extent, Number, OneSided, Query, Transfer};
use symcoll_runtime::CallSite;

use crate::Member;
use crate::host_copier::HostCopier;
use crate::queue::{Queue, Until};

/// The families of one-sided calls, and whether each is native.
pub(crate) const OPERATIONS: [(&str, bool); 6] = [
    ("put and get", true),
    (
        "wait_until on a 64-bit integer with ==, != 0, or >= or > a value from 0 to 2^63 - 2, if the value seen is not asked for",
        true,
    ),
    ("signal set and add", false),
    ("every other wait and test", false),
    ("atomics", false),
    ("any call with an offset, count or value in device memory", false),
];

const CALL: CallSite = CallSite { call: "a one-sided call", sequence: None };
const WAIT: CallSite = CallSite { call: "wait_until", sequence: None };

impl Member {
    /// Puts `call` on `stream`. It waits for neither the device nor a peer.
    pub fn one_sided(&self, call: &OneSided, stream: &Stream) -> Result<()> {
        self.npu.queue(stream, |queue| {
            queue.refuse_capture()?;
            match *call {
                OneSided::Transfer(call) => {
                    self.transfer(queue, call).and_then(|()| self.atomic(queue, call.signal))
                }
                OneSided::Atomic(call) => self.atomic(queue, call),
                OneSided::Query(call) => match native_wait(&call) {
                    Some((word, conditions)) => {
                        self.proxy.wait(queue, (WAIT, Some(call)), word, &conditions)
                    }
                    None => self.proxy.operation(
                        queue,
                        (WAIT, Some(call)),
                        Arc::new(move |host_copier| host_copier.query(&call)),
                    ),
                },
            }
        })
    }

    fn transfer(&self, queue: &Queue, call: Transfer) -> Result<()> {
        let count = call.count.known();
        match count
            .and_then(|count| Some((known(call.target, count)?, known(call.source, count)?, count)))
        {
            Some((target, source, count)) => {
                queue.copy(target, source, (count * call.size) as usize)
            }
            None => self.once(queue, move |host_copier| host_copier.transfer(&call)),
        }
    }

    /// A signal set takes the team's lock too. As a plain copy, it could land between the read and the
    /// write of an add, and be lost.
    fn atomic(&self, queue: &Queue, call: Atomic) -> Result<()> {
        match call.change {
            Change::None => Ok(()),
            _ => self.once(queue, move |host_copier| host_copier.atomic(&call)),
        }
    }

    fn once(
        &self,
        queue: &Queue,
        operation: impl Fn(&HostCopier) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.proxy.operation(
            queue,
            (CALL, None),
            Arc::new(move |host_copier| operation(host_copier).map(|()| true)),
        )
    }
}

fn known(element: Element, count: u64) -> Option<u64> {
    element.address(element.index.known()?, count)
}

fn value(number: Number, element: Element) -> Option<u64> {
    number.known().map(|_| number.converted(element.kind.dtype()).bits)
}

/// The word, and the conditions on it in turn, that make up `call`, if a stream can wait for it.
fn native_wait(call: &Query) -> Option<(u64, Vec<Until>)> {
    let (dtype, value) = (call.elements.kind.dtype(), value(call.operand, call.elements)?);
    if call.extent != Extent::One || call.result != 0 || !matches!(dtype, DType::U64 | DType::I64) {
        return None;
    }
    let least = match Cmp::from_repr(call.cmp as usize)? {
        Cmp::Eq => return Some((known(call.elements, 1)?, vec![Until::Equals(value)])),
        Cmp::Ne if value == 0 => return Some((known(call.elements, 1)?, vec![Until::NotZero])),
        Cmp::Ge => value,
        Cmp::Gt => value.checked_add(1)?,
        _ => return None,
    };
    // The runtime compares by difference. With both sides below 2^63, that cannot pass too soon.
    let conditions = match (dtype, i64::try_from(least).ok()?) {
        (DType::U64, 0) => vec![],
        (DType::U64, 1) => vec![Until::NotZero],
        (DType::U64, _) => vec![Until::Reaches(least)],
        _ => vec![Until::NotNegative, Until::Reaches(least)],
    };
    Some((known(call.elements, 1)?, conditions))
}
