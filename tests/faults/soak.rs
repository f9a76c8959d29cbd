//! Random collectives, with random kills, stops and delays.
//!
//! `SOAK_SECONDS` and `SOAK_SEED` set its length and its seed. With `--nocapture` it prints its
//! counts, and how long the survivors took to learn of each death.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use symcoll::{Cause, Op, Result, Team};

use crate::pause;
use crate::support::job::{Launch, variable};
use crate::support::oracle::Arena;
use crate::support::random::{Dice, MOST_BYTES};

fn now() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros()
}

/// Makes verified calls until a rank's `deadline` has passed.
fn work(team: &Team, arena: &mut Arena<Team>, deadline: Instant, calls: &mut u128) -> Result<()> {
    let mut dice = Dice::new(variable::<u64>("SEED").unwrap() + team.size() as u64, team.rank());
    let mut is_over = [0u8];
    while is_over == [0] {
        for _ in 0..20 {
            let (spec, placement) = dice.call(team.size());
            dice.dawdle();
            arena.run(team, spec, placement)?;
            *calls += 1;
        }
        team.allreduce(&[(Instant::now() > deadline).into()], &mut is_over, Op::Or)?;
    }
    Ok(())
}

fn rank() -> Result<()> {
    let mut team = symcoll::init()?;
    let (own, mut arena, mut calls) =
        (team.rank(), Arena::new(&team, MOST_BYTES * team.size())?, 0);
    eprintln!("ready");
    while let Err(error) =
        work(&team, &mut arena, Instant::now() + Duration::from_millis(300), &mut calls)
    {
        let Some(&Cause::Died { rank, .. }) = error.cause() else { return Err(error) };
        eprintln!("death {} {}", team.world_ranks()[rank], now());
        team = team.shrink()?;
        assert_eq!(team.world_ranks()[team.rank()], own);
    }
    eprintln!("calls {calls} {}", team.size());
    Ok(())
}

#[test]
fn soak() {
    let mut random = fastrand::Rng::with_seed(variable("SOAK_SEED").unwrap_or(1));
    let (started, length) =
        (Instant::now(), Duration::from_secs(variable("SOAK_SECONDS").unwrap_or(10)));
    let (mut jobs, mut calls, mut kills, mut stops, mut detections) = (0, 0, 0, 0, Vec::new());
    while started.elapsed() < length {
        let launch = Launch::new(random.usize(2..=8)).set("SEED", random.u32(..));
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
                killed.push((victim, now()));
                job.signal(victim, SIGKILL);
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
                    detections.push(numbers[1] - when);
                } else if line.starts_with("calls") {
                    assert!(
                        numbers[1] as usize >= launch.size - lost.len(),
                        "a live rank was left out"
                    );
                    calls += if turn == 0 { numbers[0] } else { 0 };
                }
            }
        }
        drop(job);
        launch.left_nothing();
        (jobs, kills) = (jobs + 1, kills + lost.len());
    }
    detections.sort();
    let at = |percent: usize| detections[(detections.len() - 1) * percent / 100] as f64 / 1000.0;
    println!("{jobs} jobs, {calls} verified collectives, {kills} kills, {stops} stops");
    println!(
        "{} detections: median {:.1} ms, 99th percentile {:.1} ms, longest {:.1} ms",
        detections.len(),
        at(50),
        at(99),
        at(100)
    );
}
