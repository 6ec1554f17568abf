//! A handle that one thread makes readable, to wake another's `select` or event loop.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use super::fork::Descriptor;

/// What an event loop can wait on: here, a file descriptor.
pub type Pollable = RawFd;

/// A self-pipe. It is level-triggered: readable from `raise` until `lower`.
pub struct Waker {
    reader: Descriptor,
    writer: Descriptor,
    raised: bool,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        let [reader, writer] = Descriptor::all(|| {
            let (reader, writer) = io::pipe()?;
            rustix::io::ioctl_fionbio(&reader, true)?;
            Ok([reader.into(), writer.into()])
        })?;
        Ok(Self { reader, writer, raised: false })
    }

    pub fn pollable(&self) -> Pollable {
        self.reader.as_fd().as_raw_fd()
    }

    pub fn is_raised(&self) -> bool {
        self.raised
    }

    /// The pipe holds one byte or none, so neither call can block.
    pub fn raise(&mut self) {
        self.raised = self.raised || rustix::io::write(&self.writer, &[1]).is_ok();
    }

    pub fn lower(&mut self) {
        if self.raised {
            let _ = rustix::io::read(&self.reader, &mut [0; 1]);
            self.raised = false;
        }
    }
}
