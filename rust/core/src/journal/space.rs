//! Disk space: how much the queue takes, and the reserve that lets a full disk's queue drain.
//!
//! Whatever settles or prunes may spend the reserve. A producer must restore it before it writes.
//! It is spent by cutting it short, since on a copy-on-write file system only that frees space, and
//! a little at a time, since any program may take what is freed.

use std::borrow::Borrow;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::frame::HAS_DUE;
use super::{ITEMS, JournalId, Journals, Section};
use crate::control::{Control, Word};
use crate::error::{Error, Result};
pub(crate) use crate::sys::RESERVE;
use crate::sys::{Access, DirFile, RESERVE_PIECE};

/// Files are counted in whole blocks, as `du` does.
pub const BLOCK: u64 = 4096;
/// Enough for a manifest, a new section, and the ledger's events between two snapshots.
const RESERVE_PER_JOURNAL: u64 = 48 * 1024;
/// A larger backlog drains faster with more, since its snapshots can be further apart.
const MAX_RESERVE_FOR_BACKLOG: u64 = 4 << 20;
/// For a ledger's entry: its part of the next snapshot, and of the events until then.
pub const RESERVE_PER_ENTRY: u64 = 110;
/// What settling needs however light the ledgers are: for a new section, and for each one's events.
const LEAST_RESERVE: u64 = 32 * 1024;
const LEAST_PER_LEDGER: u64 = 16 * 1024;
const MOST_PIECES: u64 = 32;

pub fn blocks(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK)
}

impl Section {
    pub fn disk_bytes(&self) -> u64 {
        blocks(self.length)
    }
}

impl Journals {
    pub(super) fn measure(&mut self) {
        let sealed = self.manifest.journals.iter().flat_map(|journal| journal.sealed());
        self.sealed_bytes = sealed.map(Section::disk_bytes).sum();
    }

    /// What the queue takes with nothing in it: all but the sections' contents.
    pub fn overhead_bytes(&self) -> u64 {
        // The blocks are `marks` and `options`.
        Control::bytes_for(self.manifest.slots())
            + self.manifest_bytes()
            + 2 * BLOCK
            + self.reserve()
    }

    fn manifest_bytes(&self) -> u64 {
        let journals = self.manifest.journals.iter();
        blocks(journals.map(|journal| 300 + 64 * journal.sections.len() as u64).sum())
    }

    pub fn disk_bytes(&self) -> u64 {
        let tails = self.manifest.journals.iter().map(|j| self.control.slot(j.slot).tail());
        self.overhead_bytes() + self.sealed_bytes + tails.map(|t| blocks(t.prepared)).sum::<u64>()
    }

    /// Whether the disk has lately been too full for the whole reserve.
    pub fn is_reserve_short(&self) -> bool {
        self.control.word(Word::ReserveIsWhole).load(SeqCst) == 0
    }

    pub fn reserve(&self) -> u64 {
        let word = self.control.word(Word::Reserve);
        if self.control.has_cut_reserve() {
            let file = self.control.dir.create(RESERVE, Access::Write);
            self.control.word(Word::ReserveIsWhole).store(0, SeqCst);
            word.fetch_min(file.and_then(|file| file.length()).unwrap_or(0), SeqCst);
        }
        word.load(SeqCst)
    }

    /// The part of the reserve that a ledger's state calls for, as its last user has said.
    pub fn need(&self, id: JournalId) -> u64 {
        self.control.slot(self.manifest.journal(id).slot).need().load(Relaxed)
    }

    pub fn set_need(&self, id: JournalId, bytes: u64) {
        self.control.slot(self.manifest.journal(id).slot).need().store(bytes, Relaxed);
    }

    fn ledgers_need(&self) -> u64 {
        self.manifest.ledgers().map(|ledger| self.need(ledger.id)).sum()
    }

    /// With less than this, settling what the groups have touched may run out of room.
    pub fn needed_reserve(&self) -> u64 {
        let ledgers = self.manifest.ledgers().count() as u64;
        LEAST_RESERVE + self.manifest_bytes() + ledgers * LEAST_PER_LEDGER + self.ledgers_need()
    }

    /// The reserve that is wanted before any ledger has an entry.
    fn basic_reserve(&self) -> u64 {
        let backlog = self.sealed_bytes + self.tail(ITEMS).offset;
        self.manifest.journals.len().max(2) as u64 * RESERVE_PER_JOURNAL
            + self.manifest_bytes()
            + (backlog / 32).min(MAX_RESERVE_FOR_BACKLOG)
    }

    pub fn wanted_reserve(&self) -> u64 {
        // Each delayed message gets an entry in each ledger. Only their sections are known.
        let ledgers = self.manifest.ledgers().count().max(1) as u64;
        let tagged = self.sections_from(ITEMS, 0).filter(|section| section.tags & HAS_DUE != 0);
        let delayed = tagged.map(|it| (it.count * ledgers * RESERVE_PER_ENTRY).min(it.length / 4));
        let wanted = self.basic_reserve() + (self.ledgers_need() * 3 / 2).max(delayed.sum());
        (wanted.min(self.limits.share(16)) / BLOCK).max(1) * BLOCK
    }

