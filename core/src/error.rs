//! Errors: what happened, to whom, and in which call.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Unmet;

/// The result of a symcoll call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call did not succeed.
#[derive(Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong, or past a limit. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// An environment variable is malformed.
    #[error("{0}")]
    Setting(String),
    /// The ranks could not meet.
    #[error("start-up failed: {0}")]
    Startup(String),
    /// Memory or descriptors ran out. After a collective allocation, every rank gets this error
    /// and the team still works.
    #[error("{0}")]
    Exhausted(String),
    /// A device or its library is missing, or one of its calls failed.
    #[error("{0}")]
    Device(String),
    /// The caller is a forked child of the rank, not the rank.
    #[error("this process is a forked child, and cannot use its parent's team")]
    Forked,
    /// The team has failed. Every later call on it, on every member, gives the same error.
    #[error(transparent)]
    Team(Box<Failure>),
}

impl Error {
    /// An [`Error::Invalid`] that is formatted out of line. The variant is built inline, so that
    /// the optimiser can tell the error from `Ok` and keep a hot caller's result in registers.
    #[inline(always)]
    pub fn invalid(message: fmt::Arguments) -> Self {
        #[cold]
        #[inline(never)]
        fn format(message: fmt::Arguments) -> String {
            fmt::format(message)
        }
        Self::Invalid(format(message))
    }

    /// Why the team failed, if it did.
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Team(failure) => Some(&failure.cause),
            _ => None,
        }
    }
}

// `main` and `unwrap` print an error through Debug, and the message is what people need.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Display::fmt(self, f)
    }
}

/// The first thing that went wrong on a team.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{call}{} on team \"{team}\": {cause}", sequence.map(|n| format!(" #{n}")).unwrap_or_default())]
pub struct Failure {
    /// The call in which it was noticed.
    pub call: String,
    /// That call's place among the team's collectives, counted from 1. Other calls have none.
    pub sequence: Option<u64>,
    /// The team's name.
    pub team: String,
    /// What happened.
    pub cause: Cause,
}

/// What made a team fail. Ranks are numbered within that team.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages explain the fields")]
pub enum Cause {
    /// A rank was killed, panicked, or exited without closing or with a failing status.
    #[error("rank {rank} (pid {pid}) died")]
    Died { rank: usize, pid: u32 },
    /// Ranks that the call needs have closed or dropped the team.
    #[error("{} left the team without making the matching call", RankList(ranks))]
    Left { ranks: Vec<usize> },
    /// A rank has gone without saying that it had sent all it meant to.
    #[error("rank {rank} ended without calling close, and this wait may have been for it")]
    Unclosed { rank: usize },
    /// A wait outlasted the timeout. It was for the ranks `awaited`, or for a signal that is
    /// `unmet`.
    #[error(
        "rank {rank} gave up after waiting {} for {} (the timeout is set by {set_by})",
        humantime::format_duration(*after),
        unmet.map_or_else(|| RankList(awaited).to_string(), |unmet| unmet.to_string())
    )]
    Timeout {
        rank: usize,
        after: Duration,
        set_by: String,
        awaited: Vec<usize>,
        unmet: Option<Unmet>,
    },
    /// A shrink would have left out too many ranks that may still be running.
    #[error(
        "this rank is in contact with only {}, and {} may be going on without it: that takes a \
         majority, or the half with the lowest rank",
        RankList(reached),
        RankList(unreached)
    )]
    NoQuorum { reached: Vec<usize>, unreached: Vec<usize> },
    /// Two ranks made different calls.
    #[error("rank {} made {}, but rank {} made {}", ranks[0], calls[0], ranks[1], calls[1])]
    Mismatch { ranks: [usize; 2], calls: [String; 2] },
    /// A rank's host, or the link to it, has stopped answering.
    #[error("rank {rank} cannot be reached from rank {from}: its host or the link to it is down")]
    Unreachable { rank: usize, from: usize },
    /// A rank gave the team up.
    #[error("rank {rank} aborted: {reason}")]
    Aborted { rank: usize, reason: String },
    /// The interrupt check ended a rank's wait.
    #[error("rank {rank} was interrupted")]
    Interrupted { rank: usize },
}

impl Cause {
    /// The first mismatch in an alltoallv. Each pair is a sender and a receiver, each with its
    /// count for the block between them.
    pub fn of_counts(
        dtype: crate::DType,
        mut pairs: impl Iterator<Item = ((usize, usize), (usize, usize))>,
    ) -> Option<Self> {
        let ((from, count), (to, room)) = pairs.find(|(sent, expected)| sent.1 != expected.1)?;
        Some(Self::mismatch(
            (from, format_args!("alltoallv of {count} x {dtype} to rank {to}")),
            (to, format_args!("alltoallv of {room} x {dtype} from rank {from}")),
        ))
    }

    /// A mismatch between two ranks' calls, worded the same whichever of them finds it.
    pub fn mismatch(one: (usize, impl Display), other: (usize, impl Display)) -> Self {
        let mut sides = [(one.0, one.1.to_string()), (other.0, other.1.to_string())];
        sides.sort();
        Self::Mismatch { ranks: [sides[0].0, sides[1].0], calls: sides.map(|side| side.1) }
    }
}

/// Says that the team has failed. The team stores the cause, so the fast path returns none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Halted;

/// Prints "rank 2" or "ranks 1, 2, 5". An empty list stands for a wait on no rank in particular.
pub struct RankList<'a>(pub &'a [usize]);

impl Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const SHOWN: usize = 32;
        let shown: Vec<_> = self.0.iter().take(SHOWN).map(usize::to_string).collect();
        match self.0.len() {
            0 => write!(f, "any rank"),
            1 => write!(f, "rank {}", shown[0]),
            2..=SHOWN => write!(f, "ranks {}", shown.join(", ")),
            all => write!(f, "ranks {} and {} more", shown.join(", "), all - SHOWN),
        }
    }
}
