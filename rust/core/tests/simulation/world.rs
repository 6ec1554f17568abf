//! The machine: one clock, one disk, and processes whose threads take turns on one real thread.
//!
//! A thread is a coroutine that may lose its turn, or its process's life, at every call on `Sys`.
//! A killed process is run to its end at once, so that it frees its memory. Every call fails for
//! it, and what it does to the shared words is undone, so nothing of that can be seen.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use fastrand::Rng;
use stowq_core::sys::{DirLock, MILLISECOND, Micros, SECOND};

use crate::disk::Disk;
use crate::windows::Windows;

/// Far more than a seed takes, unless something goes round in circles.
const MAX_STEPS: u64 = 2_000_000;
/// What a ledger's snapshot takes before the events go, beside the copies that are under way.
const SNAPSHOT_BYTES: u64 = 16 * 1024;
/// A snapshot and a compaction may each be copying a few blocks.
const SMALL_COPIES: u64 = 16 * 1024;
/// When a thread wakes that waits for a mutex.
const BLOCKED: Micros = Micros::MAX;
/// With a reserve of this size, and half as much for each ledger, any choice can be recorded.
const AMPLE_RESERVE: usize = 48 * 1024;
const WALL_AT_BOOT: Micros = 1_800_000_000 * SECOND;

/// The odds of each mishap, as one in so many steps. Zero is never.
#[derive(Clone, Copy, Debug, Default)]
pub struct Odds {
    pub switch: u32,
    pub stop: u32,
    pub kill: u32,
    pub power_cut: u32,
    pub clock_step: u32,
    pub full_disk: u32,
    pub failed_call: u32,
    pub failed_sync: u32,
    pub short_call: u32,
    /// A virus scanner takes a file, as one in so many uses of its name.
    pub scan: u32,
    /// The kernel writes pages back, and evicts.
    pub stir: u32,
    /// Whether pages that a failed sync has missed may leave the cache.
    pub evicts: bool,
}

impl Odds {
    pub const CALM: Self = Self {
        switch: 4,
        stop: 0,
        kill: 0,
        power_cut: 0,
        clock_step: 0,
        full_disk: 0,
        failed_call: 0,
        failed_sync: 0,
        short_call: 0,
        scan: 0,
        stir: 64,
        evicts: false,
    };
}

pub struct Process {
    pub is_alive: bool,
    pub dir_lock: DirLock,
    pub descriptors: usize,
    /// How many of its threads have not ended.
    pub threads: usize,
    /// Whether a thread has begun to close its handle, so that the others find it closed.
    pub is_closing: bool,
}

/// A thread that gives up its turn may ask for another to be started.
type NewThread = Option<Box<dyn FnOnce()>>;

pub struct Thread {
    process: usize,
    pub has_ended: bool,
    pub wakes_at: Micros,
    /// The address of the word that it sleeps on, and the value that it saw there.
    pub sleeps_on: Option<(usize, u32)>,
    /// Keeps its turn from its last use of the disk until its call returns.
    pub returns_at_once: bool,
    /// The earliest and the latest that it has read on the wall clock, since this was cleared.
    pub walls: Option<(Micros, Micros)>,
    pub has_written_a_ledger: bool,
    yielder: *const Yielder<(), NewThread>,
}

#[derive(Default)]
pub struct World {
    pub seed: u64,
    pub rng: Rng,
    pub odds: Odds,
    pub disk: Disk,
    /// None is Linux.
    pub windows: Option<Windows>,
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    /// The process and the thread whose turn it is.
    pub running: usize,
    pub running_thread: usize,
    /// Locked bytes, each with its process.
    pub byte_locks: BTreeMap<u64, usize>,
    pub now: Micros,
    wall_offset: Micros,
    /// The latest that the wall clock has ever shown.
    pub latest_wall: Micros,
    pub clock_steps: u64,
    /// The last step at which a small reserve was made larger.
    pub reserve_was_small_at: u64,
    /// A small reserve has grown, and the core may not count that before it has cut the file to size.
    pub is_reserve_growing: bool,
    /// The next write fails with this error, whatever the odds.
    pub next_write_fails: Option<i32>,
    pub network_file_system: Option<&'static str>,
    /// Whether a call has been made to fail, so that errors are to be expected.
    pub has_failed_a_call: bool,
    pub has_failed_a_cut_with_no_reserve: bool,
    /// Whether the queue may refuse a write, and the most that its directory may take.
    pub has_limit: bool,
    pub max_bytes: Option<u64>,
    pub may_complete: bool,
    /// Files that the disk has refused to delete, or that a power cut has brought back. The queue
    /// no longer counts them.
    pub undeleted: BTreeSet<String>,
    pub is_power_cut: bool,
    pub steps: u64,
    pub failure: Option<String>,
    pub traces: bool,
    /// How often each thing has happened.
    pub tally: BTreeMap<&'static str, u64>,
}

