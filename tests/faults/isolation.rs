//! A call fails on one team, in memory that a healthy team shares.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::libc;
use nix::sys::signal::Signal::{SIGCONT, SIGSEGV, SIGSTOP};
use nix::sys::signal::{SigHandler, signal};
use symcoll::{Op, Result, Team};

use crate::support::job::Launch;
use crate::{fails, pause};

const BLOCK: usize = 8 << 20;

/// An allgather into `output`, in which rank 1 stalls for a second just as it starts to write.
fn fail_under_a_stalled_writer(world: &Team, output: &mut [u8]) -> Result<()> {
    static INPUT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn stall(_: i32) {
        pause(1000);
        // SAFETY: it is the mapping below.
        unsafe { libc::mprotect(INPUT.load(Relaxed) as *mut _, BLOCK, libc::PROT_READ) };
    }
    let (team, mut input) = (world.split(0, 0)?, memmap2::MmapMut::map_anon(BLOCK).unwrap());
    input.fill(9);
    if team.rank() == 1 {
        INPUT.store(input.as_ptr().expose_provenance(), Relaxed);
        // SAFETY: the handler makes the pages readable again, with the same contents.
        unsafe {
            signal(SIGSEGV, SigHandler::Handler(stall)).unwrap();
            libc::mprotect(input.as_mut_ptr().cast(), BLOCK, libc::PROT_NONE);
        }
    }
    team.barrier()?;
    team.set_timeout(Duration::from_millis([400, 60_000][team.rank()]));
    fails(team.allgather(&input, output), &["rank 0 gave up"]);
    Ok(())
}

#[test]
fn a_window_that_is_cut_off_from_a_late_writer_fails_its_own_team() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        let window = world.window::<u8>(2 * BLOCK)?;
        // SAFETY: no one-sided call touches the window meanwhile.
        let output =
            unsafe { std::slice::from_raw_parts_mut(window.peer_ptr(world.rank())?, 2 * BLOCK) };
        fail_under_a_stalled_writer(&world, output)?;
        fails(world.put(&window, 0, &[5], 0), &["failed while a stalled rank was writing"]);
        Ok(())
    });
    job.succeeds_without(&[]);
}

/// There is room for one buffer only.
#[test]
fn a_buffer_that_is_cut_off_stays_right_and_its_memory_comes_back() {
    let mut job = Launch::new(2).set("SYMCOLL_MEMORY_LIMIT", "30M").start(|| {
        let world = symcoll::init()?;
        for _ in 0..2 {
            let mut buffer = world.buffer::<u8>(2 * BLOCK)?;
            assert!(buffer.iter().all(|&byte| byte == 0));
            fail_under_a_stalled_writer(&world, &mut buffer)?;
            buffer.fill(1);
            world.allreduce_in_place(&mut buffer, Op::Sum)?;
            assert!(buffer.iter().all(|&sum| sum == 2));
            drop(buffer);
            world.barrier()?;
        }
        Ok(())
    });
    job.succeeds_without(&[]);
}

/// Rank 1 is stopped while it waits in the call, and so has written nothing.
#[test]
fn a_peer_that_was_only_waiting_harms_no_other_team() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        let (window, team) = (world.window::<u8>(BLOCK)?, world.split(0, 0)?);
        // SAFETY: no one-sided call touches the window meanwhile.
        let array =
            unsafe { std::slice::from_raw_parts_mut(window.peer_ptr(world.rank())?, BLOCK) };
        eprintln!("calling");
        if world.rank() == 0 {
            std::io::stdin().lines().next();
            team.set_timeout(Duration::from_millis(100));
        }
        fails(team.allreduce_in_place(array, Op::Sum), &["rank 0 gave up"]);
        eprintln!("failed");
        world.barrier()?;
        world.put(&window, 0, &vec![5; BLOCK], 1 - world.rank())?;
        world.barrier()?;
        assert_eq!(window.fetch(BLOCK / 2)?, 5);
        Ok(())
    });
    job.hears_all("calling");
    pause(300);
    job.signal(1, SIGSTOP);
    pause(50);
    job.close_input(0);
    job.hears(0, "failed");
    job.signal(1, SIGCONT);
    job.succeeds_without(&[]);
}

#[test]
fn an_allocation_on_a_team_that_fails_is_given_back() {
    let mut job = Launch::new(2).set("SYMCOLL_MEMORY_LIMIT", "30M").start(|| {
        let world = symcoll::init()?;
        for _ in 0..3 {
            fails(
                world.split(0, 0)?.buffer::<u8>(2 * BLOCK + world.rank()),
                &["but rank 1 made buffer"],
            );
        }
        Ok(())
    });
    job.succeeds_without(&[]);
}
