//! A team: ranks that make collective calls together.

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use symcoll_collectives::select::Table;
use symcoll_collectives::{Call, Lengths};
use symcoll_core::steps::{Extents, POSTED, Steps};
use symcoll_core::{CallKind, Signature, log};
use symcoll_cpu::Engine;

use crate::background::Background;
use crate::{Algorithm, Buffers, Collective, Context, ElementType, Error, Result};

/// One rank's handle on a set of ranks.
///
/// Every member makes the same collective calls in the same order. So a team belongs to one thread
/// at a time, and different teams work at once on different threads. It dereferences to its
/// [`Context`], which has the one-sided calls and can be shared among threads.
///
/// Dropping a team never waits. [`Self::close`] also reports what went wrong unnoticed.
pub struct Team {
    pub(crate) context: Context,
    pub(crate) table: Table,
    /// Empty while `background` has the engine, for calls that do not block.
    pub(crate) engine: RefCell<Option<Box<Engine>>>,
    pub(crate) background: OnceCell<Arc<Background>>,
}

impl Team {
    pub(crate) fn new(engine: Engine) -> Self {
        let group = engine.group();
        let table = Table::new(group.job().platform, group.seats());
        Self::from_parts(Context::new(Arc::clone(group)), table, Box::new(engine))
    }

    pub(crate) fn from_parts(context: Context, table: Table, engine: Box<Engine>) -> Self {
        Self { context, table, engine: RefCell::new(Some(engine)), background: OnceCell::new() }
    }

    /// Checks the arguments and runs the call, under `signature` if it is part of some other call.
    #[inline(always)]
    pub(crate) fn call(
        &self,
        collective: Collective,
        element: ElementType,
        buffers: Buffers,
        signature: Option<Signature>,
    ) -> Result<()> {
        let call =
            match Call::new(collective, element, Lengths::from(&buffers), self.rank(), self.size())
            {
                Ok(call) => call,
                Err(error) => return Err(self.refuse(error)),
            };
        let signature = signature.unwrap_or(call.signature);
        if self.group.abroad().is_some() {
            // A copy keeps `call` in registers on the path below.
            return self.call_across(&call.clone(), buffers, signature);
        }
        let plan = self.table.plan(&call);
        let reduction = collective.op().map(|op| (element.dtype, op));
        self.with_engine(
            #[inline(always)]
            |engine| {
                let algorithm = engine
                    .run(
                        signature,
                        reduction,
                        (buffers, &call.extents),
                        #[inline(always)]
                        |steps| symcoll_collectives::run(steps, &call, plan),
                    )
                    .map_err(|halted| self.group.error(halted))?;
                if self.group.job().settings.log >= log::Level::Debug {
                    self.log_choice(engine, algorithm);
                }
                Ok(())
            },
        )
    }

    #[cold]
    fn log_choice(&self, engine: &Engine, algorithm: Algorithm) {
        let ((number, signature), team) = (engine.latest_call(), self.name());
        let message = format_args!("#{number} on team \"{team}\", {signature}: {algorithm}");
        log::line(self.group.world_ranks()[self.rank()], message);
    }

    /// Gives a call with bad arguments its place in the order, so that no peer pairs its own call
    /// with this rank's next one. If all ranks refuse alike, the team goes on.
    ///
    /// A binding calls this for a collective that it turns down itself. It returns the error to give.
    #[cold]
    pub fn refuse(&self, error: Error) -> Error {
        let posted = self.with_engine(|engine| {
            let nothing = (Buffers::InPlace(&mut []), &Extents::default());
            let refused = Signature::new(CallKind::Refused);
            self.group
                .abroad()
                .filter(|_| self.check().is_ok())
                .into_iter()
                .for_each(|abroad| abroad.begin(refused));
            let posted = engine.run(refused, None, nothing, |steps| {
                steps.signal(POSTED);
                Ok(())
            });
            posted.map_err(|halted| self.group.error(halted))
        });
        posted.err().unwrap_or(error)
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
        let settled =
            self.with_engine(|engine| engine.settle().map_err(|halted| self.group.error(halted)));
        let outcome = settled.and_then(|()| self.post.finish_sending()).and_then(|()| self.quiet());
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
