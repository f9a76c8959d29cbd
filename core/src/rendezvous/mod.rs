//! How the ranks of a job find each other.

mod identity;
mod launcher;
mod meeting;
mod wire;

pub use identity::{Identity, JobId, Tombstone};
pub use launcher::Launcher;
pub use meeting::Meeting;
pub use wire::{MAX_MESSAGE, Message};