thread_local! {
    static WORLD: RefCell<World> = RefCell::default();
    static STACKS: RefCell<Vec<DefaultStack>> = RefCell::default();
}

pub fn world<T>(look: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(look)
}

pub fn below(end: usize) -> usize {
    world(|world| world.rng.usize(..end))
}

pub fn one_in(odds: u32) -> bool {
    world(|world| world.one_in(odds))
}

pub fn pick<T: Copy>(choices: &[T]) -> T {
    choices[below(choices.len())]
}

pub fn now() -> Micros {
    world(|world| world.now)
}

pub fn is_alive() -> bool {
    world(|world| world.process().is_alive)
}

pub fn count(what: &'static str) {
    world(|world| world.count(what));
}

pub fn has_happened(what: &str) -> bool {
    world(|world| world.tally.contains_key(what))
}

pub fn trace(what: impl Display) {
    world(|world| world.trace(what));
}

/// Ends the seed.
pub fn fail(why: impl Display) {
    world(|world| world.fail(why));
}

/// Fails the seed unless `$condition` holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($why:tt)+) => {
        if !$condition {
            $crate::world::fail(format!($($why)+));
        }
    };
}

impl World {
    pub fn new(seed: u64, traces: bool) -> Self {
        let mut world = Self { seed, rng: Rng::with_seed(seed), traces, ..Self::default() };
        world.disk.page_bytes = [64, 512, 4096][world.rng.usize(..3)];
        (world.now, world.wall_offset, world.odds) = (SECOND, WALL_AT_BOOT, Odds::CALM);
        world
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        odds > 0 && self.rng.u32(..odds) == 0
    }

    pub fn process(&mut self) -> &mut Process {
        &mut self.processes[self.running]
    }

    pub fn thread(&mut self) -> &mut Thread {
        &mut self.threads[self.running_thread]
    }

    pub fn first_thread(&mut self, process: usize) -> &mut Thread {
        self.threads.iter_mut().find(|thread| thread.process == process).expect("it was started")
    }

    pub fn count(&mut self, what: &'static str) {
        self.trace(format_args!("** {what}"));
        self.add(what, 1);
    }

    pub fn add(&mut self, what: &'static str, amount: usize) {
        *self.tally.entry(what).or_default() += amount as u64;
    }

    pub fn trace(&self, what: impl Display) {
        if self.traces && self.failure.is_none() {
            println!("{:>10} p{} t{} {what}", self.now, self.running, self.running_thread);
        }
    }

    pub fn fail(&mut self, why: impl Display) {
        self.trace(format_args!("!! {why}"));
        self.failure.get_or_insert_with(|| why.to_string());
    }

    pub fn wall(&mut self) -> Micros {
        self.latest_wall = self.latest_wall.max(self.now + self.wall_offset);
        self.now + self.wall_offset
    }

    pub fn step_clock(&mut self, by: Micros) {
        self.wall_offset += by;
        self.clock_steps += 1;
    }

    pub fn is_reserve_small(&self) -> bool {
        let ledgers = self.disk.names.keys().filter_map(|name| name.strip_prefix("ledger"));
        let ledgers: BTreeSet<_> = ledgers.map(|name| name.split('-').next()).collect();
        self.disk.used_by("reserve") < AMPLE_RESERVE + ledgers.len() * AMPLE_RESERVE / 2
    }

    pub fn unlock_all(&mut self, process: usize) {
        self.processes[process].dir_lock = DirLock::Unlocked;
        self.byte_locks.retain(|_, holder| *holder != process);
    }

    /// A process ends with its last thread.
    fn end_thread(&mut self) {
        self.thread().has_ended = true;
        self.process().threads -= 1;
        if self.process().threads == 0 {
            self.process().is_alive = false;
            self.unlock_all(self.running);
            if self.windows.is_some() {
                let time = self.now + self.choose_hold();
                self.windows.iter_mut().for_each(|windows| windows.unmap(self.running, time));
            }
        }
    }

    pub fn check_max_bytes(&mut self, leeway: u64) {
        let Some(cap) = self.max_bytes else { return };
        let excused: usize = self.undeleted.iter().map(|name| self.disk.used_by(name)).sum();
        let used = self.disk.used() - excused - self.spared_bytes();
        if used as u64 > cap + leeway {
            self.fail(format!("max_bytes is {cap}, and the queue takes {used}"));
        }
    }

