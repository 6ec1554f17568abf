//! What time and deaths do to a group. Whoever next looks at the group records it.

use super::group::Group;
use super::isolation::EXTRA_ATTEMPTS;
use super::item::Item;
use crate::control::Seat;
use crate::error::Result;
use crate::journal::frame::HAS_DUE;
use crate::journal::{Found, ITEMS, Journals};
use crate::ledger::{Event, Fate, KeyHash, SUSPECT_DEATHS};
use crate::sys::{MILLISECOND, Micros};

/// The most messages that one hold of the lock moves without delivering them.
pub const STEP: u64 = 4096;
/// A busy reader asks after other holders this often.
const PROBE_EVERY: Micros = 20 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    IfDue,
    Now,
}

impl Group {
    /// Takes messages back from the dead and the late.
    pub fn upkeep(&mut self, journals: &Journals, now: Micros, probe: Probe) -> Result<()> {
        let control = &journals.control;
        if self.has_other_holders(control.seat) {
            let monotonic = control.sys().monotonic();
            if probe == Probe::Now || self.probed_at.is_none_or(|at| monotonic - at >= PROBE_EVERY)
            {
                self.probed_at = Some(monotonic);
                for load in self.ledger.seats().to_vec() {
                    if !control.is_alive(load.seat)? {
                        self.reclaim(load.seat, now, journals.is_crowded());
                    }
                }
            }
        }
        self.end_leases(journals, now);
        self.trim_dead(journals);
        Ok(())
    }

    pub fn has_other_holders(&self, seat: Seat) -> bool {
        self.ledger.seats().iter().any(|load| load.seat != seat)
    }

    /// What a message that is out of attempts comes to, or None if it has more.
    fn last_fate(&self, position: u64) -> Option<Fate> {
        let entry = self.ledger.entry(position)?;
        let hold = self.ledger.hold(entry.token()?)?;
        (entry.attempts >= hold.max_attempts?).then_some(Fate::Dead { holds_key: hold.holds_key })
    }

    fn reclaim(&mut self, seat: Seat, now: Micros, is_crowded: bool) {
        let held = self.ledger.held_where(|hold| hold.seat == seat);
        let was_alone = matches!(&held[..], [(range, _)] if range.end - range.start == 1);
        let is_suspect = |at: u64| self.ledger.entry(at).is_some_and(|entry| entry.is_suspect());
        let suspects = held.iter().filter(|(range, _)| is_suspect(range.start)).count();
        let error = format!("its holder, process {}, died", seat.pid());
        let note = (!held.is_empty() && !self.ledger.is_forgiven(seat))
            .then(|| self.record(Event::Note { time: now, error: &error, traceback: None }));
        // From the back, so that each of a key's messages is charged: any may have been the cause.
        for (range, token) in held.into_iter().rev() {
            for position in range.rev() {
                let entry = self.ledger.entry(position).filter(|e| e.token() == Some(token));
                let Some((entry, hold)) = entry.zip(self.ledger.hold(token)) else { continue };
                let deaths = entry.deaths.saturating_add(hold.counts_deaths.into());
                // It kills too slowly for isolation to show it.
                let is_blamed = suspects == 1
                    && entry.is_suspect()
                    && hold
                        .max_attempts
                        .is_some_and(|most| entry.attempts.saturating_sub(most) >= EXTRA_ATTEMPTS);
                let fate = match self.last_fate(position) {
                    Some(dead) if was_alone || is_blamed => dead,
                    // It may be innocent, so it gets one more try, on its own.
                    Some(_) => Fate::Orphaned { deaths: deaths.max(SUSPECT_DEATHS) },
                    None => Fate::Orphaned { deaths },
                };
                self.record(match note {
                    Some(note) => {
                        let note = self.note_to_repeat(position, fate, is_crowded).unwrap_or(note);
                        Event::Fail { position, note, fate }
                    }
                    None => Event::Release { position, due: None },
                });
            }
        }
    }

    pub fn end_leases(&mut self, journals: &Journals, now: Micros) {
        if self.ledger.first_lease().is_none() {
            return;
        }
        let (monotonic, mut note) = (journals.control.sys().monotonic(), None);
        while let Some((_, position)) =
            self.ledger.first_lease().filter(|lease| lease.0 <= monotonic)
        {
            let error = "its lease ended before it was settled";
            let deaths = self.ledger.entry(position).map_or(0, |entry| entry.deaths);
            let fate = self.last_fate(position).unwrap_or(Fate::Orphaned { deaths });
            let first = self.note_to_repeat(position, fate, journals.is_crowded());
            let note = first.unwrap_or_else(|| {
                *note.get_or_insert_with(|| {
                    self.record(Event::Note { time: now, error, traceback: None })
                })
            });
            self.record(Event::Fail { position, note, fate });
        }
    }

