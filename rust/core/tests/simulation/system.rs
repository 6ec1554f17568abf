//! `Sys` and `File` for the running process, with the faults that a single call can have.

use std::fmt::Arguments;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use libc::{EBADF, EINTR, EIO, ENOENT, ENOSPC};
use stowq_core::sys::{Access, DirLock, File, Memory, Micros, SEATS, SECOND, Slept, Sys};

use crate::windows::LOCK;
use crate::world::{World, below, block, count, give_up_turn, is_alive, pause, step, world};

/// The sections that the core keeps open, and what one call has open beside them.
const KEPT_DESCRIPTORS: usize = 17;
const DESCRIPTORS_OF_A_CALL: usize = 7;
/// The steps of a change to the directory are few, and deserve more than their share of crashes.
const RISKY: u32 = 6;
const FRAME_BYTES: usize = 32 * 1024;
const SECTION_HEADER_BYTES: u64 = 32;

type Outcome<T> = Result<T, i32>;

fn call<T>(
    what: Arguments<'_>,
    risk: u32,
    effect: impl FnOnce(&mut World) -> Outcome<T>,
) -> io::Result<T> {
    if !step(risk) {
        return Err(io::Error::from_raw_os_error(EBADF));
    }
    world(|world| {
        let outcome = effect(world).map_err(io::Error::from_raw_os_error);
        if outcome.is_ok() {
            world.end_refusal();
        }
        match &outcome {
            Ok(_) => world.trace(what),
            Err(error) => world.trace(format_args!("{what}: {error}")),
        }
        outcome
    })
}

/// A step that touches no file.
fn light_step() {
    if !world(|world| world.thread().returns_at_once) {
        step(1);
    }
}

impl World {
    pub fn refuse<T>(&mut self, errno: i32) -> Outcome<T> {
        self.count(if errno == ENOSPC { "ENOSPC" } else { "EIO" });
        self.has_failed_a_call = true;
        Err(errno)
    }

    fn may_fail(&mut self, errnos: &[i32]) -> Outcome<()> {
        if !self.one_in(self.odds.failed_call) {
            return Ok(());
        }
        let errno = errnos[self.rng.usize(..errnos.len())];
        self.refuse(errno)
    }

    /// How many of `count` bytes a read or a write gets through.
    fn may_fall_short(&mut self, count: usize) -> Outcome<usize> {
        if count == 0 || !self.one_in(self.odds.short_call) {
            return Ok(count);
        }
        self.count("short reads and writes");
        if self.windows.is_some() {
            return Ok(self.rng.usize(1..=count));
        }
        Some(self.rng.usize(..count)).filter(|&count| count > 0).ok_or(EINTR)
    }

    fn inode(&self, name: &str) -> Outcome<usize> {
        self.disk.names.get(name).copied().ok_or(ENOENT)
    }
}

#[derive(Default)]
pub struct System {
    serial: AtomicU64,
}

/// The locks are bytes of one file, as on Linux, so that a process can die between any two of them.
impl System {
    const OPEN_LOCK_BYTE: u64 = 0;

    fn pid_byte(&self) -> u64 {
        self.pid().max(1).into()
    }

    fn lock_byte(&self, byte: u64, locked: bool) -> io::Result<bool> {
        call(format_args!("lock {byte:x} {locked}"), 1, |world| {
            if locked {
                world.open_the_lock_file()?;
            }
            let is_ours = *world.byte_locks.entry(byte).or_insert(world.running) == world.running;
            if is_ours && !locked {
                world.byte_locks.remove(&byte);
            }
            Ok(is_ours || !locked)
        })
    }

    fn locked_byte(&self, range: Range<u64>) -> io::Result<Option<u64>> {
        call(format_args!("probe {:x}", range.start), 1, |world| {
            let mut locks = world.byte_locks.range(range.clone());
            Ok(locks.find(|(_, holder)| **holder != world.running).map(|(&byte, _)| byte))
        })
    }
}

impl Sys for System {
    fn path(&self) -> &Path {
        Path::new("queue")
    }

