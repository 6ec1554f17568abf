//! A queue of rising positions, in two or three bytes for each run of consecutive ones.

use std::collections::VecDeque;
use std::ops::Range;

use crate::journal::frame::put_varint;
use crate::ledger::Ledger;
use crate::shrink::Shrink;

/// With one run it allocates nothing, since there may be a million of those.
#[derive(Clone, Debug, Default)]
pub struct Runs {
    /// Empty only if there is no `rest`.
    first: Range<u64>,
    rest: Option<Box<Rest>>,
}

#[derive(Clone, Debug)]
struct Rest {
    /// The runs between `first` and `last`, as `encode` writes them, and where they end.
    middle: VecDeque<u8>,
    middle_end: u64,
    last: Range<u64>,
}

/// Writes twice the distance from `end`, plus one if the run's length follows.
fn encode(bytes: &mut impl Extend<u8>, end: u64, run: &Range<u64>) {
    let length = run.end - run.start;
    put_varint(bytes, (run.start - end) << 1 | u64::from(length > 1));
    if length > 1 {
        put_varint(bytes, length);
    }
}

fn decode(bytes: &mut impl Iterator<Item = u8>, end: u64) -> Option<Range<u64>> {
    let mut varint = || {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = bytes.next()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    };
    let head = varint()?;
    let start = end.checked_add(head >> 1)?;
    Some(start..start.checked_add(if head & 1 == 1 { varint()? } else { 1 })?)
}

impl Runs {
    pub fn of(run: Range<u64>) -> Self {
        Self { first: run, rest: None }
    }

    /// Adds the part of `run` that is above all that it has.
    pub fn push(&mut self, mut run: Range<u64>) {
        let last = self.rest.as_mut().map_or(&mut self.first, |rest| &mut rest.last);
        run.start = run.start.max(last.end);
        if run.is_empty() {
        } else if last.is_empty() {
            *last = run;
        } else if last.end == run.start {
            last.end = run.end;
        } else if let Some(rest) = &mut self.rest {
            encode(&mut rest.middle, rest.middle_end, &rest.last);
            (rest.middle_end, rest.last) = (rest.last.end, run);
        } else {
            let (middle, middle_end) = (VecDeque::new(), self.first.end);
            self.rest = Some(Box::new(Rest { middle, middle_end, last: run }));
        }
    }

    /// Adds those of `other` that begin or end with an untouched position. Returns how many runs
    /// `other` had.
    pub fn append_untouched(&mut self, other: Self, ledger: &Ledger) -> u64 {
        let each = other.map(|run| self.push(ledger.next_untouched_in(run.clone())..run.end));
        each.count() as u64
    }

    /// Forgets the positions below `end`.
    pub fn skip_to(&mut self, end: u64) {
        while self.first.end <= end && self.next().is_some() {}
        self.first.start = self.first.start.max(end).min(self.first.end);
    }

    /// The first untouched position. Those before it are forgotten.
    pub fn first_untouched(&mut self, ledger: &Ledger) -> Option<u64> {
        loop {
            self.first.start = ledger.next_untouched_in(self.first.clone());
            if !self.first.is_empty() {
                return Some(self.first.start);
            }
            self.rest.as_ref()?;
            self.next();
        }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        let (mut bytes, mut end) = (Vec::new(), 0);
        for run in self {
            encode(&mut bytes, end, &run);
            end = run.end;
        }
        bytes
    }

    /// The positions in `bytes` that are `within` that range.
    pub fn from_bytes(bytes: &[u8], within: &Range<u64>) -> Self {
        let (mut bytes, mut runs, mut end) = (bytes.iter().copied(), Self::default(), 0);
        while let Some(run) = decode(&mut bytes, end) {
            runs.push(run.start.max(within.start)..run.end.min(within.end));
            end = run.end;
        }
        runs
    }
}

/// Takes the runs out, from the first on.
impl Iterator for Runs {
    type Item = Range<u64>;

    fn next(&mut self) -> Option<Range<u64>> {
        let end = self.first.end;
        let following = match &mut self.rest {
            None => end..end,
            Some(rest) if rest.middle.is_empty() => self.rest.take()?.last,
            Some(rest) => {
                rest.middle.shrink();
                decode(&mut std::iter::from_fn(|| rest.middle.pop_front()), end)?
            }
        };
        let first = std::mem::replace(&mut self.first, following);
        (!first.is_empty() || !self.first.is_empty()).then_some(first)
    }
}
