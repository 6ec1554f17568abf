//! What a process knows of a queue, and the rules that writers, readers and garbage collection
//! share.
//!
//! All of it is used only under the main lock, and all but the process's own bookkeeping can be
//! read again from the files. A group is changed only through `State::with_group`.
//!
//! | Module | Job |
//! |---|---|
//! | `poison` | when a process may take a message that has killed its holders |
//! | `leases` | taking messages back from dead holders, and expiring leases |
//! | `expiry` | dropping messages for `expires`, `max_age`, `max_dead` and `drop_oldest` |
//! | `group` | one ledger, kept in step with its journal and within the reserve |
//! | `lanes` | a `Selection`, kept in step with the items and the ledger |
//! | `dedup_index`, `delay_index`, `expiry_index`, `key_index` | what is learned by scanning the items |
//! | `causes` | the causes whose effects are remembered |
//! | `survey` | which records of a compacted queue are still their keys' newest |
//! | `lookup` | reading and counting messages by position |

pub mod causes;
pub mod dedup_index;
pub mod delay_index;
pub mod expiry;
pub mod expiry_index;
pub mod group;
mod key_index;
pub mod lanes;
pub mod leases;
pub mod lookup;
pub mod poison;
pub mod survey;

use rustc_hash::FxHashMap;

use self::causes::Causes;
use self::dedup_index::DedupIndex;
use self::delay_index::DelayIndex;
use self::group::{Group, snapshot_records};
use self::lanes::Lanes;
use self::leases::Probe;
use self::poison::{HeldPoison, Quarantine, Rule};
use self::survey::Survey;
use crate::control::Seat;
use crate::error::{Error, Result};
use crate::journal::frame::{HAS_EXPIRY, HAS_ID};
use crate::journal::options::Overflow;
use crate::journal::{ITEMS, JournalId, Journals, Role, commit, roll};
use crate::ledger::{Event, Ledger};
use crate::queue::index::Catalog;
use crate::sys::Micros;

pub const DEFAULT_GROUP: &str = "default";
const MAX_GROUP_NAME_BYTES: usize = 255;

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

pub struct State {
    journals: Journals,
    /// The groups whose ledgers this process has needed.
    groups: FxHashMap<JournalId, Group>,
    dedup_index: DedupIndex,
    causes: Causes,
    delay_index: DelayIndex,
    /// For extending and pruning the index. Each group has its own for reading it.
    catalog: Catalog,
    /// The wall clock when the lock was taken.
    now: Micros,
    quarantine: Quarantine,
    /// Whether this process has changed a ledger or a limit, and so collects garbage at its close.
    may_have_garbage: bool,
    /// Closed readers whose messages have yet to be released: the group, and the reader's number.
    closed_readers: Vec<(JournalId, u64)>,
    /// Sections, by salt, that compaction found damaged or too large to copy, and the room it had.
    uncopyable: FxHashMap<u64, u64>,
    /// One that is under way, or whose findings garbage collection is acting on.
    survey: Option<Survey>,
    /// What the queue held when a survey last freed all that it could for a lack of room.
    squeezed: Option<[u64; 3]>,
}

impl State {
    pub fn new(journals: Journals) -> Self {
        Self {
            journals,
            groups: FxHashMap::default(),
            dedup_index: DedupIndex::default(),
            causes: Causes::default(),
            delay_index: DelayIndex::default(),
            catalog: Catalog::default(),
            now: 0,
            quarantine: Quarantine::default(),
            may_have_garbage: false,
            closed_readers: Vec::new(),
            uncopyable: FxHashMap::default(),
            survey: None,
            squeezed: None,
        }
    }

    pub fn journals(&self) -> &Journals {
        &self.journals
    }

    pub fn journals_mut(&mut self) -> &mut Journals {
        &mut self.journals
    }

    pub fn index(&mut self) -> (&mut Journals, &mut Catalog) {
        (&mut self.journals, &mut self.catalog)
    }

    /// The wall clock when the lock was taken.
    pub fn now(&self) -> Micros {
        self.now
    }

    /// Drops all that can be read again.
    pub fn forget(&mut self) {
        self.journals.forget();
        (self.groups, self.dedup_index, self.delay_index, self.catalog) = Default::default();
        (self.causes, self.survey) = Default::default();
    }

