//! Deciding what can go. It is done under the main lock, and `run` carries it out.
//!
//! A record is live if any ledger has yet to touch it, or still refers to it. Only a sealed section
//! that every group has reached the end of is considered. With no live record it is deleted. With few it is compacted: they are
//! copied, together with those of small neighbours.

use std::sync::atomic::Ordering::SeqCst;

use super::by_key::plan_by_key;
use super::index::useful_chunks;
use crate::control::Word;
use crate::error::{Error, Result};
use crate::journal::frame::HAS_ID;
use crate::journal::{BLOCK, ITEMS, JournalId, Journals, Role, Section, roll};
use crate::ledger::Ledger;
use crate::position_set::PositionSet;
use crate::queue::state::group::{FEW_EVENT_BYTES, Group};
use crate::queue::state::{State, expiry};
use crate::sys::{Micros, SECOND};

/// A settled newest section is worth the syncs of a roll at this size, or at this age.
pub const WORTH_A_ROLL: u64 = 32 * 1024;
const ROLL_AFTER: Micros = 60 * SECOND;
/// Sections up to this size are merged, once this many are neighbours.
const SMALL: u64 = 1 << 20;
const WORTH_A_MERGE: usize = 4;
const MAX_SOURCES: usize = 256;
/// About what a dedup id takes once its message is gone.
const KEPT_ID_BYTES: u64 = 64;

/// How much a collection tries to free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Routine,
    /// For a queue at rest: the newest sections go too.
    Thorough,
    /// Until `max_bytes` has room for a write of this size. `keep` gives way to that.
    RoomFor(u64),
}

impl Effort {
    /// The bytes that it has yet to free.
    pub fn lacking(self, journals: &Journals) -> u64 {
        match self {
            Self::RoomFor(bytes) => journals.space().lacking_bytes(bytes),
            _ => 0,
        }
    }
}

/// A compaction: one new section, with the live records of `sources`.
pub struct Compaction {
    pub id: JournalId,
    /// Neighbours, in order.
    pub sources: Vec<Section>,
    /// The positions to copy, sorted.
    pub live: Vec<u64>,
    /// The most that may be written.
    pub allowance: u64,
    /// The room that there was for the copy, however small the sources are.
    pub room: u64,
}

#[derive(Default)]
pub struct Plan {
    /// By salt.
    pub deletions: Vec<u64>,
    /// New values of `Section::unsettled_since`, by salt.
    pub stamps: Vec<(u64, (u64, Micros))>,
    /// The journal of ids, or the index, once nothing in it is of use.
    pub spent_journals: Vec<JournalId>,
    /// Only when there is nothing simpler to do.
    pub compaction: Option<Compaction>,
    /// Whether a survey has more to read. That comes after all the rest.
    pub surveys: bool,
    /// More can go as time passes, even if nothing else happens.
    pub waits_for_the_clock: bool,
}

impl Plan {
    pub fn changes_the_manifest(&self) -> bool {
        !self.deletions.is_empty() || !self.stamps.is_empty() || !self.spent_journals.is_empty()
    }
}

pub struct Candidate {
    pub section: Section,
    pub live: u64,
    /// Whether `keep` and `keep_items` let its settled records go.
    is_free: bool,
    /// Whether so few are live that it is worth compacting by itself.
    pub is_sparse: bool,
}

impl Candidate {
    /// Every cursor is at `passed` or beyond.
    pub fn new(section: Section, live: &PositionSet, passed: u64) -> Self {
        let live = live.count_in(section.first..section.end);
        // A section that a cursor is still in is being drained, and a copy may soon be waste too.
        let parts = if section.end <= passed { 2 } else { 4 };
        Self { section, live, is_free: true, is_sparse: parts * live <= section.count }
    }

    fn live_bytes(&self) -> u64 {
        let share = u128::from(self.section.length) * u128::from(self.live.min(self.section.count));
        (share / u128::from(self.section.count.max(1))) as u64
    }

    /// The disk space that compacting it would free.
    fn gain(&self) -> u64 {
        self.section.disk_bytes().saturating_sub(self.live_bytes().next_multiple_of(BLOCK))
    }

    /// Whether to compact it when a writer waits for room, though it may not be sparse.
    pub fn is_worth_squeezing(&self) -> bool {
        self.live == 0 || self.gain() > self.section.length / 16
    }
}

/// The part of the sorted `live` that lies in the section.
pub fn within<'a>(live: &'a [u64], section: &Section) -> &'a [u64] {
    let below = |end: u64| live.partition_point(|&position| position < end);
    &live[below(section.first)..below(section.end)]
}

