//! Writing a section's file in one go: a new one, or a copy of chosen records at their old
//! positions. Neither needs a lock, since no manifest lists the file yet.

use super::frame::{Header, OUT_OF_TIME};
use super::page::Stored;
use super::records::Records;
use super::section::{self, SECTION_HEADER_BYTES, Section, VERSION};
use super::section_reader::{Found, SectionReader};
use crate::control::Seat;
use crate::error::Result;
use crate::sys::{Access, Dir, DirFile};

const FLUSH_BYTES: u64 = 256 * 1024;

/// Writes a section that starts at `first` with the batch `opening`, and syncs it. The caller syncs
/// the directory.
pub fn create_section(
    dir: &Dir,
    prefix: &str,
    first: u64,
    opening: Option<&mut Records>,
) -> Result<Section> {
    let mut section = Section::empty(dir.sys.random(), first, dir.sys.wall());
    let name = section::name(prefix, &section);
    let file = dir.create(&name, Access::Replace)?;
    let written = file.write(&section::header(&section, VERSION), 0).and_then(|()| {
        if let Some(records) = opening {
            let like = Header { first, durable: first, time: section.created, ..Header::default() };
            section.tags = records.stamp(section.salt, SECTION_HEADER_BYTES, like);
            section.newest = section.created;
            section.count = records.count();
            section.end += records.count();
            section.length += records.byte_length();
            file.write(records.bytes(), SECTION_HEADER_BYTES)?;
        }
        file.sync()
    });
    written.map(|()| section).inspect_err(|_| dir.discard(&name))
}

/// A copy under way. Its file has a temporary name, and is deleted on drop unless it is installed.
pub struct SectionWriter {
    dir: Dir,
    name: Option<String>,
    file: DirFile,
    compression: Option<i32>,
    pending: Records,
    pub section: Section,
}

impl SectionWriter {
    pub fn new(dir: &Dir, seat: Seat, compression: Option<i32>) -> Result<Self> {
        let section = Section::empty(dir.sys.random(), 0, dir.sys.wall());
        let name = format!("tmp-{:x}-{:016x}", seat.0, section.salt);
        let (file, pending) = (dir.create(&name, Access::Replace)?, Records::default());
        Ok(Self { dir: dir.clone(), name: Some(name), file, compression, pending, section })
    }

    pub fn length(&self) -> u64 {
        self.section.length + self.pending.byte_length()
    }

    /// Records come in the order of their positions.
    pub fn push(&mut self, record: Stored<'_>, mut tags: u8) -> Result<()> {
        let section = &mut self.section;
        assert!(record.position >= section.end);
        if section.count == 0 {
            section.first = record.position;
        }
        if record.time < section.newest {
            tags |= OUT_OF_TIME;
        }
        section.newest = section.newest.max(record.time);
        section.end = record.position + 1;
        section.count += 1;
        self.pending.push_placed(record.bytes, tags, record.position, record.time);
        if self.pending.byte_length() >= FLUSH_BYTES { self.flush() } else { Ok(()) }
    }

    /// Copies those of the sorted `positions` that `source` has. False if one of them is damaged,
    /// or the file would grow past `allowance`.
    pub fn copy(
        &mut self,
        file: &mut SectionReader,
        source: &Section,
        mut positions: &[u64],
        allowance: u64,
        tags_of: impl Fn(&[u8]) -> u8,
    ) -> Result<bool> {
        let (mut hint, mut is_whole) = (None, true);
        while let Some(&wanted) = positions.first() {
            let end = match file.read(source, wanted, hint)? {
                Found::Page(page) => {
                    for record in page.iter_from(wanted) {
                        if positions.binary_search(&record.position).is_ok() {
                            if self.length() + record.bytes.len() as u64 > allowance {
                                return Ok(false);
                            }
                            self.push(record, tags_of(record.bytes))?;
                        }
                    }
                    hint = Some(page.next);
                    page.next.position
                }
                Found::Damage(damage) => {
                    is_whole = false;
                    damage.positions.end.max(wanted + 1)
                }
                Found::Nothing => break,
            };
            positions = &positions[positions.partition_point(|&position| position < end)..];
        }
        Ok(is_whole)
    }

    fn flush(&mut self) -> Result<()> {
        if let Some(level) = self.compression {
            self.pending = self.pending.compressed(level);
        }
        self.section.tags |= self.pending.stamp_as_placed(self.section.salt, self.section.length);
        self.file.write(self.pending.bytes(), self.section.length)?;
        self.section.length += self.pending.byte_length();
        self.pending.clear();
        Ok(())
    }

    /// Writes the rest and the header, and syncs the file.
    pub fn finish(&mut self) -> Result<()> {
        self.flush()?;
        debug_assert_eq!(
            section::header(&self.section, VERSION).len() as u64,
            SECTION_HEADER_BYTES
        );
        self.file.write(&section::header(&self.section, VERSION), 0)?;
        self.file.sync()
    }

    /// Gives a finished section its real name.
    pub fn install(&mut self, prefix: &str) -> Result<Section> {
        if let Some(name) = &self.name {
            self.dir.rename(name, &section::name(prefix, &self.section))?;
        }
        self.name = None;
        Ok(self.section)
    }
}

impl Drop for SectionWriter {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            self.dir.discard(name);
        }
    }
}
