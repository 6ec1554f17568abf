//! A directory on a disk that keeps only what it was told to sync, and whatever else it pleases.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;

const BLOCK: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Clean,
    Dirty,
    /// Called clean after a failed sync, and never written.
    Stale,
}

#[derive(Default)]
pub struct Inode {
    /// What processes read.
    pub cache: Vec<u8>,
    platter: Vec<u8>,
    /// The zeros with which a mapping on Windows has lengthened it. They are only counted.
    pub padding: usize,
    pages: Vec<Page>,
    page_bytes: usize,
    /// The blocks that were allocated, and have not been written.
    unwritten: BTreeSet<usize>,
    /// Whether it is written over in place even on a disk that copies on write.
    pub is_never_copied: bool,
    pub descriptors: usize,
    /// Each descriptor hears once of a sync that failed while it was open.
    pub failed_syncs: u32,
    /// The first block, once it has been mapped.
    words: Option<Arc<[AtomicU64]>>,
}

impl Inode {
    fn used(&self) -> usize {
        (self.cache.len() + self.padding).next_multiple_of(BLOCK)
    }

    pub fn pad_to(&mut self, length: usize) {
        self.padding = length.next_multiple_of(BLOCK) - self.cache.len();
    }

    fn soil(&mut self, bytes: Range<usize>) {
        let pages = bytes.start / self.page_bytes..bytes.end.div_ceil(self.page_bytes);
        self.pages.resize(self.pages.len().max(pages.end), Page::Clean);
        self.pages[pages].fill(Page::Dirty);
    }

    pub fn map(&mut self) -> Arc<[AtomicU64]> {
        let words = self.cache[..BLOCK].as_chunks().0.iter();
        let words = words.map(|word| AtomicU64::new(u64::from_ne_bytes(*word)));
        self.words.get_or_insert_with(|| words.collect()).clone()
    }

    fn take_in_mapping(&mut self) {
        for (word, bytes) in self.words.iter().flat_map(|w| w.iter()).zip(self.cache.chunks_mut(8))
        {
            bytes.copy_from_slice(&word.load(Relaxed).to_ne_bytes());
        }
    }

    pub fn read(&mut self, buffer: &mut [u8], offset: usize) -> usize {
        self.take_in_mapping();
        let bytes = self.cache.get(offset..).unwrap_or_default();
        let count = bytes.len().min(buffer.len());
        buffer[..count].copy_from_slice(&bytes[..count]);
        count
    }

    pub fn write(&mut self, bytes: &[u8], offset: usize) {
        if self.padding > 0 && offset >= self.cache.len() {
            return;
        }
        self.take_in_mapping();
        let end = offset + bytes.len();
        self.cache.resize(self.cache.len().max(end), 0);
        self.cache[offset..end].copy_from_slice(bytes);
        self.soil(offset..end);
        (offset / BLOCK..end.div_ceil(BLOCK)).for_each(|block| _ = self.unwritten.remove(&block));
        for (word, bytes) in self.words.iter().flat_map(|w| w.iter()).zip(self.cache.as_chunks().0)
        {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
    }

    pub fn resize(&mut self, length: usize) {
        if length < self.cache.len() {
            self.soil(length..self.cache.len());
            self.unwritten.split_off(&length.div_ceil(BLOCK));
        }
        self.cache.resize(length, 0);
        self.padding = 0;
    }

    pub fn allocate(&mut self, length: usize) {
        self.unwritten.extend(self.used() / BLOCK..length.div_ceil(BLOCK));
        self.resize(length.max(self.cache.len()));
    }

    /// Puts the first `count` bytes of a page on the platter.
    fn write_back(&mut self, page: usize, count: usize) {
        let start = page * self.page_bytes;
        let new = self.cache.get(start..self.cache.len().min(start + count)).unwrap_or_default();
        if !new.is_empty() {
            self.platter.resize(self.platter.len().max(start + new.len()), 0);
            self.platter[start..start + new.len()].copy_from_slice(new);
        }
        let cut_off = start + new.len()..self.platter.len().min(start + count);
        self.platter.get_mut(cut_off).unwrap_or_default().fill(0);
    }

    fn each(&mut self, state: Page, mut change: impl FnMut(&mut Self, usize) -> Page) {
        for page in 0..self.pages.len() {
            if self.pages[page] == state {
                self.pages[page] = change(self, page);
            }
        }
    }

    pub fn sync(&mut self) {
        self.each(Page::Dirty, |inode, page| {
            inode.write_back(page, inode.page_bytes);
            Page::Clean
        });
        self.platter.resize(self.cache.len(), 0);
    }

    /// As Linux does it: no later sync writes the pages that this one missed.
    pub fn fail_to_sync(&mut self, rng: &mut Rng) {
        self.failed_syncs += 1;
        self.write_some_back(rng);
        self.each(Page::Dirty, |inode, page| match page * inode.page_bytes < inode.cache.len() {
            true => Page::Stale,
            false => Page::Dirty,
        });
    }

    fn write_some_back(&mut self, rng: &mut Rng) {
        self.each(Page::Dirty, |inode, page| {
            if rng.bool() {
                return Page::Dirty;
            }
            inode.write_back(page, inode.page_bytes);
            Page::Clean
        });
    }

    /// Whether any page was evicted that had never been written.
    pub fn evict(&mut self) -> bool {
        let mut has_forgotten = false;
        self.each(Page::Stale, |inode, page| {
            let start = page * inode.page_bytes;
            for at in start..inode.cache.len().min(start + inode.page_bytes) {
                inode.cache[at] = inode.platter.get(at).copied().unwrap_or(0);
            }
            has_forgotten = true;
            Page::Clean
        });
        has_forgotten
    }

    fn cut_power(&mut self, rng: &mut Rng) {
        let (old, new) = (self.platter.len(), self.cache.len());
        let luck = [0, 50, 90, 100][rng.usize(..4)];
        self.each(Page::Dirty, |inode, page| {
            if rng.u8(..100) < luck {
                let torn = rng.usize(..inode.page_bytes);
                inode.write_back(page, if rng.u8(..8) == 0 { torn } else { inode.page_bytes });
            }
            Page::Clean
        });
        let length = [old, new, new, rng.usize(old.min(new)..=old.max(new))][rng.usize(..4)];
        self.platter.resize(length, 0);
        if length < new {
            self.padding = 0;
        }
        self.unwritten.split_off(&length.div_ceil(BLOCK));
        self.cache.clone_from(&self.platter);
        (self.pages, self.words) = Default::default();
    }
}

/// One change to the directory. It reaches the disk whole or not at all, and in any order.
struct Relink {
    inode: usize,
    from: Option<String>,
    to: Option<String>,
}

impl Relink {
    fn apply(&self, names: &mut BTreeMap<String, usize>) {
        if let Some(from) = self.from.as_ref().filter(|&from| names.get(from) == Some(&self.inode))
        {
            names.remove(from);
        }
        names.extend(self.to.clone().map(|to| (to, self.inode)));
    }
}

#[derive(Default)]
pub struct Disk {
    pub inodes: Vec<Inode>,
    pub names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    unsynced: Vec<Relink>,
    /// Whether the directory's own name is on disk.
    pub is_rooted: bool,
    pub page_bytes: usize,
    /// None has room for anything.
    pub capacity: Option<usize>,
    /// As on btrfs, a block that has been written is written again elsewhere, and then freed.
    pub copies_on_write: bool,
    /// Bytes that were written and read back have since turned into older ones.
    pub has_forgotten: bool,
}

impl Disk {
    pub fn create(&mut self, name: &str) -> usize {
        self.inodes.push(Inode { page_bytes: self.page_bytes, ..Inode::default() });
        self.relink(self.inodes.len() - 1, None, Some(name));
        self.inodes.len() - 1
    }

