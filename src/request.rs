//! A call that is under way.

use crate::Result;

/// A call that goes on while its caller computes, and ends with an `R`.
///
/// It owns the buffers that it uses, so dropping or forgetting it is safe: the call still runs.
/// Requests may be polled and waited for in any order, and on any thread.
#[must_use = "its buffers and its errors come back through `wait`"]
pub struct Request<R>(State<R>);

enum State<R> {
    Pending(Box<dyn Pending<R>>),
    Done(Result<R>),
}

/// The source of a request's result. Once it has given one, it is not asked again.
pub(crate) trait Pending<R>: Send {
    fn poll(&mut self) -> Option<Result<R>>;

    fn wait(&mut self) -> Result<R>;
}

impl<R> Request<R> {
    pub(crate) fn pending(source: impl Pending<R> + 'static) -> Self {
        Self(State::Pending(Box::new(source)))
    }

    pub(crate) fn done(result: Result<R>) -> Self {
        Self(State::Done(result))
    }

    /// Whether [`Self::wait`] would return at once, with a result or an error.
    pub fn is_done(&mut self) -> bool {
        if let State::Pending(source) = &mut self.0
            && let Some(result) = source.poll()
        {
            self.0 = State::Done(result);
        }
        matches!(self.0, State::Done(_))
    }

    /// Waits for the result.
    pub fn wait(self) -> Result<R> {
        match self.0 {
            State::Pending(mut source) => source.wait(),
            State::Done(result) => result,
        }
    }
}
