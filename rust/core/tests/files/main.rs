//! The core on real files, at the sizes and edges that the simulator's seeds do not reach.

mod causes;
mod damage;
mod groups;
mod options;
mod recovery;
mod rig;
mod storing;
