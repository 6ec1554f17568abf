//! Saving all that can be saved. Where a ledger is in doubt, messages are delivered again.
//!
//! The originals are copied aside, the new sections are written, the manifest is replaced, and only
//! then is anything deleted. So a repair that is cut short can simply be run again.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::audit::{Audit, Findings, Part, audit, is_well_formed, joined, walk};
use super::backup::copy_file;
use super::{Progress, ProgressMeter, existing_queue};
use crate::control::{OpenKind, OpenLock, Seat, Wait, WaitOptions};
use crate::error::{Damage, Error, Result};
use crate::journal::append::CEILING_STEP;
use crate::journal::options::{KEEP_UNTIL_SET, MAX_ITEM_BYTES};
use crate::journal::{
    ITEMS, Journal, Limits, Manifest, Role, Section, SectionWriter, Stored, create_section, section,
};
use crate::ledger::{Event, Ledger};
use crate::queue::{Item, snapshot_records};
use crate::sys::{self, Dir, Real};

#[derive(Debug, Default)]
pub struct Repaired {
    pub damage: Vec<Damage>,
    /// The positions whose messages are gone.
    pub lost: Vec<Range<u64>>,
    /// The files that were copied aside, by name.
    pub kept_aside: Vec<String>,
    /// What else the operator has to know.
    pub notes: Vec<String>,
    pub messages: u64,
}

fn has(runs: &[Range<u64>], position: u64) -> bool {
    runs.get(runs.partition_point(|run| run.end <= position))
        .is_some_and(|run| run.contains(&position))
}

fn keep_aside(
    dir: &Dir,
    damage: &[Damage],
    aside: &Path,
    meter: &ProgressMeter<'_>,
) -> Result<Vec<String>> {
    let mut names: Vec<String> = damage
        .iter()
        .filter_map(|damage| Some(damage.file.file_name()?.to_str()?.to_owned()))
        .collect();
    names.dedup();
    let (mut kept, mut target) = (Vec::new(), None);
    for name in names {
        let Some(file) = dir.open_to_salvage(&name)? else { continue };
        let target = match &target {
            Some(target) => target,
            None => target.insert(Dir::new(Arc::new(Real::open(aside, true)?))),
        };
        copy_file(&file, file.length()?, target, &name, meter)
            .inspect_err(|_| target.discard(&name))?;
        if file.bad_page().is_some() {
            // The disk may yet read it again. On another file system the copy has to do.
            let _ = sys::link(file.path(), &target.path(&format!("{name}.unreadable")));
        }
        kept.push(name);
    }
    if let Some(target) = target {
        target.sync()?;
        target.checked("sync the directories above", target.sys.sync_ancestors())?;
    }
    Ok(kept)
}

struct Repairer<'a> {
    dir: &'a Dir,
    max_body: u64,
    meter: &'a ProgressMeter<'a>,
}