    /// Catches up with other processes' changes to the manifest. `Store::locked` calls it first.
    pub fn refresh(&mut self, now: Micros) -> Result<()> {
        self.now = now;
        let generation = self.journals.generation();
        self.journals.refresh()?;
        if self.journals.generation() != generation {
            self.groups.retain(|&id, _| self.journals.manifest().find(id).is_some());
        }
        Ok(())
    }

    // Reading and changing one group.

    /// Lets `decide` see the group, up to date with every process's events, and record more. Those
    /// are appended all together, or if anything fails, not at all.
    pub fn with_group<T>(
        &mut self,
        id: JournalId,
        decide: impl FnOnce(&mut Group, &mut Journals) -> Result<T>,
    ) -> Result<T> {
        let Self { journals, groups, now, may_have_garbage, .. } = self;
        if journals.manifest().find(id).is_none() {
            let shown = journals.control().dir.shown();
            return Err(Error::NotFound(format!("the group was removed from the queue {shown}")));
        }
        // This can move the journal's end back, so it comes before anything is decided.
        commit::clear_dirty_tail(journals, id)?;
        let group = groups.entry(id).or_insert_with(|| Group::new(id));
        if let Err(error) = group.catch_up(journals) {
            groups.remove(&id);
            return Err(error);
        }
        group.snapshot_if_overdue(journals)?;
        let mut outcome = decide(group, journals);
        if group.has_pending() {
            *may_have_garbage = true;
            outcome =
                outcome.and_then(|value| group.append_pending(journals, *now).map(|()| value));
            if outcome.is_err() {
                // The ledger in memory has events that the journal lacks, so it is read afresh.
                groups.remove(&id);
            }
        }
        outcome
    }

    /// Applies what the clock and other processes' deaths have done to a group. False if there is
    /// more to do.
    pub fn bring_up_to_date(&mut self, id: JournalId) -> Result<bool> {
        let now = self.now;
        self.with_group(id, |group, journals| {
            leases::reclaim(group, journals, now, Probe::Now)?;
            let is_done = expiry::expire_all(group, journals, now)?;
            expiry::skip_gaps(group, journals)?;
            Ok(is_done && expiry::drop_old(group, journals, now)?)
        })
    }

    /// The ledger of a group on which `with_group` has succeeded under this hold of the lock.
    pub fn ledger(&self, id: JournalId) -> &Ledger {
        self.groups[&id].ledger()
    }

    /// The same, if there is an `id`, together with what else a report on the group reads.
    pub fn report_sources(
        &mut self,
        id: Option<JournalId>,
    ) -> (Option<&Ledger>, &mut Journals, &mut DelayIndex) {
        (id.map(|id| self.groups[&id].ledger()), &mut self.journals, &mut self.delay_index)
    }

    /// The lanes of the reader `number`, which asks about kinds. None until it has polled.
    pub fn lanes_of(&mut self, id: JournalId, number: u64) -> Option<&mut Lanes> {
        Some(self.groups.get_mut(&id)?.lookahead().0.lanes.entry(Some(number)).or_default())
    }

    /// False in a process that has only ever enqueued.
    pub fn has_read_a_ledger(&self) -> bool {
        !self.groups.is_empty()
    }

    // The set of groups.

    pub fn no_such_group(&self, name: &str) -> Error {
        let names = self.group_names();
        let shown = self.journals.control().dir.shown();
        Error::NotFound(format!(
            "the queue {shown} has no group {name:?}; its groups are {names:?}"
        ))
    }

    pub fn group_names(&self) -> Vec<String> {
        let names = self.journals.manifest().ledgers().filter_map(|ledger| ledger.group_name());
        let mut names: Vec<String> = names.map(str::to_owned).collect();
        names.sort();
        names
    }

    pub fn group_id(&self, name: &str) -> Result<JournalId> {
        self.journals.manifest().group(name).ok_or_else(|| self.no_such_group(name))
    }

