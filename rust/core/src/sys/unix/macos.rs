//! The calls that every Unix needs and spells in its own way, on macOS.

use std::convert::Infallible;
use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::mem::transmute;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::fs;
use rustix::io::Errno;

use crate::sys::{Micros, PerProcess, Slept};

pub fn network_file_system(dir: BorrowedFd<'_>) -> io::Result<Option<String>> {
    let local = fs::fstatfs(dir)?.f_flags & libc::MNT_LOCAL as u32 != 0;
    Ok((!local).then(|| "a remote volume".to_owned()))
}

/// Plain `fsync` stops at the drive's cache here. It is all that some file systems have.
pub fn sync(file: BorrowedFd<'_>) -> io::Result<()> {
    match fs::fcntl_fullfsync(file) {
        Err(Errno::NOTSUP | Errno::NOTTY | Errno::INVAL) => Ok(fs::fsync(file)?),
        synced => Ok(synced?),
    }
}

pub fn sync_dir(dir: BorrowedFd<'_>) -> io::Result<()> {
    sync(dir)
}

/// The address, the expected value and its size, flags, a clock, and a timeout in nanoseconds.
type WaitOnAddress = unsafe extern "C" fn(*mut c_void, u64, usize, u32, u32, u64) -> c_int;
/// The address, the value's size, and flags.
type WakeByAddress = unsafe extern "C" fn(*mut c_void, usize, u32) -> c_int;

type Futex = Option<(WaitOnAddress, WakeByAddress)>;

fn futex() -> Futex {
    static FUTEX: PerProcess<Futex> = PerProcess::new();
    let Ok(futex) = FUTEX.get_or_try(|| Ok::<_, Infallible>(find_futex()));
    *futex
}

/// They came with macOS 14.4, so they are looked up and not linked.
fn find_futex() -> Futex {
    // SAFETY: the name ends with a zero.
    let find = |name: &CStr| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    let wait = find(c"os_sync_wait_on_address_with_timeout");
    let wake = find(c"os_sync_wake_by_address_all");
    // SAFETY: these are their types in `os/os_sync_wait_on_address.h`, and null becomes None.
    unsafe {
        let wait = transmute::<*mut c_void, Option<WaitOnAddress>>(wait);
        wait.zip(transmute::<*mut c_void, Option<WakeByAddress>>(wake))
    }
}

pub fn wait(word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
    wait_with(libc::OS_SYNC_WAIT_ON_ADDRESS_SHARED, word, expected, duration)
}

/// For a word in this process's own memory. A shared wait is known by its page, and would miss its
/// wake-up once a fork has made the page be copied.
pub fn wait_privately(word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
    wait_with(libc::OS_SYNC_WAIT_ON_ADDRESS_NONE, word, expected, duration)
}

fn wait_with(flags: u32, word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
    let Some((wait, _)) = futex() else { return poll(word, expected, duration) };
    let clock = libc::OS_CLOCK_MACH_ABSOLUTE_TIME;
    // A timeout of zero is refused.
    let nanoseconds = (duration as u64).saturating_mul(1000).max(1);
    // SAFETY: the word is aligned, and outlives the call.
    if unsafe { wait(word.as_ptr().cast(), expected.into(), 4, flags, clock, nanoseconds) } >= 0 {
        return Slept::Woken;
    }
    match io::Error::last_os_error().raw_os_error() {
        Some(libc::ETIMEDOUT) => Slept::TimedOut,
        Some(libc::EINTR) => Slept::Signalled,
        _ => poll(word, expected, duration),
    }
}

pub fn notify(word: &AtomicU32) {
    if let Some((_, wake)) = futex() {
        for flags in [libc::OS_SYNC_WAKE_BY_ADDRESS_SHARED, libc::OS_SYNC_WAKE_BY_ADDRESS_NONE] {
            // SAFETY: as in `wait_with`.
            unsafe { wake(word.as_ptr().cast(), 4, flags) };
        }
    }
}

fn poll(word: &AtomicU32, expected: u32, duration: Micros) -> Slept {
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
