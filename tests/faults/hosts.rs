//! Failures between hosts, and strangers on the network.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use symcoll::{Cause, Cmp, Op, Result, Signal, Team};

use crate::support::job::{Launch, variable};
use crate::support::network::Network;
use crate::{die, fails, own_rank, pause};

/// Reduces for as long as that succeeds.
fn reduce_on(world: &Team) -> symcoll::Error {
    let mut data = vec![0u32; 100_000];
    world.barrier().unwrap();
    eprintln!("running");
    std::iter::repeat_with(|| world.allreduce_in_place(&mut data, Op::Sum))
        .find_map(Result::err)
        .unwrap()
}

fn carry_on(world: &Team, survivors: &[usize]) -> Result<()> {
    let team = world.shrink()?;
    assert_eq!(team.world_ranks(), survivors);
    let mut total = team.buffer::<u64>(1 << 16)?;
    total.fill(world.rank() as u64);
    team.allreduce_in_place(&mut total, Op::Sum)?;
    assert!(total.iter().all(|&sum| sum as usize == survivors.iter().sum()));
    team.close()
}

#[test]
fn as_root_a_killed_host_is_named_and_the_rest_shrink() {
    for (hosts, victims) in [
        (&[0, 0, 1, 1][..], &[2, 3][..]),
        (&[0, 1, 2], &[0]),
        (&[0, 1, 1, 1], &[0]),
        (&[0, 1, 1, 1], &[2]),
    ] {
        let lost = victims.iter().map(|rank| 1 << rank).sum::<usize>();
        let mut job = Launch::on_hosts(hosts).set("LOST", lost).start(|| {
            let (world, lost) = (symcoll::init()?, variable::<usize>("LOST").unwrap());
            let error = reduce_on(&world);
            assert!(
                matches!(error.cause(), Some(&Cause::Died { rank, .. }) if lost >> rank & 1 == 1),
                "{error}"
            );
            eprintln!("noticed");
            carry_on(
                &world,
                &Vec::from_iter((0..world.size()).filter(|rank| lost >> rank & 1 == 0)),
            )
        });
        job.hears_all("running");
        let killed = Instant::now();
        victims.iter().for_each(|&rank| job.signal(rank, SIGKILL));
        job.hears(1, "noticed");
        println!("a killed rank was named after {:?}", killed.elapsed());
        job.succeeds_without(victims);
    }
}

#[test]
fn as_root_a_cut_link_is_an_error_on_both_sides_and_only_one_goes_on() {
    for (hosts, winners) in
        [(&[0, 0, 1, 1][..], "0 1"), (&[0, 1, 2], "0 2"), (&[0, 1, 1, 1], "1 2 3")]
    {
        let mut job = Launch::on_hosts(hosts).set("SYMCOLL_LINK_TIMEOUT", "2s").set("WINNERS", winners).start(|| {
let world = symcoll::init()?;
let error = reduce_on(&world);
            assert!(matches!(error.cause(), Some(Cause::Unreachable { .. })), "{error}");
            eprintln!("noticed");
let winners = Vec::from_iter(variable::<String>("WINNERS").unwrap().split(' ').flat_map(str::parse));
if winners.contains(&world.rank()) {
return carry_on(&world, &winners);
}
let error = world.shrink().unwrap_err();
assert!(matches!(error.cause(), Some(Cause::NoQuorum { unreached, .. }) if *unreached == winners), "{error}");
Ok(())
        });
        job.hears_all("running");
        let cut = Instant::now();
        job.network.as_ref().unwrap().cut(1);
        job.hears(0, "noticed");
        println!("a cut link was an error after {:?}", cut.elapsed());
        job.succeeds_without(&[]);
    }
}

#[test]
fn a_rank_that_is_stopped_past_the_link_timeout_is_not_lost() {
    let mut job = Launch::on_fabric(2).set("SYMCOLL_LINK_TIMEOUT", "1s").start(|| {
        let (world, mut data) = (symcoll::init()?, vec![1u8; 20 << 20]);
        eprintln!("running");
        pause(200);
        world.allreduce_in_place(&mut data, Op::Sum)?;
        assert!(data.iter().all(|&sum| sum == 2));
        world.close()
    });
    job.hears_all("running");
    job.signal(1, SIGSTOP);
    pause(3000);
    job.signal(1, SIGCONT);
    job.succeeds_without(&[]);
}

