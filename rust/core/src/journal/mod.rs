//! Append-only journals of records: the items, a ledger for each group, dedup ids and the index.
//!
//! A journal is a row of section files, a section is a row of checksummed frames, and a frame holds
//! records. The manifest lists every section. `Journals` is one process's view of all that, and
//! the operations on it are free functions, in four modules:
//!
//! | Module | Job |
//! |---|---|
//! | `append` | writes a batch at the tail |
//! | `roll` | seals a section and starts the next, or a new journal |
//! | `commit` | syncs under the main lock, and undoes a failed write |
//! | `recovery` | makes a journal sound after a crash or a failed sync |
//!
//! Each uses only those after it. The invariants:
//!
//! - `Journals` is used only under the main lock, so the manifest and the tails do not change.
//! - A section is on disk, whole, before its successor is named in the manifest.
//! - A batch lies within one section, and counts only with its last frame.
//! - No frame is written over abandoned bytes until their removal is on disk.

pub(crate) mod append;
pub(crate) mod commit;
pub(crate) mod frame;
mod journals;
pub(crate) mod manifest;
pub(crate) mod marks;
pub(crate) mod options;
pub(crate) mod options_copy;
mod page;
mod receipt;
mod records;
pub(crate) mod recovery;
pub(crate) mod roll;
pub(crate) mod scan;
pub(crate) mod section;
mod section_reader;
mod section_writer;
mod space;
#[cfg(test)]
mod tests;

pub(crate) use frame::{MAX_POSITION, Place};
pub(crate) use journals::Journals;
pub(crate) use manifest::{ITEMS, Journal, JournalId, Manifest, Role};
pub(crate) use options::Limits;
pub(crate) use page::{Page, Stored};
pub(crate) use receipt::{Receipt, Synced};
pub(crate) use records::Records;
pub(crate) use section::{BLOCK, Section};
pub(crate) use section_reader::{Found, SectionReader};
pub(crate) use section_writer::{SectionWriter, create_section};
pub(crate) use space::RESERVE_PER_ENTRY;
