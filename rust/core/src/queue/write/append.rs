//! One attempt to append a write, under the main lock: its size, its repeats, and the room for it.
//!
//! A write is appended whole, but for the items whose dedup ids or causes are known, or not at all.

use std::collections::HashMap;
use std::ops::Range;

use super::batch::{Positions, Write};
use super::capacity::{Shortage, make_room};
use crate::error::Result;
use crate::journal::{self, ITEMS, Receipt};
use crate::queue::item::{Item, check_size};
use crate::queue::state::State;

/// Every write returns this through several calls, so what is rare is boxed.
pub enum Attempt {
    /// It is published. With a receipt, the caller has to wait for the disk.
    Stored(Positions, Option<Receipt>),
    /// An index is still catching up: give up the lock, and try again.
    Again,
    Short(Box<Shortage>),
}

/// Appends the items that are not repeats. A repeat gets the position of its original.
pub fn try_append(state: &mut State, write: &mut Write, gated: bool) -> Result<Attempt> {
    check_size(write.largest, state.journals().limits().max_item_bytes)?;
    let has_window = state.journals().limits().dedup_window > 0;
    if !write.has_ids() || !has_window && write.source.is_none() {
        return append_if_room(state, write, gated);
    }
    // After a failed sync an original may be lost, so its repeat must not be called stored.
    if state.journals().has_failed_sync(ITEMS) {
        return Err(state.journals().control().sync_failed());
    }
    if let Some((source, name)) = &write.source {
        let (now, (journals, causes)) = (state.now(), state.causes());
        if !causes.catch_up(journals)? || !causes.expect(journals, (*source, name), now)? {
            return Ok(Attempt::Again);
        }
    }
    // The tag does not tell ids from causes, and the index of ids is costly to build in vain.
    let has_id = |record: &[u8]| Item::parse(record).is_some_and(|item| item.dedup_id.is_some());
    let uses_ids = has_window && (write.source.is_none() || write.records_from(0).any(has_id));
    if uses_ids && !state.catch_up_on_ids()? {
        return Ok(Attempt::Again);
    }
    let original = |record| state.original_of(Item::parse(record)?.dedup_id?);
    if write.once
        && uses_ids
        && let Some(position) = write.records_from(0).next().and_then(original)
    {
        return Ok(Attempt::Stored(Positions::Each(vec![position]), None));
    }
    // An item's place is `Ok` with its original's position, or `Err` with an index into `new`. Two
    // items of this write with the same id get the same index.
    let (mut places, mut new_ids, mut new) = (Vec::new(), HashMap::new(), Write::default());
    for record in write.records_from(0) {
        let Item { dedup_id, cause, .. } = Item::parse(record).unwrap_or_default();
        let (id, index) = (dedup_id.filter(|_| uses_ids), new.len());
        let effect = cause.and_then(|cause| state.causes().1.effect(cause));
        let place = match effect.or_else(|| state.original_of(id?)) {
            Some(position) => Ok(position),
            None => Err(id.map_or(index, |id| *new_ids.entry(id).or_insert(index))),
        };
        if place == Err(index) {
            new.push_record(record);
        }
        places.push(place);
    }
    if new.len() == write.len() {
        return append_if_room(state, write, gated);
    }
    let failures = state.journals().failures(ITEMS);
    Ok(match append_if_room(state, &mut new, gated)? {
        // The append has recovered the journal, which may have cut an original off.
        Attempt::Stored(..) if state.journals().failures(ITEMS) != failures => {
            return Err(state.journals().control().sync_failed());
        }
        Attempt::Stored(Positions::Run(run), _) => {
            let each = places.iter().map(|place| place.unwrap_or_else(|index| run.start + index));
            Attempt::Stored(Positions::Each(each.collect()), None)
        }
        other => other,
    })
}

fn append_if_room(state: &mut State, write: &mut Write, gated: bool) -> Result<Attempt> {
    if write.is_empty() {
        return Ok(Attempt::Stored(Positions::Run(0..0), None));
    }
    if state.journals().limits().binds_producers() {
        write.pack(state.journals().limits().compression);
        if let Some(shortage) = make_room(state, write.len(), write.for_disk().byte_length())? {
            return Ok(Attempt::Short(shortage.into()));
        }
    }
    Ok(Attempt::Stored(Positions::Run(append(state, write, gated)?), None))
}

/// Appends all of `write`, with no check. If it is `gated`, readers see it only once it is on disk.
pub fn append(state: &mut State, write: &mut Write, gated: bool) -> Result<Range<u64>> {
    write.pack(state.journals().limits().compression);
    if !gated {
        // Readers are woken early: waking takes longer than the write, and they need the lock to
        // look.
        state.journals().control().ready().notify();
    }
    if state.journals().limits().is_compacted {
        state.expect_garbage();
    }
    let now = state.now();
    journal::append::append(state.journals_mut(), ITEMS, write.for_disk(), gated, now)
}
