//! How the ranks of a job find each other.

mod identity;
mod launcher;
mod meeting;
mod patience;
mod venue;
mod wire;

pub use identity::{Beacon, Identity, JobId};
pub use launcher::Launcher;
pub use meeting::Meeting;
pub use patience::{Patience, TICK};
pub use venue::{Venue, folder};
pub use wire::{MAX_MESSAGE, Message};
