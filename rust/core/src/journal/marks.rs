//! The file `marks`: how far each journal's newest section is known to be on disk.
//!
//! Recovery needs that to tell a torn write, which it cuts off, from damage to a confirmed one,
//! which it reports. Each frame carries a mark too, but a truncated file loses those. A mark that
//! is missing or stale only proves less, so a failure to write one is harmless.

use std::sync::atomic::Ordering::SeqCst;

use super::frame;
use super::manifest::{Journal, Manifest};
use super::section::MAX_RECORDS;
use crate::control::Control;
use crate::error::Result;
use crate::sys::{Access, Dir};

pub const MARKS: &str = "marks";
const MARK_BYTES: u64 = 32;

pub struct Mark {
    slot: u32,
    salt: u64,
    durable: u64,
}

impl Mark {
    fn encode(&self) -> Vec<u8> {
        let mut bytes = [self.salt.to_le_bytes(), self.durable.to_le_bytes()].concat();
        bytes.extend(frame::crc(&bytes).to_le_bytes());
        bytes
    }
}

/// The recorded mark of `journal`'s newest section, or zero.
pub fn read(dir: &Dir, journal: &Journal) -> Result<u64> {
    let Some(file) = dir.open(MARKS, Access::Read)? else { return Ok(0) };
    let offset = u64::from(journal.slot) * MARK_BYTES;
    let bytes = file.read(offset..offset + 20)?;
    let Some(durable) = bytes.get(8..).and_then(<[u8]>::first_chunk) else { return Ok(0) };
    let (newest, durable) = (journal.newest(), u64::from_le_bytes(*durable));
    let mark = Mark { slot: journal.slot, salt: newest.salt, durable };
    let is_sound = mark.encode() == bytes && durable <= newest.first + MAX_RECORDS;
    Ok(if is_sound { durable } else { 0 })
}

/// Records `marks`, and syncs the file. It needs no lock.
pub fn write(control: &Control, marks: &[Mark]) -> Result<()> {
    if marks.is_empty() {
        return Ok(());
    }
    let file = control.dir.create(MARKS, Access::Create)?;
    for mark in marks {
        file.write(&mark.encode(), u64::from(mark.slot) * MARK_BYTES)?;
    }
    file.sync()?;
    for mark in marks {
        control.slot(mark.slot).marked().store(mark.durable, SeqCst);
    }
    Ok(())
}

/// The marks that neither the file nor the manifest has yet. The caller holds the main lock.
pub fn unrecorded(control: &Control, manifest: &Manifest) -> Vec<Mark> {
    let mark = |journal: &Journal| {
        let (slot, newest) = (control.slot(journal.slot), journal.newest());
        let durable = slot.durable();
        let is_new = durable > slot.marked().load(SeqCst).max(newest.end);
        is_new.then_some(Mark { slot: journal.slot, salt: newest.salt, durable })
    };
    manifest.journals.iter().filter_map(mark).collect()
}
