//! A model of memory that knows what each byte holds, and who last wrote and read it.

use std::collections::BTreeMap;
use std::ops::Range;

/// The reduction of one call's inputs from `first` to `last`, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub call: u16,
    pub first: u16,
    pub last: u16,
    /// Where in those inputs the first byte came from.
    pub offset: usize,
}

impl Value {
    pub fn skip(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// A point in one rank's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    pub rank: u32,
    pub time: u32,
}

#[derive(Clone)]
struct Span {
    end: usize,
    /// `None` is garbage.
    value: Option<Value>,
    write: Option<Moment>,
}

/// One stretch of addresses. Bytes that were never written hold garbage.
#[derive(Clone, Default)]
pub struct Shadow {
    /// By their starts. They do not overlap.
    spans: BTreeMap<usize, Span>,
    /// The time of each read since the last write, by its start, end and rank. They may overlap.
    reads: BTreeMap<(usize, usize, u32), u32>,
    longest_read: usize,
}

/// An earlier access that is not ordered before this one.
pub struct Conflict(pub Moment);

impl Shadow {
    /// Reads `bytes`, and gives their values by offset from the start of the read.
    pub fn read(
        &mut self,
        bytes: Range<usize>,
        now: Moment,
        precedes: impl Fn(Moment) -> bool,
        values: &mut Vec<(usize, Option<Value>)>,
    ) -> Result<(), Conflict> {
        values.clear();
        let mut covered = bytes.end;
        for (&start, span) in
            self.spans.range(..bytes.end).rev().take_while(|(_, span)| span.end > bytes.start)
        {
            if let Some(write) = span.write.filter(|&write| !precedes(write)) {
                return Err(Conflict(write));
            }
            values.extend((span.end < covered).then(|| (span.end - bytes.start, None)));
            covered = start.max(bytes.start);
            values
                .push((covered - bytes.start, span.value.map(|value| value.skip(covered - start))));
        }
        values.extend((covered > bytes.start).then_some((0, None)));
        values.reverse();
        values.dedup_by(|next, run| next.1 == run.1.map(|value| value.skip(next.0 - run.0)));
        self.longest_read = self.longest_read.max(bytes.len());
        // A rank's later read stands for its earlier one: whatever follows the one follows both.
        self.reads.insert((bytes.start, bytes.end, now.rank), now.time);
        Ok(())
    }

    /// Writes one run of values to `bytes`.
    pub fn write(
        &mut self,
        bytes: Range<usize>,
        value: Option<Value>,
        now: Moment,
        precedes: impl Fn(Moment) -> bool,
    ) -> Result<(), Conflict> {
        let nearby = (bytes.start.saturating_sub(self.longest_read), 0, 0)..(bytes.end, 0, 0);
        let mut conflict = None;
        let superseded = self.reads.extract_if(nearby, |&(start, end, rank), &mut time| {
            if end > bytes.start && !precedes(Moment { rank, time }) {
                conflict = Some(Moment { rank, time });
            }
            start >= bytes.start && end <= bytes.end
        });
        superseded.for_each(drop);
        self.split(bytes.start);
        self.split(bytes.end);
        for (_, span) in self.spans.extract_if(bytes.clone(), |_, _| true) {
            conflict = conflict.or(span.write.filter(|&write| !precedes(write)));
        }
        self.spans.insert(bytes.start, Span { end: bytes.end, value, write: Some(now) });
        conflict.map_or(Ok(()), |moment| Err(Conflict(moment)))
    }

    fn split(&mut self, at: usize) {
        if let Some((&start, span)) =
            self.spans.range_mut(..at).next_back().filter(|(_, span)| span.end > at)
        {
            let rest = Span { value: span.value.map(|value| value.skip(at - start)), ..*span };
            span.end = at;
            self.spans.insert(at, rest);
        }
    }
}
