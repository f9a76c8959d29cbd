//! Safe code that tries to reach memory which is not its own.

use std::sync::{Barrier, Mutex};

use symcoll::{Cause, Op, Settings};

use crate::support::job::Launch;
use crate::{fails, own_rank, pause};

/// Dropping a buffer writes to its peers' parts, so they must not have been reused meanwhile.
#[test]
fn a_buffer_that_outlives_its_teams_harms_no_peer() {
    let mut job = Launch::new(1).start(|| {
        let (step, kept) = (Barrier::new(2), Mutex::new(None));
        let ranks = symcoll::run_threads(2, Settings::default(), |world| {
            let (solo, buffer) = (world.split(world.rank(), 0)?, world.buffer::<u8>(1 << 20)?);
            if world.rank() == 1 {
                *kept.lock().unwrap() = Some(buffer);
                drop((solo, world));
                step.wait();
                return Ok(());
            }
            step.wait();
            pause(100);
            drop(buffer);
            let fresh = solo.buffer::<u8>(2 << 20)?;
            drop(kept.lock().unwrap().take());
            assert!(fresh.iter().all(|&byte| byte == 0));
            Ok(())
        });
        ranks.map(drop)
    });
    job.succeeds_without(&[]);
}

#[test]
fn a_stray_message_does_not_pass_for_a_member_s_memory() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        if world.rank() == 1 {
            world.send::<u8>(&[], 0, 5)?;
        }
        fails(world.subteam_among(&[0, 1], 5), &["another message with tag 5"]);
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
fn a_panic_in_the_interrupt_check_fails_the_team() {
    let mut job = Launch::new(2).start(|| {
        let mut settings = Settings::default();
        static IS_ARMED: Mutex<bool> = Mutex::new(false);
        settings.interrupted = || {
            let is_armed = *IS_ARMED.lock().unwrap();
            assert!(!is_armed, "on purpose");
            false
        };
        let world = symcoll::init_with(&symcoll::Launcher::identity()?, settings)?;
        let mut buffer = world.buffer::<u32>(1 << 20)?;
        while own_rank() == 1 && world.check().is_ok() {
            pause(5);
        }
        *IS_ARMED.lock().unwrap() = true;
        let error = world.allreduce_in_place(&mut buffer, Op::Sum).unwrap_err();
        assert!(matches!(error.cause(), Some(Cause::Interrupted { rank: 0 })), "{error}");
        Ok(())
    });
    job.succeeds_without(&[]);
}
