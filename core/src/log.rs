//! The library's log. Messages go to the program's logger through the `log` crate, with the target
//! `symcoll`, or to standard error if the program has none. The library never installs a logger.

use std::fmt::Arguments;
use std::io::Write;

/// How much a rank logs. A program's logger may filter further.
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

/// Logs a warning. Check `Settings::log` first.
#[cold]
pub fn line(rank: usize, message: Arguments) {
    emit(log::Level::Warn, rank, message);
}

/// Logs a debug message. Check `Settings::log` first.
#[cold]
pub fn debug(rank: usize, message: Arguments) {
    emit(log::Level::Debug, rank, message);
}

/// Logs an error after which the process or its device stops. It always goes to standard error too,
/// as a logger may filter it out.
#[cold]
pub fn fatal(rank: usize, message: Arguments) {
    emit(log::Level::Error, rank, message);
    log::logger().flush();
}

fn emit(level: log::Level, rank: usize, message: Arguments) {
    // The `log` crate's maximum level is `Off` until a program installs a logger.
    if log::max_level() == log::LevelFilter::Off || level == log::Level::Error {
        // One write keeps ranks' lines from interleaving. A closed stderr must not fail a
        // collective.
        let _ = std::io::stderr().write_all(format!("symcoll rank {rank}: {message}\n").as_bytes());
    }
    log::log!(target: "symcoll", level, "rank {rank}: {message}");
}
