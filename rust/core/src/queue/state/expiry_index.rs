//! Where the messages that expire next are stored.
//!
//! It keeps one time for a whole page or chunk of messages, and reads them when that has come. A
//! reader needs none of this, since it checks each message that it is about to claim.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::lookup::{STEP, Sources};
use crate::error::Result;
use crate::journal::frame::HAS_EXPIRY;
use crate::journal::{Found, ITEMS, Stored};
use crate::ledger::{EntryState, Ledger};
use crate::queue::index::Covered;
use crate::queue::item::{Item, Record};
use crate::shrink::Shrink;
use crate::sys::{Micros, SECOND};

/// A search that has not been gone on with for this long is begun again.
const STALE_SEARCH: Micros = SECOND;

/// When the waiting message `record` expires. None if it has had an attempt, as a dead letter that
/// was queued again has.
pub fn expiry_of(ledger: &Ledger, record: Stored<'_>, item: &Item<'_>) -> Option<Micros> {
    let expires = item.expires?;
    let is_new = ledger.entry(record.position).is_none_or(|entry| {
        entry.attempts == 0 && entry.since <= item.due.unwrap_or(Micros::MIN).max(record.time)
    });
    is_new.then_some(expires)
}

#[derive(Default)]
pub struct ExpiryIndex {
    /// A time, and the start and end of positions of which none expires before it.
    spans: BinaryHeap<Reverse<(Micros, u64, u64)>>,
    /// Messages that were held at their expiry. They expire if they are released.
    held: Vec<u64>,
    /// For a search that takes several calls: when it began, and when the last call was. It looks
    /// no further than its beginning, or it might never catch up with the clock.
    search: Option<(Micros, Micros)>,
    known_to: u64,
    /// The number of spans at which the settled ones are next removed.
    prune_at: usize,
}

impl ExpiryIndex {
    /// Up to `limit` waiting messages that have expired by `now`, and whether it has looked at all
    /// that it had to. They are listed again until they are settled.
    pub fn expired(
        &mut self,
        sources: &mut Sources<'_>,
        now: Micros,
        limit: usize,
    ) -> Result<(Vec<Record>, bool)> {
        self.learn(sources)?;
        let (mut expired, mut looked_at) = (Vec::new(), Vec::new());
        let search = self.search.filter(|&(_, last)| (0..STALE_SEARCH).contains(&(now - last)));
        let cutoff = search.map_or(now, |(began, _)| began);
        if search.is_none() {
            self.find_released(sources.ledger);
        }
        let is_done = self.look(sources, cutoff, limit, &mut expired, &mut looked_at);
        self.spans.extend(looked_at.into_iter().map(Reverse));
        // A released message may be in a span of its own as well as in its page's.
        expired.sort_by_key(|record| record.view().position());
        expired.dedup_by_key(|record| record.view().position());
        let is_done = is_done? && expired.len() <= limit;
        self.search = (!is_done).then_some((cutoff, now));
        expired.truncate(limit);
        Ok((expired, is_done))
    }

    fn find_released(&mut self, ledger: &Ledger) {
        self.held.sort_unstable();
        self.held.dedup();
        self.held.retain(|&position| {
            let Some(entry) = ledger.entry(position) else { return false };
            if entry.attempts == 0 {
                self.spans.push(Reverse((Micros::MIN, position, position + 1)));
            }
            entry.attempts == 1 && entry.token().is_some()
        });
    }

    /// Adds spans for the messages that were committed since the last call.
    fn learn(&mut self, sources: &mut Sources<'_>) -> Result<()> {
        let Sources { ledger, journals, catalog, .. } = sources;
        let (floor, committed) = (ledger.floor(), journals.committed());
        while let Some(from) =
            journals.next_tagged(ITEMS, self.known_to.max(floor), HAS_EXPIRY, Micros::MIN)
            && from < committed
        {
            catalog.catch_up(journals)?;
            let section = journals.sections_from(ITEMS, from).next().expect("it has the tag");
            let (first_expiry, end) = match catalog.cover(journals, from) {
                Covered::By(_, summary) => (summary.first_expiry, summary.positions.end),
                Covered::Until(end) => (Some(Micros::MIN), end.min(section.end).min(committed)),
            };
            self.spans.extend(first_expiry.map(|time| Reverse((time, from, end))));
            self.known_to = end;
        }
        if self.spans.len() >= self.prune_at {
            self.spans.retain(|&Reverse((_, start, end))| {
                journals
                    .sections_from(ITEMS, start.max(floor))
                    .next()
                    .is_some_and(|section| section.first.max(floor) < end)
            });
            self.spans.shrink();
            self.prune_at = 2 * self.spans.len() + 64;
        }
        Ok(())
    }

    /// Reads the spans whose time has come, a page at a time. Each page that still has a message
    /// which may expire goes to `looked_at`.
    fn look(
        &mut self,
        Sources { ledger, journals, .. }: &mut Sources<'_>,
        now: Micros,
        limit: usize,
        expired: &mut Vec<Record>,
        looked_at: &mut Vec<(Micros, u64, u64)>,
    ) -> Result<bool> {
        let (floor, mut work) = (ledger.floor(), 0);
        while let Some(&Reverse((time, start, end))) = self.spans.peek().filter(|it| it.0.0 <= now)
        {
            if work > 8 * STEP || expired.len() >= limit {
                return Ok(false);
            }
            let start = start.max(floor);
            let found = if start < end { journals.read(ITEMS, start)? } else { Found::Nothing };
            self.spans.pop();
            let after = match found {
                Found::Page(page) => {
                    let mut first = None;
                    for record in page.iter_from(start).take_while(|it| it.position < end) {
                        let Some(item) = Item::parse(record.bytes) else { continue };
                        let entry = ledger.entry(record.position);
                        let time = match entry.map(|entry| (entry.state, entry.attempts)) {
                            None if !ledger.is_untouched(record.position) => None,
                            Some((EntryState::Held { .. }, 1)) => match item.expires {
                                Some(expires) if expires <= now => {
                                    self.held.push(record.position);
                                    None
                                }
                                later => later,
                            },
                            Some((EntryState::Held { .. } | EntryState::Dead { .. }, _)) => None,
                            _ => expiry_of(ledger, record, &item),
                        };
                        first = first.into_iter().chain(time).min();
                        if time.is_some_and(|time| time <= now) {
                            let index = page.index_of(record.position);
                            expired.push(Record { page: page.clone(), index });
                        }
                    }
                    looked_at.extend(first.map(|time| (time, start, end.min(page.next.position))));
                    work += page.len() as u64 + page.byte_length() as u64 / 128;
                    page.next.position
                }
                Found::Damage(damage) => damage.positions.end.max(start + 1),
                Found::Nothing => end,
            };
            self.spans.extend((after < end).then_some(Reverse((time, after, end))));
        }
        Ok(true)
    }
}
