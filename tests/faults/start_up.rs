//! Strangers, impostors and absentees at start-up.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::signal::Signal::SIGKILL;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr};
use symcoll::{Error, Identity, JobId, Op, Result};
use symcoll_runtime::bootstrap::Message;

use crate::support::job::{Job, Launch, variable};
use crate::{fails, own_rank, pause};

fn socket_name(id: &JobId) -> String {
    Identity::new(id.clone(), 0, 1).unwrap().socket_name()
}

fn dial(name: &str) -> Option<OwnedFd> {
    let line =
        socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)
            .unwrap();
    socket::connect(line.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes()).unwrap())
        .ok()
        .map(|()| line)
}

/// Sends `bytes`, and returns the answer, which is empty if the line is dropped.
fn ask(line: &OwnedFd, bytes: &[u8]) -> Vec<u8> {
    let mut answer = vec![0; 2048];
    let _ = socket::send(line.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL);
    let length = socket::recv(line.as_raw_fd(), &mut answer, MsgFlags::empty()).unwrap_or(0);
    answer[..length].to_vec()
}

fn only(launch: &Launch, ranks: &[usize]) -> Launch {
    Launch { ranks: ranks.into(), ..launch.clone() }
}

/// Waits until rank 0 has `count` connections.
fn until_connected(job: &mut Job, launch: &Launch, count: usize) {
    let name = socket_name(&launch.id);
    job.until(|_| {
        (std::fs::read_to_string("/proc/net/unix").unwrap().matches(&name).count() > count)
            .then_some(())
    });
    pause(50);
}

/// Checks that the world holds just the ranks that share this one's `MARK`.
fn own_world() -> Result<()> {
    let (world, mark) = (symcoll::init()?, variable("MARK").unwrap_or(1u32));
    let mut total = [mark];
    world
        .allreduce_in_place(&mut total, Op::Sum)
        .map(|()| assert_eq!(total, [mark * world.size() as u32]))
}

#[test]
fn junk_silence_and_other_versions_are_dropped() {
    let launch = Launch::new(2);
    let mut first = only(&launch, &[0]).start(own_world);
    let name = socket_name(&launch.id);
    let _silent = Vec::from_iter((0..100).map(|_| first.until(|_| dial(&name))));
    let hello = |version: &str| {
        Message::Hello { version: version.into(), proof: 1, rank: 1, size: 2 }.encode()
    };
    for junk in [
        vec![0xff; 5000],
        vec![0],
        hello(env!("CARGO_PKG_VERSION")),
        Message::Outcome(Err(Error::Forked)).encode(),
    ] {
        assert_eq!(ask(&dial(&name).unwrap(), &junk), []);
    }
    let Some(Message::Outcome(answer)) =
        Message::decode(&ask(&dial(&name).unwrap(), &hello("0.0.0")))
    else {
        panic!()
    };
    fails(answer, &["another version"]);
    only(&launch, &[1]).start(own_world).succeeds_without(&[]);
    first.succeeds_without(&[]);
}

#[test]
fn as_root_another_user_is_refused_even_with_the_password() {
    let launch = Launch::new(2);
    let body = || {
        let Some(name) = variable::<String>("IMPOSTOR") else { return own_world() };
        // Learn the real rank 1's hello by posing as rank 0 of a job with the same id.
        let hello: Vec<u8> = variable::<String>("HELLO")
            .unwrap()
            .split(' ')
            .map(|byte| byte.parse().unwrap())
            .collect();
        nix::unistd::setuid(65534.into()).unwrap();
        assert_eq!(ask(&dial(&name).unwrap(), &hello), []);
        Ok(())
    };
    let (name, mut eavesdropped) = (socket_name(&launch.id), only(&launch, &[1]).start(body));
    let listener = socket::socket(
        AddressFamily::Unix,
        SockType::SeqPacket,
        SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        None,
    )
    .unwrap();
    socket::bind(listener.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes()).unwrap()).unwrap();
    socket::listen(&listener, socket::Backlog::MAXCONN).unwrap();
    let line = eavesdropped.until(|_| socket::accept4(&listener, SockFlag::SOCK_CLOEXEC).ok());
    let mut hello = vec![0; 2048];
    let length = socket::recv(line.as_raw_fd(), &mut hello, MsgFlags::empty()).unwrap();
    let hello = Vec::from_iter(hello[..length].iter().map(u8::to_string)).join(" ");
    drop((line, listener, eavesdropped));

    let mut first = only(&launch, &[0]).start(body);
    until_connected(&mut first, &launch, 0);
    only(&launch, &[1]).set("IMPOSTOR", name).set("HELLO", hello).start(body).succeeds_without(&[]);
    only(&launch, &[1]).start(body).succeeds_without(&[]);
    first.succeeds_without(&[]);
}

#[test]
fn two_claimants_of_a_rank_fail_the_start() {
    for twice in [1, 0] {
        let launch = Launch::new(3).set("TWICE", twice);
        let body = || {
            fails(
                symcoll::init(),
                &[&format!("two processes claim rank {}", variable::<usize>("TWICE").unwrap())],
            );
            Ok(())
        };
        let mut first = only(&launch, &[0, 1]).start(body);
        until_connected(&mut first, &launch, 1);
        only(&launch, &[twice]).start(body).succeeds_without(&[]);
        first.succeeds_without(&[]);
    }
}

