//! Which weights of a block dropout keeps, by the core's generator.

use std::collections::HashMap;
use std::ops::BitXor;

use rapt_core::{Draws, Operand, Word};
use rapt_ptx::*;

use super::{Call, Structure};

#[derive(Clone, Copy)]
struct Bits(U32);

impl BitXor for Bits {
    type Output = Self;
    fn bitxor(self, other: Self) -> Self {
        Self(self.0 ^ other.0)
    }
}

impl Word for Bits {
    fn constant(value: u32) -> Self {
        Self(var(value))
    }

    fn plus(self, addend: u32) -> Self {
        Self(self.0 + addend)
    }

    fn times(self, factor: u32) -> [Self; 2] {
        self.0.mul_wide(factor).map(Self)
    }
}

/// What the kept weights are multiplied by; 1 if none is kept, so that it can be divided by.
pub fn declare_gain(parameters: &mut Parameters<Call>) -> F32 {
    parameters.scalar(|call| call.problem().dropout.map_or(1.0, |dropout| dropout.gain().max(1.0) as f32))
}

pub struct Dropout {
    seed: Global,
    /// The largest word whose upper half is a draw that drops its weight.
    limit: U32,
}

#[derive(Clone, Copy)]
pub struct Seeded {
    seed: [Bits; 2],
    limit: U32,
}

pub struct HeadDropout {
    draws: Draws<Bits>,
    limit: U32,
}

impl Dropout {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Option<Self> {
        let threshold = |call: &Call| call.problem().dropout.map_or(1, |dropout| dropout.threshold);
        structure.has_dropout.then(|| Self {
            seed: Global(parameters.scalar(|call| call.addresses[Operand::Seed])),
            limit: parameters.scalar(move |call| (threshold(call) - 1) << 16 | 0xFFFF),
        })
    }

    /// Reads the seed, which earlier grids may have written.
    pub fn seeded(&self) -> Seeded {
        Seeded { seed: self.seed.load_all().map(|word: U32| Bits(word.uniform())), limit: self.limit }
    }
}

impl Seeded {
    pub fn of_head(self, sequence: I32, head: I32) -> HeadDropout {
        let [sequence, head] = [sequence, head].map(|index| Bits(index.uniform().cast()));
        HeadDropout { draws: Draws::new(self.seed, sequence, head), limit: self.limit }
    }
}

impl HeadDropout {
    /// Moves on to another head's draws.
    pub fn set(&self, other: &Self) {
        self.draws.words().into_iter().zip(other.draws.words()).for_each(|(own, new)| own.0.set(new.0));
    }

    /// Whether each element is kept, by row and index, in a warp's block whose rows are queries.
    pub fn keeps(&self, first_query: I32, first_key: I32) -> impl FnMut(usize, usize) -> Pred {
        self.decide([first_query, first_key], false)
    }

    /// Likewise, where the rows are keys.
    pub fn keeps_transposed(&self, first_key: I32, first_query: I32) -> impl FnMut(usize, usize) -> Pred {
        self.decide([first_key, first_query], true)
    }

    /// The block starts at a multiple of 16 both ways, so each square of draws lies within one thread.
    fn decide(&self, [first_row, first_column]: [I32; 2], transposed: bool) -> impl FnMut(usize, usize) -> Pred {
        let corner = (first_row + Accumulator::row_in_warp(0), first_column + Accumulator::first_column());
        let mut squares = HashMap::new();
        move |row, index| {
            let (near_index, far) = (index & !2, index / 2 % 2);
            let words = squares.entry(near_index).or_insert_with(|| {
                let [row, column] =
                    [corner.0, corner.1 + Accumulator::column_offset(near_index)].map(|at| Bits(at.cast()));
                if transposed { self.draws.square(column, row) } else { self.draws.square(row, column) }
            });
            let (query, key) = if transposed { (far, row) } else { (row, far) };
            (words[query].0 << if key == 0 { 16 } else { 0 }).gt(self.limit)
        }
    }
}
