//! One look at a group for one reader: a claim, or else how soon to look again.
//!
//! Before it delivers, a poll takes messages back from dead holders, drops expired ones, and
//! applies the quarantine rule. It never waits for a message: `Reader` does that, between polls.

use super::delivery::{Delivery, Stop, Taken};
use super::select;
use super::terms::{BatchLimit, Terms};
use crate::control::Wait;
use crate::error::{Damage, Error, Result};
use crate::journal::{Found, ITEMS, JournalId, Journals, Receipt};
use crate::ledger::Ledger;
use crate::queue::item::Item;
use crate::queue::state::group::{Group, STEP};
use crate::queue::state::leases::{self, Probe, has_other_holders};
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
    /// Whether it may lead a sync that holds messages back.
    pub may_sync: bool,
    /// It is armed if there is nothing to claim.
    pub watch: Option<&'a Watch>,
}

/// What one hold of the lock came to.
enum PollResult {
    Taken {
        taken: Taken,
        poison: Option<HeldPoison>,
    },
    Damaged(Damage),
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
    let Request { terms, limit, mut may_sync, watch } = request;
    loop {
        let result = store.locked(wait, |state| {
            let result = poll_once(state, terms, limit)?;
            if let (Some(watch), PollResult::Nothing { retry_in, receipt }) = (watch, &result) {
                watch.arm(if receipt.is_some() { 0 } else { *retry_in });
            }
            Ok(result)
        })?;
        match result {
            PollResult::Taken { taken, .. } => return Ok(Ok(taken)),
            PollResult::Damaged(damage) => return Err(damage.into()),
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

fn poll_once(state: &mut State, terms: &Terms, limit: BatchLimit) -> Result<PollResult> {
    let (now, quarantines) = (state.now(), terms.policy.quarantines);
    let rule = if quarantines { state.quarantine_rule(terms.id)? } else { Some(Rule::Mix) };
    let result = state.with_group(terms.id, |group, journals| {
        poll_group(group, journals, (terms, now, limit), rule)
    })?;
    if let PollResult::Taken { poison: Some(poison), .. } = result
        && quarantines
    {
        state.hold_poison(poison);
    }
    Ok(result)
}

/// `rule` is None if the group had no poison message when the rule was asked for.
fn poll_group(
    group: &mut Group,
    journals: &mut Journals,
    request @ (terms, now, limit): (&Terms, Micros, BatchLimit),
    rule: Option<Rule>,
) -> Result<PollResult> {
    // `committed` is read first, so that if a sync ends during this poll, the receipt below makes
    // the caller poll again.
    let committed = journals.committed();
    // The rule changes with time, so a poison message that is passed over is looked at again.
    let mut retry_in = if rule == Some(Rule::PassOver) { WATCH_HOLDERS } else { Micros::MAX };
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
        if !expiry::drop_expired(group, journals, now)? {
            return Ok(PollResult::Again);
        }
        if let Some(result) = claim_poison(group, journals, request, rule)? {
            return Ok(result);
        }
        let mut delivery = Delivery::new(group, journals, terms, now, limit);
        let stop = delivery.run()?;
        let has_no_room = matches!(stop, Stop::NoRoom);
        if let Some(result) = conclude(delivery.finish(), Some(stop), None) {
            return Ok(result);
        }
        // The delivery has woken a poison message's retry, which needs a rule.
        if rule.is_none() && group.ledger().first_poison().is_some() {
            return Ok(PollResult::Again);
        }
        if has_no_room {
            retry_in = retry_in.min(WATCH_DISK);
        }
        if !has_other_holders(group.ledger(), journals.control().seat) {
            break;
        }
    }
    let receipt = journals.held_back(committed);
    Ok(PollResult::Nothing {
        retry_in: retry_in.min(next_timer(group.ledger(), journals, now)),
        receipt,
    })
}

/// Claims one poison message, if there is one and `rule` allows. None lets the other messages go
/// on.
fn claim_poison(
    group: &mut Group,
    journals: &mut Journals,
    (terms, now, limit): (&Terms, Micros, BatchLimit),
    rule: Option<Rule>,
) -> Result<Option<PollResult>> {
    let Some((position, is_out_of_attempts)) =
        select::next_poison(group.ledger(), terms.policy.retry.attempts)
    else {
        return Ok(None);
    };
    let quarantined = match rule {
        None => return Ok(Some(PollResult::Again)),
        Some(Rule::PassOver | Rule::Wait) => return Ok(None),
        Some(rule) => rule == Rule::Quarantine,
    };
    let (id, limit) = (group.id(), BatchLimit { items: limit.items.min(1), ..limit });
    let mut delivery = Delivery::new(group, journals, terms, now, limit);
    if quarantined {
        delivery.quarantine();
    }
    let (stop, taken) = (delivery.claim_entry(position)?, delivery.finish());
    let poison = HeldPoison { group: id, position, token: taken.token, is_out_of_attempts };
    Ok(conclude(taken, stop, Some(poison)))
}

/// The result of a delivery that has ended. None if it found nothing.
fn conclude(taken: Taken, stop: Option<Stop>, poison: Option<HeldPoison>) -> Option<PollResult> {
    let is_empty = taken.slices.is_empty();
    match stop {
        Some(Stop::Damaged(damage)) => Some(PollResult::Damaged(damage)),
        Some(Stop::Drained | Stop::NoRoom) if is_empty => None,
        Some(Stop::Yield) | None if is_empty => Some(PollResult::Again),
        _ => Some(PollResult::Taken { taken, poison: poison.filter(|_| !is_empty) }),
    }
}

/// How soon something can happen to the group that nobody notifies: a retry or a delay falls due, a
/// lease ends, or a holder dies.
fn next_timer(ledger: &Ledger, journals: &Journals, now: Micros) -> Micros {
    let control = journals.control();
    // A delayed message that is due and still waits is held up by a full disk.
    let first_due = ledger.first_due().filter(|&(due, _)| due > now);
    let timers = [ledger.first_retry(), first_due].into_iter().flatten();
    let lease = ledger.first_lease().map(|(end, _)| end - control.sys().monotonic());
    let holders = has_other_holders(ledger, control.seat).then_some(WATCH_HOLDERS);
    let waits = timers.map(|(due, _)| due.saturating_sub(now)).chain(lease).chain(holders);
    waits.min().unwrap_or(Micros::MAX).max(0)
}

/// Whether there seems to be enough to fill `limit`. It is an estimate, which ignores keys, and
/// does not look far past delayed messages.
pub fn has_full_batch(state: &mut State, id: JournalId, limit: BatchLimit) -> Result<bool> {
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
            for item in records.filter_map(|record| Item::parse(record.bytes)) {
                if item.due.is_none_or(|due| due <= now) {
                    (items, bytes) = (items + 1, bytes + item.body.len() as u64);
                } else {
                    delayed += 1;
                }
            }
            from = page.next.position;
        }
        Ok(items >= limit.items || bytes >= limit.bytes)
    })
}
