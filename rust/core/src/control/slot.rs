//! One journal's shared words: where it ends, and how much of it is on disk.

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
const LITTERED: usize = 28;
const DOUBTED: usize = 29;
const MARKED: usize = 30;
const ZEROED: usize = 31;

/// The published end of a journal's newest section.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tail {
    pub salt: u64,
    pub offset: u64,
    /// The position after the last record.
    pub next: u64,
    /// The next position to issue. Above `next`, it calls for a new section.
    pub resume: u64,
    /// The file's length, with the space that is prepared.
    pub prepared: u64,
    pub newest: Micros,
    /// The union of the frames' tags.
    pub tags: u8,
    /// While a "disk" write is unsynced, readers stop at `gate`; the last one ends at `gated_end`.
    pub gate: u64,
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

    #[inline(always)] // Most callers want one or two of its words.
    pub fn tail(self) -> Tail {
        loop {
            let version = self.version();
            let [salt, offset, next, resume, prepared, newest, tags, gate, gated_end] =
                std::array::from_fn(|index| self.copy(version, index).load(Relaxed));
            // Pairs with the fence in `publish`: if we saw a later write, we see its version.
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

    /// Odd while a failed sync is unmended. It changes whenever published frames may be lost.
    pub fn failures(self) -> u64 {
        self.word(FAILURES).load(SeqCst)
    }

    pub fn is_poisoned(self) -> bool {
        self.failures() % 2 == 1
    }

    pub fn poison(self) {
        self.word(FAILURES).fetch_or(1, SeqCst);
    }

    pub fn cure(self) {
        if self.is_poisoned() {
            self.word(FAILURES).fetch_add(1, SeqCst);
        }
    }

    /// Whether a dead or failed writer may have left bytes past the tail. Under the main lock.
    pub fn is_littered(self) -> bool {
        self.word(LITTERED).load(Relaxed) != 0
    }

    pub fn set_littered(self, littered: bool) {
        // Release keeps it in order with `publish`, should we die between them.
        self.word(LITTERED).store(littered.into(), Release);
    }

    /// Whether a sync's leader died, and perhaps took the news of a failure with it.
    pub fn is_doubted(self) -> bool {
        self.word(DOUBTED).load(SeqCst) != 0
    }

    pub fn set_doubted(self, doubted: bool) {
        self.word(DOUBTED).store(doubted.into(), SeqCst);
    }

    /// From here on the prepared space is only allocated. A hint, used under the main lock.
    pub fn zeroed(self) -> &'a AtomicU64 {
        self.word(ZEROED)
    }

    /// The part of the reserve that a ledger's state calls for. Under the main lock.
    pub fn need(self) -> &'a AtomicU64 {
        self.word(NEED)
    }

    /// The durable position that was last recorded outside the section.
    pub fn marked(self) -> &'a AtomicU64 {
        self.word(MARKED)
    }
}
