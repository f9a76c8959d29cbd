//! Calls that are under way, and the arrays that they are using.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use symcoll::{Error, Receipt};
use symcoll_core::lock;

use crate::errors::{in_handler, invalid, raise, waiting};
use crate::view::View;

/// A receive's peer and count.
type Outcome = symcoll::Result<Option<(usize, usize)>>;

/// Any of the library's requests.
pub trait Pending: Send {
    fn is_done(&mut self) -> bool;

    fn wait(self: Box<Self>) -> Outcome;
}

/// A request, and how to read its result.
pub struct Mapped<R>(pub symcoll::Request<R>, pub Box<dyn FnOnce(R) -> Option<Receipt> + Send>);

impl<R: Send> Pending for Mapped<R> {
    fn is_done(&mut self) -> bool {
        self.0.is_done()
    }

    fn wait(self: Box<Self>) -> Outcome {
        Ok(self.1(self.0.wait()?).map(|receipt| (receipt.peer, receipt.count)))
    }
}

type Abandoned = (Box<dyn Pending>, Vec<View>);

/// Requests that were dropped early. Their arrays stay here, not on a native thread, until they end.
static ABANDONED: Mutex<Vec<Abandoned>> = Mutex::new(Vec::new());

#[pyclass(frozen, module = "symcoll._native")]
pub struct Request {
    state: Mutex<State>,
    views: Mutex<Vec<View>>,
}

struct State {
    pending: Option<Box<dyn Pending>>,
    outcome: Outcome,
}

impl State {
    fn settle(&mut self, blocks: bool) -> bool {
        if let Some(pending) = self.pending.take_if(|pending| blocks || pending.is_done()) {
            self.outcome = pending.wait();
        }
        self.pending.is_none()
    }
}

impl Request {
    pub fn new(pending: impl Pending + 'static, views: Vec<View>) -> Self {
        // Freeing an array runs Python code, which may come back here.
        let ended = ABANDONED
            .try_lock()
            .map(|mut all| Vec::from_iter(all.extract_if(.., |entry| entry.0.is_done())));
        drop(ended);
        let state = State { pending: Some(Box::new(pending)), outcome: Ok(None) };
        Self { state: Mutex::new(state), views: Mutex::new(views) }
    }

    fn outcome(&self) -> Outcome {
        if in_handler() && !self.done() {
            return Err(Error::Invalid("a signal handler cannot wait for a request".into()));
        }
        let mut state = lock(&self.state);
        state.settle(true);
        state.outcome.clone()
    }
}

#[pymethods]
impl Request {
    fn done(&self) -> bool {
        self.state.try_lock().is_ok_and(|mut state| state.settle(false))
    }

    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<Option<(usize, usize)>> {
        if let Some(seconds) = timeout {
            let limit =
                Duration::try_from_secs_f64(seconds).map_err(|error| invalid(error.to_string()))?;
            let started = Instant::now();
            while !self.done() {
                if started.elapsed() > limit {
                    return Err(PyTimeoutError::new_err(format!(
                        "the request is still under way after {limit:?}"
                    )));
                }
                py.detach(|| {
                    std::thread::sleep((started.elapsed() / 8).min(Duration::from_millis(1)))
                });
                py.check_signals()?;
            }
        }
        let outcome = waiting(py, || Ok(self.outcome()))?;
        if self.done() {
            drop(self.views.lock().map(|mut views| std::mem::take(&mut *views)));
        }
        outcome.map_err(raise)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !state.settle(false)
            && let Some(pending) = state.pending.take()
        {
            let views =
                std::mem::take(self.views.get_mut().unwrap_or_else(PoisonError::into_inner));
            lock(&ABANDONED).push((pending, views));
        }
    }
}
