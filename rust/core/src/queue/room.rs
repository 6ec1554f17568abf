//! Whether a write fits `max_items` and `max_bytes`, and dropping the oldest so that it does.

use std::sync::atomic::Ordering::SeqCst;

use super::state::State;
use crate::control::{Control, Word};
use crate::error::{Error, Result};
use crate::journal::options::Overflow;
use crate::journal::{BLOCK, ITEMS, JournalId, Journals};
use crate::ledger::Ledger;

/// Producers leave one part in this many of `max_bytes` free, because settling never fails for a
/// limit: it is for the ledgers' growth, prepared space and compaction.
const HEADROOM: u64 = 8;
/// The part of the headroom that compaction leaves free in its turn.
const LEDGER_ROOM: u64 = 24;

/// Why a write does not fit now.
#[derive(Clone, Debug)]
pub struct Shortage {
    pub overflow: Overflow,
    /// The write's size, if it is `max_bytes` that it does not fit.
    pub bytes: Option<u64>,
    pub reason: String,
}

impl Shortage {
    pub fn error(&self) -> Error {
        Error::Full(format!(
            "{}. Nothing was stored; let readers settle messages, or raise the limit with configure",
            self.reason
        ))
    }
}

impl Journals {
    /// How much has to go before `bytes` more may be written.
    pub(super) fn lacking_bytes(&self, bytes: u64) -> u64 {
        let Some(cap) = self.limits.max_bytes else { return 0 };
        let copying = self.control.word(Word::Copying).load(SeqCst);
        let kept_free = (cap / HEADROOM).max(cap / LEDGER_ROOM + copying);
        (self.disk_bytes() + bytes + BLOCK + kept_free).saturating_sub(cap)
    }

    /// Whether the ledgers live off the reserve, or have used up their part of the headroom.
    pub(super) fn is_crowded(&self) -> bool {
        let is_near = |cap: u64| self.disk_bytes() > cap - cap / HEADROOM + cap / LEDGER_ROOM;
        self.is_reserve_short() || self.limits.max_bytes.is_some_and(is_near)
    }

    /// The most that compaction may write before it deletes anything.
    pub(super) fn copy_allowance(&self) -> u64 {
        match self.limits.max_bytes {
            // Over a cap that was lowered, only compaction may lead back under it.
            Some(cap) if self.disk_bytes() <= cap => {
                (cap - cap / LEDGER_ROOM).saturating_sub(self.disk_bytes())
            }
            _ => u64::MAX,
        }
    }

    fn refuse_what_never_fits(&self, count: u64, bytes: u64) -> Result<()> {
        let way_out = "Store less at a time, pass atomic=False, or raise the limit with configure";
        if let Some(most) = self.limits.max_items.filter(|&most| count > most) {
            return Err(Error::TooLarge(format!(
                "a batch of {count} messages can never fit max_items, which is {most}. {way_out}"
            )));
        }
        let Some(cap) = self.limits.max_bytes else { return Ok(()) };
        let journals = self.manifest.journals.len() as u64;
        let own_files = Control::bytes_for(self.manifest.slots()) + (5 + journals) * BLOCK;
        let reserve = self.wanted_reserve().max(self.reserve());
        match bytes + own_files + reserve + cap / HEADROOM > cap {
            true => Err(Error::TooLarge(format!(
                "a write of {bytes} bytes can never fit max_bytes, which is {cap} and also covers \
                 the queue's own files. {way_out}"
            ))),
            false => Ok(()),
        }
    }

    /// What counts towards `max_items`. A topic that drops its oldest does not count what is held.
    fn load(&mut self, ledger: &Ledger) -> Result<u64> {
        let is_excused = self.limits.overflow == Overflow::DropOldest && self.limits.is_partition();
        let held = if is_excused { ledger.in_flight() } else { 0 };
        Ok(self.backlog(ledger)? - ledger.retry_count().min(self.limits.retry_room) - held)
    }
}

