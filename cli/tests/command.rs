//! The `symcoll` command, as a user runs it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const SYMCOLL: &str = env!("CARGO_BIN_EXE_symcoll");
const QUICK: &str = "-n 2 -w 1";

/// Runs a shell command under a watchdog, with `$S` as the binary: its status, output and errors.
fn shell(script: &str) -> (i32, String, String) {
    let mut command = Command::new("timeout");
    let output =
        command.args(["-k", "5", "240", "sh", "-c", script]).env("S", SYMCOLL).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[track_caller]
fn succeeds(script: &str) -> String {
    let (status, output, errors) = shell(script);
    assert_eq!(status, 0, "{script}: {errors}");
    output
}

#[track_caller]
fn fails(script: &str, status: i32, message: &str) {
    let (found, _, errors) = shell(script);
    assert!(found == status && errors.contains(message), "{script}: status {found}, {errors}");
}

fn rows(flags: &str) -> Vec<serde_json::Value> {
    serde_json::from_str(&succeeds(&format!("$S bench --format json {flags}"))).unwrap()
}

#[test]
fn run_names_the_rank_that_fails_and_ends_the_others() {
    fails(
        "$S run -n 3 -- sh -c '[ $SYMCOLL_RANK = 1 ] && exit 7; exec sleep 600'",
        7,
        "rank 1 (pid",
    );
    fails(
        "$S run -n 2 -- sh -c '[ $SYMCOLL_RANK = 1 ] && kill -9 $$; trap \"\" TERM; exec sleep 600'",
        137,
        "SIGKILL",
    );
    fails("exec env --ignore-signal=CHLD $S run -n 2 -- false", 1, "failed with exit status: 1");
    fails("$S run -n 2 -- /no/such/program", 1, "cannot start /no/such/program");
    fails("$S run -n 1025 -- true", 2, "from 1 to 1024");
}

#[test]
fn bench_and_doctor_cover_npus() {
    let rows = rows(&format!(
        "--backend acl --ranks 3 --op allreduce,alltoall,put_signal -b 64 -e 1M -f 128 {QUICK}"
    ));
    assert!(rows.len() == 15 && rows.iter().all(|row| row["wrong"] == 0));
    fails("ASCEND_HOME_PATH=/nowhere $S bench --backend acl", 1, "cannot load libacl_rt.so");
    let report = succeeds("$S doctor");
    assert!(
        report.contains("backend acl    8 x ")
            && report.contains("emulated     signal set and add"),
        "{report}"
    );
}

#[test]
fn run_tells_the_others_of_a_rank_that_exits_before_joining() {
    for rank in [0, 2] {
        let script = format!("$S run -n 3 -- sh -c '[ $SYMCOLL_RANK = {rank} ] || exec $S bench'");
        fails(&script, 1, &format!("rank {rank} exited before start-up ended"));
    }
}

#[test]
fn run_passes_arguments_as_they_are() {
    assert_eq!(
        succeeds("$S run -n 1 -- printf '%s|' 'a b' '$HOME' -n --help"),
        "a b|$HOME|-n|--help|"
    );
}

#[test]
fn run_binds_ranks_only_when_there_are_enough_cores() {
    let cores = symcoll_runtime::host::cores::allowed().len();
    let counts =
        |flags: String| succeeds(&format!("$S run {flags} -- env -u OMP_NUM_THREADS nproc"));
    assert_eq!(counts(format!("-n {cores}")), "1\n".repeat(cores));
    assert_eq!(counts(format!("-n {cores} --no-bind")), format!("{cores}\n").repeat(cores));
    assert_eq!(counts(format!("-n {}", cores + 1)), format!("{cores}\n").repeat(cores + 1));
}

#[test]
fn run_forwards_signals_and_takes_its_ranks_with_it() {
    for (signal, farewells) in [(Signal::SIGTERM, 2), (Signal::SIGINT, 2), (Signal::SIGKILL, 0)] {
        let rank = "trap 'echo bye; exit' TERM INT; echo up; for i in $(seq 3000); do sleep 0.02; done; echo bored";
        let mut launcher = Command::new(SYMCOLL)
            .args(["run", "-n", "2", "--", "sh", "-c", rank])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.by_ref().take(2).eq(["up"; 2]));
        kill(Pid::from_raw(launcher.id() as i32), signal).unwrap();
        assert_eq!(Vec::from_iter(lines), vec!["bye"; farewells]);
        launcher.wait().unwrap();
    }
}

#[test]
fn the_innermost_launcher_wins() {
    let bench = format!("$S bench -e 8 {QUICK} --format csv");
    // Hydra's ranks have no job id, and are told apart by their launcher.
    let hydra =
        format!("for r in 0 1 2; do PMI_SIZE=3 PMI_RANK=$r sh -c \"{bench}; true\" & done; wait");
    let output = succeeds(&format!("$S run -n 2 -- sh -c '{hydra}'"));
    assert_eq!(output.matches(",3,cpu,").count(), 4, "{output}");
    assert!(succeeds(&format!("RANK=5 WORLD_SIZE=9 $S run -n 2 -- {bench}")).contains(",2,cpu,"));
}

