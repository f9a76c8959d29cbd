//! Hosts that are short of something, or forbid something.

use nix::libc;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::Pid;
use symcoll::{Error, Op, Result, Team};
use symcoll_cpu::host::cores;

use crate::support::job::{Launch, variable};
use crate::support::oracle::Arena;
use crate::support::random::{Dice, MOST_BYTES};
use crate::{die, fails, own_rank, pause};

fn works(world: &Team) -> Result<()> {
    let (mut arena, mut dice) =
        (Arena::new(world, MOST_BYTES * world.size())?, Dice::new(5, world.rank()));
    (0..400).try_for_each(|_| {
        let (spec, placement) = dice.call(world.size());
        dice.dawdle();
        arena.run(world, spec, placement).map(drop)
    })
}

/// Makes each of `calls` fail with EPERM, as a container's profile does.
fn deny(calls: &[libc::c_long]) {
    let step = |code: u32, jt, jf, k| libc::sock_filter { code: code as u16, jt, jf, k };
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0)];
    for &call in calls {
        filter.push(step(libc::BPF_JMP | libc::BPF_JEQ, 0, 1, call as u32));
        filter.push(step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    filter.push(step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the program outlives the call, which copies it.
    let status =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(status, 0);
}

#[test]
fn as_root_strict_containers_work_and_see_a_death() {
    let shell = "mount -t tmpfs -o size=1M none /dev/shm && \"$@\"; exit $?";
    let wrapper = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", shell, "sh"]
        .map(Into::into)
        .into();
    let mut job = Launch { wrapper, ..Launch::new(3) }.start(|| {
        deny(&[
            libc::SYS_process_vm_readv,
            libc::SYS_pidfd_getfd,
            libc::SYS_pidfd_open,
            libc::SYS_membarrier,
        ]);
        let world = symcoll::init()?;
        works(&world)?;
        world.barrier()?;
        if world.rank() == 2 {
            pause(100);
            die();
        }
        fails(world.barrier(), &["rank 2 (pid", "died"]);
        Ok(())
    });
    job.succeeds_without(&[2]);
}

#[test]
fn every_rank_hears_that_one_lacks_memory_and_the_team_goes_on() {
    for limit in ["setting", "address space", "file size", "host"] {
        let mut job = Launch::new(3).set("LIMIT", limit).start(|| {
            let (mut settings, limit) =
                (symcoll::Settings::default(), variable::<String>("LIMIT").unwrap());
            match (own_rank(), limit.as_str()) {
                (1, "setting") => settings.set("SYMCOLL_MEMORY_LIMIT", "64 m")?,
                (1, "address space") => setrlimit(Resource::RLIMIT_AS, 1 << 30, 1 << 30).unwrap(),
                (1, "file size") => setrlimit(Resource::RLIMIT_FSIZE, 1 << 29, 1 << 29).unwrap(),
                _ => {}
            }
            let world = symcoll::init_with(&symcoll::Launcher::identity()?, settings)?;
            let bytes = if limit == "host" {
                symcoll_cpu::host::memory::budget().total / 2
            } else {
                260 << 20
            };
            let outcome = world.buffer::<u8>(bytes);
            assert!(matches!(outcome, Err(Error::Exhausted(_))));
            fails(outcome, &[&format!("{bytes} bytes")]);
            fails(world.window::<u64>(usize::MAX / 2), &["one allocation holds"]);
            works(&world)
        });
        job.succeeds_without(&[]);
    }
}

#[test]
fn every_rank_hears_that_descriptors_ran_out() {
    // One descriptor lets a rank reach the others, and tell them.
    for (starved, spare) in [(0, 3), (2, 1)] {
        let mut job = Launch::new(3).set("STARVED", starved).set("SPARE", spare).start(|| {
            let (identity, mut hoard) = (symcoll::Launcher::identity()?, Vec::new());
            let starved: usize = variable("STARVED").unwrap();
            if own_rank() == starved {
                pause(300);
                setrlimit(Resource::RLIMIT_NOFILE, 64, 64).unwrap();
                hoard.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
                hoard.drain(..variable::<usize>("SPARE").unwrap());
            }
            let outcome = symcoll::init_with(&identity, symcoll::Settings::default());
            fails(outcome, &[&format!("rank {starved} needs"), "free file descriptors"]);
            Ok(())
        });
        job.succeeds_without(&[]);
    }
}

#[test]
fn too_many_teams_are_refused() {
    let mut job = Launch::new(1).start(|| {
        let world = symcoll::init()?;
        let mut teams = (1..symcoll::limits::MAX_TEAMS)
            .map(|_| world.split(0, 0))
            .collect::<Result<Vec<_>>>()?;
        fails(world.split(0, 0), &["4096 teams, which is the limit"]);
        teams.pop();
        world.split(0, 0)?.allreduce_in_place(&mut [1], Op::Sum)
    });
    job.succeeds_without(&[]);
}

#[test]
fn crowded_and_unequal_masks_work_and_are_left_alone() {
    for (size, confined) in [(2, 2), (3, 1), (8, 0)] {
        let mut job = Launch::new(size).set("CONFINED", confined).start(|| {
            if own_rank() < variable("CONFINED").unwrap() {
                let mut mask = CpuSet::new();
                mask.set(cores::allowed()[0])
                    .and_then(|()| sched_setaffinity(Pid::from_raw(0), &mask))
                    .unwrap();
            }
            let before = cores::allowed();
            works(&symcoll::init()?).map(|()| assert_eq!(cores::allowed(), before))
        });
        job.succeeds_without(&[]);
    }
}

#[test]
fn a_flush_to_zero_mode_does_not_change_the_bits() {
    let mut job = Launch::new(2).start(|| {
        let world = symcoll::init()?;
        let tiny = || std::hint::black_box(f32::from_bits(1));
        // SAFETY: the only arithmetic that follows is this test's own.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("ldmxcsr [{}]", in(reg) &[0x9fc0u32, 0x7f80][world.rank()]);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("msr fpcr, {}", in(reg) [1u64 << 24, 3 << 22][world.rank()]);
        }
        let mut data = [tiny(), [1.0, 0.75 * f32::EPSILON][world.rank()]];
        world.allreduce_in_place(&mut data, Op::Sum)?;
        assert_eq!(data.map(f32::to_bits), [2, 0x3f80_0001]);
        assert_eq!((tiny() + tiny()).to_bits(), [0, 2][world.rank()]);
        Ok(())
    });
    job.succeeds_without(&[]);
}
