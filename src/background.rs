//! Collectives that do not block: a queue of calls, and whichever thread is free to make them.
//!
//! Only the holder of a team's engine can make its collective calls. The engine moves to the queue
//! with the first call that is started, and a blocking call takes it back once the queue is empty.
//! So calls keep their order, and a program that starts none never takes a lock.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use symcoll_core::lock;
use symcoll_cpu::Engine;
use symcoll_runtime::Group;

use crate::progress_thread::ProgressThread;
use crate::request::Pending;
use crate::{Cause, Error, Request, Result};

/// Makes calls with the engine, and gives it back.
type Task = Box<dyn FnOnce(Box<Engine>) -> Option<Box<Engine>> + Send>;

pub(crate) struct Background {
    group: Arc<Group>,
    queue: Mutex<Queue>,
    /// Signalled after each task.
    progressed: Condvar,
    progress_thread: ProgressThread<Self>,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    /// Empty while a task runs, or the team has it.
    engine: Option<Box<Engine>>,
}

impl Background {
    pub fn new(group: Arc<Group>) -> Arc<Self> {
        let (queue, progressed) = Default::default();
        Arc::new(Self { group, queue, progressed, progress_thread: ProgressThread::new() })
    }

    /// Queues `task`, which gets a function to deliver its result. The team passes its `engine`
    /// along, if it has it.
    pub fn start<R: Send + 'static>(
        self: &Arc<Self>,
        engine: Option<Box<Engine>>,
        task: impl FnOnce(Box<Engine>, &dyn Fn(Result<R>)) -> Option<Box<Engine>> + Send + 'static,
    ) -> Request<R> {
        let result = Arc::new(Mutex::new(None));
        let (delivery, mut queue) = (Arc::clone(&result), lock(&self.queue));
        queue.engine = engine.or(queue.engine.take());
        let deliver = move |outcome| *lock(&delivery) = Some(outcome);
        queue.tasks.push_back(Box::new(move |engine| task(engine, &deliver)));
        drop(queue);
        if let Err(error) = self.progress_thread.wake(self, Self::run_all) {
            self.group.abort(&error.to_string());
        }
        Request::pending(Started { background: Arc::clone(self), result })
    }

    /// Waits for every task, and returns the engine.
    pub fn finish(&self) -> Result<Box<Engine>> {
        self.work_until(|queue| queue.engine.take_if(|_| queue.tasks.is_empty()))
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
        let engine = task.and_then(|task| task(engine));
        let mut queue = lock(&self.queue);
        queue.engine = engine;
        self.progressed.notify_all();
        Ok(queue)
    }

    /// Waits for `poll`. A waiter runs tasks itself if it can, which saves waking the progress
    /// thread.
    fn work_until<R>(&self, mut poll: impl FnMut(&mut Queue) -> Option<R>) -> Result<R> {
        let group = &self.group;
        if group.is_inherited() {
            return Err(Error::Forked);
        }
        let mut queue = lock(&self.queue);
        loop {
            if let Some(found) = poll(&mut queue) {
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
        match self.background.group.is_inherited() {
            true => Some(Err(Error::Forked)),
            false => lock(&self.result).take(),
        }
    }

    fn wait(&mut self) -> Result<R> {
        let background = &self.background;
        let result = background.work_until(|_| lock(&self.result).take())?;
        // The progress thread may have found the engine in use here and gone to sleep, with later
        // tasks still queued.
        if !lock(&background.queue).tasks.is_empty() {
            background.progress_thread.wake(background, Background::run_all)?;
        }
        result
    }
}
