//! Random collectives, with random kills, failing exits, stops and delays. In between, subteams that
//! share a window with their parent fail by an abort, a timeout or a bad argument.
//!
//! `SOAK_SECONDS` and `SOAK_SEED` set its length and its seed. With `--nocapture` it prints its
//! counts, and how long the survivors took to learn of each death.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGUSR1};
use nix::sys::signal::{SigHandler, signal};
use symcoll::{Cause, Op, Result, Team};

use crate::pause;
use crate::support::job::{Launch, variable};
use crate::support::oracle::Arena;
use crate::support::random::{Dice, MOST_BYTES};

fn now() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros()
}

static MUST_EXIT: AtomicBool = AtomicBool::new(false);

/// Fails a subteam during calls on a window of `team`, which must then still work.
fn fail_a_subteam(team: &Team, dice: &mut Dice) -> Result<()> {
    let count = 1 << dice.shared.usize(4..20);
    let (window, part) =
        (team.window::<u32>(count)?, team.split(team.rank() % dice.shared.usize(1..3), 0)?);
    // SAFETY: until the next barrier, no one-sided call touches the window.
    let array = unsafe { std::slice::from_raw_parts_mut(window.peer_ptr(team.rank())?, count) };
    let (fault, is_culprit) = (dice.shared.u8(..3), part.rank() == dice.shared.usize(..2));
    let (delay, context) = (Duration::from_micros(dice.own.u64(..2000)), part.context());
    // The part may fail at any moment from here on, as a peer may already be ahead.
    let flags = part.signals(1);
    std::thread::scope(|scope| {
        match fault {
            0 if is_culprit => {
                drop(scope.spawn(|| (std::thread::sleep(delay), context.abort("on purpose"))))
            }
            1 if is_culprit => pause(25),
            1 => drop(part.set_timeout(Duration::from_millis(10))),
            _ if is_culprit => assert!(part.broadcast(array, part.size()).is_err()),
            _ => {}
        }
        for turn in 0..6 {
            array.fill(turn);
            if part.allreduce_in_place(array, Op::Sum).is_ok() {
                assert!(fault != 2 || part.size() == 1, "a call was paired with a refused one");
                assert!(array.iter().all(|&sum| sum as usize == turn as usize * part.size()));
            }
        }
    });
    if let (Err(error), Ok(flags)) = (part.check(), flags) {
        assert_eq!(part.put_one(flags.at(0), 1, 0), Err(error));
    }
    team.barrier()?;
    let (next, stamp) = ((team.rank() + 1) % team.size(), dice.shared.u32(..));
    team.put(&window, 0, &vec![stamp; count], next)?;
    team.barrier()?;
    let (mut own, mut theirs) = (vec![0; count], vec![0; count]);
    window.read(0, &mut own).and_then(|()| team.get(&mut theirs, &window, 0, next))?;
    assert!(own.iter().chain(&theirs).all(|&word| word == stamp));
    Ok(())
}

/// Makes verified calls until a rank's `deadline` has passed, and counts them and the subteams.
fn work(
    team: &Team,
    arena: &mut Arena<Team>,
    deadline: Instant,
    [calls, subteams]: &mut [u128; 2],
) -> Result<()> {
    let mut dice = Dice::new(variable::<u64>("SEED").unwrap() + team.size() as u64, team.rank());
    let mut is_over = [0u8];
    while is_over == [0] {
        for _ in 0..20 {
            let (spec, placement) = dice.call(team.size());
            dice.dawdle();
            arena.run(team, spec, placement)?;
            *calls += 1;
            if MUST_EXIT.load(Relaxed) {
                team.expect_exit();
                std::process::exit(1);
            }
        }
        if dice.shared.u8(..8) == 0 {
            fail_a_subteam(team, &mut dice)?;
            *subteams += 1;
        }
        team.allreduce(&[(Instant::now() > deadline).into()], &mut is_over, Op::Or)?;
    }
    Ok(())
}