    /// Every ledger. If there is no group and a limit drops messages, it makes the standby ledger,
    /// which counts the drops for the first group to come.
    pub fn ledger_ids(&mut self) -> Result<Vec<JournalId>> {
        let (limits, manifest) = (self.journals.limits(), self.journals.manifest());
        let drops = || {
            limits.max_age.is_some()
                || limits.overflow == Overflow::DropOldest && limits.binds_producers()
                || self.journals.next_tagged(ITEMS, 0, HAS_EXPIRY, Micros::MIN).is_some()
        };
        if manifest.ledgers().next().is_none() && self.journals.tail(ITEMS).next > 0 && drops() {
            let mut opening = snapshot_records(&Ledger::default(), "");
            self.journals.with_reserve(|journals| {
                roll::add_journal(
                    journals,
                    journals.manifest().clone(),
                    Role::Standby,
                    Some(&mut opening),
                )
            })?;
        }
        Ok(self.journals.manifest().ledgers().map(|ledger| ledger.id).collect())
    }

    /// Makes a group unless it exists. With no `start` it gets all that is stored.
    pub fn add_group(
        &mut self,
        name: &str,
        start: Option<u64>,
        owner: Option<Seat>,
    ) -> Result<JournalId> {
        check_group_name(name)?;
        if let Some(id) = self.journals.manifest().group(name) {
            return Ok(id);
        }
        self.journals.rewind();
        let standby = self.journals.manifest().with_role(&Role::Standby);
        let head = self.journals.head()?;
        let mut opening = match (standby, start) {
            (Some(standby), None) => {
                self.with_group(standby, |group, _| Ok(snapshot_records(group.ledger(), name)))?
            }
            _ => snapshot_records(&Ledger::starting_at(start.unwrap_or(head)), name),
        };
        let id = self.journals.with_reserve(|journals| {
            let mut manifest = journals.manifest().clone();
            manifest.journals.retain(|journal| Some(journal.id) != standby);
            roll::add_journal(
                journals,
                manifest,
                Role::Group { name: name.into(), owner },
                Some(&mut opening),
            )
        })?;
        standby.map(|standby| self.groups.remove(&standby));
        Ok(id)
    }

    /// The group for a new reader. A missing one is made, unless it could have missed a settled
    /// message.
    pub fn join_group(&mut self, name: &str) -> Result<JournalId> {
        check_group_name(name)?;
        if let Some(id) = self.journals.manifest().group(name) {
            return Ok(id);
        }
        let mut may_have_missed = self.journals.manifest().settled;
        for other in self.group_names() {
            let id = self.group_id(&other)?;
            may_have_missed |= self.journals.manifest().pruned > 0
                || self.with_group(id, |group, _| Ok(group.ledger().totals().has_settled))?;
        }
        if may_have_missed {
            return Err(Error::NotFound(format!(
                "the queue {} has no group {name:?}, and has settled messages that a new group \
                 would miss. Name every group when the queue is first opened, with groups=, or call \
                 add_group to start with what is still stored",
                self.journals.control().dir.shown()
            )));
        }
        self.add_group(name, None, None)
    }

    /// The group for an admin call. The default group need not have had a reader yet.
    pub fn group_to_change(&mut self, name: &str) -> Result<JournalId> {
        match name == DEFAULT_GROUP && self.group_names().is_empty() {
            true => self.join_group(name),
            false => self.group_id(name),
        }
    }

    pub fn remove_group(&mut self, id: JournalId) -> Result<()> {
        // A damaged ledger can be removed too.
        let seen = self.with_group(id, |group, _| {
            Ok((group.ledger().totals().has_settled, group.ledger().floor()))
        });
        if !self.journals.is_consistent() {
            return seen.map(drop);
        }
        let (has_settled, floor) = seen.unwrap_or((true, 0));
        let mut manifest = self.journals.manifest().clone();
        manifest.settled |= has_settled;
        manifest.journals.retain(|journal| journal.id != id);
        if self.journals.limits().keeps_last_cursor && manifest.ledgers().next().is_none() {
            let mut opening = snapshot_records(&Ledger::starting_at(floor), "");
            self.journals.with_reserve(|journals| {
                roll::add_journal(journals, manifest.clone(), Role::Standby, Some(&mut opening))
            })?;
        } else {
            self.journals.replace_manifest(&manifest)?;
        }
        self.groups.remove(&id);
        Ok(())
    }

