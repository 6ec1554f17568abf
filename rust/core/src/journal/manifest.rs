//! The list of everything that a queue consists of. A file that is not in it does not count, and
//! only absence from it excuses a missing one.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::frame::{self, Header};
use super::options::{self, Limits, Options};
use super::section::{self, MAX_RECORDS, SECTION_HEADER_BYTES};
use super::{MAX_POSITION, Place};
use crate::control::{MAX_SLOTS, Seat, Tail};
use crate::error::{Damage, Error, Result};
use crate::sys::{Access, Dir, Micros};

pub const VERSION: u32 = 1;
pub const MANIFEST: &str = "manifest";
pub const NEXT_MANIFEST: &str = "tmp-manifest";
const MAGIC: &[u8; 8] = b"stowqman";
/// Room for a million sections.
const MAX_MANIFEST_BYTES: u64 = 128 << 20;
const FLOOR_TAG: &[u8; 5] = b"floor";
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
    /// Dedup ids whose messages have been pruned.
    Ids,
    /// The ledger that records drops while there is no group.
    Standby,
    /// A group with an owner ends with that seat.
    Group {
        name: String,
        owner: Option<Seat>,
    },
}

/// For a journal's newest section this is a part that is known to be on disk; `Tail` has the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section {
    pub salt: u64,
    pub first: u64,
    pub end: u64,
    /// Below `end - first` once compaction has left gaps.
    pub count: u64,
    pub length: u64,
    pub created: Micros,
    pub newest: Micros,
    pub tags: u8,
    /// How many of its messages were unsettled, and since when that has been so. `keep` runs from then.
    pub unsettled_since: Option<(u64, Micros)>,
}

impl Section {
    pub fn empty(salt: u64, first: u64, created: Micros) -> Self {
        Self { salt, first, end: first, length: SECTION_HEADER_BYTES, created, ..Self::default() }
    }

    pub fn start(&self) -> Place {
        Place { position: self.first, offset: SECTION_HEADER_BYTES }
    }

    pub fn is_dense(&self) -> bool {
        self.count == self.end - self.first
    }

    pub fn spans(&self, header: &Header, from: u64) -> bool {
        header.first >= from && header.positions().end <= self.end
    }

    pub fn up_to(&self, tail: &Tail) -> Self {
        debug_assert_eq!(self.salt, tail.salt);
        let Tail { next: end, offset: length, newest, tags, .. } = *tail;
        Self { end, count: end - self.first, length, newest, tags, ..*self }
    }

    pub fn tail(&self) -> Tail {
        let Self { salt, end, length, newest, tags, .. } = *self;
        let (offset, prepared) = (length, length);
        Tail { salt, offset, next: end, resume: end, prepared, newest, tags, gate: 0, gated_end: 0 }
    }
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

    pub fn slots(&self) -> u32 {
        self.journals.iter().map(|journal| journal.slot + 1).max().unwrap_or(1)
    }

    /// No length field may make a reader allocate more.
    pub fn max_body(&self) -> u64 {
        self.largest_item + RECORD_OVERHEAD
    }

    pub fn encode(&self) -> Vec<u8> {
        let envelope = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        // The floor comes last, where 0.1 ignores it: it refuses an option that it does not know.
        let mut rest = Cow::Borrowed(self);
        let floor = self.options.get(options::FLOOR).copied().flatten();
        if self.options.contains_key(options::FLOOR) {
            rest.to_mut().options.remove(options::FLOOR);
        }
        let mut bytes = postcard::to_extend(&*rest, envelope).expect("a vector grows");
        if let Some(floor) = floor {
            bytes = postcard::to_extend(&(FLOOR_TAG, floor), bytes).expect("a vector grows");
        }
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
        (Self::envelope(bytes)? == (VERSION, true)).then(|| bytes.get(12..bytes.len() - 4))?
    }

    /// What shows that a later release wrote `bytes`, whole. It may gate anything behind an option.
    fn sign_of_a_later_release(bytes: &[u8]) -> Option<String> {
        match Self::envelope(bytes)? {
            (version, true) if version > VERSION => Some(format!(
                "has format version {version}, and this stowq reads version {VERSION}"
            )),
            _ => {
                let (options, _) = postcard::take_from_bytes(Self::contents(bytes)?).ok()?;
                let cause = options::check(&options).err()?;
                Some(format!("has an option that this stowq does not know ({cause})"))
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut manifest, after): (Self, _) =
            postcard::take_from_bytes(Self::contents(bytes)?).ok()?;
        if let Some(floor) = after.strip_prefix(FLOOR_TAG) {
            manifest.options.insert(options::FLOOR.into(), Some(postcard::from_bytes(floor).ok()?));
        }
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

    pub fn load(dir: &Dir) -> Result<Self> {
        let damage = |reason| Damage::to_file(dir.path(MANIFEST), reason).into();
        let bytes = Self::read_bytes(dir)?.ok_or_else(|| damage("it is missing"))?;
        Self::decode(&bytes).ok_or_else(|| match Self::sign_of_a_later_release(&bytes) {
            Some(sign) => {
                Error::Unsupported(format!("the queue {} {sign}: upgrade stowq", dir.shown()))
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

    pub fn install(dir: &Dir) -> Result<()> {
        dir.rename(NEXT_MANIFEST, MANIFEST)?;
        dir.sync()
    }
}
