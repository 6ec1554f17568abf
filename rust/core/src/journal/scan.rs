//! Finding where a journal's newest section really ends. It changes nothing.
//!
//! Unsynced pages reach the disk in any order, so a good frame after a bad one does not show that
//! the bad one was ever complete. Only a durable mark does, from a later frame or from `marks`. A
//! bad frame below the highest mark is damage, and one above it is a torn write.

use std::collections::VecDeque;

use super::frame::{FrameReader, LAST, Place, TAGS};
use super::manifest::{ITEMS, Journal, Manifest};
use super::marks;
use super::section::{MAX_RECORDS, SECTION_HEADER_BYTES, Section};
use crate::error::Result;
use crate::sys::{Dir, DirFile};

pub(super) const SCAN_BYTES: u64 = 256 * 1024;

/// What a scan makes of a newest section.
pub struct ScanResult {
    /// The section, up to the end of what is kept.
    pub section: Section,
    /// The offset of the first frame that no mark proves to be on disk.
    pub unproven: u64,
    pub file_length: u64,
    /// Its last confirmed frames are unreadable, so nothing more may be written to it.
    pub is_damaged: bool,
    /// Something other than zeros follows it.
    pub is_torn: bool,
}

/// Good frames with nothing bad between them.
struct Stretch {
    start: Place,
    /// The end of its last whole batch.
    end: Place,
}

/// Scans the frames of `known` from `from` up to the offset `limit`. `mark` is the highest
/// position that is known to be on disk.
pub fn scan(
    file: Option<&DirFile>,
    known: &Section,
    from: Place,
    limit: u64,
    mut mark: u64,
    max_body: u64,
) -> Result<ScanResult> {
    let mut section = *known;
    let file_length = file.map(DirFile::length).transpose()?.unwrap_or(0);
    let limit = limit.min(file_length);
    let mut frames =
        file.map(|file| FrameReader::new(file, known.salt, limit, max_body, SCAN_BYTES));
    let mut stretches = vec![Stretch { start: from, end: from }];
    let mut above_mark = VecDeque::new();
    let (mut expected, mut offset) = (from, from.offset);
    mark = mark.max(from.position);
    while let Some(frames) = &mut frames
        && let Some((found, header)) = frames.search(offset..limit, |header| {
            (expected.position..known.first + MAX_RECORDS).contains(&header.first)
        })?
    {
        mark = mark.max(header.durable);
        offset = found + header.frame_bytes();
        if frames.body(found, &header)?.is_none() {
            continue;
        }
        let start = Place { position: header.first, offset: found };
        if start != expected {
            stretches.push(Stretch { start, end: start });
        }
        expected = start.after(&header);
        if header.flags & LAST != 0 {
            stretches.last_mut().expect("it starts with one").end = expected;
        }
        section.newest = section.newest.max(header.time);
        section.tags |= header.flags & TAGS;
        above_mark.push_back(start);
        while above_mark.front().is_some_and(|frame| frame.position < mark) {
            above_mark.pop_front();
        }
    }

    // The section ends with the last stretch that starts at or below the mark. If that falls short
    // of the mark, confirmed frames are unreadable. They stay, so that readers report them.
    let kept = stretches.partition_point(|stretch| stretch.start.position <= mark);
    let mut end = stretches[kept - 1].end;
    let is_damaged = end.position < mark || file_length < end.offset;
    if is_damaged {
        let offset = stretches.get(kept).map_or(limit, |unconfirmed| unconfirmed.start.offset);
        end = Place { position: mark, offset: offset.max(end.offset) };
    }
    let mut is_torn = false;
    let mut offset = end.offset;
    while let Some(frames) = frames.as_mut().filter(|_| offset < limit && !is_torn) {
        let bytes = frames.bytes(offset..offset + 1)?;
        is_torn = bytes.iter().any(|&byte| byte != 0);
        offset += bytes.len().max(1) as u64;
    }
    (section.end, section.length) = (end.position, end.offset);
    section.count = section.end - section.first;
    let unproven = above_mark.iter().find(|frame| frame.position >= mark);
    let unproven = unproven.map_or(end.offset, |frame| frame.offset.min(end.offset));
    Ok(ScanResult { section, unproven, file_length, is_damaged, is_torn })
}

/// Scans a journal's newest section with no help from `control`. Changes nothing.
pub fn examine(
    dir: &Dir,
    manifest: &Manifest,
    journal: &Journal,
    file: Option<&DirFile>,
) -> Result<ScanResult> {
    let known = journal.newest();
    let mut mark = marks::read(dir, journal)?;
    let is_gone = file.map(DirFile::length).transpose()?.unwrap_or(0) < SECTION_HEADER_BYTES;
    if is_gone && journal.id == ITEMS && manifest.ceiling > known.end {
        // The queue was not closed, so the missing file may have held messages. Assuming one
        // makes the loss show as damage.
        mark = mark.max(known.first + 1);
    }
    let from = Place { position: known.end, offset: known.length };
    scan(file, known, from, u64::MAX, mark, manifest.max_body())
}
