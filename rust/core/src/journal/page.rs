//! Verified, decompressed records from neighbouring frames, and the cache that holds them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::frame::{self, Header, Place, ZSTD};
use crate::sys::Micros;

#[derive(Clone, Copy)]
struct Span {
    position: u64,
    time: Micros,
    start: u32,
    end: u32,
}

/// One record as the journal knows it.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub position: u64,
    pub time: Micros,
    pub bytes: &'a [u8],
}

#[derive(Default)]
pub struct Page {
    bytes: Vec<u8>,
    spans: Vec<Span>,
    /// The page has every stored record from this position to `next`.
    pub(super) from: u64,
    pub next: Place,
}

impl Page {
    /// A page with a copy of one record, so that holding it keeps no other record in memory.
    pub fn of(record: Stored<'_>) -> Self {
        let Stored { position, time, bytes } = record;
        let spans = vec![Span { position, time, start: 0, end: bytes.len() as u32 }];
        let next = Place { position: position + 1, offset: 0 };
        Self { bytes: bytes.to_vec(), spans, from: position, next }
    }

    pub(super) fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve_exact(bytes);
    }

    /// Adds a frame whose checksum was right. False, with nothing added, if it is malformed.
    pub(super) fn add(&mut self, header: &Header, body: &[u8], max_body: u64) -> bool {
        let (bytes, spans) = (self.bytes.len(), self.spans.len());
        let added = self.try_add(header, body, max_body).is_some();
        if !added {
            self.bytes.truncate(bytes);
            self.spans.truncate(spans);
        }
        added
    }

    fn try_add(&mut self, header: &Header, body: &[u8], max_body: u64) -> Option<()> {
        let start = self.bytes.len();
        if header.flags & ZSTD == 0 {
            self.bytes.extend_from_slice(body);
        } else {
            let (length, packed) = body.split_first_chunk()?;
            let length = u32::from_le_bytes(*length) as usize;
            (length as u64 <= max_body).then_some(())?;
            self.bytes.resize(start + length, 0);
            let unpacked = zstd::bulk::decompress_to_buffer(packed, &mut self.bytes[start..]);
            (unpacked.ok()? == length).then_some(())?;
        }
        let mut rest = &self.bytes[start..];
        self.spans.reserve(header.count.into());
        for position in header.positions() {
            let record;
            (record, rest) = frame::split_record(rest)?;
            let end = (self.bytes.len() - rest.len()) as u32;
            let start = end - record.len() as u32;
            self.spans.push(Span { position, time: header.time, start, end });
        }
        rest.is_empty().then_some(())
    }

    pub fn len(&self) -> usize {
        self.spans.len()
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub fn byte_length(&self) -> usize {
        self.bytes.len()
    }

    fn weight(&self) -> usize {
        size_of::<Self>() * 2 + self.bytes.capacity() + self.spans.capacity() * size_of::<Span>()
    }

    pub fn get(&self, index: usize) -> Stored<'_> {
        let Span { position, time, start, end } = self.spans[index];
        Stored { position, time, bytes: &self.bytes[start as usize..end as usize] }
    }

    /// The index of the first record from `position` on.
    pub fn index_of(&self, position: u64) -> usize {
        let if_dense = position.saturating_sub(self.from) as usize;
        match self.spans.get(if_dense) {
            Some(span) if span.position == position => if_dense,
            _ => self.spans.partition_point(|span| span.position < position),
        }
    }

    pub fn iter_from(&self, position: u64) -> impl Iterator<Item = Stored<'_>> {
        (self.index_of(position)..self.len()).map(|index| self.get(index))
    }
}

/// Recently read pages, evicted first in, first out. They are keyed by their section's salt, so a
/// page is never returned for a section that replaced its own.
#[derive(Default)]
pub(super) struct Cache {
    pages: BTreeMap<(u64, u64), Arc<Page>>,
    oldest_first: VecDeque<(u64, u64)>,
    /// The page inserted last, and its salt. A sequential reader finds it with no search.
    newest: Option<(u64, Arc<Page>)>,
    weight: usize,
    pub capacity: usize,
}

impl Cache {
    /// The page that has `position`, or else the nearest before it.
    pub fn at_or_before(&self, salt: u64, position: u64) -> Option<&Arc<Page>> {
        if let Some((newest_salt, page)) = &self.newest
            && *newest_salt == salt
            && (page.from..page.next.position).contains(&position)
        {
            return Some(page);
        }
        let (key, page) = self.pages.range(..=(salt, position)).next_back()?;
        (key.0 == salt).then_some(page)
    }

    /// Where the page that was read last ends, if it is of this section.
    pub fn last_read_end(&self, salt: u64) -> Option<u64> {
        self.newest.as_ref().filter(|newest| newest.0 == salt).map(|(_, page)| page.next.position)
    }

    pub fn insert(&mut self, salt: u64, page: &Arc<Page>) {
        if page.weight() > self.capacity {
            return;
        }
        self.weight += page.weight();
        self.newest = Some((salt, page.clone()));
        match self.pages.insert((salt, page.from), page.clone()) {
            Some(replaced) => self.weight -= replaced.weight(),
            None => self.oldest_first.push_back((salt, page.from)),
        }
        while self.weight > self.capacity {
            let key = self.oldest_first.pop_front().expect("weight comes from pages");
            self.weight -= self.pages.remove(&key).expect("each key has its page").weight();
        }
    }

    pub fn clear(&mut self) {
        *self = Self { capacity: self.capacity, ..Self::default() };
    }
}
