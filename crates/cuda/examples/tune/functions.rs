//! Typical score and mask functions, and their tables.

use rapt_core::{Functions, Operand};

const IMAGE_WIDTH: i32 = 64;
const RADIUS: i32 = 6;
const DOCUMENTS: usize = 8;

/// The functions that these words name.
pub fn named(words: &[String]) -> Functions {
    let mut functions = Functions::default();
    for word in words {
        match word.as_str() {
            "relative" => functions
                .set_score_mod(|score, at| score + at.float(Operand::Table0, [at.head, at.query - at.key + at.keys])),
            "lower" => functions.set_mask_mod(|at| at.key.le(at.query)),
            "prefix" => functions.set_mask_mod(|at| at.key.lt(at.keys / 3) | at.key.le(at.query)),
            "document" => functions.set_mask_mod(|at| {
                at.int(Operand::Table1, [at.query]).eq(at.int(Operand::Table1, [at.key])) & at.key.le(at.query)
            }),
            "neighbourhood" => functions.set_mask_mod(|at| {
                let rows = at.query / IMAGE_WIDTH - at.key / IMAGE_WIDTH;
                rows.abs().le(RADIUS) & (at.query % IMAGE_WIDTH - at.key % IMAGE_WIDTH).abs().le(RADIUS)
            }),
            "dilated" => functions.set_mask_mod(|at| {
                let distance = (at.query - at.key).abs();
                distance.le(512) & (distance % 4).eq(0)
            }),
            _ => {}
        }
    }
    functions
}

/// The bits of ALiBi's usual slopes.
pub fn slopes(heads: usize) -> Vec<i32> {
    (1..=heads).map(|head| (-8.0 * head as f32 / heads as f32).exp2().to_bits() as i32).collect()
}

/// Each token's document.
pub fn documents(tokens: usize) -> Vec<i32> {
    let mut random = fastrand::Rng::with_seed(0);
    let starts = [(); DOCUMENTS - 1].map(|()| random.usize(..tokens));
    (0..tokens).map(|token| starts.iter().filter(|&&start| start <= token).count() as i32).collect()
}
