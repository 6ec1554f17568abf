//! One group's ledger in memory, kept in step with its journal.
//!
//! To change a group, a process takes the main lock, applies the events that others have appended,
//! records its own, and appends those. So all processes agree, and a death leaves nothing half
//! done.
//!
//! The ledger also has to stay within what the reserve can carry, so that a full disk always
//! drains. Claims and acks fill the journal, and only a snapshot empties it. A snapshot grows with
//! each message that is held, delayed, failed or behind its key, so the reserve grows before the
//! cursor passes one. If it cannot, the cursor stops, and the messages that it has passed go on.

use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;

use super::expiry_index::ExpiryIndex;
use super::key_index::KeyIndex;
use super::lanes::Lanes;
use super::lookup::Sources;
use crate::control::{Checkpoint, Stamp, Word};
use crate::error::{Damage, Error, Result};
use crate::journal::append::append;
use crate::journal::{
    BLOCK, Found, JournalId, Journals, Place, RESERVE_PER_ENTRY, Records, commit, frame, roll,
};
use crate::ledger::{Event, FAILED_ENTRY_WEIGHT, Ledger, Outcome};
use crate::notices;
use crate::queue::index::Catalog;
use crate::sys::{Micros, SECOND};

/// The most events, beyond the state's own weight, that a new process may have to apply.
const MAX_EVENT_BYTES: u64 = 16 << 20;
/// The same for a queue at rest, or on a full disk, where the ledger spends the reserve.
pub const FEW_EVENT_BYTES: u64 = 16 * 1024;
/// The bytes of events between two checkpoints, at most.
const CHECKPOINT_EVERY: u64 = 4096;
/// A state this light fits a block, so it may grow even with no reserve at all.
const TRIVIAL_WEIGHT: u64 = BLOCK / 2;
const BRIEF_ERROR_BYTES: usize = 80;
const NO_ROOM_FOR_ERROR: &str = "its error was not stored, because the disk was full";

/// The last brief note, which failures with the same text share.
struct SharedNote {
    position: u64,
    time: Micros,
    error: String,
}

/// What this process has learned of the messages ahead of the cursor. It can all be learned again.
#[derive(Default)]
pub struct Lookahead {
    /// A reader that asks about kinds has its own, under its number. All others share one.
    pub lanes: FxHashMap<Option<u64>, Lanes>,
    pub keys: KeyIndex,
    pub expiries: ExpiryIndex,
}

pub struct Group {
    id: JournalId,
    ledger: Ledger,
    lookahead: Lookahead,
    catalog: Catalog,
    /// `Word::Rewinds` when `lookahead` was begun. It holds only while no message is untouched again.
    rewinds: u64,
    /// How far the journal has been applied: in which section, up to where, and at which
    /// `Slot::failures`. If the first or the last changes, the section is read from its start.
    salt: u64,
    applied_to: Place,
    failures: u64,
    /// Events that are applied, and not yet appended.
    pending: Records,
    scratch: Vec<u8>,
    /// After a snapshot has failed, the next waits until the ledger has grown to here.
    snapshot_not_before: u64,
    /// When other seats were last probed, on the monotonic clock.
    probed_at: Option<Micros>,
    /// It is always in the newest section, which garbage collection leaves alone.
    shared_note: Option<SharedNote>,
    has_logged_full_disk: bool,
}

impl Group {
    pub(super) fn new(id: JournalId) -> Self {
        Self {
            id,
            ledger: Ledger::default(),
            lookahead: Lookahead::default(),
            catalog: Catalog::default(),
            rewinds: 0,
            salt: 0,
            applied_to: Place::default(),
            failures: 0,
            pending: Records::default(),
            scratch: Vec::new(),
            snapshot_not_before: 0,
            probed_at: None,
            shared_note: None,
            has_logged_full_disk: false,
        }
    }

    pub fn id(&self) -> JournalId {
        self.id
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn lookahead(&mut self) -> (&mut Lookahead, &Ledger) {
        (&mut self.lookahead, &self.ledger)
    }

    /// The same, with what it takes to bring it up to date.
    pub fn read_ahead<'a>(
        &'a mut self,
        journals: &'a mut Journals,
    ) -> (&'a mut Lookahead, Sources<'a>) {
        let Self { id, ledger, lookahead, catalog, .. } = self;
        if !lookahead.lanes.is_empty() {
            ledger.keep_changes();
        }
        (lookahead, Sources { id: *id, ledger, journals, catalog })
    }

    /// Forgets the claims that no longer count towards the tenants' rate.
    pub fn forget_starts(&mut self, now: Micros) {
        self.ledger.forget_starts(now);
    }

