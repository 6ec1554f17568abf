//! An event between processes, named by a path, for the layers above the queue.
//!
//! The file is mapped, and holds one event count to sleep on and a counter for each key. A notifier
//! raises its keys' counters and then notifies the event count; a waiter compares the counters with
//! those that it saw last. Nothing is locked, so a stopped or dead process holds nobody up.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::{EventCount, Wait, WaitOptions};
use crate::error::{Error, Result};
use crate::sys::{Access, Dir, Memory, Micros, PerProcess, Real, unpoisoned};

/// The event count has a cache line of its own.
const FIRST_COUNTER: usize = 8;
const WORDS: usize = 2048;

pub struct SharedEvent {
    path: PathBuf,
    mapping: PerProcess<Mapping>,
}

struct Mapping {
    /// Dropped before `dir`, which it needs.
    memory: Memory,
    dir: Dir,
    seen: Mutex<Vec<u64>>,
}

impl Mapping {
    fn open(path: &Path) -> Result<Self> {
        let (Some(folder), Some(name)) = (path.parent(), path.file_name().and_then(|n| n.to_str()))
        else {
            return Err(Error::Invalid(format!("{} names no file", path.display())));
        };
        let dir = Dir::new(Arc::new(Real::open(folder, false)?));
        // A touch beyond the file's end would be SIGBUS.
        let file = dir.create(name, Access::Write)?;
        file.zero(file.length()?..SharedEvent::BYTES)?;
        let memory = dir.map(name, WORDS)?;
        let seen = Self::counters(&memory).iter().map(|counter| counter.load(SeqCst)).collect();
        Ok(Self { memory, dir, seen: Mutex::new(seen) })
    }

    fn counters(memory: &Memory) -> &[AtomicU64; SharedEvent::KEYS] {
        memory.words(FIRST_COUNTER)
    }

    fn counter(&self, key: u64) -> &AtomicU64 {
        &Self::counters(&self.memory)[(key % SharedEvent::KEYS as u64) as usize]
    }

    fn event(&self) -> EventCount<'_> {
        EventCount::new(self.memory.half_word(0), &*self.dir.sys)
    }

    fn changed_keys(&self) -> Vec<u64> {
        let mut seen = unpoisoned(&self.seen);
        let counters = Self::counters(&self.memory).iter().map(|counter| counter.load(SeqCst));
        (0..)
            .zip(counters.zip(seen.iter_mut()))
            .filter_map(|(key, (now, seen))| (std::mem::replace(seen, now) != now).then_some(key))
            .collect()
    }
}

impl SharedEvent {
    /// Keys that are equal modulo this share a counter, which costs only a needless wake-up.
    pub const KEYS: usize = WORDS - FIRST_COUNTER;
    pub const BYTES: u64 = WORDS as u64 * 8;

    /// Maps the existing file `path`. A forked child maps it again at first use.
    pub fn open(path: PathBuf) -> Result<Self> {
        let event = Self { path, mapping: PerProcess::new() };
        event.mapping()?;
        Ok(event)
    }

    fn mapping(&self) -> Result<&Mapping> {
        self.mapping.get_or_try(|| Mapping::open(&self.path))
    }

    pub fn notify(&self, keys: &[u64]) -> Result<()> {
        let mapping = self.mapping()?;
        for &key in keys {
            mapping.counter(key).fetch_add(1, SeqCst);
        }
        mapping.event().notify();
        Ok(())
    }

    /// A number that changes whenever `key` is notified.
    pub fn count(&self, key: u64) -> Result<u64> {
        Ok(self.mapping()?.counter(key).load(SeqCst))
    }

    /// The keys, modulo `KEYS`, that were notified since the last call. Empty at the timeout.
    pub fn wait(&self, wait_options: WaitOptions<'_>) -> Result<Vec<u64>> {
        let mapping = self.mapping()?;
        let changed = Wait::new(&*mapping.dir.sys, wait_options)
            .retry_on(mapping.event(), || {
                Ok(Some(mapping.changed_keys()).filter(|keys| !keys.is_empty()).ok_or(Micros::MAX))
            })?;
        Ok(changed.unwrap_or_default())
    }
}
