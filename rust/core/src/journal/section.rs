//! A section: one file of a journal. Here are its entry in the manifest, its name and its header.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::frame::{self, Header, MAX_POSITION, Place};
use crate::control::Tail;
use crate::sys::Micros;

/// The format's version, in the manifest and in each section's header.
pub const VERSION: u32 = 2;
/// Each version so far only adds to the one before, so all of them are read alike.
pub const VERSIONS: RangeInclusive<u32> = 1..=VERSION;
/// Files are counted in whole blocks, as `du` does.
pub const BLOCK: u64 = 4096;
/// Where a section's first frame starts.
pub const SECTION_HEADER_BYTES: u64 = 32;
/// The most records in a section, which bounds what a wrong number can claim.
pub const MAX_RECORDS: u64 = u32::MAX as u64;
const MAGIC: &[u8; 8] = b"stowqsec";

/// What the manifest records of a section. Of a journal's newest section it records a part that is
/// known to be on disk, and `Tail` has the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section {
    /// Random. It names the section, and is part of each frame's checksum.
    pub salt: u64,
    pub first: u64,
    pub end: u64,
    /// Below `end - first` once compaction has left gaps.
    pub count: u64,
    /// In bytes.
    pub length: u64,
    pub created: Micros,
    pub newest: Micros,
    pub tags: u8,
    /// How many of its messages were unsettled, and since when. `keep` is counted from that time.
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

    pub fn disk_bytes(&self) -> u64 {
        self.length.next_multiple_of(BLOCK)
    }

    /// Whether the frame's positions lie in this section, and from `from` on.
    pub fn spans(&self, header: &Header, from: u64) -> bool {
        header.first >= from && header.positions().end <= self.end
    }

    /// The newest section, as far as `tail` has published it.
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

pub fn name(prefix: &str, section: &Section) -> String {
    format!("{prefix}-{:020}-{:016x}.sec", section.first, section.salt)
}

/// The prefix, first position and salt in a section's name.
pub fn parse_name(name: &str) -> Option<(&str, u64, u64)> {
    let (prefix, numbers) = name.strip_suffix(".sec")?.split_once('-')?;
    let (first, salt) = numbers.split_once('-')?;
    let first = first.parse().ok().filter(|&first| first < MAX_POSITION)?;
    Some((prefix, first, u64::from_str_radix(salt, 16).ok()?))
}

pub fn header(section: &Section, version: u32) -> Vec<u8> {
    let Section { salt, first, .. } = section;
    let mut bytes =
        [MAGIC, &version.to_le_bytes()[..], &salt.to_le_bytes(), &first.to_le_bytes()].concat();
    bytes.extend(frame::crc(&bytes).to_le_bytes());
    bytes
}