    fn network_file_system(&self) -> io::Result<Option<String>> {
        call(format_args!("statfs"), 1, |world| Ok(world.network_file_system.map(str::to_owned)))
    }

    fn open(&self, name: &str, access: Access) -> io::Result<Box<dyn File>> {
        call(format_args!("open {name} {access:?}"), 1, |world| {
            world.may_fail(&[EIO])?;
            let inode = match (world.inode(name), access) {
                (Err(_), Access::Create | Access::Replace) => {
                    world.may_fail(&[ENOSPC])?;
                    world.disk.create(name)
                }
                (found, _) => found.and_then(|it| world.unless_scanned(it).map(|()| it))?,
            };
            if access == Access::Replace {
                world.unless_mapped(inode)?;
                world.disk.inodes[inode].resize(0);
            }
            world.disk.inodes[inode].descriptors += 1;
            let process = world.process();
            process.descriptors += 1;
            if process.descriptors > KEPT_DESCRIPTORS + process.threads * DESCRIPTORS_OF_A_CALL {
                world.fail("promise 6: a process has too many descriptors");
            }
            let failed_syncs = world.disk.inodes[inode].failed_syncs.into();
            Ok(Box::new(Descriptor { name: name.into(), inode, failed_syncs }) as Box<dyn File>)
        })
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        call(format_args!("rename {from} {to}"), RISKY, |world| {
            world.may_fail(&[EIO, ENOSPC])?;
            world.may_rename(world.inode(from)?, to)?;
            world.disk.relink(world.inode(from)?, Some(from), Some(to));
            if to.starts_with("items") {
                world.count("compactions");
            }
            Ok(())
        })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        call(format_args!("remove {name}"), RISKY, |world| {
            world.may_fail(&[EIO]).inspect_err(|_| _ = world.undeleted.insert(name.into()))?;
            world.may_remove(world.inode(name)?, name)?;
            world.disk.relink(world.inode(name)?, Some(name), None);
            if name.starts_with("items") {
                world.count("item sections deleted");
            } else if name.starts_with("ledger") {
                world.count("ledger sections deleted");
            } else if name.starts_with("index") {
                world.count("index sections deleted");
            }
            Ok(())
        })
    }

    fn list(&self) -> io::Result<Vec<String>> {
        call(format_args!("list"), 1, |world| {
            world.may_fail(&[EIO])?;
            let mut names: Vec<String> = world.disk.names.keys().cloned().collect();
            world.rng.shuffle(&mut names);
            Ok(names)
        })
    }

    fn free_space(&self) -> u64 {
        step(1);
        world(|world| world.disk.free() as u64)
    }

    fn sync_dir(&self) -> io::Result<()> {
        call(format_args!("sync the directory"), RISKY, |world| {
            world.may_fail(&[EIO, ENOSPC]).map(|()| world.disk.sync_names())
        })
    }

    fn sync_ancestors(&self) -> io::Result<()> {
        call(format_args!("sync the ancestors"), 1, |world| {
            world.may_fail(&[EIO]).map(|()| world.disk.is_rooted = true)
        })
    }

    fn map(&self, name: &str, words: usize) -> io::Result<Memory> {
        call(format_args!("map {name}"), 1, |world| {
            let inode = world.inode(name)?;
            world.note_mapping(inode, words * 8)?;
            Ok(Memory::on_heap(world.disk.inodes[inode].map()))
        })
    }

    fn maps_lengthen(&self) -> bool {
        world(|world| world.windows.is_some())
    }

    fn lock_dir(&self, lock: DirLock) -> io::Result<bool> {
        call(format_args!("flock {lock:?}"), 1, |world| {
            world.process().dir_lock = DirLock::Unlocked;
            let is_free = world.processes.iter().all(|other| match (lock, other.dir_lock) {
                (DirLock::Unlocked, _) | (_, DirLock::Unlocked) => true,
                both => both == (DirLock::Shared, DirLock::Shared),
            });
            if is_free {
                world.process().dir_lock = lock;
            }
            Ok(is_free)
        })
    }

    fn take_seat(&self, seat: u64) -> io::Result<bool> {
        self.lock_byte(seat, true)
    }