/// Makes the plan for one pass. None if there is more catching up to do.
pub fn plan(state: &mut State, effort: Effort, may_survey: bool) -> Result<Option<Plan>> {
    state.remove_ownerless_groups(None)?;
    let ledgers = state.ledger_ids()?;
    for &id in &ledgers {
        if !state.bring_up_to_date(id)? {
            return Ok(None);
        }
    }
    let waits_for_the_clock = state.journals().limits().max_age.is_some();
    let mut plan = Plan { waits_for_the_clock, ..Plan::default() };
    plan_ids(state, &mut plan);
    if !plan_causes(state, &mut plan)? {
        return Ok(None);
    }
    ledgers.iter().try_for_each(|&id| plan_ledger(state, &mut plan, effort, id))?;
    let passed = ledgers.iter().map(|&id| state.ledger(id).cursor()).min().unwrap_or(0);
    state.journals().control().word(Word::Passed).store(passed, SeqCst);
    plan_index(state, &mut plan, passed)?;
    if state.journals().limits().is_compacted {
        plan_by_key(state, &mut plan, (effort, may_survey), &ledgers)?;
    } else {
        *state.survey() = None;
        plan_items(state, &mut plan, effort, &ledgers, passed)?;
    }
    // A section may have been sealed just now, and has yet to be covered.
    if !plan_causes(state, &mut Plan::default())? {
        return Ok(None);
    }
    if plan.changes_the_manifest() {
        plan.compaction = None;
    }
    Ok(Some(plan))
}

/// Plans for the journal of dedup ids, whose sections go once their window has passed.
fn plan_ids(state: &State, plan: &mut Plan) {
    let Some(id) = state.journals().manifest().with_role(&Role::Ids) else { return };
    let since = state.now() - state.journals().limits().dedup_window;
    if state.journals().sections_from(id, 0).all(|section| section.newest <= since) {
        plan.spent_journals.push(id);
    } else {
        let sealed = state.journals().manifest().journal(id).sealed().iter();
        plan.deletions.extend(sealed.filter(|s| s.newest <= since).map(|section| section.salt));
        plan.waits_for_the_clock = true;
    }
}

/// Has the journal of causes cover the sealed items, and plans for its void sections. False if it
/// has just done the first, or has more to read.
fn plan_causes(state: &mut State, plan: &mut Plan) -> Result<bool> {
    let (now, (journals, causes)) = (state.now(), state.causes());
    if !causes.read_journal(journals)? {
        return Ok(false);
    }
    let (Some(id), start) = (causes.journal(), causes.start()) else { return Ok(true) };
    let sealed = journals.manifest().journal(id).sealed().iter();
    plan.deletions.extend(sealed.filter(|it| it.end <= start).map(|it| it.salt));
    if state.prunable_end()
        >= state.journals().manifest().journal(ITEMS).sealed().last().map_or(0, |it| it.end)
    {
        return Ok(true);
    }
    let (journals, causes) = state.causes();
    if !causes.catch_up(journals)? {
        return Ok(false);
    }
    match causes.cover(journals, &Default::default(), now) {
        // What is covered can still go, and may make the room.
        Err(Error::DiskFull(_) | Error::Poisoned(_) | Error::Corrupt(_))
            if journals.is_consistent() =>
        {
            plan.waits_for_the_clock = true;
            Ok(true)
        }
        covered => covered.map(|()| false),
    }
}

fn plan_index(state: &mut State, plan: &mut Plan, passed: u64) -> Result<()> {
    let (journals, catalog) = state.index();
    let Some(id) = journals.manifest().with_role(&Role::Index) else { return Ok(()) };
    let useful = useful_chunks(journals, catalog, passed)?;
    if useful.is_empty() {
        plan.spent_journals.push(id);
    } else {
        let sealed = journals.manifest().journal(id).sealed().iter();
        plan.deletions.extend(sealed.filter(|it| within(&useful, it).is_empty()).map(|it| it.salt));
    }
    Ok(())
}

