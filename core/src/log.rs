//! The few lines that the library writes to standard error.

use std::fmt::Arguments;
use std::io::Write;

/// How much a rank logs.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::EnumString,
    strum::Display,
    strum::VariantNames,
)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// Nothing.
    Off,
    /// Waits that look stuck.
    Warn,
    /// Also the algorithm of every collective.
    Debug,
}

/// Writes one line in one system call, so that ranks' lines do not interleave.
#[cold]
pub fn line(rank: usize, message: Arguments) {
    // A closed stderr is no reason to fail a collective.
    let _ = std::io::stderr().write_all(format!("symcoll rank {rank}: {message}\n").as_bytes());
}
