//! A batch of records on its way to disk, already laid out as frames.
//!
//! Copying, compression and the bodies' checksums are done before the main lock is taken. Under the
//! lock, `stamp` only fills in the headers, which depend on where the batch lands.

use super::frame::{self, FRAME_BYTES, HEADER_BYTES, Header, LAST, TAGS, ZSTD};
use crate::sys::Micros;

/// The memory that an emptied batch may always keep.
const KEPT_BYTES: usize = 16 * FRAME_BYTES;
/// The largest batch whose memory `clear_for_another` keeps.
const MOST_REUSED_BYTES: usize = 8 << 20;

#[derive(Clone, Default)]
pub struct Records {
    bytes: Vec<u8>,
    count: u64,
    /// The frame that is being filled, and where it starts.
    open: Option<(usize, Header)>,
}

impl Records {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn byte_length(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// One large batch must not pin its memory for good.
    pub fn clear(&mut self) {
        self.clear_down_to(KEPT_BYTES);
    }

    /// Keeps room for another batch of this size, since new pages cost as much as writing them.
    pub fn clear_for_another(&mut self) {
        let length = Some(self.bytes.len()).filter(|&it| it <= MOST_REUSED_BYTES).unwrap_or(0);
        self.clear_down_to(KEPT_BYTES.max(2 * length)); // The buffer grows by doubling.
    }

    fn clear_down_to(&mut self, capacity: usize) {
        self.bytes.clear();
        self.bytes.shrink_to(capacity);
        self.count = 0;
        self.open = None;
    }

    /// Adds one record, given in two parts.
    #[inline]
    pub fn push(&mut self, head: &[u8], rest: &[u8], tags: u8) {
        let length = head.len() + rest.len();
        if let Some((start, header)) = self.open
            && (header.count == u16::MAX || self.bytes.len() - start + length > FRAME_BYTES)
        {
            self.close_frame();
        }
        self.bytes.reserve(HEADER_BYTES + 5 + length);
        let (_, header) = self.open.get_or_insert_with(|| {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(&[0; HEADER_BYTES]);
            (start, Header::default())
        });
        header.count += 1;
        header.flags |= tags;
        frame::put_varint(&mut self.bytes, length as u64);
        self.bytes.extend_from_slice(head);
        self.bytes.extend_from_slice(rest);
        self.count += 1;
    }

    /// Makes room for `bytes` more at once, so that the buffer is not copied as it grows.
    pub fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes + HEADER_BYTES + 5);
    }

    /// Adds a record that already has its position and time, for `stamp_as_placed`.
    pub fn push_placed(&mut self, record: &[u8], tags: u8, position: u64, time: Micros) {
        if self.open.is_some_and(|(_, open)| (open.positions().end, open.time) != (position, time))
        {
            self.close_frame();
        }
        self.push(record, &[], tags);
        if let Some((_, header @ Header { count: 1, .. })) = &mut self.open {
            (header.first, header.time) = (position, time);
        }
    }

    /// Ends the frame unless it would stay within `most` bytes with `length` more.
    pub fn close_frame_at(&mut self, most: usize, length: usize) {
        if self.open.is_some_and(|(start, _)| self.bytes.len() - start + length > most) {
            self.close_frame();
        }
    }

    pub fn close_frame(&mut self) {
        if let Some((start, mut header)) = self.open.take() {
            let (head, body) = self.bytes[start..].split_at_mut(HEADER_BYTES);
            header.length = body.len().try_into().expect("a record is limited to 1 GiB");
            header.body_crc = frame::crc(body);
            header.write(head);
        }
    }

    fn frames(&self) -> impl Iterator<Item = (Header, &[u8])> {
        assert!(self.open.is_none());
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let header = Header::unchecked(rest.get(..HEADER_BYTES)?);
            let (frame, after) = rest.split_at(header.frame_bytes() as usize);
            rest = after;
            Some((header, &frame[HEADER_BYTES..]))
        })
    }

    /// The records from index `start` on. Frames are closed, and not compressed.
    pub fn iter_from(&self, mut start: u64) -> impl Iterator<Item = &[u8]> {
        self.frames().flat_map(move |(header, mut body)| {
            let skipped = start.min(header.count.into());
            start -= skipped;
            if skipped == u64::from(header.count) {
                body = &[];
            }
            let records = std::iter::from_fn(move || {
                let (record, rest) = frame::split_record(body)?;
                body = rest;
                Some(record)
            });
            records.skip(skipped as usize)
        })
    }

    /// The same records, with each frame compressed if that makes it smaller.
    pub fn compressed(&mut self, level: i32) -> Self {
        self.close_frame();
        let mut compressor = zstd::bulk::Compressor::new(level).ok();
        let mut packed = Self { count: self.count, ..Self::default() };
        for (mut header, body) in self.frames() {
            let start = packed.bytes.len();
            packed.bytes.extend_from_slice(&[0; HEADER_BYTES]);
            match compressor.as_mut().and_then(|compressor| compressor.compress(body).ok()) {
                Some(smaller) if smaller.len() + 4 < body.len() => {
                    header.flags |= ZSTD;
                    packed.bytes.extend_from_slice(&header.length.to_le_bytes());
                    packed.bytes.extend_from_slice(&smaller);
                }
                _ => packed.bytes.extend_from_slice(body),
            }
            packed.open = Some((start, header));
            packed.close_frame();
        }
        packed
    }

    /// Completes the headers for a write at `offset`. Returns the union of their tags.
    fn stamp_each(&mut self, salt: u64, offset: u64, mut fill: impl FnMut(&mut Header)) -> u8 {
        self.close_frame();
        let (mut start, mut tags) = (0, 0);
        while start < self.bytes.len() {
            let mut header = Header::unchecked(&self.bytes[start..]);
            let end = start + header.frame_bytes() as usize;
            fill(&mut header);
            if end == self.bytes.len() {
                header.flags |= LAST;
            }
            header.stamp(&mut self.bytes[start..], salt, offset + start as u64);
            tags |= header.flags & TAGS;
            start = end;
        }
        tags
    }

    /// Makes them one batch. `like` gives its first position, durable mark, time and extra tags.
    pub fn stamp(&mut self, salt: u64, offset: u64, like: Header) -> u8 {
        let mut first = like.first;
        self.stamp_each(salt, offset, |header| {
            header.flags = header.flags & !LAST | like.flags;
            (header.first, header.durable, header.time) = (first, like.durable, like.time);
            first = header.positions().end;
        })
    }

    /// Completes the headers of records from `push_placed`. Each frame is a batch of its own.
    pub fn stamp_as_placed(&mut self, salt: u64, offset: u64) -> u8 {
        self.stamp_each(salt, offset, |header| {
            header.flags |= LAST;
            header.durable = header.first;
        })
    }

    pub fn bytes(&self) -> &[u8] {
        assert!(self.open.is_none());
        &self.bytes
    }
}
