//! Copying what must outlast the sections that go: their live records, and their recent dedup ids.

use super::dedup::KeptId;
use super::item::Item;
use super::plan::{Rewrite, within};
use super::state::State;
use super::store::Store;
use crate::control::Wait;
use crate::error::Result;
use crate::journal::frame::HAS_ID;
use crate::journal::{
    Found, ITEMS, Manifest, Receipt, Records, Role, Section, SectionFile, SectionWriter,
};
use crate::sys::{Access, Micros};

const IDS_AT_ONCE: u64 = 256 * 1024;

impl State {
    fn keep_ids(&mut self, records: &mut Records) -> Result<Receipt> {
        let Self { journals, now, .. } = self;
        let id = match journals.manifest.with_role(&Role::Ids) {
            Some(id) => id,
            None => journals.add_journal(journals.manifest.clone(), Role::Ids, None)?,
        };
        // A new journal or section refits the reserve, which takes back what was spent for the copy.
        journals.with_spare(|journals| journals.append(id, records, false, *now))?;
        Ok(journals.promise(id))
    }
}

impl Store {
    /// The inner error is the salt of a source that is damaged, or too large to copy.
    pub(super) fn copy_live(
        &self,
        manifest: &Manifest,
        rewrite: &Rewrite,
        ids_since: Micros,
        wait: &Wait<'_>,
    ) -> Result<std::result::Result<Option<SectionWriter>, u64>> {
        let (dir, journal) = (&self.control.dir, manifest.journal(rewrite.id));
        let (is_items, mut writer) = (rewrite.id == ITEMS, None);
        for source in &rewrite.sources {
            let live = within(&rewrite.live, source, source);
            let file = dir.open(&journal.file_name(source), Access::Read)?;
            let mut file = file.map(|file| SectionFile::new(file, manifest.max_body()));
            if !live.is_empty() {
                let Some(file) = &mut file else { return Ok(Err(source.salt)) };
                let writer = match &mut writer {
                    Some(writer) => writer,
                    none => {
                        none.insert(SectionWriter::new(dir, self.control.seat, self.compression())?)
                    }
                };
                let tags_of = |record: &[u8]| if is_items { Item::tags_of(record) } else { 0 };
                if !writer.copy(file, source, live, rewrite.allowance, tags_of)? {
                    return Ok(Err(source.salt));
                }
            }
            if is_items && source.tags & HAS_ID != 0 && source.newest > ids_since {
                file.map_or(Ok(()), |file| self.save_ids(file, source, live, ids_since, wait))?;
            }
        }
        let mut writer = writer.filter(|writer| writer.section.count > 0);
        writer.as_mut().map(SectionWriter::finish).transpose()?;
        Ok(Ok(writer))
    }

    /// Puts on disk, in the journal of ids, the recent ids of the records that are not `live`.
    fn save_ids(
        &self,
        mut file: SectionFile,
        source: &Section,
        live: &[u64],
        since: Micros,
        wait: &Wait<'_>,
    ) -> Result<()> {
        let (mut from, mut hint) = (source.first, None);
        let (mut records, mut receipt) = (Records::default(), None::<Receipt>);
        while from < source.end {
            from = match file.read(source, from, hint)? {
                Found::Page(page) => {
                    for kept in page.iter_from(from).filter_map(KeptId::of) {
                        if kept.time > since && live.binary_search(&kept.position).is_err() {
                            records.push(&kept.encode(), &[], HAS_ID);
                        }
                    }
                    hint.insert(page.next).position
                }
                Found::Damage(damage) => damage.positions.end.max(from + 1),
                Found::Nothing => source.end,
            };
            if records.byte_length() >= IDS_AT_ONCE || from >= source.end && !records.is_empty() {
                let kept = self.locked(&self.nested(wait), |state| state.keep_ids(&mut records))?;
                receipt = Some(kept.and(receipt.as_ref()));
                records.clear();
            }
        }
        receipt.map_or(Ok(()), |receipt| self.await_durable(receipt, &self.nested(wait)))
    }
}
