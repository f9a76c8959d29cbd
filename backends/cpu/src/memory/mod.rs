//! Memory that other processes write. `docs/architecture.md` has the argument for its soundness.

mod access;
mod block;
mod file;
mod fork;
mod heap;
mod mapping;
mod mover;
mod overlay;
mod region;
mod releases;
mod snapshot;
mod workbench;

pub use block::{Block, Exclusive};
pub use file::SharedFile;
pub use fork::{Unforked, generation as fork_generation, install_hooks as watch_forks};
pub use heap::{Heap, Reservation};
pub use mapping::Mapping;
pub use mover::{Lines, Mover, Muscle};
pub use overlay::Overlay;
pub use region::Region;
pub use releases::Releases;
pub use workbench::Workbench;
