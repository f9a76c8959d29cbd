//! A member's state in a team, where the other members on its host can see it.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use symcoll_core::limits::MAX_RANKS;

use crate::Doorbell;

/// The start of a member's memory.
#[repr(C)]
pub struct Member {
    /// Zero, or one more than the local rank whose `failure` is the team's first. Only local rank
    /// 0's copy of this field is used.
    pub first_error: AtomicU32,
    /// Which of [`Member::RETIRED`] and the other flags it has raised.
    pub flags: AtomicU32,
    /// Its answer in a shrink: zero for none yet, the offset of its part of the new team, or
    /// [`Member::EVICTED`].
    pub successor: AtomicU64,
    /// Rung whenever this member signals.
    pub doorbell: Doorbell,
    /// The failure that this member found, encoded.
    pub failure: [AtomicU8; 1920],
    /// The latest call in which it began to write its peers' outputs. Peers read this only after a
    /// failure, so the line stays in this member's cache.
    pub direct_call: AtomicU64,
    /// In a slow collective, the ranks that it is waiting for, a bit each.
    pub awaited: [AtomicU64; MAX_RANKS / 64],
    /// When it last wrote `awaited`, in milliseconds since 1970, or zero if it is not waiting.
    pub awaited_at: AtomicU64,
}

impl Member {
    /// It will make no more collective calls.
    pub const RETIRED: u32 = 1;
    /// It will do nothing more on this team.
    pub const LEFT: u32 = 2;
    /// It dropped the team in a panic.
    pub const PANICKED: u32 = 4;
    /// It has seen the team's failure, and neither touches a peer's buffer nor trusts a peer's
    /// signal again.
    pub const HALTED: u32 = 8;

    /// It left by closing the team.
    pub const CLOSED: u32 = 16;

    /// The host thread of its device has seen the team's failure.
    pub const ACKNOWLEDGED: u32 = 32;

    /// In place of an offset: it will not be in the new team.
    pub const EVICTED: u64 = u64::MAX;
}
