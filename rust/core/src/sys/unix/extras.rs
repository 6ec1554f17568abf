//! What only Linux offers. `no_extras.rs` does without.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;

use rustix::fs::{self, FallocateFlags, IFlags, OFlags};
use rustix::io::Errno;
use rustix::thread::futex::{self, WaitFlags, WaitPtr, WaitvFlags};
use rustix::time::{ClockId, clock_gettime};

use super::platform::timespec;
use super::rights::{Acl, Inode, Who};
use crate::sys::{Micros, SECOND};

const BTRFS: u32 = 0x9123_683e;

/// How far a time namespace has set this process's monotonic clock ahead of the machine's.
pub fn monotonic_offset() -> Micros {
    let read = || {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
        // The file describes the namespace of future children, which `unshare` has changed.
        let namespace = |name| std::fs::read_link(format!("/proc/self/ns/{name}")).ok();
        (namespace("time") == namespace("time_for_children")).then_some(())?;
        let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
        let mut numbers = line.split_whitespace().map(str::parse::<i64>);
        Some(numbers.next()?.ok()? * SECOND + numbers.next()?.ok()? / 1000)
    };
    read().unwrap_or(0)
}

/// Its value is the version in four bytes, then for each entry a tag, the rights and an id.
const ACL: &str = "system.posix_acl_access";
const ACL_VERSION: [u8; 4] = 2u32.to_le_bytes();

/// None if the file has only its mode.
pub fn read_acl(file: Inode<'_>) -> Option<Acl> {
    let mut value = [0; 4096];
    let length = match file {
        Inode::Open(file) => fs::fgetxattr(file, ACL, &mut value[..]),
        Inode::Named(path) => fs::lgetxattr(path, ACL, &mut value[..]),
    };
    let entries = value[..length.ok()?].strip_prefix(&ACL_VERSION)?.as_chunks().0;
    let entry = |&[tag, _, rights, _, a, b, c, d]: &[u8; 8]| {
        let id = u32::from_le_bytes([a, b, c, d]);
        let who = match tag {
            0x01 => Who::Owner,
            0x02 => Who::User(id),
            0x04 => Who::OwningGroup,
            0x08 => Who::Group(id),
            0x10 => Who::Mask,
            _ => Who::Others,
        };
        (who, rights.into())
    };
    Some(entries.iter().map(entry).collect())
}

/// Sets the mode too, and stores no list if the mode says it all.
pub fn write_acl(file: Inode<'_>, acl: &Acl) -> io::Result<()> {
    let mut value = ACL_VERSION.to_vec();
    for (who, rights) in acl {
        let (tag, id): (u16, u32) = match *who {
            Who::Owner => (0x01, u32::MAX),
            Who::User(id) => (0x02, id),
            Who::OwningGroup => (0x04, u32::MAX),
            Who::Group(id) => (0x08, id),
            Who::Mask => (0x10, u32::MAX),
            Who::Others => (0x20, u32::MAX),
        };
        value.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    Ok(match file {
        Inode::Open(file) => fs::fsetxattr(file, ACL, &value, fs::XattrFlags::empty()),
        Inode::Named(path) => fs::lsetxattr(path, ACL, &value, fs::XattrFlags::empty()),
    }?)
}

/// Stops reads from updating the access time, which would dirty the inode after each write.
/// Only a file's owner may ask.
pub fn skip_access_time(file: BorrowedFd<'_>) {
    let _ = fs::fcntl_setfl(file, OFlags::NOATIME);
}

pub fn allocate(file: BorrowedFd<'_>, range: Range<u64>) -> io::Result<()> {
    match fs::fallocate(file, FallocateFlags::empty(), range.start, range.end - range.start) {
        Err(Errno::OPNOTSUPP) => Err(io::ErrorKind::Unsupported.into()),
        result => Ok(result?),
    }
}

pub fn evict(file: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fs::fadvise(file, 0, None, fs::Advice::DontNeed)?)
}

pub fn is_btrfs(file: BorrowedFd<'_>) -> bool {
    fs::fstatfs(file).is_ok_and(|system| system.f_type as u32 == BTRFS)
}

/// Turns copy-on-write off. Only btrfs has the flag, and it takes effect only on an empty file.
pub fn overwrite_in_place(file: BorrowedFd<'_>) {
    if is_btrfs(file)
        && let Ok(flags) = fs::ioctl_getflags(file)
        && !flags.contains(IFlags::NOCOW)
        && fs::ftruncate(file, 0).is_ok()
    {
        let flags = flags.difference(IFlags::COMPRESSED) | IFlags::NOCOW;
        let _ = fs::ioctl_setflags(file, flags);
    }
}

/// False if the system cannot: `futex_waitv` came with Linux 5.16, and a sandbox may refuse it.
pub fn wait_on_many(words: &[(&AtomicU32, u32)], duration: Micros) -> bool {
    let waiter = |&(word, expected): &(&AtomicU32, u32)| {
        let mut waiter = futex::Wait::new();
        (waiter.uaddr, waiter.val) = (WaitPtr::new(word.as_ptr().cast()), expected.into());
        waiter.flags = WaitFlags::SIZE_U32;
        waiter
    };
    let waiters: Vec<_> = words.iter().map(waiter).collect();
    let end = clock_gettime(ClockId::Monotonic) + timespec(duration);
    let slept = futex::waitv(&waiters, WaitvFlags::empty(), Some(&end), ClockId::Monotonic);
    matches!(slept, Ok(_) | Err(Errno::AGAIN | Errno::TIMEDOUT | Errno::INTR))
}
