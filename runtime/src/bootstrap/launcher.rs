//! Reads a rank's identity from what its launcher put in the environment.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs};

use super::venue::first_in_list;
use super::{Identity, JobId, Venue};
use symcoll_core::{Error, Result, Settings, Transport};

const RENDEZVOUS: &str = "SYMCOLL_RENDEZVOUS";

/// A program that starts ranks, described by the variables that it sets.
#[derive(Debug)]
pub struct Launcher {
    /// Its name, for messages.
    pub name: &'static str,
    /// The variable with this process's rank.
    rank: &'static str,
    /// The variable with the size of the world.
    size: &'static str,
    /// The variable with the number of ranks on this host.
    local_size: &'static str,
    /// Variables that together tell this job from others. With none set, the launcher's pid does.
    job: &'static [&'static str],
    /// How many of those, from the first, are the same on every host.
    job_wide: usize,
    /// The variable that names rank 0's host, or a list that starts with it.
    first_host: Option<&'static str>,
}

/// In the order in which launchers usually nest, innermost first. The order breaks ties in `detect`.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: "symcoll run",
        rank: "SYMCOLL_RANK",
        size: "SYMCOLL_SIZE",
        local_size: "SYMCOLL_SIZE",
        job: &["SYMCOLL_JOB"],
        job_wide: 1,
        first_host: None,
    },
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: "LOCAL_WORLD_SIZE",
        // The run id may be the text "none", but only one job at a time holds the store's port.
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
        // The restart count differs on a node that joined late.
        job_wide: 3,
        first_host: Some("MASTER_ADDR"),
    },
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"],
        job_wide: 1,
        first_host: None,
    },
    Launcher {
        name: "Hydra",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: "MPI_LOCALNRANKS",
        job: &[],
        job_wide: 0,
        first_host: None,
    },
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        // A batch script has a SLURM_PROCID too, but only a step has this.
        size: "SLURM_STEP_NUM_TASKS",
        // Text such as "2(x3)" where there are several nodes.
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        job_wide: 2,
        first_host: Some("SLURM_STEP_NODELIST"),
    },
];

/// The rank variables of launchers that symcoll cannot start a job from, each with the variables that
/// may hold that job's size.
const RANK_HINTS: [(&str, &[&str]); 9] = [
    ("PMIX_RANK", &["PMIX_SIZE", "OMPI_APP_CTX_NUM_PROCS"]),
    ("PMI_RANK", &["PMI_SIZE"]),
    ("PMI_ID", &["PMI_SIZE"]),
    ("PALS_RANKID", &["PMI_SIZE"]),
    ("ALPS_APP_PE", &["PMI_SIZE"]),
    ("FLUX_TASK_RANK", &["FLUX_JOB_SIZE"]),
    ("JSM_NAMESPACE_RANK", &["JSM_NAMESPACE_SIZE"]),
    ("MV2_COMM_WORLD_RANK", &["MV2_COMM_WORLD_SIZE"]),
    ("HOROVOD_RANK", &["HOROVOD_SIZE"]),
];

/// Refuses to start a world of one rank if the environment shows that there are other ranks, because
/// every collective would then succeed on this rank's data alone. `known` is a recognised launcher
/// that gives a size of 1. It is believed, unless the other launcher is a nearer ancestor.
fn refuse_unknown_launcher(known: Option<&Launcher>) -> Result<()> {
    let is_single = |sizes: &[&str]| sizes.iter().any(|size| number(size) == Ok(1));
    let ranks = RANK_HINTS.iter().filter(|(rank, sizes)| var(rank).is_some() && !is_single(sizes));
    // A lone process may have these too. Only a rank of 1 or more, or a size of 2 or more, shows others.
    let counts = LAUNCHERS.iter().flat_map(|launcher| [(launcher.rank, 1), (launcher.size, 2)]);
    let counts = counts.chain([("LOCAL_RANK", 1), ("LOCAL_WORLD_SIZE", 2)]);
    let counts = counts.filter(|(name, least)| number(name).is_ok_and(|n| n >= *least));
    let mut hints = ranks.map(|hint| hint.0).chain(counts.map(|hint| hint.0));
    let is_nearest = |hint: &&str| {
        known.is_none_or(|known| Ancestor::without(&[hint]).depth < known.ancestor().depth)
    };
    let Some(hint) = hints.find(is_nearest) else { return Ok(()) };
    Err(Error::Setting(format!(
        "{hint}={} shows a launcher whose job symcoll cannot read. Set SYMCOLL_RANK, SYMCOLL_SIZE \
         and SYMCOLL_JOB (one random text for all ranks), and across hosts {RENDEZVOUS}. To run \
         alone, set SYMCOLL_RANK=0 and SYMCOLL_SIZE=1",
        var(hint).unwrap_or_default()
    )))
}

