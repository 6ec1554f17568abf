//! A frame: a header and one or more records. It is the unit of checksums and of compression.
//!
//! A header's checksum covers its section's salt and its own offset. So frames need no index: a
//! reader can start anywhere in a file, and search for the next header that is right for its place.

use std::ops::Range;

use crate::error::Result;
use crate::sys::{DirFile, Micros};

/// Far enough below 2^63 that no sum of positions overflows.
pub const MAX_POSITION: u64 = 1 << 62;
pub const HEADER_BYTES: usize = 40;
/// Reading one record costs no more than this, unless the record itself is larger.
pub const FRAME_BYTES: usize = 32 * 1024;
/// The same for messages with a priority or a tenant, which are not read in order.
pub const SMALL_FRAME_BYTES: usize = 2048;
/// A byte that text never holds, so that a search for the next header seldom stops.
pub const MAGIC: u8 = 0xf7;
pub const MAGIC_AT: usize = 15;

/// The last frame of its batch. A batch counts only with it.
pub const LAST: u8 = 1;
pub const ZSTD: u8 = 2;
/// The rest are tags. A section inherits its frames' tags, so that a search for delayed messages,
/// say, can skip a section that has none.
pub const HAS_DUE: u8 = 4;
/// A message has a dedup id or a cause.
pub const HAS_ID: u8 = 8;
/// The frame's time is before an earlier frame's: the clock was stepped.
pub const OUT_OF_TIME: u8 = 16;
/// A message has a priority or a tenant.
pub const HAS_LANE: u8 = 32;
pub const HAS_EXPIRY: u8 = 64;
pub const HAS_TOMBSTONE: u8 = 128;
pub const TAGS: u8 = HAS_DUE | HAS_ID | OUT_OF_TIME | HAS_LANE | HAS_EXPIRY | HAS_TOMBSTONE;

pub fn crc(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    pub body_crc: u32,
    pub length: u32,
    pub count: u16,
    pub flags: u8,
    pub first: u64,
    /// Every position below it was on disk when the frame was written.
    pub durable: u64,
    pub time: Micros,
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has N bytes")
}

/// Covers the salt and the offset, so that neither a stale frame nor a copy of one inside a message
/// is taken for a frame.
fn header_crc(bytes: &[u8], salt: u64, offset: u64) -> u32 {
    let mut seeded = [0; 12 + HEADER_BYTES];
    seeded[..8].copy_from_slice(&salt.to_le_bytes());
    seeded[8..16].copy_from_slice(&offset.to_le_bytes());
    seeded[16..].copy_from_slice(&bytes[4..HEADER_BYTES]);
    crc(&seeded)
}

impl Header {
    /// Reads a header that is still in memory, and not yet stamped.
    pub fn unchecked(bytes: &[u8]) -> Self {
        Self {
            body_crc: u32::from_le_bytes(field(bytes, 4)),
            length: u32::from_le_bytes(field(bytes, 8)),
            count: u16::from_le_bytes(field(bytes, 12)),
            flags: bytes[14],
            first: u64::from_le_bytes(field(bytes, 16)),
            durable: u64::from_le_bytes(field(bytes, 24)),
            time: Micros::from_le_bytes(field(bytes, 32)),
        }
    }

    pub fn parse(bytes: &[u8], salt: u64, offset: u64) -> Option<Self> {
        let sound = bytes.len() >= HEADER_BYTES
            && bytes[MAGIC_AT] == MAGIC
            && u32::from_le_bytes(field(bytes, 0)) == header_crc(bytes, salt, offset);
        let header = sound.then(|| Self::unchecked(bytes))?;
        (header.count > 0 && header.first < MAX_POSITION && header.durable <= header.first)
            .then_some(header)
    }

    /// Writes all but the header's own checksum.
    pub fn write(&self, bytes: &mut [u8]) {
        bytes[4..8].copy_from_slice(&self.body_crc.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.length.to_le_bytes());
        bytes[12..14].copy_from_slice(&self.count.to_le_bytes());
        bytes[14] = self.flags;
        bytes[MAGIC_AT] = MAGIC;
        bytes[16..24].copy_from_slice(&self.first.to_le_bytes());
        bytes[24..32].copy_from_slice(&self.durable.to_le_bytes());
        bytes[32..40].copy_from_slice(&self.time.to_le_bytes());
    }