#[test]
fn bench_verifies_every_operation() {
    let ops = "allreduce,broadcast,alltoall,alltoallv,allgather,reduce_scatter,reduce,gather,scatter,scan,sendrecv,put,get,put_signal,fetch_add,barrier";
    for (ranks, memory, mode) in
        [(1, "private", "loop"), (2, "private", "step"), (3, "symmetric", "fresh")]
    {
        let rows = rows(&format!(
            "--op {ops} --ranks {ranks} --memory {memory} --mode {mode} -b 1 -e 1M -f 100 -c 3 {QUICK}"
        ));
        assert_eq!(rows.len(), 4 * (9 * 2 + 5) + 2);
        assert!(rows.iter().all(|row| row["wrong"] == 0
            && row["time_us"].as_f64() > Some(0.0)
            && row["ranks"] == ranks));
    }
}

#[test]
fn bench_covers_every_valid_type_and_operator() {
    let rows = rows(&format!("-d ALL -o all --ranks 3 -b 5K -e 5KiB {QUICK}"));
    assert_eq!(rows.len(), 2 * (8 * 9 + 6 * 6));
    assert!(rows.iter().all(|row| row["wrong"] == 0));
}

#[test]
fn bench_reports_the_size_asked_for_and_the_bus_bandwidth() {
    let rows =
        rows(&format!("--op allgather --ranks 3 -d bfloat16 -b 1000001 -i 1M -e 2M -c 0 {QUICK}"));
    let row = &rows[0];
    assert!(
        rows.len() == 4
            && row["bytes"] == 1_000_001
            && row["count"] == 499_998
            && row["wrong"].is_null()
    );
    let number = |name: &str| row[name].as_f64().unwrap();
    assert!(
        (number("algbw") - 999.996 / number("time_us")).abs() < 1e-2
            && (number("busbw") - number("algbw") * 2.0 / 3.0).abs() < 1e-3
    );
    assert!(
        succeeds(&format!("$S bench -e 8 --format csv {QUICK}"))
            .starts_with("op,bytes,in_place,time_us,algbw,busbw,wrong,")
    );
    assert!(succeeds("$S bench -e 8").contains("# Wrong values      : 0 OK"));
}

#[test]
fn bench_refuses_bad_flags() {
    fails("$S bench -b 1M -e 1K", 1, "-b 1048576 is larger than -e 1024");
    fails("$S bench -b lots", 2, "expected a size");
    fails("$S bench -i 0", 1, "take a larger step");
    fails("CUDA_VISIBLE_DEVICES= $S bench --backend cuda", 1, "cu");
    fails("$S bench --backend hip --mode fresh", 1, "a GPU backend has --mode graph");
    fails("$S bench -f 1", 2, "--stepfactor");
    fails("$S bench -d float -o xor", 1, "xor needs integers");
    fails("$S bench -d complex", 2, "expected all, or one of i8");
    fails("$S bench --op broadcast -r 2", 1, "no such rank among 2");
    fails("$S bench -b 1000G", 1, "bytes of symmetric memory");
    fails("$S run -n 2 -- $S bench --ranks 3", 1, "the launcher started 2");
    fails("SYMCOLL_TIMEOUT=soon $S bench", 1, "SYMCOLL_TIMEOUT=\"soon\": expected");
}

#[test]
fn the_log_names_the_algorithm() {
    for (setting, memory, algorithm) in [
        ("", "symmetric", "direct"),
        ("", "private", "two-shot"),
        ("one-shot", "symmetric", "one-shot"),
    ] {
        let (_, _, log) = shell(&format!(
            "SYMCOLL_LOG=debug SYMCOLL_ALGORITHM={setting} $S bench -b 1M -e 1M --memory {memory} {QUICK}"
        ));
        assert!(
            log.contains(&format!(
                "on team \"world\", allreduce of 262144 x f32 sum: {algorithm}\n"
            )),
            "{log}"
        );
    }
}

#[test]
fn check_proves_small_teams_and_a_server() {
    for ranks in (1..=17).chain([64]) {
        assert!(succeeds(&format!("$S check --ranks {ranks}")).contains("sequences proved"));
    }
}

#[test]
fn doctor_reports_and_keeps_the_job_id_to_itself() {
    let report = succeeds("SYMCOLL_JOB=secret SYMCOLL_SIMD=baseline $S doctor");
    assert!(
        report.contains("self-test passed")
            && report.contains("SYMCOLL_SIMD=baseline")
            && !report.contains("secret")
    );
    let (status, report, _) = shell("SYMCOLL_THREADS=many $S doctor");
    assert!(status == 1 && report.contains("FAILED: SYMCOLL_THREADS"));
}

#[test]
fn check_covers_layouts_of_hosts() {
    assert!(succeeds("$S check --hosts 1+3").contains("allreduce"));
    fails("$S check --hosts 2x", 2, "--hosts");
}

#[test]
fn bench_draws_a_chart_and_shows_progress_on_a_terminal() {
    let sweep = format!("$S bench --op allreduce,put -b 64 -e 1M {QUICK}");
    let svg = succeeds(&format!(
        "f=$(mktemp --suffix ' a.SVG'); {sweep} --plot \"$f\" >/dev/null && cat \"$f\"; rm \"$f\""
    ));
    assert!(
        ["<svg", "Latency", "Bandwidth", "allreduce f32 sum", "put f32", "64K"]
            .iter()
            .all(|part| svg.contains(part)),
        "{svg}"
    );
    fails("$S bench --plot /no/such/folder.svg", 1, "--plot /no/such/folder.svg: No such file");
    fails("$S bench --plot chart.png", 1, "must end in .svg");
    assert!(
        succeeds(&format!("TERM=xterm script -qec \"{sweep}\" /dev/null")).contains("/16 cases")
    );
    assert_eq!(shell(&sweep).2, "");
}
