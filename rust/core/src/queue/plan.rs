//! Deciding what can go. It is done under the main lock, and `tidy` carries it out.
//!
//! Only a sealed section that every cursor has passed is touched. With nothing live in it, it is
//! deleted; with little, its live records are copied, together with those of small neighbours.

use super::group::{FEW_EVENT_BYTES, Group};
use super::state::State;
use super::tidy::Effort;
use crate::error::Result;
use crate::journal::frame::HAS_ID;
use crate::journal::{BLOCK, ITEMS, JournalId, Role, Section};
use crate::sys::{Micros, SECOND};

/// A settled newest section is worth the syncs of a roll at this size, or at this age.
const WORTH_A_ROLL: u64 = 32 * 1024;
const ROLL_AFTER: Micros = 60 * SECOND;
/// Sections up to this size are merged, once this many are neighbours.
const SMALL: u64 = 1 << 20;
const WORTH_A_MERGE: usize = 4;
const MAX_SOURCES: usize = 256;
/// About what a dedup id takes once its message is gone.
const KEPT_ID_BYTES: u64 = 64;

pub struct Rewrite {
    pub id: JournalId,
    /// Neighbours, in order.
    pub sources: Vec<Section>,
    pub live: Vec<u64>,
    /// The most that may be written.
    pub allowance: u64,
    /// The same, but for what the sources could come to.
    pub room: u64,
}

#[derive(Default)]
pub struct Plan {
    /// By salt.
    pub deletions: Vec<u64>,
    pub stamps: Vec<(u64, (u64, Micros))>,
    /// The journal of ids, once they have all expired.
    pub spent_journal: Option<JournalId>,
    /// Only when there is nothing simpler to do.
    pub rewrite: Option<Rewrite>,
    pub waits_for_the_clock: bool,
}

impl Plan {
    pub fn changes_the_manifest(&self) -> bool {
        !self.deletions.is_empty() || !self.stamps.is_empty() || self.spent_journal.is_some()
    }
}

struct Candidate {
    section: Section,
    live: u64,
    /// Whether its settled records may go.
    is_free: bool,
    /// Whether that alone is worth a rewrite.
    is_sparse: bool,
}

impl Candidate {
    fn new(section: Section, live: &[u64]) -> Self {
        let live = within(live, &section, &section).len() as u64;
        Self { section, live, is_free: true, is_sparse: 2 * live <= section.count }
    }

    fn live_bytes(&self) -> u64 {
        let share = u128::from(self.section.length) * u128::from(self.live.min(self.section.count));
        (share / u128::from(self.section.count.max(1))) as u64
    }

    fn gain(&self) -> u64 {
        self.section.disk_bytes().saturating_sub(self.live_bytes().next_multiple_of(BLOCK))
    }

    fn is_worth_squeezing(&self) -> bool {
        self.live == 0 || self.gain() > self.section.length / 16
    }
}

pub fn within<'a>(live: &'a [u64], first: &Section, last: &Section) -> &'a [u64] {
    let below = |end: u64| live.partition_point(|&position| position < end);
    &live[below(first.first)..below(last.end)]
}

impl State {
    fn has_recent_ids(&self, id: JournalId, section: &Section) -> bool {
        let since = self.now - self.journals.limits.dedup_window;
        id == ITEMS && section.tags & HAS_ID != 0 && section.newest > since
    }

