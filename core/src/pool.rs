//! Keeps account of the free ranges in a set of regions. It never touches the memory itself.

use alloc::collections::{BTreeMap, BTreeSet};

use crate::memory::{RegionId, Span};

/// A best-fit allocator of ranges. Each operation takes O(log n) in the number of free ranges.
#[derive(Debug, Default)]
pub struct Pool {
    /// (region, offset) to length, for finding neighbours.
    by_place: BTreeMap<(RegionId, u64), u64>,
    /// (length, region, offset). Ties go to the oldest region, so that newer ones can empty.
    by_len: BTreeSet<(u64, RegionId, u64)>,
}

impl Pool {
    /// Every range starts and ends on a multiple of this, so no two share a cache line.
    pub const ALIGN_BYTES: u64 = 64;

    /// Takes a range of `bytes`, rounded up to a positive multiple of [`Pool::ALIGN_BYTES`].
    pub fn take(&mut self, bytes: u64) -> Option<Span> {
        let len = bytes.max(1).checked_next_multiple_of(Self::ALIGN_BYTES)?;
        let &(free, region, offset) = self.by_len.range((len, RegionId(0), 0)..).next()?;
        self.remove(Span { region, offset, len: free });
        if free > len {
            self.insert(Span { region, offset: offset + len, len: free - len });
        }
        Some(Span { region, offset, len })
    }

    /// Frees a range that was taken, or adds a new one with aligned ends. Returns the free range
    /// that it has become part of.
    pub fn give(&mut self, mut span: Span) -> Span {
        let region = span.region;
        let before = self.by_place.range((region, 0)..(region, span.offset)).next_back();
        if let Some((&(_, offset), &len)) = before
            && offset + len == span.offset
        {
            self.remove(Span { region, offset, len });
            span = Span { region, offset, len: len + span.len };
        }
        let end = span.offset + span.len;
        if let Some(&len) = self.by_place.get(&(region, end)) {
            self.remove(Span { region, offset: end, len });
            span.len += len;
        }
        self.insert(span);
        span
    }

    /// Withdraws a free range, exactly as [`Pool::give`] returned it. Returns whether it was there.
    pub fn remove(&mut self, span: Span) -> bool {
        self.by_len.remove(&(span.len, span.region, span.offset))
            && self.by_place.remove(&(span.region, span.offset)).is_some()
    }

    fn insert(&mut self, span: Span) {
        self.by_place.insert((span.region, span.offset), span.len);
        self.by_len.insert((span.len, span.region, span.offset));
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const REGION_BYTES: u64 = 4096;

    fn whole(region: u64) -> Span {
        Span { region: RegionId(region), offset: 0, len: REGION_BYTES }
    }

    fn pool_of_two() -> Pool {
        let mut pool = Pool::default();
        pool.give(whole(1));
        pool.give(whole(2));
        pool
    }

    fn overlap(a: Span, b: Span) -> bool {
        a.region == b.region && a.offset < b.offset + b.len && b.offset < a.offset + a.len
    }

    #[test]
    fn takes_the_tightest_range() {
        let mut pool = pool_of_two();
        let [_, hole, _] = [64, 128, 64].map(|bytes| pool.take(bytes).unwrap());
        pool.give(hole);
        assert_eq!(pool.take(100), Some(hole));
    }

    #[test]
    fn refuses_what_no_region_holds() {
        let mut pool = pool_of_two();
        assert_eq!(pool.take(REGION_BYTES + 1), None);
        assert_eq!(pool.take(u64::MAX), None);
    }

    #[test]
    fn keeps_a_region_that_is_in_use() {
        let mut pool = pool_of_two();
        assert_eq!(pool.take(0).map(|span| span.len), Some(Pool::ALIGN_BYTES));
        assert!(!pool.remove(whole(1)));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn ranges_never_overlap_and_all_come_back(
            steps in prop::collection::vec((any::<bool>(), 0..1500u64), 0..100),
        ) {
            let (mut pool, mut held) = (pool_of_two(), Vec::new());
            for (frees, number) in steps {
                if frees && !held.is_empty() {
                    pool.give(held.swap_remove(number as usize % held.len()));
                } else if let Some(span) = pool.take(number) {
                    prop_assert!(span.len >= number && span.offset % Pool::ALIGN_BYTES == 0);
                    prop_assert!(span.offset + span.len <= REGION_BYTES);
                    prop_assert!(held.iter().all(|&other| !overlap(span, other)));
                    held.push(span);
                }
            }
            for span in held {
                pool.give(span);
            }
            prop_assert!(pool.remove(whole(1)) && pool.remove(whole(2)));
            prop_assert_eq!(pool.take(1), None);
        }
    }
}