    /// A ledger file may always be copied. Messages may once the cap is passed without the copy.
    fn largest_copy(&self, cap: u64) -> u64 {
        // The queue's own count may be this much too high.
        let counted = (self.disk.used() + 3 * 4096) as u64;
        let files = self.disk.names.keys().map(|name| (name, self.disk.used_by(name) as u64));
        let may_be_copy = |name: &str, size| name.starts_with("ledger") || counted > cap + size;
        files.filter(|(name, size)| may_be_copy(name, *size)).map(|file| file.1).max().unwrap_or(0)
    }

    /// Lets anything happen. True if the running thread has to give up its turn.
    fn roll(&mut self, risk: u32) -> bool {
        let odds = self.odds;
        self.steps += 1;
        self.now += self.rng.i64(1..20);
        if self.steps > MAX_STEPS {
            self.fail("it never ends");
        }
        if let Some(cap) = self.max_bytes {
            self.check_max_bytes(SNAPSHOT_BYTES + self.largest_copy(cap).max(SMALL_COPIES));
        }
        if self.one_in(odds.stir) {
            self.disk.stir(&mut self.rng, odds.evicts);
        }
        if self.one_in(odds.clock_step) {
            self.count("clock steps");
            let by = self.rng.i64(-5 * SECOND..5 * SECOND);
            self.step_clock(by);
        }
        if self.one_in(odds.full_disk) {
            let nearly_full = self.disk.taken() + 4096 * self.rng.usize(..3);
            self.disk.capacity = self.disk.capacity.xor(Some(nearly_full));
        }
        if self.one_in(odds.power_cut.div_ceil(risk)) {
            self.is_power_cut = true;
        } else if self.one_in(odds.kill.div_ceil(risk)) {
            self.count("kills");
            self.process().is_alive = false;
        } else if self.one_in(odds.stop.div_ceil(risk)) {
            self.count("stops");
            self.thread().wakes_at = self.now + (MILLISECOND << self.rng.u32(..13));
        } else {
            return self.failure.is_some() || self.one_in(odds.switch);
        }
        true
    }

    /// Skips ahead if all are asleep.
    fn choose(&mut self) -> Option<usize> {
        let alive = || self.threads.iter().enumerate().filter(|(_, thread)| !thread.has_ended);
        let now = self.now.max(alive().map(|(_, thread)| thread.wakes_at).min()?);
        assert!(now != BLOCKED, "the threads wait for each other's mutexes");
        let awake = || alive().filter(|(_, thread)| thread.wakes_at <= now);
        let (chosen, _) = awake().nth(self.rng.usize(..awake().count()))?;
        self.now = now;
        Some(chosen)
    }
}

fn suspend(new_thread: NewThread) {
    let yielder = world(|world| world.thread().yielder);
    // SAFETY: only a running thread gets here, and its yielder lives as long as its body.
    unsafe { &*yielder }.suspend(new_thread);
}

pub fn give_up_turn() {
    suspend(None);
}

/// Starts another thread in the running process.
pub fn start_thread(body: impl FnOnce() + 'static) {
    suspend(Some(Box::new(body)));
}

/// Waits until another thread of the process has had the chance to unlock a mutex.
pub fn block() {
    world(|world| {
        world.count("waits for a mutex");
        world.thread().wakes_at = BLOCKED;
    });
    give_up_turn();
}

/// A point at which anything may happen, `risk` times as likely as usual. False for the dead.
pub fn step(risk: u32) -> bool {
    let must_yield = world(|world| {
        if std::thread::panicking() && world.process().is_alive {
            world.fail("the core panicked");
            world.process().is_alive = false;
        }
        world.process().is_alive && world.roll(risk)
    });
    if must_yield {
        give_up_turn();
    }
    is_alive()
}

/// Lets time pass for the running thread.
pub fn pause(duration: Micros) {
    if is_alive() {
        world(|world| world.thread().wakes_at = world.now + duration);
        give_up_turn();
    }
}

#[derive(Default)]
pub struct Scheduler {
    /// The threads that have not ended, by number.
    bodies: BTreeMap<usize, Coroutine<(), NewThread, ()>>,
}

impl Scheduler {
    /// Starts a process, and returns its number.
    pub fn spawn(&mut self, body: impl FnOnce() + 'static) -> usize {
        let process = world(|world| {
            world.processes.push(Process {
                is_alive: true,
                dir_lock: DirLock::Unlocked,
                descriptors: 0,
                threads: 0,
                is_closing: false,
            });
            world.processes.len() - 1
        });
        self.spawn_thread(process, body);
        process
    }

