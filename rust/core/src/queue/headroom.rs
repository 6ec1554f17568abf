//! Keeping a ledger within what the reserve can carry, so that a full disk always drains.
//!
//! Claims and acks fill a ledger, and only a snapshot empties it. So there must always be room for
//! a snapshot, which grows with each message that is held, delayed, failed or behind its key. The
//! reserve grows first. If it cannot, the cursor stops, and the messages that it has passed go on.

use super::group::{FEW_EVENT_BYTES, Group};
use crate::journal::{BLOCK, Journals, RESERVE_PER_ENTRY};
use crate::ledger::{Event, FAILED_ENTRY_WEIGHT, Fate};
use crate::notices;
use crate::sys::{Micros, SECOND};

/// A state this light fits a block, so it may grow even with no reserve at all.
const TRIVIAL_WEIGHT: u64 = BLOCK / 2;
const BRIEF_ERROR_BYTES: usize = 80;
const NO_ROOM_FOR_ERROR: &str = "its error was not stored, because the disk was full";

/// The last brief note, which failures with the same text share.
pub struct SharedNote {
    position: u64,
    time: Micros,
    error: String,
}

impl Group {
    /// The reserve that the ledger needs once `more` messages have been touched, should all fail.
    fn need(&self, more: u64) -> u64 {
        (self.ledger.weight_if_all_fail() / FAILED_ENTRY_WEIGHT + more) * RESERVE_PER_ENTRY
    }

    /// The reserve that is left over, or None if it falls short of the ledgers' needs.
    fn spare(&self, journals: &Journals) -> Option<u64> {
        // The next snapshot gives back the events that are in its way.
        let (weight, length) = (self.ledger.weight(), journals.tail(self.id).offset);
        let events = length.saturating_sub(weight).min(weight / 2 + FEW_EVENT_BYTES);
        journals.set_need(self.id, self.need(0));
        (journals.reserve() + events).checked_sub(journals.needed_reserve())
    }

    /// How many of the next `wanted` untouched messages the cursor may pass.
    pub fn room_for(&mut self, journals: &Journals, wanted: u64) -> u64 {
        let need = self.need(wanted);
        if !journals.is_reserve_short() && need > journals.need(self.id) {
            // With some to spare, so that a growing state seldom comes here.
            journals.set_need(self.id, need + need / 8);
            journals.refit_reserve();
        }
        if !journals.is_reserve_short() {
            return wanted;
        }
        let is_trivial = self.ledger.weight_if_all_fail() < TRIVIAL_WEIGHT;
        let room = self.spare(journals).unwrap_or(0) / RESERVE_PER_ENTRY;
        room.max(is_trivial.into()).min(wanted)
    }

    /// For a reader that has nothing else to do: whether the disk now has room for the cursor to move.
    pub fn find_room(&mut self, journals: &Journals) -> bool {
        journals.refit_reserve();
        let room = self.room_for(journals, 1);
        if room == 0 && !std::mem::replace(&mut self.has_said_why_it_stops, true) {
            notices::post(format!(
                "the disk of the queue {} is too full to record more failures and delays, so new \
                 messages wait until earlier ones are settled. Free some space, or drop dead letters",
                journals.control.dir.shown()
            ));
        }
        room > 0
    }

    /// Lets the reserve follow the state, which failures add to even while the cursor rests.
    pub fn fit_need(&mut self, journals: &Journals) {
        self.room_for(journals, 0);
        journals.set_need(self.id, journals.need(self.id).min(self.need(0) + self.need(0) / 8));
    }

    /// Where space is short a message keeps only its first failure and its last.
    pub fn note_to_repeat(&self, position: u64, fate: Fate, is_crowded: bool) -> Option<u64> {
        let is_last = matches!(fate, Fate::Dead { .. });
        self.ledger.notes_of(position).next().filter(|_| is_crowded && !is_last)
    }

    /// Records a failure in few bytes, or none. Returns the note's position.
    pub fn brief_note(&mut self, journals: &Journals, time: Micros, error: &str) -> u64 {
        let is_starved = journals.is_reserve_short()
            && self.ledger.weight_if_all_fail() >= TRIVIAL_WEIGHT
            && self.spare(journals).is_none();
        let error = if is_starved { NO_ROOM_FOR_ERROR } else { cut(error, BRIEF_ERROR_BYTES) };
        let is_same = |note: &&SharedNote| {
            note.error == error && (is_starved || (0..SECOND).contains(&(time - note.time)))
        };
        if let Some(note) = self.shared_note.as_ref().filter(is_same) {
            return note.position;
        }
        let position = self.record(Event::Note { time, error, traceback: None });
        self.shared_note = Some(SharedNote { position, time, error: error.to_owned() });
        position
    }
}

/// The start of `text`, in `most` bytes at most.
pub fn cut(text: &str, most: usize) -> &str {
    (0..=most).rev().find_map(|end| text.get(..end)).unwrap_or_default()
}
