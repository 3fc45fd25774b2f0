//! Keeps an object's JSON as its difference from a similar object's.
//!
//! The Pods of one workload differ in little but names, addresses and times, and they are neighbours
//! in key order. So an object is compressed with LZ4, with its neighbour's *base* as the dictionary.
//! A base is the whole JSON of an earlier object, and lives while any object needs it.

use std::{
    borrow::Cow,
    ops::RangeInclusive,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use lz4_flex::block::{compress_with_dict, decompress_with_dict};

/// A smaller object gains little, and LZ4 looks back no further than 64 KiB.
const PACKED_SIZES: RangeInclusive<usize> = 512..=(64 << 10) - 1;

#[derive(Debug)]
pub(super) enum Json {
    Plain(Box<[u8]>),
    Packed(Packed),
}

#[derive(Debug)]
pub(super) struct Packed {
    base: Arc<Base>,
    difference: Box<[u8]>,
    len: u32,
    /// What this object and the similar ones before it would have saved with a base of their own.
    missed_savings: u32,
    /// Only for callers that must borrow. It is counted as a base is.
    unpacked: OnceLock<Arc<Base>>,
}

#[derive(Debug)]
struct Base {
    json: Box<[u8]>,
    total: BaseBytes,
}

impl Drop for Base {
    fn drop(&mut self) {
        self.total.0.fetch_sub(self.json.len() as u64, Relaxed);
    }
}

/// The size of one store's bases, which belong to no single object.
#[derive(Clone, Debug, Default)]
pub(in crate::cache) struct BaseBytes(Arc<AtomicU64>);

impl BaseBytes {
    pub(in crate::cache) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn new_base(&self, json: &[u8]) -> Arc<Base> {
        self.0.fetch_add(json.len() as u64, Relaxed);
        Arc::new(Base {
            json: json.into(),
            total: self.clone(),
        })
    }
}

impl Packed {
    fn new(json: &[u8], base: Arc<Base>) -> Self {
        Self {
            // A copy, since shrinking the buffer in place would leave holes in the heap.
            difference: compress_with_dict(json, &base.json)[..].into(),
            base,
            len: json.len() as u32,
            missed_savings: 0,
            unpacked: OnceLock::new(),
        }
    }

    fn unpack(&self) -> Vec<u8> {
        decompress_with_dict(&self.difference, self.len as usize, &self.base.json)
            .expect("it was compressed with this base")
    }
}

impl Json {
    pub(super) fn bytes(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Plain(json) => Cow::Borrowed(json),
            Self::Packed(packed) => Cow::Owned(packed.unpack()),
        }
    }

    pub(super) fn borrow(&self) -> &[u8] {
        match self {
            Self::Plain(json) => json,
            Self::Packed(packed) => {
                &packed
                    .unpacked
                    .get_or_init(|| packed.base.total.new_base(&packed.unpack()))
                    .json
            }
        }
    }

    pub(super) fn stored_len(&self) -> usize {
        match self {
            Self::Plain(json) => json.len(),
            Self::Packed(packed) => packed.difference.len(),
        }
    }

    /// Packs it like `similar`, if that pays. It may get a new base only if `bases` is given.
    pub(super) fn pack_like(&mut self, similar: &Self, bases: Option<&BaseBytes>) {
        let Self::Plain(json) = &*self else { return };
        let len = json.len();
        if !PACKED_SIZES.contains(&len) {
            return;
        }
        let (mut packed, missed) = match similar {
            Self::Packed(similar) => (
                Some(Packed::new(json, similar.base.clone())),
                similar.missed_savings as usize,
            ),
            // Without any base, the first that pays is taken.
            Self::Plain(_) => (None, len),
        };
        let size = packed
            .as_ref()
            .map_or(len, |packed| packed.difference.len());
        if let Some(bases) = bases.filter(|_| size > len / 8) {
            let savings = size.saturating_sub(compress_with_dict(json, &similar.bytes()).len());
            // A base costs `len`, so it is made once that much has been missed for want of one.
            match &mut packed {
                _ if savings < size / 3 => {}
                Some(packed) if missed + savings < len => {
                    packed.missed_savings = (missed + savings) as u32
                }
                _ => packed = Some(Packed::new(json, bases.new_base(json))),
            }
        }
        if let Some(packed) = packed.filter(|packed| packed.difference.len() < len * 3 / 4) {
            *self = Self::Packed(packed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(seed: u64, len: usize) -> Vec<u8> {
        let mut random = <rand::rngs::StdRng as rand::SeedableRng>::seed_from_u64(seed);
        (0..len)
            .map(|_| rand::RngExt::random(&mut random))
            .collect()
    }

    /// Each object has a part of its kind, one of its workload, and one of its own.
    fn pack_in_order(workloads: u64, replicas: u64, parts: [usize; 3]) -> f64 {
        let (bases, mut all) = (BaseBytes::default(), Vec::<(Json, Vec<u8>)>::new());
        for number in 0..workloads * replicas {
            let seeds = [u64::MAX, u64::MAX - 1 - number / replicas, number];
            let original: Vec<_> = (0..3)
                .flat_map(|part| noise(seeds[part], parts[part]))
                .collect();
            let mut json = Json::Plain(original[..].into());
            if let Some((previous, _)) = all.last() {
                json.pack_like(previous, Some(&bases));
            }
            all.push((json, original));
        }
        let stored =
            bases.get() as usize + all.iter().map(|(json, _)| json.stored_len()).sum::<usize>();
        // The objects that the bases came from go first.
        for (json, original) in all {
            assert!(json.bytes() == original && json.borrow() == original);
        }
        assert_eq!(bases.get(), 0);
        stored as f64 / (workloads * replicas) as f64 / parts.iter().sum::<usize>() as f64
    }

    #[test]
    fn objects_come_back_whole_and_take_less_room_the_more_alike_they_are() {
        for (workloads, replicas, parts, most) in [
            (5, 100, [1200, 600, 100], 0.15),
            (100, 2, [1200, 600, 100], 0.5),
            (200, 1, [1200, 600, 100], 0.5),
            (200, 1, [0, 0, 2000], 1.0),
            (2, 5, [70_000, 0, 100], 1.0),
            (2, 5, [100, 0, 1], 1.0),
        ] {
            let share = pack_in_order(workloads, replicas, parts);
            assert!(
                share <= most,
                "{workloads} times {replicas} of {parts:?}: {share}"
            );
        }
    }
}
