//! A message's encoding: a byte of flags, the fields that they call for, and the body.
//!
//! `Item` is a message's contents, and `Record` a stored message that has been read.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::journal::frame::{HAS_DUE, HAS_EXPIRY, HAS_ID, HAS_LANE, HAS_TOMBSTONE, put_varint};
use crate::journal::options::MAX_ITEM_BYTES;
use crate::journal::{Page, Stored};
use crate::sys::Micros;

pub const MAX_KEY_BYTES: usize = 4096;
pub const MAX_HEADER_BYTES: usize = 256 * 1024;
const MAX_CODEC_NAME_BYTES: usize = 255;
const MAX_TENANT_BYTES: usize = 1024;
pub const PRIORITIES: RangeInclusive<i8> = -100..=100;
/// In a queue that has kinds, this header names a message's.
const KIND_HEADER: &str = "task";

/// The mask of the codec's two bits. As a value it means that the codec's name follows.
pub(super) const CODEC: u8 = 3;
const KEY: u8 = 4;
const HEADERS: u8 = 8;
const DUE: u8 = 16;
/// No id is empty, so an empty one says that a cause follows, and then the real id or an empty one.
const DEDUP_ID: u8 = 32;
/// A priority and a tenant, which may be empty.
const LANE: u8 = 64;
const EXPIRES: u8 = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Codec<'a> {
    #[default]
    Bytes,
    Msgpack,
    Json,
    Named(&'a str),
}

/// The codec of a message which says that its key was deleted.
pub const TOMBSTONE: Codec<'static> = Codec::Named("stowq.tombstone");

/// Why a message was published. The queue stores one message for each cause that it remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cause {
    /// The epoch of the group that handled an event, in that event's queue.
    pub source: u64,
    /// The event's position there.
    pub offset: u64,
    /// How many publishes of that handling came before this one.
    pub number: u64,
}

impl<'a> Codec<'a> {
    pub fn from_name(name: &'a str) -> Self {
        let built_in = [Self::Bytes, Self::Msgpack, Self::Json];
        built_in.into_iter().find(|codec| codec.name() == name).unwrap_or(Self::Named(name))
    }

    pub fn name(self) -> &'a str {
        match self {
            Self::Bytes => "bytes",
            Self::Msgpack => "msgpack",
            Self::Json => "json",
            Self::Named(name) => name,
        }
    }
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// Zigzag, as postcard encodes a signed number.
fn put_time(out: &mut Vec<u8>, time: Micros) {
    put_varint(out, ((time << 1) ^ (time >> 63)) as u64);
}

/// Names and values, one after the other, each with its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Headers<'a>(pub &'a [u8]);

