//! The words through which ranks synchronise. Each is valid when zeroed, and the loom tests model
//! it.

mod cursor;
mod entry;

pub use cursor::Cursor;
pub use entry::{Descriptor, Entry};
