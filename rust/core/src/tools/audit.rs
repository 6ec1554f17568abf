//! Reading every record of a queue, and noting what is wrong.

use std::ops::Range;

use super::{ProgressMeter, rebuild};
use crate::error::{Damage, Error, Result};
use crate::journal::frame::{FrameReader, LAST};
use crate::journal::manifest::MANIFEST;
use crate::journal::section::{self, SECTION_HEADER_BYTES};
use crate::journal::{
    Found, Journal, Manifest, Role, Section, SectionReader, Stored, recovery, scan,
};
use crate::ledger::{Event, Ledger};
use crate::queue::{CauseRecord, IndexRecord, Item, KeptId};
use crate::sys::{Dir, DirFile};

/// One section as it was found.
pub struct Part {
    pub section: Section,
    /// Its records that can be read.
    pub count: u64,
    pub damage: Vec<Damage>,
}

#[derive(Default)]
pub struct Findings {
    pub parts: Vec<Part>,
    /// The positions that can be read.
    pub stored: Vec<Range<u64>>,
    pub largest_record: u64,
    /// A ledger as far as it can be followed. None if even its snapshot cannot.
    pub ledger: Option<Ledger>,
}

pub struct Audit {
    /// If it is damaged, one made from the files, whose sections may overlap.
    pub manifest: Manifest,
    pub manifest_damage: Option<Damage>,
    /// One for each of the manifest's journals.
    pub journals: Vec<Findings>,
}

impl Audit {
    pub fn messages(&self) -> u64 {
        self.journals[0].stored.iter().map(|run| run.end - run.start).sum()
    }

    pub fn damage(&self) -> Vec<Damage> {
        let parts = self.journals.iter().flat_map(|journal| &journal.parts);
        self.manifest_damage.iter().chain(parts.flat_map(|part| &part.damage)).cloned().collect()
    }
}

/// `runs` sorted, with those that touch or overlap merged.
pub fn joined(mut runs: Vec<Range<u64>>) -> Vec<Range<u64>> {
    runs.retain(|run| !run.is_empty());
    runs.sort_by_key(|run| run.start);
    runs.dedup_by(|later, earlier| {
        let touches = later.start <= earlier.end;
        earlier.end = if touches { earlier.end.max(later.end) } else { earlier.end };
        touches
    });
    runs
}

pub fn is_well_formed(role: &Role, record: &[u8]) -> bool {
    match role {
        Role::Items => Item::parse(record).is_some(),
        Role::Ids => postcard::from_bytes::<KeptId<'_>>(record).is_ok(),
        Role::Causes => postcard::from_bytes::<CauseRecord<'_>>(record).is_ok(),
        Role::Index => postcard::from_bytes::<IndexRecord<'_>>(record).is_ok(),
        Role::Standby | Role::Group { .. } => Event::decode(record).is_some(),
    }
}

