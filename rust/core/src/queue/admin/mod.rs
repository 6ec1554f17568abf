//! Administration: what is done to a queue, or asked of it, by others than its writers and readers.
//!
//! | Module | Job |
//! |---|---|
//! | `control` | changes to one group: cancel, seek, limits on tenants, and the dead letters |
//! | `causes` | both ends of a cause: a group's epoch, and the effects that a queue remembers |
//! | `configure` | the stored options |
//! | `inspect` | counts and listings of one group, which claim nothing |
//! | `reports` | the types of those answers |

pub mod causes;
pub mod configure;
pub mod control;
pub mod inspect;
pub mod reports;
