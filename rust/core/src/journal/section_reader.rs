//! Reading records out of one section's file.
//!
//! There is no stored index: a position or a time is found by binary search over the file's bytes.
//! Only verified frames are returned, and damage is reported with the positions that it hides.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::frame::{
    FRAME_BYTES, FrameReader, HEADER_BYTES, Header, OUT_OF_TIME, Place, SMALL_FRAME_BYTES,
};
use super::page::Page;
use super::section::Section;
use crate::error::{Damage, Result};
use crate::sys::{DirFile, Micros};

/// One read fetches this much, so that small frames share a system call.
const PAGE_BYTES: u64 = 64 * 1024;
/// The same when one record is wanted, and its neighbours are not.
const SMALL_PAGE_BYTES: u64 = (SMALL_FRAME_BYTES + 2 * HEADER_BYTES) as u64;
/// A binary search reads this much at each step, and stops when as little is left.
const PROBE_BYTES: u64 = FRAME_BYTES as u64 + 2 * HEADER_BYTES as u64;

/// What lies at or after a position.
pub enum Found {
    Page(Arc<Page>),
    Damage(Damage),
    Nothing,
}

pub struct SectionReader {
    pub file: DirFile,
    max_body: u64,
    /// Positions to offsets, learned while reading, at most one to a frame's worth of bytes.
    index: BTreeMap<u64, u64>,
    /// For a section with gaps, the positions that it has.
    runs: Option<Vec<Range<u64>>>,
}

impl SectionReader {
    pub fn new(file: DirFile, max_body: u64) -> Self {
        Self { file, max_body, index: BTreeMap::new(), runs: None }
    }

