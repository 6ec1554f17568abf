//! A handle that one thread makes readable, to wake another's `select` or event loop.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::windows::io::{AsRawSocket, RawSocket};

/// What an event loop can wait on: here, only a socket.
pub type Pollable = RawSocket;

/// A loopback connection. It is level-triggered: readable from `raise` until `lower`.
pub struct Waker {
    reader: TcpStream,
    writer: TcpStream,
    raised: bool,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let writer = TcpStream::connect(listener.local_addr()?)?;
        writer.set_nodelay(true)?;
        loop {
            // Another program may have connected first.
            let (reader, peer) = listener.accept()?;
            if peer == writer.local_addr()? {
                return Ok(Self { reader, writer, raised: false });
            }
        }
    }

    pub fn pollable(&self) -> Pollable {
        self.reader.as_raw_socket()
    }

    pub fn is_raised(&self) -> bool {
        self.raised
    }

    /// The connection holds one byte or none, so neither call waits for anyone.
    pub fn raise(&mut self) {
        self.raised = self.raised || self.writer.write_all(&[1]).is_ok();
    }

    pub fn lower(&mut self) {
        // The byte may be on its way. An event loop may also have made the socket non-blocking.
        while self.raised
            && self
                .reader
                .read(&mut [0])
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
            std::thread::yield_now();
        }
        self.raised = false;
    }
}