impl<'a> Headers<'a> {
    pub fn push(encoded: &mut Vec<u8>, name: &str, value: &str) {
        put_bytes(encoded, name.as_bytes());
        put_bytes(encoded, value.as_bytes());
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a str, &'a str);

    fn next(&mut self) -> Option<Self::Item> {
        let pair;
        (pair, self.0) = postcard::take_from_bytes(self.0).ok()?;
        Some(pair)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Item<'a> {
    pub codec: Codec<'a>,
    pub key: Option<&'a str>,
    pub headers: Headers<'a>,
    /// On the wall clock.
    pub due: Option<Micros>,
    pub dedup_id: Option<&'a str>,
    pub cause: Option<Cause>,
    /// Higher goes first.
    pub priority: i8,
    pub tenant: Option<&'a str>,
    /// On the wall clock. Unless it has had an attempt by then, it is never delivered.
    pub expires: Option<Micros>,
    pub body: &'a [u8],
}

fn take<'a, T: serde::Deserialize<'a>>(rest: &mut &'a [u8], present: bool) -> Option<Option<T>> {
    if !present {
        return Some(None);
    }
    let value;
    (value, *rest) = postcard::take_from_bytes(rest).ok()?;
    Some(Some(value))
}

impl<'a> Item<'a> {
    pub fn of(body: &'a [u8]) -> Self {
        Self { body, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn parse(record: &'a [u8]) -> Option<Self> {
        let (&flags, rest) = record.split_first()?;
        match flags {
            0 => Some(Self::of(rest)),
            1 => Some(Self { codec: Codec::Msgpack, ..Self::of(rest) }),
            _ => Self::parse_fields(flags, rest),
        }
    }

    /// Apart from `parse`, which then is small enough to be inlined in the loops over a batch.
    fn parse_fields(flags: u8, mut rest: &'a [u8]) -> Option<Self> {
        let codec = match flags & CODEC {
            0 => Codec::Bytes,
            1 => Codec::Msgpack,
            2 => Codec::Json,
            _ => Codec::Named(take(&mut rest, true)??),
        };
        let key = take(&mut rest, flags & KEY != 0)?;
        let headers = Headers(take(&mut rest, flags & HEADERS != 0)?.unwrap_or_default());
        let due = take(&mut rest, flags & DUE != 0)?;
        let (mut dedup_id, mut cause) = (take(&mut rest, flags & DEDUP_ID != 0)?, None);
        if dedup_id == Some("") {
            cause = take(&mut rest, true)?;
            dedup_id = take(&mut rest, true)?.filter(|id: &&str| !id.is_empty());
        }
        let (priority, tenant): (i8, &str) =
            take(&mut rest, flags & LANE != 0)?.unwrap_or_default();
        let tenant = Some(tenant).filter(|tenant| !tenant.is_empty());
        let expires = take(&mut rest, flags & EXPIRES != 0)?;
        let body = rest;
        Some(Self { codec, key, headers, due, dedup_id, cause, priority, tenant, expires, body })
    }

    /// Its kind, if its queue has kinds.
    pub(crate) fn kind(&self) -> Option<&'a str> {
        self.headers.into_iter().find_map(|(name, value)| (name == KIND_HEADER).then_some(value))
    }

    /// The frame tags that a stored record calls for.
    pub(crate) fn tags_of(record: &[u8]) -> u8 {
        let flags = record.first().copied().unwrap_or(0);
        let tags = [(DUE, HAS_DUE), (DEDUP_ID, HAS_ID), (LANE, HAS_LANE), (EXPIRES, HAS_EXPIRY)];
        let is_tombstone = flags & CODEC == CODEC
            && take(&mut &record[1..], true).flatten().map(Codec::Named) == Some(TOMBSTONE);
        let tags = tags.into_iter().map(|(flag, tag)| if flags & flag != 0 { tag } else { 0 });
        tags.sum::<u8>() | if is_tombstone { HAS_TOMBSTONE } else { 0 }
    }

    pub fn check(&self) -> Result<()> {
        let refuse = |name: &str, length: usize, most: usize| match length > most {
            true => Err(Error::Invalid(format!("{name} may take {most} bytes, not {length}"))),
            false => Ok(()),
        };
        refuse("a key", self.key.map_or(0, str::len), MAX_KEY_BYTES)?;
        refuse("a dedup_id", self.dedup_id.map_or(0, str::len), MAX_KEY_BYTES)?;
        refuse("headers", self.headers.0.len(), MAX_HEADER_BYTES)?;
        refuse("a codec's name", self.codec.name().len(), MAX_CODEC_NAME_BYTES)?;
        if self.dedup_id == Some("") {
            return Err(Error::Invalid("dedup_id must not be empty; None means no id".into()));
        }
        refuse("a tenant", self.tenant.map_or(0, str::len), MAX_TENANT_BYTES)?;
        if self.tenant == Some("") {
            return Err(Error::Invalid("tenant must not be empty; None means no tenant".into()));
        }
        if !PRIORITIES.contains(&self.priority) {
            let priority = self.priority;
            return Err(Error::Invalid(format!(
                "priority must be from -100 to 100, not {priority}"
            )));
        }
        // No queue can take more, and a frame's length could not say much more.
        check_size(self.body.len() as u64, MAX_ITEM_BYTES)
    }

    pub(super) fn flags(&self) -> u8 {
        let flag = |present: bool, flag: u8| if present { flag } else { 0 };
        let codec = match self.codec {
            Codec::Bytes => 0,
            Codec::Msgpack => 1,
            Codec::Json => 2,
            Codec::Named(_) => 3,
        };
        codec
            | flag(self.key.is_some(), KEY)
            | flag(!self.headers.0.is_empty(), HEADERS)
            | flag(self.due.is_some(), DUE)
            | flag(self.dedup_id.is_some() || self.cause.is_some(), DEDUP_ID)
            | flag(self.priority != 0 || self.tenant.is_some(), LANE)
            | flag(self.expires.is_some(), EXPIRES)
    }

    /// All that comes before the body.
    pub(crate) fn put_head(&self, out: &mut Vec<u8>) {
        let flags = self.flags();
        out.push(flags);
        if let Codec::Named(name) = self.codec {
            put_bytes(out, name.as_bytes());
        }
        self.key.inspect(|key| put_bytes(out, key.as_bytes()));
        if !self.headers.0.is_empty() {
            put_bytes(out, self.headers.0);
        }
        self.due.inspect(|&due| put_time(out, due));
        if let Some(Cause { source, offset, number }) = self.cause {
            put_bytes(out, b"");
            [source, offset, number].into_iter().for_each(|field| put_varint(out, field));
        }
        if flags & DEDUP_ID != 0 {
            put_bytes(out, self.dedup_id.unwrap_or_default().as_bytes());
        }
        if flags & LANE != 0 {
            out.push(self.priority as u8);
            put_bytes(out, self.tenant.unwrap_or_default().as_bytes());
        }
        self.expires.inspect(|&expires| put_time(out, expires));
    }
}

pub(crate) fn check_size(length: u64, max_item_bytes: u64) -> Result<()> {
    match length > max_item_bytes {
        true => Err(Error::TooLarge(format!(
            "a value of {length} bytes is over max_item_bytes, which is {max_item_bytes}. Store it \
             elsewhere and enqueue its name, or raise the limit with configure"
        ))),
        false => Ok(()),
    }
}

/// A stored message that has been read.
#[derive(Clone)]
pub struct Record {
    pub(crate) page: Arc<Page>,
    pub(crate) index: usize,
}

impl Record {
    /// A copy, which does not keep its neighbours in memory.
    pub(crate) fn copy_of(stored: Stored<'_>) -> Self {
        Self { page: Arc::new(Page::of(stored)), index: 0 }
    }

    pub fn view(&self) -> RecordView<'_> {
        RecordView(self.page.get(self.index))
    }
}

#[derive(Clone, Copy)]
pub struct RecordView<'a>(pub(crate) Stored<'a>);

impl<'a> RecordView<'a> {
    pub fn position(self) -> u64 {
        self.0.position
    }

    /// When it was stored.
    pub fn time(self) -> Micros {
        self.0.time
    }

    #[inline]
    pub fn item(self) -> Item<'a> {
        self.with_item(|item| *item)
    }

    /// For the loop of a batch, where moving each item would cost more than parsing it.
    #[inline(always)]
    pub fn with_item<T>(self, read: impl FnOnce(&Item<'a>) -> T) -> T {
        let item = &Item::parse(self.0.bytes);
        read(item.as_ref().expect("a record is handed out only after it has been parsed"))
    }
}
