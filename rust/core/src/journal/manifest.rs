//! The manifest: the list of a queue's journals and sections, and its stored options.
//!
//! A file that is not listed is not part of the queue, and a listed file that is missing is damage.
//! The manifest is never changed in place: `stage` writes the next, and `install` renames it.

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::frame::{self, MAX_POSITION};
use super::options::{self, Limits, Options};
use super::section::{self, MAX_RECORDS, SECTION_HEADER_BYTES, Section, VERSION, VERSIONS};
use crate::control::{MAX_SLOTS, Seat};
use crate::error::{Damage, Error, Result};
use crate::sys::{Access, Dir};

pub use crate::sys::MANIFEST;
pub const NEXT_MANIFEST: &str = "tmp-manifest";
const MAGIC: &[u8; 8] = b"stowqman";
/// Room for a million sections.
const MAX_MANIFEST_BYTES: u64 = 128 << 20;
/// What a record may hold beside its value, or a frame beside its one large record.
pub const RECORD_OVERHEAD: u64 = 1 << 20;
/// The first section is small, so that a small queue gives its space back early.
pub const FIRST_SECTION_BYTES: u64 = 256 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JournalId(pub u64);

pub const ITEMS: JournalId = JournalId(0);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Items,
    /// Dedup ids whose messages have been deleted.
    Ids,
    /// A ledger that records drops while there is no group. The first group takes its state over.
    Standby,
    /// A group's ledger. A group with an owner is removed when that seat is given up.
    Group {
        name: String,
        owner: Option<Seat>,
    },
    /// Where the messages of each priority, tenant and key are. It is only a cache.
    Index,
    /// The causes that are remembered, of messages that may have been deleted.
    Causes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Journal {
    pub id: JournalId,
    /// Its place in `control`.
    pub slot: u32,
    pub role: Role,
    /// The size at which the newest section is full.
    pub section_limit: u64,
    /// In order, and never empty. Appends go to the last, which has no gaps.
    pub sections: Vec<Section>,
}

impl Journal {
    pub fn prefix(&self) -> String {
        match self.role {
            Role::Items => "items".into(),
            Role::Ids => "ids".into(),
            Role::Index => "index".into(),
            Role::Causes => "causes".into(),
            Role::Standby | Role::Group { .. } => format!("ledger{}", self.id.0),
        }
    }

    pub fn file_name(&self, section: &Section) -> String {
        section::name(&self.prefix(), section)
    }

    pub fn is_ledger(&self) -> bool {
        matches!(self.role, Role::Standby | Role::Group { .. })
    }

    pub fn group_name(&self) -> Option<&str> {
        match &self.role {
            Role::Group { name, .. } => Some(name),
            _ => None,
        }
    }

    pub fn newest(&self) -> &Section {
        self.sections.last().expect("a journal has a section")
    }

    pub fn newest_mut(&mut self) -> &mut Section {
        self.sections.last_mut().expect("a journal has a section")
    }

    pub fn sealed(&self) -> &[Section] {
        &self.sections[..self.sections.len() - 1]
    }

    fn is_sound(&self) -> bool {
        let sound = |section: &Section| {
            (section.first..MAX_POSITION).contains(&section.end)
                && section.count <= (section.end - section.first).min(MAX_RECORDS)
                && (SECTION_HEADER_BYTES..1 << 48).contains(&section.length)
        };
        self.slot < MAX_SLOTS
            && (self.id == ITEMS) == (self.role == Role::Items)
            && (self.id == ITEMS) == (self.slot == 0)
            && self.sections.iter().all(sound)
            && self.sections.is_sorted_by(|before, after| before.end <= after.first)
            && self.sections.last().is_some_and(Section::is_dense)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub options: Options,
    /// The highest that `max_item_bytes` has ever been.
    pub largest_item: u64,
    /// No position from here on has been issued. After an unclean stop, issuing resumes here.
    pub ceiling: u64,
    /// Messages that are no longer stored.
    pub pruned: u64,
    pub torn_tails: u64,
    /// Whether a group that has since been removed settled anything.
    pub settled: bool,
    pub next_journal: u64,
    /// By id. The items come first.
    pub journals: Vec<Journal>,
}

impl Manifest {
    pub fn new(options: Options, sections: Vec<Section>) -> Self {
        let section_limit = FIRST_SECTION_BYTES;
        Self {
            largest_item: Limits::new(&options).max_item_bytes,
            options,
            ceiling: sections.last().map_or(0, |newest| newest.end),
            pruned: 0,
            torn_tails: 0,
            settled: false,
            next_journal: 1,
            journals: vec![Journal {
                id: ITEMS,
                slot: 0,
                role: Role::Items,
                section_limit,
                sections,
            }],
        }
    }

    pub fn find(&self, id: JournalId) -> Option<&Journal> {
        // Until a group is removed, an id is an index.
        self.journals.get(id.0 as usize).filter(|journal| journal.id == id).or_else(|| {
            let index = self.journals.binary_search_by_key(&id, |journal| journal.id).ok()?;
            Some(&self.journals[index])
        })
    }

    pub fn journal(&self, id: JournalId) -> &Journal {
        self.find(id).expect("the journal was looked up under this lock")
    }

    pub fn journal_mut(&mut self, id: JournalId) -> &mut Journal {
        let found = self.journals.iter_mut().find(|journal| journal.id == id);
        found.expect("the journal was looked up under this lock")
    }

    pub fn with_role(&self, role: &Role) -> Option<JournalId> {
        self.journals.iter().find(|journal| journal.role == *role).map(|journal| journal.id)
    }