fn rank() -> Result<()> {
    extern "C" fn ask_to_exit(_: i32) {
        MUST_EXIT.store(true, Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { signal(SIGUSR1, SigHandler::Handler(ask_to_exit)) }.unwrap();
    let mut team = symcoll::init()?;
    let (own, mut arena, mut calls) =
        (team.rank(), Arena::new(&team, MOST_BYTES * team.size())?, [0; 2]);
    eprintln!("ready");
    while let Err(error) =
        work(&team, &mut arena, Instant::now() + Duration::from_millis(300), &mut calls)
    {
        match error.cause() {
            Some(&Cause::Died { rank, .. }) => {
                eprintln!("death {} {}", team.world_ranks()[rank], now())
            }
            Some(Cause::Aborted { reason, .. }) if reason.contains("a stalled rank") => {}
            _ => return Err(error),
        }
        team = team.shrink()?;
        assert_eq!(team.world_ranks()[team.rank()], own);
    }
    eprintln!("calls {} {} {}", calls[0], team.size(), calls[1]);
    Ok(())
}

#[test]
fn soak() {
    let mut random = fastrand::Rng::with_seed(variable("SOAK_SEED").unwrap_or(1));
    let (started, length) =
        (Instant::now(), Duration::from_secs(variable("SOAK_SECONDS").unwrap_or(10)));
    let (mut jobs, mut calls, mut kills, mut stops, mut detections) = (0, 0, 0, 0, Vec::new());
    let (mut exits, mut subteams) = (0, 0);
    while started.elapsed() < length {
        // The limit turns a leak into an error.
        let launch = Launch::new(random.usize(2..=8))
            .set("SEED", random.u32(..))
            .set("SYMCOLL_MEMORY_LIMIT", "32M");
        let mut job = launch.start(rank);
        job.hears_all("ready");

        let mut killed = Vec::new();
        for _ in 0..random.usize(..4) {
            pause(random.u64(..60));
            let victim = random.usize(..launch.size);
            // A survivor that is stopped would learn late, so all stops come before the kills.
            if killed.is_empty() && random.bool() {
                job.signal(victim, SIGSTOP);
                pause(random.u64(..100));
                job.signal(victim, SIGCONT);
                stops += 1;
            } else if killed.iter().all(|&(rank, _)| rank != victim) {
                let is_exit = random.u8(..4) == 0;
                // A rank exits in its own time, so only a kill is timed.
                killed.push((victim, (!is_exit).then(now)));
                job.signal(victim, if is_exit { SIGUSR1 } else { SIGKILL });
                *(if is_exit { &mut exits } else { &mut kills }) += 1;
            }
        }
        let lost = Vec::from_iter(killed.iter().map(|&(rank, _)| rank));
        job.succeeds_without(&lost);

        for (turn, rank) in (0..launch.size).filter(|rank| !lost.contains(rank)).enumerate() {
            for line in job.log(rank).lines() {
                let numbers =
                    Vec::from_iter(line.split(' ').filter_map(|word| word.parse::<u128>().ok()));
                if line.starts_with("death") {
                    let (_, when) = killed
                        .iter()
                        .find(|kill| kill.0 as u128 == numbers[0])
                        .expect("a live rank was blamed");
                    detections.extend(when.map(|when| numbers[1] - when));
                } else if line.starts_with("calls") {
                    assert!(
                        numbers[1] as usize >= launch.size - lost.len(),
                        "a live rank was left out"
                    );
                    if turn == 0 {
                        (calls, subteams) = (calls + numbers[0], subteams + numbers[2]);
                    }
                }
            }
        }
        drop(job);
        launch.left_nothing();
        jobs += 1;
    }
    detections.sort();
    let at = |percent: usize| detections[(detections.len() - 1) * percent / 100] as f64 / 1000.0;
    println!("{jobs} jobs, {calls} verified collectives, {subteams} disturbed subteams");
    println!("{kills} kills, {exits} failing exits, {stops} stops");
    println!(
        "{} detections: median {:.1} ms, 99th percentile {:.1} ms, longest {:.1} ms",
        detections.len(),
        at(50),
        at(99),
        at(100)
    );
}
