//! `symcoll doctor`: describes this machine and tests each backend, for a bug report.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write, stdout};
use std::process::Command;

use nix::sys::resource::Resource::{RLIMIT_AS, RLIMIT_FSIZE, RLIMIT_NOFILE};
use nix::sys::resource::{RLIM_INFINITY, getrlimit};
use symcoll::device::{Backend, DeviceTeam};
use symcoll::limits::{MAX_ALLOCATION, MAX_RANKS, MAX_TEAMS};
use symcoll::{Launcher, Settings, Simd};
use symcoll_kernels::Processor;
use symcoll_runtime::host::{cores, memory};

use crate::common::Outcome;

/// The arguments of the `symcoll bench` that serves as a self-test.
const SELF_TEST: &str = "--op allreduce,alltoall,broadcast,put_signal -b 64 -e 1M -f 128 -n 3 -w 1";

/// Exits with 1 if a backend is available but fails its self-test.
pub fn main(this: &[OsString]) -> Outcome {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    say("symcoll", env!("CARGO_PKG_VERSION"))?;
    say("system", format!("Linux {} on {}", kernel.trim(), std::env::consts::ARCH))?;

    let (allowed, usable) = (cores::allowed(), std::thread::available_parallelism()?);
    let (first, last) = cores::caches();
    say("cores", format!("{} allowed, {usable} within the quota: {allowed:?}", allowed.len()))?;
    say("caches", format!("{} KiB first level, {} KiB last level", first >> 10, last >> 10))?;
    let simd = Settings::from_env().map_or(Simd::Avx512, |settings| settings.simd);
    say("vectors", Processor::detect(simd).name())?;
    let memory::Budget { available, total, .. } = memory::budget();
    say("memory", format!("{} MiB available of {} MiB", available >> 20, total >> 20))?;

    let limit = |resource| match getrlimit(resource) {
        Ok((RLIM_INFINITY, _)) => "unlimited".into(),
        Ok((limit, _)) => limit.to_string(),
        Err(error) => error.to_string(),
    };
    let [files, size, space] = [RLIMIT_NOFILE, RLIMIT_FSIZE, RLIMIT_AS].map(limit);
    say("ulimits", format!("descriptors {files}, file size {size}, address space {space}"))?;
    let gib = MAX_ALLOCATION >> 30;
    say("limits", format!("{MAX_RANKS} ranks, {MAX_TEAMS} teams a rank, {gib} GiB an allocation"))?;
    say("launcher", Launcher::detect().map_or("none", |launcher| launcher.name))?;

    // The job's id and the secret are passwords, and a bug report is public.
    let public = std::env::vars_os()
        .filter(|(name, _)| name != "SYMCOLL_JOB" && name != "SYMCOLL_SECRET")
        .map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let ours = Vec::from_iter(public.filter(|entry| entry.starts_with("SYMCOLL_")));
    say("settings", if ours.is_empty() { "defaults".into() } else { ours.join(" ") })?;

    // This prints a backend's line, given what was `found` of it, and returns whether it works.
    let mut has_failed = false;
    let mut report = |name: &str, found: symcoll::Result<String>| {
        let outcome = found.map(|found| (found, self_test(this, name)));
        has_failed |= matches!(outcome, Ok((_, Err(_))));
        let state = match &outcome {
            Ok((found, Ok(()))) => format!("{found}self-test passed"),
            Ok((found, Err(error))) => format!("{found}FAILED: {error}"),
            Err(error) => format!("not available: {error}"),
        };
        say(&format!("backend {name}"), state).map(|()| matches!(outcome, Ok((_, Ok(())))))
    };
    report("cpu", Ok(String::new()))?;
    report("fabric", symcoll_fabric::describe().map(|found| found + " on loopback, "))?;
    for &backend in Backend::ALL {
        let describe = |count| Ok(format!("{count} x {}, ", backend.device_name(0)?));
        if report(&backend.to_string(), backend.devices().and_then(describe))? {
            let operations = |world| Ok(DeviceTeam::new(&world, backend, 0)?.operations());
            for operation in symcoll::run_threads(1, Settings::default(), operations)?.concat() {
                say(if operation.is_native { "  native" } else { "  emulated" }, operation.name)?;
            }
        }
    }
    Ok(has_failed.into())
}

fn say(topic: &str, text: impl Display) -> io::Result<()> {
    writeln!(stdout(), "{topic:<14} {text}")
}

/// Runs verified collectives and signals among three new processes.
fn self_test(this: &[OsString], name: &str) -> Outcome<()> {
    Settings::from_env()?;
    let (backend, transport) = if name == "fabric" { ("cpu", name) } else { (name, "auto") };
    let mut command = Command::new(&this[0]);
    command.args(&this[1..]).args(["run", "-n", "3", "--"]);
    command.args(this).args(["bench", "--backend", backend]).args(SELF_TEST.split(' '));
    command.env("SYMCOLL_TIMEOUT", "2min").env("SYMCOLL_TRANSPORT", transport);
    let output = command.env_remove("SYMCOLL_INTERFACE").output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    if output.status.success() { Ok(()) } else { Err(errors.trim().into()) }
}