/// Calls `visit` for every record that passes its checksum, and returns the damage between them.
pub fn walk(
    file: &DirFile,
    section: &Section,
    max_body: u64,
    meter: &ProgressMeter<'_>,
    mut visit: impl FnMut(Stored<'_>) -> Result<()>,
) -> Result<Vec<Damage>> {
    let mut file = SectionReader::new(file.clone(), max_body);
    let (mut from, mut hint, mut offset, mut damage) = (section.first, None, 0, Vec::new());
    while from < section.end {
        from = match file.read(section, from, hint.take())? {
            Found::Page(page) => {
                page.iter_from(from).try_for_each(&mut visit)?;
                meter.advance(
                    page.next
                        .offset
                        .saturating_sub(std::mem::replace(&mut offset, page.next.offset)),
                )?;
                hint.insert(page.next).position
            }
            Found::Damage(found) => {
                let end = found.positions.end.max(from + 1);
                damage.push(found);
                end
            }
            Found::Nothing => break,
        };
    }
    Ok(damage)
}

/// The position after the section's first batch, which in a ledger is its snapshot.
fn first_batch_end(file: &DirFile, section: &Section, max_body: u64) -> Result<Option<u64>> {
    let (mut frames, mut at) =
        (FrameReader::new(file, section.salt, section.length, max_body, 0), section.start());
    while let Some(header) = frames.header(at.offset)? {
        at = at.after(&header);
        if header.flags & LAST != 0 {
            return Ok(Some(at.position));
        }
    }
    Ok(None)
}

/// Applies a ledger's newest section, for as long as its events are unbroken and fit the state.
struct Fold {
    ledger: Ledger,
    first: u64,
    next: u64,
    is_inconsistent: bool,
}

impl Fold {
    fn take(&mut self, record: Stored<'_>) {
        let event = Event::decode(record.bytes).filter(|_| record.position == self.next);
        if let Some(event) = event.filter(|_| !self.is_inconsistent) {
            self.is_inconsistent = matches!(event, Event::Start { .. })
                != (record.position == self.first)
                || self.ledger.apply(&event, record.position).is_none();
            self.next += 1;
        }
    }
}

impl Findings {
    fn examine(
        &mut self,
        (journal, section): (&Journal, Section),
        file: &DirFile,
        max_body: u64,
        meter: &ProgressMeter<'_>,
    ) -> Result<Part> {
        let damage_at = |offset, positions, reason| Damage {
            file: file.path().to_owned(),
            offset,
            positions,
            reason,
        };
        let mut damage = Vec::new();
        let header = file.read(0..SECTION_HEADER_BYTES)?;
        if !section::VERSIONS.into_iter().any(|it| header == section::header(&section, it)) {
            damage.push(damage_at(Some(0), 0..0, "its header is cut short or corrupt"));
        }
        let folds = journal.is_ledger() && section.salt == journal.newest().salt;
        let (first, mut count) = (section.first, 0);
        let mut fold =
            Fold { ledger: Ledger::default(), first, next: first, is_inconsistent: false };
        let between = walk(file, &section, max_body, meter, |record| {
            let run = record.position..record.position + 1;
            if !is_well_formed(&journal.role, record.bytes) {
                damage.push(damage_at(None, run, "a record is malformed"));
                return Ok(());
            }
            match self.stored.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => self.stored.push(run),
            }
            self.largest_record = self.largest_record.max(record.bytes.len() as u64);
            count += 1;
            folds.then(|| fold.take(record));
            Ok(())
        })?;
        damage.extend(between);
        if fold.is_inconsistent {
            damage.push(damage_at(None, 0..0, "an event makes no sense"));
        } else if folds
            && first_batch_end(file, &section, max_body)?.is_some_and(|end| end <= fold.next)
        {
            self.ledger = Some(fold.ledger);
        } else if folds && damage.is_empty() {
            damage.push(damage_at(None, 0..0, "its snapshot is cut short"));
        }
        if let Some(offset) = file.bad_page() {
            damage.push(damage_at(Some(offset), 0..0, "the disk cannot read part of it"));
        }
        Ok(Part { section, count, damage })
    }

    fn of(
        dir: &Dir,
        manifest: &Manifest,
        journal: &Journal,
        meter: &ProgressMeter<'_>,
    ) -> Result<Self> {
        let mut findings = Self::default();
        for &listed in &journal.sections {
            let name = journal.file_name(&listed);
            let file = dir.open_to_salvage(&name)?;
            let mut section = listed;
            if listed.salt == journal.newest().salt {
                section = scan::examine(dir, manifest, journal, file.as_ref())?.section;
            }
            let mut part = match &file {
                Some(file) => {
                    findings.examine((journal, section), file, manifest.max_body(), meter)?
                }
                // A live queue's garbage collection has deleted it meanwhile.
                None if Manifest::load(dir)
                    .is_ok_and(|now| now.file_names().all(|n| n != name)) =>
                {
                    continue;
                }
                None => {
                    let missing = Damage::to_file(dir.path(&name), "it is missing");
                    Part {
                        section,
                        count: 0,
                        damage: vec![Damage { positions: section.first..section.end, ..missing }],
                    }
                }
            };
            if journal.role != Role::Items {
                part.damage.iter_mut().for_each(|damage| damage.positions = 0..0);
            }
            findings.parts.push(part);
        }
        findings.stored = joined(findings.stored);
        Ok(findings)
    }
}

/// The manifest, or the damage to it and what of it can still be used.
fn load_manifest(dir: &Dir) -> Result<std::result::Result<Manifest, (Damage, Option<Manifest>)>> {
    let manifest = match Manifest::load(dir) {
        Err(Error::Corrupt(damage)) => return Ok(Err((*damage, None))),
        Err(Error::Storage { errno: Some(libc::EIO), .. }) => {
            let damage = Damage::to_file(dir.path(MANIFEST), "the disk cannot read it");
            return Ok(Err((damage, None)));
        }
        loaded => loaded?,
    };
    Ok(match recovery::find_newer_section(dir, &manifest)? {
        // In a live queue it may merely have been replaced since it was read.
        Some(damage) if Manifest::load(dir)? == manifest => Err((damage, Some(manifest))),
        _ => Ok(manifest),
    })
}

pub fn audit(dir: &Dir, meter: &ProgressMeter<'_>) -> Result<Audit> {
    let (manifest, manifest_damage) = match load_manifest(dir)? {
        Ok(manifest) => (manifest, None),
        Err((damage, stale)) => (rebuild::manifest_from_files(dir, stale)?, Some(damage)),
    };
    let sections = manifest.journals.iter().flat_map(|journal| &journal.sections);
    meter.total.set(sections.map(|section| section.length).sum());
    let journals =
        manifest.journals.iter().map(|journal| Findings::of(dir, &manifest, journal, meter));
    Ok(Audit { journals: journals.collect::<Result<_>>()?, manifest, manifest_damage })
}
