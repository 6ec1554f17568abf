//! Finding records, and counting them. Positions have gaps, so nothing here subtracts two of them
//! unless it knows that the section has none.

use std::ops::Range;

use super::{Found, ITEMS, JournalId, Journals, Limits, Place, Section};
use crate::error::Result;
use crate::sys::Micros;

impl Journals {
    /// What is stored at `position`, or next after it. It may not be committed yet.
    pub fn read(&mut self, id: JournalId, position: u64) -> Result<Found> {
        let Some(section) = self.sections_from(id, position).next() else {
            return Ok(Found::Nothing);
        };
        let position = position.max(section.first);
        let near = self.cache.at_or_before(section.salt, position);
        if let Some(page) = near.filter(|page| position < page.next.position) {
            return Ok(Found::Page(page.clone()));
        }
        let found = self.read_past_cache(id, &section, position, near.map(|page| page.next))?;
        if let Found::Page(page) = &found {
            self.cache.insert(section.salt, page);
        }
        Ok(found)
    }

    /// For what is read once. `hint` is a frame's start, at or before `position`.
    pub fn read_past_cache(
        &mut self,
        id: JournalId,
        section: &Section,
        position: u64,
        hint: Option<Place>,
    ) -> Result<Found> {
        match self.file(id, section)? {
            Some(file) => file.read(section, position, hint),
            None => Ok(Found::Damage(self.missing(id, section))),
        }
    }

    /// The unbroken runs of stored positions in `section` that overlap `range`, cut to it.
    fn runs(
        &mut self,
        id: JournalId,
        section: &Section,
        range: Range<u64>,
        mut visit: impl FnMut(Range<u64>) -> bool,
    ) -> Result<()> {
        // Of a missing section with gaps, only the count is known.
        let assumed = section.first..section.first + section.count;
        let file = if section.is_dense() { None } else { self.file(id, section)? };
        let runs = match file {
            Some(file) => file.runs(section)?,
            None => std::slice::from_ref(&assumed),
        };
        for run in &runs[runs.partition_point(|run| run.end <= range.start)..] {
            if run.start >= range.end || !visit(run.start.max(range.start)..run.end.min(range.end))
            {
                break;
            }
        }
        Ok(())
    }

    /// How many records are stored in `range`.
    pub fn count(&mut self, id: JournalId, range: Range<u64>) -> Result<u64> {
        let (mut count, mut from) = (0, range.start);
        while from < range.end {
            let Some(section) = self.sections_from(id, from).next() else { break };
            if from <= section.first && section.end <= range.end {
                count += section.count;
            } else {
                self.runs(id, &section, from..range.end, |run| {
                    count += run.end - run.start;
                    true
                })?;
            }
            from = section.end;
        }
        Ok(count)
    }

    /// The first unbroken run of stored positions from `from` on.
    pub fn run_from(&mut self, id: JournalId, mut from: u64) -> Result<Option<Range<u64>>> {
        loop {
            let Some(section) = self.sections_from(id, from).next() else { return Ok(None) };
            let mut first = None;
            self.runs(id, &section, from..u64::MAX, |run| {
                first = Some(run);
                false
            })?;
            if first.is_some() {
                return Ok(first);
            }
            from = section.end;
        }
    }

    pub fn is_stored(&mut self, id: JournalId, position: u64) -> Result<bool> {
        Ok(self.run_from(id, position)?.is_some_and(|run| run.start == position))
    }

    /// The position that has `skipped` stored records before it.
    fn locate_nth(&mut self, id: JournalId, mut skipped: u64) -> Result<Option<u64>> {
        let holder = self.sections_from(id, 0).find(|section| {
            let holds = skipped < section.count;
            skipped -= if holds { 0 } else { section.count };
            holds
        });
        let Some(section) = holder else { return Ok(None) };
        let mut found = section.end;
        self.runs(id, &section, 0..u64::MAX, |run| {
            found = run.end.min(run.start + skipped);
            skipped -= found - run.start;
            found == run.end
        })?;
        Ok(Some(found))
    }

    /// Where the newest `count` items start.
    pub fn locate_last(&mut self, count: u64) -> Result<u64> {
        let stored: u64 = self.sections_from(ITEMS, 0).map(|section| section.count).sum();
        let found = self.locate_nth(ITEMS, stored.saturating_sub(count))?;
        Ok(found.unwrap_or(self.tail(ITEMS).resume))
    }

    /// The items below this position are gone, though their files may have yet to follow.
    pub fn head(&mut self) -> Result<u64> {
        let Limits { keep_items, floor, .. } = self.limits;
        Ok(if keep_items == 0 { floor } else { floor.max(self.locate_last(keep_items)?) })
    }

    /// The first position that was stored at `time` or later.
    pub fn locate_time(&mut self, id: JournalId, time: Micros) -> Result<Option<u64>> {
        let mut from = 0;
        loop {
            let Some(section) = self.sections_from(id, from).find(|it| it.newest >= time) else {
                return Ok(None);
            };
            let file = self.file(id, &section)?;
            from = file.map_or(Ok(section.first), |file| file.locate_time(&section, time))?;
            // A section's `newest` may be that of a frame that was cut off.
            if from < section.end {
                return Ok(Some(from));
            }
        }
    }

    /// Where a search for records with `tag` goes on, from `position` on.
    pub fn next_tagged(&self, id: JournalId, position: u64, tag: u8, since: Micros) -> Option<u64> {
        let mut sections = self.sections_from(id, position);
        let section =
            sections.find(|section| section.tags & tag != 0 && section.newest >= since)?;
        Some(position.max(section.first))
    }
}
