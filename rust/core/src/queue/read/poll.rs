//! One look at a group for one reader: a claim, or else how soon to look again.
//!
//! Before it delivers, a poll takes messages back from dead holders, drops expired ones, and
//! applies the quarantine rule. It never waits for a message: `Reader` does that, between polls.

use std::sync::atomic::Ordering::Relaxed;

use super::delivery::{Delivery, Stop, Taken};
use super::in_order;
use super::terms::{BatchLimit, Kinds, Terms};
use crate::control::Wait;
use crate::error::{Damage, Error, Result};
use crate::journal::{Found, ITEMS, JournalId, Journals, Receipt};
use crate::queue::item::Item;
use crate::queue::state::group::Group;
use crate::queue::state::leases::{self, Probe, has_other_holders};
use crate::queue::state::lookup::STEP;
use crate::queue::state::poison::{HeldPoison, Rule};
use crate::queue::state::{State, expiry, lookup};
use crate::queue::store::Store;
use crate::queue::watch::Watch;
use crate::sys::{MILLISECOND, Micros};

/// The longest that an event loop's thread waits for the lock.
pub const POLL_LIMIT: Micros = 2 * MILLISECOND;
/// A death notifies nobody, so while other processes hold messages a waiter probes them this often.
const WATCH_HOLDERS: Micros = 100 * MILLISECOND;
/// How long a reader waits for another process's sync before it looks at its own timeout again.
const WAIT_FOR_SYNC: Micros = 20 * MILLISECOND;
/// Freed disk space notifies nobody, so a reader that a full disk has stopped looks this often.
const WATCH_DISK: Micros = 500 * MILLISECOND;

/// How one call asks for messages.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub terms: &'a Terms,
    pub limit: BatchLimit,
    /// For a reader that asks: the messages that it may claim beside the kinds it has allowed.
    pub permit: Option<Kinds<'a>>,
    /// Whether it may lead a sync that holds messages back.
    pub may_sync: bool,
    /// It is armed if there is nothing to claim.
    pub watch: Option<&'a Watch>,
}

/// What one hold of the lock came to. Every receive returns this through several calls, so what is
/// rare is boxed.
enum PollResult {
    Taken {
        taken: Taken,
        poison: Option<Box<HeldPoison>>,
    },
    Damaged(Box<Damage>),
    /// The queue is complete, and the group has settled all of it.
    Ended,
    /// There is more to do: give up the lock, and poll again.
    Again,
    /// With a receipt, there are messages that wait for a sync.
    Nothing {
        retry_in: Micros,
        receipt: Option<Receipt>,
    },
}

fn nothing(retry_in: Micros) -> PollResult {
    PollResult::Nothing { retry_in, receipt: None }
}

/// Claims what there is. The inner error says how soon to poll again if nothing is notified.
pub fn poll(
    store: &Store,
    request: Request<'_>,
    wait: &Wait<'_>,
) -> Result<std::result::Result<Taken, Micros>> {
    let Request { mut may_sync, watch, .. } = request;
    loop {
        let result = store.locked(wait, |state| {
            let result = poll_once(state, &request)?;
            if let (Some(watch), PollResult::Nothing { retry_in, receipt }) = (watch, &result) {
                watch.arm(if receipt.is_some() { 0 } else { *retry_in });
            }
            Ok(result)
        })?;
        match result {
            PollResult::Taken { taken, .. } => return Ok(Ok(taken)),
            PollResult::Damaged(damage) => return Err(Error::Corrupt(damage)),
            PollResult::Ended => {
                let shown = store.control().dir.shown();
                return Err(Error::Complete(format!(
                    "the queue {shown} is complete, and nothing is left"
                )));
            }
            PollResult::Again if wait.is_strict() && wait.is_over() => {
                return Err(Error::Busy(store.control().seat.pid()));
            }
            PollResult::Again => store.give_way(wait)?,
            PollResult::Nothing { retry_in, receipt: None } => return Ok(Err(retry_in)),
            PollResult::Nothing { retry_in, receipt: Some(receipt) } => {
                if !std::mem::take(&mut may_sync) {
                    return Ok(Err(retry_in.min(WAIT_FOR_SYNC)));
                }
                // The writer may have died, or may not be waiting for a sync, so the reader leads
                // it. A failure is for the writer to report.
                let sync_wait = Wait::strict(store.control().sys(), WAIT_FOR_SYNC);
                let _ = store.await_durable(receipt, &sync_wait);
            }
        }
    }
}

