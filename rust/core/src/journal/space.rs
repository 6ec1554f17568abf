//! Disk space: how much the queue takes, how much `max_bytes` allows, and the reserve.
//!
//! The reserve is a file of allocated space, with which a queue drains on a full disk. Whatever
//! settles messages or collects garbage may spend it, and a producer must restore it before it
//! writes. It is spent by truncating it, since on a copy-on-write file system overwriting frees
//! nothing, and a little at a time, since any program may take what is freed.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::frame::HAS_DUE;
use super::manifest::{ITEMS, JournalId, Manifest};
use super::options::Limits;
use super::section::BLOCK;
use crate::control::{Control, Slot, Word};
use crate::error::{Error, Result};
use crate::sys::{Access, DirFile, RESERVE, RESERVE_PIECE};

/// Producers leave one part in this many of `max_bytes` free, because settling never fails for a
/// limit: it is for the ledgers' growth, prepared space and compaction.
const HEADROOM: u64 = 8;
/// Compaction leaves one part in this many of `max_bytes` free, for the ledgers.
const LEDGER_ROOM: u64 = 24;
/// Enough for a manifest, a new section, and the ledger's events between two snapshots.
const RESERVE_PER_JOURNAL: u64 = 48 * 1024;
/// A larger backlog drains faster with more, since its snapshots can be further apart.
const MAX_RESERVE_FOR_BACKLOG: u64 = 4 << 20;
/// For a ledger's entry: its part of the next snapshot, and of the events until then.
pub const RESERVE_PER_ENTRY: u64 = 110;
/// What settling needs however light the ledgers are: for a new section, and for each one's events.
const LEAST_RESERVE: u64 = 32 * 1024;
const LEAST_PER_LEDGER: u64 = 16 * 1024;
/// A large reserve is allocated in about this many calls.
const MOST_PIECES: u64 = 32;

fn blocks(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK)
}

/// The space accounts of one queue, from `Journals::space`.
#[derive(Clone, Copy)]
pub struct Space<'a> {
    control: &'a Control,
    manifest: &'a Manifest,
    limits: &'a Limits,
    /// The disk taken by all sections but each journal's newest.
    sealed_bytes: u64,
}

impl<'a> Space<'a> {
    pub(super) fn new(
        control: &'a Control,
        manifest: &'a Manifest,
        limits: &'a Limits,
        sealed_bytes: u64,
    ) -> Self {
        Self { control, manifest, limits, sealed_bytes }
    }

