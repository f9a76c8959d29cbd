//! Collectives that do not block: a queue of calls, and whichever thread is free to make them.
//!
//! The engine is the right to make a team's calls, and it moves. It goes to the queue with the
//! first call that is started, and a blocking call takes it back once the queue is empty. So calls
//! keep their order, and a program that starts none never meets a lock.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use symcoll_collectives::select::Table;
use symcoll_core::{Halted, lock};
use symcoll_cpu::Engine;

use crate::helper::Helper;
use crate::request::Pending;
use crate::{Cause, Context, Error, Request, Result, Team};

type Task = Box<dyn FnOnce(&Team) + Send>;

pub(crate) struct Background {
    context: Context,
    table: Table,
    queue: Mutex<Queue>,
    /// Signalled after each task.
    progressed: Condvar,
    helper: Helper<Self>,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    /// Empty while a task runs, or the team has it.
    engine: Option<Box<Engine>>,
}

impl Team {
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
        let result = Arc::new(Mutex::new(None));
        let delivery = Arc::clone(&result);
        let task = move |team: &Team| {
            let outcome = catch_unwind(AssertUnwindSafe(|| calls(team))).unwrap_or_else(|_| {
                team.abort("a call that it started panicked");
                Err(team.group.error(Halted))
            });
            *lock(&delivery) = Some(outcome);
        };
        let background =
            self.background.get_or_init(|| Background::new(self.context(), self.table));
        let mut queue = lock(&background.queue);
        if let Some(engine) = self.engine.try_borrow_mut().ok().and_then(|mut own| own.take()) {
            queue.engine = Some(engine);
        }
        queue.tasks.push_back(Box::new(task));
        drop(queue);
        if let Err(error) = background.helper.summon(background, Background::run_all) {
            self.abort(&error.to_string());
        }
        Request::pending(Started { background: Arc::clone(background), result })
    }

    /// Finishes the calls that were started, and takes the engine back.
    #[cold]
    pub(crate) fn recall_engine(&self) -> Result<Box<Engine>> {
        let lost = || Error::Invalid("this team has lost its place in the order of calls".into());
        let background = self.background.get().ok_or_else(lost)?;
        background.work_until(|queue| queue.engine.take_if(|_| queue.tasks.is_empty()))
    }
}

impl Background {
    fn new(context: Context, table: Table) -> Arc<Self> {
        let (queue, progressed) = Default::default();
        Arc::new(Self { context, table, queue, progressed, helper: Helper::new() })
    }

    fn run_all(this: &Arc<Self>) {
        let mut queue = lock(&this.queue);
        while let Ok(relocked) = this.run_next(queue) {
            queue = relocked;
        }
    }

    /// Runs the oldest task, unless there is none or another thread is running one.
    fn run_next<'a>(
        &'a self,
        mut queue: MutexGuard<'a, Queue>,
    ) -> Result<MutexGuard<'a, Queue>, MutexGuard<'a, Queue>> {
        let has_task = !queue.tasks.is_empty();
        let Some(engine) = queue.engine.take_if(|_| has_task) else { return Err(queue) };
        let task = queue.tasks.pop_front();
        drop(queue);
        let team = Team::from_parts(self.context.clone(), self.table, engine);
        task.into_iter().for_each(|task| task(&team));
        let engine = team.engine.take().or_else(|| team.recall_engine().ok());
        let mut queue = lock(&self.queue);
        queue.engine = engine;
        self.progressed.notify_all();
        Ok(queue)
    }

    /// Waits for `look`. A waiter runs tasks itself if it can, which saves waking the helper.
    fn work_until<R>(&self, mut look: impl FnMut(&mut Queue) -> Option<R>) -> Result<R> {
        let group = &self.context.group;
        if group.is_inherited() {
            return Err(Error::Forked);
        }
        let mut queue = lock(&self.queue);
        loop {
            if let Some(found) = look(&mut queue) {
                return Ok(found);
            }
            queue = self.run_next(queue).unwrap_or_else(|queue| {
                let waited = self.progressed.wait_timeout(queue, Duration::from_millis(10));
                let (queue, wait) = waited.unwrap_or_else(PoisonError::into_inner);
                if !wait.timed_out() {
                    return queue;
                }
                drop(queue);
                if (group.job().settings.interrupted)() {
                    group.fail("wait".into(), Cause::Interrupted { rank: group.rank() });
                }
                lock(&self.queue)
            });
        }
    }
}

struct Started<R> {
    background: Arc<Background>,
    result: Arc<Mutex<Option<Result<R>>>>,
}

impl<R: Send> Pending<R> for Started<R> {
    fn poll(&mut self) -> Option<Result<R>> {
        match self.background.context.group.is_inherited() {
            true => Some(Err(Error::Forked)),
            false => lock(&self.result).take(),
        }
    }

    fn wait(&mut self) -> Result<R> {
        let background = &self.background;
        let result = background.work_until(|_| lock(&self.result).take())?;
        // The helper may have found this thread at work and gone, with later tasks still queued.
        if !lock(&background.queue).tasks.is_empty() {
            background.helper.summon(background, Background::run_all)?;
        }
        result
    }
}
