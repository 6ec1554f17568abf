//! A set of positions, as roaring bitmaps: about a bit for each where they are dense, two bytes
//! where they are sparse, and next to nothing for a long run.

use std::collections::BTreeMap;
use std::ops::Range;

use roaring::RoaringBitmap;

/// Each bitmap spans this many positions, so that a stored one is smaller than a record may be.
const SPAN: u64 = 1 << 22;
/// The most that one change is expected to add to the stored size.
const BYTES_PER_CHANGE: u64 = 12;

#[derive(Clone, Debug, Default)]
pub struct PositionSet {
    /// By the first position that each spans. None is empty.
    bitmaps: BTreeMap<u64, RoaringBitmap>,
    /// The stored size when it was last measured, and the changes since.
    measured: u64,
    changes: u64,
}

fn split(position: u64) -> (u64, u32) {
    (position / SPAN * SPAN, (position % SPAN) as u32)
}

/// The part of `range` that the bitmap from `first` spans.
fn offsets(range: &Range<u64>, first: u64) -> Range<u32> {
    let offset = |position: u64| position.saturating_sub(first).min(SPAN) as u32;
    offset(range.start)..offset(range.end)
}

impl PositionSet {
    pub fn is_empty(&self) -> bool {
        self.bitmaps.is_empty()
    }

    #[inline]
    pub fn contains(&self, position: u64) -> bool {
        let (first, offset) = split(position);
        self.bitmaps.get(&first).is_some_and(|bitmap| bitmap.contains(offset))
    }

    pub fn first(&self) -> Option<u64> {
        let (first, bitmap) = self.bitmaps.first_key_value()?;
        Some(first + u64::from(bitmap.min()?))
    }

    pub fn last(&self) -> Option<u64> {
        let (first, bitmap) = self.bitmaps.last_key_value()?;
        Some(first + u64::from(bitmap.max()?))
    }

    /// The first position from `from` on that is not in the set.
    pub fn next_absent(&self, mut from: u64) -> u64 {
        loop {
            let (first, start) = split(from);
            let Some(bitmap) = self.bitmaps.get(&first).filter(|it| it.contains(start)) else {
                return from;
            };
            // The steps double until one overshoots, and then halve.
            let (mut end, mut step) = (start + 1, 1);
            while bitmap.contains_range(end..end + step) {
                (end, step) = (end + step, 2 * step);
            }
            while step > 1 {
                step /= 2;
                end += if bitmap.contains_range(end..end + step) { step } else { 0 };
            }
            from = first + u64::from(end);
            if u64::from(end) < SPAN {
                return from;
            }
        }
    }

    fn spanning(&self, range: Range<u64>) -> impl Iterator<Item = (u64, &RoaringBitmap)> {
        let from = self.bitmaps.range(split(range.start).0..).map(|(&first, it)| (first, it));
        from.take_while(move |&(first, _)| first < range.end && range.start < range.end)
    }

    pub fn count_in(&self, range: Range<u64>) -> u64 {
        let spanning = self.spanning(range.clone());
        spanning.map(|(first, bitmap)| bitmap.range_cardinality(offsets(&range, first))).sum()
    }

    /// How many positions in `range` are in both sets.
    pub fn count_shared(&self, other: &Self, range: Range<u64>) -> u64 {
        let each = self.spanning(range.clone()).filter_map(|(first, bitmap)| {
            let (other, offsets) = (other.bitmaps.get(&first)?, offsets(&range, first));
            Some(match bitmap.range_cardinality(offsets.clone()) == bitmap.len() {
                true => bitmap.intersection_len(other),
                false => (bitmap & other).range_cardinality(offsets),
            })
        });
        each.sum()
    }

    pub fn iter_in(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        self.spanning(range.clone()).flat_map(move |(first, bitmap)| {
            let mut part = RoaringBitmap::new();
            part.insert_range(offsets(&range, first));
            (part & bitmap).into_iter().map(move |offset| first + u64::from(offset))
        })
    }

    pub fn insert(&mut self, position: u64) {
        let (first, offset) = split(position);
        self.bitmaps.entry(first).or_default().insert(offset);
        self.count_change();
    }

    pub fn insert_range(&mut self, mut range: Range<u64>) {
        while !range.is_empty() {
            let first = split(range.start).0;
            self.bitmaps.entry(first).or_default().insert_range(offsets(&range, first));
            range.start = first + SPAN;
        }
        self.count_change();
    }

    pub fn insert_all(&mut self, other: &Self) {
        for (&first, bitmap) in &other.bitmaps {
            *self.bitmaps.entry(first).or_default() |= bitmap;
        }
    }