    fn frames(&self, section: &Section, read_ahead: u64) -> FrameReader<'_> {
        FrameReader::new(&self.file, section.salt, section.length, self.max_body, read_ahead)
    }

    fn known_before(&self, section: &Section, position: u64) -> Place {
        let known = self.index.range(..=position).next_back();
        known.map_or(section.start(), |(&position, &offset)| Place { position, offset })
    }

    fn learn(&mut self, section: &Section, place: Place, spacing: usize) {
        if place.offset >= self.known_before(section, place.position).offset + spacing as u64 {
            self.index.insert(place.position, place.offset);
        }
    }

    /// Binary search between `low` and the offset `high`, for a frame near the last `early` one.
    fn bisect(
        &mut self,
        section: &Section,
        mut low: Place,
        mut high: u64,
        early: impl Fn(&Header) -> bool,
    ) -> Result<Place> {
        while high.saturating_sub(low.offset) > 2 * PROBE_BYTES {
            let middle = low.offset + (high - low.offset) / 2;
            let fits = |header: &Header| section.spans(header, low.position);
            match self.frames(section, PROBE_BYTES).search(middle..high, fits)? {
                Some((offset, header)) if early(&header) => {
                    low = Place { position: header.first, offset };
                    self.learn(section, low, FRAME_BYTES);
                }
                _ => high = middle,
            }
        }
        Ok(low)
    }

    /// A frame's start, at or shortly before `position`. `hint` is another that is not after it.
    pub fn locate(
        &mut self,
        section: &Section,
        position: u64,
        hint: Option<Place>,
    ) -> Result<Place> {
        if let Some(exact) = hint.filter(|hint| hint.position == position) {
            return Ok(exact);
        }
        let low = self.known_before(section, position).max(hint.unwrap_or_default());
        if low.position >= position {
            return Ok(low);
        }
        let known_after = self.index.range(position + 1..).next();
        let high = known_after.map_or(section.length, |(_, &offset)| offset);
        self.bisect(section, low, high, |header| header.first <= position)
    }

    /// The first position that was stored at `time` or later, or else where the sound frames end.
    pub fn locate_time(&mut self, section: &Section, time: Micros) -> Result<u64> {
        let mut at = section.start();
        if section.tags & OUT_OF_TIME == 0 {
            at = self.bisect(section, at, section.length, |header| header.time < time)?;
        }
        let mut frames = self.frames(section, PAGE_BYTES);
        while let Some((offset, header)) =
            frames.search(at.offset..section.length, |h| section.spans(h, at.position))?
        {
            if header.time >= time {
                // If damage comes just before this frame, the answer may lie in it. Its start is
                // returned, so that no message is skipped.
                return Ok(if offset == at.offset { header.first } else { at.position });
            }
            at = Place { offset, ..at }.after(&header);
        }
        Ok(at.position)
    }

    /// The page that has `position`, or else the next stored one. `hint` is as for `locate`.
    pub fn read(&mut self, section: &Section, position: u64, hint: Option<Place>) -> Result<Found> {
        let at = self.locate(section, position, hint)?;
        let found = self.page(section, at, position, PAGE_BYTES, |_| {})?;
        if let Found::Page(page) = &found {
            self.learn(section, page.next, FRAME_BYTES);
        }
        Ok(found)
    }

    /// As `read`, but with few records after `position`. It remembers where the frames that it
    /// passes start, so that a later read of one of them takes one system call.
    pub fn read_little(&mut self, section: &Section, position: u64) -> Result<Found> {
        let (at, mut passed) = (self.locate(section, position, None)?, Vec::new());
        let found = self.page(section, at, position, SMALL_PAGE_BYTES, |next| passed.push(next))?;
        passed.into_iter().for_each(|place| self.learn(section, place, SMALL_FRAME_BYTES / 2));
        Ok(found)
    }

    /// As `read_little`, for a caller that steps over large records. It goes from the frame `at` by
    /// the headers, and so reads none of the bodies between.
    pub fn read_over(&self, section: &Section, position: u64, at: Place) -> Result<Found> {
        self.page(section, at, position, SMALL_PAGE_BYTES, |_| {})
    }

    /// Walks from the frame `at` to the one that has `wanted`, and makes a page of that frame and
    /// of the following ones that the same read of `bytes` has fetched. Damage after the first frame
    /// only ends the page, and the next call reports it. `passed` gets the end of each frame before.
    fn page(
        &self,
        section: &Section,
        mut at: Place,
        wanted: u64,
        bytes: u64,
        mut passed: impl FnMut(Place),
    ) -> Result<Found> {
        let mut frames = self.frames(section, bytes);
        let mut page = Page::default();
        let damage = |offset, positions| {
            let (file, reason) = (self.file.path().to_owned(), "a frame is cut short or corrupt");
            Ok(Found::Damage(Damage { file, offset: Some(offset), positions, reason }))
        };
        while at.offset < section.length && (page.byte_length() as u64) < bytes {
            if !page.is_empty() && !frames.has(at.offset..at.offset + HEADER_BYTES as u64) {
                break;
            }
            let fits = |header: &Header| section.spans(header, at.position);
            let Some(header) = frames.header(at.offset)?.filter(fits) else {
                if !page.is_empty() {
                    break;
                }
                // A bad header hides all positions up to the next good one.
                let next = frames.search(at.offset + 1..section.length, fits)?.map_or(
                    Place { position: section.end, offset: section.length },
                    |(offset, header)| Place { position: header.first, offset },
                );
                if next.position > wanted {
                    return damage(at.offset, at.position..next.position);
                }
                at = next;
                continue;
            };
            let next = at.after(&header);
            if next.position > wanted {
                if page.is_empty() {
                    page.from = wanted.min(header.first);
                    page.reserve((section.length - at.offset).min(bytes) as usize);
                } else if !frames.has(at.offset..next.offset) {
                    break;
                }
                let body = frames.body(at.offset, &header)?;
                match body.is_some_and(|body| page.add(&header, body, self.max_body)) {
                    true => {}
                    false if page.is_empty() => return damage(at.offset, header.positions()),
                    false => break,
                }
            } else {
                passed(next);
            }
            at = next;
        }
        page.next = at;
        match page.is_empty() {
            false => Ok(Found::Page(Arc::new(page))),
            true if wanted < section.end => damage(at.offset, at.position..section.end),
            true => Ok(Found::Nothing),
        }
    }

    /// The unbroken runs of positions that the section has. They are scanned once, and then cached.
    pub fn runs(&mut self, section: &Section) -> Result<&[Range<u64>]> {
        if self.runs.is_none() {
            let mut runs: Vec<Range<u64>> = Vec::new();
            let mut frames = self.frames(section, PAGE_BYTES);
            let mut at = section.start();
            while let Some((offset, header)) =
                frames.search(at.offset..section.length, |h| section.spans(h, at.position))?
            {
                match runs.last_mut() {
                    Some(last) if last.end == header.first => last.end = header.positions().end,
                    _ => runs.push(header.positions()),
                }
                at = Place { offset, ..at }.after(&header);
            }
            self.runs = Some(runs);
        }
        Ok(self.runs.as_deref().unwrap_or_default())
    }
}
