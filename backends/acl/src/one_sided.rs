//! Puts each one-sided call on a stream: as the runtime's own tasks where it has them, and
//! otherwise as an operation of the proxy thread.

use symcoll_core::{Cmp, DType, Result};
use symcoll_device::calls::{OneSided, Query, out_of_bounds};
use symcoll_runtime::CallSite;

use crate::proxy::Proxy;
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

/// Puts `call` on `queue`. It waits for neither the device nor a peer.
pub(crate) fn enqueue(call: &OneSided, proxy: &Proxy, queue: &Queue) -> Result<()> {
    queue.refuse_capture()?;
    let atomic = match *call {
        OneSided::Atomic(call) => call,
        OneSided::Transfer(call) => {
            match call.resolve(&unreadable) {
                Ok((target, source, bytes)) => queue.copy(target, source, bytes)?,
                Err(_) => proxy.run(queue, (CALL, None), move |host| host.transfer(&call))?,
            }
            call.signal
        }
        OneSided::Query(call) => {
            return match native_wait(&call) {
                Some((word, conditions)) => {
                    proxy.wait(queue, (WAIT, Some(call)), word, &conditions)
                }
                None => proxy.run(queue, (WAIT, Some(call)), move |host| host.query(&call)),
            };
        }
    };
    // Even setting a signal takes the team's lock. A plain copy could land between the read and the
    // write of an add, and be lost.
    if atomic.is_none() {
        Ok(())
    } else {
        proxy.run(queue, (CALL, None), move |host| host.atomic(&atomic))
    }
}

/// Fails to resolve a number in device memory, whose value is not known until the stream gets
/// there.
fn unreadable(_: &mut [u8], _: u64) -> Result<()> {
    Err(out_of_bounds())
}

/// If the runtime can wait for `call`, the word to wait on, and the conditions to wait for in
/// order.
fn native_wait(call: &Query) -> Option<(u64, Vec<Until>)> {
    let dtype = call.elements.kind.dtype();
    if call.quantifier != Query::ONE
        || call.result != 0
        || !matches!(dtype, DType::U64 | DType::I64)
    {
        return None;
    }
    let word = call.elements.resolve(1, &unreadable).ok()?;
    let value = call.operand.resolve(dtype, &unreadable).ok()?;
    let least = match Cmp::from_repr(call.cmp as usize)? {
        Cmp::Eq => return Some((word, vec![Until::Equals(value)])),
        Cmp::Ne if value == 0 => return Some((word, vec![Until::NotZero])),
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
    Some((word, conditions))
}
