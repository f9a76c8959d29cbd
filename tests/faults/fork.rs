//! Ranks that fork.

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use symcoll::{Error, Op, Settings};

use crate::support::job::Launch;

#[test]
fn a_child_cannot_harm_the_team() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        let (mut buffer, window) = (world.buffer::<u32>(1 << 18)?, world.window::<u32>(1)?);
        buffer.fill(1);
        let request = world.start_recv([0u8], 1 - world.rank(), 0);
        // SAFETY: the other threads hold no lock that the child needs, and it ends with `_exit`.
        match unsafe { fork() }.unwrap() {
            ForkResult::Child => {
                let was_readable = buffer[77] == 1;
                buffer.fill(9);
                // SAFETY: the window has one element on rank 0.
                unsafe { window.peer_ptr(0)?.write(9) };
                world.abort("from the child");
                let outcomes = [
                    world.barrier(),
                    world.buffer::<u8>(1).map(drop),
                    world.put_one(window.at(0), 9, 0),
                    window.read(0, &mut [0]),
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