fn poll_once(state: &mut State, request: &Request<'_>) -> Result<PollResult> {
    let terms = request.terms;
    state.journals().limits().check_partitions(Some(terms.partitions.load(Relaxed)))?;
    let (now, quarantines) = (state.now(), terms.policy.quarantines);
    let rule = if quarantines { state.quarantine_rule(terms.id)? } else { Some(Rule::Mix) };
    let result = state.with_group(terms.id, |group, journals| {
        match poll_group(group, journals, (request, now), rule)? {
            PollResult::Nothing { .. }
                if journals.limits().is_complete
                    && lookup::backlog(journals, group.ledger())? == 0 =>
            {
                Ok(PollResult::Ended)
            }
            result => Ok(result),
        }
    })?;
    if let PollResult::Taken { poison: Some(poison), .. } = &result
        && quarantines
    {
        state.hold_poison(**poison);
    }
    Ok(result)
}

/// `rule` is None if the group had no poison message when the rule was asked for.
fn poll_group(
    group: &mut Group,
    journals: &mut Journals,
    (request @ &Request { terms, limit, permit, .. }, now): (&Request<'_>, Micros),
    rule: Option<Rule>,
) -> Result<PollResult> {
    // `committed` is read first, so that if a sync ends during this poll, the receipt below makes
    // the caller poll again.
    let committed = journals.committed();
    let mut retry_in = Micros::MAX;
    // A reader that finds nothing probes the other holders before it waits, and then looks once
    // more.
    for probe in [Probe::IfDue, Probe::Now] {
        leases::reclaim(group, journals, now, probe)?;
        if group.ledger().totals().paused {
            return Ok(nothing(Micros::MAX));
        }
        if rule == Some(Rule::Wait) {
            return Ok(nothing(WATCH_HOLDERS));
        }
        if !expiry::drop_old(group, journals, now)? {
            return Ok(PollResult::Again);
        }
        if let Some(result) = claim_poison(group, journals, (request, now), rule)? {
            return Ok(result);
        }
        let mut delivery = Delivery::new(group, journals, terms, now, (limit, permit));
        let stop = delivery.run()?;
        match stop {
            Stop::NoRoom => retry_in = retry_in.min(WATCH_DISK),
            Stop::Limited => retry_in = retry_in.min(WATCH_HOLDERS),
            _ => {}
        }
        if let Some(result) = conclude(delivery.finish(), Some(stop), None) {
            return Ok(result);
        }
        if group.ledger().first_poison().is_some() {
            // The delivery has woken a poison message's retry, which needs a rule.
            if rule.is_none() {
                return Ok(PollResult::Again);
            }
            // The rule changes with time, and so does a limit that holds a poison message back.
            retry_in = retry_in.min(WATCH_HOLDERS);
        }
        if !has_other_holders(group.ledger(), journals.control().seat) {
            break;
        }
    }
    let receipt = journals.held_back(committed);
    Ok(PollResult::Nothing {
        retry_in: retry_in.min(next_timer(group, journals, terms, now)),
        receipt,
    })
}

/// Claims one poison message, if there is one and `rule` allows. None lets the other messages go
/// on.
fn claim_poison(
    group: &mut Group,
    journals: &mut Journals,
    (&Request { terms, limit, permit, .. }, now): (&Request<'_>, Micros),
    rule: Option<Rule>,
) -> Result<Option<PollResult>> {
    if group.ledger().first_poison().is_none() {
        return Ok(None);
    }
    let quarantined = match rule {
        None => return Ok(Some(PollResult::Again)),
        Some(Rule::PassOver | Rule::Wait) => return Ok(None),
        Some(rule) => rule == Rule::Quarantine,
    };
    let (id, limit) = (group.id(), BatchLimit { items: limit.items.min(1), ..limit });
    let in_turn = in_order::poison_in_turn(group.ledger(), terms.policy.retry.attempts);
    for (position, is_out_of_attempts) in in_turn.into_iter().filter(|it| it.0 < terms.end()) {
        let mut delivery = Delivery::new(group, journals, terms, now, (limit, permit));
        if quarantined {
            delivery.quarantine();
        }
        let (stop, taken) = (delivery.claim_entry(position)?, delivery.finish());
        let poison = HeldPoison { group: id, position, token: taken.token, is_out_of_attempts };
        if let Some(result) = conclude(taken, stop, Some(poison)) {
            return Ok(Some(result));
        }
    }
    Ok(None)
}

/// The result of a delivery that has ended. None if it found nothing.
fn conclude(taken: Taken, stop: Option<Stop>, poison: Option<HeldPoison>) -> Option<PollResult> {
    let is_empty = taken.slices.is_empty();
    match stop {
        Some(Stop::Damaged(damage)) => Some(PollResult::Damaged(damage.into())),
        Some(Stop::Drained | Stop::NoRoom | Stop::Limited) if is_empty => None,
        Some(Stop::Yield) | None if is_empty => Some(PollResult::Again),
        _ => Some(PollResult::Taken { taken, poison: poison.filter(|_| !is_empty).map(Box::new) }),
    }
}

/// How soon something can happen to the group that nobody notifies: a retry or a delay falls due, a
/// lease or a block ends, or a holder dies.
fn next_timer(group: &mut Group, journals: &Journals, terms: &Terms, now: Micros) -> Micros {
    let (control, (lookahead, ledger)) = (journals.control(), group.lookahead());
    let block = lookahead.lanes.get(&terms.lanes()).and_then(|lanes| lanes.selection.first_timer());
    // A delayed message that is due and still waits is held up by a full disk.
    let first_due = ledger.first_due().filter(|&(due, _)| due > now);
    let timers = [ledger.first_retry(), first_due].into_iter().flatten().map(|timer| timer.0);
    let lease = ledger.first_lease().map(|(end, _)| end - control.sys().monotonic());
    let holders = has_other_holders(ledger, control.seat).then_some(WATCH_HOLDERS);
    let waits = timers.chain(block).map(|due| due.saturating_sub(now)).chain(lease).chain(holders);
    waits.min().unwrap_or(Micros::MAX).max(0)
}

/// Whether there seems to be enough to fill `limit`. It is an estimate, which ignores keys and limits, and
/// does not look far past delayed messages.
pub fn has_full_batch(state: &mut State, id: JournalId, limit: BatchLimit) -> Result<bool> {
    // No more is coming, so it is as full as it will get.
    if state.journals().limits().is_complete {
        return Ok(true);
    }
    let now = state.now();
    state.with_group(id, |group, journals| {
        let (ledger, committed) = (group.ledger(), journals.committed());
        let (mut items, mut bytes, mut from) = (ledger.ready_count(), 0, ledger.cursor());
        if limit.bytes == u64::MAX
            && items + lookup::untouched(journals, ledger, committed)? < limit.items
        {
            return Ok(false);
        }
        let mut delayed = 0;
        while from < committed && items < limit.items && bytes < limit.bytes && delayed < STEP {
            let Found::Page(page) = journals.read(ITEMS, from)? else { return Ok(true) };
            let records = page.iter_from(from).take_while(|record| record.position < committed);
            let records = records.filter(|record| ledger.is_untouched(record.position));
            for item in records.filter_map(|record| Item::parse(record.bytes)) {
                if item.due.is_none_or(|due| due <= now) {
                    (items, bytes) = (items + 1, bytes + item.body.len() as u64);
                } else {
                    delayed += 1;
                }
            }
            from = ledger.next_untouched(page.next.position);
        }
        Ok(items >= limit.items || bytes >= limit.bytes)
    })
}