/// Takes a snapshot of a ledger if that is worth it, and plans for its sealed sections, in which
/// only failures' texts and replaced values are live.
fn plan_ledger(state: &mut State, plan: &mut Plan, effort: Effort, id: JournalId) -> Result<()> {
    let now = state.now();
    state.with_group(id, |group, journals| {
        group.forget_starts(now);
        group.forget_tickets();
        plan.waits_for_the_clock |=
            group.ledger().tenants().has_starts() || expiry::may_expire(group, journals);
        group.fit_need(journals);
        let routine = Group::event_allowance(journals) / 4;
        let is_drained = group.ledger().floor() >= journals.tail(ITEMS).next;
        let surplus = match effort {
            Effort::Thorough => routine.min(FEW_EVENT_BYTES),
            Effort::RoomFor(_) if is_drained => 0,
            _ => routine,
        };
        let is_worth_it = group.is_worth_a_snapshot(journals, surplus.max(BLOCK));
        match is_worth_it.then(|| group.snapshot(journals)) {
            // A snapshot may fail on a full disk, and then the deletions matter all the more.
            Some(Err(error)) if !journals.is_consistent() => Err(error),
            _ => Ok(()),
        }
    })?;
    let sealed = state.journals().manifest().journal(id).sealed();
    if !sealed.is_empty() {
        let live = state.ledger(id).referenced_events().into_iter().collect();
        let candidates: Vec<_> =
            sealed.iter().map(|&section| Candidate::new(section, &live, u64::MAX)).collect();
        plan_journal(state, plan, id, &candidates, &live);
    }
    Ok(())
}

/// Plans for the items, and applies `keep` and `keep_items`.
fn plan_items(
    state: &mut State,
    plan: &mut Plan,
    effort: Effort,
    ledgers: &[JournalId],
    passed: u64,
) -> Result<()> {
    let (live, reached) = needed(state, ledgers, 0);
    if state.journals().sections_from(ITEMS, 0).next().is_none_or(|oldest| oldest.end > reached) {
        return Ok(());
    }
    let mut lacking = effort.lacking(state.journals());
    let newest = state.journals().newest(ITEMS);
    if newest.count > 0 && newest.end <= reached && !state.journals().has_failed_sync(ITEMS) {
        // The newest section is sealed for room only if the others cannot free enough.
        let sealed = state.journals().manifest().journal(ITEMS).sealed().iter();
        let sealed = sealed.map(|&section| Candidate::new(section, &live, passed));
        let gain: u64 = sealed.filter(Candidate::is_worth_squeezing).map(|c| c.gain()).sum();
        roll_if_spent(
            state,
            plan,
            effort,
            lacking.saturating_sub(gain),
            Candidate::new(newest, &live, passed),
        )?;
    }

    let (head, limits) = (state.journals_mut().head()?, *state.journals().limits());
    // The newest `keep_items` stay however old they are, unless there is a limit on age too.
    let may_age = limits.keep_items == 0 || limits.max_age.is_some();
    let (keep, sealed) = (limits.keep, state.journals().manifest().journal(ITEMS).sealed().iter());
    let end = reached.min(state.prunable_end());
    let sealed = sealed.take_while(|section| section.end <= end);
    let mut candidates: Vec<_> =
        sealed.map(|&section| Candidate::new(section, &live, passed)).collect();
    for candidate in &mut candidates {
        let Candidate { section, live, .. } = *candidate;
        // `keep` runs from when the section's count of live messages last changed.
        let since = section.unsettled_since.filter(|stamp| stamp.0 == live).map(|stamp| stamp.1);
        let is_young =
            keep > 0 && since.is_none_or(|since| state.now().saturating_sub(since) < keep);
        let is_kept = section.end > head && may_age && is_young;
        candidate.is_free = section.end <= head || may_age && !is_young;
        if lacking > 0 && candidate.is_worth_squeezing() {
            (candidate.is_free, candidate.is_sparse) = (true, true);
            lacking = lacking.saturating_sub(candidate.gain());
        } else if is_kept && candidate.is_sparse {
            plan.waits_for_the_clock = true;
            // Each stamp costs a manifest, and while the section is being drained it would be out
            // of date at once. So a recent one is left.
            let is_fresh =
                |(_, at): (u64, Micros)| (0..keep / 8).contains(&state.now().saturating_sub(at));
            if since.is_none() && (live == 0 || !section.unsettled_since.is_some_and(is_fresh)) {
                plan.stamps.push((section.salt, (live, state.now())));
            }
        }
    }
    plan_journal(state, plan, ITEMS, &candidates, &live);
    Ok(())
}

/// The positions that the ledgers still need, and how far all of them have got, which with no ledger
/// is `otherwise`. The first is left empty if that is not past a whole section.
pub fn needed(state: &State, ledgers: &[JournalId], otherwise: u64) -> (PositionSet, u64) {
    let ledgers = || ledgers.iter().map(|&id| state.ledger(id));
    let reach = |ledger: &Ledger| ledger.ahead().last().map_or(ledger.cursor(), |last| last + 1);
    let reached = ledgers().map(reach).min().unwrap_or(otherwise);
    if state.journals().sections_from(ITEMS, 0).next().is_none_or(|oldest| oldest.end > reached) {
        return (PositionSet::default(), reached);
    }
    let mut live: PositionSet = ledgers().flat_map(|ledger| ledger.touched()).collect();
    ledgers().for_each(|ledger| live.insert_all(&untouched(state.journals(), ledger, reached)));
    (live, reached)
}

