//! `symcoll check`: proves the algorithms for one number of ranks.

use std::io::{Write, stdout};

use symcoll_collectives::check::{cases, prove};

use crate::Outcome;

#[derive(clap::Args)]
pub struct Arguments {
    /// The number of ranks
    #[arg(long, value_parser = crate::ranks)]
    ranks: usize,
}

pub fn main(&Arguments { ranks }: &Arguments) -> Outcome {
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
