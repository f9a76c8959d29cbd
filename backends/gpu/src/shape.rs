//! Where each rank's blocks lie in the buffers of a collective.
//!
//! The executor records every collective as if its blocks were even, so this separates a call into
//! that even collective and the real sizes.

use std::ops::Range;

use symcoll_collectives::{Call, Collective};
use symcoll_core::executor::Area;
use symcoll_core::{CallKind, Cause, Op, Result};
use symcoll_device::Host;

pub(crate) struct Shape {
    /// The same collective with even blocks, and an operator that is valid on bytes.
    pub even: Collective<'static>,
    /// Bytes from each rank to each rank, or empty if all are `longest`.
    pub uneven: Vec<Vec<usize>>,
    /// Bytes in the longest block.
    pub longest: usize,
}

impl Shape {
    /// For an alltoallv, this exchanges the counts on the host.
    pub fn new(call: &Call, host: &dyn Host) -> Result<Self> {
        let (size, element) = (host.group().size(), call.dtype.size());
        let (kind, mut uneven) = match call.collective {
            Collective::Allgatherv(counts) => {
                (CallKind::Allgather, counts.iter().map(|&own| vec![own; size]).collect())
            }
            Collective::ReduceScatterv(_, counts) => {
                (CallKind::ReduceScatter, vec![counts.to_vec(); size])
            }
            Collective::Alltoallv { send, receive } => {
                (CallKind::Alltoall, all_counts(call, host, send, receive)?)
            }
            even => (even.kind(), Vec::new()),
        };
        uneven.iter_mut().flatten().for_each(|count| *count *= element);
        let even = Collective::of(kind, Op::Sum, call.collective.root().unwrap_or(0), &[], &[]);
        let longest = uneven.iter().flatten().copied().max().unwrap_or(call.bytes);
        Ok(Self { even, uneven, longest })
    }

    /// Bytes in the longest buffer of any rank, if every block were the longest.
    pub fn total(&self, size: usize) -> Result<usize> {
        let needs = self.even.needs(self.longest, self.even.root().unwrap_or(0), size)?;
        Ok(needs.input.max(needs.output).unwrap_or(0))
    }

    /// The bytes of block `index` in the input or output of `owner`.
    pub fn block(&self, owner: usize, area: Area, index: usize) -> Range<usize> {
        if self.uneven.is_empty() {
            return index * self.longest..(index + 1) * self.longest;
        }
        let length = |other: usize| {
            if area == Area::Input { self.uneven[owner][other] } else { self.uneven[other][owner] }
        };
        let start = (0..index).map(length).sum();
        start..start + length(index)
    }
}

/// Every rank's send counts in an alltoallv. The team fails unless they match the receive counts.
fn all_counts(
    call: &Call,
    host: &dyn Host,
    send: &[usize],
    receive: &[usize],
) -> Result<Vec<Vec<usize>>> {
    let (group, size) = (host.group(), send.len());
    let all = host.exchange(call.signature, &[send, receive].concat())?;
    let rows = Vec::from_iter(all.chunks(2 * size).map(|row| row.split_at(size)));
    let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
    let pairs = pairs.map(|(from, to)| ((from, rows[from].0[to]), (to, rows[to].1[from])));
    match Cause::of_counts(call.dtype, pairs) {
        Some(cause) => Err(group.error(group.fail("alltoallv".into(), cause))),
        None => Ok(rows.iter().map(|row| row.0.into()).collect()),
    }
}
