//! `symcoll doctor`: what a bug report needs to say about a machine.

use std::ffi::OsString;
use std::io::{Write, stdout};
use std::process::Command;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use symcoll::device::{Backend, DeviceTeam, Operation};
use symcoll::limits::{MAX_ALLOCATION, MAX_RANKS, MAX_TEAMS};
use symcoll::{Error, Launcher, Settings, Simd};
use symcoll_kernels::Processor;
use symcoll_runtime::host::{cores, memory};

use crate::Outcome;

pub fn main(this: &[OsString]) -> Outcome {
    let say = |topic: &str, text: String| writeln!(stdout(), "{topic:<14} {text}");
    let settings = Settings::from_env();
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    say("symcoll", env!("CARGO_PKG_VERSION").into())?;
    say("system", format!("Linux {} on {}", kernel.trim(), std::env::consts::ARCH))?;

    let (allowed, usable) = (cores::allowed(), std::thread::available_parallelism()?);
    let (first, last) = cores::caches();
    say("cores", format!("{} allowed, {usable} within the quota: {allowed:?}", allowed.len()))?;
    say("caches", format!("{} KiB first level, {} KiB last level", first >> 10, last >> 10))?;
    let simd = settings.as_ref().map_or(Simd::Avx512, |settings| settings.simd);
    say("vectors", Processor::detect(simd).name().into())?;
    let budget = memory::budget();
    say(
        "memory",
        format!("{} MiB available of {} MiB", budget.available >> 20, budget.total >> 20),
    )?;

    let limit = |resource| match getrlimit(resource) {
        Ok((RLIM_INFINITY, _)) => "unlimited".into(),
        Ok((limit, _)) => limit.to_string(),
        Err(error) => error.to_string(),
    };
    let [files, size, space] =
        [Resource::RLIMIT_NOFILE, Resource::RLIMIT_FSIZE, Resource::RLIMIT_AS].map(limit);
    say("ulimits", format!("descriptors {files}, file size {size}, address space {space}"))?;
    say(
        "limits",
        format!(
            "{MAX_RANKS} ranks, {MAX_TEAMS} teams a rank, {} GiB an allocation",
            MAX_ALLOCATION >> 30
        ),
    )?;
    say("launcher", Launcher::detect().map_or("none", |launcher| launcher.name).into())?;

    // The job's id is its password, and a report is public.
    let variables =
        std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let is_secret = |entry: &str| {
        ["SYMCOLL_JOB=", "SYMCOLL_SECRET="].iter().any(|name| entry.starts_with(name))
    };
    let ours = Vec::from_iter(
        variables.filter(|entry| entry.starts_with("SYMCOLL_") && !is_secret(entry)),
    );
    say("settings", if ours.is_empty() { "defaults".into() } else { ours.join(" ") })?;

    let mut has_failed = false;
    let mut report = |name: &str, found: symcoll::Result<String>| {
        let verdict =
            || settings.as_ref().map_err(Error::to_string).and_then(|_| self_test(this, name));
        let outcome = found.map(|found| (found, verdict()));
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
        let found = backend
            .devices()
            .and_then(|count| Ok(format!("{count} x {}, ", backend.device_name(0)?)));
        if report(&backend.to_string(), found)? {
            for operation in operations(backend)? {
                say(if operation.is_native { "  native" } else { "  emulated" }, operation.name)?;
            }
        }
    }
    Ok(has_failed.into())
}

fn operations(backend: Backend) -> symcoll::Result<Vec<Operation>> {
    let alone = |world| Ok(DeviceTeam::new(&world, backend, 0)?.operations());
    Ok(symcoll::run_threads(1, Settings::default(), alone)?.concat())
}

/// Runs verified collectives and signals among three new processes.
fn self_test(this: &[OsString], backend: &str) -> Result<(), String> {
    let (backend, transport) =
        if backend == "fabric" { ("cpu", backend) } else { (backend, "auto") };
    let mut command = Command::new(&this[0]);
    command
        .args(&this[1..])
        .args(["run", "-n", "3", "--"])
        .args(this)
        .envs([("SYMCOLL_TIMEOUT", "2min"), ("SYMCOLL_TRANSPORT", transport)])
        .env_remove("SYMCOLL_INTERFACE");
    command.args([
        "bench",
        "--backend",
        backend,
        "--op",
        "allreduce,alltoall,broadcast,put_signal",
    ]);
    command.args(["-b", "64", "-e", "1M", "-f", "128", "-n", "3", "-w", "1"]);
    let output = command.output().map_err(|error| error.to_string())?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| String::from_utf8_lossy(&output.stderr).trim().into())
}