    pub fn trim_dead(&mut self, journals: &Journals) {
        while journals.limits.max_dead.is_some_and(|most| self.ledger.dead_count() > most) {
            let position = self.ledger.oldest_dead().expect("there are too many");
            self.record(Event::Drop { position });
        }
    }

    /// Moves the cursor over positions that were never stored, so that cancels behind them settle.
    pub fn skip_gaps(&mut self, journals: &mut Journals) -> Result<()> {
        while self.ledger.ahead_count() > 0
            && let Some(run) = journals.run_from(ITEMS, self.ledger.cursor())?
            && run.start > self.ledger.cursor()
        {
            self.record(Event::Skip { to: run.start, dropped: 0 });
        }
        Ok(())
    }

    /// Moves the cursor to `to`, and counts what it passes as dropped.
    pub fn drop_untouched(&mut self, journals: &mut Journals, to: u64) -> Result<u64> {
        let range = self.ledger.cursor()..to;
        if range.is_empty() {
            return Ok(0);
        }
        let stored = journals.count(ITEMS, range.clone())?;
        let dropped = stored.saturating_sub(self.ledger.ahead_in(range));
        self.record(Event::Skip { to, dropped });
        Ok(dropped)
    }

    /// Drops every message below `end` that is neither held nor dead. Returns how many.
    pub fn drop_before(&mut self, journals: &mut Journals, end: u64) -> Result<u64> {
        let entries: Vec<u64> =
            self.ledger.waiting().take_while(|&position| position < end).collect();
        entries.iter().for_each(|&position| _ = self.record(Event::Drop { position }));
        let end = end.min(journals.tail(ITEMS).next);
        Ok(entries.len() as u64 + self.drop_untouched(journals, end)?)
    }

    /// Drops the `wanted` oldest of the messages that are neither held nor dead. Returns how many.
    pub fn drop_oldest(&mut self, journals: &mut Journals, wanted: u64) -> Result<u64> {
        let mut count = wanted;
        let entries: Vec<u64> = self.ledger.waiting().take(count as usize).collect();
        entries.iter().for_each(|&position| _ = self.record(Event::Drop { position }));
        count -= entries.len() as u64;
        while count > 0
            && let Some(run) = journals.run_from(ITEMS, self.ledger.cursor())?
        {
            count -= self.drop_untouched(journals, run.end.min(run.start + count))?;
        }
        Ok(wanted - count)
    }

    /// Drops what has waited longer than `max_age`. False if there is more to do.
    pub fn drop_expired(&mut self, journals: &mut Journals, now: Micros) -> Result<bool> {
        let Some(max_age) = journals.limits.max_age else { return Ok(true) };
        let cutoff = now - max_age;
        let unheld = self.ledger.unheld_from(0).take(STEP as usize);
        let expired = unheld.filter(|(_, entry)| entry.since < cutoff);
        let expired: Vec<u64> = expired.map(|(position, _)| position).collect();
        let mut work = expired.len() as u64;
        expired.into_iter().for_each(|position| _ = self.record(Event::Drop { position }));
        while work < STEP {
            work += 1;
            match self.ledger.first_due() {
                Some((due, position)) if due < cutoff => _ = self.record(Event::Drop { position }),
                _ if self.drop_expired_at_cursor(journals, cutoff, &mut work)? => {}
                _ => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Whether the cursor moved.
    fn drop_expired_at_cursor(
        &mut self,
        journals: &mut Journals,
        cutoff: Micros,
        work: &mut u64,
    ) -> Result<bool> {
        let (cursor, committed) = (self.ledger.cursor(), journals.committed());
        let Some(section) = journals.sections_from(ITEMS, cursor).next() else { return Ok(false) };
        if section.newest < cutoff && section.tags & HAS_DUE == 0 {
            self.drop_untouched(journals, section.end.min(committed))?;
        } else if let Found::Page(page) = journals.read(ITEMS, cursor)? {
            let mut end = cursor;
            for record in
                page.iter_from(cursor).take_while(|r| r.time < cutoff && r.position < committed)
            {
                *work += 1;
                end = record.position + 1;
                // Its wait starts only when its delay ends.
                if let Some(Item { key, due: Some(since), .. }) = Item::parse(record.bytes)
                    && since >= cutoff
                    && self.ledger.is_untouched(record.position)
                {
                    self.drop_untouched(journals, record.position)?;
                    if self.room_for(journals, 1) == 0 {
                        return Ok(self.ledger.cursor() > cursor);
                    }
                    let (position, key) = (record.position, key.map(KeyHash::of));
                    self.record(Event::Admit { position, key, since, delayed: true });
                }
            }
            self.drop_untouched(journals, end)?;
        }
        Ok(self.ledger.cursor() > cursor)
    }
}
