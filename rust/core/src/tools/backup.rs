//! Copying a live queue as it stands at one moment.
//!
//! Sealed sections never change, so they are copied with no lock, in passes, until few files are
//! left. Those are opened under the lock, which fixes the moment, and are copied after it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::{Progress, ProgressMeter};
use crate::control::WaitOptions;
use crate::error::{Damage, Result};
use crate::journal::{Manifest, options_copy};
use crate::queue::{Queue, Settings, has_an_epoch};
use crate::sys::{Access, Dir, DirFile, Real};

const CHUNK: u64 = 1 << 20;
/// The most sealed sections that are held open at once.
const LAST_PASS: usize = 64;
/// More positions than a queue issues while others are being copied.
const PAST_ANY_CAUSE: u64 = 1 << 32;

#[derive(Debug)]
pub struct Copied {
    pub files: u64,
    pub bytes: u64,
}

pub(super) fn copy_file(
    file: &DirFile,
    length: u64,
    target: &Dir,
    name: &str,
    meter: &ProgressMeter<'_>,
) -> Result<()> {
    let copy = target.create(name, Access::Replace)?;
    for offset in (0..length).step_by(CHUNK as usize) {
        let end = length.min(offset + CHUNK);
        let bytes = file.read(offset..end)?;
        if (bytes.len() as u64) < end - offset {
            return Err(Damage::to_file(file.path().to_owned(), "it is cut short").into());
        }
        copy.write(&bytes, offset)?;
        meter.advance(end - offset)?;
    }
    copy.sync()
}

/// Each file's name and length.
fn files(manifest: &Manifest) -> impl Iterator<Item = (String, u64)> {
    let journals = manifest.journals.iter();
    journals.flat_map(|j| j.sections.iter().map(|section| (j.file_name(section), section.length)))
}

pub fn backup(
    path: &Path,
    destination: &Path,
    progress: Progress<'_>,
    wait_options: WaitOptions<'_>,
) -> Result<Copied> {
    let queue = Queue::open(path, Settings { create: false, ..Settings::default() }, wait_options)?;
    let (store, wait) = queue.enter(wait_options)?;
    let (source, meter) = (&store.control().dir, ProgressMeter::new(progress));
    let target = Dir::new(Arc::new(Real::open(destination, true)?));
    let missing = |name: &str| Damage::to_file(source.path(name), "it is missing").into();
    let (mut copied, mut gone) = (HashSet::new(), HashSet::new());
    let (mut manifest, last_files) = loop {
        let (manifest, opened) = store.locked(&wait, |state| {
            let manifest = state.journals().current_manifest();
            let left: Vec<_> = files(&manifest).filter(|file| !copied.contains(&file.0)).collect();
            let is_last = left.len() <= manifest.journals.len() + LAST_PASS;
            let open = |(name, length): (String, u64)| {
                Ok((source.open(&name, Access::Read)?.ok_or_else(|| missing(&name))?, length, name))
            };
            let opened = is_last.then(|| left.into_iter().map(open).collect::<Result<Vec<_>>>());
            Ok((manifest, opened.transpose()?))
        })?;
        meter.total.set(files(&manifest).map(|file| file.1).sum());
        if let Some(opened) = opened {
            break (manifest, opened);
        }
        let sealed = manifest
            .journals
            .iter()
            .flat_map(|j| j.sealed().iter().map(|s| (j.file_name(s), s.length)));
        for (name, length) in sealed {
            if !copied.contains(&name) {
                match source.open(&name, Access::Read)? {
                    Some(file) => copy_file(&file, length, &target, &name, &meter)?,
                    // Garbage collection may have deleted it. If it is listed again, it is missing.
                    None if gone.insert(name.clone()) => continue,
                    None => return Err(missing(&name)),
                }
                copied.insert(name);
            }
        }
    };
    for (file, length, name) in last_files {
        copy_file(&file, length, &target, &name, &meter)?;
    }
    // Another queue may remember later positions as causes, and would take a new message of the
    // copy's for one of them.
    if store.locked(&wait, |state| Ok(has_an_epoch(state)))? {
        manifest.ceiling += PAST_ANY_CAUSE;
    }
    let listed: HashSet<String> = manifest.file_names().collect();
    copied.difference(&listed).for_each(|name| target.discard(name));
    target.sync()?;
    manifest.stage(&target)?;
    Manifest::install(&target)?;
    options_copy::write(&target, &manifest.options);
    meter.finish()?;
    Ok(Copied { files: listed.len() as u64 + 1, bytes: meter.total.get() })
}
