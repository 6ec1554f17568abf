//! Changes to a group that no reader makes. Unlike an ack, each is on disk when it returns.

use crate::control::Wait;
use crate::error::{Error, Result};
use crate::journal::{BLOCK, ITEMS, Journals};
use crate::ledger::{Entry, EntryState, Event, Name, TenantLimits};
use crate::queue::item::{Codec, Item, check_size};
use crate::queue::state::expiry;
use crate::queue::state::group::Group;
use crate::queue::state::leases::{self, Probe};
use crate::queue::state::lookup::{self, Lookup, STEP, Start};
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

/// Settles a message that waits, with `event`. False if it is held, dead, settled or unknown.
pub fn settle_waiting(
    group: &mut Group,
    journals: &mut Journals,
    position: u64,
    event: Event<'_>,
) -> Result<bool> {
    let waits = match group.ledger().entry(position) {
        Some(entry) => entry.token().is_none() && !is_dead(entry),
        None => group.ledger().is_untouched(position) && journals.is_stored(ITEMS, position)?,
    };
    if waits {
        group.record(event);
        expiry::skip_gaps(group, journals)?;
    }
    Ok(waits)
}

/// Moves the group's cursor, forwards or back.
pub fn seek(group: &mut Group, journals: &mut Journals, to: Start) -> Result<()> {
    journals.rewind();
    group.record(Event::Seek { to: lookup::locate(journals, to)? });
    Ok(())
}

/// Sets the limits of the group's tenants. The messages that are held count from now on.
pub fn limit_tenants(
    group: &mut Group,
    journals: &mut Journals,
    limits: TenantLimits,
) -> Result<()> {
    if limits.rate.is_some_and(|(count, period)| count == 0 || period <= 0) {
        return Err(Error::Invalid("rate needs a count and a period above zero".into()));
    }
    if limits.concurrency == Some(0) {
        return Err(Error::Invalid("concurrency must be at least 1; None means no limit".into()));
    }
    let old = group.ledger().tenants().limits();
    if old == limits {
        return Ok(());
    }
    journals.upgrade_format()?;
    group.record(Event::Limit { limits });
    if old.concurrency.is_none() && limits.concurrency.is_some() {
        for position in group.ledger().held_where(|_| true).into_iter().flat_map(|held| held.0) {
            if let Lookup::Found(record) = lookup::item(journals, position)? {
                group.record(Event::Count {
                    position,
                    tenant: Name::of(record.view().item().tenant),
                });
            }
        }
    }
    Ok(())
}

/// Records `event` for up to `STEP` dead letters from position `from` on: those among the sorted
/// `wanted`, or all. Returns how many, and where to go on if there may be more.
pub fn each_dead(
    group: &mut Group,
    wanted: Option<&[u64]>,
    (from, now): (u64, Micros),
    event: impl Fn(u64, Micros) -> Event<'static>,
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
        if let Some(entry) = group.ledger().entry(position).filter(|&entry| is_dead(entry)) {
            // A later time is what tells a revived message from a new one, which may expire.
            group.record(event(position, now.max(entry.since.saturating_add(1))));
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
    let (item, mut record) =
        (Item { codec, body, due: None, expires: None, ..original }, Vec::new());
    item.check()?;
    item.put_head(&mut record);
    record.extend_from_slice(body);
    group.record(Event::Replace { position, record: &record });
    group.record(Event::Revive { position, time });
    Ok(())
}
