//! How processes share a queue: seats, locks, the journals' tails and wake-ups.
//!
//! The only shared memory is the file `control`, which is plain atomic words. `Control` maps it,
//! and `Lock`, `Slot`, `EventCount` and `Checkpoint` are views of some of its words.
//!
//! - Nothing in the file is durable: a cold open rebuilds it from the journals.
//! - A process may die between any two stores. So a change of several steps raises a flag first,
//!   and the next process to see the flag finishes or undoes the change.
//! - Every access is `SeqCst` unless a comment says otherwise.

mod checkpoint;
mod event_count;
mod lock;
mod named_lock;
mod open_lock;
mod seat;
mod shared_event;
mod slot;
mod wait;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

pub(crate) use checkpoint::{Checkpoint, Stamp};
pub(crate) use event_count::{EventCount, WaitKey};
pub(crate) use lock::{Lock, LockGuard};
pub use named_lock::NamedLock;
pub(crate) use open_lock::{OpenKind, OpenLock};
pub use seat::Seat;
pub use shared_event::SharedEvent;
pub(crate) use slot::{Slot, Tail};
pub(crate) use wait::Wait;
pub use wait::WaitOptions;

use crate::error::{Damage, Error, Result};
use crate::sys::{Access, CONTROL, Dir, MILLISECOND, Memory, SEATS, Sys};

/// One for each journal: the items, the dedup ids, the index and the groups.
pub(crate) const MAX_SLOTS: u32 = 4096;

/// Written last by a cold open. Its version rises with any change to how processes coordinate,
/// here or in a layer above, so that two releases never share a queue.
const MAGIC: &[u8; 8] = b"stowqc02";
const ANY_LAYOUT: &[u8] = b"stowqc";
const SLOT_WORDS: usize = 32;
const PAGE: u64 = 4096;

/// The words before the slots. Those that change often have cache lines of their own.
#[derive(Clone, Copy)]
pub(crate) enum Word {
    Magic = 0,
    NextSeat = 1,
    /// Counts changes to the manifest.
    Generation = 2,
    /// Raised while the manifest, the files and the tails may disagree.
    Changing = 3,
    /// Counts the changes that can make a settled message needed again, such as a seek. A garbage
    /// collection that sees it change discards its plan.
    Rewinds = 4,
    /// The size of the reserve.
    Reserve = 5,
    /// When any process last collected garbage, on the monotonic clock.
    CollectedAt = 6,
    /// The bytes that a compaction under way may write. Producers leave that much of `max_bytes`.
    Copying = 7,
    /// Zero while the reserve is smaller than it should be.
    ReserveIsWhole = 26,
    /// The lowest cursor, as garbage collection last saw it. It spares indexing what is gone.
    Passed = 27,
    /// Raised while there may be files that nothing refers to, and that could not be deleted yet.
    Leftovers = 28,
}

const MAIN_LOCK: usize = 8;
const READY_EVENT: usize = 16;
const ROOM_EVENT: usize = 17;
const GC_LOCK: usize = 24;
const CHECKPOINT: usize = 32;
const FIRST_SLOT: usize = CHECKPOINT + checkpoint::WORDS;

/// One process's mapping of `control`, with its seat.
pub(crate) struct Control {
    pub dir: Dir,
    pub seat: Seat,
    memory: Memory,
    /// Threads that hold a lock word in this seat's name. `close` waits for them, or another
    /// process would take the lock over while they still use it.
    holders: AtomicUsize,
    closed: AtomicBool,
    /// What this process's waiters last saw of each lock, by the index of the lock's word.
    sightings: Mutex<BTreeMap<usize, lock::Sighting>>,
}

impl Control {
    /// Resets `control` at a cold open. The caller calls `publish` once the slots are filled in.
    pub fn rebuild(dir: &Dir, slots: u32) -> Result<Self> {
        let file = dir.create(CONTROL, Access::Create)?;
        // A store to a hole in a mapped file is SIGBUS on a full disk, so the zeros are written
        // out. Without copy-on-write, a full disk cannot refuse that write.
        file.overwrite_in_place();
        file.zero(0..Self::bytes_for(slots))?;
        if dir.sys.maps_lengthen() {
            // A process that has ended may still have it mapped. And on a full disk the space that
            // a cut gave up could be gone before the mapping takes it back.
            file.zero_in_steps(Self::bytes_for(slots)..file.length()?, 16 * PAGE)?;
        } else {
            match file.truncate(Self::bytes_for(slots)) {
                // A full btrfs can refuse even a truncation that changes nothing.
                Err(Error::DiskFull(_)) if file.length()? == Self::bytes_for(slots) => {}
                result => result?,
            }
        }
        let memory = Self::map(dir)?;
        memory.word(Word::NextSeat as usize).store(Seat::first_number(dir.sys.random()), SeqCst);
        Self::take_seat(dir, memory)
    }

    /// Marks `control` as complete, for the processes that `attach` later.
    pub fn publish(&self) {
        self.word(Word::Magic).store(u64::from_ne_bytes(*MAGIC), SeqCst);
    }

