//! Ranks that fork.

use std::io::{Read, Write};

use nix::sys::signal::Signal::SIGSEGV;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use symcoll::{Error, Op, Settings};

use crate::resources::with_mock_meminfo;
use crate::support::job::Launch;

/// How a child ends that runs `check` once its parent has run `meanwhile`.
fn forked(check: impl FnOnce() -> bool, meanwhile: impl FnOnce()) -> WaitStatus {
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the child only reads memory, and ends with `_exit`.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            reader.read_exact(&mut [0]).unwrap();
            // SAFETY: it ends this process.
            unsafe { nix::libc::_exit((!check()).into()) }
        }
        ForkResult::Parent { child } => {
            meanwhile();
            writer.write_all(&[0]).unwrap();
            waitpid(child, None).unwrap()
        }
    }
}

#[test]
fn a_child_sees_the_values_at_the_fork() {
    let mut job = Launch::new(1).start(|| {
        let world = symcoll::init()?;
        let (mut kept, mut freed, window) =
            (world.buffer::<u8>(1 << 20)?, world.buffer::<u8>(1 << 20)?, world.window::<u8>(1)?);
        (kept[0], freed[0]) = (7, 7);
        window.write(0, &[7])?;
        let addresses = [kept.as_ptr(), freed.as_ptr(), window.peer_ptr(0)?];
        // SAFETY: the child has its own copy of each.
        let is_unchanged = || addresses.iter().all(|at| unsafe { at.read_volatile() } == 7);
        let status = forked(is_unchanged, || {
            kept[0] = 8;
            drop(freed);
            window.write(0, &[8]).unwrap();
        });
        assert!(matches!(status, WaitStatus::Exited(_, 0)), "{status:?}");
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
fn as_root_a_child_faults_on_what_could_not_be_copied() {
    with_mock_meminfo(|set_available| {
        let world = symcoll::init()?;
        let (small, large) = (world.buffer::<u8>(1)?, world.buffer::<u8>(8 << 20)?);
        set_available(4 << 20);
        nix::sys::prctl::set_dumpable(false).unwrap();
        assert!(matches!(forked(|| small[0] == 0, || {}), WaitStatus::Exited(_, 0)));
        assert!(matches!(forked(|| large[0] == 0, || {}), WaitStatus::Signaled(_, SIGSEGV, _)));
        Ok(())
    });
}

#[test]
fn a_child_cannot_harm_the_team() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        let (mut buffer, window) = (world.buffer::<u32>(1 << 18)?, world.window::<u32>(1)?);
        buffer.fill(1);
        let peer_word = window.peer_ptr(0).or_else(|_| window.peer_ptr(world.rank()))?;
        let request = world.start_recv([0u8], 1 - world.rank(), 0);
        // SAFETY: the other threads hold no lock that the child needs, and it ends with `_exit`.
        match unsafe { fork() }.unwrap() {
            ForkResult::Child => {
                let was_readable = buffer[77] == 1;
                buffer.fill(9);
                // SAFETY: the window has one element on every rank.
                unsafe { peer_word.write(9) };
                world.abort("from the child");
                let outcomes = [
                    world.barrier(),
                    world.buffer::<u8>(1).map(drop),
                    world.put_one(window.at(0), 9, 0),
                    window.read(0, &mut [0]),
                    window.peer_ptr(0).map(drop),
                    window.wait(0, 0).map(drop),
                    world.send(&[9u8], 0, 0),
                    world.start(|team| team.barrier()).wait(),
                    request.wait().map(drop),
                    world.shrink().map(drop),
                    world.close(),
                ];
                drop((buffer, window));
                let own_job = symcoll::run_threads(2, Settings::default(), |world| world.barrier());
                let is_right = was_readable
                    && own_job.is_ok()
                    && outcomes.iter().all(|outcome| *outcome == Err(Error::Forked));
                // SAFETY: it ends this process.
                unsafe { nix::libc::_exit((!is_right).into()) }
            }
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)))
            }
        }
        world.allreduce_in_place(&mut buffer, Op::Sum)?;
        assert!(buffer.iter().all(|&sum| sum == 2) && window.fetch(0)? == 0);
        world.send(&[3u8], 1 - world.rank(), 0)?;
        assert_eq!(request.wait()?.0, [3]);
        world.close()
    });
    job.succeeds_without(&[]);
}
