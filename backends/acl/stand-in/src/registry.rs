//! Objects that the caller knows by handle.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::call::{Failure, Result, invalid};
use crate::ledger::LIVE;

/// An opaque pointer. None is used twice, so a stale one, or one of the wrong kind, is caught.
pub type Handle = usize;

pub struct Registry<T> {
    kind: &'static str,
    objects: Mutex<BTreeMap<Handle, T>>,
}

impl<T> Registry<T> {
    pub const fn new(kind: &'static str) -> Self {
        Self { kind, objects: Mutex::new(BTreeMap::new()) }
    }

    pub fn insert(&self, object: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x7 << 52);
        let handle = NEXT.fetch_add(16, Relaxed);
        self.objects.lock().unwrap().insert(handle, object);
        LIVE.add(1);
        handle
    }

    pub fn remove(&self, handle: Handle) -> Result<T> {
        let object = self.objects.lock().unwrap().remove(&handle);
        object.inspect(|_| LIVE.subtract(1)).ok_or_else(|| self.unknown(handle))
    }

    fn unknown(&self, handle: Handle) -> Failure {
        invalid!("{handle:#x} is not a live {}", self.kind)
    }
}

impl<T: Clone> Registry<T> {
    pub fn get(&self, handle: Handle) -> Result<T> {
        self.objects.lock().unwrap().get(&handle).cloned().ok_or_else(|| self.unknown(handle))
    }

    pub fn all(&self) -> Vec<T> {
        self.objects.lock().unwrap().values().cloned().collect()
    }
}
