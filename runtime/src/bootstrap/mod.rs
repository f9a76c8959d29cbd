//! How the ranks of a job find each other.

mod deadline;
mod identity;
mod launcher;
mod meeting;
mod venue;
mod wire;

pub use deadline::{Deadline, TICK};
pub use identity::{Identity, JobId, LocalityProbe};
pub use launcher::Launcher;
pub use meeting::Meeting;
pub use venue::{Venue, folder};
pub use wire::{MAX_MESSAGE, Message};
