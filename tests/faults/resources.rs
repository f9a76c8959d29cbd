//! Hosts that are short of something, or forbid something.

use nix::libc;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::Pid;
use symcoll::{Error, Op, Result, Team};
use symcoll_runtime::host::cores;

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

fn step(code: u32, jt: u8, jf: u8, k: u32) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt, jf, k }
}

/// Makes each of `calls` fail with EPERM, as a container's profile does.
fn deny(calls: &[libc::c_long]) {
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0)];
    for &call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, 0, 1, call as u32));
        steps.push(step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    filter(&steps);
}

/// Installs a seccomp filter, which allows whatever `steps` let pass.
fn filter(steps: &[libc::sock_filter]) {
    let mut filter = [steps, &[step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW)]].concat();
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the program outlives the call, which copies it.
    let status =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(status, 0);
}

/// Runs a job of one rank, which gets a function that sets how many bytes the host seems to have free.
pub fn with_mock_meminfo(rank: impl FnOnce(&dyn Fn(usize)) -> Result<()>) {
    let shell = "f=$(mktemp) && mount --bind $f /proc/meminfo && rm $f && exec \"$@\"";
    let wrapper = ["unshare", "--mount", "sh", "-c", shell, "sh"].map(Into::into).into();
    let set_available = |bytes: usize| {
        std::fs::write("/proc/meminfo", format!("MemAvailable: {} kB\n", bytes >> 10)).unwrap()
    };
    Launch { wrapper, ..Launch::new(1) }.start(|| rank(&set_available)).succeeds_without(&[]);
}

#[test]
fn as_root_small_allocations_and_teams_are_checked_too() {
    with_mock_meminfo(|set_available| {
        let world = symcoll::init()?;
        set_available(0);
        pause(5);
        fails(
            world.buffer::<u8>(1),
            &["on team \"world\", rank 0 needs 1 bytes", "0 are available"],
        );
        assert!(matches!(world.split(0, 0), Err(Error::Exhausted(_))));
        set_available(1 << 30);
        world.split(0, 0).map(drop)
    });
}

/// The filter refuses only `fallocate` with a mode, as gVisor does.
#[test]
fn freed_memory_is_reused_where_holes_cannot_be_punched() {
    let mut job = Launch::new(2).set("SYMCOLL_MEMORY_LIMIT", "40M").start(|| {
        filter(&[
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, 0, 3, libc::SYS_fallocate as u32),
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 24),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, 0, 0),
            step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EOPNOTSUPP as u32),
        ]);
        let world = symcoll::init()?;
        for megabytes in 1..20 {
            let mut buffer = world.buffer::<u8>(megabytes << 20)?;
            assert!(buffer.iter().all(|&byte| byte == 0));
            buffer.fill(1);
        }
        Ok(())
    });
    job.succeeds_without(&[]);
}

#[test]
#[cfg(feature = "fabric")]
fn a_lack_of_address_space_across_hosts_is_no_abort() {
    let mut job = Launch::on_fabric(2).start(|| {
        let world = symcoll::init()?;
        let (team, mut data) = (world.split(0, 0)?, vec![1u8; 16 << 20]);
        let status = std::fs::read_to_string("/proc/self/statm").unwrap();
        let limit = status.split(' ').next().unwrap().parse::<u64>().unwrap() * 4096 + (8 << 20);
        setrlimit(Resource::RLIMIT_AS, limit, limit).unwrap();
        team.barrier()?;
        match team.allreduce_in_place(&mut data, Op::Sum) {
            Ok(()) => assert!(data.iter().all(|&sum| sum == 2)),
            lacking => fails(lacking, &["cannot allocate", "bytes"]),
        }
        world.close()
    });
    job.succeeds_without(&[]);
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
                symcoll_runtime::host::memory::budget().total / 2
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
fn oversubscribed_and_unequal_masks_work_and_are_left_alone() {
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