#[test]
fn a_death_during_start_up_is_named() {
    for victim in [0, 2] {
        let launch = Launch::new(4).set("VICTIM", victim);
        let mut job = only(&launch, &[0, 1, 2]).start(|| {
            fails(
                symcoll::init(),
                &[&format!("start-up failed: rank {} died", variable::<usize>("VICTIM").unwrap())],
            );
            Ok(())
        });
        until_connected(&mut job, &launch, 2);
        job.signal(victim, SIGKILL);
        job.succeeds_without(&[victim]);
    }
}

#[test]
fn an_absent_rank_is_named_at_the_timeout() {
    let mut job = only(&Launch::new(4), &[0, 2]).start(|| {
        let mut settings = symcoll::Settings::default();
        settings.set("SYMCOLL_TIMEOUT", ["1", "", "60"][own_rank()])?;
        fails(
            symcoll::init_with(&symcoll::Launcher::identity()?, settings),
            &["rank 0 gave up", "for ranks 1, 3"],
        );
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
fn ranks_must_share_their_size_and_algorithm() {
    for (name, value, message) in [
        ("SYMCOLL_SIZE", "3", "rank 0 expects 2 ranks, but rank 1 expects 3"),
        ("SYMCOLL_ALGORITHM", "Two_Shot", "SYMCOLL_ALGORITHM differs between ranks 0 and 1"),
    ] {
        let launch = Launch::new(2).set("MESSAGE", message);
        let body = || {
            fails(symcoll::init(), &[&variable::<String>("MESSAGE").unwrap()]);
            Ok(())
        };
        let mut jobs =
            [only(&launch, &[0]).start(body), only(&launch, &[1]).set(name, value).start(body)];
        jobs.iter_mut().for_each(|job| job.succeeds_without(&[]));
    }
}

/// The variables of each launcher, for two jobs whose ranks start interleaved.
#[test]
fn like_jobs_under_each_launcher_stay_apart() {
    let launchers: [(_, _, _, &[_]); 3] = [
        (
            "RANK",
            "WORLD_SIZE",
            "MASTER_PORT",
            &[("MASTER_ADDR", "localhost"), ("TORCHELASTIC_RUN_ID", "none")],
        ),
        (
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "PMIX_NAMESPACE",
            &[("SLURM_PROCID", "0")],
        ),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", &[("SLURM_JOB_ID", "7")]),
    ];
    for (rank_name, size_name, job_name, alike) in launchers {
        let start = |(job, rank): (u32, usize)| {
            let launch =
                alike.iter().fold(Launch::new(1), |launch, &(name, value)| launch.set(name, value));
            let launch = launch.set("SYMCOLL_RANK", "").set(rank_name, rank).set(size_name, " 2\r");
            launch.set(job_name, format!("{}{job}", std::process::id())).set("MARK", job).start(
                || {
                    own_world()?;
                    symcoll::init().map(|second| assert_eq!(second.size(), 2))
                },
            )
        };
        [(1, 0), (2, 1), (2, 0), (1, 1)]
            .map(start)
            .iter_mut()
            .for_each(|job| job.succeeds_without(&[]));
    }
}

#[test]
fn a_batch_script_is_one_rank_and_opens_no_port() {
    let mut job =
        Launch::new(1).set("SYMCOLL_RANK", "").set("SLURM_PROCID", 0).set("SLURM_NTASKS", 8).start(
            || {
                let world = symcoll::init()?;
                let files = std::fs::read_dir("/proc/self/fd")
                    .unwrap()
                    .filter_map(|entry| entry.unwrap().path().read_link().ok());
                assert_eq!(
                    (
                        world.size(),
                        files.filter(|file| file.to_string_lossy().starts_with("socket:")).count()
                    ),
                    (1, 0)
                );
                Ok(())
            },
        );
    job.succeeds_without(&[]);
}

#[test]
fn a_launch_that_cannot_be_read_is_refused() {
    for (variables, is_refused) in [
        (&[("PALS_RANKID", 0), ("PMIX_RANK", 0)][..], true),
        (&[("PMI_ID", 0)], true),
        (&[("FLUX_TASK_RANK", 0), ("FLUX_JOB_SIZE", 2)], true),
        (&[("WORLD_SIZE", 2)], true),
        (&[("LOCAL_RANK", 1)], true),
        (&[("FLUX_TASK_RANK", 0), ("FLUX_JOB_SIZE", 1)], false),
        (&[("LOCAL_RANK", 0)], false),
        (&[("PMIX_RANK", 1), ("SYMCOLL_RANK", 0)], false),
    ] {
        let launch = Launch::new(1).set("SYMCOLL_RANK", "").set("REFUSED", is_refused);
        let mut job = variables
            .iter()
            .fold(launch, |launch, &(name, value)| launch.set(name, value))
            .start(|| {
                if variable("REFUSED").unwrap() {
                    fails(symcoll::init(), &["shows a launcher", "Set SYMCOLL_RANK, SYMCOLL_SIZE"]);
                    return Ok(());
                }
                symcoll::init().map(|world| assert_eq!(world.size(), 1))
            });
        job.succeeds_without(&[]);
    }
}