impl Launcher {
    /// The launcher nearest to this process, if one started it.
    pub fn detect() -> Option<&'static Self> {
        let present = |launcher: &&Self| var(launcher.rank).and(var(launcher.size)).is_some();
        // `srun --mpi=pmi2` sets Hydra's variables too, except MPI_LOCALNRANKS.
        let is_slurm = var("SLURM_STEP_NUM_TASKS").is_some() && var("MPI_LOCALNRANKS").is_none();
        let candidates =
            LAUNCHERS.iter().filter(|launcher| !(is_slurm && launcher.name == "Hydra"));
        candidates.filter(present).min_by_key(|launcher| launcher.ancestor().depth)
    }

    /// This process's identity: from its launcher, or else as the only rank of a new job.
    pub fn identity() -> Result<Identity> {
        static WORLDS: AtomicU64 = AtomicU64::new(0);
        let Some(launcher) = Self::detect() else {
            refuse_unknown_launcher(None)?;
            return Identity::new(JobId::random()?, 0, 1);
        };
        let (rank, size) = (number(launcher.rank)?, number(launcher.size)?);
        if size == 1 && launcher.rank != "SYMCOLL_RANK" {
            refuse_unknown_launcher(Some(launcher))?;
        }
        let mut venue = launcher.venue(size)?;
        // SYMCOLL_JOB is a secret already. Anyone on the network could guess another launcher's id.
        let is_secret = launcher.job == ["SYMCOLL_JOB"] && var("SYMCOLL_JOB").is_some();
        let job = match &mut venue {
            Some(venue) if !is_secret => {
                let label = launcher.label(venue)?;
                JobId::with_secret(venue.label.insert(label))?
            }
            _ => launcher.job_id(),
        };
        let identity = Identity::new(job, rank, size).map_err(|error| {
            Error::Setting(format!("{}={rank}, {}={size}: {error}", launcher.rank, launcher.size))
        })?;
        Ok(Identity { instance: WORLDS.fetch_add(1, Relaxed).into(), venue, ..identity })
    }

    /// Where rank 0 listens, or `None` if the job is known to need no network.
    fn venue(&self, size: usize) -> Result<Option<Venue>> {
        if let Some(text) = var(RENDEZVOUS) {
            let malformed = |error| Error::Setting(format!("{RENDEZVOUS}: {error}"));
            return text.parse().map(Some).map_err(malformed);
        }
        let host = self.first_host.and_then(var).map(|list| first_in_list(&list));
        // Someone who sets torchrun's variables by hand often leaves the local size out.
        let is_local = |host: &String| ["localhost", "127.0.0.1", "::1"].contains(&host.as_str());
        let spans = match var(self.local_size) {
            Some(local) => local.parse() != Ok(size),
            None => size > 1 && !host.iter().all(is_local),
        };
        if spans && host.as_deref() == Some("localhost") {
            return Err(Error::Startup(format!(
                "the job spans hosts, so rank 0 cannot be at localhost: set {RENDEZVOUS} to its HOST:PORT"
            )));
        }
        let is_forced = size > 1 && Settings::from_env()?.transport == Transport::Fabric;
        let host = if spans { host } else { Some("127.0.0.1".into()) };
        Ok((spans || is_forced).then(|| Venue { host, ..Venue::default() }))
    }

    /// The job's public name: the same on every host, and different for each of the user's jobs.
    fn label(&self, venue: &Venue) -> Result<String> {
        let mut parts = Vec::from_iter(self.job[..self.job_wide].iter().copied().filter_map(var));
        // Hydra sets no job variable, but all of a job's proxies have the same `--control-port`.
        let path = format!("/proc/{}/cmdline", self.ancestor().pid);
        let command = fs::read_to_string(path).unwrap_or_default();
        let mut words = command.split('\0').skip_while(|&word| word != "--control-port");
        parts.extend(words.nth(1).map(String::from));
        if parts.is_empty() && venue.host.is_none() {
            return Err(Error::Startup(format!(
                "the job spans hosts, and {} does not say where rank 0 is: set {RENDEZVOUS} to its HOST:PORT",
                self.name
            )));
        }
        Ok(parts.join(" "))
    }

    /// An id that tells the job from the others on this host.
    fn job_id(&self) -> JobId {
        let parts: Vec<_> = self.job.iter().copied().filter_map(var).collect();
        if parts.is_empty() {
            return format!("{} {}", self.name, self.ancestor().pid).into();
        }
        parts.join(" ").into()
    }

    /// The launcher's own process.
    fn ancestor(&self) -> Ancestor {
        Ancestor::without(&[&[self.rank, self.size], self.job].concat())
    }
}

/// A process above this one in the process tree.
struct Ancestor {
    pid: u32,
    /// 0 for the parent.
    depth: usize,
}

impl Ancestor {
    /// The nearest ancestor that lacks this process's values of `variables`, and so is the process
    /// that set them. Wrapper scripts in between have inherited them.
    fn without(variables: &[&str]) -> Self {
        let entry = |name: &&str| Some(format!("{name}={}", env::var(name).ok()?));
        let ours = Vec::from_iter(variables.iter().filter_map(entry));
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
