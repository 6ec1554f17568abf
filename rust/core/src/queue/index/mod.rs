//! The index: which messages are in which lane, have which key, and expire how soon.
//!
//! It is made of *chunks*, each for one range of positions. Any process can make a chunk by reading
//! those messages. Background maintenance stores chunks in a journal of their own, so that a new
//! process need not read a backlog. That journal is only a cache: what it lacks is read again.
//!
//! | Module | Job |
//! |---|---|
//! | `catalog` | the chunks that are stored, and reading their parts |
//! | `chunk` | making a chunk from the messages, and its records |

mod catalog;
mod chunk;

pub use catalog::{Catalog, Covered};
pub use chunk::{Chunk, IndexRecord, Wanted, lane_of, tagged_for_index};
