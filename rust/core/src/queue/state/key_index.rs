//! The untouched messages of each key, for taking a message ahead of the cursor.
//!
//! A key's messages must join its line in order. So before one that has a key is taken early, the
//! earlier ones of that key are found here. It is built only as far as that needs.

use std::collections::HashMap;

use super::lookup::{STEP, Sources};
use crate::error::Result;
use crate::ledger::KeyHash;
use crate::queue::index::{Chunk, Covered, Wanted};
use crate::selection::Runs;
use crate::shrink::Shrink;

#[derive(Default)]
pub struct KeyIndex {
    /// It may still list positions that have been touched since.
    keys: HashMap<KeyHash, Runs>,
    known_to: u64,
    /// How many more runs may be added before the touched ones are removed.
    until_prune: u64,
}

impl KeyIndex {
    /// Whether it knows of messages, and all of them are below `cursor`.
    pub fn is_spent(&self, cursor: u64) -> bool {
        (1..=cursor).contains(&self.known_to)
    }

    /// Learns of the untouched messages below `end`. False if there is more to do.
    pub fn catch_up(&mut self, sources: &mut Sources<'_>, end: u64) -> Result<bool> {
        let Sources { ledger, journals, catalog, .. } = sources;
        // An entry whose message a power cut took may lie beyond all that is stored.
        let (from, end) = (ledger.next_untouched(self.known_to), end.min(journals.committed()));
        if from >= end {
            return Ok(true);
        }
        catalog.catch_up(journals)?;
        let (keys, known_to) = match catalog.cover(journals, from) {
            Covered::By(at, summary) => {
                let positions = from..summary.positions.end;
                let Some(keys) = catalog.keys(journals, at, &positions)? else { return Ok(false) };
                (keys, positions.end)
            }
            Covered::Until(covered) => {
                // Some more than is needed, since the next call will want them.
                let end = end.saturating_add(STEP).min(covered).min(journals.committed());
                let mut chunk = Chunk::new(journals, from, Wanted::Keys);
                chunk.read(journals, end)?;
                let known_to = chunk.summary.positions.end;
                (chunk.into_keys(), known_to)
            }
        };
        self.known_to = known_to;
        for (key, runs) in keys {
            let added = self.keys.entry(key).or_default().append_untouched(runs, ledger);
            self.until_prune = self.until_prune.saturating_sub(added);
        }
        if self.until_prune == 0 {
            self.keys.retain(|_, runs| runs.first_untouched(ledger).is_some());
            self.keys.shrink();
            self.until_prune = STEP + 2 * self.keys.len() as u64;
        }
        Ok(known_to >= end)
    }

    /// The key's untouched messages, as far as `catch_up` has come.
    pub fn of(&mut self, key: KeyHash) -> Option<&mut Runs> {
        self.keys.get_mut(&key)
    }
}
