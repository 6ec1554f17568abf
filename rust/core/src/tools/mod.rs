//! `verify`, `repair` and `backup`.
//!
//! `audit` reads every record for the first two, and `rebuild` stands in for a lost manifest.

mod audit;
mod backup;
mod rebuild;
mod repair;

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

pub use backup::{Copied, backup};
pub use repair::{Repaired, repair};

use crate::error::{Damage, Error, Result};
use crate::queue::check_directory;
use crate::sys::{Dir, Real};

/// Told the bytes done, and the bytes in all. False stops the tool with `Interrupted`.
pub type Progress<'a> = &'a dyn Fn(u64, u64) -> bool;

const REPORT_EVERY: u64 = 1 << 20;

struct ProgressMeter<'a> {
    progress: Progress<'a>,
    done: Cell<u64>,
    total: Cell<u64>,
}

impl<'a> ProgressMeter<'a> {
    fn new(progress: Progress<'a>) -> Self {
        Self { progress, done: 0.into(), total: 0.into() }
    }

    fn report(&self) -> Result<()> {
        let (done, total) = (self.done.get(), self.total.get());
        (self.progress)(done, total.max(done)).then_some(()).ok_or(Error::Interrupted)
    }

    fn advance(&self, bytes: u64) -> Result<()> {
        let before = self.done.replace(self.done.get() + bytes);
        if before / REPORT_EVERY == self.done.get() / REPORT_EVERY { Ok(()) } else { self.report() }
    }

    fn finish(&self) -> Result<()> {
        self.done.set(self.done.get().max(self.total.get()));
        self.report()
    }
}

/// Refuses a directory whose file system a queue would refuse.
pub fn check_file_system(path: &Path) -> Result<()> {
    Dir::new(Arc::new(Real::open(path, false)?)).check_file_system()
}

fn existing_queue(path: &Path) -> Result<Dir> {
    let dir = Dir::new(Arc::new(Real::open(path, false)?));
    check_directory(&dir, false).map(|()| dir)
}

#[derive(Debug)]
pub struct Verified {
    pub files: u64,
    pub bytes: u64,
    /// The stored messages that can be read, settled or not.
    pub messages: u64,
    pub damage: Vec<Damage>,
}

/// Reads everything and changes nothing. It takes no lock, so workers may go on.
pub fn verify(path: &Path, progress: Progress<'_>) -> Result<Verified> {
    let meter = ProgressMeter::new(progress);
    let audit = audit::audit(&existing_queue(path)?, &meter)?;
    meter.finish()?;
    let parts = || audit.journals.iter().flat_map(|journal| &journal.parts);
    Ok(Verified {
        files: 1 + parts().count() as u64,
        bytes: parts().map(|part| part.section.length).sum(),
        messages: audit.messages(),
        damage: audit.damage(),
    })
}
