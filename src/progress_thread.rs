//! A thread that makes progress on an object's work while its owner computes.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

use symcoll_core::{lock, spawn};

use crate::{Error, Result};

/// Lives inside the `T` that it works on. The thread starts on first use, and ends with the `T`.
pub(crate) struct ProgressThread<T>(Mutex<Option<Sender<Arc<T>>>>);

impl<T: Send + Sync + 'static> ProgressThread<T> {
    pub fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Has the thread call `work`, which is the same function each time, on `owner`.
    pub fn wake(&self, owner: &Arc<T>, work: fn(&Arc<T>)) -> Result<()> {
        let mut thread = lock(&self.0);
        if thread.is_none() {
            let (sender, owners) = mpsc::channel();
            spawn("progress", move || owners.iter().for_each(|owner| work(&owner)))?;
            *thread = Some(sender);
        }
        let sent = thread.as_ref().and_then(|thread| thread.send(Arc::clone(owner)).ok());
        sent.ok_or_else(|| Error::Invalid("a buffer panicked on the progress thread".into()))
    }
}
