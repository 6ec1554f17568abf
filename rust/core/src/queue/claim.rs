//! Messages that a reader holds, and settling them.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::deliver::{Slice, Slices};
use super::group::Group;
use super::headroom::cut;
use super::item::{Record, RecordView};
use super::offer::Taken;
use super::reader::Reader;
use crate::control::{Patience, Seat};
use crate::error::{Error, Result};
use crate::journal::Journals;
use crate::ledger::{Event, Fate, Token};
use crate::sys::{Micros, unpoisoned};

const MAX_ERROR_BYTES: usize = 4 * 1024;
const MAX_TRACEBACK_BYTES: usize = 32 * 1024;

// What became of a message. It changes only under the main lock, so `Relaxed` will do.
const HELD: u8 = 0;
const ACKED: u8 = 1;
/// Nacked, released or rejected.
const GIVEN_UP: u8 = 2;
/// It went back because an earlier message of its key did.
const RETURNED: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    For(Micros),
    Until(Micros),
}

impl Delay {
    /// None if it is over at once.
    pub fn due(self, now: Micros) -> Option<Micros> {
        let due = match self {
            Self::For(duration) => now.saturating_add(duration),
            Self::Until(time) => time,
        };
        (due > now).then_some(due)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Reason<'a> {
    pub error: &'a str,
    pub traceback: Option<&'a str>,
}

impl Reason<'_> {
    /// Keeps an error's start, and a traceback's end.
    fn note(&self, time: Micros) -> Event<'_> {
        let traceback = self.traceback.and_then(|text| {
            (text.len().saturating_sub(MAX_TRACEBACK_BYTES)..).find_map(|start| text.get(start..))
        });
        Event::Note { time, error: cut(self.error, MAX_ERROR_BYTES), traceback }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Verdict<'a> {
    Ack,
    /// Spends an attempt. With no delay, the reader's policy gives one.
    Nack(Reason<'a>, Option<Delay>),
    Release(Delay),
    Reject(Reason<'a>),
    /// Settles nothing: holds on for this long from now.
    Extend(Micros),
}

#[derive(Clone, Copy, Debug)]
pub enum Which {
    One(usize),
    /// All that is not settled, and has not gone back.
    Rest,
}

/// The messages of one receive, in order.
pub struct Claim {
    reader: Reader,
    seat: Seat,
    token: Token,
    slices: Slices,
    states: SmallVec<[AtomicU8; 8]>,
}

/// A reader's claims that the program can still reach, so that an ack by position shows in them.
#[derive(Default)]
pub(super) struct Claims {
    by_token: FxHashMap<Token, Weak<Claim>>,
    purge_at: usize,
}

impl Claims {
    pub fn add(&mut self, claim: &Arc<Claim>) {
        if self.by_token.len() >= self.purge_at {
            self.by_token.retain(|_, claim| claim.strong_count() > 0);
            self.purge_at = 2 * self.by_token.len() + 8;
        }
        self.by_token.insert(claim.token, Arc::downgrade(claim));
    }
}

impl Claim {
    pub(super) fn new(reader: Reader, seat: Seat, Taken { token, slices }: Taken) -> Self {
        let count = slices.last().map_or(0, |last| last.before + last.len());
        Self { reader, seat, token, slices, states: (0..count).map(|_| HELD.into()).collect() }
    }

    #[allow(clippy::len_without_is_empty)] // It never is.
    pub fn len(&self) -> usize {
        self.states.len()
    }

    /// Whether nothing else keeps its reader open.
    pub fn is_last_of_its_reader(&self) -> bool {
        self.reader.is_last()
    }

    fn slice(&self, index: usize) -> (&Slice, usize) {
        let slice = &self.slices[self.slices.partition_point(|slice| slice.before <= index) - 1];
        (slice, index - slice.before)
    }

    pub fn record(&self, index: usize) -> Record {
        let (slice, within) = self.slice(index);
        Record { page: Arc::clone(&slice.page), index: slice.index + within }
    }

    pub fn views(&self) -> impl Iterator<Item = RecordView<'_>> {
        self.slices.iter().flat_map(|slice| {
            (slice.index..slice.index + slice.len()).map(|index| RecordView(slice.page.get(index)))
        })
    }

    pub fn position(&self, index: usize) -> u64 {
        let (slice, within) = self.slice(index);
        slice.positions.start + within as u64
    }

    /// It starts at 1.
    pub fn attempt(&self, index: usize) -> u32 {
        self.slice(index).0.attempt
    }

    /// Whether the program has said what is to become of it.
    pub fn is_settled(&self, index: usize) -> bool {
        matches!(self.states[index].load(Relaxed), ACKED | GIVEN_UP)
    }

    /// Whether, as far as this process knows, it is still this claim's.
    pub fn is_held(&self, index: usize) -> bool {
        self.states[index].load(Relaxed) == HELD
    }

    /// The indexes that `which` leaves to be settled. An ack may be repeated.
    fn open(&self, which: Which, verdict: &Verdict<'_>) -> Result<Range<usize>> {
        let Which::One(index) = which else {
            let first = (0..self.len()).find(|&index| self.is_held(index));
            return Ok(first.map_or(0..0, |first| first..self.len()));
        };
        match (self.states[index].load(Relaxed), verdict) {
            (HELD, _) => Ok(index..index + 1),
            (ACKED, Verdict::Ack) => Ok(0..0),
            _ => Err(Error::LeaseLost(self.position(index))),
        }
    }

    /// The positions of those among `indexes` that are held, as runs.
    fn runs(&self, indexes: Range<usize>) -> SmallVec<[Range<u64>; 1]> {
        let mut runs: SmallVec<[Range<u64>; 1]> = SmallVec::new();
        let first =
            self.slices.partition_point(|slice| slice.before + slice.len() <= indexes.start);
        for slice in self.slices[first..].iter().take_while(|slice| slice.before < indexes.end) {
            let within =
                indexes.start.max(slice.before)..indexes.end.min(slice.before + slice.len());
            for index in within.filter(|&index| self.is_held(index)) {
                let position = slice.positions.start + (index - slice.before) as u64;
                match runs.last_mut() {
                    Some(run) if run.end == position => run.end += 1,
                    _ => runs.push(position..position + 1),
                }
            }
        }
        runs
    }

    fn mark(&self, state: u8, applies: impl Fn(u64) -> bool) {
        let positions = self.slices.iter().flat_map(|slice| slice.positions.clone());
        for (position, known) in positions.zip(&self.states) {
            if known.load(Relaxed) == HELD && applies(position) {
                known.store(state, Relaxed);
            }
        }
    }

    fn mark_acked(&self, acked: &Range<u64>) {
        for slice in &self.slices {
            let Range { start, end } = slice.positions;
            for position in start.max(acked.start)..end.min(acked.end) {
                self.states[slice.before + (position - start) as usize].store(ACKED, Relaxed);
            }
        }
    }

    /// Records the verdict on `runs`, which are held. Returns what went back along with them.
    fn record_verdict(
        &self,
        (group, journals, now): (&mut Group, &Journals, Micros),
        runs: &[Range<u64>],
        verdict: Verdict<'_>,
    ) -> Vec<u64> {
        let (policy, sys) = (&self.reader.terms().policy, journals.control.sys());
        if let Verdict::Ack = verdict {
            for run in runs {
                group.record(Event::Ack { first: run.start, count: run.end - run.start });
            }
            return Vec::new();
        }
        let (dead, mut returned) = (Fate::Dead { holds_key: policy.holds_key }, Vec::new());
        let (is_crowded, random, mut recorded) = (journals.is_crowded(), sys.random(), None);
        let mut fail = |group: &mut Group, position, reason: Reason<'_>, fate| {
            let note = group.note_to_repeat(position, fate, is_crowded).unwrap_or_else(|| {
                *recorded.get_or_insert_with(|| match is_crowded {
                    true => group.brief_note(journals, now, reason.error),
                    false => group.record(reason.note(now)),
                })
            });
            Event::Fail { position, note, fate }
        };
        // From the back, or a key's first message would take the others along, unjudged.
        for position in runs.iter().flat_map(Range::clone).rev() {
            let Some(entry) = group.ledger.entry(position).filter(|e| e.token().is_some()) else {
                continue;
            };
            let event = match verdict {
                Verdict::Nack(reason, delay) => {
                    let wait = policy.retry.wait_after(entry.attempts, random).map(Delay::For);
                    // No wait is due at time zero, which no step of the clock can put off.
                    let due = wait.map(|wait| delay.unwrap_or(wait).due(now).unwrap_or(0));
                    fail(group, position, reason, due.map_or(dead, |due| Fate::Retry { due }))
                }
                Verdict::Reject(reason) => fail(group, position, reason, dead),
                Verdict::Release(delay) => Event::Release { position, due: delay.due(now) },
                Verdict::Extend(lease) => {
                    let lease_end = Some(sys.monotonic() + lease);
                    group.record(Event::Extend { position, token: self.token, lease_end });
                    continue;
                }
                Verdict::Ack => unreachable!("it was recorded above"),
            };
            // A nack gives back those behind it even at the last attempt: its caller cannot tell.
            if policy.holds_key || !matches!(verdict, Verdict::Reject(_)) {
                for follower in group.ledger.held_followers(position).into_iter().rev() {
                    group.record(Event::Release { position: follower, due: None });
                    returned.push(follower);
                }
            }
            group.record(event);
        }
        group.trim_dead(journals);
        returned
    }

