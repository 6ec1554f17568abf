//! Changes to a group that no reader makes. Unlike an ack, each is on disk when it returns.

use crate::control::Wait;
use crate::error::{Error, Result};
use crate::journal::{BLOCK, ITEMS, Journals, commit};
use crate::ledger::{Entry, EntryState, Event};
use crate::queue::item::{Codec, Item, check_size};
use crate::queue::state::expiry;
use crate::queue::state::group::{Group, STEP};
use crate::queue::state::leases::{self, Probe};
use crate::queue::state::lookup::{self, Lookup, Start};
use crate::queue::store::Store;
use crate::sys::Micros;

/// Runs `step` on the group `name`, and waits until its events are on disk. It is run again if they
/// could not be appended for a busy process, so it must have no other effect.
pub fn change_group<T>(
    store: &Store,
    name: &str,
    wait: &Wait<'_>,
    step: impl Fn(&mut Group, &mut Journals, Micros) -> Result<T>,
) -> Result<T> {
    let (result, receipt) = store.locked(wait, |state| {
        let (id, now) = (state.group_to_change(name)?, state.now());
        let result = state.with_group(id, |group, journals| {
            leases::reclaim(group, journals, now, Probe::Now)?;
            step(group, journals, now)
        })?;
        Ok((result, state.journals_mut().receipt(id, u64::MAX)))
    })?;
    store.await_durable(receipt, &wait.ignoring_close())?;
    Ok(result)
}

fn is_dead(entry: Entry) -> bool {
    matches!(entry.state, EntryState::Dead { .. })
}

/// Settles a message that waits. False if it is held, dead, settled or unknown.
pub fn cancel(group: &mut Group, journals: &mut Journals, position: u64) -> Result<bool> {
    // The backlog is the stored messages less those cancelled ahead of the cursor. If a power cut
    // took the message and kept its cancel, that count would be one short. So the message is
    // synced.
    let is_unsynced =
        (journals.slot(ITEMS).durable()..journals.tail(ITEMS).next).contains(&position);
    if is_unsynced && group.ledger().is_untouched(position) {
        commit::sync(journals, ITEMS)?;
    }
    let waits = match group.ledger().entry(position) {
        Some(entry) => entry.token().is_none() && !is_dead(entry),
        None => group.ledger().is_untouched(position) && journals.is_stored(ITEMS, position)?,
    };
    if waits {
        group.record(Event::Cancel { position });
        expiry::skip_gaps(group, journals)?;
    }
    Ok(waits)
}

/// Moves the group's cursor, forwards or back.
pub fn seek(group: &mut Group, journals: &mut Journals, to: Start) -> Result<()> {
    // Held messages may end up ahead of the cursor, so they are synced, as for a cancel.
    if group.ledger().in_flight() > 0 {
        commit::sync(journals, ITEMS)?;
    }
    journals.rewind();
    group.record(Event::Seek { to: lookup::locate(journals, to)? });
    Ok(())
}

/// Records `event` for up to `STEP` dead letters from position `from` on: those among the sorted
/// `wanted`, or all. Returns how many, and where to go on if there may be more.
pub fn each_dead(
    group: &mut Group,
    wanted: Option<&[u64]>,
    from: u64,
    event: impl Fn(u64) -> Event<'static>,
) -> (u64, Option<u64>) {
    let chosen: Vec<u64> = match wanted {
        Some(wanted) => {
            let rest = &wanted[wanted.partition_point(|&position| position < from)..];
            rest.iter().copied().take(STEP as usize).collect()
        }
        None => group.ledger().dead_from(from).map(|dead| dead.0).take(STEP as usize).collect(),
    };
    let mut count = 0;
    for &position in &chosen {
        if group.ledger().entry(position).is_some_and(is_dead) {
            group.record(event(position));
            count += 1;
        }
    }
    (count, chosen.get(STEP as usize - 1).and_then(|last| last.checked_add(1)))
}

/// Gives the dead letter at `position` another body, and queues it again. Its key and headers stay.
pub fn replace_dead(
    group: &mut Group,
    journals: &mut Journals,
    position: u64,
    (codec, body): (Codec<'_>, &[u8]),
    time: Micros,
) -> Result<()> {
    check_size(body.len() as u64, journals.limits().max_item_bytes)?;
    if body.len() as u64 > BLOCK.max(journals.space().spare_space()) {
        return Err(Error::DiskFull(format!(
            "the disk of the queue {} has no room for the new value: free some space",
            journals.control().dir.shown()
        )));
    }
    if !group.ledger().entry(position).is_some_and(is_dead) {
        let name = journals.manifest().journal(group.id()).group_name().unwrap_or_default();
        return Err(Error::NotFound(format!(
            "the group {name:?} of the queue {} has no dead letter at position {position}",
            journals.control().dir.shown()
        )));
    }
    let original = lookup::item(journals, position)?;
    let original = match &original {
        Lookup::Found(record) => record.view().item(),
        _ => Item::default(),
    };
    let (item, mut record) = (Item { codec, body, due: None, ..original }, Vec::new());
    item.check()?;
    item.put_head(&mut record);
    record.extend_from_slice(body);
    group.record(Event::Replace { position, record: &record });
    group.record(Event::Revive { position, time });
    Ok(())
}