    /// Removes the ephemeral groups whose owners are dead, or are `leaving`.
    pub fn remove_ownerless_groups(&mut self, leaving: Option<Seat>) -> Result<()> {
        let owned = self.journals.manifest().ledgers().filter_map(|ledger| match ledger.role {
            Role::Group { owner: Some(owner), .. } => Some((ledger.id, owner)),
            _ => None,
        });
        for (id, owner) in owned.collect::<Vec<_>>() {
            if Some(owner) == leaving || !self.journals.control().is_alive(owner)? {
                self.remove_group(id)?;
            }
        }
        Ok(())
    }

    // Closed readers.

    /// Adds to the closed readers. True if any has yet to be released.
    pub fn add_closed_readers(
        &mut self,
        readers: impl IntoIterator<Item = (JournalId, u64)>,
    ) -> bool {
        self.closed_readers.extend(readers);
        !self.closed_readers.is_empty()
    }

    /// Releases what closed readers still hold. No attempt is counted.
    pub fn release_closed_readers(&mut self) -> Result<()> {
        let seat = self.journals.control().seat;
        while let Some(&(id, number)) = self.closed_readers.last() {
            if self.journals.manifest().find(id).is_some() {
                self.with_group(id, |group, _| {
                    group.lookahead().0.lanes.remove(&Some(number));
                    let held = group
                        .ledger()
                        .held_where(|hold| (hold.seat, hold.reader) == (seat, number));
                    for position in held.into_iter().flat_map(|(range, _)| range).rev() {
                        if group
                            .ledger()
                            .entry(position)
                            .is_some_and(|entry| entry.token().is_some())
                        {
                            group.record(Event::Release { position, due: None });
                        }
                    }
                    Ok(())
                })?;
            }
            self.closed_readers.pop();
        }
        Ok(())
    }

    // Poison messages.

    /// What a reader of the group `id` may do about poison messages. None if there is none.
    pub fn quarantine_rule(&mut self, id: JournalId) -> Result<Option<Rule>> {
        let now = self.now;
        if let Some(poison) = self.quarantine.held() {
            let is_held = self.journals.manifest().find(poison.group).is_some()
                && self.with_group(poison.group, |group, journals| {
                    leases::expire(group, journals, now);
                    Ok(poison.is_held(group.ledger()))
                })?;
            self.quarantine.set_held(is_held.then_some(poison));
        }
        Ok(self.quarantine.rule(id, &self.groups, self.journals.control()))
    }

    pub fn hold_poison(&mut self, poison: HeldPoison) {
        self.quarantine.set_held(Some(poison));
    }

    // Deduplication.

    /// Learns the dedup ids that any process has stored. False if there is more to do.
    pub fn catch_up_on_ids(&mut self) -> Result<bool> {
        self.dedup_index.catch_up(&mut self.journals, self.now)
    }

    /// The position of the message that was stored with `dedup_id` within the window.
    pub fn original_of(&self, dedup_id: &str) -> Option<u64> {
        self.dedup_index.original(dedup_id, self.now)
    }

    pub fn causes(&mut self) -> (&mut Journals, &mut Causes) {
        (&mut self.journals, &mut self.causes)
    }

    /// Once the journal of causes has been read: where the items begin that may have a cause which
    /// it does not cover. None from there on may be deleted.
    pub fn prunable_end(&self) -> u64 {
        let uncovered = self.causes.journal().and_then(|_| {
            self.journals.next_tagged(ITEMS, self.causes.covered(), HAS_ID, Micros::MIN)
        });
        uncovered.unwrap_or(u64::MAX)
    }

    // What garbage collection remembers.

    pub fn survey(&mut self) -> &mut Option<Survey> {
        &mut self.survey
    }

    pub fn squeezed(&mut self) -> &mut Option<[u64; 3]> {
        &mut self.squeezed
    }

    pub fn may_have_garbage(&self) -> bool {
        self.may_have_garbage
    }

    pub fn expect_garbage(&mut self) {
        self.may_have_garbage = true;
    }

    /// Notes that compaction could not copy the section `salt`, with `room` bytes to do it in.
    pub fn mark_uncopyable(&mut self, salt: u64, room: u64) {
        self.uncopyable.insert(salt, room);
    }

    /// Whether to try a copy of the section. After a failure that takes twice the room.
    pub fn is_worth_copying(&self, salt: u64, room: u64) -> bool {
        self.uncopyable.get(&salt).is_none_or(|&earlier| room / 2 > earlier)
    }
}