    pub fn remove_all(&mut self, other: &Self) {
        self.bitmaps.retain(|first, bitmap| {
            other.bitmaps.get(first).inspect(|&other| *bitmap -= other);
            !bitmap.is_empty()
        });
    }

    pub fn remove_below(&mut self, end: u64) {
        while let Some(mut lowest) = self.bitmaps.first_entry().filter(|it| *it.key() < end) {
            let below = offsets(&(0..end), *lowest.key());
            lowest.get_mut().remove_range(below);
            if !lowest.get().is_empty() {
                break;
            }
            lowest.remove();
        }
        self.count_change();
    }

    // Storing it.

    /// Measuring takes time for the whole set, so it is done once the estimate has doubled.
    fn count_change(&mut self) {
        self.changes += 1;
        if self.is_empty()
            || self.measured == 0
            || BYTES_PER_CHANGE * self.changes > self.measured.max(1024)
        {
            self.bitmaps.values_mut().for_each(|bitmap| _ = bitmap.optimize());
            (self.measured, self.changes) = (self.bitmaps.values().map(stored_size).sum(), 0);
        }
    }

    /// A little over what `store` gives, in bytes, if only `insert` and `remove_below` were used.
    pub fn weight(&self) -> u64 {
        self.measured + BYTES_PER_CHANGE * self.changes
    }

    /// Gives each bitmap's first position, and its bytes in roaring's portable format.
    pub fn store(&self, mut emit: impl FnMut(u64, &[u8])) {
        for (&first, bitmap) in &self.bitmaps {
            let mut bytes = Vec::with_capacity(bitmap.serialized_size());
            bitmap.serialize_into(&mut bytes).expect("a vector grows");
            emit(first, &bytes);
        }
    }

    /// Adds what `store` gave. None if it is malformed, or its span is in use.
    pub fn load(&mut self, first: u64, bytes: &[u8]) -> Option<()> {
        let bitmap = RoaringBitmap::deserialize_from(bytes).ok()?;
        bitmap.internal_validate().ok()?;
        (first.is_multiple_of(SPAN) && u64::from(bitmap.max()?) < SPAN).then_some(())?;
        self.measured += stored_size(&bitmap);
        self.bitmaps.insert(first, bitmap).is_none().then_some(())
    }
}

/// With the event that holds it.
fn stored_size(bitmap: &RoaringBitmap) -> u64 {
    16 + bitmap.serialized_size() as u64
}

impl FromIterator<u64> for PositionSet {
    fn from_iter<I: IntoIterator<Item = u64>>(positions: I) -> Self {
        let mut set = Self::default();
        positions.into_iter().for_each(|position| set.insert(position));
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::{PositionSet, SPAN};

    /// Positions lie around the ends of bitmaps and of their containers, in runs of every kind.
    #[test]
    fn it_agrees_with_a_tree() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let base = [0, SPAN - 70_000, 3 * SPAN - 300][rng.usize(..3)];
            let width = [600, 9_000, 140_000][rng.usize(..3)];
            let mut sets = [(); 2].map(|()| (PositionSet::default(), BTreeSet::new()));
            for _ in 0..60 {
                sets.swap(0, rng.usize(..2));
                let [(set, tree), (other, other_tree)] = &mut sets;
                let start = base + rng.u64(..width);
                let range = start..start + rng.u64(..width / [2, 20, 200][seed as usize % 3]);
                match rng.u8(..12) {
                    0..4 => _ = (set.insert_range(range.clone()), tree.extend(range.clone())),
                    4..8 => range.clone().step_by(rng.usize(1..4)).for_each(|position| {
                        set.insert(position);
                        tree.insert(position);
                    }),
                    8 => _ = (set.remove_below(start), *tree = tree.split_off(&start)),
                    9 => _ = (set.insert_all(other), tree.extend(other_tree.iter())),
                    10 => _ = (set.remove_all(other), *tree = &*tree - other_tree),
                    _ => {
                        let mut copy = PositionSet::default();
                        set.store(|first, bytes| copy.load(first, bytes).unwrap());
                        *set = copy;
                    }
                }
                let (start, length) = (base + rng.u64(..width), rng.u64(..width));
                let range = start..start + length;
                let within = || tree.range(range.clone()).copied();
                assert_eq!(
                    (set.first(), set.last()),
                    (tree.first().copied(), tree.last().copied())
                );
                assert_eq!(set.contains(start), tree.contains(&start));
                assert_eq!(Some(set.next_absent(start)), (start..).find(|at| !tree.contains(at)));
                assert_eq!(set.count_in(range.clone()), within().count() as u64);
                assert!(set.iter_in(range.clone()).eq(within()));
                let shared = within().filter(|at| other_tree.contains(at)).count() as u64;
                assert_eq!(set.count_shared(other, range.clone()), shared);
            }
        }
    }
}