/// Rank 1 makes no call after its window: it watches its memory, and then ends.
#[test]
fn a_rank_is_served_while_it_computes_and_after_it_has_ended() {
    let mut job = Launch::on_fabric(2).start(|| {
        let world = symcoll::init()?;
        let window = world.window::<u64>(1 << 20)?;
        if world.rank() == 1 {
            let mut last = [0];
            while last == [0] {
                window.read(window.len() - 1, &mut last)?;
            }
            return world.close();
        }
        world.put(&window, 0, &vec![7; window.len()], 1)?;
        fails(world.split(0, 0), &["rank 1 left the team"]);
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
fn a_window_outlives_the_rank_that_owns_it() {
    let mut job = Launch::on_fabric(3).start(|| {
        let world = symcoll::init()?;
        let window = world.window::<u64>(1)?;
        if world.rank() == 0 {
            pause(300);
            assert_eq!(world.atomic(window.at(0), 1).fetch_add(2)?, 0);
            assert_eq!(world.get_one(window.at(0), 1)?, 2);
            world.signal_op(window.at(0), Signal::Set(1), 2)?;
        } else if world.rank() == 2 {
            window.wait_until(0, Cmp::Eq, 1)?;
        }
        world.close()
    });
    job.succeeds_without(&[]);
}

#[test]
fn a_get_from_a_dead_rank_is_an_error() {
    let mut job = Launch::on_fabric(2).start(|| {
        let world = symcoll::init()?;
        let window = world.window::<u8>(1 << 20)?;
        if world.rank() == 1 {
            pause(30);
            die();
        }
        let mut bytes = vec![0; window.len()];
        fails::<()>(
            Err(std::iter::repeat_with(|| world.get(&mut bytes, &window, 0, 1))
                .find_map(Result::err)
                .unwrap()),
            &["get on", "rank 1 (pid"],
        );
        Ok(())
    });
    job.succeeds_without(&[1]);
}

/// The addresses at which this rank's namespace listens.
fn listeners() -> Vec<String> {
    let table = std::process::Command::new("ss").arg("-Hltn").output().unwrap().stdout;
    String::from_utf8(table)
        .unwrap()
        .lines()
        .map(|line| line.split_whitespace().nth(3).unwrap().into())
        .collect()
}

/// Sends each kind of junk, and leaves the connections open.
fn pester(address: &str) -> Vec<TcpStream> {
    let mut random = fastrand::Rng::with_seed(1);
    // The last starts like a handshake of libfabric's, as a remote desktop's does, and stops short.
    let handshake = [&[3, 0, 0, 8][..], &[0; 28]].concat();
    let junk = [
        Vec::new(),
        vec![0],
        b"GET / HTTP/1.1\r\n\r\n".into(),
        Vec::from_iter((0..5000).map(|_| random.u8(..))),
        handshake,
    ];
    let send = |junk: Vec<u8>| {
        TcpStream::connect(address).ok().filter(|mut socket| socket.write_all(&junk).is_ok())
    };
    junk.into_iter().filter_map(send).collect()
}

#[test]
fn as_root_only_the_interface_in_use_listens_and_junk_harms_nothing() {
    let mut job = Launch::on_hosts(&[0, 1]).start(|| {
        let mut strangers = Vec::new();
        while own_rank() == 1 && strangers.is_empty() {
            strangers = pester(&variable::<String>("SYMCOLL_RENDEZVOUS").unwrap());
        }
        let world = symcoll::init()?;
        let [listener] = &listeners()[..] else { panic!("{:?}", listeners()) };
        assert!(listener.starts_with(&(Network::address(world.rank()) + ":")), "{listener}");
        let _strangers = pester(listener);
        for turn in 0..50 {
            let mut sum = [turn];
            world.allreduce_in_place(&mut sum, Op::Sum)?;
            assert_eq!(sum, [2 * turn]);
            std::thread::sleep(Duration::from_millis(2));
        }
        world.close()
    });
    job.succeeds_without(&[]);
}

#[test]
fn a_rank_with_another_secret_is_refused_and_the_job_goes_on() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let launch = Launch::on_fabric(2).set("SYMCOLL_RENDEZVOUS", port);
    let rank = || match variable::<u8>("STRANGER") {
        Some(_) => {
            fails(symcoll::init(), &["rank 0 has another secret"]);
            Ok(())
        }
        None => symcoll::init().and_then(|world| world.barrier()),
    };
    let mut first = Launch { ranks: vec![0], ..launch.clone() }.start(rank);
    let second = Launch { ranks: vec![1], ..launch };
    Launch { id: symcoll::JobId::random().unwrap(), ..second.clone() }
        .set("STRANGER", 1)
        .start(rank)
        .succeeds_without(&[]);
    second.start(rank).succeeds_without(&[]);
    first.succeeds_without(&[]);
}

#[test]
fn a_job_on_one_host_never_loads_libfabric() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for launch in
        [Launch::new(2), Launch::new(2).set("SYMCOLL_RENDEZVOUS", port), Launch::on_fabric(2)]
    {
        let mut job = launch.start(|| {
            let (world, is_forced) =
                (symcoll::init()?, variable::<String>("SYMCOLL_TRANSPORT").is_some());
            assert_eq!(
                std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so"),
                is_forced
            );
            assert_eq!(world.hosts(), [0, is_forced.into()]);
            world.barrier()
        });
        job.succeeds_without(&[]);
    }
}

/// Each launcher's variables, as it sets them on two hosts that share a home folder.
#[test]
fn as_root_every_launcher_s_ranks_find_each_other() {
    let home = std::env::temp_dir().join(symcoll::JobId::random().unwrap().as_str());
    for variables in [
        "RANK=$R WORLD_SIZE=3 LOCAL_WORLD_SIZE=$L MASTER_ADDR=10.7.0.1 MASTER_PORT=29500",
        "OMPI_COMM_WORLD_RANK=$R OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=$L PMIX_NAMESPACE=job@1",
        "PMI_RANK=$R PMI_SIZE=3 MPI_LOCALNRANKS=$L SYMCOLL_RENDEZVOUS=10.7.0.1:7000",
        "PMI_RANK=$R PMI_SIZE=3 SLURM_PROCID=$R SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=2,1 SLURM_JOB_ID=5 SLURM_STEP_NODELIST=10.7.0.[1-2]",
    ] {
        let script = format!(
            "R=$SYMCOLL_RANK; L=$((R < 2 ? 2 : 1)); set -f
             unset SYMCOLL_RANK SYMCOLL_SIZE SYMCOLL_JOB SYMCOLL_RENDEZVOUS
             exec env {variables} \"$0\" \"$@\""
        );
        let wrapper = vec!["sh".into(), "-c".into(), script];
        let launch = Launch { wrapper, ..Launch::on_hosts(&[0, 0, 1]) }.set("HOME", home.display());
        let mut job = launch.start(|| {
            let world = symcoll::init()?;
            assert_eq!(world.hosts(), [0, 0, 1]);
            world.barrier().and_then(|()| world.close())
        });
        job.succeeds_without(&[]);
    }
    assert_eq!(
        std::fs::read_dir(home.join(".symcoll")).unwrap().count(),
        1,
        "only the secret stays"
    );
    std::fs::remove_dir_all(home).unwrap();
}

#[test]
fn a_closed_rank_may_vanish_and_its_message_still_arrives() {
    let mut job = Launch::on_fabric(2).start(|| {
        let (world, mut message) = (symcoll::init()?, [7u8]);
        if world.rank() == 1 {
            world.send(&[9u8], 0, 0).and_then(|()| world.close())?;
            die();
        }
        world.recv(&mut message, 1, 0).map(|_| assert_eq!(message, [9]))
    });
    job.succeeds_without(&[1]);
}

#[test]
fn signals_to_a_stopped_rank_do_not_pile_up() {
    let mut job = Launch::on_fabric(2).start(|| {
        let world = symcoll::init()?;
        let signals = world.signals(1)?;
        if world.rank() == 1 {
            nix::sys::signal::raise(SIGSTOP).unwrap();
        }
        world.set_timeout(Duration::from_millis(300));
        let sent =
            (0..2_000_000).try_for_each(|_| world.signal_op(signals.at(0), Signal::Add(1), 1));
        fails(sent, &["gave up"]);
        Ok(())
    });
    job.succeeds_without(&[1]);
}
