//! A limit on waiting, together with the setting that it came from.

use std::borrow::Cow;
use std::time::Duration;

/// How long a wait may last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timeout {
    /// The limit.
    pub limit: Duration,
    /// What set it, so that an error can say what to change. It completes "the timeout is set by".
    pub source: Cow<'static, str>,
}

impl Timeout {
    /// `limit`, as set by `source`.
    pub fn new(limit: Duration, source: impl Into<Cow<'static, str>>) -> Self {
        Self { limit, source: source.into() }
    }
}
