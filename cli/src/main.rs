//! The `symcoll` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    let this = std::env::current_exe().map_or_else(|_| "symcoll".into(), Into::into);
    symcoll_cli::main(&[this], std::env::args_os().skip(1).collect()).into()
}
