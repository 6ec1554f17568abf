//! A recent copy of one ledger's state, from which a process that is far behind can go on.
//!
//! It is only a shortcut: the journal has every event. All of it is used under the main lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::Control;

pub(super) const WORDS: usize = 256;
/// Zero while the rest is being written, so that a death leaves no checkpoint and not half of one.
const LENGTH: usize = 0;
const STAMP: usize = 1;
const STATE: usize = 5;

/// Which events a checkpoint stands for.
#[derive(Clone, Copy)]
pub struct Stamp {
    /// Of the ledger's section.
    pub salt: u64,
    /// `Slot::failures`. Once that changes, some of the events may be lost.
    pub failures: u64,
    /// Where the next event is.
    pub position: u64,
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub struct Checkpoint<'a> {
    control: &'a Control,
    words: &'a [AtomicU64; WORDS],
}

impl<'a> Checkpoint<'a> {
    pub const MAX_BYTES: usize = (WORDS - STATE) * 8;

    pub(super) fn new(control: &'a Control, base: usize) -> Self {
        Self { control, words: control.memory.words(base) }
    }

    /// The size of the state, or zero if there is none.
    pub fn length(self) -> usize {
        (self.words[LENGTH].load(Acquire) as usize).min(Self::MAX_BYTES)
    }

    pub fn stamp(self) -> Option<Stamp> {
        (self.length() > 0).then(|| {
            let [salt, failures, position, offset] =
                std::array::from_fn(|index| self.words[STAMP + index].load(Relaxed));
            Stamp { salt, failures, position, offset }
        })
    }

    pub fn state(self) -> Vec<u8> {
        let bytes = self.words[STATE..].iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
        bytes.take(self.length()).collect()
    }

    /// Replaces it, unless `state` is too long.
    pub fn store(self, Stamp { salt, failures, position, offset }: Stamp, state: &[u8]) {
        if state.len() > Self::MAX_BYTES {
            return;
        }
        self.words[LENGTH].store(0, Relaxed);
        fence(Release);
        for (word, value) in self.words[STAMP..].iter().zip([salt, failures, position, offset]) {
            word.store(value, Relaxed);
        }
        self.control.sys().preempt();
        for (word, part) in self.words[STATE..].iter().zip(state.chunks(8)) {
            let mut bytes = [0; 8];
            bytes[..part.len()].copy_from_slice(part);
            word.store(u64::from_ne_bytes(bytes), Relaxed);
        }
        self.words[LENGTH].store(state.len() as u64, Release);
    }
}
