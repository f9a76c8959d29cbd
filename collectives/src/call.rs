//! A collective's arguments, checked once for every backend.

use std::ops::Range;

use symcoll_core::executor::{Buffers, Extents};
use symcoll_core::{CallKind, DType, ElementType, Error, Op, Result, Signature};

/// A collective, with every argument but its buffers. Counts are in elements, one for each rank.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is described at the method of `Team` with its name")]
pub enum Collective<'a> {
    Barrier,
    Allreduce(Op),
    Broadcast { root: usize },
    Alltoall,
    Alltoallv { send: &'a [usize], receive: &'a [usize] },
    Allgather,
    Allgatherv(&'a [usize]),
    ReduceScatter(Op),
    ReduceScatterv(Op, &'a [usize]),
    Reduce { op: Op, root: usize },
    Gather { root: usize },
    Scatter { root: usize },
    Scan(Op),
}

impl<'a> Collective<'a> {
    /// The collective of this `kind`, which takes from the other arguments only those that it has.
    /// `send` and `receive` are this rank's counts to and from each rank.
    pub fn of(
        kind: CallKind,
        op: Op,
        root: usize,
        send: &'a [usize],
        receive: &'a [usize],
    ) -> Self {
        match kind {
            CallKind::Allreduce => Self::Allreduce(op),
            CallKind::Broadcast => Self::Broadcast { root },
            CallKind::Alltoall => Self::Alltoall,
            CallKind::Alltoallv => Self::Alltoallv { send, receive },
            CallKind::Allgather => Self::Allgather,
            CallKind::Allgatherv => Self::Allgatherv(receive),
            CallKind::ReduceScatter => Self::ReduceScatter(op),
            CallKind::ReduceScatterv => Self::ReduceScatterv(op, send),
            CallKind::Reduce => Self::Reduce { op, root },
            CallKind::Gather => Self::Gather { root },
            CallKind::Scatter => Self::Scatter { root },
            CallKind::Scan => Self::Scan(op),
            _ => Self::Barrier,
        }
    }
    /// Which collective this is.
    #[inline]
    pub fn kind(&self) -> CallKind {
        match self {
            Self::Barrier => CallKind::Barrier,
            Self::Allreduce(_) => CallKind::Allreduce,
            Self::Broadcast { .. } => CallKind::Broadcast,
            Self::Alltoall => CallKind::Alltoall,
            Self::Alltoallv { .. } => CallKind::Alltoallv,
            Self::Allgather => CallKind::Allgather,
            Self::Allgatherv(_) => CallKind::Allgatherv,
            Self::ReduceScatter(_) => CallKind::ReduceScatter,
            Self::ReduceScatterv(..) => CallKind::ReduceScatterv,
            Self::Reduce { .. } => CallKind::Reduce,
            Self::Gather { .. } => CallKind::Gather,
            Self::Scatter { .. } => CallKind::Scatter,
            Self::Scan(_) => CallKind::Scan,
        }
    }

    /// Its operator, if it reduces.
    #[inline]
    pub fn op(&self) -> Option<Op> {
        match *self {
            Self::Allreduce(op)
            | Self::ReduceScatter(op)
            | Self::ReduceScatterv(op, _)
            | Self::Reduce { op, .. }
            | Self::Scan(op) => Some(op),
            _ => None,
        }
    }

    /// Its root, if it has one.
    #[inline]
    pub fn root(&self) -> Option<usize> {
        match *self {
            Self::Broadcast { root }
            | Self::Reduce { root, .. }
            | Self::Gather { root }
            | Self::Scatter { root } => Some(root),
            _ => None,
        }
    }

    /// What it needs of `rank`, if it has `count` elements, or blocks of that many.
    #[doc(hidden)]
    #[inline(always)]
    pub fn needs(self, count: usize, rank: usize, size: usize) -> Result<Needs> {
        let (kind, is_root) = (self.kind(), self.root().is_none_or(|root| root == rank));
        let total = |counts: &[usize]| {
            if counts.len() != size || rank >= size {
                let given = counts.len();
                return Err(Error::invalid(format_args!(
                    "{kind}: a team of {size} needs {size} counts, not {given}"
                )));
            }
            let total = counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count));
            total.ok_or_else(|| Error::invalid(format_args!("{kind}: the counts overflow")))
        };
        let needs = |count, input, output, inner| Ok(Needs { count, input, output, inner });
        let (own, all) = (Some(count), is_root.then_some(count.saturating_mul(size)));
        let inner = if is_root { count.saturating_mul(rank) } else { 0 };
        match self {
            Self::Barrier => needs(0, None, None, 0),
            Self::Allreduce(_) | Self::Scan(_) | Self::Reduce { .. } => {
                needs(count, own, own.filter(|_| is_root), 0)
            }
            Self::Broadcast { .. } => needs(count, own.filter(|_| is_root), own, 0),
            Self::Alltoall => needs(count, all, all, 0),
            Self::Alltoallv { send, receive } => {
                needs(0, Some(total(send)?), Some(total(receive)?), 0)
            }
            Self::Allgather | Self::Gather { .. } => needs(count, own, all, inner),
            Self::ReduceScatter(_) | Self::Scatter { .. } => needs(count, all, own, inner),
            Self::Allgatherv(counts) => {
                let whole = total(counts)?;
                needs(whole, Some(counts[rank]), Some(whole), counts[..rank].iter().sum())
            }
            Self::ReduceScatterv(_, counts) => {
                let whole = total(counts)?;
                needs(whole, Some(whole), Some(counts[rank]), counts[..rank].iter().sum())
            }
        }
    }
}