    pub fn group(&self, name: &str) -> Option<JournalId> {
        let found = self.journals.iter().find(|journal| journal.group_name() == Some(name));
        found.map(|journal| journal.id)
    }

    pub fn ledgers(&self) -> impl Iterator<Item = &Journal> {
        self.journals.iter().filter(|journal| journal.is_ledger())
    }

    pub fn file_names(&self) -> impl Iterator<Item = String> {
        self.journals.iter().flat_map(|j| j.sections.iter().map(|section| j.file_name(section)))
    }

    /// The names of the files that it lists, and `other` does not.
    pub fn files_beyond(&self, other: &Self) -> Vec<String> {
        let theirs = other.journals.iter().flat_map(|journal| &journal.sections);
        let salts: FxHashSet<u64> = theirs.map(|section| section.salt).collect();
        let ours = self.journals.iter().flat_map(|j| j.sections.iter().map(move |it| (j, it)));
        let beyond = ours.filter(|(_, section)| !salts.contains(&section.salt));
        beyond.map(|(journal, section)| journal.file_name(section)).collect()
    }

    pub fn slots(&self) -> u32 {
        self.journals.iter().map(|journal| journal.slot + 1).max().unwrap_or(1)
    }

    /// The longest body that a frame can have. A longer one is damage, and is never allocated.
    pub fn max_body(&self) -> u64 {
        self.largest_item + RECORD_OVERHEAD
    }

    pub fn encode(&self) -> Vec<u8> {
        let envelope = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        let mut bytes = postcard::to_extend(self, envelope).expect("a vector grows");
        bytes.extend(frame::crc(&bytes).to_le_bytes());
        bytes
    }

    /// The version that `bytes` name, and whether their checksum is right.
    pub fn envelope(bytes: &[u8]) -> Option<(u32, bool)> {
        let (version, _) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (checked, crc) = bytes.split_last_chunk()?;
        Some((u32::from_le_bytes(*version), frame::crc(checked) == u32::from_le_bytes(*crc)))
    }

    fn contents(bytes: &[u8]) -> Option<&[u8]> {
        let (version, is_sound) = Self::envelope(bytes)?;
        (is_sound && VERSIONS.contains(&version)).then(|| bytes.get(12..bytes.len() - 4))?
    }

    /// Why `bytes` are taken for a later release's manifest, and not for damage: their checksum is
    /// right, and they have a higher version or an unknown option.
    fn later_release_reason(bytes: &[u8]) -> Option<String> {
        match Self::envelope(bytes)? {
            (version, true) if version > VERSION => Some(format!(
                "has format version {version}, and this stowq reads up to version {VERSION}"
            )),
            _ => {
                let (options, _) = postcard::take_from_bytes(Self::contents(bytes)?).ok()?;
                let cause = options::check(&options).err()?;
                Some(format!("has an option that this stowq does not know ({cause})"))
            }
        }
    }

    /// None unless `bytes` have the right checksum, and every invariant of a manifest holds.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let manifest: Self = postcard::from_bytes(Self::contents(bytes)?).ok()?;
        let Self { journals, .. } = &manifest;
        let mut slots: Vec<u32> = journals.iter().map(|journal| journal.slot).collect();
        slots.sort_unstable();
        let counters =
            [manifest.ceiling, manifest.pruned, manifest.torn_tails, manifest.next_journal];
        let sound = options::check(&manifest.options).is_ok()
            && manifest.largest_item <= options::MAX_ITEM_BYTES
            && counters.iter().all(|&counter| counter < MAX_POSITION)
            && journals.first()?.id == ITEMS
            && journals.last()?.id.0 < manifest.next_journal
            && journals.is_sorted_by(|before, after| before.id < after.id)
            && slots.is_sorted_by(|before, after| before < after)
            && journals.iter().all(Journal::is_sound);
        sound.then_some(manifest)
    }

    pub fn read_bytes(dir: &Dir) -> Result<Option<Vec<u8>>> {
        let file = dir.open(MANIFEST, Access::Read)?;
        file.map(|file| file.read(0..file.length()?.min(MAX_MANIFEST_BYTES))).transpose()
    }

    /// Whether the stored manifest is of an earlier version of the format.
    pub fn is_outdated(dir: &Dir) -> Result<bool> {
        let envelope = Self::read_bytes(dir)?.and_then(|bytes| Self::envelope(&bytes));
        Ok(envelope.is_some_and(|(version, _)| version < VERSION))
    }

    pub fn load(dir: &Dir) -> Result<Self> {
        let damage = |reason| Damage::to_file(dir.path(MANIFEST), reason).into();
        let bytes = Self::read_bytes(dir)?.ok_or_else(|| damage("it is missing"))?;
        Self::decode(&bytes).ok_or_else(|| match Self::later_release_reason(&bytes) {
            Some(reason) => {
                Error::Unsupported(format!("the queue {} {reason}: upgrade stowq", dir.shown()))
            }
            None => damage("it is cut short or corrupt"),
        })
    }

    /// Puts it on disk under a temporary name, for `install`.
    pub fn stage(&self, dir: &Dir) -> Result<()> {
        let file = dir.create(NEXT_MANIFEST, Access::Replace)?;
        let staged = file.write(&self.encode(), 0).and_then(|()| file.sync());
        staged.inspect_err(|_| dir.discard(NEXT_MANIFEST))
    }

    /// Makes the staged manifest the current one, atomically and durably.
    pub fn install(dir: &Dir) -> Result<()> {
        dir.rename(NEXT_MANIFEST, MANIFEST)?;
        dir.sync()
    }
}
