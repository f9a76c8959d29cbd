//! `symcoll check`: proves the algorithms for one number of ranks, or one layout of hosts.

use std::io::{Write, stdout};

use symcoll::limits::MAX_RANKS;
use symcoll_collectives::check::{across, cases, prove};
use symcoll_core::CallKind;
use symcoll_core::hosts::Hosts;

use crate::Outcome;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Arguments {
    /// The number of ranks, on one host
    #[arg(long, value_parser = crate::ranks)]
    ranks: Option<usize>,
    /// Hosts and their ranks, such as 128x8 or 1+3
    #[arg(long, value_parser = layout)]
    hosts: Option<Hosts>,
}

pub fn main(arguments: &Arguments) -> Outcome {
    arguments.hosts.as_ref().map_or_else(|| on_one_host(arguments.ranks.unwrap_or(1)), across_hosts)
}

fn layout(text: &str) -> Result<Hosts, String> {
    let mut sizes = Vec::new();
    for term in text.to_lowercase().split('+') {
        let (hosts, ranks) = term.split_once('x').unwrap_or(("1", term));
        sizes.extend(std::iter::repeat_n(crate::ranks(ranks.trim())?, crate::ranks(hosts.trim())?));
    }
    if sizes.len() < 2 || sizes.iter().sum::<usize>() > MAX_RANKS {
        return Err(format!("expected 2 or more hosts, and up to {MAX_RANKS} ranks in all"));
    }
    Ok(Hosts::new(
        sizes.into_iter().enumerate().flat_map(|(host, ranks)| std::iter::repeat_n(host, ranks)),
    ))
}

fn across_hosts(hosts: &Hosts) -> Outcome {
    const LONG: usize = 16 << 20;
    let (mut out, size) = (stdout().lock(), hosts.size());
    writeln!(
        out,
        "# {size} ranks on {} hosts. `rounds` is the longest chain of messages for one f32 a rank.",
        hosts.count()
    )?;
    writeln!(
        out,
        "# `bytes` is what the busiest host sends or receives where the longer buffer has about 16 MiB."
    )?;
    writeln!(
        out,
        "{:<16} {:>7} {:>7} {:>13} {:>13}",
        "collective", "rounds", "bound", "bytes", "bound"
    )?;
    for kind in CallKind::COLLECTIVES.into_iter().filter(|kind| !kind.to_string().ends_with('v')) {
        let count = LONG / size_of::<f32>() / if kind.has_blocks() { size } else { 1 };
        let (short, long, bound) = (
            across::measure(hosts, kind, 1)?,
            across::measure(hosts, kind, count)?,
            across::lower_bound(hosts, kind, count),
        );
        writeln!(
            out,
            "{kind:<16} {:>7} {:>7} {:>13} {:>13}",
            short.rounds, bound.rounds, long.bytes, bound.bytes
        )?;
    }
    writeln!(
        out,
        "{} calls proved: no deadlock, and every contribution in order",
        across::prove_all(hosts)?
    )?;
    Ok(0)
}

fn on_one_host(ranks: usize) -> Outcome {
    let mut out = stdout().lock();
    writeln!(
        out,
        "# {ranks} ranks. Figures are the busiest rank's, for one call of `count` x f32."
    )?;
    writeln!(
        out,
        "# `bytes` come to it from its peers; no algorithm can bring that below `bound`."
    )?;
    writeln!(
        out,
        "{:<16} {:<9} {:>6} {:>9} {:>7} {:>8} {:>13} {:>13}",
        "collective", "algorithm", "proofs", "count", "steps", "signals", "bytes", "bound"
    )?;
    let mut proofs = 0;
    for case in cases(ranks) {
        let costs = case
            .sequences
            .iter()
            .map(|calls| prove(ranks, calls))
            .collect::<Result<Vec<_>, _>>()?;
        let (name, proved, cost, call) = (case.name, costs.len(), costs[0], case.sequences[0][0]);
        match case.algorithm {
            Some(algorithm) => writeln!(
                out,
                "{name:<16} {algorithm:<9} {proved:>6} {:>9} {:>7} {:>8} {:>13} {:>13}",
                call.count,
                cost.steps,
                cost.signals,
                cost.bytes,
                call.lower_bound(ranks)
            )?,
            None => writeln!(out, "{name:<26} {proved:>6}")?,
        }
        proofs += proved;
    }
    writeln!(out, "{proofs} sequences proved: no deadlock, no race, every contribution in order")?;
    Ok(0)
}