    /// The first run of neighbours that is worth rewriting.
    fn choose_sources<'a>(
        &self,
        id: JournalId,
        candidates: &'a [Candidate],
        (allowance, spare): (u64, u64),
    ) -> Option<&'a [Candidate]> {
        let most = allowance.min(self.journals.limits.section_bytes);
        let is_worth_it = |run: &[Candidate]| {
            run.len() >= WORTH_A_MERGE
                || run.iter().any(|source| source.is_free && source.is_sparse)
        };
        let (mut start, mut bytes) = (0, 0);
        for (index, candidate) in candidates.iter().enumerate() {
            let Candidate { section, live, is_free, is_sparse } = *candidate;
            let has_ids = self.has_recent_ids(id, &section);
            let has_more_room = |&room: &u64| allowance / 2 > room;
            let joins = (is_free && is_sparse
                || (is_free || live >= section.count) && section.length <= SMALL)
                && candidate.live_bytes() <= allowance
                && (!has_ids || candidate.live_bytes() + section.count * KEPT_ID_BYTES <= spare)
                && (live == 0 || self.left_alone.get(&section.salt).is_none_or(has_more_room));
            // The ids in it may take as much room as it does.
            let adds = if has_ids { section.length } else { candidate.live_bytes() };
            if !joins || bytes + adds > most || index - start == MAX_SOURCES {
                if is_worth_it(&candidates[start..index]) {
                    return Some(&candidates[start..index]);
                }
                (start, bytes) = (index + usize::from(!joins), 0);
            }
            bytes += if joins { adds } else { 0 };
        }
        Some(&candidates[start..]).filter(|run| is_worth_it(run))
    }

    fn plan_journal(&self, plan: &mut Plan, id: JournalId, candidates: &[Candidate], live: &[u64]) {
        let is_spent =
            |c: &&Candidate| c.is_free && c.live == 0 && !self.has_recent_ids(id, &c.section);
        plan.deletions.extend(candidates.iter().filter(is_spent).map(|spent| spent.section.salt));
        if plan.rewrite.is_some() || candidates.is_empty() {
            return;
        }
        let spare = self.journals.spare_space();
        let room = self.journals.copy_allowance().min(spare);
        // Nothing tells of free space, so what does not fit now is tried again.
        plan.waits_for_the_clock |=
            candidates.iter().any(|c| c.is_sparse && c.section.length > spare);
        if let Some(run) = self.choose_sources(id, candidates, (room, spare)) {
            let sources: Vec<Section> = run.iter().map(|source| source.section).collect();
            let live = within(live, &sources[0], &sources[sources.len() - 1]).to_vec();
            // Frames that lose their neighbours or their compression can grow.
            let at_most: u64 = sources.iter().map(|source| source.length.saturating_mul(2)).sum();
            let allowance = match self.journals.copy_allowance() {
                u64::MAX => room,
                _ => room.min(at_most + BLOCK),
            };
            plan.rewrite = Some(Rewrite { id, sources, live, allowance, room });
        }
    }

    /// Seals the newest section if it has been passed, and its space is worth having back.
    fn roll_if_spent(
        &mut self,
        plan: &mut Plan,
        effort: Effort,
        lacking: u64,
        live: &[u64],
    ) -> Result<()> {
        let (newest, limits) =
            (Candidate::new(self.journals.newest(ITEMS), live), self.journals.limits);
        let age = self.now.saturating_sub(newest.section.created);
        let is_large = effort == Effort::Thorough && newest.section.length >= WORTH_A_ROLL;
        let may_go = newest.is_sparse && (limits.keep_items == 0 || limits.max_age.is_some());
        let is_time = age.max(0) >= limits.keep / 8 && (is_large || age >= ROLL_AFTER);
        if may_go && is_time || lacking > 0 && newest.is_worth_squeezing() {
            return self.journals.with_reserve(|journals| journals.roll(ITEMS));
        }
        plan.waits_for_the_clock |= may_go;
        Ok(())
    }

    fn plan_items(&mut self, plan: &mut Plan, effort: Effort, ledgers: &[JournalId]) -> Result<()> {
        let ledgers = || ledgers.iter().map(|id| &self.groups[id].ledger);
        let passed = ledgers().map(|ledger| ledger.cursor()).min().unwrap_or(0);
        if self.journals.sections_from(ITEMS, 0).next().is_none_or(|oldest| oldest.end > passed) {
            return Ok(());
        }
        let mut live: Vec<u64> = ledgers().flat_map(|ledger| ledger.touched()).collect();
        live.sort();
        live.dedup();
        let mut lacking = effort.lacking(&self.journals);
        let newest = self.journals.newest(ITEMS);
        if newest.count > 0 && newest.end <= passed && !self.journals.is_poisoned(ITEMS) {
            // Only if the sealed sections do not have enough to give.
            let sealed = self.journals.manifest.journal(ITEMS).sealed().iter();
            let sealed = sealed.map(|&section| Candidate::new(section, &live));
            let gain: u64 = sealed.filter(Candidate::is_worth_squeezing).map(|c| c.gain()).sum();
            self.roll_if_spent(plan, effort, lacking.saturating_sub(gain), &live)?;
        }

        let (head, limits) = (self.journals.head()?, self.journals.limits);
        // The newest `keep_items` stay however old they are, unless there is a limit on age too.
        let may_age = limits.keep_items == 0 || limits.max_age.is_some();
        let (keep, sealed) = (limits.keep, self.journals.manifest.journal(ITEMS).sealed().iter());
        let sealed = sealed.take_while(|section| section.end <= passed);
        let mut candidates: Vec<_> =
            sealed.map(|&section| Candidate::new(section, &live)).collect();
        for candidate in &mut candidates {
            let Candidate { section, live, .. } = *candidate;
            let since =
                section.unsettled_since.filter(|stamp| stamp.0 == live).map(|stamp| stamp.1);
            let is_young =
                keep > 0 && since.is_none_or(|since| self.now.saturating_sub(since) < keep);
            let is_kept = section.end > head && may_age && is_young;
            candidate.is_free = section.end <= head || may_age && !is_young;
            if lacking > 0 && candidate.is_worth_squeezing() {
                (candidate.is_free, candidate.is_sparse) = (true, true);
                lacking = lacking.saturating_sub(candidate.gain());
            } else if is_kept && candidate.is_sparse {
                plan.waits_for_the_clock = true;
                // While it is being drained, each new stamp would be out of date at once.
                let is_fresh =
                    |(_, at): (u64, Micros)| (0..keep / 8).contains(&self.now.saturating_sub(at));
                if since.is_none() && (live == 0 || !section.unsettled_since.is_some_and(is_fresh))
                {
                    plan.stamps.push((section.salt, (live, self.now)));
                }
            }
        }
        self.plan_journal(plan, ITEMS, &candidates, &live);
        Ok(())
    }

    fn plan_ledger(&mut self, plan: &mut Plan, effort: Effort, id: JournalId) -> Result<()> {
        self.with_group(id, |group, journals| {
            group.fit_need(journals);
            let routine = Group::event_allowance(journals) / 4;
            let is_drained = group.ledger.floor() >= journals.newest_position();
            let surplus = match effort {
                Effort::Thorough => routine.min(FEW_EVENT_BYTES),
                Effort::RoomFor(_) if is_drained => 0,
                _ => routine,
            };
            let is_worth_it = group.is_worth_a_snapshot(journals, surplus.max(BLOCK));
            match is_worth_it.then(|| group.snapshot(journals)) {
                // On a full disk, deleting comes first.
                Some(Err(error)) if !journals.is_steady() => Err(error),
                _ => Ok(()),
            }
        })?;
        let sealed = self.journals.manifest.journal(id).sealed();
        if !sealed.is_empty() {
            let live = self.groups[&id].ledger.referenced_events();
            let candidates: Vec<_> =
                sealed.iter().map(|&section| Candidate::new(section, &live)).collect();
            self.plan_journal(plan, id, &candidates, &live);
        }
        Ok(())
    }

    fn plan_ids(&self, plan: &mut Plan) {
        let Some(id) = self.journals.manifest.with_role(&Role::Ids) else { return };
        let since = self.now - self.journals.limits.dedup_window;
        if self.journals.sections_from(id, 0).all(|section| section.newest <= since) {
            plan.spent_journal = Some(id);
        } else {
            let sealed = self.journals.manifest.journal(id).sealed().iter();
            plan.deletions.extend(sealed.filter(|s| s.newest <= since).map(|section| section.salt));
            plan.waits_for_the_clock = true;
        }
    }

    /// None if the ledgers have more catching up to do.
    pub fn plan(&mut self, effort: Effort) -> Result<Option<Plan>> {
        self.remove_ownerless_groups(None)?;
        let ledgers = self.ledger_ids()?;
        for &id in &ledgers {
            if !self.bring_up_to_date(id)? {
                return Ok(None);
            }
        }
        let waits_for_the_clock = self.journals.limits.max_age.is_some();
        let mut plan = Plan { waits_for_the_clock, ..Plan::default() };
        self.plan_ids(&mut plan);
        ledgers.iter().try_for_each(|&id| self.plan_ledger(&mut plan, effort, id))?;
        self.plan_items(&mut plan, effort, &ledgers)?;
        if plan.changes_the_manifest() {
            plan.rewrite = None;
        }
        Ok(Some(plan))
    }
}