/// The positions below `end` that the ledger has not touched, within the sections. Gaps are among
/// them, since damage can look like a gap, and must stay until a reader has reported it.
fn untouched(journals: &Journals, ledger: &Ledger, end: u64) -> PositionSet {
    let mut positions = PositionSet::default();
    for section in journals.sections_from(ITEMS, ledger.cursor()).take_while(|it| it.first < end) {
        positions.insert_range(section.first.max(ledger.cursor())..section.end.min(end));
    }
    positions.remove_all(ledger.ahead());
    positions
}

/// Seals the newest section if it has been passed, and its space is worth having back.
fn roll_if_spent(
    state: &mut State,
    plan: &mut Plan,
    effort: Effort,
    lacking: u64,
    newest: Candidate,
) -> Result<()> {
    let limits = *state.journals().limits();
    let age = state.now().saturating_sub(newest.section.created);
    let is_large = effort == Effort::Thorough && newest.section.length >= WORTH_A_ROLL;
    let may_go = newest.is_sparse && (limits.keep_items == 0 || limits.max_age.is_some());
    let is_time = age.max(0) >= limits.keep / 8 && (is_large || age >= ROLL_AFTER);
    if may_go && is_time || lacking > 0 && newest.is_worth_squeezing() {
        return state.journals_mut().with_reserve(|journals| roll::roll(journals, ITEMS, None));
    }
    plan.waits_for_the_clock |= may_go;
    Ok(())
}

/// Adds one journal's deletions to the plan, and a compaction if it has none yet.
pub fn plan_journal(
    state: &State,
    plan: &mut Plan,
    id: JournalId,
    candidates: &[Candidate],
    live: &PositionSet,
) {
    let is_spent =
        |c: &&Candidate| c.is_free && c.live == 0 && !has_recent_ids(state, id, &c.section);
    plan.deletions.extend(candidates.iter().filter(is_spent).map(|spent| spent.section.salt));
    if plan.compaction.is_some() || candidates.is_empty() {
        return;
    }
    let spare = state.journals().space().spare_space();
    let room = state.journals().space().copy_allowance().min(spare);
    // Nothing notifies of freed disk space, so a copy that does not fit is tried again later.
    plan.waits_for_the_clock |= candidates.iter().any(|c| c.is_sparse && c.section.length > spare);
    if let Some(run) = choose_sources(state, id, candidates, (room, spare)) {
        let sources: Vec<Section> = run.iter().map(|source| source.section).collect();
        let live = live.iter_in(sources[0].first..sources[sources.len() - 1].end).collect();
        // Frames that lose their neighbours or their compression can grow.
        let at_most: u64 = sources.iter().map(|source| source.length.saturating_mul(2)).sum();
        let allowance = match state.journals().space().copy_allowance() {
            u64::MAX => room,
            _ => room.min(at_most + BLOCK),
        };
        plan.compaction = Some(Compaction { id, sources, live, allowance, room });
    }
}

/// The first run of neighbouring sections that is worth compacting into one, and that fits.
fn choose_sources<'a>(
    state: &State,
    id: JournalId,
    candidates: &'a [Candidate],
    (allowance, spare): (u64, u64),
) -> Option<&'a [Candidate]> {
    let most = allowance.min(state.journals().limits().section_bytes);
    let is_worth_it = |run: &[Candidate]| {
        run.len() >= WORTH_A_MERGE || run.iter().any(|source| source.is_free && source.is_sparse)
    };
    let (mut start, mut bytes) = (0, 0);
    for (index, candidate) in candidates.iter().enumerate() {
        let Candidate { section, live, is_free, is_sparse } = *candidate;
        let has_ids = has_recent_ids(state, id, &section);
        // A section joins the run if it is sparse or small, and a copy of it fits.
        let joins = (is_free && is_sparse
            || (is_free || live >= section.count) && section.length <= SMALL)
            && candidate.live_bytes() <= allowance
            && (!has_ids || candidate.live_bytes() + section.count * KEPT_ID_BYTES <= spare)
            && (live == 0 || state.is_worth_copying(section.salt, allowance));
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

/// Whether the section may have dedup ids that must be saved before it goes.
fn has_recent_ids(state: &State, id: JournalId, section: &Section) -> bool {
    let since = state.now() - state.journals().limits().dedup_window;
    id == ITEMS && section.tags & HAS_ID != 0 && section.newest > since
}
