//! The calls that every Unix needs and spells in its own way, on Linux.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;

use rustix::fs;
use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};

use crate::sys::{Micros, SECOND, Slept};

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

pub fn sync(file: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fs::fdatasync(file)?)
}

pub fn sync_dir(dir: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fs::fsync(dir)?)
}

pub fn timespec(duration: Micros) -> Timespec {
    Timespec { tv_sec: duration / SECOND, tv_nsec: duration % SECOND * 1000 }
}

pub fn wait(word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
    match futex::wait(word, Flags::empty(), expected, Some(&timespec(duration))) {
        Err(Errno::TIMEDOUT) => Slept::TimedOut,
        Err(Errno::INTR) => Slept::Signalled,
        _ => Slept::Woken,
    }
}

pub use wait as wait_privately;

pub fn notify(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}
