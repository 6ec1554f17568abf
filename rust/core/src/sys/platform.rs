//! What differs between Linux and macOS.

pub(super) use imp::*;

#[cfg(target_os = "linux")]
mod imp {
    use std::io;
    use std::ops::Range;
    use std::os::fd::BorrowedFd;
    use std::sync::atomic::AtomicU32;

    use rustix::fs::{self, FallocateFlags, IFlags, OFlags};
    use rustix::io::Errno;
    use rustix::thread::futex::{self, Flags, Timespec, WaitFlags, WaitPtr, WaitvFlags};
    use rustix::time::{ClockId, clock_gettime};

    use crate::sys::rights::{Acl, Inode, Who};
    use crate::sys::{Micros, SECOND, Slept};

    const BTRFS: u32 = 0x9123_683e;
    const FUSE: u32 = 0x6573_5546;
    /// `statfs` types whose locks or mappings are not coherent between machines.
    const NETWORK_FILE_SYSTEMS: [(u32, &str); 16] = [
        (0x0116_1970, "GFS2"),
        (0x7461_636f, "OCFS2"),
        (0x1983_0326, "BeeGFS"),
        (0x2003_0528, "OrangeFS"),
        (0x786f_4256, "a VirtualBox shared folder"),
        (0x6969, "NFS"),
        (0x517b, "SMB"),
        (0xfe53_4d42, "SMB"),
        (0xff53_4d42, "SMB"),
        (0x0102_1997, "9P"),
        (0x5346_414f, "AFS"),
        (0x6b41_4653, "AFS"),
        (0x00c3_6400, "Ceph"),
        (0x7375_7245, "Coda"),
        (0x0bd0_0bd0, "Lustre"),
        (0x4750_4653, "GPFS"),
    ];

    pub fn network_file_system(dir: BorrowedFd<'_>) -> io::Result<Option<String>> {
        let kind = fs::fstatfs(dir)?.f_type as u32;
        if kind != FUSE {
            let known = NETWORK_FILE_SYSTEMS.iter().find(|known| known.0 == kind);
            return Ok(known.map(|known| known.1.to_owned()));
        }
        // Any program can serve FUSE, so only those that are local by nature pass.
        let name = mount_type(fs::fstat(dir)?.st_dev).unwrap_or_else(|| "FUSE".to_owned());
        let is_local = name.starts_with("fuseblk") || name == "fuse.fuse-overlayfs";
        Ok((!is_local).then_some(name))
    }

    /// In `mountinfo` a line's third field is the device, and the type follows a lone dash.
    fn mount_type(device: fs::Dev) -> Option<String> {
        let device = format!("{}:{}", fs::major(device), fs::minor(device));
        let mounts = std::fs::read("/proc/self/mountinfo").ok()?;
        let mounts = String::from_utf8_lossy(&mounts);
        let line = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device))?;
        line.split(' ').skip_while(|&field| field != "-").nth(1).map(str::to_owned)
    }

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
            value.extend(
                [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat(),
            );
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

    pub fn sync(file: BorrowedFd<'_>) -> io::Result<()> {
        Ok(fs::fdatasync(file)?)
    }

    pub fn sync_dir(dir: BorrowedFd<'_>) -> io::Result<()> {
        Ok(fs::fsync(dir)?)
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

    fn timespec(duration: Micros) -> Timespec {
        Timespec { tv_sec: duration / SECOND, tv_nsec: duration % SECOND * 1000 }
    }

    pub fn wait(word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
        match futex::wait(word, Flags::empty(), expected, Some(&timespec(duration))) {
            Err(Errno::TIMEDOUT) => Slept::TimedOut,
            Err(Errno::INTR) => Slept::Signalled,
            _ => Slept::Woken,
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

    pub fn notify(word: &AtomicU32) {
        let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
    }
}

#[cfg(target_os = "macos")]
mod imp {
    use std::io;
    use std::ops::Range;
    use std::os::fd::BorrowedFd;
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
    use std::time::{Duration, Instant};

    use rustix::fs;

    use crate::sys::rights::{Acl, Inode};
    use crate::sys::{Micros, Slept};

    pub fn network_file_system(dir: BorrowedFd<'_>) -> io::Result<Option<String>> {
        let local = fs::fstatfs(dir)?.f_flags & libc::MNT_LOCAL as u32 != 0;
        Ok((!local).then(|| "a remote volume".to_owned()))
    }

    pub fn monotonic_offset() -> Micros {
        0
    }

    /// Access control lists here are of another kind, so only the mode is used.
    pub fn read_acl(_: Inode<'_>) -> Option<Acl> {
        None
    }

    pub fn write_acl(_: Inode<'_>, _: &Acl) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn skip_access_time(_: BorrowedFd<'_>) {}

    /// Plain `fsync` stops at the drive's cache here.
    pub fn sync(file: BorrowedFd<'_>) -> io::Result<()> {
        Ok(fs::fcntl_fullfsync(file)?)
    }

    pub fn sync_dir(dir: BorrowedFd<'_>) -> io::Result<()> {
        sync(dir)
    }

    pub fn allocate(_: BorrowedFd<'_>, _: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn evict(_: BorrowedFd<'_>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn is_btrfs(_: BorrowedFd<'_>) -> bool {
        false
    }

    pub fn overwrite_in_place(_: BorrowedFd<'_>) {}

    /// Older macOS has no public futex, so this polls the word, with exponential backoff.
    pub fn wait(word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
        let deadline = Instant::now() + Duration::from_micros(duration as u64);
        let mut nap = Duration::from_micros(50);
        while word.load(SeqCst) == expected {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Slept::TimedOut;
            };
            std::thread::sleep(nap.min(left));
            nap = (nap * 2).min(Duration::from_millis(5));
        }
        Slept::Woken
    }

    pub fn wait_on_many(_: &[(&AtomicU32, u32)], _: Micros) -> bool {
        false
    }

    pub fn notify(_: &AtomicU32) {}
}