    fn find_live_seat(&self, seats: Range<u64>) -> io::Result<Option<u64>> {
        self.locked_byte(seats)
    }

    fn try_open_lock(&self) -> io::Result<bool> {
        let is_taken = self.lock_byte(Self::OPEN_LOCK_BYTE, true)?;
        if is_taken {
            self.lock_byte(self.pid_byte(), true).inspect_err(|_| self.release_open_lock())?;
        }
        Ok(is_taken)
    }

    fn open_lock_holder(&self) -> io::Result<Option<u32>> {
        Ok(self.locked_byte(1..SEATS.start)?.map(|byte| byte as u32))
    }

    fn release_open_lock(&self) {
        let _ = self.lock_byte(self.pid_byte(), false);
        let _ = self.lock_byte(Self::OPEN_LOCK_BYTE, false);
    }

    fn release(&self) {
        let _ = self.lock_dir(DirLock::Unlocked);
        let _ = call(format_args!("release"), 1, |world| {
            world.unlock_all(world.running);
            world.windows.iter_mut().for_each(|windows| windows.unmap(world.running, 0));
            Ok(())
        });
    }

    fn wall(&self) -> Micros {
        light_step();
        world(|world| {
            let wall = world.wall();
            let (earliest, latest) = world.thread().walls.unwrap_or((wall, wall));
            world.thread().walls = Some((earliest.min(wall), latest.max(wall)));
            wall
        })
    }

    fn monotonic(&self) -> Micros {
        light_step();
        world(|world| {
            // So that the dead wait for nothing. It is undone with all else that they do.
            world.now += if world.process().is_alive { 0 } else { SECOND };
            world.now
        })
    }

    fn random(&self) -> u64 {
        world(|world| world.rng.u64(..))
    }

    fn pid(&self) -> u32 {
        world(|world| world.running as u32)
    }

    fn serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    fn thread(&self) -> u64 {
        world(|world| world.running_thread as u64)
    }

    fn wait(&self, word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
        if !step(1) {
            // It may wait for another thread, which has yet to run to its end.
            give_up_turn();
            return Slept::TimedOut;
        }
        if word.load(Relaxed) != expected {
            return Slept::Woken;
        }
        world(|world| {
            world.thread().sleeps_on = Some((word.as_ptr().addr(), expected));
            world.thread().wakes_at = world.now + duration;
        });
        give_up_turn();
        world(|world| world.thread().sleeps_on.take()).map_or(Slept::Woken, |_| Slept::TimedOut)
    }

    fn notify(&self, word: &AtomicU32, previous: u32) {
        light_step();
        if is_alive() {
            world(|world| {
                let wakes = |&mut (at, seen): &mut (usize, u32)| {
                    at == word.as_ptr().addr() && (seen == previous || world.windows.is_none())
                };
                for thread in &mut world.threads {
                    if thread.sleeps_on.take_if(wakes).is_some() {
                        thread.wakes_at = 0;
                    }
                }
            });
        }
    }

    fn preempt(&self) {
        step(1);
    }

    fn yield_to_holder(&self) -> bool {
        block();
        true
    }
}

struct Descriptor {
    name: String,
    inode: usize,
    failed_syncs: AtomicU32,
}

impl Descriptor {
    fn check_for_locks(&self, world: &mut World) {
        if self.name == LOCK {
            world.fail("`lock` is read or written, which a byte lock on Windows would refuse");
        }
    }
}

