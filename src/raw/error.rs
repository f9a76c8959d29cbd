//! Argument errors that cost nothing on the path where they do not occur.

use std::fmt;

use crate::Error;

/// An [`Error::Invalid`] whose variant the optimiser can see. When a function that is not inlined
/// returns the whole `Error`, the optimiser cannot tell `Err(error)` from `Ok`, and keeps the success
/// value in memory too. That makes a small put a third slower.
///
/// Hot callers format `{ value }` instead of `value`, so that only the error path takes an address.
#[inline(always)]
pub fn invalid(message: fmt::Arguments) -> Error {
    #[cold]
    #[inline(never)]
    fn format(message: fmt::Arguments) -> String {
        fmt::format(message)
    }
    Error::Invalid(format(message))
}
