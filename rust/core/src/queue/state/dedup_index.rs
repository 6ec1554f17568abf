//! The dedup ids that are inside their window, and the position of each one's message.
//!
//! An id is stored in its message's record. Before garbage collection deletes that record, it
//! copies the id to the journal of ids. Each process builds this index by scanning both.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::lookup::STEP;
use crate::error::Result;
use crate::journal::frame::HAS_ID;
use crate::journal::{Found, ITEMS, JournalId, Journals, Role, Stored};
use crate::notices;
use crate::queue::item::Item;
use crate::sys::Micros;

/// A record of the journal of ids.
#[derive(Serialize, Deserialize)]
pub struct KeptId<'a> {
    pub position: u64,
    pub time: Micros,
    pub id: &'a str,
}

impl<'a> KeptId<'a> {
    pub fn of(record: Stored<'a>) -> Option<Self> {
        let id = Item::parse(record.bytes)?.dedup_id?;
        Some(Self { position: record.position, time: record.time, id })
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a vector grows")
    }
}

#[derive(Default)]
pub struct DedupIndex {
    /// Each id's position and time. The hasher resists collisions, because callers choose the ids.
    known: HashMap<Box<str>, (u64, Micros)>,
    /// The size at which expired ids are next removed.
    purge_at: usize,
    /// The window and the items' `Slot::failures` when `known` was built. If either changes it is
    /// built again, since a recovery may have cut originals off.
    basis: (Micros, u64),
    /// How far the items and the journal of ids have been scanned.
    items_read: u64,
    kept_read: Option<(JournalId, u64)>,
}

impl DedupIndex {
    pub fn original(&self, id: &str, now: Micros) -> Option<u64> {
        let &(position, time) = self.known.get(id)?;
        (time > now - self.basis.0).then_some(position)
    }

    /// Learns what any process has stored since the last call. False if there is more to do.
    pub fn catch_up(&mut self, journals: &mut Journals, now: Micros) -> Result<bool> {
        let basis = (journals.limits().dedup_window, journals.failures(ITEMS));
        if basis != self.basis {
            *self = Self { basis, ..Self::default() };
        }
        let since = now - basis.0;
        if self.known.len() >= self.purge_at {
            self.known.retain(|_, &mut (_, time)| time > since);
            self.purge_at = (2 * self.known.len()).max(1024);
        }
        if let Some(id) = journals.manifest().with_role(&Role::Ids) {
            let from = self.kept_read.filter(|read| read.0 == id).map_or(0, |read| read.1);
            let (read, is_done) = self.read(journals, id, from, since)?;
            self.kept_read = Some((id, read));
            if !is_done {
                return Ok(false);
            }
        }
        let is_done;
        (self.items_read, is_done) = self.read(journals, ITEMS, self.items_read, since)?;
        Ok(is_done)
    }

    /// Scans `journal` from `position`. Returns how far it got, and whether that is the end.
    fn read(
        &mut self,
        journals: &mut Journals,
        journal: JournalId,
        mut position: u64,
        since: Micros,
    ) -> Result<(u64, bool)> {
        let mut work = 0;
        while let Some(from) = journals.next_tagged(journal, position, HAS_ID, since) {
            if work > 4 * STEP {
                return Ok((from, false));
            }
            position = match journals.read(journal, from)? {
                Found::Page(page) => {
                    for record in page.iter_from(from) {
                        let kept = match journal {
                            ITEMS => KeptId::of(record),
                            _ => postcard::from_bytes(record.bytes).ok(),
                        };
                        kept.filter(|kept| kept.time > since).inspect(|kept| self.learn(kept));
                    }
                    work += page.len() as u64;
                    page.next.position
                }
                Found::Damage(damage) => {
                    let file = damage.file.display();
                    notices::post(format!(
                        "{file} is damaged, so a repeated dedup_id may be stored again"
                    ));
                    damage.positions.end.max(from + 1)
                }
                Found::Nothing => break,
            };
        }
        Ok((journals.tail(journal).next, true))
    }

    fn learn(&mut self, kept: &KeptId<'_>) {
        let seen = (kept.position, kept.time);
        match self.known.get_mut(kept.id) {
            Some(known) => *known = seen.max(*known),
            None => _ = self.known.insert(kept.id.into(), seen),
        }
    }
}
