//! Calls that are under way, and the arrays that they are using.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use symcoll::{Context, Error, Receipt};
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
static HAS_ABANDONED: AtomicBool = AtomicBool::new(false);

/// Lets go of the arrays of the dropped requests that have ended.
#[inline]
pub fn release_abandoned() {
    if HAS_ABANDONED.load(Relaxed) {
        // Freeing an array runs Python code, which may come back here.
        drop(ABANDONED.try_lock().map(|mut all| {
            let ended = Vec::from_iter(all.extract_if(.., |entry| entry.0.is_done()));
            HAS_ABANDONED.store(!all.is_empty(), Relaxed);
            ended
        }));
    }
}

#[pyclass(frozen, module = "symcoll._native")]
pub struct Request {
    state: Mutex<State>,
    views: Mutex<Vec<View>>,
    context: Context,
    /// The thread that started it, if it is a collective.
    starter: Option<ThreadId>,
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
    pub fn new(context: &Context, pending: impl Pending + 'static, views: Vec<View>) -> Self {
        release_abandoned();
        let state = Mutex::new(State { pending: Some(Box::new(pending)), outcome: Ok(None) });
        Self { state, views: Mutex::new(views), context: context.clone(), starter: None }
    }

    /// Marks it as a collective that this thread has started.
    pub fn collective(mut self) -> Self {
        self.starter = Some(thread::current().id());
        self
    }

    fn is_settled(&self) -> bool {
        self.state.try_lock().is_ok_and(|mut state| state.settle(false))
    }

    fn outcome(&self) -> Outcome {
        if in_handler() && !self.is_settled() {
            return Err(Error::Invalid("a signal handler cannot wait for a request".into()));
        }
        let mut state = self.context.lock_interruptibly("wait", &self.state);
        state.settle(true);
        state.outcome.clone()
    }
}

#[pymethods]
impl Request {
    fn done(&self) -> bool {
        let is_done = self.is_settled();
        if is_done {
            drop(self.views.lock().map(|mut views| std::mem::take(&mut *views)));
        }
        is_done
    }

    /// If `is_exclusive`, a thread that waits for its own collective counts as making that call.
    #[pyo3(signature = (timeout, is_exclusive=false))]
    fn wait(
        &self,
        py: Python,
        timeout: Option<f64>,
        is_exclusive: bool,
    ) -> PyResult<Option<(usize, usize)>> {
        let is_own = is_exclusive && self.starter == Some(thread::current().id());
        let _call = is_own.then(|| self.context.try_begin_exclusive_call());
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
        self.done();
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
            HAS_ABANDONED.store(true, Relaxed);
        }
    }
}
