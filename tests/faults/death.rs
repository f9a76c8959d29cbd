//! Ranks that die, leave or abort.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use symcoll::{Cause, Cmp, Op, Result, Signal, Team};

use crate::support::job::{Launch, variable};
use crate::{die, fails, pause};

type Call = fn(&Team) -> Result<()>;

/// Every kind of call that can wait for rank 2, by name.
const WAITS: [(&str, Call); 12] = [
    ("barrier", |world| after_setup(world, |_| world.barrier())),
    ("allreduce", |world| {
        after_setup(world, |_| world.allreduce_in_place(&mut vec![0u8; 1 << 20], Op::Sum))
    }),
    ("broadcast", |world| {
        let mut buffer = world.buffer::<u8>(1 << 20)?;
        after_setup(world, |_| world.broadcast(&mut buffer, 2))
    }),
    ("window", |world| after_setup(world, |_| world.window::<u8>(1).map(drop))),
    ("split", |world| after_setup(world, |_| world.split(0, 0).map(drop))),
    ("barrier", |world| after_setup(world, |_| world.start(Team::barrier).wait())),
    ("wait_until", |world| {
        after_setup(world, |signals| signals.wait_until(0, Cmp::Eq, 1).map(drop))
    }),
    ("wait_until_some", |world| {
        after_setup(world, |signals| signals.all().wait_until_some(Cmp::Eq, 1).map(drop))
    }),
    ("test", |world| {
        after_setup(world, |signals| {
            loop {
                signals.test(0, Cmp::Eq, 1)?;
            }
        })
    }),
    ("recv", |world| after_setup(world, |_| world.recv(&mut [0u8], None, 0).map(drop))),
    ("send", |world| {
        after_setup(world, |_| world.start_send(vec![0u8; 1 << 20], 2, 0).wait().map(drop))
    }),
    ("wait_until", |world| {
        let lock = world.lock()?;
        let _held = (world.rank() == 2).then(|| lock.acquire());
        after_setup(world, |_| lock.acquire().map(drop))
    }),
];

/// Rank 2 meets the fate in `FATE`, and the others make `call`.
fn after_setup(world: &Team, call: impl FnOnce(&symcoll::Signals) -> Result<()>) -> Result<()> {
    let signals = world.signals(1)?;
    if world.rank() < 2 {
        return call(&signals);
    }
    pause(20);
    match variable::<String>("FATE").unwrap().as_str() {
        "panic" => panic!("on purpose"),
        "exit" => std::process::exit(0),
        // SAFETY: the child only sleeps and exits.
        "orphan" if unsafe { nix::libc::fork() } == 0 => unsafe {
            // It outlives its parent until the test closes its standard input.
            nix::libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            nix::libc::_exit(0)
        },
        _ => die(),
    }
}

#[test]
fn every_wait_names_the_dead_rank() {
    for (wait, fate) in (0..WAITS.len())
        .flat_map(|wait| ["kill", "panic", "exit", "orphan"].map(|fate| (wait, fate)))
    {
        // A panic releases a lock on its way out.
        if (wait, fate) == (WAITS.len() - 1, "panic") {
            continue;
        }
        let mut job = Launch::new(3).set("WAIT", wait).set("FATE", fate).start(|| {
            let (world, (name, wait)) =
                (symcoll::init()?, WAITS[variable::<usize>("WAIT").unwrap()]);
            let error = wait(&world).unwrap_err();
            assert!(matches!(error.cause(), Some(Cause::Died { rank: 2, .. })), "{error}");
            fails::<()>(Err(error.clone()), &[name, "on team \"world\": rank 2 (pid ", ") died"]);
            assert_eq!(world.barrier(), Err(error.clone()));
            assert_eq!(world.send(&[0u8], 0, 0), Err(error));
            Ok(())
        });
        job.succeeds_without(&[2]);
    }
}

#[test]
fn a_rank_that_has_done_its_part_may_exit() {
    let mut job = Launch::new(3).start(|| {
        let world = symcoll::init()?;
        let (mut value, signals) = ([world.rank() as u8 + 7], world.signals(1)?);
        if world.rank() == 0 {
            world.send(&value, 1, 0)?;
            world.broadcast(&mut value, 0)?;
            world.expect_exit();
            return Ok(());
        }
        pause(200);
        world.broadcast(&mut value, 0)?;
        assert_eq!(value, [7]);
        if world.rank() == 1 {
            world.recv(&mut value, 0, 0)?;
            pause(50);
            world.signal_op(signals.at(0), Signal::Set(1), 2)?;
            world.close()?;
        } else {
            signals.wait_until(0, Cmp::Eq, 1)?;
            fails(
                signals.wait_until(0, Cmp::Eq, 2),
                &["wait_until on", "ranks 0, 1 left the team"],
            );
        }
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
fn a_collective_fails_if_it_needs_a_rank_that_left() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        let pair = world.split(0, 0)?;
        if world.rank() == 0 {
            fails(pair.barrier(), &["barrier #1 on team \"world[0, 1]\": rank 1 left the team"]);
        }
        drop(pair);
        world.barrier()
    });
    job.succeeds_without(&[]);
}

