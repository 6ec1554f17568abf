//! Compaction by key: in a compacted queue, a settled record goes once a later one has its key.
//!
//! Finding those records takes a `Survey` of all that is sealed. So one is begun only when a third
//! of the queue has not been surveyed, or a tombstone's time is up, which keeps the cost for each
//! message flat. A section's `unsettled_since` records that it was: how many of its records the
//! groups still needed, and when it is worth another look.

use super::plan::{Candidate, Effort, Plan, WORTH_A_ROLL, needed, plan_journal};
use crate::error::{Error, Result};
use crate::journal::frame::HAS_TOMBSTONE;
use crate::journal::{
    Found, ITEMS, JournalId, Journals, Limits, Manifest, Role, Section, SectionReader, roll,
};
use crate::position_set::PositionSet;
use crate::queue::state::State;
use crate::queue::state::survey::Survey;
use crate::queue::store::Store;
use crate::sys::{Access, MILLISECOND, Micros, SECOND};

/// One step of a survey reads about this much, so that maintenance can do its syncs in between.
const STEP_BYTES: u64 = 4 << 20;
/// Surveys for tombstones alone are at least this far apart, and take one part in this many of the
/// time at most.
const SHORTEST_PAUSE: Micros = 200 * MILLISECOND;
const SURVEY_SHARE: Micros = 20;
/// When to look again at a section that there was no room to compact.
const TRY_AGAIN: Micros = 60 * SECOND;
/// With less free space than this, a collection frees all that it can.
const LOW_DISK: u64 = 16 << 20;

/// Plans for the items of a compacted queue. Unless it `may_survey`, it begins no new survey.
pub fn plan_by_key(
    state: &mut State,
    plan: &mut Plan,
    (effort, may_survey): (Effort, bool),
    ledgers: &[JournalId],
) -> Result<()> {
    // While there is no group, nobody needs a replaced record.
    let is_group = |id: &JournalId| state.journals().manifest().journal(*id).role != Role::Standby;
    let groups: Vec<_> = ledgers.iter().copied().filter(is_group).collect();
    let (live, reached) = needed(state, &groups, u64::MAX);
    let keep = state.journals().limits().keeps_tombstones();
    let mut begun = state.survey().take().filter(|survey| survey.keep == keep);
    if let Some(mut survey) = begun.take_if(|survey| survey.is_done()) {
        if !use_survey(state, plan, effort, (&mut survey, &live), reached)? {
            *state.survey() = Some(survey);
            return Ok(());
        }
        if !plan.stamps.is_empty() {
            return Ok(());
        }
    }
    let is_asked_for = begun.as_ref().is_some_and(|survey| !survey.discarded.is_empty());
    // Another process may have finished its own meanwhile.
    if is_asked_for || is_due(state, plan, (effort, may_survey && begun.is_none()), &live, reached)?
    {
        if begun.is_some() || may_survey {
            *state.survey() = Some(begun.map_or_else(|| begin(state, PositionSet::default()), Ok)?);
            plan.surveys = true;
        } else {
            plan.waits_for_the_clock = true;
        }
    }
    Ok(())
}

/// Whether a writer waits for room, or may soon find the disk full.
fn lacks_room(journals: &Journals, effort: Effort) -> bool {
    effort.lacking(journals) > 0
        || effort == Effort::Thorough && journals.control().sys().free_space() < LOW_DISK
}

/// It changes whenever another survey could free more.
fn holdings(journals: &Journals, needed: &PositionSet, reached: u64) -> [u64; 3] {
    [journals.tail(ITEMS).next, reached, needed.count_in(0..u64::MAX)]
}

/// A survey of all that is sealed, which takes `discarded` for replaced.
pub fn begin(state: &mut State, discarded: PositionSet) -> Result<Survey> {
    let (head, journals) = (state.journals_mut().head()?, state.journals());
    Ok(Survey::new(head..journals.newest(ITEMS).first, journals.limits(), discarded))
}

/// Seals the newest section, so that a survey can read it.
pub fn seal(state: &mut State) -> Result<()> {
    match state.journals().newest(ITEMS).count > 0 && !state.journals().has_failed_sync(ITEMS) {
        true => state.journals_mut().with_reserve(|journals| roll::roll(journals, ITEMS, None)),
        false => Ok(()),
    }
}

