//! What a process knows of a queue. It is touched only under the main lock.

use rustc_hash::FxHashMap;

use super::dedup::Ids;
use super::dues::Dues;
use super::group::{Group, snapshot_records};
use super::isolation::Isolation;
use super::upkeep::Probe;
use crate::control::Seat;
use crate::error::{Error, Result};
use crate::journal::options::Overflow;
use crate::journal::{ITEMS, JournalId, Journals, Role};
use crate::ledger::Ledger;
use crate::sys::Micros;

pub const DEFAULT_GROUP: &str = "default";
const MAX_GROUP_NAME_BYTES: usize = 255;

pub struct State {
    pub journals: Journals,
    /// The ledgers that this process has needed.
    pub groups: FxHashMap<JournalId, Group>,
    pub ids: Ids,
    pub dues: Dues,
    /// The wall clock when the lock was taken.
    pub now: Micros,
    pub isolation: Isolation,
    /// Whether this process has changed a ledger.
    pub has_settled: bool,
    /// Closed readers whose messages could not be released yet.
    pub unreleased: Vec<(JournalId, u64)>,
    /// Sections, by salt, that compaction found damaged or too large to copy, and the room it had.
    pub left_alone: FxHashMap<u64, u64>,
}

pub fn check_group_name(name: &str) -> Result<()> {
    let is_allowed = |c: char| !c.is_control() && c != '/' && c != '\\';
    let is_sound = (1..=MAX_GROUP_NAME_BYTES).contains(&name.len())
        && name.chars().all(is_allowed)
        && name.trim() == name
        && !matches!(name, "." | "..");
    match is_sound {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "a group's name takes 1 to {MAX_GROUP_NAME_BYTES} bytes, with no slash, no control \
             character and no space at either end, not {:?}",
            name.chars().take(300).collect::<String>()
        ))),
    }
}

impl State {
    pub fn new(journals: Journals) -> Self {
        Self {
            journals,
            groups: FxHashMap::default(),
            ids: Ids::default(),
            dues: Dues::default(),
            now: 0,
            isolation: Isolation::default(),
            has_settled: false,
            unreleased: Vec::new(),
            left_alone: FxHashMap::default(),
        }
    }

    /// Drops all that can be read again.
    pub fn forget(&mut self) {
        self.journals.forget();
        (self.groups, self.ids, self.dues) = Default::default();
    }

    pub fn refresh(&mut self, now: Micros) -> Result<()> {
        self.now = now;
        let generation = self.journals.generation();
        self.journals.refresh()?;
        if self.journals.generation() != generation {
            self.groups.retain(|&id, _| self.journals.manifest.find(id).is_some());
        }
        Ok(())
    }

    pub fn no_such_group(&self, name: &str) -> Error {
        let names = self.group_names();
        let shown = self.journals.control.dir.shown();
        Error::NotFound(format!(
            "the queue {shown} has no group {name:?}; its groups are {names:?}"
        ))
    }

    pub fn group_names(&self) -> Vec<String> {
        let names = self.journals.manifest.ledgers().filter_map(|ledger| ledger.group_name());
        let mut names: Vec<String> = names.map(str::to_owned).collect();
        names.sort();
        names
    }

    pub fn group_id(&self, name: &str) -> Result<JournalId> {
        self.journals.manifest.group(name).ok_or_else(|| self.no_such_group(name))
    }

    /// Every ledger. While there is no group and a limit drops messages, that is the standby, which
    /// counts the drops for the first group to come.
    pub fn ledger_ids(&mut self) -> Result<Vec<JournalId>> {
        let Journals { limits, manifest, .. } = &self.journals;
        let drops = limits.max_age.is_some()
            || limits.overflow == Overflow::DropOldest && limits.bind_producers();
        if drops && manifest.ledgers().next().is_none() && self.journals.newest_position() > 0 {
            let mut opening = snapshot_records(&Ledger::default(), "");
            self.journals.with_reserve(|journals| {
                journals.add_journal(journals.manifest.clone(), Role::Standby, Some(&mut opening))
            })?;
        }
        Ok(self.journals.manifest.ledgers().map(|ledger| ledger.id).collect())
    }

