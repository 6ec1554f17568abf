//! Dropping messages that are given up: for their own `expires`, or for `max_age`, `max_dead` and
//! `overflow="drop_oldest"`.
//!
//! A drop is an event in one group's ledger, and is counted. A held message is never dropped.

use super::group::Group;
use super::lookup::{self, STEP};
use crate::error::Result;
use crate::journal::frame::{HAS_DUE, HAS_EXPIRY};
use crate::journal::{Found, ITEMS, Journals};
use crate::ledger::{Event, KeyHash};
use crate::queue::item::{Item, Record};
use crate::sys::Micros;

/// Drops the oldest dead letters, down to `max_dead`.
pub fn trim_dead(group: &mut Group, journals: &Journals) {
    while journals.limits().max_dead.is_some_and(|most| group.ledger().dead_count() > most) {
        let position = group.ledger().oldest_dead().expect("there are too many");
        group.record(Event::Drop { position });
    }
}

/// Moves the cursor over positions that were never stored, so that it reaches the messages that
/// were touched beyond them.
pub fn skip_gaps(group: &mut Group, journals: &mut Journals) -> Result<()> {
    while !group.ledger().ahead().is_empty()
        && let cursor = group.ledger().cursor()
        && let Some(run) = journals.run_from(ITEMS, cursor)?
        && run.start > cursor
    {
        // Damage can look like a gap, and has to wait for a reader to report it.
        let to = match journals.read(ITEMS, cursor)? {
            Found::Damage(damage) if damage.positions.start <= cursor => break,
            Found::Damage(damage) => damage.positions.start.min(run.start),
            _ => run.start,
        };
        group.record(Event::Skip { to, dropped: 0 });
    }
    Ok(())
}

/// Moves the cursor to `to`, and counts what it passes as dropped.
fn drop_untouched(group: &mut Group, journals: &mut Journals, to: u64) -> Result<u64> {
    if to <= group.ledger().cursor() {
        return Ok(0);
    }
    let dropped = lookup::untouched(journals, group.ledger(), to)?;
    group.record(Event::Skip { to, dropped });
    Ok(dropped)
}

/// Drops every message below `end` that is neither held nor dead. Returns how many.
pub fn drop_before(group: &mut Group, journals: &mut Journals, end: u64) -> Result<u64> {
    let entries: Vec<u64> =
        group.ledger().waiting().take_while(|&position| position < end).collect();
    entries.iter().for_each(|&position| _ = group.record(Event::Drop { position }));
    let end = end.min(journals.tail(ITEMS).next);
    Ok(entries.len() as u64 + drop_untouched(group, journals, end)?)
}

/// Drops the `wanted` oldest of the messages that are neither held nor dead. Returns how many.
pub fn drop_oldest(group: &mut Group, journals: &mut Journals, wanted: u64) -> Result<u64> {
    let (mut count, mut from) = (wanted, 0);
    while count > 0 {
        let entry = group.ledger().waiting_from(from).next();
        let run = lookup::untouched_run(journals, group.ledger(), 0)?;
        match (entry, run) {
            (Some(position), run) if run.as_ref().is_none_or(|run| position < run.start) => {
                group.record(Event::Drop { position });
                (count, from) = (count - 1, position + 1);
            }
            (entry, Some(run)) => {
                let end = run.end.min(run.start + count).min(entry.unwrap_or(u64::MAX));
                count -= drop_untouched(group, journals, end)?;
            }
            _ => break,
        }
    }
    Ok(wanted - count)
}

/// Whether a message that the group has yet to settle may have an expiry.
pub fn may_expire(group: &Group, journals: &Journals) -> bool {
    journals.next_tagged(ITEMS, group.ledger().floor(), HAS_EXPIRY, Micros::MIN).is_some()
}

/// Up to `limit` waiting messages whose own expiry has passed, and whether there are no more.
pub fn expired(
    group: &mut Group,
    journals: &mut Journals,
    now: Micros,
    limit: usize,
) -> Result<(Vec<Record>, bool)> {
    let (lookahead, mut sources) = group.read_ahead(journals);
    lookahead.expiries.expired(&mut sources, now, limit)
}

/// Settles those messages, unless a reader has to record their end. False if there is more to do.
pub fn expire_all(group: &mut Group, journals: &mut Journals, now: Micros) -> Result<bool> {
    if journals.limits().by_kind {
        return Ok(true);
    }
    let (expired, is_done) = expired(group, journals, now, STEP as usize)?;
    for position in expired.iter().map(|record| record.view().position()) {
        group.record(Event::Expire { position });
    }
    Ok(is_done)
}

/// Drops what has waited longer than `max_age`. False if there is more to do.
pub fn drop_old(group: &mut Group, journals: &mut Journals, now: Micros) -> Result<bool> {
    let Some(max_age) = journals.limits().max_age else { return Ok(true) };
    let cutoff = now - max_age;
    let unheld = group.ledger().unheld_from(0).take(STEP as usize);
    let old = unheld.filter(|(_, entry)| entry.since < cutoff);
    let old: Vec<u64> = old.map(|(position, _)| position).collect();
    let mut work = old.len() as u64;
    old.into_iter().for_each(|position| _ = group.record(Event::Drop { position }));
    while work < STEP {
        work += 1;
        match group.ledger().first_due() {
            Some((due, position)) if due < cutoff => _ = group.record(Event::Drop { position }),
            _ if drop_old_at_cursor(group, journals, cutoff, &mut work)? => {}
            _ => return Ok(true),
        }
    }
    Ok(false)
}

/// Drops a section or a page of untouched messages that were stored before `cutoff`. False if the
/// cursor did not move.
fn drop_old_at_cursor(
    group: &mut Group,
    journals: &mut Journals,
    cutoff: Micros,
    work: &mut u64,
) -> Result<bool> {
    let (cursor, committed) = (group.ledger().cursor(), journals.committed());
    let Some(section) = journals.sections_from(ITEMS, cursor).next() else { return Ok(false) };
    if section.newest < cutoff && section.tags & HAS_DUE == 0 {
        drop_untouched(group, journals, section.end.min(committed))?;
    } else if let Found::Page(page) = journals.read(ITEMS, cursor)? {
        let mut end = cursor;
        for record in
            page.iter_from(cursor).take_while(|r| r.time < cutoff && r.position < committed)
        {
            *work += 1;
            end = record.position + 1;
            // A delayed message ages only from the end of its delay, so it gets an entry instead.
            if let Some(Item { key, due: Some(since), .. }) = Item::parse(record.bytes)
                && since >= cutoff
                && group.ledger().is_untouched(record.position)
            {
                drop_untouched(group, journals, record.position)?;
                if group.room_for(journals, 1) == 0 {
                    return Ok(group.ledger().cursor() > cursor);
                }
                let (position, key) = (record.position, key.map(KeyHash::of));
                group.record(Event::Admit { position, key, since, delayed: true });
            }
        }
        drop_untouched(group, journals, end)?;
    }
    Ok(group.ledger().cursor() > cursor)
}