    /// At a cold open: keeps the reserve as it is, until the ledgers are read and say what they need.
    pub(super) fn guess_needs(&self) {
        let most = self.reserve().saturating_sub(self.basic_reserve()) * 2 / 3;
        let length = |id| self.tail(id).offset;
        let all: u64 = self.manifest.ledgers().map(|ledger| length(ledger.id)).sum();
        for ledger in self.manifest.ledgers() {
            let share = u128::from(most) * u128::from(length(ledger.id)) / u128::from(all);
            self.set_need(ledger.id, share as u64);
        }
    }

    /// Makes the reserve as large as is wanted, or failing that as large as the disk allows.
    fn fill_reserve(&self) -> Result<()> {
        let (word, wanted) = (self.control.word(Word::Reserve), self.wanted_reserve());
        let (mut size, mut outcome) = (self.reserve(), Ok(()));
        if size != wanted {
            self.control.word(Word::ReserveIsWhole).store(0, SeqCst);
            let file = self.control.dir.create(RESERVE, Access::Create)?;
            let mut step = blocks(wanted / MOST_PIECES).max(RESERVE_PIECE);
            while size < wanted && step > 0 {
                let end = wanted.min(size + step);
                match file.allocate(size..end) {
                    Ok(()) => size = end,
                    Err(error) => {
                        file.truncate(size)?;
                        // A refusal is slow on btrfs, so the next try is one that should fit.
                        let free = self.control.sys().free_space();
                        (outcome, step) = (Err(error), free.min((end - size) / 2) / BLOCK * BLOCK);
                    }
                }
            }
            // The word first, so that after a death it never promises more than the file has.
            word.store(size.min(wanted), SeqCst);
            file.truncate(size.min(wanted))?;
        }
        if size >= wanted {
            self.control.word(Word::ReserveIsWhole).store(1, SeqCst);
            return Ok(());
        }
        outcome
    }

    pub(super) fn require_reserve(&self) -> Result<()> {
        if self.is_reserve_short() { self.fill_reserve() } else { Ok(()) }
    }

    /// Fits the reserve to the queue, as far as the disk allows.
    pub fn refit_reserve(&self) {
        let _ = self.fill_reserve();
    }

    /// Gives up `bytes` of it. False if there was none. The caller refits it soon.
    pub fn spend_reserve(&self, bytes: u64) -> bool {
        self.control.word(Word::ReserveIsWhole).store(0, SeqCst);
        let (had, dir) = (self.reserve(), &self.control.dir);
        let left = had.saturating_sub(bytes) / BLOCK * BLOCK;
        if had > 0 {
            self.control.word(Word::Reserve).store(left, SeqCst);
            // A file system may not hand the blocks out again before the sync.
            let cut = |file: DirFile| file.truncate(left).and_then(|()| file.sync());
            let _ = dir.create(RESERVE, Access::Write).and_then(cut);
        }
        had > 0
    }

    /// What a copy may take of the disk and of the reserve, and still leave room for settling.
    pub fn spare_space(&self) -> u64 {
        let free = self.control.sys().free_space();
        free.saturating_add(self.reserve()).saturating_sub(self.needed_reserve())
    }

    /// Gives up the part of the reserve that settling does not need. False if there was none.
    pub fn spend_the_spare(&self) -> bool {
        let spare = self.reserve().saturating_sub(self.needed_reserve());
        spare > 0 && self.spend_reserve(spare)
    }

    /// Runs `step`, and on a full disk again with that part's space.
    pub fn with_spare<T>(&mut self, mut step: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        match step(self) {
            Err(Error::DiskFull(_)) if self.spend_the_spare() => step(self),
            result => result,
        }
    }

    /// Runs `step`, and on a full disk again with ever more of the reserve's space.
    pub fn with_reserve<T>(&mut self, step: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let before = self.reserve();
        let result = spend_on(self, step);
        // One piece is left out for the next events, until the janitor's next round.
        if self.reserve() + RESERVE_PIECE < before && self.is_steady() {
            self.refit_reserve();
        }
        result
    }

    /// The same, for a step that only touches a file, and takes a block at most.
    pub(super) fn spending<T>(&self, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        spend_on(&mut &*self, |_| step())
    }
}

fn spend_on<J: Borrow<Journals>, T>(
    journals: &mut J,
    mut step: impl FnMut(&mut J) -> Result<T>,
) -> Result<T> {
    let mut bytes = RESERVE_PIECE;
    loop {
        match step(journals) {
            Err(Error::DiskFull(_)) if (*journals).borrow().spend_reserve(bytes) => bytes *= 4,
            result => return result,
        }
    }
}
