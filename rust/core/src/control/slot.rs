//! One journal's words in `control`: where the journal ends, and how much of it is on disk.
//!
//! The tail is too large for one atomic store. So there are two copies, and a version that says
//! which is current: a writer that dies while it fills the spare copy has changed nothing.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::{Control, Lock, SLOT_WORDS};
use crate::sys::Micros;

const VERSION: usize = 0;
const TAILS: usize = 1;
const TAIL_WORDS: usize = 9;
const NEED: usize = 23;
const DURABLE: usize = 24;
const SYNC_LOCK: usize = 25;
const FAILURES: usize = 27;
const DIRTY_TAIL: usize = 28;
const NEEDS_RESYNC: usize = 29;
const MARKED: usize = 30;
const ZEROED: usize = 31;

/// The published end of a journal's newest section.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tail {
    /// Says which section this is.
    pub salt: u64,
    /// Where the next frame goes.
    pub offset: u64,
    /// The position after the last record.
    pub next: u64,
    /// The next position to issue. It is above `next` after a recovery that may have lost records,
    /// and since a section being written has no gaps, the next append then starts a new one.
    pub resume: u64,
    /// The file's length, with the space that is prepared.
    pub prepared: u64,
    /// The latest of the frames' times.
    pub newest: Micros,
    /// The union of the frames' tags.
    pub tags: u8,
    /// Where the first unsynced `Durability::Disk` write starts. Readers stop there.
    pub gate: u64,
    /// Where the last such write ends. Once that is on disk, the gate is open.
    pub gated_end: u64,
}

#[derive(Clone, Copy)]
pub struct Slot<'a> {
    control: &'a Control,
    base: usize,
    words: &'a [AtomicU64; SLOT_WORDS],
}

impl<'a> Slot<'a> {
    pub(super) fn new(control: &'a Control, base: usize) -> Self {
        Self { control, base, words: control.memory.words(base) }
    }

    fn word(self, index: usize) -> &'a AtomicU64 {
        &self.words[index]
    }

    fn copy(self, version: u64, index: usize) -> &'a AtomicU64 {
        self.word(TAILS + (version % 2) as usize * TAIL_WORDS + index)
    }

    /// Changes whenever the tail does.
    pub fn version(self) -> u64 {
        // Pairs with the store in `publish`.
        self.word(VERSION).load(Acquire)
    }

    /// Reads the tail with no lock, as a seqlock does: again if the version changed meanwhile.
    #[inline(always)] // Most callers want one or two of its words.
    pub fn tail(self) -> Tail {
        loop {
            let version = self.version();
            let [salt, offset, next, resume, prepared, newest, tags, gate, gated_end] =
                std::array::from_fn(|index| self.copy(version, index).load(Relaxed));
            // Pairs with the fence in `publish`: if a later write was read, so is its version.
            fence(Acquire);
            if self.version() == version {
                let (newest, tags) = (newest as Micros, tags as u8);
                return Tail {
                    salt,
                    offset,
                    next,
                    resume,
                    prepared,
                    newest,
                    tags,
                    gate,
                    gated_end,
                };
            }
        }
    }

    /// Fills the spare copy and switches to it with one store. The caller holds the main lock.
    pub fn publish(self, tail: &Tail) {
        let Tail { salt, offset, next, resume, prepared, newest, tags, gate, gated_end } = *tail;
        let version = self.version() + 1;
        let words: [u64; TAIL_WORDS] =
            [salt, offset, next, resume, prepared, newest as u64, tags.into(), gate, gated_end];
        fence(Release);
        for (index, word) in words.into_iter().enumerate() {
            self.copy(version, index).store(word, Relaxed);
        }
        self.control.sys().preempt();
        self.word(VERSION).store(version, Release);
        self.control.sys().preempt();
    }

    /// Every record below this position is on disk.
    pub fn durable(self) -> u64 {
        self.word(DURABLE).load(SeqCst)
    }

    pub fn raise_durable(self, position: u64) {
        self.word(DURABLE).fetch_max(position, SeqCst);
    }

    /// Every record below this position may be delivered.
    pub fn committed(self, tail: &Tail) -> u64 {
        let durable = self.durable();
        if tail.gated_end <= durable { tail.next } else { tail.gate.max(durable) }
    }

    /// Held by whoever syncs the newest section. Taken after the main lock, if with it.
    pub fn sync_lock(self) -> Lock<'a> {
        Lock::new(self.control, self.base + SYNC_LOCK)
    }

    /// Counts failed syncs and their recoveries. It is odd from a failure until its recovery, and
    /// so changes whenever published frames may have been lost.
    pub fn failures(self) -> u64 {
        self.word(FAILURES).load(SeqCst)
    }

    pub fn has_failed_sync(self) -> bool {
        self.failures() % 2 == 1
    }

    pub fn mark_sync_failed(self) {
        self.word(FAILURES).fetch_or(1, SeqCst);
    }

    pub fn mark_recovered(self) {
        if self.has_failed_sync() {
            self.word(FAILURES).fetch_add(1, SeqCst);
        }
    }

    /// Whether a dead or failed writer may have left bytes past the tail. Read under the main lock.
    pub fn has_dirty_tail(self) -> bool {
        self.word(DIRTY_TAIL).load(Relaxed) != 0
    }

    pub fn set_dirty_tail(self, is_dirty: bool) {
        // Release keeps it in order with `publish`, in case this process dies between them.
        self.word(DIRTY_TAIL).store(is_dirty.into(), Release);
    }

    /// Whether the leader of a sync has died. Linux reports a failed sync once, perhaps to that
    /// leader, so the unsynced frames have to be written again before another sync proves anything.
    pub fn needs_resync(self) -> bool {
        self.word(NEEDS_RESYNC).load(SeqCst) != 0
    }

    pub fn set_needs_resync(self, needed: bool) {
        self.word(NEEDS_RESYNC).store(needed.into(), SeqCst);
    }

    /// The offset up to which prepared space is zeroed, and not only allocated. It is a hint, used
    /// under the main lock.
    pub fn zeroed(self) -> &'a AtomicU64 {
        self.word(ZEROED)
    }

    /// The bytes of the reserve that this ledger's state needs. Used under the main lock.
    pub fn need(self) -> &'a AtomicU64 {
        self.word(NEED)
    }

    /// The durable position that was last written to the file `marks`.
    pub fn marked(self) -> &'a AtomicU64 {
        self.word(MARKED)
    }
}