impl File for Descriptor {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let wanted = buffer.len();
        call(format_args!("read {} {offset}+{wanted}", self.name), 1, |world| {
            self.check_for_locks(world);
            world.may_fail(&[EIO])?;
            let count = world.may_fall_short(wanted)?;
            let count = world.disk.inodes[self.inode].read(&mut buffer[..count], offset as usize);
            world.add("bytes read", count);
            if self.name.starts_with("index") {
                world.add("reads of the index", 1);
            }
            Ok(count)
        })
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let written =
            call(format_args!("write {} {offset}+{}", self.name, bytes.len()), 1, |world| {
                self.check_for_locks(world);
                world.may_fail(&[EIO, ENOSPC])?;
                if let Some(errno) = world.next_write_fails.take() {
                    return world.refuse(errno);
                }
                let room = world.disk.room_to_write(self.inode, offset as usize, bytes.len());
                if room == 0 {
                    return world.refuse(ENOSPC);
                }
                let count = world.may_fall_short(room)?;
                world.thread().has_written_a_ledger |= self.name.starts_with("ledger");
                let inode = &mut world.disk.inodes[self.inode];
                let grows = offset as usize + count > inode.cache.len();
                inode.write(&bytes[..count], offset as usize);
                world.add("growths", grows.into());
                if grows && offset >= SECTION_HEADER_BYTES && self.name.starts_with("items") {
                    world.check_max_bytes(0);
                }
                Ok(count)
            });
        // Batches of several frames are costly, so they are few, and crashes are drawn to them.
        if bytes.len() > FRAME_BYTES && bytes[0..8] != [0; 8] {
            count("writes of several frames");
            step(200);
        }
        written
    }

    fn length(&self) -> io::Result<u64> {
        call(format_args!("measure {}", self.name), 1, |world| {
            let inode = &world.disk.inodes[self.inode];
            Ok((inode.cache.len() + inode.padding) as u64)
        })
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        call(format_args!("truncate {} {length}", self.name), 1, |world| {
            world.may_fail(&[EIO])?;
            world.unless_mapped(self.inode)?;
            if !world.disk.has_room_to_cut(self.inode, length as usize) {
                world.count("refused cuts");
                world.has_failed_a_cut_with_no_reserve |= world.disk.used_by("reserve") == 0;
                return world.refuse(ENOSPC);
            }
            world.disk.inodes[self.inode].resize(length as usize);
            if self.name == "reserve" && std::mem::take(&mut world.is_reserve_growing) {
                world.reserve_was_small_at = world.steps;
            }
            Ok(())
        })
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        let end = range.end as usize;
        call(format_args!("allocate {} {range:?}", self.name), 1, |world| {
            world.may_fail(&[EIO, ENOSPC])?;
            if self.name == "reserve" && world.is_reserve_small() {
                world.is_reserve_growing = true;
            }
            let (room, inode) =
                (world.disk.room_for(self.inode), &mut world.disk.inodes[self.inode]);
            inode.allocate(end.min(room));
            if end > room { world.refuse(ENOSPC) } else { Ok(()) }
        })
    }

    /// It takes time, and covers only what was written before it began.
    fn sync(&self) -> io::Result<()> {
        let synced = call(format_args!("sync {}", self.name), 2, |world| {
            world.add("syncs", 1);
            if world.one_in(world.odds.failed_sync) {
                world.count("failed syncs");
                world.has_failed_a_call = true;
                world.disk.inodes[self.inode].fail_to_sync(&mut world.rng);
            } else {
                world.disk.inodes[self.inode].sync();
            }
            let errno = if world.rng.bool() { EIO } else { ENOSPC };
            let failed = world.disk.inodes[self.inode].failed_syncs;
            if self.failed_syncs.swap(failed, Relaxed) == failed { Ok(()) } else { Err(errno) }
        });
        pause(below(400) as Micros);
        // If the process dies here, no other is ever told of the failure.
        step(if synced.is_ok() { 2 } else { 100 });
        synced
    }

    fn evict(&self) -> io::Result<()> {
        call(format_args!("evict {}", self.name), 1, |world| {
            if world.windows.is_some() {
                return Err(libc::ENOSYS);
            }
            world.count("evictions that the core asked for");
            world.disk.has_forgotten |= world.disk.inodes[self.inode].evict();
            Ok(())
        })
    }

    /// As on btrfs, only an empty file can be made so.
    fn overwrite_in_place(&self) {
        let _ = call(format_args!("never copy {}", self.name), 1, |world| {
            let inode = &mut world.disk.inodes[self.inode];
            if world.disk.copies_on_write && !inode.is_never_copied {
                inode.resize(0);
                inode.is_never_copied = true;
            }
            Ok(())
        });
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        world(|world| {
            world.process().descriptors -= 1;
            world.disk.inodes[self.inode].descriptors -= 1;
        });
    }
}