/// Whether a survey is worth it. If it `may_seal`, the newest section is sealed for one.
fn is_due(
    state: &mut State,
    plan: &mut Plan,
    (effort, may_seal): (Effort, bool),
    live: &PositionSet,
    reached: u64,
) -> Result<bool> {
    let (now, keep) = (state.now(), state.journals().limits().keeps_tombstones());
    let (newest, lacks_room) =
        (state.journals().newest(ITEMS), lacks_room(state.journals(), effort));
    let (mut all, mut unsurveyed, mut is_time, mut needs_newest) = (0, 0, false, false);
    for section in state.journals().sections_from(ITEMS, 0).filter(|it| it.count > 0) {
        let (is_newest, stamp) = (section.salt == newest.salt, section.unsettled_since);
        all += section.length;
        if section.end > reached {
            continue;
        }
        let tombstone = keep.filter(|_| section.tags & HAS_TOMBSTONE != 0).map(|keep| {
            section.created.min(section.newest).saturating_add(keep.max(SHORTEST_PAUSE))
        });
        let look_at = stamp.map(|stamp| stamp.1).or(tombstone).unwrap_or(Micros::MAX);
        plan.waits_for_the_clock |= look_at < Micros::MAX;
        let has_settled = |(needed, _): (u64, Micros)| {
            needed > 0 && 2 * live.count_in(section.first..section.end) <= needed
        };
        let counts = stamp.is_none_or(has_settled)
            && (!is_newest || lacks_room || effort == Effort::Thorough);
        unsurveyed += if counts { section.length } else { 0 };
        is_time |= look_at <= now;
        needs_newest |= is_newest && (counts || look_at <= now);
    }
    // A section that was not worth a copy at its last survey may be so now that room is short.
    let holdings = Some(holdings(state.journals(), live, reached));
    let is_due = is_time
        || lacks_room && all > 0 && *state.squeezed() != holdings
        || unsurveyed >= WORTH_A_ROLL.min(state.journals().limits().section_bytes).max(all / 3);
    if is_due && needs_newest && may_seal {
        match seal(state) {
            // The other sections may make the room for it.
            Err(Error::DiskFull(_)) if state.journals().is_consistent() => {}
            sealed => sealed?,
        }
    }
    Ok(is_due)
}

/// Plans the next deletions or compaction that `survey` allows. With none left it stamps the
/// sections, and returns true.
fn use_survey(
    state: &mut State,
    plan: &mut Plan,
    effort: Effort,
    (survey, needed): (&mut Survey, &PositionSet),
    reached: u64,
) -> Result<bool> {
    let mut live = needed.clone();
    live.insert_all(&survey.kept);
    let lacks_room = lacks_room(state.journals(), effort);
    let end = reached.min(survey.positions.end).min(state.prunable_end());
    let sealed = state.journals().manifest().journal(ITEMS).sealed().iter();
    let candidate = |&section: &Section| {
        let mut candidate = Candidate::new(section, &live, u64::MAX);
        candidate.is_sparse |= candidate.live < section.count
            && (section.first < survey.urgent_below
                || lacks_room && candidate.is_worth_squeezing());
        candidate
    };
    let candidates: Vec<_> = sealed.take_while(|it| it.end <= end).map(candidate).collect();
    plan_journal(state, plan, ITEMS, &candidates, &live);
    if plan.compaction.is_some() || plan.changes_the_manifest() {
        return Ok(false);
    }
    if release_tombstones(state.journals_mut(), survey, &candidates)? {
        return use_survey(state, plan, effort, (survey, needed), reached);
    }
    stamp(state, plan, (survey, needed), &candidates);
    let left_out = state.journals().sections_from(ITEMS, end).next();
    if lacks_room && left_out.is_none_or(|section| section.end > reached) {
        *state.squeezed() = Some(holdings(state.journals(), needed, reached));
    }
    Ok(true)
}

