//! Runs a test's ranks as processes, under a watchdog.
//!
//! A rank is this test binary, running only the current test. It gets as far as the test's
//! [`Launch::start`], runs the body given there, and exits.

use std::fs::File;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use symcoll::{JobId, Result};

use super::network::Network;

const WATCHDOG: Duration = Duration::from_secs(300);
const IS_RANK: &str = "TEST_IS_RANK";

/// A number from the environment.
pub fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// How to start some ranks.
#[derive(Clone)]
pub struct Launch {
    pub id: JobId,
    pub size: usize,
    /// The ranks to start, which need not be all.
    pub ranks: Vec<usize>,
    pub variables: Vec<(&'static str, String)>,
    /// A command that runs the rest of its arguments.
    pub wrapper: Vec<String>,
    /// Each rank's host, if they are to have hosts of their own.
    pub hosts: Vec<usize>,
}

impl Launch {
    pub fn new(size: usize) -> Self {
        let (variables, wrapper, hosts) = Default::default();
        Self {
            id: JobId::random().unwrap(),
            size,
            ranks: (0..size).collect(),
            variables,
            wrapper,
            hosts,
        }
    }

    /// Ranks that talk through libfabric 2 over loopback. `scripts/test` says where that is.
    pub fn on_fabric(size: usize) -> Self {
        Self::new(size).through_fabric()
    }

    pub fn through_fabric(self) -> Self {
        let folder = variable::<String>("LIBFABRIC_2").expect("LIBFABRIC_2 is not set");
        let others =
            variable::<String>("LD_LIBRARY_PATH").map_or(String::new(), |path| format!(":{path}"));
        self.set("SYMCOLL_TRANSPORT", "fabric").set("LD_LIBRARY_PATH", folder + &others)
    }

    /// Ranks on these hosts, with the system's libfabric. Only root can make them.
    pub fn on_hosts(hosts: &[usize]) -> Self {
        Self { hosts: hosts.into(), ..Self::new(hosts.len()) }
            .set("SYMCOLL_RENDEZVOUS", Network::address(hosts[0]) + ":7000")
    }

    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    /// Insists that no process, socket or file of this job remains. Its memory has no other holder.
    pub fn left_nothing(&self) {
        let entries =
            |folder| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let text =
            |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
        let socket = symcoll::Identity::new(self.id.clone(), 0, 1).unwrap().socket_name();
        assert!(
            !entries("/proc")
                .any(|process| text(process.join("environ")).contains(self.id.as_str()))
        );
        assert!(!text("/proc/net/unix".into()).contains(&socket));
        assert!(!entries("/dev/shm").any(|file| file.to_string_lossy().contains("symcoll")));
    }

    pub fn start(&self, rank: impl FnOnce() -> Result<()>) -> Job {
        if std::env::var_os(IS_RANK).is_some() {
            rank().unwrap();
            std::process::exit(0);
        }
        let this = std::env::current_exe().unwrap().display().to_string();
        let test = std::thread::current().name().unwrap().to_owned();
        let words = [
            &self.wrapper[..],
            &[this, test, "--exact".into(), "--nocapture".into(), "--include-ignored".into()],
        ]
        .concat();
        let network = self.hosts.iter().max().map(|last| Network::new(last + 1));
        let start = |rank: &usize| {
            let words = [
                network.as_ref().map_or(Vec::new(), |network| network.enter(self.hosts[*rank])),
                words.clone(),
            ]
            .concat();
            let log = File::from(memfd_create("log", MFdFlags::MFD_CLOEXEC).unwrap());
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).env(IS_RANK, "1").env("SYMCOLL_JOB", self.id.as_str());
            command
                .env("SYMCOLL_RANK", rank.to_string())
                .env("SYMCOLL_SIZE", self.size.to_string());
            command
                .envs(self.variables.iter().cloned())
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(log.try_clone().unwrap());
            (command.spawn().unwrap(), log)
        };
        Job { ranks: self.ranks.iter().map(start).collect(), network, started: Instant::now() }
    }
}

/// Running ranks. Dropping it kills them.
pub struct Job {
    ranks: Vec<(Child, File)>,
    pub network: Option<Network>,
    started: Instant,
}

impl Job {
    pub fn signal(&self, rank: usize, signal: Signal) {
        kill(Pid::from_raw(self.ranks[rank].0.id() as i32), signal).unwrap();
    }

    /// Ends the standard input of `rank`.
    pub fn close_input(&mut self, rank: usize) {
        self.ranks[rank].0.stdin = None;
    }

    /// What `rank` has written to standard error so far.
    pub fn log(&self, rank: usize) -> String {
        // A fresh descriptor, so that the rank's own position in the file stays where it is.
        let path =
            format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&self.ranks[rank].1));
        String::from_utf8_lossy(&std::fs::read(path).unwrap()).into()
    }

    /// Polls `look` until it finds something, or the watchdog fires.
    pub fn until<T>(&mut self, mut look: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            if let Some(found) = look(self) {
                return found;
            }
            assert!(
                self.started.elapsed()
                    < variable("TEST_WATCHDOG").map_or(WATCHDOG, Duration::from_secs),
                "the job hangs\n{}",
                self.logs()
            );
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Waits until `rank` has written `words`.
    pub fn hears(&mut self, rank: usize, words: &str) {
        self.until(|job| job.log(rank).contains(words).then_some(()));
    }

    /// Waits until every rank has written `words`: one may leave a barrier long before another.
    pub fn hears_all(&mut self, words: &str) {
        (0..self.ranks.len()).for_each(|rank| self.hears(rank, words));
    }

    pub fn wait(&mut self, rank: usize) -> ExitStatus {
        self.until(|job| job.ranks[rank].0.try_wait().unwrap())
    }

    /// Waits for all ranks but the `lost`, which stay unreaped, and insists that they succeed.
    pub fn succeeds_without(&mut self, lost: &[usize]) {
        for rank in (0..self.ranks.len()).filter(|rank| !lost.contains(rank)) {
            let status = self.wait(rank);
            assert!(status.success(), "rank {rank} ended with {status}\n{}", self.logs());
            assert!(!self.log(rank).contains("stand-in violation"), "{}", self.logs());
        }
    }

    fn logs(&self) -> String {
        (0..self.ranks.len()).map(|rank| format!("--- rank {rank}\n{}", self.log(rank))).collect()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (child, _) in &mut self.ranks {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }
}
