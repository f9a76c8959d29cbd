//! The words through which ranks synchronise. Each is valid when zeroed, and modelled with loom.

mod cursor;
mod doorbell;
mod entry;

pub use cursor::Cursor;
pub use doorbell::Doorbell;
pub use entry::{Entry, Offer};
