//! Files and directories. As a rule each is opened so that others may read, write, rename and delete it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::os::windows::io::{AsRawHandle, HandleOrInvalid, OwnedHandle};
use std::path::{Component, Path, Prefix};
use std::ptr::null_mut;
use std::thread::sleep;
use std::time::Duration;

use windows_sys::Win32::Foundation::*;
use windows_sys::Win32::Storage::FileSystem::*;
use windows_sys::Win32::System::WindowsProgramming::DRIVE_REMOTE;

use super::checked;
use super::rights;
use crate::sys::dir::BUSY_FOR;
use crate::sys::{self, Access, DELETED};

/// The error's number in `errno.h`, as far as it has one.
pub fn errno(error: &io::Error) -> Option<i32> {
    Some(match (error.kind(), code(error)) {
        (ErrorKind::NotFound, _) => libc::ENOENT,
        (ErrorKind::PermissionDenied, _) => libc::EACCES,
        (ErrorKind::AlreadyExists, _) => libc::EEXIST,
        (ErrorKind::NotADirectory, _) => libc::ENOTDIR,
        (ErrorKind::ResourceBusy, _) => libc::EBUSY,
        (ErrorKind::ReadOnlyFilesystem, _) => libc::EROFS,
        (ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => libc::ENOSPC,
        (_, ERROR_TOO_MANY_OPEN_FILES) => libc::EMFILE,
        (_, ERROR_CRC | ERROR_IO_DEVICE | ERROR_DEVICE_HARDWARE_ERROR) => libc::EIO,
        (_, ERROR_READ_FAULT | ERROR_SECTOR_NOT_FOUND | ERROR_DATA_CHECKSUM_ERROR) => libc::EIO,
        _ => return None,
    })
}

pub fn code(error: &io::Error) -> u32 {
    error.raw_os_error().map_or(ERROR_SUCCESS, i32::cast_unsigned)
}

/// Gives one kind to the errors that say that another program has the file open.
fn busy(error: io::Error) -> io::Error {
    match code(&error) {
        ERROR_SHARING_VIOLATION | ERROR_USER_MAPPED_FILE | ERROR_DELETE_PENDING => {
            io::Error::new(ErrorKind::ResourceBusy, error)
        }
        _ => error,
    }
}

pub fn open(path: &Path, access: Access) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(access != Access::Read)
        .create(matches!(access, Access::Create | Access::Replace))
        .truncate(access == Access::Replace)
        .custom_flags(FILE_FLAG_OPEN_REPARSE_POINT)
        .open(path);
    file.map_err(busy)
}

/// Opens or makes a file that nobody can rename or delete meanwhile, nor any folder above it.
pub fn open_pinned(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).share_mode(FILE_SHARE_READ | FILE_SHARE_WRITE);
    options.custom_flags(FILE_FLAG_OPEN_REPARSE_POINT).open(path).map_err(busy)
}

/// Makes a directory and its missing parents, for this user, the administrators and the system.
pub fn make_directories(path: &Path) -> io::Result<()> {
    let private = rights::private()?.attributes();
    let path = std::path::absolute(path)?;
    let missing: Vec<_> = path.ancestors().take_while(|each| !each.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        let (parent, name) = folder.parent().zip(folder.file_name()).ok_or(ErrorKind::NotFound)?;
        // Only a canonical path may be longer than 248 characters.
        let name = wide(&parent.canonicalize()?.join(name));
        // SAFETY: the name ends with a zero.
        match checked(unsafe { CreateDirectoryW(name.as_ptr(), &raw const private) }) {
            Err(_) if folder.is_dir() => {}
            made => made?,
        }
    }
    Ok(())
}

fn open_directory(path: &Path, rights: u32) -> io::Result<File> {
    File::options().access_mode(rights).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)
}

/// The same for every path to the file, on this machine.
pub fn identity(file: &File) -> io::Result<(u64, u64)> {
    // Only this longer form is unique on ReFS, and some file systems lack it.
    let (mut long, size) = (FILE_ID_INFO::default(), size_of::<FILE_ID_INFO>() as u32);
    let (handle, place) = (file.as_raw_handle(), (&raw mut long).cast());
    // SAFETY: the handle is open, and `long` is of the type that the call fills in.
    if unsafe { GetFileInformationByHandleEx(handle, FileIdInfo, place, size) } != 0 {
        let id = u128::from_le_bytes(long.FileId.Identifier);
        return Ok((long.VolumeSerialNumber ^ (id >> 64) as u64, id as u64));
    }
    let mut found = BY_HANDLE_FILE_INFORMATION::default();
    // SAFETY: the handle is open, and `found` is of the type that the call fills in.
    checked(unsafe { GetFileInformationByHandle(handle, &raw mut found) })?;
    let index = u64::from(found.nFileIndexHigh) << 32 | u64::from(found.nFileIndexLow);
    Ok((found.dwVolumeSerialNumber.into(), index))
}

