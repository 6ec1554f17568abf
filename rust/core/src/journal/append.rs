//! Appending a batch: write its frames at the tail, then publish the new tail with one store.
//!
//! The tail is marked dirty from before the write until it is published. So if the writer dies in
//! between, the next one cuts the unpublished bytes off.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::commit::{clear_dirty_tail, undo_write};
use super::frame::{FRAME_BYTES, HAS_DUE, Header, OUT_OF_TIME};
use super::journals::Journals;
use super::manifest::{ITEMS, JournalId};
use super::records::Records;
use super::roll::roll;
use super::section::BLOCK;
use crate::control::Tail;
use crate::error::Result;
use crate::sys::Micros;

/// Positions issued for each write of the manifest, and so the most that an unclean stop skips.
pub const CEILING_STEP: u64 = 1 << 20;
/// A section that holds `keep_items` messages is sealed from this size on, so that the space of
/// older ones can be freed soon.
const WORTH_A_SECTION: u64 = 1 << 20;
/// The reserve grows with delayed messages in steps of this many bytes.
const REFIT_EVERY: u64 = 256 << 10;
/// Small commits sync fastest in space that was zeroed a page at a time, and middling ones in space
/// zeroed in larger writes. Zeroing doubles the bytes written, so large ones only allocate.
const SMALL_COMMIT: u64 = FRAME_BYTES as u64;
const LARGE_COMMIT: u64 = 256 << 10;

/// Appends one batch, and returns its positions. If it is `gated`, readers do not see it until it
/// is on disk. The caller waits for that with a `Receipt`.
pub fn append(
    journals: &mut Journals,
    id: JournalId,
    records: &mut Records,
    gated: bool,
    time: Micros,
) -> Result<Range<u64>> {
    assert!(!records.is_empty());
    make_ready(journals, id, records)?;
    let mut tail = journals.tail(id);
    let end = tail.offset + records.byte_length();
    if gated {
        tail.prepared = prepare_space(journals, id, &tail, end)?;
    }

    let (file, slot) = journals.append_target(id)?;
    let (first, durable) = (tail.next, slot.durable());
    let flags = if time < tail.newest { OUT_OF_TIME } else { 0 };
    let like = Header { first, durable, time, flags, ..Header::default() };
    tail.tags |= records.stamp(tail.salt, tail.offset, like);
    slot.set_dirty_tail(true);
    if let Err(error) = file.write(records.bytes(), tail.offset) {
        return Err(undo_write(journals, id, error));
    }

    tail.next += records.count();
    tail.resume = tail.next;
    tail.offset = end;
    tail.prepared = tail.prepared.max(end);
    tail.newest = tail.newest.max(time);
    if gated {
        // If an earlier gated write is still unsynced, the gate stays at that one.
        if tail.gated_end <= durable {
            tail.gate = first;
        }
        tail.gated_end = tail.next;
    }
    slot.publish(&tail);
    slot.set_dirty_tail(false);
    Ok(first..tail.next)
}

/// Does all that has to come before `records` are written: clears a dirty tail, restores the
/// reserve, starts a new section if this one is full, and raises the ceiling of positions.
pub fn make_ready(journals: &mut Journals, id: JournalId, records: &Records) -> Result<()> {
    let journal = journals.manifest().journal(id);
    let slot = journals.control().slot(journal.slot);
    if journal.is_ledger() {
        // A ledger gets its new sections from `Group`, each with a snapshot. Claims and acks are
        // not promised to be on disk, so they go on after a failed sync.
        return clear_dirty_tail(journals, id);
    }
    if slot.has_failed_sync() {
        return Err(journals.control().sync_failed());
    }
    // This comes first, because it may recover the journal, which then needs a new section.
    clear_dirty_tail(journals, id)?;
    let tail = journals.tail(id);
    let count = tail.next - journals.manifest().journal(id).newest().first;
    let (end, limits) = (tail.offset + records.byte_length(), journals.limits());
    let mut is_full = end > section_limit(journals, id);
    if id == ITEMS {
        is_full |= count + records.count() > limits.items_per_section
            || (1..=count).contains(&limits.keep_items) && tail.offset >= WORTH_A_SECTION;
        if tail.tags & HAS_DUE != 0 && end / REFIT_EVERY > tail.offset / REFIT_EVERY {
            journals.space().refit_reserve();
        }
        journals.space().require_reserve()?;
    }
    if tail.resume > tail.next || count > 0 && is_full {
        roll(journals, id, None)?;
    }
    let tail = journals.tail(id);
    if id == ITEMS && tail.next + records.count() > journals.manifest().ceiling {
        let mut manifest = journals.manifest().clone();
        manifest.ceiling = tail.next + records.count() + CEILING_STEP;
        journals.change(manifest, |_| Ok(()))?;
    }
    Ok(())
}

fn section_limit(journals: &Journals, id: JournalId) -> u64 {
    journals.manifest().journal(id).section_limit.min(journals.limits().section_bytes)
}

/// Prepares space ahead of a commit that ends at `end`, since a sync is much cheaper when the file
/// need not grow. Returns the file's length.
fn prepare_space(journals: &mut Journals, id: JournalId, tail: &Tail, end: u64) -> Result<u64> {
    let (ahead, zeros_at_once) = match end - tail.offset {
        ..SMALL_COMMIT => (256 << 10, Some(4 << 10)),
        SMALL_COMMIT..LARGE_COMMIT => (4 << 20, Some(64 << 10)),
        _ => (8 << 20, None),
    };
    let zeroed = journals.slot(id).zeroed().load(Relaxed).min(tail.prepared);
    let start = if zeros_at_once.is_some() { zeroed.max(tail.offset) } else { tail.prepared };
    let ahead = end.min(ahead).min(journals.limits().share(64));
    let length = (end + ahead).next_multiple_of(BLOCK).min(section_limit(journals, id));
    if end <= start || length <= end {
        return Ok(tail.prepared);
    }
    let file = journals.newest_file(id)?;
    // Until the commit publishes the new length, a death would leave space that nobody counts.
    journals.slot(id).set_dirty_tail(true);
    let (prepared, zeroed) = match zeros_at_once {
        Some(step) => (file.zero_in_steps(start..length, step), length),
        None => (file.allocate(start..length), zeroed),
    };
    // There may still be room for the write itself.
    if prepared.is_err() && file.truncate(tail.prepared).is_ok() {
        return Ok(tail.prepared);
    }
    journals.slot(id).zeroed().store(zeroed, Relaxed);
    Ok(tail.prepared.max(length))
}
