//! Opening a queue's directory: checking it, creating the queue if need be, and taking a seat.
//!
//! The first process to open a closed queue makes a cold open, which recovers the journals and
//! rebuilds `control`. A later one makes a warm open, and only maps it.

use std::sync::Arc;

use crate::control::{Control, OpenKind, OpenLock, Wait, WaitOptions};
use crate::error::{Error, Result};
use crate::journal::manifest::MANIFEST;
use crate::journal::marks::MARKS;
use crate::journal::options::Options;
use crate::journal::options_copy::OPTIONS;
use crate::journal::section::{self, SECTION_HEADER_BYTES};
use crate::journal::{Journals, Manifest, create_section, recovery};
use crate::sys::{Access, CONTROL, Dir, LOCK, RESERVE};

/// Opens the queue's journals, and takes a seat. With `create`, a missing queue is made with those
/// options.
pub fn open(
    dir: &Dir,
    create: Option<&Options>,
    wait_options: WaitOptions<'_>,
) -> Result<Journals> {
    check_directory(dir, create.is_some())?;
    let wait = Wait::new(&*dir.sys, wait_options);
    let open_lock = OpenLock::acquire(dir, &wait)?;
    let opened = open_lock.enter(&wait).and_then(|kind| match kind {
        OpenKind::Cold => {
            open_cold(dir, create).and_then(|journals| open_lock.share().map(|()| journals))
        }
        OpenKind::Warm => Ok(Journals::new(Arc::new(Control::attach(dir)?), Manifest::load(dir)?)),
    });
    // After a failure the directory is unlocked before the open lock is, or the next process would
    // find it in sole use.
    opened.inspect_err(|_| dir.sys.release())
}

/// Refuses a directory that is not a queue and may not become one. It changes nothing.
pub fn check_directory(dir: &Dir, create: bool) -> Result<()> {
    dir.check_file_system()?;
    let names = dir.list()?;
    if let Some(bytes) = Manifest::read_bytes(dir).ok().flatten()
        && Manifest::envelope(&bytes).is_some()
    {
        return match Manifest::load(dir) {
            Err(newer @ Error::Unsupported(_)) => Err(newer),
            _ => Ok(()),
        };
    }
    if names.iter().any(|name| section::parse_name(name).is_some()) {
        return Ok(());
    }
    let is_harmless = |name: &str| name.starts_with('.') || name == "lost+found" || name == LOCK;
    match names.iter().filter(|name| !is_harmless(name)).min() {
        _ if !create => Err(no_queue(dir)),
        None => Ok(()),
        Some(name) => Err(Error::Invalid(format!(
            "{} is no queue, and holds other files, such as {name:?}. Give the queue a new or an \
             empty directory",
            dir.shown()
        ))),
    }
}

fn open_cold(dir: &Dir, create: Option<&Options>) -> Result<Journals> {
    let manifest = match Manifest::load(dir) {
        Err(Error::Corrupt(_)) if is_unmade(dir)? => {
            make(dir, create.ok_or_else(|| no_queue(dir))?)?
        }
        loaded => loaded?,
    };
    // The last process to rename a manifest may have died before it synced the directory. Until
    // that is done, no file may be deleted because this manifest omits it. And if a power cut kept
    // `control` but lost a new queue's first manifest, the queue would look damaged.
    dir.sync()?;
    // The directory's rights may have changed, or an earlier release made the files.
    manifest.file_names().for_each(|name| dir.sys.share(&name));
    [MANIFEST, MARKS, RESERVE, OPTIONS, CONTROL, LOCK].iter().for_each(|name| dir.sys.share(name));
    let control = match Control::rebuild(dir, manifest.slots()) {
        Err(Error::DiskFull(_)) => {
            let _ = dir.remove(RESERVE);
            dir.sync()?;
            Control::rebuild(dir, manifest.slots())?
        }
        rebuilt => rebuilt?,
    };
    let mut journals = Journals::new(Arc::new(control), manifest);
    recovery::recover_all(&mut journals)?;
    match journals.upgrade_format() {
        // A full disk must not keep the queue from draining. All that the old format lacks comes
        // with a later change of the manifest.
        Ok(()) | Err(Error::DiskFull(_)) => {}
        Err(error) => return Err(error),
    }
    journals.control().publish();
    Ok(journals)
}

/// Whether no queue was ever completed here. A process that died while creating one leaves at most
/// one empty section.
fn is_unmade(dir: &Dir) -> Result<bool> {
    for name in dir.list()? {
        let is_of_a_queue = match section::parse_name(&name) {
            Some(("items", 0, _)) => {
                dir.create(&name, Access::Read)?.length()? > SECTION_HEADER_BYTES
            }
            Some(_) => true,
            None => [MANIFEST, CONTROL, MARKS].contains(&name.as_str()),
        };
        if is_of_a_queue {
            return Ok(false);
        }
    }
    Ok(true)
}

fn make(dir: &Dir, options: &Options) -> Result<Manifest> {
    dir.checked("sync the directories above", dir.sys.sync_ancestors())?;
    let manifest = Manifest::new(options.clone(), vec![create_section(dir, "items", 0, None)?]);
    dir.sync()?;
    manifest.stage(dir)?;
    Manifest::install(dir)?;
    Ok(manifest)
}

fn no_queue(dir: &Dir) -> Error {
    Error::NotFound(format!("there is no queue at {}: check the path", dir.shown()))
}