pub fn directory_identity(path: &Path) -> io::Result<(u64, u64)> {
    identity(&open_directory(path, FILE_READ_ATTRIBUTES)?)
}

/// A flush needs some right to write, and that to add a folder is the one most widely given.
pub fn sync_directory(path: &Path) -> io::Result<()> {
    open_directory(path, FILE_ADD_SUBDIRECTORY).map_err(busy)?.sync_all()
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to).map_err(|error| match code(&error) {
        // That is also the answer when `to` is open.
        ERROR_ACCESS_DENIED => io::Error::new(ErrorKind::ResourceBusy, error),
        _ => busy(error),
    })
}

/// A deleted file may keep its name for as long as it is open, so it first gets another.
pub fn remove(path: &Path) -> io::Result<()> {
    let deleted = path.with_file_name(format!("{DELETED}{:016x}", sys::random()));
    match fs::rename(path, &deleted) {
        Ok(()) => fs::remove_file(deleted),
        Err(error) if error.kind() == ErrorKind::StorageFull => fs::remove_file(path),
        failed => failed,
    }
    .map_err(busy)
}

/// It finishes what `remove` began, and leaves those files out unless they are still busy.
pub fn list(directory: &Path) -> io::Result<Vec<String>> {
    let is_busy = |error| busy(error).kind() == ErrorKind::ResourceBusy;
    let mut names = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with(DELETED) || fs::remove_file(entry.path()).is_err_and(is_busy) {
            names.push(name);
        }
    }
    Ok(names)
}

fn wide(path: &Path) -> Vec<u16> {
    path.as_os_str().encode_wide().chain([0]).collect()
}

/// `directory` is absolute. Only its canonical form tells of a link to a share.
pub fn is_remote(directory: &Path) -> bool {
    let Some(Component::Prefix(prefix)) = directory.components().next() else { return false };
    match prefix.kind() {
        Prefix::UNC(..) | Prefix::VerbatimUNC(..) => true,
        Prefix::Disk(letter) | Prefix::VerbatimDisk(letter) => {
            let root = [letter, b':', b'\\', 0].map(u16::from);
            // SAFETY: the name ends with a zero.
            unsafe { GetDriveTypeW(root.as_ptr()) == DRIVE_REMOTE }
        }
        _ => false,
    }
}

pub fn free_space(directory: &Path) -> io::Result<u64> {
    let (name, mut free) = (wide(&directory.join("")), 0);
    // SAFETY: the name ends with a zero, and the two other figures may be left out.
    checked(unsafe { GetDiskFreeSpaceExW(name.as_ptr(), &raw mut free, null_mut(), null_mut()) })?;
    Ok(free)
}

impl sys::File for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.seek_read(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        self.seek_write(bytes, offset)
    }

    fn length(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    /// A virus scanner may have it mapped for a moment.
    fn truncate(&self, length: u64) -> io::Result<()> {
        const PAUSE: Duration = Duration::from_millis(10);
        for _ in 0..BUSY_FOR as u128 / PAUSE.as_micros() {
            match self.set_len(length) {
                Err(error) if code(&error) == ERROR_USER_MAPPED_FILE => sleep(PAUSE),
                result => return result,
            }
        }
        self.set_len(length).map_err(busy)
    }

    /// A file that is not sparse has the space for all of its length.
    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        if self.length()? < range.end { self.set_len(range.end) } else { Ok(()) }
    }

    fn sync(&self) -> io::Result<()> {
        match self.sync_all() {
            Err(error) if code(&error) == ERROR_ACCESS_DENIED => to_write(self)?.sync_all(),
            synced => synced,
        }
    }
}

/// Another handle of a file that was opened to be read, through which it cannot be flushed.
fn to_write(file: &File) -> io::Result<File> {
    let sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    // SAFETY: the file is open, and the call gives a new handle or an invalid one.
    let handle = unsafe {
        HandleOrInvalid::from_raw_handle(ReOpenFile(
            file.as_raw_handle(),
            GENERIC_WRITE,
            sharing,
            0,
        ))
    };
    OwnedHandle::try_from(handle).map(File::from).map_err(|_| io::Error::last_os_error())
}
