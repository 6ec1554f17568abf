//! Copying what has to outlive the sections that go: their live records, and their recent dedup
//! ids.
//!
//! Sealed sections never change, so they are read without the main lock.

use super::plan::{Compaction, within};
use crate::control::Wait;
use crate::error::Result;
use crate::journal::append::append;
use crate::journal::frame::HAS_ID;
use crate::journal::{
    Found, ITEMS, Manifest, Receipt, Records, Role, Section, SectionReader, SectionWriter, roll,
};
use crate::queue::item::Item;
use crate::queue::state::State;
use crate::queue::state::dedup_index::KeptId;
use crate::queue::store::Store;
use crate::sys::{Access, Micros, SECOND};

/// The longest wait for another lock while the GC lock is held.
const NESTED_WAIT: Micros = SECOND;
/// The bytes of dedup ids that are appended in one hold of the main lock.
const IDS_AT_ONCE: u64 = 256 * 1024;

/// The wait to use under the GC lock. It is strict, since the program's code must not run there.
pub fn nested<'a>(wait: &Wait<'a>) -> Wait<'a> {
    wait.strictly(NESTED_WAIT)
}

/// Writes and syncs the compacted section, unless it would be empty, and saves the dedup ids from
/// `ids_since` on. The inner error is the salt of a source that is damaged, or too large to copy.
pub fn copy_live(
    store: &Store,
    manifest: &Manifest,
    compaction: &Compaction,
    ids_since: Micros,
    wait: &Wait<'_>,
) -> Result<std::result::Result<Option<SectionWriter>, u64>> {
    let (dir, journal) = (&store.control().dir, manifest.journal(compaction.id));
    let (is_items, mut writer) = (compaction.id == ITEMS, None);
    for source in &compaction.sources {
        let live = within(&compaction.live, source);
        let file = dir.open(&journal.file_name(source), Access::Read)?;
        let mut file = file.map(|file| SectionReader::new(file, manifest.max_body()));
        if !live.is_empty() {
            let Some(file) = &mut file else { return Ok(Err(source.salt)) };
            let writer = match &mut writer {
                Some(writer) => writer,
                none => {
                    none.insert(SectionWriter::new(dir, store.control().seat, store.compression())?)
                }
            };
            let tags_of = |record: &[u8]| if is_items { Item::tags_of(record) } else { 0 };
            if !writer.copy(file, source, live, compaction.allowance, tags_of)? {
                return Ok(Err(source.salt));
            }
        }
        if is_items && source.tags & HAS_ID != 0 && source.newest > ids_since {
            file.map_or(Ok(()), |file| save_ids(store, file, source, live, ids_since, wait))?;
        }
    }
    let mut writer = writer.filter(|writer| writer.section.count > 0);
    writer.as_mut().map(SectionWriter::finish).transpose()?;
    Ok(Ok(writer))
}

/// Puts on disk, in the journal of ids, the recent ids of the records that are not `live`.
fn save_ids(
    store: &Store,
    mut file: SectionReader,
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
            let kept = store.locked(&nested(wait), |state| append_ids(state, &mut records))?;
            receipt = Some(kept.and(receipt.as_ref()));
            records.clear();
        }
    }
    receipt.map_or(Ok(()), |receipt| store.await_durable(receipt, &nested(wait)))
}

fn append_ids(state: &mut State, records: &mut Records) -> Result<Receipt> {
    let (now, journals) = (state.now(), state.journals_mut());
    let id = match journals.manifest().with_role(&Role::Ids) {
        Some(id) => id,
        None => roll::add_journal(journals, journals.manifest().clone(), Role::Ids, None)?,
    };
    // A new journal or section refits the reserve, taking back what was freed for this compaction.
    // So it may have to be freed again.
    journals.with_spare(|journals| append(journals, id, records, false, now))?;
    Ok(journals.sync_target(id))
}
