//! Surviving a store to a mapped file when the disk is full.
//!
//! btrfs may want new space for such a store: after a snapshot, and on some kernels after every
//! write-back. With none free it sends SIGBUS. The handler here gives up a piece of the queue's
//! reserve, or failing that waits for space, and the store is tried again. To the other processes
//! that is no different from a process that was stopped for a while.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicUsize};
use std::time::Duration;
use std::{mem, ptr};

use rustix::fs::{self, AtFlags, Mode, OFlags, StatVfsMountFlags};

use super::fork::without_fork;
use crate::sys::{RESERVE, RESERVE_PIECE};

const PAUSE: Duration = Duration::from_millis(100);
const WAITING: &[u8] = b"stowq: a queue's btrfs disk is full, and its reserve frees nothing. \
    This process waits until space is freed: delete some files or a snapshot\n";

/// A mapping that the handler looks after. The handler may take no lock, so these are never freed,
/// only used again.
#[derive(Default)]
pub(super) struct Guard {
    is_taken: AtomicBool,
    /// Stored last, and zero while the rest means nothing.
    start: AtomicUsize,
    length: AtomicUsize,
    dir: AtomicI32,
    /// The name of the mapped file in `dir`.
    name: AtomicPtr<c_char>,
    has_cut_reserve: AtomicBool,
    has_warned: AtomicBool,
    next: AtomicPtr<Guard>,
}

static GUARDS: AtomicPtr<Guard> = AtomicPtr::new(ptr::null_mut());
static EARLIER_ACTION: AtomicPtr<libc::sigaction> = AtomicPtr::new(ptr::null_mut());

fn guards() -> impl Iterator<Item = &'static Guard> {
    // SAFETY: every pointer in the list is null or leaked.
    let follow = |link: &AtomicPtr<Guard>| unsafe { link.load(SeqCst).as_ref() };
    std::iter::successors(follow(&GUARDS), move |guard| follow(&guard.next))
}

impl Guard {
    /// `dir` must stay open for as long as the mapping is touched.
    pub fn take(start: usize, length: usize, dir: BorrowedFd<'_>, name: CString) -> &'static Self {
        static INSTALL: Once = Once::new();
        without_fork(|| INSTALL.call_once(install));
        let guard =
            guards().find(|guard| !guard.is_taken.swap(true, SeqCst)).unwrap_or_else(|| {
                let guard = Box::leak(Box::new(Self { is_taken: true.into(), ..Self::default() }));
                let (pointer, guard) = (ptr::from_mut(guard), &*guard);
                let _ = GUARDS.fetch_update(SeqCst, SeqCst, |first| {
                    guard.next.store(first, SeqCst);
                    Some(pointer)
                });
                guard
            });
        guard.length.store(length, SeqCst);
        guard.dir.store(dir.as_raw_fd(), SeqCst);
        let earlier = guard.name.swap(name.into_raw(), SeqCst);
        if !earlier.is_null() {
            // SAFETY: it came from `into_raw`, and only a touch of its mapping, now gone, reads it.
            drop(unsafe { CString::from_raw(earlier) });
        }
        guard.start.store(start, SeqCst);
        guard
    }

    pub fn release(&self) {
        self.start.store(0, SeqCst);
        self.has_warned.store(false, SeqCst);
        self.is_taken.store(false, SeqCst);
    }

    /// Whether the handler has shortened the reserve since the last call.
    pub fn has_cut_reserve(&self) -> bool {
        self.has_cut_reserve.swap(false, SeqCst)
    }

    /// False if the fault at `address` is not this mapping's, or not for lack of space.
    fn make_room(&self, address: usize) -> bool {
        let start = self.start.load(SeqCst);
        let offset = address.wrapping_sub(start);
        if start == 0 || offset >= self.length.load(SeqCst) {
            return false;
        }
        // SAFETY: the mapping was just touched, so by the rule of `take` it is open.
        let dir = unsafe { BorrowedFd::borrow_raw(self.dir.load(SeqCst)) };
        // SAFETY: it is set before `start`, and freed only after the mapping has ended.
        let name = unsafe { CStr::from_ptr(self.name.load(SeqCst)) };
        let is_in_file = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)
            .is_ok_and(|file| offset < file.st_size as usize);
        let is_writable =
            fs::fstatvfs(dir).is_ok_and(|disk| !disk.f_flag.contains(StatVfsMountFlags::RDONLY));
        if !is_in_file || !is_writable {
            return false;
        }
        if cut_reserve(dir).is_some() {
            self.has_cut_reserve.store(true, SeqCst);
            return true;
        }
        if !self.has_warned.swap(true, SeqCst) {
            // SAFETY: the buffer is valid. Nothing else that prints is allowed in a handler.
            unsafe { libc::write(libc::STDERR_FILENO, WAITING.as_ptr().cast(), WAITING.len()) };
        }
        std::thread::sleep(PAUSE);
        true
    }
}

fn cut_reserve(dir: BorrowedFd<'_>) -> Option<()> {
    let flags = OFlags::WRONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let file = fs::openat(dir, RESERVE, flags, Mode::empty()).ok()?;
    let length = Some(fs::fstat(&file).ok()?.st_size as u64).filter(|&length| length > 0)?;
    fs::ftruncate(&file, length.saturating_sub(RESERVE_PIECE)).ok()?;
    fs::fsync(&file).ok()
}

fn install() {
    // SAFETY: zeros are a valid `sigaction`, and the handler finds the earlier one from the start.
    unsafe {
        let earlier = Box::into_raw(Box::new(mem::zeroed()));
        libc::sigaction(libc::SIGBUS, ptr::null(), earlier);
        EARLIER_ACTION.store(earlier, SeqCst);
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Plain = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the kernel gives a valid `info`, and the earlier action's flags say how it is called.
    unsafe {
        if (*info).si_code == libc::BUS_ADRERR
            && guards().any(|guard| guard.make_room((*info).si_addr() as usize))
        {
            return;
        }
        let earlier = &*EARLIER_ACTION.load(SeqCst);
        match earlier.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, earlier, ptr::null_mut());
                libc::raise(signal);
            }
            handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, WithInfo>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, Plain>(handler)(signal),
        }
    }
}