impl Repairer<'_> {
    /// One sound section in place of `parts`, which overlap if there are several.
    fn salvage(&self, journal: &Journal, parts: &[Part]) -> Result<Option<Section>> {
        let open = |part: &Part| self.dir.open_to_salvage(&journal.file_name(&part.section));
        if let [part @ Part { section, count, damage }] = parts
            && damage.is_empty()
        {
            open(part)?.map(|file| file.sync()).transpose()?;
            return Ok((*count > 0).then_some(Section { count: *count, ..*section }));
        }
        let mut writer = SectionWriter::new(self.dir, Seat(0), None)?;
        let tags_of = |record: &[u8]| match journal.role {
            Role::Items => Item::tags_of(record),
            _ => parts[0].section.tags,
        };
        let mut overlapping = BTreeMap::new();
        for part in parts {
            let Some(file) = open(part)? else { continue };
            walk(&file, &part.section, self.max_body, self.meter, |record| {
                match (is_well_formed(&journal.role, record.bytes), parts.len()) {
                    (false, _) => {}
                    (true, 1) => writer.push(record, tags_of(record.bytes))?,
                    _ => {
                        _ = overlapping
                            .insert(record.position, (record.time, record.bytes.to_vec()))
                    }
                }
                Ok(())
            })?;
        }
        for (&position, &(time, ref bytes)) in &overlapping {
            writer.push(Stored { position, time, bytes }, tags_of(bytes))?;
        }
        // The report counts the records that the audit could read, so all of those must be in the
        // copy.
        if let Some(part) = parts.iter().find(|part| part.count > writer.section.count) {
            let file = self.dir.path(&journal.file_name(&part.section));
            let message = format!(
                "less of {} can be read than a moment ago. Nothing was changed; copy the queue to \
                 a sound disk, and repair the copy",
                file.display()
            );
            return Err(Error::Storage { message, errno: Some(libc::EIO) });
        }
        if writer.section.count == 0 {
            return Ok(None);
        }
        writer.finish()?;
        writer.install(&journal.prefix()).map(Some)
    }

    /// Seals what can be saved of the journal, and starts a new section at `resume` or later.
    fn rewrite(
        &self,
        journal: &mut Journal,
        mut parts: &[Part],
        resume: u64,
        ledger: Option<&Ledger>,
    ) -> Result<()> {
        let (mut sections, mut end) = (Vec::new(), 0);
        while let Some(first) = parts.first() {
            end = end.max(first.section.end);
            let overlaps = |part: &&Part| {
                part.section.first < end && {
                    end = end.max(part.section.end);
                    true
                }
            };
            let cluster;
            (cluster, parts) = parts.split_at(1 + parts[1..].iter().take_while(overlaps).count());
            sections.extend(self.salvage(journal, cluster)?);
        }
        let mut opening =
            ledger.map(|ledger| snapshot_records(ledger, journal.group_name().unwrap_or_default()));
        sections.push(create_section(
            self.dir,
            &journal.prefix(),
            end.max(resume),
            opening.as_mut(),
        )?);
        journal.sections = sections;
        Ok(())
    }
}

/// Settles the dead letters whose messages are gone, and forgives the holders' seats. True if it
/// settled any.
fn reconcile(ledger: &mut Ledger, stored: &[Range<u64>]) -> bool {
    let dead = ledger.dead_from(0).map(|(position, _)| position);
    let gone = dead
        .filter(|&position| !has(stored, position) && ledger.replacement_of(position).is_none());
    let mut events: Vec<_> = gone.map(|position| Event::Cancel { position }).collect();
    let any = !events.is_empty();
    events.extend(ledger.seats().iter().map(|load| Event::Forgive { seat: load.seat }));
    events.iter().for_each(|event| ledger.apply(event, 0).expect("it was chosen to fit"));
    any
}

fn is_damaged(findings: &Findings) -> bool {
    findings.parts.iter().any(|part| !part.damage.is_empty())
}

fn note_on(journal: &Journal, findings: &Findings) -> Option<String> {
    let is_newest_damaged = findings.parts.last().is_some_and(|part| !part.damage.is_empty());
    let text = match (&journal.role, &findings.ledger) {
        _ if !is_damaged(findings) => return None,
        (Role::Items | Role::Standby | Role::Index, _) => return None,
        (Role::Ids, _) => {
            return Some("Some dedup ids are lost, so a repeat may be stored again.".into());
        }
        (Role::Causes, _) => {
            return Some(
                "Some causes are lost, so an event that comes again may publish again.".into(),
            );
        }
        (_, None) => {
            "starts again from the earliest stored message, its dead letters included, and is no \
             longer paused. Any limits on its tenants are lifted"
        }
        _ if is_newest_damaged => {
            "goes on from before the damage: it may get settled messages again, and a later seek, \
             pause, limit or retry of dead letters has to be repeated"
        }
        _ => "has lost the texts of some failures, or a replaced value",
    };
    Some(format!("The group {:?} {text}.", journal.group_name()?))
}

