//! Finding, reading and counting messages by position.

use std::ops::Range;

use crate::error::{Damage, Result};
use crate::journal::{Found, ITEMS, JournalId, Journals, Stored};
use crate::ledger::{Event, Ledger};
use crate::queue::index::Catalog;
use crate::queue::item::{Item, Record};
use crate::sys::Micros;

/// The most messages that one hold of the lock moves without delivering them.
pub const STEP: u64 = 4096;
/// A record smaller than this is copied out of its page, so that holding it does not keep the page.
const COPY_BELOW: usize = 16 * 1024;

/// What an index of one group's messages is made from.
pub struct Sources<'a> {
    pub id: JournalId,
    pub ledger: &'a Ledger,
    pub journals: &'a mut Journals,
    pub catalog: &'a mut Catalog,
}

pub enum Lookup {
    Found(Record),
    Damaged(Damage),
    Gone,
}

impl Lookup {
    pub fn into_result(self) -> Result<Option<Record>> {
        match self {
            Self::Found(record) => Ok(Some(record)),
            Self::Damaged(damage) => Err(damage.into()),
            Self::Gone => Ok(None),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub time: Micros,
    pub error: String,
    pub traceback: Option<String>,
}

fn stored(journals: &mut Journals, id: JournalId, position: u64) -> Result<Lookup> {
    Ok(match journals.read_one(id, position)? {
        Found::Page(page) => {
            let index = page.index_of(position);
            match page.get(index).position == position {
                true => Lookup::Found(Record { page, index }),
                false => Lookup::Gone,
            }
        }
        Found::Damage(damage) if damage.positions.contains(&position) => Lookup::Damaged(damage),
        _ => Lookup::Gone,
    })
}

/// The damage for a record whose checksum is right, but which is not a message.
pub fn malformed(journals: &Journals, position: u64) -> Damage {
    let section = journals.sections_from(ITEMS, position).next().unwrap_or_default();
    let file = journals.control().dir.path(&journals.manifest().journal(ITEMS).file_name(&section));
    Damage { positions: position..position + 1, ..Damage::to_file(file, "a record is malformed") }
}

/// The message as it was enqueued.
pub fn item(journals: &mut Journals, position: u64) -> Result<Lookup> {
    let found = stored(journals, ITEMS, position)?;
    let Lookup::Found(record) = &found else { return Ok(found) };
    let stored = record.view().0;
    Ok(match Item::parse(stored.bytes) {
        None => Lookup::Damaged(malformed(journals, position)),
        Some(_) if stored.bytes.len() < COPY_BELOW => Lookup::Found(Record::copy_of(stored)),
        Some(_) => found,
    })
}

/// The message as the group with the ledger `id` gets it: its replacement, if it has one.
pub fn message(
    journals: &mut Journals,
    ledger: &Ledger,
    id: JournalId,
    position: u64,
) -> Result<Lookup> {
    let Some(event) = ledger.replacement_of(position) else { return item(journals, position) };
    let positions = position..position + 1;
    let found = match stored(journals, id, event)? {
        Lookup::Found(found) => Some(found),
        Lookup::Damaged(damage) => return Ok(Lookup::Damaged(Damage { positions, ..damage })),
        Lookup::Gone => None,
    };
    let event = found.as_ref().map(|found| found.view().0);
    if let Some(event) = event
        && let Some(Event::Replace { record: bytes, .. }) = Event::decode(event.bytes)
        && Item::parse(bytes).is_some()
    {
        let time = match item(journals, position)? {
            Lookup::Found(original) => original.view().time(),
            _ => event.time,
        };
        return Ok(Lookup::Found(Record::copy_of(Stored { position, time, bytes })));
    }
    let file = journals.control().dir.path(&journals.manifest().journal(id).prefix());
    Ok(Lookup::Damaged(Damage { positions, ..Damage::to_file(file, "a replaced value is lost") }))
}

/// The message's failures, oldest first.
pub fn failures(
    journals: &mut Journals,
    ledger: &Ledger,
    id: JournalId,
    position: u64,
) -> Result<Vec<Failure>> {
    let mut failures = Vec::new();
    for note in ledger.notes_of(position) {
        let found = stored(journals, id, note)?;
        let event = match &found {
            Lookup::Found(record) => Event::decode(record.view().0.bytes),
            _ => None,
        };
        failures.push(match event {
            Some(Event::Note { time, error, traceback }) => {
                Failure { time, error: error.to_owned(), traceback: traceback.map(str::to_owned) }
            }
            _ => {
                let error = "the record of this failure is damaged".to_owned();
                Failure {
                    time: ledger.entry(position).map_or(0, |e| e.since),
                    error,
                    traceback: None,
                }
            }
        });
    }
    Ok(failures)
}

/// A place in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
    Position(u64),
    Time(Micros),
}

/// The first stored position from `start` on, or the next to be issued.
pub fn locate(journals: &mut Journals, start: Start) -> Result<u64> {
    let from = match start {
        Start::Earliest => Some(0),
        Start::Latest => None,
        Start::Position(position) => Some(position),
        Start::Time(time) => journals.locate_time(ITEMS, time)?,
    };
    let head = journals.head()?;
    from.map_or(Ok(journals.tail(ITEMS).resume), |from| first_stored(journals, from.max(head)))
}

/// The first stored position from `from` on, or the next to be issued.
pub fn first_stored(journals: &mut Journals, from: u64) -> Result<u64> {
    let found = journals.run_from(ITEMS, from)?.map(|run| run.start);
    Ok(found.unwrap_or(journals.tail(ITEMS).resume))
}

/// The first untouched message from `from` on, and the stored positions that follow it unbroken.
pub fn untouched_run(
    journals: &mut Journals,
    ledger: &Ledger,
    mut from: u64,
) -> Result<Option<Range<u64>>> {
    loop {
        match journals.run_from(ITEMS, ledger.next_untouched(from))? {
            Some(run) if !ledger.is_untouched(run.start) => from = run.start + 1,
            found => return Ok(found),
        }
    }
}

/// How many messages from the ledger's cursor to `end` it has yet to touch.
pub fn untouched(journals: &mut Journals, ledger: &Ledger, end: u64) -> Result<u64> {
    let range = ledger.cursor()..end;
    let stored = journals.count(ITEMS, range.clone())?;
    Ok(stored.saturating_sub(journals.count_among(ledger.ahead(), range)?))
}

/// How many messages the group has yet to settle. Dead letters are not counted.
pub fn backlog(journals: &mut Journals, ledger: &Ledger) -> Result<u64> {
    Ok(ledger.in_flight() + ledger.waiting_count() + untouched(journals, ledger, u64::MAX)?)
}
