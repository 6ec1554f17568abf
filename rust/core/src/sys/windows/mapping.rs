//! A file in memory, shared with every process that maps it.
//!
//! A mapped file cannot be deleted, so a closed queue must give up its view while other threads may
//! still touch the words. Windows cannot replace a view in one step. A placeholder keeps the
//! addresses meanwhile, and a thread that faults on it is made to try again.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Once, PoisonError, RwLock};

use windows_sys::Win32::Foundation::EXCEPTION_ACCESS_VIOLATION;
use windows_sys::Win32::System::Diagnostics::Debug::{
    AddVectoredExceptionHandler, EXCEPTION_CONTINUE_EXECUTION, EXCEPTION_CONTINUE_SEARCH,
    EXCEPTION_POINTERS,
};
use windows_sys::Win32::System::Memory::*;
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use super::files;

const PAGE: usize = 4096;

struct Mapped {
    end: usize,
    /// None once it is detached.
    file: Option<(u64, u64)>,
}

/// By their first addresses.
static MAPPINGS: RwLock<BTreeMap<usize, Mapped>> = RwLock::new(BTreeMap::new());

fn change_mappings(change: impl FnOnce(&mut BTreeMap<usize, Mapped>)) {
    change(&mut MAPPINGS.write().unwrap_or_else(PoisonError::into_inner));
}

/// Calls `look` with the mapping that has `address`, and the offset in it.
fn with_mapping<T>(address: usize, look: impl FnOnce(&Mapped, usize) -> Option<T>) -> Option<T> {
    let mappings = MAPPINGS.read().unwrap_or_else(PoisonError::into_inner);
    let (start, mapped) = mappings.range(..=address).next_back()?;
    (address < mapped.end).then(|| look(mapped, address - start))?
}

/// The identity of the file that is mapped at `address`, and the offset in it.
pub fn place_of(address: usize) -> Option<((u64, u64), usize)> {
    with_mapping(address, |mapped, offset| Some((mapped.file?, offset)))
}

unsafe extern "system" fn on_exception(exception: *mut EXCEPTION_POINTERS) -> i32 {
    // SAFETY: the system passes valid pointers.
    let record = unsafe { &*(*exception).ExceptionRecord };
    // `detach` holds the list's lock, so this also waits for it.
    match record.ExceptionCode == EXCEPTION_ACCESS_VIOLATION
        && with_mapping(record.ExceptionInformation[1], |_, _| Some(())).is_some()
    {
        true => EXCEPTION_CONTINUE_EXECUTION,
        false => EXCEPTION_CONTINUE_SEARCH,
    }
}

pub struct Mapping {
    pub base: NonNull<c_void>,
    pub bytes: usize,
    is_view: AtomicBool,
}

/// Allocates at `base`, or anywhere if that is null.
fn allocate(base: *const c_void, bytes: usize, kind: u32, rights: u32) -> Option<NonNull<c_void>> {
    // SAFETY: the call fails, and changes nothing, unless the addresses are free or a placeholder.
    NonNull::new(unsafe { VirtualAlloc2(null_mut(), base, bytes, kind, rights, null_mut(), 0) })
}

impl Mapping {
    /// The file is lengthened to `bytes` if it is shorter.
    pub fn new(file: &File, bytes: usize) -> io::Result<Self> {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler is a plain function, and Python never unloads an extension.
        HANDLER.call_once(|| _ = unsafe { AddVectoredExceptionHandler(1, Some(on_exception)) });
        let (identity, bytes) = (files::identity(file)?, bytes.next_multiple_of(PAGE));
        // SAFETY: the file is open, and the call gives a new handle or null.
        let section = unsafe {
            let file = file.as_raw_handle();
            let made = CreateFileMappingW(file, null(), PAGE_READWRITE, 0, bytes as u32, null());
            OwnedHandle::try_from(HandleOrNull::from_raw_handle(made))
        };
        let section = section.map_err(|_| io::Error::last_os_error())?;
        let base = allocate(null(), bytes, MEM_RESERVE | MEM_RESERVE_PLACEHOLDER, PAGE_NOACCESS)
            .ok_or_else(io::Error::last_os_error)?;
        let mapping = Self { base, bytes, is_view: false.into() };
        // SAFETY: the view takes the place of our own placeholder.
        let view = unsafe {
            let (section, process) = (section.as_raw_handle(), GetCurrentProcess());
            let (kind, rights) = (MEM_REPLACE_PLACEHOLDER, PAGE_READWRITE);
            MapViewOfFile3(section, process, base.as_ptr(), 0, bytes, kind, rights, null_mut(), 0)
        };
        if view.Value.is_null() {
            return Err(io::Error::last_os_error());
        }
        mapping.is_view.store(true, SeqCst);
        let mapped = Mapped { end: base.addr().get() + bytes, file: Some(identity) };
        change_mappings(|mappings| _ = mappings.insert(base.addr().get(), mapped));
        Ok(mapping)
    }

    /// The file's space is allocated, so a store never needs the reserve.
    pub fn has_cut_reserve(&self) -> bool {
        false
    }

    fn view(&self) -> MEMORY_MAPPED_VIEW_ADDRESS {
        MEMORY_MAPPED_VIEW_ADDRESS { Value: self.base.as_ptr() }
    }

    pub fn detach(&self) {
        change_mappings(|mappings| {
            // SAFETY: it is our own view, and `on_exception` covers the time until it is replaced.
            if self.is_view.load(SeqCst)
                && unsafe { UnmapViewOfFileEx(self.view(), MEM_PRESERVE_PLACEHOLDER) } != 0
            {
                self.is_view.store(false, SeqCst);
                mappings.entry(self.base.addr().get()).and_modify(|mapped| mapped.file = None);
                let kind = MEM_RESERVE | MEM_COMMIT | MEM_REPLACE_PLACEHOLDER;
                if allocate(self.base.as_ptr(), self.bytes, kind, PAGE_READWRITE).is_none() {
                    let layout = std::alloc::Layout::array::<u8>(self.bytes);
                    std::alloc::handle_alloc_error(layout.expect("it was mapped"));
                }
            }
        });
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        change_mappings(|mappings| _ = mappings.remove(&self.base.addr().get()));
        // SAFETY: the addresses are our own, and nothing borrows them any more.
        unsafe {
            match *self.is_view.get_mut() {
                true => UnmapViewOfFile(self.view()),
                false => VirtualFree(self.base.as_ptr(), 0, MEM_RELEASE),
            };
        }
    }
}
