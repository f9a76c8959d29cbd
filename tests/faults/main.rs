//! The failures that a job must survive or report, each done to real processes.
//!
//! The timeout stays at ten minutes unless a test is about it, so an error that comes at all has
//! come from detection. How fast it comes is measured by the soak, not asserted here.

#[path = "../support/mod.rs"]
#[doc(hidden)]
pub mod support;

mod death;
mod disagreement;
mod exits;
mod fork;
#[cfg(feature = "fabric")]
mod hosts;
mod isolation;
mod lateness;
mod misuse;
mod resources;
mod soak;
mod start_up;

use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use symcoll::Result;

use crate::support::job::variable;

/// This process's rank, before it has a team.
fn own_rank() -> usize {
    variable("SYMCOLL_RANK").unwrap()
}

fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

fn die() -> ! {
    raise(Signal::SIGKILL).unwrap();
    unreachable!()
}

/// Insists on an error whose message has all of `parts`.
#[track_caller]
fn fails<T>(outcome: Result<T>, parts: &[&str]) {
    let message = outcome.err().expect("the call succeeded").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}
