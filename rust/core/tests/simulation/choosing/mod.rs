//! Priorities, tenants, limits, expiry and the end of the stream.
//!
//! | Module | Job |
//! |---|---|
//! | `line` | what the model knows of who waits, and so which messages could go |
//! | `order` | holds each answer of a receive to that |
//! | `asking` | a worker's readers that ask about kinds |
//! | `changing` | a worker's changes to limits, its expiring, and completing the queue |
//! | `scripts` | a starved message, damage behind a gap, and a reader that waits for a limit |

pub mod asking;
mod changing;
pub mod line;
mod order;
pub mod scripts;
