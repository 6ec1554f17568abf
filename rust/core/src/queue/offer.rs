//! What a group has for a reader now, or else when to ask again.

use super::deliver::{Delivery, Search, Slices, Stop, Want};
use super::group::Group;
use super::isolation::{Rule, Suspect};
use super::item::Item;
use super::reader::Policy;
use super::state::State;
use super::store::Store;
use super::upkeep::{Probe, STEP};
use super::watch::Watch;
use crate::control::{Patience, Seat, Wait};
use crate::error::{Damage, Error, Result};
use crate::journal::{Found, ITEMS, JournalId, Journals, Receipt};
use crate::ledger::{Event, Hold, Token};
use crate::sys::{MILLISECOND, Micros};

/// A death wakes nobody, so while others hold messages a waiter asks after them this often.
const WATCH_HOLDERS: Micros = 100 * MILLISECOND;
/// How long a reader waits for another's sync before it looks at its own timeout again.
const WAIT_FOR_SYNC: Micros = 20 * MILLISECOND;
/// Nothing tells of free space, so a reader that a full disk has stopped looks this often.
const WATCH_DISK: Micros = 500 * MILLISECOND;

/// One reader, as the ledger sees it.
pub struct Terms {
    pub id: JournalId,
    pub number: u64,
    pub policy: Policy,
}

impl Terms {
    pub fn hold(&self, seat: Seat, since: Micros) -> Hold {
        let Policy { retry, holds_key, by_key, .. } = &self.policy;
        Hold {
            seat,
            reader: self.number,
            since,
            max_attempts: retry.attempts,
            holds_key: *holds_key,
            // One that reads a partition in order, for ever, must not get a suspect out of turn.
            counts_deaths: *by_key || retry.attempts.is_some(),
            alone: false,
        }
    }

    pub fn search<'a>(
        &self,
        group: &'a mut Group,
        journals: &'a mut Journals,
        now: Micros,
        want: Want,
    ) -> Search<'a> {
        let control = &journals.control;
        let lease_end = self.policy.lease.map(|lease| control.sys().monotonic() + lease);
        let (hold, by_key) = (self.hold(control.seat, now), self.policy.by_key);
        Search { group, journals, hold, lease_end, by_key, want }
    }

    pub fn owns(&self, hold: &Hold, seat: Seat) -> bool {
        (hold.seat, hold.reader) == (seat, self.number)
    }
}

/// A claim. A peek's has no messages.
pub struct Taken {
    pub token: Token,
    pub slices: Slices,
}

enum Offer {
    Taken {
        taken: Taken,
        suspect: Option<Suspect>,
    },
    Damaged(Damage),
    Again,
    /// With a receipt, there are messages that wait for a sync.
    Nothing {
        retry_in: Micros,
        receipt: Option<Receipt>,
    },
}

fn nothing(retry_in: Micros) -> Offer {
    Offer::Nothing { retry_in, receipt: None }
}

fn conclude(delivery: Delivery<'_>, stop: Option<Stop>, suspect: Option<Suspect>) -> Option<Offer> {
    let Delivery { token, slices, .. } = delivery;
    match stop {
        Some(Stop::Damaged(damage)) => Some(Offer::Damaged(damage)),
        Some(Stop::Drained | Stop::NoRoom) if slices.is_empty() => None,
        Some(Stop::Paused) | None if slices.is_empty() => Some(Offer::Again),
        _ => Some(Offer::Taken {
            suspect: suspect.filter(|_| !slices.is_empty()),
            taken: Taken { token, slices },
        }),
    }
}

impl Group {
    fn retry_in(&self, journals: &Journals, now: Micros) -> Micros {
        let control = &journals.control;
        // A delayed message that is due and still waits is held up by a full disk.
        let first_due = self.ledger.first_due().filter(|&(due, _)| due > now);
        let timers = [self.ledger.first_retry(), first_due].into_iter().flatten();
        let lease = self.ledger.first_lease().map(|(end, _)| end - control.sys().monotonic());
        let holders = self.has_other_holders(control.seat).then_some(WATCH_HOLDERS);
        let waits = timers.map(|(due, _)| due.saturating_sub(now)).chain(lease).chain(holders);
        waits.min().unwrap_or(Micros::MAX).max(0)
    }

    /// None lets the other messages flow.
    fn offer_suspect(
        &mut self,
        journals: &mut Journals,
        (terms, now, want): (&Terms, Micros, Want),
        rule: Option<Rule>,
    ) -> Result<Option<Offer>> {
        let Some((position, is_out_of_attempts)) = self.next_suspect(terms.policy.retry.attempts)
        else {
            return Ok(None);
        };
        let alone = match rule {
            None => return Ok(Some(Offer::Again)),
            Some(Rule::PassOver | Rule::Wait) => return Ok(None),
            Some(rule) => rule == Rule::Isolate,
        };
        let group = self.id;
        let mut search =
            terms.search(self, journals, now, Want { items: want.items.min(1), ..want });
        search.hold.alone = alone;
        let mut delivery = Delivery::new(search);
        let suspect = Suspect { group, position, token: delivery.token, is_out_of_attempts };
        let stop = delivery.claim_entry(position)?;
        Ok(conclude(delivery, stop, Some(suspect)))
    }