/// Writes the sections that replace the damaged ones, and returns the manifest that lists them.
fn repair_journals(
    dir: &Dir,
    audit: Audit,
    meter: &ProgressMeter<'_>,
    notes: &mut Vec<String>,
) -> Result<Manifest> {
    let (messages, Audit { mut manifest, manifest_damage, mut journals }) =
        (audit.messages(), audit);
    let repairer = Repairer { dir, max_body: manifest.max_body(), meter };
    let stored = std::mem::take(&mut journals[0].stored);
    if manifest_damage.is_some() {
        notes.push(
            "The manifest was made anew from the files, so a file that is missing or cut short \
             cannot be noticed. Check the groups."
                .into(),
        );
        if Limits::new(&manifest.options).keep == KEEP_UNTIL_SET {
            notes.push(
                "The stored options are lost, so no limit binds, and nothing is deleted until \
                 `keep` is set. Set them again with `stowq configure`."
                    .into(),
            );
        }
        let cursors =
            journals.iter().filter_map(|findings| Some(findings.ledger.as_ref()?.cursor()));
        let ends = journals[0].parts.iter().map(|part| part.section.end);
        // Past any ceiling that the lost one may have had, so that no position is issued twice.
        manifest.ceiling = cursors.chain(ends).fold(manifest.ceiling, u64::max) + 2 * CEILING_STEP;
        let largest = journals.iter().map(|findings| findings.largest_record);
        manifest.largest_item = largest
            .fold(Limits::new(&manifest.options).max_item_bytes, u64::max)
            .min(MAX_ITEM_BYTES);
        manifest.settled = manifest.journals.iter().any(Journal::is_ledger);
    } else if let Some(newest) = journals[0].parts.last()
        && newest.damage.iter().any(|damage| damage.positions.end >= newest.section.end)
        && manifest.ceiling > newest.section.end
    {
        let end = newest.section.end;
        notes.push(format!(
            "The queue was not closed, so any messages from position {end} on are gone too."
        ));
    }
    let listed: u64 = journals[0].parts.iter().map(|part| part.section.count).sum();
    manifest.pruned += listed.saturating_sub(messages);
    for (journal, mut findings) in manifest.journals.iter_mut().zip(journals) {
        notes.extend(note_on(journal, &findings));
        let mut ledger = journal.is_ledger().then(|| findings.ledger.take().unwrap_or_default());
        let has_changed = ledger.as_mut().is_some_and(|ledger| reconcile(ledger, &stored));
        if has_changed || manifest_damage.is_some() || is_damaged(&findings) {
            let resume = if journal.id == ITEMS { manifest.ceiling } else { 0 };
            repairer.rewrite(journal, &findings.parts, resume, ledger.as_ref())?;
        }
    }
    manifest.ceiling = manifest.ceiling.max(manifest.journal(ITEMS).newest().end);
    Ok(manifest)
}

/// Repairs a queue that nobody has open. `aside` is made if there is an original to keep.
pub fn repair(
    path: &Path,
    aside: &Path,
    progress: Progress<'_>,
    wait_options: WaitOptions<'_>,
) -> Result<Repaired> {
    let dir = existing_queue(path)?;
    let (wait, meter) = (Wait::new(&*dir.sys, wait_options), ProgressMeter::new(progress));
    // After a cold open the directory's lock stays exclusive, so no process can open the queue.
    if OpenLock::acquire(&dir, &wait)?.enter(&wait)? == OpenKind::Warm {
        let shown = dir.shown();
        return Err(Error::Invalid(format!(
            "the queue {shown} is open: stop its processes, then repair it"
        )));
    }
    let audit = audit(&dir, &meter)?;
    let mut done =
        Repaired { damage: audit.damage(), messages: audit.messages(), ..Repaired::default() };
    if !done.damage.is_empty() {
        done.lost = joined(done.damage.iter().map(|damage| damage.positions.clone()).collect());
        done.kept_aside = keep_aside(&dir, &done.damage, aside, &meter)?;
        let manifest = repair_journals(&dir, audit, &meter, &mut done.notes)?;
        assert!(
            Manifest::decode(&manifest.encode()).is_some(),
            "a repair made an unsound manifest"
        );
        dir.sync()?;
        manifest.stage(&dir)?;
        Manifest::install(&dir)?;
        let listed: HashSet<String> = manifest.file_names().collect();
        let unlisted =
            |name: &String| section::parse_name(name).is_some() && !listed.contains(name);
        dir.list()?.into_iter().filter(unlisted).for_each(|name| dir.discard(&name));
        dir.sync()?;
    }
    meter.finish().map(|()| done)
}
