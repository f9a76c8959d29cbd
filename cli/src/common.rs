//! What the subcommands share.

use symcoll::limits::MAX_RANKS;

/// The result of a subcommand. By default it is the exit status. An error is printed, and exits with 1.
pub type Outcome<T = u8> = Result<T, Box<dyn std::error::Error>>;

/// Parses a number of ranks.
pub fn ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("expected a whole number from 1 to {MAX_RANKS}"))
}