    /// Starts a thread in `process`, and returns the thread's number.
    pub fn spawn_thread(&mut self, process: usize, body: impl FnOnce() + 'static) -> usize {
        let stack = STACKS.with_borrow_mut(Vec::pop).unwrap_or_default();
        let coroutine = Coroutine::with_stack(stack, |yielder: &Yielder<(), NewThread>, ()| {
            world(|world| world.thread().yielder = yielder);
            if catch_unwind(AssertUnwindSafe(body)).is_err() && is_alive() {
                fail("the core panicked");
            }
        });
        let number = world(|world| {
            world.processes[process].threads += 1;
            world.threads.push(Thread {
                process,
                has_ended: false,
                wakes_at: 0,
                sleeps_on: None,
                returns_at_once: false,
                walls: None,
                has_written_a_ledger: false,
                yielder: std::ptr::null(),
            });
            world.threads.len() - 1
        });
        self.bodies.insert(number, coroutine);
        number
    }

    /// How many processes there are.
    pub fn alive(&self) -> usize {
        world(|world| world.processes.iter().filter(|process| process.threads > 0).count())
    }

    fn resume(&mut self, number: usize) {
        let (process, steps) = world(|world| {
            (world.running, world.running_thread) = (world.threads[number].process, number);
            (world.running, world.steps)
        });
        match self.bodies.get_mut(&number).expect("it has not ended").resume(()) {
            CoroutineResult::Yield(None) => {}
            CoroutineResult::Yield(Some(body)) => _ = self.spawn_thread(process, body),
            CoroutineResult::Return(()) => {
                let stack = self.bodies.remove(&number).expect("it just ran").into_stack();
                STACKS.with_borrow_mut(|stacks| stacks.push(stack));
                world(World::end_thread);
            }
        }
        world(|world| {
            // A thread that only found its mutex still locked has unlocked nothing.
            if world.steps > steps || world.thread().wakes_at != BLOCKED {
                for (other, thread) in world.threads.iter_mut().enumerate() {
                    if other != number && thread.process == process && thread.wakes_at == BLOCKED {
                        thread.wakes_at = 0;
                    }
                }
            }
        });
    }

    pub fn kill(&mut self, process: usize) {
        let (now, words): (_, Vec<u64>) = world(|world| {
            world.processes[process].is_alive = false;
            (world.now, world.disk.mappings().map(|word| word.load(Relaxed)).collect())
        });
        // By turns, since one may wait for a lock that another holds.
        let mut rounds = 0..MAX_STEPS / 100;
        while world(|world| world.processes[process].threads > 0) {
            // A loop that uses no file goes on in the dead, and is why the seed failed, if it has.
            if rounds.next().is_none() {
                let (seed, why) = world(|world| (world.seed, world.failure.clone()));
                panic!("seed {seed} failed: {}", why.as_deref().unwrap_or("the dead never end"));
            }
            let is_its = |&number: &usize| world(|world| world.threads[number].process) == process;
            let threads: Vec<usize> = self.bodies.keys().copied().filter(is_its).collect();
            threads.into_iter().for_each(|number| self.resume(number));
        }
        world(|world| {
            world.now = now;
            world.disk.mappings().zip(words).for_each(|(word, was)| word.store(was, Relaxed));
        });
    }

    pub fn kill_all(&mut self) {
        while let Some((&number, _)) = self.bodies.first_key_value() {
            self.kill(world(|world| world.threads[number].process));
        }
    }

    /// Gives one thread a turn. False once there is none, or the power or the seed has failed.
    pub fn turn(&mut self) -> bool {
        let Some(number) = world(World::choose) else { return false };
        self.resume(number);
        if !is_alive() && world(|world| world.process().threads > 0) {
            self.kill(world(|world| world.running));
        }
        let is_over = world(|world| world.is_power_cut || world.failure.is_some());
        if is_over {
            self.kill_all();
        }
        !is_over
    }

    /// Runs `body` as the only process.
    pub fn run(body: impl FnOnce() + 'static) {
        let mut scheduler = Self::default();
        scheduler.spawn(body);
        while scheduler.turn() {}
    }
}

/// Has the running process killed.
pub fn die() {
    if is_alive() {
        world(|world| world.process().is_alive = false);
        give_up_turn();
    }
}

/// Nothing may be running.
pub fn cut_power() {
    world(|world| {
        world.count("power cuts");
        let before = world.disk.names.clone();
        world.disk.cut_power(&mut world.rng);
        let back = world.disk.names.keys().filter(|name| !before.contains_key(*name));
        world.undeleted.extend(back.cloned());
        world.is_power_cut = false;
        world.windows.iter_mut().for_each(Windows::reboot);
        // The monotonic clock starts again.
        world.wall_offset += world.now;
        world.now = SECOND;
    });
}
