//! A team: ranks that make collective calls together.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytemuck::Pod;
use symcoll_core::Signature;
use symcoll_cpu::Engine;
use symcoll_runtime::Group;

use crate::background::Background;
use crate::{Context, Error, Request, Result};

/// One rank's handle on a set of ranks.
///
/// Every member makes the same collective calls in the same order. So a team belongs to one thread
/// at a time, and different teams work at once on different threads. It dereferences to its
/// [`Context`], which has the one-sided calls and can be shared among threads.
///
/// Dropping a team never waits. [`Self::close`] also reports what went wrong unnoticed.
pub struct Team {
    pub(crate) context: Context,
    /// Empty while `background` has the engine, for calls that do not block.
    engine: RefCell<Option<Box<Engine>>>,
    background: OnceCell<Arc<Background>>,
}

impl Team {
    pub(crate) fn new(group: Arc<Group>) -> Self {
        Self::with(Context::new(Arc::clone(&group)), Box::new(Engine::new(group)))
    }

    fn with(context: Context, engine: Box<Engine>) -> Self {
        Self { context, engine: RefCell::new(Some(engine)), background: OnceCell::new() }
    }

    /// An allgather that peers see, and errors name, as the call with `signature`.
    pub(crate) fn exchange<T: Pod>(&self, signature: Signature, own: &[T]) -> Result<Vec<T>> {
        self.with_engine(|engine| engine.exchange(signature, own))
    }

    /// Makes collective calls in the background. This is the non-blocking form of every one.
    ///
    /// `calls` owns its buffers, and gives them back in its result. It takes its place in the
    /// team's order now, so a later blocking call waits for it, and its peers may block or not.
    ///
    /// ```
    /// # let world = symcoll::init()?;
    /// let mut gradients = vec![1.0f32; 1000];
    /// let request = world.start(move |world| {
    ///     world.allreduce_in_place(&mut gradients, symcoll::Op::Avg)?;
    ///     Ok(gradients)
    /// });
    /// // Compute something else here.
    /// assert_eq!(request.wait()?[0], 1.0);
    /// # Ok::<(), symcoll::Error>(())
    /// ```
    pub fn start<R: Send + 'static>(
        &self,
        calls: impl FnOnce(&Team) -> Result<R> + Send + 'static,
    ) -> Request<R> {
        if let Err(error) = self.check() {
            return Request::done(Err(error));
        }
        let (context, engine) =
            (self.context(), self.engine.try_borrow_mut().ok().and_then(|mut own| own.take()));
        let background = self.background.get_or_init(|| Background::new(Arc::clone(&self.group)));
        background.start(engine, move |engine, deliver| {
            let team = Self::with(context, engine);
            let outcome = catch_unwind(AssertUnwindSafe(|| calls(&team))).unwrap_or_else(|_| {
                team.abort("a call that it started panicked");
                Err(team.group.error(symcoll_core::Halted))
            });
            deliver(outcome);
            team.engine.take().or_else(|| team.recall_engine().ok())
        })
    }

    /// Finishes the calls that were started, and takes the engine back.
    #[cold]
    fn recall_engine(&self) -> Result<Box<Engine>> {
        let lost = || Error::Invalid("this team has lost its place in the order of calls".into());
        self.background.get().ok_or_else(lost)?.finish()
    }

    /// Gives a call with bad arguments its place in the order, so that no peer pairs its own call
    /// with this rank's next one. If all ranks refuse alike, the team goes on.
    ///
    /// A binding calls this for a collective that it turns down itself. It returns the error to
    /// give.
    #[cold]
    pub fn refuse(&self, error: Error) -> Error {
        self.with_engine(|engine| Ok(engine.refuse(error))).unwrap_or_else(|failure| failure)
    }

    /// Runs `call` after every call that was started before it.
    #[inline(always)]
    pub(crate) fn with_engine<R>(&self, call: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        let Ok(mut engine) = self.engine.try_borrow_mut() else {
            return Err(Error::invalid(format_args!("this team is in the middle of another call")));
        };
        call(match &mut *engine {
            Some(engine) => engine,
            away => away.insert(self.recall_engine()?),
        })
    }

    /// Finishes this rank's calls, waits until every member has made them too, and leaves.
    ///
    /// A rank that only sent learns here, at the latest, that its peers made different calls.
    /// Once its world is closed, a rank may exit at any moment without counting as dead.
    pub fn close(self) -> Result<()> {
        let outcome = self
            .with_engine(Engine::verify_calls)
            .and_then(|()| self.p2p.finish_sending())
            .and_then(|()| self.quiet());
        if !self.group.is_inherited() {
            self.group.close();
        }
        outcome
    }

    /// The one-sided side of this team, for another thread.
    pub fn context(&self) -> Context {
        self.context.clone()
    }
}

impl Deref for Team {
    type Target = Context;

    #[inline(always)]
    fn deref(&self) -> &Context {
        &self.context
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.group.abandon();
        }
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} of {} in team \"{}\"", self.rank(), self.size(), self.name())
    }
}
