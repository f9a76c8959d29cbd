//! The words through which ranks synchronise. Each is valid when zeroed, and modelled with loom.

mod cursor;
mod entry;

pub use cursor::Cursor;
pub use entry::{Descriptor, Entry};
