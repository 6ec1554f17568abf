//! Who may use a file: exactly those who may write the directory that holds it.
//!
//! They could replace the file anyway, and each of them must be able to do a worker's job, whoever
//! made the file and under whatever umask. Nobody else has any business reading messages.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, fchown, lchown};
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawMode, RenameFlags, Stat};
use rustix::io::Errno;

use super::extras;
use crate::sys::random;

const WRITE: u16 = 0o2;
const READ_WRITE: u16 = 0o6;
const ALL: u16 = 0o7;

/// Makes a directory and its missing parents, closed to outsiders.
pub fn make_directories(path: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o770).create(path)
}

#[derive(Clone, Copy)]
pub(super) enum Inode<'a> {
    Open(BorrowedFd<'a>),
    /// For a file that must not be opened: any `close` drops the process's locks on a database.
    Named(&'a Path),
}

/// Whom an entry of a POSIX access control list is about, in the order that the list must have.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Who {
    Owner,
    User(u32),
    OwningGroup,
    Group(u32),
    Mask,
    Others,
}

/// A file with no list of its own has the three entries that its mode stands for.
pub(super) type Acl = std::collections::BTreeMap<Who, u16>;

impl Inode<'_> {
    fn stat(self) -> io::Result<Stat> {
        Ok(match self {
            Self::Open(file) => fs::fstat(file),
            Self::Named(path) => fs::lstat(path),
        }?)
    }

    fn chown(self, user: Option<u32>, group: Option<u32>) -> io::Result<()> {
        match self {
            Self::Open(file) => fchown(file, user, group),
            Self::Named(path) => lchown(path, user, group),
        }
    }

    fn chmod(self, mode: RawMode) -> io::Result<()> {
        Ok(match self {
            Self::Open(file) => fs::fchmod(file, Mode::from_raw_mode(mode)),
            Self::Named(path) => fs::chmod(path, Mode::from_raw_mode(mode)),
        }?)
    }

    fn acl(self, stat: &Stat) -> Acl {
        let class = |shift: u32| (stat.st_mode >> shift) as u16 & ALL;
        extras::read_acl(self).unwrap_or_else(|| {
            [(Who::Owner, class(6)), (Who::OwningGroup, class(3)), (Who::Others, class(0))].into()
        })
    }
}

/// The list that grants on `file` what `acl` grants on its `directory`, whoever owns either.
fn derived(acl: &Acl, directory: &Stat, file: &Stat) -> Acl {
    let is_folder = FileType::from_raw_mode(file.st_mode).is_dir();
    let full = if is_folder { ALL } else { READ_WRITE };
    let mask = acl.get(&Who::Mask).copied().unwrap_or(ALL);
    let others = if acl[&Who::Others] & WRITE != 0 { full } else { 0 };
    let mut derived: Acl =
        [(Who::Owner, full), (Who::OwningGroup, others), (Who::Others, others)].into();
    for (&who, &rights) in acl {
        let (who, rights) = match who {
            Who::Owner => (Who::User(directory.st_uid), rights),
            Who::OwningGroup => (Who::Group(directory.st_gid), rights & mask),
            Who::User(_) | Who::Group(_) => (who, rights & mask),
            Who::Mask | Who::Others => continue,
        };
        let rights = match rights & WRITE {
            0 if is_folder => rights,
            0 => 0,
            _ => full,
        };
        match who {
            Who::User(user) if user == file.st_uid || user == 0 => {}
            Who::Group(group) if group == file.st_gid => {
                derived.insert(Who::OwningGroup, rights);
            }
            _ if rights & WRITE != 0 && others == 0 => {
                derived.insert(who, rights);
            }
            _ => {}
        }
    }
    if derived.len() > 3 {
        derived.insert(Who::Mask, full);
    }
    derived
}

/// Opens `file`, which may be a folder, to exactly those who may write `directory`. Root also gives
/// it to the directory's owner. Only root and the file's owner can; for others it does nothing.
pub fn share(file: Inode<'_>, directory: Inode<'_>) -> io::Result<()> {
    let (mut stat, home) = (file.stat()?, directory.stat()?);
    let caller = rustix::process::geteuid();
    // A link may have been planted, to make root give away a file that lives elsewhere.
    let is_link = match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => false,
        FileType::Symlink => true,
        _ => stat.st_nlink > 1,
    };
    if is_link || !caller.is_root() && caller.as_raw() != stat.st_uid {
        return Ok(());
    }
    let user = (stat.st_uid == 0 && home.st_uid != 0).then_some(home.st_uid);
    // A container's root may be refused, and so is a user outside the group. The list covers both.
    if (user.is_some() || stat.st_gid != home.st_gid) && file.chown(user, Some(home.st_gid)).is_ok()
    {
        stat = file.stat()?;
    }
    let wanted = derived(&directory.acl(&home), &home, &stat);
    if file.acl(&stat) != wanted && extras::write_acl(file, &wanted).is_err() {
        let class = |who: Who| RawMode::from(wanted[&who]);
        let mode = class(Who::Owner) << 6 | class(Who::OwningGroup) << 3 | class(Who::Others);
        // A file system with no owners refuses, and has the rights that it was mounted with.
        let _ = file.chmod(stat.st_mode & 0o7000 | mode);
    }
    Ok(())
}

fn make(directory: BorrowedFd<'_>, name: &Path, is_folder: bool) -> io::Result<()> {
    let flags = if is_folder { OFlags::DIRECTORY } else { OFlags::CREATE | OFlags::EXCL };
    if is_folder {
        fs::mkdirat(directory, name, Mode::RWXU)?;
    }
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let made = fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?;
    share(Inode::Open(made.as_fd()), Inode::Open(directory))
}

/// Makes an empty file or folder, already shared: it gets its name last, so that no other user
/// finds it closed, even if this process dies. False if the name is taken.
pub fn make_shared(directory: BorrowedFd<'_>, name: &Path, is_folder: bool) -> io::Result<bool> {
    let draft = format!(".new-{:016x}", random());
    let renamed = make(directory, draft.as_ref(), is_folder).and_then(|()| {
        Ok(fs::renameat_with(directory, &draft, directory, name, RenameFlags::NOREPLACE)?)
    });
    let made = renamed.or_else(|error| {
        let kind = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let _ = fs::unlinkat(directory, &draft, kind);
        match Errno::from_io_error(&error) {
            // The file system has no rename that refuses to replace.
            Some(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => make(directory, name, is_folder),
            _ => Err(error),
        }
    });
    match made {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    }
}