/// Lets go of the tombstones that waited, as far as no replaced record is left. False if none did.
fn release_tombstones(
    journals: &mut Journals,
    survey: &mut Survey,
    candidates: &[Candidate],
) -> Result<bool> {
    let mut clean_below = 0;
    for Candidate { section, .. } in candidates.iter().filter(|_| !survey.waiting.is_empty()) {
        if journals.count_among(&survey.kept, section.first..section.end)? < section.count {
            break;
        }
        clean_below = section.end;
    }
    Ok(survey.release_below(clean_below))
}

/// Records for each section what the groups need of it, and when it is worth another survey.
fn stamp(
    state: &State,
    plan: &mut Plan,
    (survey, needed): (&Survey, &PositionSet),
    candidates: &[Candidate],
) {
    let now = state.now();
    let pause =
        SHORTEST_PAUSE.max(survey.keep.unwrap_or(0) / 8).max(SURVEY_SHARE * survey.duration);
    // A dead letter can hold a tombstone up for good, so the looks at one grow rarer.
    let next_look = |due: Micros| {
        let backoff = (now.saturating_sub(due) / 4).min(TRY_AGAIN);
        due.max(now.saturating_add(pause.max(backoff)))
    };
    for &Candidate { section, is_sparse, .. } in candidates {
        let below = |end| survey.tombstones.partition_point(|tombstone| tombstone.0 < end);
        let tombstones = &survey.tombstones[below(section.first)..below(section.end)];
        let needed = needed.count_in(section.first..section.end);
        // A tombstone that is not listed has had its time, and waits for a group.
        let held_up = survey.keep.filter(|_| section.tags & HAS_TOMBSTONE != 0 && needed > 0);
        let held_up = held_up.map(|keep| section.newest.saturating_add(keep).min(now));
        let due = tombstones.iter().map(|it| it.1).chain(held_up).min();
        let look_at =
            due.map(next_look).into_iter().chain(is_sparse.then(|| now + TRY_AGAIN)).min();
        let stamp = (needed, look_at.unwrap_or(Micros::MAX));
        plan.waits_for_the_clock |= look_at.is_some();
        if section.unsettled_since != Some(stamp) {
            plan.stamps.push((section.salt, stamp));
        }
    }
}

/// Reads some more for the survey that is under way. Sealed sections never change, so it takes no
/// lock but that of garbage collection.
pub fn advance_survey(store: &Store, manifest: &Manifest) -> Result<()> {
    let Some(mut survey) = store.private_state().survey().take() else { return Ok(()) };
    let (control, items) = (store.control(), manifest.journal(ITEMS));
    let (started, mut bytes) = (control.sys().monotonic(), 0);
    let budget = STEP_BYTES.min(4 * Limits::new(&manifest.options).section_bytes);
    for section in items.sealed() {
        let end = section.end.min(survey.positions.end);
        let (mut from, mut hint) = (section.first.max(survey.positions.start), None);
        if from >= end {
            continue;
        }
        let file = control.dir.open(&items.file_name(section), Access::Read)?;
        let mut file = file.map(|file| SectionReader::new(file, manifest.max_body()));
        while from < end && bytes < budget {
            from = match file.as_mut().map(|file| file.read(section, from, hint)).transpose()? {
                Some(Found::Page(page)) => {
                    let records = page.iter_from(from).take_while(|record| record.position < end);
                    records.for_each(|record| survey.add(record));
                    bytes += page.byte_length() as u64;
                    hint.insert(page.next).position
                }
                Some(Found::Nothing) => end,
                // What cannot be read may be any key's newest, and stays for a reader to report.
                lost => {
                    let next = match lost {
                        Some(Found::Damage(damage)) => damage.positions.end.max(from + 1),
                        _ => end,
                    };
                    survey.kept.insert_range(from..next.min(end));
                    next
                }
            };
        }
        survey.positions.start = from.min(end);
        if bytes >= budget {
            break;
        }
    }
    if bytes < budget {
        survey.finish(store.now());
    }
    survey.duration += control.sys().monotonic() - started;
    survey.has_begun = true;
    match store.private_state().survey() {
        // A caller has asked for another meanwhile, which covers as much.
        Some(later) => later.discarded.insert_all(&survey.discarded),
        none => *none = Some(survey),
    }
    Ok(())
}
