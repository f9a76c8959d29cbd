//! Non-blocking calls, and the arrays that they are using.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use symcoll::{Context, Error};
use symcoll_core::lock;

use crate::errors::{in_signal_handler, invalid, raise, without_gil};
use crate::view::View;

/// A request's result: the peer and the count for a receive, and otherwise `None`.
type Outcome = symcoll::Result<Option<(usize, usize)>>;

/// One of the library's requests, with its type erased. The argument says whether to wait for it.
/// It returns the outcome once, as soon as there is one.
type Poll = Box<dyn FnMut(bool) -> Option<Outcome> + Send>;

/// Requests that Python dropped before they ended. Their arrays wait here, because the native
/// thread that ends them does not hold the GIL and so cannot release them.
static ABANDONED: Mutex<Vec<(Poll, Vec<View>)>> = Mutex::new(Vec::new());
static HAS_ABANDONED: AtomicBool = AtomicBool::new(false);

/// Releases the arrays of the dropped requests that have ended.
#[inline]
pub fn release_abandoned() {
    if HAS_ABANDONED.load(Relaxed) {
        // Freeing an array runs Python code, which may come back here.
        drop(ABANDONED.try_lock().map(|mut all| {
            let ended = Vec::from_iter(all.extract_if(.., |entry| entry.0(false).is_some()));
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
    pending: Option<Poll>,
    outcome: Outcome,
}

impl State {
    /// Returns whether the request has ended.
    fn poll(&mut self, blocks: bool) -> bool {
        if let Some(outcome) = self.pending.as_mut().and_then(|poll| poll(blocks)) {
            *self = Self { pending: None, outcome };
        }
        self.pending.is_none()
    }
}

impl Request {
    /// `receipt` converts the result of `request` to a receive's peer and count.
    pub fn new<R: Send + 'static>(
        context: &Context,
        request: symcoll::Request<R>,
        receipt: impl Fn(R) -> Option<(usize, usize)> + Send + 'static,
        views: Vec<View>,
    ) -> Self {
        let mut request = Some(request);
        let pending = move |blocks| {
            Some(request.take_if(|request| blocks || request.is_done())?.wait().map(&receipt))
        };
        release_abandoned();
        let state = Mutex::new(State { pending: Some(Box::new(pending)), outcome: Ok(None) });
        Self { state, views: Mutex::new(views), context: context.clone(), starter: None }
    }

    /// Marks it as a collective that this thread has started.
    pub fn collective(mut self) -> Self {
        self.starter = Some(thread::current().id());
        self
    }

    fn has_ended(&self) -> bool {
        self.state.try_lock().is_ok_and(|mut state| state.poll(false))
    }

    fn outcome(&self) -> Outcome {
        if in_signal_handler() && !self.has_ended() {
            return Err(Error::Invalid("a signal handler cannot wait for a request".into()));
        }
        let mut state = self.context.lock_interruptibly("wait", &self.state);
        state.poll(true);
        state.outcome.clone()
    }
}

#[pymethods]
impl Request {
    fn done(&self) -> bool {
        let is_done = self.has_ended();
        if is_done {
            drop(self.views.lock().map(|mut views| std::mem::take(&mut *views)));
        }
        is_done
    }

    /// With `is_exclusive`, the thread that started the collective holds the team's concurrent-call
    /// guard while it waits. A collective from another thread then fails the team.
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
        let outcome = without_gil(py, || Ok(self.outcome()))?;
        // This releases the arrays.
        self.done();
        outcome.map_err(raise)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !state.poll(false)
            && let Some(pending) = state.pending.take()
        {
            let views =
                std::mem::take(self.views.get_mut().unwrap_or_else(PoisonError::into_inner));
            lock(&ABANDONED).push((pending, views));
            HAS_ABANDONED.store(true, Relaxed);
        }
    }
}
