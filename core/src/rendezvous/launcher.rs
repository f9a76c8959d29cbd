//! Reads a rank's identity from what its launcher put in the environment.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, fs};

use super::{Identity, JobId};
use crate::{Error, Result};

/// A program that starts ranks, described by the variables that it sets.
#[derive(Debug)]
pub struct Launcher {
    /// What people call it.
    pub name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// The number of ranks on this host.
    local_size: &'static str,
    /// Variables that together tell this job from others. With none set, the launcher's pid does.
    job: &'static [&'static str],
}

/// Innermost first, in the order in which launchers usually nest.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: "symcoll run",
        rank: "SYMCOLL_RANK",
        size: "SYMCOLL_SIZE",
        local_size: "SYMCOLL_SIZE",
        job: &["SYMCOLL_JOB"],
    },
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: "LOCAL_WORLD_SIZE",
        // The run id may be the text "none", but only one job at a time holds the store's port.
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"],
    },
    Launcher {
        name: "Hydra",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: "MPI_LOCALNRANKS",
        job: &[],
    },
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        // A batch script has a SLURM_PROCID too, but only a step has this.
        size: "SLURM_STEP_NUM_TASKS",
        // Text such as "2(x3)" where there are several nodes.
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Launcher {
    /// The launcher nearest to this process, if one started it.
    pub fn detect() -> Option<&'static Self> {
        let present = |launcher: &&Self| var(launcher.rank).and(var(launcher.size)).is_some();
        LAUNCHERS.iter().filter(present).min_by_key(|launcher| launcher.ancestor().depth)
    }

    /// This process's identity: from its launcher, or else as the only rank of a new job.
    pub fn identity() -> Result<Identity> {
        static ROUNDS: AtomicU64 = AtomicU64::new(0);
        let Some(launcher) = Self::detect() else {
            return Identity::new(JobId::random()?, 0, 1);
        };
        let (rank, size) = (number(launcher.rank)?, number(launcher.size)?);
        if let Some(local) = var(launcher.local_size).filter(|local| local.parse() != Ok(size)) {
            return Err(Error::Startup(format!(
                "the job spans several hosts ({}={local}, {}={size}), and symcoll runs on one",
                launcher.local_size, launcher.size
            )));
        }
        let mut identity = Identity::new(launcher.job_id(), rank, size).map_err(|error| {
            Error::Setting(format!("{}={rank}, {}={size}: {error}", launcher.rank, launcher.size))
        })?;
        identity.round = ROUNDS.fetch_add(1, Relaxed);
        Ok(identity)
    }

    fn job_id(&self) -> JobId {
        let parts: Vec<_> = self.job.iter().copied().filter_map(var).collect();
        if parts.is_empty() {
            return format!("{} {}", self.name, self.ancestor().pid).into();
        }
        parts.join(" ").into()
    }

    /// The nearest ancestor that does not share this rank's variables, past any wrapper scripts.
    fn ancestor(&self) -> Ancestor {
        let ours: Vec<_> = [self.rank, self.size]
            .iter()
            .chain(self.job)
            .filter_map(|name| Some(format!("{name}={}", env::var(name).ok()?)))
            .collect();
        let shares = |pid: u32| {
            let environ = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            ours.iter().all(|entry| environ.split(|&byte| byte == 0).any(|e| e == entry.as_bytes()))
        };
        let mut ancestor = Ancestor { pid: std::os::unix::process::parent_id(), depth: 0 };
        while shares(ancestor.pid)
            && let Some(pid) = parent_of(ancestor.pid)
        {
            ancestor = Ancestor { pid, depth: ancestor.depth + 1 };
        }
        ancestor
    }
}

struct Ancestor {
    pid: u32,
    depth: usize,
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

fn var(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn number(name: &str) -> Result<usize> {
    let text = var(name).unwrap_or_default();
    text.parse().map_err(|_| Error::Setting(format!("{name}={text:?}: expected a whole number")))
}