    /// Joins the processes that have the queue open.
    pub fn attach(dir: &Dir) -> Result<Self> {
        let length = dir.open(CONTROL, Access::Read)?.map(|file| file.length()).transpose()?;
        // Through the mapping, since Windows does not promise that a read sees what is stored there.
        let memory = (length >= Some(PAGE)).then(|| Self::map(dir)).transpose()?;
        let magic = |memory: &Memory| memory.word(Word::Magic as usize).load(SeqCst).to_ne_bytes();
        match memory {
            Some(memory) if magic(&memory) == *MAGIC => Self::take_seat(dir, memory),
            Some(memory) if magic(&memory).starts_with(ANY_LAYOUT) => {
                Err(Error::Unsupported(format!(
                    "another version of stowq has the queue {} open, and the two cannot share it: \
                 stop all its processes, and start them on one version",
                    dir.shown()
                )))
            }
            _ => Err(Damage::to_file(dir.path(CONTROL), "it was changed while in use").into()),
        }
    }

    fn map(dir: &Dir) -> Result<Memory> {
        dir.map(CONTROL, FIRST_SLOT + MAX_SLOTS as usize * SLOT_WORDS)
    }

    fn take_seat(dir: &Dir, memory: Memory) -> Result<Self> {
        let seat = Seat::take(dir, memory.word(Word::NextSeat as usize).fetch_add(1, SeqCst))?;
        Ok(Self {
            dir: dir.clone(),
            seat,
            memory,
            holders: 0.into(),
            closed: false.into(),
            sightings: Mutex::default(),
        })
    }

    pub fn bytes_for(slots: u32) -> u64 {
        ((FIRST_SLOT + slots as usize * SLOT_WORDS) as u64 * 8).next_multiple_of(PAGE)
    }

    /// Lengthens the file to hold `slots`. The caller holds the main lock.
    pub fn grow(&self, slots: u32) -> Result<()> {
        let file = self.dir.create(CONTROL, Access::Write)?;
        file.zero(file.length()?..Self::bytes_for(slots))
    }

    pub fn sys(&self) -> &dyn Sys {
        &*self.dir.sys
    }

    pub fn word(&self, word: Word) -> &AtomicU64 {
        self.memory.word(word as usize)
    }

    /// Whether the reserve's file may be shorter than its word says, since the last call.
    pub fn has_cut_reserve(&self) -> bool {
        self.memory.has_cut_reserve()
    }

    pub fn has_leftovers(&self) -> bool {
        self.word(Word::Leftovers).load(SeqCst) != 0
    }

    pub fn set_leftovers(&self, has_any: bool) {
        self.word(Word::Leftovers).store(has_any.into(), SeqCst);
    }

    /// Tells every process if this one has found a file too busy to discard. It comes before the
    /// end of a change or of a collection, since a death within one leads to a sweep anyway.
    pub fn note_leftovers(&self) {
        if self.dir.has_spared_a_file() {
            self.set_leftovers(true);
        }
    }

    pub fn slot(&self, index: u32) -> Slot<'_> {
        Slot::new(self, FIRST_SLOT + index as usize * SLOT_WORDS)
    }

    pub fn checkpoint(&self) -> Checkpoint<'_> {
        Checkpoint::new(self, CHECKPOINT)
    }

    /// Guards every journal's tail, the manifest and each process's own state.
    pub fn main_lock(&self) -> Lock<'_> {
        Lock::new(self, MAIN_LOCK)
    }

    /// Lets one process at a time collect garbage. Taken before the main lock.
    pub fn gc_lock(&self) -> Lock<'_> {
        Lock::new(self, GC_LOCK)
    }

    /// Notified when a reader may find something new.
    pub fn ready(&self) -> EventCount<'_> {
        self.event_count(READY_EVENT)
    }

    /// Notified when a producer may find room.
    pub fn room(&self) -> EventCount<'_> {
        self.event_count(ROOM_EVENT)
    }

    /// Wakes every waiting reader and producer, so that each looks again at what it waits for.
    pub fn notify_waiters(&self) {
        self.ready().notify();
        self.room().notify();
    }

    fn event_count(&self, index: usize) -> EventCount<'_> {
        EventCount::new(self.memory.half_word(index), self.sys())
    }

    fn other_seat_in(&self, range: Range<u64>) -> Result<Option<u64>> {
        match self.sys().find_live_seat(range) {
            Err(_) if self.is_closed() => Err(Error::Closed),
            result => self.dir.checked("probe the seats of", result),
        }
    }

    /// Whether the process in `seat` still has the queue open. It costs a system call.
    pub fn is_alive(&self, seat: Seat) -> Result<bool> {
        Ok(seat == self.seat
            || SEATS.contains(&seat.0) && self.other_seat_in(seat.0..seat.0 + 1)?.is_some())
    }

    /// The error for a write that a failed sync may have lost.
    pub fn sync_failed(&self) -> Error {
        Error::Poisoned(format!(
            "a sync of the queue {} failed, so its latest writes may or may not be stored. Open \
             the queue again to recover it, and repeat them with a dedup_id",
            self.dir.shown()
        ))
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// Refuses this process any further lock, and gives up its seat.
    pub fn close(&self) {
        // Pairs with `Lock::take`: either it sees `closed`, or this sees its count of `holders`.
        self.closed.store(true, SeqCst);
        self.notify_waiters();
        while self.holders.load(SeqCst) > 0 {
            self.sys().wait(&0.into(), 0, MILLISECOND);
        }
        self.memory.detach();
        self.sys().release();
    }
}
