//! A reader's verdict on messages that it holds, and the events that record it.

use std::ops::Range;

use super::terms::Policy;
use crate::journal::Journals;
use crate::ledger::{Event, Outcome, Token};
use crate::queue::state::expiry;
use crate::queue::state::group::{Group, truncated};
use crate::sys::Micros;

const MAX_ERROR_BYTES: usize = 4 * 1024;
const MAX_TRACEBACK_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    For(Micros),
    Until(Micros),
}

impl Delay {
    pub fn end(self, now: Micros) -> Micros {
        match self {
            Self::For(duration) => now.saturating_add(duration),
            Self::Until(time) => time,
        }
    }

    /// When it ends. None if that is not after `now`.
    pub fn due(self, now: Micros) -> Option<Micros> {
        Some(self.end(now)).filter(|&due| due > now)
    }
}

/// Why a message failed.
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
        Event::Note { time, error: truncated(self.error, MAX_ERROR_BYTES), traceback }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Verdict<'a> {
    Ack,
    /// Spends an attempt. With no delay, the reader's policy gives one.
    Nack(Reason<'a>, Option<Delay>),
    /// Gives it back, and the attempt with it.
    Release(Delay),
    /// Makes it a dead letter at once.
    Reject(Reason<'a>),
    /// Settles nothing: the lease now ends this long from now.
    Extend(Micros),
}

/// Records `verdict` on `runs`, which the claim `token` holds. Returns the positions that were
/// released because an earlier message of their key went back.
pub fn record_verdict(
    (group, journals, now): (&mut Group, &Journals, Micros),
    (policy, token): (&Policy, Token),
    runs: &[Range<u64>],
    verdict: Verdict<'_>,
) -> Vec<u64> {
    let sys = journals.control().sys();
    if let Verdict::Ack = verdict {
        for run in runs {
            group.record(Event::Ack { first: run.start, count: run.end - run.start });
        }
        return Vec::new();
    }
    let (dead, mut returned) = (Outcome::Dead { holds_key: policy.holds_key }, Vec::new());
    let (is_crowded, random, mut recorded) = (journals.space().is_crowded(), sys.random(), None);
    // The messages of one verdict share one note, which is recorded for the first that needs it.
    let mut fail = |group: &mut Group, position, reason: Reason<'_>, outcome| {
        let note = group.note_to_repeat(position, outcome, is_crowded).unwrap_or_else(|| {
            *recorded.get_or_insert_with(|| match is_crowded {
                true => group.brief_note(journals, now, reason.error),
                false => group.record(reason.note(now)),
            })
        });
        Event::Fail { position, note, outcome }
    };
    // Failing a message releases those behind it in its key's line. The last goes first, so that
    // each gets the verdict itself.
    for position in runs.iter().flat_map(Range::clone).rev() {
        let Some(entry) = group.ledger().entry(position).filter(|e| e.token().is_some()) else {
            continue;
        };
        let event = match verdict {
            Verdict::Nack(reason, delay) => {
                let wait = policy.retry.wait_after(entry.attempts, random).map(Delay::For);
                // A retry with no wait is due at time zero, so that a step of the clock cannot
                // delay it.
                let due = wait.map(|wait| delay.unwrap_or(wait).due(now).unwrap_or(0));
                fail(group, position, reason, due.map_or(dead, |due| Outcome::Retry { due }))
            }
            Verdict::Reject(reason) => fail(group, position, reason, dead),
            Verdict::Release(delay) => Event::Release { position, due: delay.due(now) },
            Verdict::Extend(lease) => {
                let lease_end = Some(sys.monotonic() + lease);
                group.record(Event::Extend { position, token, lease_end });
                continue;
            }
            Verdict::Ack => unreachable!("it was recorded above"),
        };
        // A nack releases the key's later messages even at the last attempt, since its caller
        // cannot tell that it was the last. Only a reject that frees the key leaves them held.
        if policy.holds_key || !matches!(verdict, Verdict::Reject(_)) {
            for follower in group.ledger().held_followers(position).into_iter().rev() {
                group.record(Event::Release { position: follower, due: None });
                returned.push(follower);
            }
        }
        group.record(event);
    }
    expiry::trim_dead(group, journals);
    returned
}