/// The sizes of the caller's buffers, in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Lengths {
    /// Of the input and of the output.
    Apart(usize, usize),
    /// Of the one buffer that serves as both.
    InPlace(usize),
}

impl From<&Buffers<'_>> for Lengths {
    #[inline]
    fn from(buffers: &Buffers) -> Self {
        match buffers {
            Buffers::Apart(input, output) => Self::Apart(input.len(), output.len()),
            Buffers::InPlace(buffer) => Self::InPlace(buffer.len()),
        }
    }
}

/// A collective whose arguments are right for one rank.
#[derive(Clone, Debug)]
pub struct Call<'a> {
    /// What to do.
    pub collective: Collective<'a>,
    /// The type of the elements.
    pub dtype: DType,
    /// What the other ranks must be doing too.
    pub signature: Signature,
    /// The bytes that this rank reads and writes.
    pub extents: Extents,
    /// Whether the input and the output are one buffer.
    pub in_place: bool,
    /// Bytes in the buffer, or in one rank's block of it. For uneven blocks, their mean.
    pub bytes: usize,
}

/// What a collective needs of one rank's buffers, in elements.
pub struct Needs {
    count: usize,
    /// The input's length, unless it is ignored.
    pub input: Option<usize>,
    /// The output's length, unless it is ignored.
    pub output: Option<usize>,
    /// In place, where the shorter of the two starts within the longer.
    pub inner: usize,
}

impl<'a> Call<'a> {
    /// Its type and operator, if it reduces.
    #[inline(always)]
    pub fn reduction(&self) -> Option<(DType, Op)> {
        self.collective.op().map(|op| (self.dtype, op))
    }

    /// Checks the arguments of `rank`, in a team of `size`.
    #[inline(always)]
    pub fn new(
        collective: Collective<'a>,
        element: impl Into<ElementType>,
        lengths: Lengths,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let (kind, element @ ElementType { dtype, .. }) = (collective.kind(), element.into());
        let mut signature = Signature::new(kind);
        if let Some(op) = collective.op() {
            op.check(dtype)?;
            signature = signature.op(op);
        }
        if let Some(root) = collective.root() {
            if root >= size {
                return Err(Error::invalid(format_args!(
                    "{kind}: there is no root {root} in a team of {size}"
                )));
            }
            signature = signature.root(root);
        }
        if let Collective::Allgatherv(counts) | Collective::ReduceScatterv(_, counts) = collective {
            signature = signature.list(counts);
        }
        let needs = Needs::of(collective, dtype, lengths, rank, size)?;
        if kind != CallKind::Barrier {
            signature = signature.dtype(element).count(needs.count);
        }
        let shift = dtype.size().trailing_zeros();
        let is_uneven = matches!(kind, CallKind::Allgatherv | CallKind::ReduceScatterv);
        Ok(Self {
            collective,
            dtype,
            signature,
            extents: needs.extents(kind, dtype, lengths, size)?,
            in_place: matches!(lengths, Lengths::InPlace(_)),
            bytes: if is_uneven { needs.count.div_ceil(size) } else { needs.count } << shift,
        })
    }
}

impl Needs {
    #[inline(always)]
    fn of(
        collective: Collective,
        dtype: DType,
        lengths: Lengths,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let kind = collective.kind();
        let shift = dtype.size().trailing_zeros();
        let (input, output, in_place) = match lengths {
            Lengths::Apart(input, output) => (input >> shift, output >> shift, false),
            Lengths::InPlace(both) => (both >> shift, both >> shift, true),
        };
        let is_root = collective.root().is_none_or(|root| root == rank);
        let block_of = |whole: usize| match whole.is_multiple_of(size) {
            true => Ok(whole / size),
            false => Err(Error::invalid(format_args!(
                "{kind}: {whole} elements do not divide evenly among {size} ranks"
            ))),
        };
        if let Collective::Alltoallv { send, receive } = collective
            && in_place
            && send != receive
        {
            return Err(Error::invalid(format_args!(
                "{kind}: in place, a rank must send and receive the same counts"
            )));
        }
        let count = match collective {
            Collective::Alltoall => block_of(input)?,
            Collective::Allgather
            | Collective::Gather { .. }
            | Collective::ReduceScatter(_)
            | Collective::Scatter { .. }
                if in_place && is_root =>
            {
                block_of(input)?
            }
            Collective::Broadcast { .. }
            | Collective::ReduceScatter(_)
            | Collective::Scatter { .. } => output,
            _ => input,
        };
        collective.needs(count, rank, size)
    }

    #[inline(always)]
    fn extents(
        &self,
        kind: CallKind,
        dtype: DType,
        lengths: Lengths,
        size: usize,
    ) -> Result<Extents> {
        let fit = |name: &str, needed: Option<usize>, bytes: usize| match needed {
            Some(needed) if needed.checked_mul(dtype.size()) != Some(bytes) => {
                Err(Error::invalid(format_args!(
                    "{kind}: the {name} holds {} x {dtype}, but in a team of {size} it must hold {needed}",
                    bytes as f64 / dtype.size() as f64
                )))
            }
            Some(_) => Ok(0..bytes),
            None => Ok(0..0),
        };
        match lengths {
            Lengths::Apart(input, output) => Ok(Extents {
                input: fit("input", self.input, input)?,
                output: fit("output", self.output, output)?,
            }),
            Lengths::InPlace(both) => {
                let longer = self.input.max(self.output);
                fit("buffer", longer, both)?;
                let within = |part: Option<usize>| -> Range<usize> {
                    let start = if part == longer { 0 } else { self.inner };
                    start * dtype.size()..(start + part.unwrap_or(0)) * dtype.size()
                };
                Ok(Extents { input: within(self.input), output: within(self.output) })
            }
        }
    }
}