    /// Applies `verdict` to all of `which`, or on `LeaseLost` to none.
    pub fn settle(&self, which: Which, verdict: Verdict<'_>, patience: Patience<'_>) -> Result<()> {
        self.settle_within(which, verdict, patience, None)
    }

    /// `settle` for an event loop. It fails with `Busy`, and changes nothing, rather than wait.
    pub fn try_settle(&self, which: Which, verdict: Verdict<'_>) -> Result<()> {
        self.settle_within(which, verdict, Patience::NONE, Some(super::reader::POLL_LIMIT))
    }

    fn settle_within(
        &self,
        which: Which,
        verdict: Verdict<'_>,
        patience: Patience<'_>,
        limit: Option<Micros>,
    ) -> Result<()> {
        if self.open(which, &verdict)?.is_empty() {
            return Ok(());
        }
        let (local, _, mut wait) = self.reader.enter(patience)?;
        if let Some(limit) = limit {
            wait = wait.strictly(limit);
        }
        let (terms, seat) = (self.reader.terms(), local.store.control.seat);
        local.store.locked(&wait, |state| {
            let (indexes, now) = (self.open(which, &verdict)?, state.now);
            let runs = self.runs(indexes.clone());
            let outcome = state.with_group(terms.id, |group, journals| {
                group.end_leases(journals, now);
                let hold = group.ledger.hold(self.token);
                let is_ours = seat == self.seat && hold.is_some_and(|hold| terms.owns(hold, seat));
                let lost = runs.iter().find_map(|run| match is_ours {
                    true => group.ledger.first_not_held(run.clone(), self.token),
                    false => Some(run.start),
                });
                Ok(match lost {
                    Some(position) => Err(Error::LeaseLost(position)),
                    None => Ok(self.record_verdict((group, journals, now), &runs, verdict)),
                })
            })?;
            let mut returned = outcome?;
            let settled = match verdict {
                Verdict::Extend(_) => return Ok(()),
                Verdict::Ack => ACKED,
                _ => GIVEN_UP,
            };
            let held = indexes.filter(|&index| self.is_held(index));
            held.for_each(|index| self.states[index].store(settled, Relaxed));
            if !returned.is_empty() {
                returned.sort_unstable();
                self.mark(RETURNED, |position| returned.binary_search(&position).is_ok());
            }
            Ok(())
        })
    }
}

