//! A manifest made from the sections' own names and contents, for when the real one is lost.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::journal::frame::{FrameReader, TAGS};
use crate::journal::manifest::FIRST_SECTION_BYTES;
use crate::journal::options::{KEEP_UNTIL_SET, MAX_ITEM_BYTES};
use crate::journal::options_copy;
use crate::journal::section::{self, SECTION_HEADER_BYTES};
use crate::journal::{Found, ITEMS, Journal, JournalId, Manifest, Role, Section, SectionReader};
use crate::ledger::Event;
use crate::sys::{Dir, DirFile};

const READ_AHEAD: u64 = 256 * 1024;

/// The section up to its last frame that has a good header.
fn extent(file: &DirFile, mut section: Section, max_body: u64) -> Result<Section> {
    let length = file.length()?;
    let mut frames = FrameReader::new(file, section.salt, length, max_body, READ_AHEAD);
    while let Some((offset, header)) =
        frames.search(section.length..length, |h| h.first >= section.end)?
    {
        (section.end, section.length) = (header.positions().end, offset + header.frame_bytes());
        section.count += u64::from(header.count);
        section.newest = section.newest.max(header.time);
        section.tags |= header.flags & TAGS;
    }
    Ok(section)
}

/// The group that a ledger's section names, if it starts with a snapshot.
fn group_name(file: DirFile, section: &Section, max_body: u64) -> Result<Option<String>> {
    let Found::Page(page) =
        SectionReader::new(file, max_body).read(section, section.first, None)?
    else {
        return Ok(None);
    };
    Ok(match Event::decode(page.get(0).bytes) {
        Some(Event::Start { group, .. }) => Some(group.to_owned()),
        _ => None,
    })
}

/// The counts are those of `stale`, if there is one. If the copy of the options is lost too, `keep`
/// is set so that nothing is deleted.
pub fn manifest_from_files(dir: &Dir, stale: Option<Manifest>) -> Result<Manifest> {
    let mut manifest = stale.unwrap_or_else(|| Manifest::new(Default::default(), Vec::new()));
    match options_copy::read(dir) {
        Some(options) => manifest.options = options,
        None => manifest.options = [("keep".into(), Some(KEEP_UNTIL_SET))].into(),
    }
    manifest.largest_item = MAX_ITEM_BYTES;
    let (max_body, now) = (manifest.max_body(), dir.sys.wall());
    let mut by_prefix: BTreeMap<String, Vec<(Section, Option<String>)>> = BTreeMap::new();
    for name in dir.list()? {
        let Some((prefix, first, salt)) = section::parse_name(&name) else { continue };
        let Some(file) = dir.open_to_salvage(&name)? else { continue };
        let section = extent(&file, Section::empty(salt, first, now), max_body)?;
        let group = prefix.starts_with("ledger").then(|| group_name(file, &section, max_body));
        by_prefix
            .entry(prefix.to_owned())
            .or_default()
            .push((section, group.transpose()?.flatten()));
    }

    manifest.journals.clear();
    by_prefix.entry("items".into()).or_insert_with(|| vec![(Section::empty(0, 0, now), None)]);
    let ledger_id =
        |prefix: &str| prefix.strip_prefix("ledger")?.parse::<u32>().ok().filter(|&id| id > 0);
    let unused_id = by_prefix
        .keys()
        .filter_map(|prefix| ledger_id(prefix))
        .max()
        .map_or(1, |id| u64::from(id) + 1);
    for (prefix, mut found) in by_prefix {
        found.sort_by_key(|(section, _)| {
            (section.first, section.length > SECTION_HEADER_BYTES, section.end)
        });
        let (id, role) = match (prefix.as_str(), ledger_id(&prefix)) {
            ("items", _) => (ITEMS, Role::Items),
            ("ids", _) => (JournalId(unused_id), Role::Ids),
            ("causes", _) => (JournalId(unused_id + 1), Role::Causes),
            (_, None) => continue,
            (_, Some(id)) => (
                JournalId(id.into()),
                match found.iter().rev().find_map(|it| it.1.clone()) {
                    Some(name) if name.is_empty() => Role::Standby,
                    Some(name) if manifest.group(&name).is_none() => {
                        Role::Group { name, owner: None }
                    }
                    _ => Role::Group { name: format!("recovered-{id}"), owner: None },
                },
            ),
        };
        let mut sections: Vec<Section> = found.into_iter().map(|(section, _)| section).collect();
        // The newest may have a torn tail, which only recovery's scan can tell.
        let newest = sections.last_mut().expect("a prefix comes from a section");
        *newest = Section::empty(newest.salt, newest.first, now);
        manifest.journals.push(Journal {
            id,
            slot: 0,
            role,
            section_limit: FIRST_SECTION_BYTES,
            sections,
        });
    }
    manifest.journals.sort_by_key(|journal| journal.id);
    (0..).zip(&mut manifest.journals).for_each(|(slot, journal)| journal.slot = slot);
    manifest.next_journal = manifest.next_journal.max(unused_id + 2);
    Ok(manifest)
}