    /// Makes a group unless it exists. With no `start` it gets all that is stored.
    pub fn add_group(
        &mut self,
        name: &str,
        start: Option<u64>,
        owner: Option<Seat>,
    ) -> Result<JournalId> {
        check_group_name(name)?;
        if let Some(id) = self.journals.manifest.group(name) {
            return Ok(id);
        }
        self.journals.rewind();
        let standby = self.journals.manifest.with_role(&Role::Standby);
        let head = self.journals.head()?;
        let mut opening = match (standby, start) {
            (Some(standby), None) => {
                self.with_group(standby, |group, _| Ok(snapshot_records(&group.ledger, name)))?
            }
            _ => snapshot_records(&Ledger::starting_at(start.unwrap_or(head)), name),
        };
        let id = self.journals.with_reserve(|journals| {
            let mut manifest = journals.manifest.clone();
            manifest.journals.retain(|journal| Some(journal.id) != standby);
            journals.add_journal(
                manifest,
                Role::Group { name: name.into(), owner },
                Some(&mut opening),
            )
        })?;
        standby.map(|standby| self.groups.remove(&standby));
        Ok(id)
    }

    /// The group, made now if it is missing and cannot have missed anything.
    pub fn join_group(&mut self, name: &str) -> Result<JournalId> {
        check_group_name(name)?;
        if let Some(id) = self.journals.manifest.group(name) {
            return Ok(id);
        }
        let mut may_have_missed = self.journals.manifest.settled;
        for other in self.group_names() {
            let id = self.group_id(&other)?;
            may_have_missed |= self.journals.manifest.pruned > 0
                || self.with_group(id, |group, _| Ok(group.ledger.totals().has_settled))?;
        }
        if may_have_missed {
            return Err(Error::NotFound(format!(
                "the queue {} has no group {name:?}, and has settled messages that a new group \
                 would miss. Name every group when the queue is first opened, with groups=, or call \
                 add_group to start with what is still stored",
                self.journals.control.dir.shown()
            )));
        }
        self.add_group(name, None, None)
    }

    /// For steering, where the default group need not have had a reader yet.
    pub fn steered_group(&mut self, name: &str) -> Result<JournalId> {
        match name == DEFAULT_GROUP && self.group_names().is_empty() {
            true => self.join_group(name),
            false => self.group_id(name),
        }
    }

    pub fn remove_group(&mut self, id: JournalId) -> Result<()> {
        // A damaged ledger can be removed too.
        let seen = self.with_group(id, |group, _| {
            Ok((group.ledger.totals().has_settled, group.ledger.floor()))
        });
        if !self.journals.is_steady() {
            return seen.map(drop);
        }
        let (has_settled, floor) = seen.unwrap_or((true, 0));
        let mut manifest = self.journals.manifest.clone();
        manifest.settled |= has_settled;
        manifest.journals.retain(|journal| journal.id != id);
        // In a topic, what the last group has passed must not take up room again.
        if self.journals.limits.is_partition() && manifest.ledgers().next().is_none() {
            let mut opening = snapshot_records(&Ledger::starting_at(floor), "");
            self.journals.with_reserve(|journals| {
                journals.add_journal(manifest.clone(), Role::Standby, Some(&mut opening))
            })?;
        } else {
            self.journals.replace_manifest(&manifest)?;
        }
        self.groups.remove(&id);
        Ok(())
    }

    /// Removes the groups that were to end with a seat that is gone, or is `leaving`.
    pub fn remove_ownerless_groups(&mut self, leaving: Option<Seat>) -> Result<()> {
        let owned = self.journals.manifest.ledgers().filter_map(|ledger| match ledger.role {
            Role::Group { owner: Some(owner), .. } => Some((ledger.id, owner)),
            _ => None,
        });
        for (id, owner) in owned.collect::<Vec<_>>() {
            if Some(owner) == leaving || !self.journals.control.is_alive(owner)? {
                self.remove_group(id)?;
            }
        }
        Ok(())
    }

    /// Brings a group up to date with the clock and the deaths. False if there is more to do.
    pub fn bring_up_to_date(&mut self, id: JournalId) -> Result<bool> {
        let now = self.now;
        self.with_group(id, |group, journals| {
            group.upkeep(journals, now, Probe::Now)?;
            group.skip_gaps(journals)?;
            group.drop_expired(journals, now)
        })
    }
}

impl Journals {
    /// The position after the last item.
    pub(super) fn newest_position(&self) -> u64 {
        self.tail(ITEMS).next
    }

    /// The messages from the ledger's cursor to `end` that it has yet to touch.
    pub(super) fn untouched(&mut self, ledger: &Ledger, end: u64) -> Result<u64> {
        Ok(self.count(ITEMS, ledger.cursor()..end)?.saturating_sub(ledger.ahead_count()))
    }

    /// What the group has yet to settle. Dead letters are not counted.
    pub(super) fn backlog(&mut self, ledger: &Ledger) -> Result<u64> {
        Ok(ledger.in_flight() + ledger.waiting_count() + self.untouched(ledger, u64::MAX)?)
    }
}