type Held = Vec<(Range<u64>, Token)>;

impl Reader {
    fn ack_chosen(
        &self,
        patience: Patience<'_>,
        choose: impl Fn(&Group, Seat) -> Result<Held>,
    ) -> Result<()> {
        let (local, own, wait) = self.enter(patience)?;
        local.store.locked(&wait, |state| {
            let now = state.now;
            let chosen = state.with_group(self.terms().id, |group, journals| {
                group.end_leases(journals, now);
                Ok(choose(group, journals.control.seat).inspect(|chosen| {
                    for (run, _) in chosen {
                        group.record(Event::Ack { first: run.start, count: run.end - run.start });
                    }
                }))
            })??;
            let claims = unpoisoned(&own.claims);
            for (run, token) in chosen {
                let claim = claims.by_token.get(&token).and_then(Weak::upgrade);
                claim.inspect(|claim| claim.mark_acked(&run));
            }
            Ok(())
        })
    }

    /// Acks a message that this reader holds. Of one that is settled already it does nothing.
    pub fn ack(&self, position: u64, patience: Patience<'_>) -> Result<()> {
        self.ack_chosen(patience, |Group { ledger, .. }, seat| {
            let entry = ledger.entry(position);
            let is_ours =
                |&token: &Token| ledger.hold(token).is_some_and(|h| self.terms().owns(h, seat));
            match entry.and_then(|entry| entry.token()).filter(is_ours) {
                Some(token) => Ok(vec![(position..position + 1, token)]),
                None if entry.is_none() && position < ledger.cursor() => Ok(Vec::new()),
                None => Err(Error::LeaseLost(position)),
            }
        })
    }

    /// Acks all that this reader holds below `end`.
    pub fn ack_up_to(&self, end: u64, patience: Patience<'_>) -> Result<()> {
        self.ack_chosen(patience, |group, seat| {
            let held = group.ledger.held_where(|hold| self.terms().owns(hold, seat)).into_iter();
            let below = held.map(|(run, token)| (run.start..run.end.min(end), token));
            Ok(below.filter(|(run, _)| !run.is_empty()).collect())
        })
    }
}
