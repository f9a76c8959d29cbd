//! A backend's access to the memory of a team's members on this host.

use std::io;
use std::ops::Range;

use super::Region;
use crate::Group;

impl Group {
    /// The memory that a member keeps for the team. It starts with a [`Member`](crate::Member), and
    /// the backend lays out the rest.
    ///
    /// # Safety
    ///
    /// Peers act on what they find there, so every member must follow the same protocol in it.
    #[inline(always)]
    pub unsafe fn control(&self, local_rank: usize) -> Region<'_> {
        self.block.region(local_rank)
    }

    /// The bytes at `range` in a member's heap, which are mapped now if they were not.
    ///
    /// # Safety
    ///
    /// The member must have lent these bytes for the access, and for as long as it takes.
    #[inline]
    pub unsafe fn lent(&self, local_rank: usize, range: Range<usize>) -> io::Result<Region<'_>> {
        self.job.heap.region(self.host_rank(local_rank), range)
    }

    /// Makes the pages under `region` private, so that no peer that is still in a failed call on
    /// this team can write them.
    pub fn detach(&self, region: Region) -> io::Result<()> {
        self.job.heap.detach(region.source(), self.block.offset(self.local_rank()))
    }
}
