//! Making teams out of teams.

use std::sync::Arc;

use symcoll_core::{CallKind, Signature};
use symcoll_cpu::{Engine, Group};

use crate::{Error, Result, Team};

impl Team {
    /// Splits this team into one team for each `colour`, ordered by `key` and then by rank.
    ///
    /// ```
    /// # let world = symcoll::init()?;
    /// let same_parity = world.split(world.rank() % 2, 0)?;
    /// assert_eq!(same_parity.rank(), world.rank() / 2);
    /// # Ok::<(), symcoll::Error>(())
    /// ```
    pub fn split(&self, colour: usize, key: i64) -> Result<Team> {
        let signature = Signature::new(CallKind::Split);
        let choices = self.exchange(signature, &[colour, key as usize])?;
        let mut members =
            Vec::from_iter((0..self.size()).filter(|rank| choices[2 * rank] == colour));
        members.sort_by_key(|rank| choices[2 * rank + 1] as i64);
        let team = self.form(signature, &members)?;
        team.ok_or_else(|| Error::Invalid("a member took no part in a split".into()))
    }

    /// Lays the ranks out in rows of `width`, and returns this rank's row and its column.
    /// The last row may be short.
    pub fn split_2d(&self, width: usize) -> Result<(Team, Team)> {
        if width == 0 {
            return Err(self.refuse(Error::Invalid("split_2d: a row cannot have 0 ranks".into())));
        }
        self.exchange(Signature::new(CallKind::Split).list(&[width]), &[])?;
        Ok((self.split(self.rank() / width, 0)?, self.split(self.rank() % width, 0)?))
    }

    /// The team of `count` ranks, from `start` in steps of `stride`. The others get `None`.
    pub fn split_strided(&self, start: usize, stride: isize, count: usize) -> Result<Option<Team>> {
        let rank = |index: usize| start.checked_add_signed(stride.checked_mul(index as isize)?);
        // One more than the team holds is enough to be refused.
        match (0..count.min(self.size() + 1)).map(rank).collect::<Option<Vec<_>>>() {
            Some(ranks) => self.subteam(&ranks),
            None => Err(self.refuse(Error::Invalid(format!(
                "split_strided: {count} ranks from {start} in steps of {stride} run off the team"
            )))),
        }
    }

    /// The team of `ranks`, numbered in that order. Every member of this team passes the same
    /// list, and those that are not on it get `None`.
    pub fn subteam(&self, ranks: &[usize]) -> Result<Option<Team>> {
        let mut is_listed = vec![false; self.size()];
        for &rank in ranks {
            let problem = match is_listed
                .get_mut(rank)
                .map(|listed| std::mem::replace(listed, true))
            {
                Some(false) => continue,
                Some(true) => format!("subteam: rank {rank} is listed twice"),
                None => format!("subteam: there is no rank {rank} in a team of {}", self.size()),
            };
            return Err(self.refuse(Error::Invalid(problem)));
        }
        self.form(Signature::new(CallKind::Split).list(ranks), ranks)
    }

    /// After a failure, forms a working team of the members that call this, in their old order.
    ///
    /// It waits for each member until that one calls, dies, leaves, or outlasts the timeout. This
    /// team stays failed. Its buffers work on the new one; its windows can only be read locally.
    pub fn shrink(&self) -> Result<Team> {
        Ok(Team::new(Engine::new(self.group.shrink()?)))
    }

    fn form(&self, signature: Signature, members: &[usize]) -> Result<Option<Team>> {
        let job = self.group.job();
        let rank = members.iter().position(|&member| member == self.rank());
        let reservation = rank.map(|_| job.reserve_team(members.len())).transpose();
        let block = self.assemble(signature, members, reservation)?;
        Ok(block.zip(rank).map(|(block, rank)| {
            let name = match members {
                [first, second, .., last] if members.len() > 6 => {
                    format!("{}[{first}, {second}, ..., {last}]", self.name())
                }
                _ => format!("{}{members:?}", self.name()),
            };
            Team::new(Engine::new(Group::new(Arc::clone(job), block, rank, name)))
        }))
    }
}
