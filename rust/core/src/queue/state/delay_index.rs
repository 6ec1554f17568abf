//! The delayed messages that no cursor has reached.
//!
//! A ledger learns of a delay only when its cursor passes the message, so reports that count or
//! list delayed messages scan ahead, and keep what they find here.

use super::lookup::STEP;
use crate::error::Result;
use crate::journal::frame::HAS_DUE;
use crate::journal::{Found, ITEMS, Journals};
use crate::queue::item::Item;
use crate::sys::Micros;

#[derive(Default)]
pub struct DelayIndex {
    scanned: std::ops::Range<u64>,
    failures: u64,
    /// Positions, in order, and when they are due.
    pending: Vec<(u64, Micros)>,
}

impl DelayIndex {
    /// Covers all that is committed from `cursor` on. False if there is more to do.
    pub fn catch_up(&mut self, journals: &mut Journals, cursor: u64, now: Micros) -> Result<bool> {
        let (committed, failures) = (journals.committed(), journals.failures(ITEMS));
        if !(self.scanned.start..=self.scanned.end).contains(&cursor) || failures != self.failures {
            *self = Self { scanned: cursor..cursor, failures, pending: Vec::new() };
        }
        let mut work = 0;
        while let Some(from) = journals.next_tagged(ITEMS, self.scanned.end, HAS_DUE, Micros::MIN)
            && from < committed
        {
            if work > 16 * STEP {
                return Ok(false);
            }
            self.scanned.end = committed.min(match journals.read(ITEMS, from)? {
                Found::Page(page) => {
                    for record in
                        page.iter_from(from).take_while(|record| record.position < committed)
                    {
                        let due = Item::parse(record.bytes).and_then(|item| item.due);
                        self.pending
                            .extend(due.filter(|&due| due > now).map(|due| (record.position, due)));
                    }
                    work += page.len() as u64;
                    page.next.position
                }
                Found::Damage(damage) => damage.positions.end.max(from + 1),
                Found::Nothing => committed,
            });
        }
        self.scanned.end = self.scanned.end.max(committed);
        self.pending.retain(|&(_, due)| due > now);
        Ok(true)
    }

    /// The positions from `start` on that were not due at the last `catch_up`.
    pub fn not_due_from(&self, start: u64) -> impl Iterator<Item = u64> {
        let first = self.pending.partition_point(|&(position, _)| position < start);
        self.pending[first..].iter().map(|&(position, _)| position)
    }
}
