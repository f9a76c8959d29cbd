//! Memory that other processes write. `docs/architecture.md` has the argument for its soundness.

mod block;
mod file;
mod fork;
mod heap;
mod mapping;
mod mover;
mod region;
mod releases;

pub use block::{Block, Exclusive};
pub use file::SharedFile;
pub use heap::{Heap, Reservation};
pub use mapping::Mapping;
pub use mover::{Lines, Mover, Muscle};
pub use region::Region;
pub use releases::Releases;
