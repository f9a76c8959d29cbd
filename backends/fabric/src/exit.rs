//! Delays the process's exit until other hosts have its last frames, and are done with its windows.

use std::sync::{Mutex, Once, Weak};

use symcoll_core::lock;

use symcoll_runtime::host::exit::at_exit;

/// A rank that other hosts may still need when its process exits.
pub trait Exit: Send + Sync {
    /// Starts to shut the rank down, as its process exits with `status`.
    fn begin(&self, status: i32);

    /// Waits until other hosts no longer need the rank.
    fn finish(&self);
}

static SERVERS: Mutex<Vec<Weak<dyn Exit>>> = Mutex::new(Vec::new());

pub fn register(server: Weak<dyn Exit>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| at_exit(finish));
    let mut servers = lock(&SERVERS);
    servers.retain(|server| server.strong_count() > 0);
    servers.push(server);
}

fn finish(status: i32) {
    // A forked child may have inherited this lock while it was held.
    let servers = Vec::from_iter(
        SERVERS.try_lock().iter().flat_map(|servers| servers.iter().filter_map(Weak::upgrade)),
    );
    // Ranks that are threads of this process may be waiting for each other, so all begin to shut
    // down before any is waited for.
    servers.iter().for_each(|server| server.begin(status));
    servers.iter().for_each(|server| server.finish());
}
