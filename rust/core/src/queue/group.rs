//! A group's ledger, kept in step with its journal: lock, catch up, decide, append, unlock.

use super::headroom::SharedNote;
use super::state::State;
use crate::error::{Damage, Error, Result};
use crate::journal::{Found, JournalId, Journals, Place, Records};
use crate::ledger::{Event, Ledger};
use crate::sys::Micros;

/// The most events, beyond the state's own weight, that a new process may have to fold.
const MAX_EVENT_BYTES: u64 = 16 << 20;
/// The same for a queue at rest, or on a full disk, where the ledger lives off the reserve.
pub const FEW_EVENT_BYTES: u64 = 16 * 1024;

pub struct Group {
    pub id: JournalId,
    pub ledger: Ledger,
    /// How far the ledger is folded: in which section, where, and as of which failure count.
    salt: u64,
    folded: Place,
    failures: u64,
    /// Events that are applied, and not yet appended.
    pending: Records,
    scratch: Vec<u8>,
    /// After a snapshot has failed, the next waits until the ledger has grown to here.
    snapshot_not_before: u64,
    /// When other seats were last probed, on the monotonic clock.
    pub probed_at: Option<Micros>,
    /// It lies in the newest section, where no prune can take it.
    pub shared_note: Option<SharedNote>,
    pub has_said_why_it_stops: bool,
}

pub fn snapshot_records(ledger: &Ledger, group: &str) -> Records {
    let (mut records, mut scratch) = (Records::default(), Vec::new());
    ledger.snapshot(group, |event| {
        event.encode(&mut scratch);
        records.push(&scratch, &[], 0);
    });
    records
}

impl Group {
    fn new(id: JournalId) -> Self {
        Self {
            id,
            ledger: Ledger::default(),
            salt: 0,
            folded: Place::default(),
            failures: 0,
            pending: Records::default(),
            scratch: Vec::new(),
            snapshot_not_before: 0,
            probed_at: None,
            shared_note: None,
            has_said_why_it_stops: false,
        }
    }

    /// Applies an event, and queues it for the journal. Returns its position there.
    pub fn record(&mut self, event: Event<'_>) -> u64 {
        let at = self.folded.position + self.pending.count();
        let applied = self.ledger.apply(&event, at);
        assert!(applied.is_some(), "{event:?} does not fit the ledger");
        event.encode(&mut self.scratch);
        self.pending.push(&self.scratch, &[], 0);
        at
    }

    fn catch_up(&mut self, journals: &mut Journals) -> Result<()> {
        let (tail, failures) = (journals.tail(self.id), journals.failures(self.id));
        if (tail.salt, failures) != (self.salt, self.failures) {
            self.folded = journals.manifest.journal(self.id).newest().start();
            (self.salt, self.failures, self.snapshot_not_before) = (tail.salt, failures, 0);
            self.shared_note = None;
        }
        while self.folded.position < tail.next {
            let (section, from) = (journals.newest(self.id), self.folded);
            let unreadable = |journals: &Journals, reason| {
                let name = journals.manifest.journal(self.id).file_name(&section);
                let file = journals.control.dir.path(&name);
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
                let event = Event::decode(record.bytes).filter(|event| {
                    matches!(event, Event::Start { .. }) == (record.position == section.first)
                });
                if event.and_then(|event| self.ledger.apply(&event, record.position)).is_none() {
                    return Err(unreadable(journals, "an event makes no sense").into());
                }
            }
            self.folded = page.next;
        }
        // Those who wrote these events have rung for them.
        self.ledger.stirred = false;
        Ok(())
    }

    /// Whether the events since the last snapshot outweigh a new one by `surplus` bytes.
    pub fn is_worth_a_snapshot(&self, journals: &Journals, surplus: u64) -> bool {
        let weight = self.ledger.weight();
        let halves = match journals.is_reserve_short() {
            // Failures have made the state heavier than was planned, and soon none would fit.
            true if journals.reserve() < weight + 2 * FEW_EVENT_BYTES => 2,
            true => 3,
            false => 6,
        };
        self.folded.offset > halves * weight / 2 + surplus
    }

