//! Ranks that are late, stopped or interrupted.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal::{self, SIGCONT, SIGINT, SIGSTOP, SIGUSR1};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, sigaction};
use symcoll::{Cmp, Launcher, Op, Settings};

use crate::support::job::{Launch, variable};
use crate::support::oracle::Arena;
use crate::support::random::{Dice, MOST_BYTES};
use crate::{fails, own_rank, pause};

static SIGNALLED: AtomicBool = AtomicBool::new(false);

/// Sets a handler that makes system calls fail with EINTR.
fn catch(signal: Signal) {
    extern "C" fn note(_: i32) {
        SIGNALLED.store(true, Relaxed);
    }
    handle(signal, SigHandler::Handler(note));
}

fn handle(signal: Signal, handler: SigHandler) {
    let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: the one handler here only stores to an atomic.
    unsafe { sigaction(signal, &action) }.unwrap();
}

#[test]
fn a_stop_of_three_seconds_is_no_error_and_waiters_sleep() {
    let mut job = Launch::new(3).set("SYMCOLL_WARN_AFTER", " 1 S").start(|| {
        let world = symcoll::init()?;
        let signals = world.signals(1)?;
        let switches = || getrusage(UsageWho::RUSAGE_THREAD).unwrap().voluntary_context_switches();
        let before = switches();
        match world.rank() {
            0 => drop(signals.wait(0, 0)?),
            1 => {}
            _ => {
                eprintln!("stopping");
                nix::sys::signal::raise(SIGSTOP).unwrap();
                world.put_one(signals.at(0), 1, 0)?;
            }
        }
        world.barrier()?;
        // A waiter that spins or yields never gives its core up of its own accord.
        assert!(world.rank() == 2 || (50..1000).contains(&(switches() - before)));
        world.close()
    });
    job.hears(2, "stopping");
    pause(3000);
    job.signal(2, SIGCONT);
    job.succeeds_without(&[]);
    // Across hosts, a window takes one more call to make.
    let barrier = format!("barrier #{}", 3 + variable::<String>("SYMCOLL_TRANSPORT").iter().len());
    for (rank, call, awaited) in [(0, "wait_until", "any rank"), (1, &*barrier, "ranks 0, 2")] {
        let log = job.log(rank);
        let start = format!("symcoll rank {rank}: {call} on team \"world\" has waited 1.");
        assert!(
            log.starts_with(&start)
                && log.ends_with(&format!("for {awaited}\n"))
                && log.lines().count() == 1,
            "{log}"
        );
    }
}

#[test]
fn a_timeout_reaches_the_latecomer_too() {
    let mut job = Launch::new(4).set("SYMCOLL_TIMEOUT", "1.5").start(|| {
        let world = symcoll::init()?;
        world.barrier()?;
        while world.rank() % 2 == 1 && world.check().is_ok() {
            pause(10);
        }
        let parts =
            ["allreduce #2 on team \"world\"", "gave up after waiting 1s 500ms for ranks 1, 3"];
        fails(world.allreduce_in_place(&mut [1.0f32], Op::Sum), &parts);
        Ok(())
    });
    job.succeeds_without(&[]);
}

/// Ranks 1 and 2 time out while they wait for the root, which is waiting for rank 3: in the same
/// call, or in an earlier one.
#[test]
fn a_timeout_names_the_late_rank_and_not_those_that_wait_for_it() {
    for root_is_behind in [false, true] {
        let mut job = Launch::new(4).set("BEHIND", root_is_behind).start(|| {
            let world = symcoll::init()?;
            world.barrier()?;
            match world.rank() {
                1 | 2 => drop(world.set_timeout(Duration::from_secs(1))),
                3 => {
                    while world.check().is_ok() {
                        pause(10)
                    }
                }
                _ => {}
            }
            let gathered = if variable("BEHIND").unwrap() {
                world.gather(&[0u8], &mut [0; 4], 0)
            } else {
                Ok(())
            };
            let outcome = gathered.and_then(|()| world.broadcast(&mut vec![0u8; 400_000], 0));
            fails(
                outcome.and_then(|()| world.barrier()),
                &["1s for rank 3 (the timeout is set by set_timeout)"],
            );
            Ok(())
        });
        job.succeeds_without(&[]);
    }
}

