//! Records which members have dropped one part of a block. The record lies at the end of that part.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use symcoll_core::limits::MAX_RANKS;

/// What `count` holds once the last member has freed the pages.
const FREED: u64 = u64::MAX;

#[repr(C, align(64))]
pub struct ReferenceCount {
    /// The number of members that have dropped the part. Adding to it is a member's last access,
    /// unless that member is the last one and frees the pages.
    count: AtomicU64,
    /// A bit for each member, set before it adds to `count`.
    members: [AtomicU64; MAX_RANKS / 64],
}

impl ReferenceCount {
    /// Records the drop of `member`. The last of all `members` calls `free`.
    pub fn add(&self, member: usize, members: usize, free: impl FnOnce()) {
        self.members[member / 64].fetch_or(1 << (member % 64), SeqCst);
        if self.count.fetch_add(1, SeqCst) + 1 == members as u64 {
            free();
            self.count.store(FREED, SeqCst);
        }
    }

    /// Whether no member will touch the part again, each having dropped it or ended.
    pub fn is_complete(&self, members: usize, has_ended: impl Fn(usize) -> bool) -> bool {
        let mut dropped = 0;
        for member in 0..members {
            let has_ended = has_ended(member);
            match self.members[member / 64].load(SeqCst) >> (member % 64) & 1 {
                0 if !has_ended => return false,
                bit => dropped += bit,
            }
        }
        self.count.load(SeqCst) == if dropped == members as u64 { FREED } else { dropped }
    }
}