    /// Forgets the tickets that no longer put a tenant back. It takes time for each.
    pub fn forget_tickets(&mut self) {
        self.ledger.forget_tickets();
    }

    /// When other holders' seats were last probed, on the monotonic clock.
    pub(super) fn probed_at(&self) -> Option<Micros> {
        self.probed_at
    }

    pub(super) fn set_probed_at(&mut self, time: Micros) {
        self.probed_at = Some(time);
    }

    // Following the journal, and appending to it.

    /// Applies the events that other processes have appended.
    pub(super) fn catch_up(&mut self, journals: &mut Journals) -> Result<()> {
        let (tail, failures) = (journals.tail(self.id), journals.failures(self.id));
        let (is_new, rewinds) =
            (self.salt == 0, journals.control().word(Word::Rewinds).load(SeqCst));
        if (rewinds, failures) != (self.rewinds, self.failures) {
            (self.lookahead, self.rewinds) = (Lookahead::default(), rewinds);
        }
        if (tail.salt, failures) != (self.salt, self.failures) {
            self.applied_to = journals.manifest().journal(self.id).newest().start();
            (self.salt, self.failures, self.snapshot_not_before) = (tail.salt, failures, 0);
            self.shared_note = None;
        }
        // A newcomer reads every event, so that it reports any damage.
        if self.applied_to.position < tail.next && !is_new {
            self.skip_to_checkpoint(journals, tail.next);
        }
        while self.applied_to.position < tail.next {
            let (section, from) = (journals.newest(self.id), self.applied_to);
            let unreadable = |journals: &Journals, reason| {
                let name = journals.manifest().journal(self.id).file_name(&section);
                let file = journals.control().dir.path(&name);
                Damage { offset: Some(from.offset), ..Damage::to_file(file, reason) }
            };
            let page =
                match journals.read_past_cache(self.id, &section, from.position, Some(from))? {
                    Found::Page(page) => page,
                    Found::Damage(damage) => {
                        return Err(Damage { positions: 0..0, ..damage }.into());
                    }
                    Found::Nothing => return Err(unreadable(journals, "it ends too early").into()),
                };
            for record in page.iter_from(from.position) {
                // A section's first record is a `Start`, and no other is.
                let event = Event::decode(record.bytes).filter(|event| {
                    matches!(event, Event::Start { .. }) == (record.position == section.first)
                });
                if event.and_then(|event| self.ledger.apply(&event, record.position)).is_none() {
                    return Err(unreadable(journals, "an event makes no sense").into());
                }
            }
            self.applied_to = page.next;
        }
        // The processes that wrote these events have already woken the readers.
        self.ledger.clear_wakeup();
        Ok(())
    }

