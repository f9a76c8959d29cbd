//! Agreement on an error: if a step of a collective allocation fails on one rank, all return that error.

use bytemuck::{Pod, Zeroable};
use symcoll_core::{Error, Result};

/// Bytes of an error's message that one allgather carries.
const TEXT: usize = 256;

/// One rank's contribution to an allgather of [`agree`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Report {
    value: [u64; 2],
    /// The length of the rank's error message, or zero if it succeeded.
    length: usize,
    is_exhausted: u64,
    text: [u8; TEXT],
}

/// Returns every rank's value, or else the error of the lowest rank that has one.
///
/// `allgather` returns every rank's report. It is called once, unless a message is too long for one
/// report. `describe` builds the error from the rank, its message, and whether it ran out of a resource.
pub fn agree(
    own: Result<[u64; 2], &Error>,
    allgather: impl Fn(&[Report]) -> Result<Vec<Report>>,
    describe: impl FnOnce(usize, &str, bool) -> Error,
) -> Result<Vec<[u64; 2]>> {
    let message = own.err().map(Error::to_string).unwrap_or_default();
    let is_exhausted = matches!(own, Err(Error::Exhausted(_))).into();
    let gather_from = |start: usize| {
        let mut text = [0; TEXT];
        text.iter_mut().zip(message.bytes().skip(start)).for_each(|(cell, byte)| *cell = byte);
        let value = own.unwrap_or_default();
        allgather(&[Report { value, length: message.len(), is_exhausted, text }])
    };
    let reports = gather_from(0)?;
    let Some(rank) = reports.iter().position(|report| report.length != 0) else {
        return Ok(reports.iter().map(|report| report.value).collect());
    };
    let (failed, mut text) = (reports[rank], reports[rank].text.to_vec());
    while text.len() < failed.length {
        text.extend(gather_from(text.len())?[rank].text);
    }
    Err(describe(rank, &String::from_utf8_lossy(&text[..failed.length]), failed.is_exhausted != 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_longer_than_a_report_arrives_whole() {
        let message = "é, and a compiler's log. ".repeat(100);
        let after_a_healthy_rank = |own: &[Report]| Ok(vec![Report::zeroed(), own[0]]);
        let describe = |rank, text: &str, _| Error::Device(format!("{rank}: {text}"));
        let agreed = agree(Err(&Error::Device(message.clone())), after_a_healthy_rank, describe);
        assert_eq!(agreed.unwrap_err().to_string(), format!("1: {message}"));
    }
}