    /// Writes the header with the checksum for its place.
    pub fn stamp(&self, bytes: &mut [u8], salt: u64, offset: u64) {
        self.write(bytes);
        let crc = header_crc(bytes, salt, offset);
        bytes[..4].copy_from_slice(&crc.to_le_bytes());
    }

    pub fn positions(&self) -> Range<u64> {
        self.first..self.first + u64::from(self.count)
    }

    pub fn frame_bytes(&self) -> u64 {
        HEADER_BYTES as u64 + u64::from(self.length)
    }
}

pub fn put_varint(bytes: &mut impl Extend<u8>, mut value: u64) {
    while value >= 0x80 {
        bytes.extend([value as u8 | 0x80]);
        value >>= 7;
    }
    bytes.extend([value as u8]);
}

/// Splits the first record off a frame's body.
pub fn split_record(body: &[u8]) -> Option<(&[u8], &[u8])> {
    postcard::take_from_bytes(body).ok()
}

/// The start of a frame, or the end of the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub position: u64,
    pub offset: u64,
}

impl Place {
    pub(crate) fn after(self, header: &Header) -> Self {
        Self { position: header.positions().end, offset: self.offset + header.frame_bytes() }
    }
}

/// Finds and checks the frames of one file, through a window of read-ahead.
pub struct FrameReader<'a> {
    file: &'a DirFile,
    salt: u64,
    /// No frame reaches past this offset, or has a longer body than `max_body`.
    limit: u64,
    max_body: u64,
    read_ahead: u64,
    start: u64,
    window: Vec<u8>,
}

impl<'a> FrameReader<'a> {
    pub fn new(file: &'a DirFile, salt: u64, limit: u64, max_body: u64, read_ahead: u64) -> Self {
        Self { file, salt, limit, max_body, read_ahead, start: 0, window: Vec::new() }
    }

    /// Whether `range` is in the window, so that reading it costs no system call.
    pub fn has(&self, range: Range<u64>) -> bool {
        self.start <= range.start && range.end <= self.start + self.window.len() as u64
    }

    /// What has been read from `range.start` on. It covers `range` unless the file is too short.
    pub fn bytes(&mut self, range: Range<u64>) -> Result<&[u8]> {
        if !self.has(range.clone()) {
            let end = range.end.max(range.start + self.read_ahead).min(self.limit);
            self.window = self.file.read(range.start..end)?;
            self.start = range.start;
        }
        Ok(&self.window[(range.start - self.start) as usize..])
    }

    /// None unless a sound header starts at `offset`, whose frame is within the limits.
    pub fn header(&mut self, offset: u64) -> Result<Option<Header>> {
        let Self { salt, limit, max_body, .. } = *self;
        let bytes = self.bytes(offset..offset + HEADER_BYTES as u64)?;
        Ok(Header::parse(bytes, salt, offset).filter(|header| {
            u64::from(header.length) <= max_body && offset + header.frame_bytes() <= limit
        }))
    }

    /// None if the body is cut short, or fails its checksum.
    pub fn body(&mut self, offset: u64, header: &Header) -> Result<Option<&[u8]>> {
        let bytes = self.bytes(offset + HEADER_BYTES as u64..offset + header.frame_bytes())?;
        Ok(bytes.get(..header.length as usize).filter(|body| crc(body) == header.body_crc))
    }

    /// The first header that starts in `offsets` and that `fits`, with its offset.
    pub fn search(
        &mut self,
        offsets: Range<u64>,
        fits: impl Fn(&Header) -> bool,
    ) -> Result<Option<(u64, Header)>> {
        let mut offset = offsets.start;
        while offset < offsets.end {
            let bytes = self.bytes(offset..offset + HEADER_BYTES as u64)?;
            if bytes.len() < HEADER_BYTES {
                break;
            }
            let Some(skipped) = memchr::memchr(MAGIC, &bytes[MAGIC_AT..]) else {
                offset += (bytes.len() - MAGIC_AT) as u64;
                continue;
            };
            offset += skipped as u64;
            if offset < offsets.end
                && let Some(header) = self.header(offset)?.filter(&fits)
            {
                return Ok(Some((offset, header)));
            }
            offset += 1;
        }
        Ok(None)
    }
}