    /// Applies an event, and queues it for the journal. Returns its position there.
    pub fn record(&mut self, event: Event<'_>) -> u64 {
        let at = self.applied_to.position + self.pending.count();
        let applied = self.ledger.apply(&event, at);
        assert!(applied.is_some(), "{event:?} does not fit the ledger");
        event.encode(&mut self.scratch);
        self.pending.push(&self.scratch, &[], 0);
        at
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Appends the recorded events as one batch, and wakes whoever they may concern.
    pub(super) fn append_pending(&mut self, journals: &mut Journals, now: Micros) -> Result<()> {
        let (id, pending) = (self.id, &mut self.pending);
        let failures = self.failures;
        let events = journals.with_reserve(|journals| {
            commit::clear_dirty_tail(journals, id)?;
            match journals.failures(id) > failures | 1 {
                // Undoing a first try has recovered the journal (see `Receipt::is_durable_by` for
                // the test), which may have cut off events on which these were decided.
                true => Err(journals.control().sync_failed()),
                false => append(journals, id, pending, false, now),
            }
        })?;
        assert_eq!(events.start, self.applied_to.position);
        let offset = self.applied_to.offset + self.pending.byte_length();
        let every = (journals.limits().section_bytes / 16).clamp(256, CHECKPOINT_EVERY);
        let is_checkpoint_due = offset % every < self.pending.byte_length();
        self.applied_to = Place { position: events.end, offset };
        self.pending.clear();
        if is_checkpoint_due {
            self.store_checkpoint(journals);
        }
        let may_be_the_end = journals.limits().is_complete && self.ledger.in_flight() == 0;
        if self.ledger.wakes_readers() || may_be_the_end {
            journals.control().ready().notify();
        }
        journals.control().room().notify();
        Ok(())
    }

    // Checkpoints. Without them each of many busy processes would apply the events of all others.

    fn store_checkpoint(&mut self, journals: &Journals) {
        if self.ledger.weight() > Checkpoint::MAX_BYTES as u64 {
            return;
        }
        let (mut state, scratch) = (Vec::with_capacity(Checkpoint::MAX_BYTES), &mut self.scratch);
        self.ledger.snapshot("", |event| {
            event.encode(scratch);
            frame::put_varint(&mut state, scratch.len() as u64);
            state.extend_from_slice(scratch);
        });
        let Self { salt, failures, applied_to: Place { position, offset }, .. } = *self;
        journals.control().checkpoint().store(Stamp { salt, failures, position, offset }, &state);
    }

    /// Takes the state from the checkpoint, if that is less work than the events up to it.
    fn skip_to_checkpoint(&mut self, journals: &Journals, end: u64) {
        let checkpoint = journals.control().checkpoint();
        let is_of_use = |stamp: &Stamp| {
            (stamp.salt, stamp.failures) == (self.salt, self.failures)
                && stamp.position <= end
                && stamp.offset > self.applied_to.offset + 2 * checkpoint.length() as u64
                && !self.lookahead.lanes.values().any(Lanes::follows_changes)
        };
        let Some(Stamp { position, offset, .. }) = checkpoint.stamp().filter(is_of_use) else {
            return;
        };
        let state = checkpoint.state();
        let mut rest = &state[..];
        while let Some((record, after)) = frame::split_record(rest)
            && Event::decode(record).and_then(|event| self.ledger.apply(&event, position)).is_some()
        {
            rest = after;
        }
        self.applied_to = match rest.is_empty() {
            true => Place { position, offset },
            false => journals.manifest().journal(self.id).newest().start(),
        };
    }

    // Snapshots.

    /// Whether the section is `surplus` bytes longer than a multiple of a new snapshot: three times
    /// it, which keeps the cost per event flat, or less when the disk is full.
    pub fn is_worth_a_snapshot(&self, journals: &Journals, surplus: u64) -> bool {
        let weight = self.ledger.weight();
        let halves = match journals.space().is_reserve_short() {
            // Failures have made the state heavier than planned, and soon no snapshot would fit.
            true if journals.space().reserve() < weight + 2 * FEW_EVENT_BYTES => 2,
            true => 3,
            false => 6,
        };
        self.applied_to.offset > halves * weight / 2 + surplus
    }

    /// The surplus at which a reader or writer takes a snapshot itself, not waiting for garbage
    /// collection.
    pub fn event_allowance(journals: &Journals) -> u64 {
        let most =
            if journals.space().is_reserve_short() { FEW_EVENT_BYTES } else { MAX_EVENT_BYTES };
        match journals.limits().max_bytes {
            Some(cap) => most.min(cap / 32 / journals.manifest().journals.len() as u64).max(1024),
            None => most,
        }
    }

    /// Starts a new section with a snapshot of the state, so that the events so far can be deleted.
    pub fn snapshot(&mut self, journals: &mut Journals) -> Result<()> {
        assert!(self.pending.is_empty());
        self.forget_tickets();
        let journal = journals.manifest().journal(self.id);
        let mut records = snapshot_records(&self.ledger, journal.group_name().unwrap_or_default());
        let mut kept = self.ledger.referenced_events();
        kept.retain(|&event| event >= journal.newest().first);
        let (id, is_long) = (self.id, self.is_worth_a_snapshot(journals, 2 * FEW_EVENT_BYTES));
        match journals.with_reserve(|journals| roll::restart(journals, id, &mut records, &kept)) {
            // The failures' texts are too long to copy, so they stay where they are for now.
            Err(Error::DiskFull(_)) if is_long && !kept.is_empty() && journals.is_consistent() => {
                journals.with_reserve(|journals| roll::roll(journals, id, Some(&mut records)))?;
            }
            restarted => restarted?,
        }
        let tail = journals.tail(self.id);
        (self.salt, self.snapshot_not_before, self.shared_note) = (tail.salt, 0, None);
        self.applied_to = Place { position: tail.next, offset: tail.offset };
        Ok(())
    }

    pub(super) fn snapshot_if_overdue(&mut self, journals: &mut Journals) -> Result<()> {
        if self.applied_to.offset >= self.snapshot_not_before
            && self.is_worth_a_snapshot(journals, Self::event_allowance(journals))
        {
            match self.snapshot(journals) {
                // Appending may still work, and settling must go on.
                Err(_) if journals.is_consistent() => {
                    self.snapshot_not_before = self.applied_to.offset + FEW_EVENT_BYTES;
                }
                result => result?,
            }
        }
        // After a recovery the journal needs a new section, and each starts with a snapshot.
        let tail = journals.tail(self.id);
        if tail.resume > tail.next { self.snapshot(journals) } else { Ok(()) }
    }

    // Staying within the reserve.

    /// The reserve that the ledger needs once `more` messages have been touched, should all fail.
    fn need(&self, more: u64) -> u64 {
        (self.ledger.weight_if_all_fail() / FAILED_ENTRY_WEIGHT + more) * RESERVE_PER_ENTRY
    }

    /// The reserve that is left over, or None if it falls short of the ledgers' needs.
    fn spare(&self, journals: &Journals) -> Option<u64> {
        // The events that the next snapshot will free count as reserve.
        let (weight, length) = (self.ledger.weight(), journals.tail(self.id).offset);
        let events = length.saturating_sub(weight).min(weight / 2 + FEW_EVENT_BYTES);
        journals.space().set_need(self.id, self.need(0));
        (journals.space().reserve() + events).checked_sub(journals.space().needed_reserve())
    }

    /// How many of the next `wanted` untouched messages the cursor may pass.
    pub fn room_for(&mut self, journals: &Journals, wanted: u64) -> u64 {
        let need = self.need(wanted);
        if !journals.space().is_reserve_short() && need > journals.space().need(self.id) {
            // With some to spare, so that a growing state seldom comes here.
            journals.space().set_need(self.id, need + need / 8);
            journals.space().refit_reserve();
        }
        if !journals.space().is_reserve_short() {
            return wanted;
        }
        // What only the cursor's moving can free must not keep it from moving.
        let is_trivial =
            self.ledger.weight_if_all_fail() - self.ledger.weight_of_choices() < TRIVIAL_WEIGHT;
        let room = self.spare(journals).unwrap_or(0) / RESERVE_PER_ENTRY;
        room.max(is_trivial.into()).min(wanted)
    }

    /// Whether one more claim can be counted towards a rate. Each adds to the state until its period
    /// has passed, also when the same messages fail again and again.
    pub fn has_room_for_a_start(&mut self, journals: &Journals) -> bool {
        self.ledger.tenants().weight_of_starts() < TRIVIAL_WEIGHT || self.room_for(journals, 1) > 0
    }

    /// For a reader that is stuck: tries to restore the reserve, and says whether the cursor can
    /// move.
    pub fn find_room(&mut self, journals: &Journals) -> bool {
        journals.space().refit_reserve();
        let room = self.room_for(journals, 1);
        if room == 0 && !std::mem::replace(&mut self.has_logged_full_disk, true) {
            notices::post(format!(
                "the disk of the queue {} is too full to record more failures and delays, so new \
                 messages wait until earlier ones are settled. Free some space, or drop dead letters",
                journals.control().dir.shown()
            ));
        }
        room > 0
    }

    /// Fits the ledger's share of the reserve to its state, which failures add to even while the
    /// cursor does not move.
    pub fn fit_need(&mut self, journals: &Journals) {
        self.room_for(journals, 0);
        journals
            .space()
            .set_need(self.id, journals.space().need(self.id).min(self.need(0) + self.need(0) / 8));
    }

    /// The note to use again for a failure. When space is short, a message keeps only the texts of
    /// its first failure and its last.
    pub fn note_to_repeat(&self, position: u64, outcome: Outcome, is_crowded: bool) -> Option<u64> {
        let is_last = matches!(outcome, Outcome::Dead { .. });
        self.ledger.notes_of(position).next().filter(|_| is_crowded && !is_last)
    }

    /// Records a failure's text in few bytes, or reuses an equal one. Returns the note's position.
    pub fn brief_note(&mut self, journals: &Journals, time: Micros, error: &str) -> u64 {
        let is_starved = journals.space().is_reserve_short()
            && self.ledger.weight_if_all_fail() >= TRIVIAL_WEIGHT
            && self.spare(journals).is_none();
        let error =
            if is_starved { NO_ROOM_FOR_ERROR } else { truncated(error, BRIEF_ERROR_BYTES) };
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

/// A ledger's state as the batch that opens a section.
pub fn snapshot_records(ledger: &Ledger, group: &str) -> Records {
    let (mut records, mut scratch) = (Records::default(), Vec::new());
    ledger.snapshot(group, |event| {
        event.encode(&mut scratch);
        records.push(&scratch, &[], 0);
    });
    records
}

/// The start of `text`, in `most` bytes at most.
pub fn truncated(text: &str, most: usize) -> &str {
    (0..=most).rev().find_map(|end| text.get(..end)).unwrap_or_default()
}
