//! Appending: write the frames, then publish the new tail.

use std::ops::Range;

use super::frame::{HAS_DUE, Header, OUT_OF_TIME};
use super::{ITEMS, JournalId, Journals, Records};
use crate::error::Result;
use crate::sys::Micros;

/// Positions issued for each write of the manifest, and so the most that an unclean stop skips.
pub const CEILING_STEP: u64 = 1 << 20;

/// A section that has `keep_items` is full at this size, so that what has gone soon frees its space.
const WORTH_A_SECTION: u64 = 1 << 20;
/// The reserve grows with delayed messages in steps of this many bytes.
const REFIT_EVERY: u64 = 256 << 10;

impl Journals {
    /// Appends one batch. If it is `gated`, readers do not see it until it is on disk.
    pub fn append(
        &mut self,
        id: JournalId,
        records: &mut Records,
        gated: bool,
        time: Micros,
    ) -> Result<Range<u64>> {
        assert!(!records.is_empty());
        self.make_way(id, records)?;
        let mut tail = self.tail(id);
        let end = tail.offset + records.byte_length();
        if gated {
            tail.prepared = self.prepare(id, &tail, end)?;
        }

        let journal = self.manifest.journal(id);
        let Some(open) = self.open.get(&self.control, &self.manifest, journal, journal.newest())?
        else {
            return Err(self.missing_newest(id));
        };
        let slot = self.control.slot(journal.slot);
        let (first, durable) = (tail.next, slot.durable());
        let flags = if time < tail.newest { OUT_OF_TIME } else { 0 };
        let like = Header { first, durable, time, flags, ..Header::default() };
        tail.tags |= records.stamp(tail.salt, tail.offset, like);
        slot.set_littered(true);
        if let Err(error) = open.file.write(records.bytes(), tail.offset) {
            return Err(self.undo_write(id, error));
        }

        tail.next += records.count();
        tail.resume = tail.next;
        tail.offset = end;
        tail.prepared = tail.prepared.max(end);
        tail.newest = tail.newest.max(time);
        if gated {
            if tail.gated_end <= durable {
                tail.gate = first;
            }
            tail.gated_end = tail.next;
        }
        slot.publish(&tail);
        slot.set_littered(false);
        Ok(first..tail.next)
    }

    /// Does all that has to come before `records` can be written at the tail.
    fn make_way(&mut self, id: JournalId, records: &Records) -> Result<()> {
        let journal = self.manifest.journal(id);
        let slot = self.control.slot(journal.slot);
        if journal.is_ledger() {
            // Its owner rolls it, with a snapshot. Claims and acks promise no sync, so they go on
            // after a failed one.
            return self.clear_litter(id);
        }
        if slot.is_poisoned() {
            return Err(self.control.poisoned());
        }
        // First, because it may mend the journal, and so call for a new section.
        self.clear_litter(id)?;
        let tail = self.tail(id);
        let count = tail.next - self.manifest.journal(id).newest().first;
        let (end, limits) = (tail.offset + records.byte_length(), &self.limits);
        let mut is_full = end > self.section_limit(id);
        if id == ITEMS {
            is_full |= count + records.count() > limits.items_per_section
                || (1..=count).contains(&limits.keep_items) && tail.offset >= WORTH_A_SECTION;
            if tail.tags & HAS_DUE != 0 && end / REFIT_EVERY > tail.offset / REFIT_EVERY {
                self.refit_reserve();
            }
            self.require_reserve()?;
        }
        if tail.resume > tail.next || count > 0 && is_full {
            self.roll(id)?;
        }
        let tail = self.tail(id);
        if id == ITEMS && tail.next + records.count() > self.manifest.ceiling {
            let mut manifest = self.manifest.clone();
            manifest.ceiling = tail.next + records.count() + CEILING_STEP;
            self.change(manifest, |_| Ok(()))?;
        }
        Ok(())
    }

    pub(super) fn section_limit(&self, id: JournalId) -> u64 {
        self.manifest.journal(id).section_limit.min(self.limits.section_bytes)
    }
}
