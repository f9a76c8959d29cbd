//! Limits past which a request is refused at once.

/// The most ranks in a job.
pub const MAX_RANKS: usize = 1024;

/// The most teams that one rank belongs to at a time.
pub const MAX_TEAMS: usize = 4096;

/// The largest symmetric allocation on one rank, in bytes.
pub const MAX_ALLOCATION: usize = 1 << 40;