    fn slot(&self, id: JournalId) -> Slot<'a> {
        self.control.slot(self.manifest.journal(id).slot)
    }

    // What the queue takes, and what `max_bytes` allows.

    /// What the queue takes with nothing in it: all but the sections' contents.
    fn overhead_bytes(&self) -> u64 {
        // The two blocks are `marks` and `options`.
        Control::bytes_for(self.manifest.slots())
            + self.manifest_bytes()
            + 2 * BLOCK
            + self.reserve()
    }

    /// An upper estimate, which spares encoding the manifest.
    fn manifest_bytes(&self) -> u64 {
        let journals = self.manifest.journals.iter();
        blocks(journals.map(|journal| 300 + 64 * journal.sections.len() as u64).sum())
    }

    pub fn disk_bytes(&self) -> u64 {
        let tails = self.manifest.journals.iter().map(|j| self.control.slot(j.slot).tail());
        self.overhead_bytes() + self.sealed_bytes + tails.map(|t| blocks(t.prepared)).sum::<u64>()
    }

    /// How many bytes have to be freed before a producer may write `bytes` more.
    pub fn lacking_bytes(&self, bytes: u64) -> u64 {
        let Some(cap) = self.limits.max_bytes else { return 0 };
        let copying = self.control.word(Word::Copying).load(SeqCst);
        let kept_free = (cap / HEADROOM).max(cap / LEDGER_ROOM + copying);
        (self.disk_bytes() + bytes + BLOCK + kept_free).saturating_sub(cap)
    }

    /// Whether the ledgers should write as little as they can: they are spending the reserve, or
    /// have used up their part of the headroom.
    pub fn is_crowded(&self) -> bool {
        let is_near = |cap: u64| self.disk_bytes() > cap - cap / HEADROOM + cap / LEDGER_ROOM;
        self.is_reserve_short() || self.limits.max_bytes.is_some_and(is_near)
    }

    /// The most that compaction may write before it deletes anything.
    pub fn copy_allowance(&self) -> u64 {
        match self.limits.max_bytes {
            // Over a cap that was lowered, compaction is the only way back, so it is not limited.
            Some(cap) if self.disk_bytes() <= cap => {
                (cap - cap / LEDGER_ROOM).saturating_sub(self.disk_bytes())
            }
            _ => u64::MAX,
        }
    }

    /// Whether a write of `bytes` is too large for `max_bytes` even when all else is gone.
    pub fn can_never_hold(&self, bytes: u64) -> bool {
        let Some(cap) = self.limits.max_bytes else { return false };
        let journals = self.manifest.journals.len() as u64;
        let own_files = Control::bytes_for(self.manifest.slots()) + (5 + journals) * BLOCK;
        let reserve = self.wanted_reserve().max(self.reserve());
        bytes + own_files + reserve + cap / HEADROOM > cap
    }

    // The reserve.

    /// Whether the reserve is smaller than it should be, because the disk is or lately was full.
    pub fn is_reserve_short(&self) -> bool {
        self.control.word(Word::ReserveIsWhole).load(SeqCst) == 0
    }

    /// The reserve's size. The SIGBUS handler truncates the file without the lock, so that is
    /// checked.
    pub fn reserve(&self) -> u64 {
        let word = self.control.word(Word::Reserve);
        if self.control.has_cut_reserve() {
            let file = self.control.dir.create(RESERVE, Access::Write);
            self.control.word(Word::ReserveIsWhole).store(0, SeqCst);
            word.fetch_min(file.and_then(|file| file.length()).unwrap_or(0), SeqCst);
        }
        word.load(SeqCst)
    }

    /// The part of the reserve that a ledger's state needs, as last set by any process.
    pub fn need(&self, id: JournalId) -> u64 {
        self.slot(id).need().load(Relaxed)
    }

    pub fn set_need(&self, id: JournalId, bytes: u64) {
        self.slot(id).need().store(bytes, Relaxed);
    }

    fn ledgers_need(&self) -> u64 {
        self.manifest.ledgers().map(|ledger| self.need(ledger.id)).sum()
    }

    /// The least reserve with which every message that the groups have touched can be settled.
    pub fn needed_reserve(&self) -> u64 {
        let ledgers = self.manifest.ledgers().count() as u64;
        LEAST_RESERVE + self.manifest_bytes() + ledgers * LEAST_PER_LEDGER + self.ledgers_need()
    }

    /// The reserve that is wanted before any ledger has an entry.
    fn basic_reserve(&self) -> u64 {
        let backlog = self.sealed_bytes + self.slot(ITEMS).tail().offset;
        self.manifest.journals.len().max(2) as u64 * RESERVE_PER_JOURNAL
            + self.manifest_bytes()
            + (backlog / 32).min(MAX_RESERVE_FOR_BACKLOG)
    }

    /// The size that the reserve should have.
    fn wanted_reserve(&self) -> u64 {
        // Each delayed message will get an entry in each ledger. Their number is estimated from the
        // sections that have any.
        let ledgers = self.manifest.ledgers().count().max(1) as u64;
        let items = self.manifest.journal(ITEMS);
        let newest = items.newest().up_to(&self.slot(ITEMS).tail());
        let tagged =
            items.sealed().iter().chain([&newest]).filter(|section| section.tags & HAS_DUE != 0);
        let delayed = tagged.map(|it| (it.count * ledgers * RESERVE_PER_ENTRY).min(it.length / 4));
        let wanted = self.basic_reserve() + (self.ledgers_need() * 3 / 2).max(delayed.sum());
        (wanted.min(self.limits.share(16)) / BLOCK).max(1) * BLOCK
    }

    /// At a cold open: shares the reserve out among the ledgers by their lengths, so that it keeps
    /// its size until they are read and set their real needs.
    pub(super) fn guess_needs(&self) {
        let most = self.reserve().saturating_sub(self.basic_reserve()) * 2 / 3;
        let length = |id| self.slot(id).tail().offset;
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
            // The word is lowered first, so that after a death it is never above the file's size.
            word.store(size.min(wanted), SeqCst);
            file.truncate(size.min(wanted))?;
        }
        if size >= wanted {
            self.control.word(Word::ReserveIsWhole).store(1, SeqCst);
            return Ok(());
        }
        outcome
    }

    /// For a producer: fails unless the reserve is whole, or can be made so.
    pub(super) fn require_reserve(&self) -> Result<()> {
        if self.is_reserve_short() { self.fill_reserve() } else { Ok(()) }
    }

    /// Fits the reserve to the queue, as far as the disk allows.
    pub fn refit_reserve(&self) {
        let _ = self.fill_reserve();
    }

    /// Frees `bytes` of the reserve. False if it was empty. The caller refits it soon.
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

    /// What a compaction may take of the disk and of the reserve, and still leave room for
    /// settling.
    pub fn spare_space(&self) -> u64 {
        let free = self.control.sys().free_space();
        free.saturating_add(self.reserve()).saturating_sub(self.needed_reserve())
    }

    /// Gives up the part of the reserve that settling does not need. False if there was none.
    pub fn spend_the_spare(&self) -> bool {
        let spare = self.reserve().saturating_sub(self.needed_reserve());
        spare > 0 && self.spend_reserve(spare)
    }

    /// Spends `bytes` for one more try of a step, and raises them for the next. False if the
    /// reserve was empty.
    pub(super) fn spend_more(&self, bytes: &mut u64) -> bool {
        self.spend_reserve(std::mem::replace(bytes, 4 * *bytes))
    }

    /// Truncates a section. On a copy-on-write file system a cut within a block takes a new block,
    /// so on a full disk it spends the reserve.
    pub(super) fn truncate(&self, file: &DirFile, length: u64) -> Result<()> {
        let mut bytes = RESERVE_PIECE;
        loop {
            match file.truncate(length) {
                Err(Error::DiskFull(_)) if self.spend_more(&mut bytes) => {}
                result => return result,
            }
        }
    }
}