#[test]
fn a_signal_wait_that_times_out_says_what_it_lacks_and_what_set_the_limit() {
    let mut job = Launch::new(1).set("SYMCOLL_TIMEOUT", "100ms").start(|| {
        let signals = symcoll::init()?.window::<i32>(3)?;
        signals.write(0, &[0, 1, -4])?;
        let awaited =
            "100ms for element 2 to be >= 1, but it is -4 (the timeout is set by SYMCOLL_TIMEOUT)";
        fails(signals.range(1..3).wait_until_all(Cmp::Ge, 1), &["wait_until_all on", awaited]);

        let mut settings = Settings::from_env()?;
        settings.timeout = Duration::from_millis(50);
        let signals = symcoll::init_with(&Launcher::identity()?, settings)?.signals(1)?;
        fails(
            signals.wait(0, 0),
            &["element 0 to be != 0, but it is 0 (the timeout is set by Settings::timeout)"],
        );
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
fn shrink_leaves_out_a_rank_that_stays_away() {
    let mut job = Launch::new(3).set("SYMCOLL_TIMEOUT", "1s").start(|| {
        let world = symcoll::init()?;
        if world.rank() == 1 {
            nix::sys::signal::raise(SIGSTOP).unwrap();
            fails(world.shrink(), &["has shrunk without this call"]);
            return Ok(());
        }
        let team = world.shrink()?;
        assert_eq!(team.world_ranks(), [0, 2]);
        team.barrier()
    });
    job.succeeds_without(&[1]);
    job.signal(1, SIGCONT);
    job.succeeds_without(&[]);
}

/// With no handler the signal kills, as usual. With one, the interrupt check ends the wait.
#[test]
fn control_c_ends_start_up_and_every_wait() {
    for (place, is_caught) in (0..4).flat_map(|place| [(place, false), (place, true)]) {
        let launch = Launch::new(2).set("PLACE", place).set("CAUGHT", is_caught);
        let mut job = launch.start(|| {
            let (mut settings, place) = (Settings::default(), variable("PLACE").unwrap());
            settings.interrupted = || SIGNALLED.load(Relaxed);
            // A shell starts its background jobs with SIGINT ignored.
            handle(SIGINT, SigHandler::SigDfl);
            if variable("CAUGHT").unwrap() {
                catch(SIGINT);
            }
            let announce = |here: u32| {
                if here == place {
                    eprintln!("waiting");
                    while own_rank() == 1 {
                        pause(1000);
                    }
                }
            };
            announce(0);
            let waited = symcoll::init_with(&Launcher::identity()?, settings).and_then(|world| {
                let signals = world.signals(1)?;
                announce(place);
                match place {
                    1 => world.barrier(),
                    2 => signals.wait(0, 0).map(drop),
                    _ => world.start(|team| team.barrier()).wait(),
                }
            });
            fails(waited, &["rank 0 was interrupted"]);
            Ok(())
        });
        job.hears(0, "waiting");
        pause(30);
        job.signal(0, SIGINT);
        let status = job.wait(0);
        let killer = std::os::unix::process::ExitStatusExt::signal(&status);
        assert!(
            if is_caught { status.success() } else { killer == Some(SIGINT as i32) },
            "{}",
            job.log(0)
        );
    }
}

#[test]
fn a_storm_of_harmless_signals_changes_nothing() {
    let mut job = Launch::new(3).start(|| {
        catch(SIGUSR1);
        let this = nix::sys::pthread::pthread_self();
        std::thread::spawn(move || {
            loop {
                pause(1);
                nix::sys::pthread::pthread_kill(this, SIGUSR1).unwrap();
            }
        });
        pause(30 * (2 - own_rank() as u64));
        let world = symcoll::init()?;
        let mut dice = Dice::new(3, world.rank());
        for _ in 0..20 {
            let mut arena = Arena::new(&world, 3 * MOST_BYTES)?;
            pause(dice.own.u64(..15));
            for _ in 0..30 {
                let (spec, placement) = dice.call(3);
                arena.run(&world, spec, placement)?;
            }
        }
        assert!(SIGNALLED.load(Relaxed));
        world.close()
    });
    job.succeeds_without(&[]);
}
