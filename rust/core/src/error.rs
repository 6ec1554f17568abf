//! What can go wrong. Each message says what happened, where, and what to do next.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A limit leaves no room. Nothing was stored.
    #[error("{0}")]
    Full(String),
    /// The disk has no room. Nothing was stored.
    #[error("{0}")]
    DiskFull(String),
    /// The write could never fit. Nothing was stored.
    #[error("{0}")]
    TooLarge(String),
    #[error("the queue or reader is closed")]
    Closed,
    /// The queue takes no more messages, or has none left to deliver.
    #[error("{0}")]
    Complete(String),
    #[error(
        "message {0} is no longer held by this reader: it was settled, its lease ended, or it was \
         given back. Nothing was changed"
    )]
    LeaseLost(u64),
    /// The caller named a count of partitions that is out of date. Nothing was stored or claimed.
    #[error("the topic has been given more partitions")]
    Repartitioned,
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Corrupt(Box<Damage>),
    /// A sync failed, so the write may or may not be stored. It has nothing to do with poison
    /// messages.
    #[error("{0}")]
    Poisoned(String),
    #[error("{0}")]
    Unsupported(String),
    /// The timeout passed while another process held a lock.
    #[error("{0}")]
    Stalled(String),
    /// A wrong argument.
    #[error("{0}")]
    Invalid(String),
    #[error("{message}")]
    Storage { message: String, errno: Option<i32> },
    /// The caller's `WaitOptions::proceed` said no.
    #[error("the wait was interrupted")]
    Interrupted,
    /// A strict wait timed out on a lock that the process with this PID holds. `Store::locked`
    /// releases its own locks and tries again, so callers with an ordinary wait never see it.
    #[error("the queue is busy with process {0}")]
    Busy(u32),
}

/// Stored bytes that are wrong or missing.
#[derive(Clone, Debug)]
pub struct Damage {
    pub file: PathBuf,
    pub offset: Option<u64>,
    /// The messages that cannot be read. Empty when the file holds none.
    pub positions: Range<u64>,
    pub reason: &'static str,
}

impl Damage {
    pub(crate) fn to_file(file: PathBuf, reason: &'static str) -> Self {
        Self { file, offset: None, positions: 0..0, reason }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is damaged", self.file.display())?;
        if let Some(offset) = self.offset {
            write!(f, " at offset {offset}")?;
        }
        write!(f, ": {}. ", self.reason)?;
        let Range { start, end } = self.positions;
        match end.saturating_sub(start) {
            0 => return write!(f, "Stop the queue's processes and run `stowq repair`"),
            1 => write!(f, "The message at position {start} cannot be read")?,
            _ => write!(f, "The messages at positions {start} to {} cannot be read", end - 1)?,
        }
        write!(f, "; `stowq verify` checks the rest")
    }
}

impl From<Damage> for Error {
    fn from(damage: Damage) -> Self {
        Self::Corrupt(Box::new(damage))
    }
}
