//! The options that are stored with a queue, and apply to every process.
//!
//! `Options` is the stored form, and `Limits` what the core derives from it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::section::MAX_RECORDS;
use crate::error::{Error, Result};
use crate::sys::{Micros, SECOND};

/// The options that somebody has given, by name. Durations are in microseconds. None lifts a limit,
/// or asks for the default.
pub type Options = BTreeMap<String, Option<i64>>;

const MIB: i64 = 1 << 20;
/// The highest that `max_item_bytes` can be.
pub const MAX_ITEM_BYTES: u64 = 1 << 30;
const ANY: i64 = i64::MAX / 4;
/// The `keep` of a queue whose options a repair could not save. It stands for "not set".
pub const KEEP_UNTIL_SET: i64 = ANY;
pub const FLOOR: &str = "_floor";
pub const COMPLETE: &str = "_complete";
pub const PARTITIONS: &str = "_partitions";
pub const FENCE: &str = "_fence";
/// The newest section of a compacted queue has every update, so sections stay this small.
const COMPACTED_SECTION_BYTES: u64 = 8 << 20;

struct Rule {
    name: &'static str,
    default: Option<i64>,
    range: RangeInclusive<i64>,
    range_text: &'static str,
}

const fn rule(
    name: &'static str,
    default: Option<i64>,
    range: RangeInclusive<i64>,
    range_text: &'static str,
) -> Rule {
    Rule { name, default, range, range_text }
}

const RULES: [Rule; 19] = [
    rule("max_items", None, 1..=i64::MAX, "at least 1"),
    rule("max_bytes", None, 64_000..=i64::MAX, "at least 64KB, to hold the queue's own files"),
    rule("max_age", None, 1..=ANY, "above zero"),
    rule("overflow", Some(0), 0..=2, "block, reject or drop_oldest"),
    rule("max_item_bytes", Some(64 * MIB), 1..=MAX_ITEM_BYTES as i64, "from 1 byte to 1GiB"),
    rule("max_dead", None, 0..=i64::MAX, "zero or more"),
    rule("keep", Some(0), 0..=ANY, "zero or more"),
    rule("dedup_window", Some(300 * SECOND), 0..=ANY, "zero or more"),
    rule("compression", None, 1..=22, "a zstd level from 1 to 22"),
    rule("section_bytes", Some(64 * MIB), 1024..=4096 * MIB, "from 1KiB to 4GiB"),
    rule("items_per_section", None, 1..=i64::MAX, "at least 1"),
    rule("_keep_items", None, 0..=i64::MAX, "zero or more"),
    rule(FLOOR, None, 0..=ANY, "a position"),
    rule("_retry_room", None, 0..=i64::MAX, "zero or more"),
    rule("_kinds", None, 1..=1, "1"),
    rule(COMPLETE, None, 1..=1, "1"),
    rule("_compact", None, 1..=1, "1"),
    rule(PARTITIONS, None, 1..=ANY, "at least 1"),
    rule(FENCE, None, 0..=ANY, "a position"),
];

pub fn check(options: &Options) -> Result<()> {
    for (name, value) in options {
        let Some(rule) = RULES.iter().find(|rule| rule.name == name) else {
            return Err(Error::Invalid(format!("{name:?} is not a stored option")));
        };
        if value.is_some_and(|value| !rule.range.contains(&value)) {
            return Err(Error::Invalid(format!("{name} must be {}", rule.range_text)));
        }
    }
    Ok(())
}

/// Every option, with the defaults filled in.
pub fn in_effect(options: &Options) -> Options {
    let value = |rule: &Rule| options.get(rule.name).copied().flatten().or(rule.default);
    RULES.iter().map(|rule| (rule.name.to_owned(), value(rule))).collect()
}

