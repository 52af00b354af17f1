//! Which weights dropout keeps. Written once, over any kind of 32-bit word.
//!
//! The mask depends only on the seed and on positions, so it is the same in both passes, on every back end and with
//! any tiling. The generators are Salmon et al.'s Philox ("Parallel random numbers: as easy as 1, 2, 3", 2011).

use std::ops::BitXor;

/// The increments of Philox's keys from one round to the next.
const KEY_STEPS: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];

/// An unsigned 32-bit integer: a number on the CPU, a register in a GPU kernel.
pub trait Word: Copy + BitXor<Output = Self> {
    /// The word `value`.
    fn constant(value: u32) -> Self;
    /// The sum, modulo 2³².
    fn plus(self, addend: u32) -> Self;
    /// The low and the high word of the product.
    fn times(self, factor: u32) -> [Self; 2];
}

impl Word for u32 {
    #[inline(always)]
    fn constant(value: u32) -> Self {
        value
    }

    #[inline(always)]
    fn plus(self, addend: u32) -> Self {
        self.wrapping_add(addend)
    }

    #[inline(always)]
    fn times(self, factor: u32) -> [Self; 2] {
        let product = u64::from(self) * u64::from(factor);
        [product as u32, (product >> 32) as u32]
    }
}

/// How likely a weight is to be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dropout {
    /// A weight is kept if its 16-bit draw is at least this, which is from 1 to 2¹⁶.
    pub threshold: u32,
}

impl Dropout {
    const LEVELS: f64 = 65536.0;

    /// Dropout with the nearest multiple of 2⁻¹⁶ as its probability, unless that is zero.
    pub(crate) fn new(probability: f64) -> Option<Self> {
        Some(Self { threshold: (probability * Self::LEVELS).round() as u32 }).filter(|dropout| dropout.threshold > 0)
    }

    /// What the kept weights are multiplied by: one over the exact probability of keeping, or zero if none is kept.
    pub fn gain(self) -> f64 {
        let kept = Self::LEVELS - f64::from(self.threshold);
        if kept > 0.0 { Self::LEVELS / kept } else { 0.0 }
    }
}

/// The 16-bit draws of one query head of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Draws<W> {
    key: W,
    offsets: [W; 2],
}

impl<W: Word> Draws<W> {
    /// How far apart the two queries of a [`Draws::square`] are, and its two keys.
    pub const SPACING: u32 = 8;

    /// Hashes the seed, low word first, with the head's place, by Philox-4x32-10.
    #[inline(always)]
    pub fn new(seed: [W; 2], sequence: W, head: W) -> Self {
        let mut words = [sequence, head, W::constant(0), W::constant(0)];
        for round in 0..10 {
            let keys = [0, 1].map(|half| seed[half].plus(KEY_STEPS[half].wrapping_mul(round)));
            let ([low_0, high_0], [low_2, high_2]) = (words[0].times(0xd251_1f53), words[2].times(0xcd9e_8d57));
            words = [high_2 ^ words[1] ^ keys[0], low_2, high_0 ^ words[3] ^ keys[1], low_0];
        }
        Self { key: words[0], offsets: [words[1], words[2]] }
    }

    /// The whole state.
    pub fn words(&self) -> [W; 3] {
        [self.key, self.offsets[0], self.offsets[1]]
    }

    /// The draws of queries `i` and `i + 8` with keys `j` and `j + 8`, by Philox-2x32-7. That is what one thread of a
    /// GPU holds of a block of scores, transposed or not.
    ///
    /// `i` and `j` count from the sequence's first query and key, and have bit 3 clear. Each query gets a word, whose
    /// low half is for key `j`.
    #[inline(always)]
    pub fn square(&self, i: W, j: W) -> [W; 2] {
        let mut words = [i ^ self.offsets[0], j ^ self.offsets[1]];
        for round in 0..7 {
            let [low, high] = words[0].times(0xd256_d193);
            words = [high ^ words[1] ^ self.key.plus(KEY_STEPS[0].wrapping_mul(round)), low];
        }
        words
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are from the known-answer tests of Random123.
    #[test]
    fn both_generators_are_philox() {
        let Draws { key, offsets } = Draws::new([0, 0], 0, 0);
        assert_eq!((key, offsets), (0x6627_e8d5, [0xe169_c58d, 0xbc57_ac4c]));
        assert_eq!(Draws { key: 0, offsets: [0, 0] }.square(0, 0), [0x257a_3673, 0xcd26_be2a]);
    }
}