    fn offer(
        &mut self,
        journals: &mut Journals,
        request @ (terms, now, want): (&Terms, Micros, Want),
        rule: Option<Rule>,
    ) -> Result<Offer> {
        // Read first: if a sync ends meanwhile, the receipt below makes the caller look again.
        let committed = journals.committed();
        // A suspect that is passed over may be allowed as time passes.
        let mut retry_in = if rule == Some(Rule::PassOver) { WATCH_HOLDERS } else { Micros::MAX };
        for probe in [Probe::IfDue, Probe::Now] {
            self.upkeep(journals, now, probe)?;
            if self.ledger.totals().paused {
                return Ok(nothing(Micros::MAX));
            }
            if rule == Some(Rule::Wait) {
                return Ok(nothing(WATCH_HOLDERS));
            }
            if !self.drop_expired(journals, now)? {
                return Ok(Offer::Again);
            }
            if let Some(offer) = self.offer_suspect(journals, request, rule)? {
                return Ok(offer);
            }
            let mut delivery = Delivery::new(terms.search(self, journals, now, want));
            let stop = delivery.run()?;
            let has_no_room = matches!(stop, Stop::NoRoom);
            if let Some(offer) = conclude(delivery, Some(stop), None) {
                return Ok(offer);
            }
            // The search has ended a suspect's wait for its retry.
            if rule.is_none() && self.ledger.first_suspect().is_some() {
                return Ok(Offer::Again);
            }
            if has_no_room {
                retry_in = retry_in.min(WATCH_DISK);
            }
            if !self.has_other_holders(journals.control.seat) {
                break;
            }
        }
        let receipt = journals.held_back(committed);
        Ok(Offer::Nothing { retry_in: retry_in.min(self.retry_in(journals, now)), receipt })
    }
}

impl State {
    fn offer(&mut self, terms: &Terms, want: Want) -> Result<Offer> {
        let (now, isolates) = (self.now, terms.policy.isolates);
        let rule = if isolates { self.isolation_rule(terms.id)? } else { Some(Rule::Mix) };
        let offer = self.with_group(terms.id, |group, journals| {
            group.offer(journals, (terms, now, want), rule)
        })?;
        if let Offer::Taken { suspect: Some(suspect), .. } = offer
            && isolates
        {
            self.isolation.held = Some(suspect);
        }
        Ok(offer)
    }

    /// Whether there seems to be as much as `want` asks for. It looks neither at keys nor far
    /// past delayed messages.
    pub fn has_full_batch(&mut self, id: JournalId, want: Want) -> Result<bool> {
        let now = self.now;
        self.with_group(id, |group, journals| {
            let (ledger, committed) = (&group.ledger, journals.committed());
            let (mut items, mut bytes, mut from) = (ledger.ready_count(), 0, ledger.cursor());
            if want.bytes == u64::MAX && items + journals.untouched(ledger, committed)? < want.items
            {
                return Ok(false);
            }
            let mut delayed = 0;
            while from < committed && items < want.items && bytes < want.bytes && delayed < STEP {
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
            Ok(items >= want.items || bytes >= want.bytes)
        })
    }

    /// Gives back, at no cost, what closed readers still hold.
    pub fn release_the_closed(&mut self) -> Result<()> {
        let seat = self.journals.control.seat;
        while let Some(&(id, number)) = self.unreleased.last() {
            if self.journals.manifest.find(id).is_some() {
                self.with_group(id, |group, _| {
                    let held =
                        group.ledger.held_where(|hold| (hold.seat, hold.reader) == (seat, number));
                    for position in held.into_iter().flat_map(|(range, _)| range).rev() {
                        if group.ledger.entry(position).is_some_and(|entry| entry.token().is_some())
                        {
                            group.record(Event::Release { position, due: None });
                        }
                    }
                    Ok(())
                })?;
            }
            self.unreleased.pop();
        }
        Ok(())
    }
}

/// How one call asks for messages.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub terms: &'a Terms,
    pub want: Want,
    /// Whether it may lead a sync that holds messages back.
    pub may_sync: bool,
    /// Armed if there is nothing.
    pub watch: Option<&'a Watch>,
}

impl Store {
    /// Claims what there is, or says when to ask again.
    pub fn ask(
        &self,
        request: Request<'_>,
        wait: &Wait<'_>,
    ) -> Result<std::result::Result<Taken, Micros>> {
        let Request { terms, want, mut may_sync, watch } = request;
        loop {
            let offer = self.locked(wait, |state| {
                let offer = state.offer(terms, want)?;
                if let (Some(watch), Offer::Nothing { retry_in, receipt }) = (watch, &offer) {
                    self.arm(watch, if receipt.is_some() { 0 } else { *retry_in });
                }
                Ok(offer)
            })?;
            match offer {
                Offer::Taken { taken, .. } => return Ok(Ok(taken)),
                Offer::Damaged(damage) => return Err(damage.into()),
                Offer::Again if wait.is_strict() && wait.is_over() => {
                    return Err(Error::Busy(self.control.seat.pid()));
                }
                Offer::Again => self.give_way(wait)?,
                Offer::Nothing { retry_in, receipt: None } => return Ok(Err(retry_in)),
                Offer::Nothing { retry_in, receipt: Some(receipt) } => {
                    if !std::mem::take(&mut may_sync) {
                        return Ok(Err(retry_in.min(WAIT_FOR_SYNC)));
                    }
                    self.help_to_commit(receipt);
                }
            }
        }
    }

    /// The writer may have died, or may be in no hurry. A failure is its to hear of.
    pub fn help_to_commit(&self, receipt: Receipt) {
        let _ = self.await_durable(receipt, &Wait::strict(self.control.sys(), WAIT_FOR_SYNC));
    }

    /// What cannot be released now is left to the janitor.
    pub fn release_readers(
        &self,
        readers: impl IntoIterator<Item = (JournalId, u64)>,
        patience: Patience<'_>,
    ) {
        let mut state = self.private_state();
        state.unreleased.extend(readers);
        if !state.unreleased.is_empty() {
            drop(state);
            let _ = self.locked(&self.unless_stalled(patience), State::release_the_closed);
        }
    }
}