/// An option's value as users write it.
pub fn shown(name: &str, value: Option<i64>) -> String {
    match (name, value) {
        (_, None) => "None".into(),
        ("overflow", Some(index)) => {
            format!("{:?}", ["block", "reject", "drop_oldest"][index as usize])
        }
        ("max_age" | "keep" | "dedup_window", Some(micros)) => {
            (micros as f64 / SECOND as f64).to_string()
        }
        (_, Some(number)) => number.to_string(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    Block,
    Reject,
    DropOldest,
}

/// The options in effect, typed and with their defaults.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_items: Option<u64>,
    pub max_bytes: Option<u64>,
    pub max_age: Option<Micros>,
    pub overflow: Overflow,
    pub max_item_bytes: u64,
    pub max_dead: Option<u64>,
    pub keep: Micros,
    pub dedup_window: Micros,
    pub compression: Option<i32>,
    pub section_bytes: u64,
    pub items_per_section: u64,
    /// Unless it is zero, the newest this many messages stay, settled or not, and no others.
    pub keep_items: u64,
    /// Messages below this position were dropped by a limit, and stay gone though it was raised.
    pub floor: u64,
    /// Up to this many messages that wait for a retry do not count towards `max_items`.
    pub retry_room: u64,
    /// Whether held messages are left out of `max_items`, so that a write can always make room by
    /// dropping the oldest.
    pub excludes_held: bool,
    /// Whether removing the last group leaves a standby ledger at its place, so that the messages
    /// that it had passed do not count towards `max_items` again.
    pub keeps_last_cursor: bool,
    /// Whether messages have kinds, which a reader can pass over. Expired messages then wait for
    /// such a reader, which has to record their end.
    pub by_kind: bool,
    /// Whether writes are refused, and readers end once all is settled.
    pub is_complete: bool,
    /// Whether each key's newest message stays for ever, and a settled earlier one goes at once.
    pub is_compacted: bool,
    /// How many partitions the queue's topic has grown to, or zero. A writer or a reader that knows
    /// of fewer is refused.
    pub partitions: u64,
}

impl Limits {
    /// `options` have passed `check`.
    pub fn new(options: &Options) -> Self {
        let options = in_effect(options);
        let amount = |name: &str| options[name].map(|value| value as u64);
        let max_bytes = amount("max_bytes");
        let overflow = match options["overflow"] {
            Some(1) => Overflow::Reject,
            Some(2) => Overflow::DropOldest,
            _ => Overflow::Block,
        };
        let retry_room = amount("_retry_room").unwrap_or_default();
        // The format has no options for the last two behaviours. The bus wants them for a topic's
        // partitions, and only it sets `_retry_room`, so that option turns them on.
        let has_retry_room = retry_room > 0;
        let is_compacted = options["_compact"].is_some();
        Self {
            max_items: amount("max_items"),
            max_bytes,
            max_age: options["max_age"],
            overflow,
            max_item_bytes: amount("max_item_bytes").unwrap_or_default(),
            max_dead: amount("max_dead"),
            keep: options["keep"].unwrap_or_default(),
            dedup_window: options["dedup_window"].unwrap_or_default(),
            compression: options["compression"].map(|level| level as i32),
            // Space comes back a section at a time, so a cap needs many of them.
            section_bytes: amount("section_bytes")
                .unwrap_or_default()
                .min(if is_compacted { COMPACTED_SECTION_BYTES } else { u64::MAX })
                .min(max_bytes.unwrap_or(u64::MAX) / 16),
            items_per_section: amount("items_per_section").unwrap_or(u64::MAX).min(MAX_RECORDS / 2),
            // A key's newest message stays however many come after it.
            keep_items: amount(FLOOR)
                .and(amount("_keep_items"))
                .filter(|_| !is_compacted)
                .unwrap_or(0),
            floor: amount(FLOOR).unwrap_or_default(),
            retry_room,
            excludes_held: has_retry_room && overflow == Overflow::DropOldest,
            keeps_last_cursor: has_retry_room,
            by_kind: options["_kinds"].is_some(),
            is_complete: options[COMPLETE].is_some(),
            is_compacted,
            partitions: amount(PARTITIONS).unwrap_or_default(),
        }
    }

    /// How long a tombstone stays. Once the topic has grown, an earlier value of its key may be in
    /// another partition, so it stays until it is discarded.
    pub fn keeps_tombstones(&self) -> Option<Micros> {
        (self.partitions == 0).then_some(self.keep)
    }

    /// Refuses a writer or a reader that knows of `known` partitions, if there are more.
    #[inline]
    pub fn check_partitions(&self, known: Option<u64>) -> Result<()> {
        match known.is_some_and(|known| known < self.partitions) {
            true => Err(Error::Repartitioned),
            false => Ok(()),
        }
    }

    /// One part in `parts` of `max_bytes`.
    pub fn share(&self, parts: u64) -> u64 {
        self.max_bytes.unwrap_or(u64::MAX) / parts
    }

    /// Whether a producer has to check for room before it writes.
    pub fn binds_producers(&self) -> bool {
        self.max_items.is_some() || self.max_bytes.is_some()
    }
}
