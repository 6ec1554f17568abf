//! Preparing space ahead of the tail, since a sync is much cheaper when the file need not grow.

use std::sync::atomic::Ordering::Relaxed;

use super::frame::FRAME_BYTES;
use super::{BLOCK, JournalId, Journals};
use crate::control::Tail;
use crate::error::Result;

/// Small commits sync fastest in space that was zeroed a page at a time, and middling ones in space
/// zeroed in larger writes. Zeroing doubles the bytes written, so large ones only allocate.
const SMALL_COMMIT: u64 = FRAME_BYTES as u64;
const LARGE_COMMIT: u64 = 256 << 10;

impl Journals {
    /// Makes ready for a commit that ends at `end`. Returns the file's length.
    pub(super) fn prepare(&mut self, id: JournalId, tail: &Tail, end: u64) -> Result<u64> {
        let (ahead, zeros_at_once) = match end - tail.offset {
            ..SMALL_COMMIT => (256 << 10, Some(4 << 10)),
            SMALL_COMMIT..LARGE_COMMIT => (4 << 20, Some(64 << 10)),
            _ => (8 << 20, None),
        };
        let slot = self.manifest.journal(id).slot;
        let zeroed = self.control.slot(slot).zeroed().load(Relaxed).min(tail.prepared);
        let start = if zeros_at_once.is_some() { zeroed.max(tail.offset) } else { tail.prepared };
        let ahead = end.min(ahead).min(self.limits.share(64));
        let length = (end + ahead).next_multiple_of(BLOCK).min(self.section_limit(id));
        if end <= start || length <= end {
            return Ok(tail.prepared);
        }
        let file = self.newest_file(id)?;
        // Until the commit publishes the new length, a death would leave space that nobody counts.
        self.control.slot(slot).set_littered(true);
        let (prepared, zeroed) = match zeros_at_once {
            Some(step) => (file.zero_in_steps(start..length, step), length),
            None => (file.allocate(start..length), zeroed),
        };
        // There may still be room for the write itself.
        if prepared.is_err() && file.truncate(tail.prepared).is_ok() {
            return Ok(tail.prepared);
        }
        self.control.slot(slot).zeroed().store(zeroed, Relaxed);
        Ok(tail.prepared.max(length))
    }
}
