//! Converts errors to exceptions, and lets other Python threads and signal handlers run during a
//! wait.

use std::cell::{Cell, RefCell};

use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use symcoll::{Cause, Error};

thread_local! {
    /// What a signal handler raised while this thread was waiting.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Runs Python's signal handlers, and says whether one raised. Only the main thread has any.
pub fn interrupted() -> bool {
    if rustix::thread::gettid().as_raw_nonzero().get() as u32 != std::process::id() {
        return false;
    }
    let was_in_handler = IN_HANDLER.replace(true);
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    IN_HANDLER.set(was_in_handler);
    raised.map(|error| RAISED.set(Some(error))).is_some()
}

/// Whether the caller is a signal handler that has interrupted a wait.
pub fn in_signal_handler() -> bool {
    IN_HANDLER.get()
}

/// Runs a call that may wait, without the GIL.
#[inline(always)]
pub fn without_gil<T: Send>(
    py: Python,
    call: impl FnOnce() -> symcoll::Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(call);
    RAISED.take().map_or_else(|| outcome.map_err(raise), Err)
}

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    let (class, ranks) = match (&error, error.cause()) {
        (Error::Invalid(_) | Error::Setting(_), _) => return PyValueError::new_err(message),
        (Error::Exhausted(_), _) => return PyMemoryError::new_err(message),
        (
            _,
            Some(
                Cause::Died { rank, .. }
                | Cause::Unclosed { rank }
                | Cause::Unreachable { rank, .. },
            ),
        ) => ("RankDiedError", vec![*rank]),
        (_, Some(Cause::NoQuorum { unreached, .. })) => ("RankDiedError", unreached.clone()),
        (_, Some(Cause::Left { ranks })) => ("RankLeftError", ranks.clone()),
        (_, Some(Cause::Timeout { awaited, .. })) => ("TeamTimeoutError", awaited.clone()),
        (_, Some(Cause::Mismatch { ranks, .. })) => ("MismatchError", ranks.to_vec()),
        (_, Some(Cause::Aborted { rank, .. } | Cause::Interrupted { rank })) => {
            ("AbortedError", vec![*rank])
        }
        _ => ("TeamError", Vec::new()),
    };
    Python::attach(|py| {
        let exception = py
            .import("symcoll.errors")
            .and_then(|errors| errors.call_method1(class, (message, ranks)));
        exception.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn invalid(message: impl Into<String>) -> PyErr {
    PyValueError::new_err(message.into())
}
