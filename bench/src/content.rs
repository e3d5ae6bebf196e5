//! What blocks hold, so that either side can tell without asking the other.

use anyhow::Result;
use kvferry::{Cache, Page};

const LOW_BITS: u64 = 0x0101_0101_0101_0101;

/// Makes and checks pages of one size: fixed noise, XORed with a word that depends on a key.
///
/// Every byte is odd, so a byte that never arrived in zeroed memory is wrong. The noise does not
/// repeat, so a byte at another offset is too.
pub struct Content {
    noise: Vec<u64>,
    len: usize,
    expected: Vec<u8>,
    found: Vec<u8>,
}

impl Content {
    pub fn new(len: usize) -> Self {
        let noise: Vec<_> = (0..len.div_ceil(8) as u64).map(|at| mix(!at) | LOW_BITS).collect();
        Self { expected: vec![0; noise.len() * 8], found: vec![0; len], noise, len }
    }

    pub fn bytes(&mut self, key: u64) -> &[u8] {
        let mask = mix(key) & !LOW_BITS;
        for (bytes, word) in self.expected.as_chunks_mut::<8>().0.iter_mut().zip(&self.noise) {
            *bytes = (word ^ mask).to_le_bytes();
        }
        &self.expected[..self.len]
    }

    pub fn write(&mut self, cache: &Cache, page: impl Into<Page>, key: u64) -> Result<()> {
        Ok(cache.write(page, self.bytes(key))?)
    }

    /// Gives each of the first `blocks` blocks its own id as the key.
    pub fn fill(&mut self, cache: &Cache, blocks: usize) -> Result<()> {
        (0..blocks as u32).try_for_each(|block| self.write(cache, block, block.into()))
    }

    pub fn wrong_bytes(&mut self, cache: &Cache, page: impl Into<Page>, key: u64) -> Result<usize> {
        cache.read(page, &mut self.found)?;
        self.bytes(key);
        Ok(differences(&self.found, &self.expected[..self.len]))
    }

    /// Changes one byte of a page, to show that a check can fail.
    pub fn damage(&mut self, cache: &Cache, page: impl Into<Page> + Clone) -> Result<()> {
        cache.read(page.clone(), &mut self.found)?;
        self.found[self.len / 2] ^= 0x10;
        Ok(cache.write(page, &self.found)?)
    }
}

pub fn differences(found: &[u8], expected: &[u8]) -> usize {
    if found == expected { 0 } else { found.iter().zip(expected).filter(|(a, b)| a != b).count() }
}

/// The ids below `blocks`, in an order that depends on `seed` alone, on any host and in any release.
pub fn scattered(blocks: usize, seed: u64) -> Vec<u32> {
    let mut ids: Vec<_> = (0..blocks as u32).collect();
    for last in 1..blocks {
        ids.swap(last, (mix(mix(seed) ^ last as u64) % (last as u64 + 1)) as usize);
    }
    ids
}

/// The output function of SplitMix64.
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_has_no_zero_and_depends_on_the_key() {
        let mut content = Content::new(1001);
        let first = content.bytes(0).to_vec();
        assert!(first.len() == 1001 && !first.contains(&0));
        assert!(differences(&first, content.bytes(1)) > 800);
        assert_eq!(first, content.bytes(0));
    }

    #[test]
    fn scattered_ids_are_distinct_and_seldom_adjacent() {
        let mut ids = scattered(1000, 7);
        assert!(ids.windows(2).filter(|pair| pair[0] + 1 == pair[1]).count() < 10);
        assert_ne!(ids, scattered(1000, 8));
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..1000));
    }
}
