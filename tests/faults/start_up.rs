//! Start-up with junk connections, other users, and ranks that are duplicated, dead or missing.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use nix::sys::signal::Signal::SIGKILL;
use symcoll::{Error, Identity, JobId, Op, Result};
use symcoll_runtime::bootstrap::{Challenge, ConnectRequest, Connection, Proof};

use crate::support::job::{Job, Launch, variable};
use crate::{fails, own_rank, pause};

fn socket_name(id: &JobId) -> String {
    Identity::new(id.clone(), 0, 1).unwrap().socket_name()
}

fn connect(name: &str) -> Option<UnixStream> {
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap()).ok()
}

/// Connects to rank 0, and reads its challenge.
fn challenged(job: &mut Job, name: &str) -> Connection {
    let mut connection = Connection::new(job.until(|_| connect(name))).unwrap();
    job.until(|_| connection.receive::<Challenge>(1024).unwrap());
    connection
}

/// Insists that rank 0 closes the connection without sending anything more.
#[track_caller]
fn is_dropped(mut socket: UnixStream) {
    socket.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let read = socket.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(read, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{read:?}");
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
    let _silent = Vec::from_iter((0..100).map(|_| first.until(|_| connect(&name))));
    for junk in [vec![0xff; 5000], vec![0; 4], vec![1, 0, 0, 0, 0]] {
        let mut socket = UnixStream::from(challenged(&mut first, &name).socket);
        socket.write_all(&junk).unwrap();
        is_dropped(socket);
    }
    let connection = challenged(&mut first, &name);
    connection.send(&Err::<(), _>(Error::Forked), None).unwrap();
    is_dropped(connection.socket.into());
    for (version, refusal) in
        [(env!("CARGO_PKG_VERSION"), "another secret"), ("0.0.0", "another version")]
    {
        let mut connection = challenged(&mut first, &name);
        let request =
            ConnectRequest { version: version.into(), rank: 1, size: 2, ..Default::default() };
        connection.send(&(request, launch.id.prove("something else")), None).unwrap();
        fails::<Proof>(first.until(|_| connection.receive(1024).unwrap()), &[refusal]);
    }
    only(&launch, &[1]).start(own_world).succeeds_without(&[]);
    first.succeeds_without(&[]);
}

#[test]
fn as_root_another_user_is_refused_even_with_the_password() {
    let launch = Launch::new(2);
    let body = || {
        let Some(name) = variable::<String>("IMPOSTOR") else { return own_world() };
        // It has the job's id, but gets no challenge to answer with it.
        nix::unistd::setuid(65534.into()).unwrap();
        is_dropped(connect(&name).unwrap());
        Ok(())
    };
    let (name, mut first) = (socket_name(&launch.id), only(&launch, &[0]).start(body));
    until_connected(&mut first, &launch, 0);
    only(&launch, &[1]).set("IMPOSTOR", name).start(body).succeeds_without(&[]);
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

/// Version 0.1.0 wrote 32 hexadecimal digits with no newline. Rank 0 reads such a file, and rank 1
/// has the same text in `SYMCOLL_SECRET`.
#[test]
#[cfg(feature = "fabric")]
fn a_secret_file_of_the_released_version_still_works() {
    const SECRET: &str = "00c0ffee5ec2e7f11e0123456789abcd";
    let body = || {
        // The first half of HMAC-SHA-256(SECRET, "\x03job\x05label"), from Python's `hmac`.
        assert_eq!(JobId::with_secret("label")?.as_str(), "ed2cecbd2a95aa20ae42080ecd3289be");
        own_world()
    };
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let home = std::env::temp_dir().join(JobId::random().unwrap().as_str());
    let launch = Launch::new(2).set("SYMCOLL_JOB", "").set("SYMCOLL_RENDEZVOUS", port);
    let launch = launch.set("HOME", home.display());
    let mut second = only(&launch, &[1]).set("SYMCOLL_SECRET", SECRET).start(body);
    let file = home.join(".symcoll/secret");
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    std::fs::write(&file, SECRET).unwrap();
    only(&launch, &[0]).set("SYMCOLL_SECRET", "").start(body).succeeds_without(&[]);
    second.succeeds_without(&[]);
    assert_eq!(std::fs::read_to_string(file).unwrap(), SECRET);
    std::fs::remove_dir_all(home).unwrap();
}

/// Ranks 2 and 3 are ranks 0 and 1 of their host, and rank 3 has no room for the world team.
#[test]
#[cfg(feature = "fabric")]
fn as_root_start_up_errors_across_hosts_name_world_ranks() {
    for (name, value, message) in [
        ("SYMCOLL_MEMORY_LIMIT", "4K", "rank 3 "),
        ("SYMCOLL_FIRST_CALL", "9", "SYMCOLL_FIRST_CALL differs between ranks 0 and 3"),
    ] {
        let launch = Launch::on_hosts(&[0, 0, 1, 1]).set("NAME", name).set("VALUE", value);
        let mut job = launch.set("MESSAGE", message).start(|| {
            let [name, value, message] =
                ["NAME", "VALUE", "MESSAGE"].map(|it| variable::<String>(it).unwrap());
            let mut settings = symcoll::Settings::from_env()?;
            settings.set(&name, if own_rank() == 3 { &value } else { "" })?;
            fails(symcoll::init_with(&symcoll::Launcher::identity()?, settings), &[&message]);
            Ok(())
        });
        job.succeeds_without(&[]);
    }
}

/// Prints what it is given, with its level and target.
struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        eprintln!("<{} {}> {}", record.level(), record.target(), record.args());
    }

    fn flush(&self) {}
}

#[test]
fn logs_go_to_standard_error_until_the_program_installs_a_logger() {
    let mut job = Launch::new(1).set("SYMCOLL_LOG", "debug").start(|| {
        let world = symcoll::init()?;
        world.allreduce_in_place(&mut [1u32], Op::Sum)?;
        log::set_logger(&Logger).unwrap();
        log::set_max_level(log::LevelFilter::Debug);
        world.allreduce_in_place(&mut [1u32], Op::Sum)?;
        symcoll_core::log::line(0, format_args!("slow"));
        symcoll_core::log::fatal(0, format_args!("broken"));
        log::set_max_level(log::LevelFilter::Error);
        symcoll_core::log::line(0, format_args!("filtered"));
        Ok(())
    });
    job.succeeds_without(&[]);
    let (log, expected) = (
        job.log(0),
        [
            "symcoll rank 0: #1 on team \"world\"",
            "<DEBUG symcoll> rank 0: #2 on team \"world\"",
            "<WARN symcoll> rank 0: slow",
            "symcoll rank 0: broken",
            "<ERROR symcoll> rank 0: broken",
        ],
    );
    assert_eq!(log.lines().count(), expected.len(), "{log}");
    assert!(log.lines().zip(expected).all(|(line, start)| line.starts_with(start)), "{log}");
}