    pub fn relink(&mut self, inode: usize, from: Option<&str>, to: Option<&str>) {
        let relink = Relink { inode, from: from.map(Into::into), to: to.map(Into::into) };
        relink.apply(&mut self.names);
        self.unsynced.push(relink);
    }

    pub fn sync_names(&mut self) {
        self.unsynced.drain(..).for_each(|relink| relink.apply(&mut self.synced_names));
    }

    /// Without the padding of `control`, which `max_bytes` does not cover.
    pub fn used(&self) -> usize {
        self.names.values().map(|&at| self.inodes[at].used() - self.inodes[at].padding).sum()
    }

    pub fn used_by(&self, name: &str) -> usize {
        self.names.get(name).map_or(0, |&at| self.inodes[at].used() - self.inodes[at].padding)
    }

    /// What is not free. A file that was deleted keeps its space for as long as it is open.
    pub fn taken(&self) -> usize {
        let open = self.inodes.iter().enumerate().filter(|(_, inode)| inode.descriptors > 0);
        let deleted = open.filter(|(at, _)| !self.names.values().any(|named| named == at));
        let named = self.names.values().map(|&at| &self.inodes[at]);
        named.chain(deleted.map(|(_, inode)| inode)).map(Inode::used).sum()
    }

    pub fn free(&self) -> usize {
        self.capacity.map_or(usize::MAX, |capacity| capacity.saturating_sub(self.taken()))
    }

    /// The greatest length that there is room for.
    pub fn room_for(&self, inode: usize) -> usize {
        self.inodes[inode].used().saturating_add(self.free())
    }

    /// How many of `count` bytes there is room for at `offset`.
    pub fn room_to_write(&self, inode: usize, offset: usize, count: usize) -> usize {
        let (mut end, inode) = (self.room_for(inode), &self.inodes[inode]);
        if self.copies_on_write && !inode.is_never_copied && end < inode.used() + BLOCK {
            let written = (offset / BLOCK..).find(|block| !inode.unwritten.contains(block));
            end = BLOCK * written.expect("a file has an end");
        }
        end.saturating_sub(offset).min(count)
    }

    /// A cut within a block writes zeros over the rest of it.
    pub fn has_room_to_cut(&self, inode: usize, length: usize) -> bool {
        let writes = !length.is_multiple_of(BLOCK) && length < self.inodes[inode].cache.len();
        !writes || self.room_to_write(inode, length, 1) > 0
    }

    pub fn mappings(&self) -> impl Iterator<Item = &AtomicU64> {
        self.inodes.iter().flat_map(|inode| &inode.words).flat_map(|words| words.iter())
    }

    /// What the kernel does by itself.
    pub fn stir(&mut self, rng: &mut Rng, evicts: bool) {
        for &inode in self.names.values() {
            if rng.u8(..4) == 0 {
                self.inodes[inode].write_some_back(rng);
            }
            self.has_forgotten |= evicts && self.inodes[inode].evict();
        }
    }

    pub fn cut_power(&mut self, rng: &mut Rng) {
        self.unsynced.retain(|_| rng.bool());
        self.sync_names();
        if !self.is_rooted && rng.bool() {
            self.synced_names.clear();
        }
        self.names.clone_from(&self.synced_names);
        self.names.values().for_each(|&inode| self.inodes[inode].cut_power(rng));
    }
}
