//! Holds a process's exit back until other hosts have its last frames, and are done with its windows.

use std::sync::{Arc, Mutex, Once, Weak};

use symcoll_core::lock;

use symcoll_cpu::host::exit::at_exit;

use crate::server::Server;

static SERVERS: Mutex<Vec<Weak<Server>>> = Mutex::new(Vec::new());

pub fn register(server: &Arc<Server>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| at_exit(finish));
    let mut servers = lock(&SERVERS);
    servers.retain(|server| server.strong_count() > 0);
    servers.push(Arc::downgrade(server));
}

fn finish(status: i32) {
    // A forked child may have inherited the lock from a thread that it lacks.
    let servers = Vec::from_iter(
        SERVERS.try_lock().iter().flat_map(|servers| servers.iter().filter_map(Weak::upgrade)),
    );
    // Ranks that are threads may be waiting for each other, so all end before any is waited for.
    servers.iter().for_each(|server| server.exit(status));
    servers.iter().for_each(|server| server.finish());
}
