//! Storing chunks of the index for a backlog, and deciding when they can go.
//!
//! A chunk covers only messages that are on disk, whose positions are never issued again. So it
//! stays true for as long as it is stored, and need not be synced.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use super::compact::nested;
use super::leftovers::lock_and_sweep;
use crate::control::{Wait, Word};
use crate::error::{Error, Result};
use crate::journal::append::append;
use crate::journal::{BLOCK, ITEMS, Journals, Records, Role, roll};
use crate::queue::index::{Catalog, Chunk, Wanted, tagged_for_index};
use crate::queue::state::State;
use crate::queue::store::Store;

/// A backlog of fewer bytes than this is read about as fast as its chunk would be.
const WORTH_A_CHUNK: u64 = 2 << 20;
/// A chunk goes once less than one part in this many of its messages is still stored.
const WORTH_KEEPING: u64 = 16;
/// What a new journal may take of `max_bytes` beside its records.
const OWN_FILES: u64 = 16 * BLOCK;

/// Stores chunks for the backlog that has none, if that is worth it and there is room.
pub fn extend_index(store: &Store, wait: &Wait<'_>) -> Result<()> {
    while store.locked(wait, unindexed)?.is_some() {
        match store.retry_while_busy(wait, || add_chunk(store, wait)) {
            Ok(true) if wait.is_strict() && wait.is_over() => break,
            Ok(true) => wait.check(false)?,
            Ok(false) | Err(Error::DiskFull(_)) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The positions for the next chunk, if enough messages lack one.
fn unindexed(state: &mut State) -> Result<Option<Range<u64>>> {
    let (journals, catalog) = state.index();
    let passed = journals.control().word(Word::Passed).load(SeqCst);
    if journals.space().is_reserve_short()
        || !journals.sections_from(ITEMS, passed).any(|it| tagged_for_index(journals, &it))
    {
        return Ok(None);
    }
    catalog.catch_up(journals)?;
    let last = catalog.chunks_from(journals, passed).next_back();
    let (from, end) =
        (last.map_or(passed, |it| it.1.positions.end), journals.slot(ITEMS).durable());
    let (mut positions, mut bytes) = (None::<Range<u64>>, 0);
    let mut is_unbroken = true;
    for section in journals.sections_from(ITEMS, from).take_while(|it| it.first < end) {
        let part = from.max(section.first)..end.min(section.end);
        if !tagged_for_index(journals, &section) || part.is_empty() {
            is_unbroken = positions.is_none();
            continue;
        }
        let share = u128::from(section.length) * u128::from(part.end - part.start);
        bytes += (share / u128::from(section.end - section.first)) as u64;
        if is_unbroken {
            positions.get_or_insert(part.clone()).end = part.end;
        }
    }
    Ok(positions.filter(|_| bytes >= WORTH_A_CHUNK.min(journals.limits().section_bytes)))
}

/// False if no chunk was stored. The GC lock keeps other processes from making the same.
fn add_chunk(store: &Store, wait: &Wait<'_>) -> Result<bool> {
    let _held = lock_and_sweep(store, wait)?;
    let begun = store.locked(&nested(wait), |state| {
        let positions = unindexed(state)?;
        Ok(positions.map(|it| (Chunk::new(state.journals(), it.start, Wanted::Both), it.end)))
    })?;
    let Some((mut chunk, end)) = begun else { return Ok(false) };
    while !store.locked(&nested(wait), |state| chunk.read(state.journals_mut(), end))? {
        store.give_way(&nested(wait))?;
    }
    let mut records = chunk.into_records();
    store.locked(&nested(wait), |state| append_chunk(state, &mut records))
}

fn append_chunk(state: &mut State, records: &mut Records) -> Result<bool> {
    let (now, journals) = (state.now(), state.journals_mut());
    if journals.space().lacking_bytes(records.byte_length() + OWN_FILES) > 0 {
        return Ok(false);
    }
    let id = match journals.manifest().with_role(&Role::Index) {
        Some(id) => id,
        None => roll::add_journal(journals, journals.manifest().clone(), Role::Index, None)?,
    };
    match append(journals, id, records, false, now) {
        // Its file is lost, or a sync of it has failed. The next run starts it again.
        Err(Error::Corrupt(_) | Error::Poisoned(_)) if journals.is_consistent() => {
            let mut manifest = journals.manifest().clone();
            manifest.journals.retain(|journal| journal.id != id);
            journals.replace_manifest(&manifest).map(|()| false)
        }
        appended => appended.map(|_| true),
    }
}

/// The positions, in the index's journal, of the chunks that are still of use when every cursor is
/// at `passed` or beyond. They are sorted.
pub fn useful_chunks(
    journals: &mut Journals,
    catalog: &mut Catalog,
    passed: u64,
) -> Result<Vec<u64>> {
    catalog.catch_up(journals)?;
    let mut useful = Vec::new();
    for (at, summary) in catalog.chunks_from(journals, passed).filter(|_| !catalog.is_damaged()) {
        if WORTH_KEEPING * journals.count(ITEMS, summary.positions.clone())? >= summary.count.max(1)
        {
            useful.push(at);
        }
    }
    useful.sort_unstable();
    Ok(useful)
}