    pub fn event_allowance(journals: &Journals) -> u64 {
        let most = if journals.is_reserve_short() { FEW_EVENT_BYTES } else { MAX_EVENT_BYTES };
        match journals.limits.max_bytes {
            Some(cap) => most.min(cap / 32 / journals.manifest.journals.len() as u64).max(1024),
            None => most,
        }
    }

    /// Starts a new section with the state as it is, which lets the events so far go.
    pub fn snapshot(&mut self, journals: &mut Journals) -> Result<()> {
        assert!(self.pending.is_empty());
        let journal = journals.manifest.journal(self.id);
        let mut records = snapshot_records(&self.ledger, journal.group_name().unwrap_or_default());
        let mut kept = self.ledger.referenced_events();
        kept.retain(|&event| event >= journal.newest().first);
        let (id, is_long) = (self.id, self.is_worth_a_snapshot(journals, 2 * FEW_EVENT_BYTES));
        match journals.with_reserve(|journals| journals.restart(id, &mut records, &kept)) {
            // The failures' texts are too long to copy, so they stay where they are for now.
            Err(Error::DiskFull(_)) if is_long && !kept.is_empty() && journals.is_steady() => {
                journals.with_reserve(|journals| journals.roll_with(id, Some(&mut records)))?;
            }
            restarted => restarted?,
        }
        let tail = journals.tail(self.id);
        (self.salt, self.snapshot_not_before, self.shared_note) = (tail.salt, 0, None);
        self.folded = Place { position: tail.next, offset: tail.offset };
        Ok(())
    }

    fn snapshot_if_overdue(&mut self, journals: &mut Journals) -> Result<()> {
        if self.folded.offset >= self.snapshot_not_before
            && self.is_worth_a_snapshot(journals, Self::event_allowance(journals))
        {
            match self.snapshot(journals) {
                // Appending may still work, and settling must go on.
                Err(_) if journals.is_steady() => {
                    self.snapshot_not_before = self.folded.offset + FEW_EVENT_BYTES;
                }
                result => result?,
            }
        }
        let tail = journals.tail(self.id);
        if tail.resume > tail.next { self.snapshot(journals) } else { Ok(()) }
    }

    fn append_pending(&mut self, journals: &mut Journals, now: Micros) -> Result<()> {
        let (id, pending) = (self.id, &mut self.pending);
        let failures = self.failures;
        let events = journals.with_reserve(|journals| {
            journals.clear_litter(id)?;
            match journals.failures(id) > failures | 1 {
                // Undoing the first try has cut events on which these were decided.
                true => Err(journals.control.poisoned()),
                false => journals.append(id, pending, false, now),
            }
        })?;
        assert_eq!(events.start, self.folded.position);
        let offset = self.folded.offset + self.pending.byte_length();
        self.folded = Place { position: events.end, offset };
        self.pending.clear();
        if self.ledger.stirred {
            journals.control.ready().ring();
        }
        journals.control.room().ring();
        Ok(())
    }
}

impl State {
    /// Lets `decide` see the group as it stands, and record events. They are appended all together,
    /// or if anything fails, not at all.
    pub fn with_group<T>(
        &mut self,
        id: JournalId,
        decide: impl FnOnce(&mut Group, &mut Journals) -> Result<T>,
    ) -> Result<T> {
        let Self { journals, groups, now, has_settled, .. } = self;
        if journals.manifest.find(id).is_none() {
            let shown = journals.control.dir.shown();
            return Err(Error::NotFound(format!("the group was removed from the queue {shown}")));
        }
        // This can move the journal's end, so it comes before anything is decided.
        journals.clear_litter(id)?;
        let group = groups.entry(id).or_insert_with(|| Group::new(id));
        if let Err(error) = group.catch_up(journals) {
            groups.remove(&id);
            return Err(error);
        }
        group.snapshot_if_overdue(journals)?;
        let mut outcome = decide(group, journals);
        if !group.pending.is_empty() {
            *has_settled = true;
            outcome =
                outcome.and_then(|value| group.append_pending(journals, *now).map(|()| value));
            if outcome.is_err() {
                groups.remove(&id);
            }
        }
        outcome
    }
}