impl State {
    fn shortage(&self, bytes: Option<u64>, reason: &str) -> Option<Shortage> {
        let reason = format!("the queue {} is full: {reason}", self.journals.control.dir.shown());
        Some(Shortage { overflow: self.journals.limits.overflow, bytes, reason })
    }

    /// None if `count` messages of `bytes` in all fit, if need be after dropping others.
    pub fn make_room(&mut self, count: u64, bytes: u64) -> Result<Option<Shortage>> {
        self.journals.refuse_what_never_fits(count, bytes)?;
        // First, so that nothing is dropped for a write that is then refused.
        if let Some(cap) = self.journals.limits.max_bytes
            && self.journals.lacking_bytes(bytes) > 0
        {
            let reason =
                format!("unsettled messages and dead letters fill max_bytes, which is {cap}");
            return Ok(self.shortage(Some(bytes), &reason));
        }
        match self.journals.limits.max_items {
            Some(most) => self.make_room_for_items(most - count, most),
            None => Ok(None),
        }
    }

    /// The ledgers that have more than `allowed` messages to settle.
    fn overloaded(&mut self, allowed: u64) -> Result<Vec<JournalId>> {
        let mut overloaded = Vec::new();
        for id in self.ledger_ids()? {
            if self.with_group(id, |group, journals| journals.load(&group.ledger))? > allowed {
                overloaded.push(id);
            }
        }
        Ok(overloaded)
    }

    fn make_room_for_items(&mut self, allowed: u64, most: u64) -> Result<Option<Shortage>> {
        let mut overloaded = self.overloaded(allowed)?;
        if !overloaded.is_empty() {
            overloaded.iter().try_for_each(|&id| self.bring_up_to_date(id).map(drop))?;
            self.remove_ownerless_groups(None)?;
            overloaded = self.overloaded(allowed)?;
        }
        let no_reader = format!("it has no group yet, and holds max_items, which is {most}");
        if self.journals.manifest.ledgers().next().is_none() {
            let is_full = self.journals.count(ITEMS, 0..u64::MAX)? > allowed;
            return Ok(if is_full { self.shortage(None, &no_reader) } else { None });
        }
        let drops = self.journals.limits.overflow == Overflow::DropOldest;
        for &id in &overloaded {
            let counts_held = !self.journals.limits.is_partition();
            let held = self.with_group(id, |group, _| Ok(group.ledger.in_flight()))?;
            if !drops || counts_held && held > allowed {
                let state = if drops { "holds" } else { "has yet to settle" };
                let name = self.journals.manifest.journal(id).group_name();
                let reason = name.map_or(no_reader, |name| {
                    format!("what the group {name:?} {state} fills max_items, which is {most}")
                });
                return Ok(self.shortage(None, &reason));
            }
        }
        for id in overloaded {
            self.with_group(id, |group, journals| {
                // Dropping a message that waits for a retry may not lower the load.
                while let excess @ 1.. = journals.load(&group.ledger)?.saturating_sub(allowed) {
                    if group.drop_oldest(journals, excess)? == 0 {
                        break;
                    }
                }
                Ok(())
            })?;
        }
        Ok(None)
    }

    /// Drops what waits in the oldest section that has any such message. False if none has.
    pub fn drop_oldest_section(&mut self) -> Result<bool> {
        let (ids, mut oldest) = (self.ledger_ids()?, u64::MAX);
        for &id in &ids {
            oldest = oldest.min(self.with_group(id, |group, _| {
                Ok(group.ledger.waiting().next().unwrap_or(group.ledger.cursor()))
            })?);
        }
        let Some(section) = self.journals.sections_from(ITEMS, oldest).next() else {
            return Ok(false);
        };
        for id in ids {
            self.with_group(id, |group, journals| group.drop_before(journals, section.end))?;
        }
        Ok(true)
    }
}
