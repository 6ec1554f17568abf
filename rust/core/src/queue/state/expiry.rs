//! Dropping messages that a limit gives up: `max_age`, `max_dead` and `overflow="drop_oldest"`.
//!
//! A drop is an event in one group's ledger, and is counted. A held message is never dropped.

use super::group::{Group, STEP};
use crate::error::Result;
use crate::journal::frame::HAS_DUE;
use crate::journal::{Found, ITEMS, Journals};
use crate::ledger::{Event, KeyHash};
use crate::queue::item::Item;
use crate::sys::Micros;

/// Drops the oldest dead letters, down to `max_dead`.
pub fn trim_dead(group: &mut Group, journals: &Journals) {
    while journals.limits().max_dead.is_some_and(|most| group.ledger().dead_count() > most) {
        let position = group.ledger().oldest_dead().expect("there are too many");
        group.record(Event::Drop { position });
    }
}

/// Moves the cursor over positions that were never stored, so that it reaches the messages that
/// were cancelled beyond them.
pub fn skip_gaps(group: &mut Group, journals: &mut Journals) -> Result<()> {
    while group.ledger().ahead_count() > 0
        && let Some(run) = journals.run_from(ITEMS, group.ledger().cursor())?
        && run.start > group.ledger().cursor()
    {
        group.record(Event::Skip { to: run.start, dropped: 0 });
    }
    Ok(())
}

/// Moves the cursor to `to`, and counts what it passes as dropped.
fn drop_untouched(group: &mut Group, journals: &mut Journals, to: u64) -> Result<u64> {
    let range = group.ledger().cursor()..to;
    if range.is_empty() {
        return Ok(0);
    }
    let stored = journals.count(ITEMS, range.clone())?;
    let dropped = stored.saturating_sub(group.ledger().ahead_in(range));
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
    let mut count = wanted;
    let entries: Vec<u64> = group.ledger().waiting().take(count as usize).collect();
    entries.iter().for_each(|&position| _ = group.record(Event::Drop { position }));
    count -= entries.len() as u64;
    while count > 0
        && let Some(run) = journals.run_from(ITEMS, group.ledger().cursor())?
    {
        count -= drop_untouched(group, journals, run.end.min(run.start + count))?;
    }
    Ok(wanted - count)
}

/// Drops what has waited longer than `max_age`. False if there is more to do.
pub fn drop_expired(group: &mut Group, journals: &mut Journals, now: Micros) -> Result<bool> {
    let Some(max_age) = journals.limits().max_age else { return Ok(true) };
    let cutoff = now - max_age;
    let unheld = group.ledger().unheld_from(0).take(STEP as usize);
    let expired = unheld.filter(|(_, entry)| entry.since < cutoff);
    let expired: Vec<u64> = expired.map(|(position, _)| position).collect();
    let mut work = expired.len() as u64;
    expired.into_iter().for_each(|position| _ = group.record(Event::Drop { position }));
    while work < STEP {
        work += 1;
        match group.ledger().first_due() {
            Some((due, position)) if due < cutoff => _ = group.record(Event::Drop { position }),
            _ if drop_expired_at_cursor(group, journals, cutoff, &mut work)? => {}
            _ => return Ok(true),
        }
    }
    Ok(false)
}

/// Drops a section or a page of untouched messages that were stored before `cutoff`. False if the
/// cursor did not move.
fn drop_expired_at_cursor(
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
