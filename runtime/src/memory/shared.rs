//! The types that may be laid over shared memory.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::Shared;
use super::reference_count::ReferenceCount;
use crate::Member;
use crate::process::ProcessEntry;

macro_rules! shared {
    ($($type:ty),*) => {$(
        // SAFETY: every field of these types is an atomic integer.
        unsafe impl Shared for $type {}
    )*};
}

shared!(AtomicU8, AtomicU16, AtomicU32, AtomicU64, Member, ProcessEntry, ReferenceCount);