#[test]
fn a_signal_wait_fails_if_a_rank_left_without_closing() {
    let mut job = Launch::new(3).start(|| {
        let world = symcoll::init()?;
        let signals = world.signals(1)?;
        if world.rank() < 2 {
            fails(signals.wait(0, 0), &["rank 2 ended without calling close"]);
        }
        Ok(())
    });
    job.succeeds_without(&[]);
}

/// Rank 0 is waiting on a team that has no dead member, and there is room for one buffer only.
#[test]
fn shrink_frees_the_ranks_and_the_memory_that_the_dead_held_up() {
    let mut job = Launch::new(4).set("SYMCOLL_MEMORY_LIMIT", "48M").start(|| {
        let world = symcoll::init()?;
        let ((row, column), buffer) = (world.split_2d(2)?, world.buffer::<u8>(30 << 20)?);
        if world.rank() == 3 {
            pause(50);
            die();
        }
        fails(row.barrier().and_then(|()| column.barrier()), &["rank", "died"]);
        drop(buffer);
        world.shrink()?.buffer::<u8>(30 << 20).map(drop)
    });
    job.succeeds_without(&[3]);
}

#[test]
fn any_thread_can_abort() {
    let mut job = Launch::new(3).start(|| {
        let world = symcoll::init()?;
        let (context, signals) = (world.context(), world.signals(1)?);
        let outcome = match world.rank() {
            0 => {
                std::thread::spawn(move || (pause(50), context.abort(&"é".repeat(5000))));
                world.barrier()
            }
            1 => signals.wait(0, 0).map(drop),
            _ => world.start_recv([0u8], 0, 0).wait().map(drop),
        };
        fails(outcome, &["abort on team \"world\": rank 0 aborted: ééé"]);
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
fn a_panic_in_a_started_call_fails_the_team() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        let request = world
            .start(|team| if team.rank() == 0 { panic!("on purpose") } else { team.barrier() });
        fails(request.wait(), &["rank 0 aborted: a call that it started panicked"]);
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
fn survivors_shrink_again_and_again() {
    let mut job = Launch::new(5).start(|| {
        let mut team = symcoll::init()?;
        let (own, mut buffer) = (team.rank(), team.buffer::<u32>(1 << 18)?);
        for (victim, survivors) in [(0, &[1, 2, 3, 4][..]), (3, &[1, 2, 4]), (4, &[1, 2])] {
            if own == victim {
                pause(20);
                die();
            }
            fails(team.allreduce_in_place(&mut buffer, Op::Sum), &["died"]);
            team = team.shrink()?;
            assert_eq!(team.world_ranks(), survivors);
            buffer.fill(own as u32);
            team.allreduce_in_place(&mut buffer, Op::Sum)?;
            assert!(buffer.iter().all(|&sum| sum as usize == survivors.iter().sum()));
        }
        team.close()
    });
    job.succeeds_without(&[0, 3, 4]);
}

/// Rank 1 is stopped in the middle of writing rank 0's output, and goes on after rank 0 gave up.
#[test]
fn a_slow_peer_cannot_write_a_buffer_that_was_given_back() {
    let launch = Launch::new(2).set("SYMCOLL_TIMEOUT", "300ms");
    for _ in 0..5 {
        let mut job = launch.start(|| {
            let mut settings = symcoll::Settings::default();
            settings.timeout = std::time::Duration::from_secs(600);
            let patient = symcoll::init_with(&symcoll::Launcher::identity()?, settings)?;
            patient.barrier()?;
            let world = symcoll::init()?;
            let mut buffer = world.buffer::<u64>(8 << 20)?;
            eprintln!("running");
            let error = loop {
                if let Err(error) = world.allreduce_in_place(&mut buffer, Op::Or) {
                    break error;
                }
            };
            fails::<()>(Err(error), &["rank 0 gave up after waiting 300ms for rank 1"]);
            let mark = world.rank() as u64 + 1;
            buffer.fill(mark);
            eprintln!("gave up");
            patient.barrier()?;
            assert!(buffer.iter().all(|&word| word == mark));
            Ok(())
        });
        job.hears_all("running");
        pause(60);
        job.signal(1, SIGSTOP);
        job.hears(0, "gave up");
        job.signal(1, SIGCONT);
        job.succeeds_without(&[]);
    }
}

#[test]
fn killing_every_rank_leaves_nothing() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let launch = Launch::new(3);
        let mut job = launch.start(|| {
            let world = symcoll::init()?;
            loop {
                world
                    .split(0, 0)?
                    .allreduce_in_place(&mut world.buffer::<u8>(1 << 20)?, Op::Sum)?;
            }
        });
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..25_000)));
        (0..3).for_each(|rank| job.signal(rank, SIGKILL));
        assert!((0..3).all(|rank| !job.wait(rank).success()));
        launch.left_nothing();
    }
}
