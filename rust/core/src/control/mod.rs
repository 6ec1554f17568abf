//! How processes share a queue: seats, locks, watermarks and wake-ups.
//!
//! The `control` file is plain atomic words. Nothing in it outlives a cold open, and whoever
//! changes something in several steps raises a flag first, so a death leaves a to-do, not a ruin.
//! Every access is `SeqCst` unless it says otherwise.

mod bell;
mod lock;
mod named_lock;
mod seat;
mod shared_event;
mod slot;
mod wait;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

pub(crate) use bell::{Bell, Ticket};
pub(crate) use lock::{Held, Lock};
pub use named_lock::NamedLock;
pub use seat::Seat;
pub(crate) use seat::{Door, Entry};
pub use shared_event::SharedEvent;
pub(crate) use slot::{Slot, Tail};
pub use wait::Patience;
pub(crate) use wait::Wait;

use crate::error::{Damage, Error, Result};
pub(crate) use crate::sys::CONTROL;
use crate::sys::{Access, Dir, MILLISECOND, Memory, Sys};

pub(crate) const LOCK: &str = "lock";
/// One for each journal: the items, the dedup ids and the groups.
pub(crate) const MAX_SLOTS: u32 = 4095;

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
    /// Counts whatever can make a settled message wanted again, which voids a prune under way.
    Rewinds = 4,
    /// The size of the reserve.
    Reserve = 5,
    /// When a janitor last tidied, on the monotonic clock.
    TidiedAt = 6,
    /// The disk that a compaction under way may take, which `max_bytes` must leave it.
    Copying = 7,
    /// Zero while the reserve is smaller than it should be.
    ReserveIsWhole = 26,
}

const MAIN_LOCK: usize = 8;
const READY_BELL: usize = 16;
const ROOM_BELL: usize = 17;
const CHORES_LOCK: usize = 24;

pub(crate) struct Control {
    pub dir: Dir,
    pub seat: Seat,
    memory: Memory,
    /// Threads that hold a lock word in this seat's name. The seat must outlast them.
    holders: AtomicUsize,
    closed: AtomicBool,
    /// By the index of the lock's word.
    sightings: Mutex<BTreeMap<usize, lock::Sighting>>,
}

impl Control {
    /// Starts `control` afresh. The caller is alone with the queue, and calls `publish` when the
    /// slots are filled in.
    pub fn rebuild(dir: &Dir, slots: u32) -> Result<Self> {
        let file = dir.create(CONTROL, Access::Create)?;
        // Written, so that no touch of the mapping can find the disk full; and in place, so that
        // a full disk cannot refuse it.
        file.overwrite_in_place();
        file.zero(0..Self::bytes_for(slots))?;
        file.truncate(Self::bytes_for(slots))?;
        let memory = Self::map(dir)?;
        memory.word(Word::NextSeat as usize).store(Seat::first_number(dir.sys.random()), SeqCst);
        Self::take_seat(dir, memory)
    }

    pub fn publish(&self) {
        self.word(Word::Magic).store(u64::from_ne_bytes(*MAGIC), SeqCst);
    }

    /// Joins the processes that have the queue open.
    pub fn attach(dir: &Dir) -> Result<Self> {
        let header = dir.open(CONTROL, Access::Read)?.map(|file| file.read(0..PAGE)).transpose()?;
        match header.filter(|bytes| bytes.len() as u64 == PAGE) {
            Some(bytes) if bytes.starts_with(MAGIC) => Self::take_seat(dir, Self::map(dir)?),
            Some(bytes) if bytes.starts_with(ANY_LAYOUT) => Err(Error::Unsupported(format!(
                "another version of stowq has the queue {} open, and the two cannot share it: \
                 stop all its processes, and start them on one version",
                dir.shown()
            ))),
            _ => Err(Damage::to_file(dir.path(CONTROL), "it was changed while in use").into()),
        }
    }

    fn map(dir: &Dir) -> Result<Memory> {
        dir.checked("map", dir.sys.map(CONTROL, (MAX_SLOTS as usize + 1) * SLOT_WORDS))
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
        ((u64::from(slots) + 1) * SLOT_WORDS as u64 * 8).next_multiple_of(PAGE)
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

    pub fn slot(&self, index: u32) -> Slot<'_> {
        Slot::new(self, (index as usize + 1) * SLOT_WORDS)
    }

    /// Guards every journal's tail, the manifest and each process's own state.
    pub fn main_lock(&self) -> Lock<'_> {
        Lock::new(self, MAIN_LOCK)
    }

    /// Lets one process at a time prune. Taken before the main lock.
    pub fn chores_lock(&self) -> Lock<'_> {
        Lock::new(self, CHORES_LOCK)
    }

    /// Rung when a reader may find something new.
    pub fn ready(&self) -> Bell<'_> {
        Bell::new(self, READY_BELL)
    }

    /// Rung when a producer may find room.
    pub fn room(&self) -> Bell<'_> {
        Bell::new(self, ROOM_BELL)
    }

    /// Makes this process's waiting threads look at their `closed` flags.
    pub fn rouse(&self) {
        self.ready().ring();
        self.room().ring();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    /// Refuses this process any further lock, and gives up its seat.
    pub fn close(&self) {
        // Pairs with `Lock::take`: either it sees `closed`, or we see its count.
        self.closed.store(true, SeqCst);
        self.rouse();
        while self.holders.load(SeqCst) > 0 {
            self.sys().sleep(&0.into(), 0, MILLISECOND);
        }
        self.memory.detach();
        self.sys().release();
    }
}
