//! The lengths that the planner reckons with, where the true ones are only read on the device.

use rapt_core::{Problem, Storage};

use super::grid::typical_lengths;

/// Packed sequences that attend to themselves are taken to have these multiples of their mean length.
const SPREAD: [f64; 3] = [0.4, 0.9, 1.7];
/// In a skewed batch, all caches but one are this many times shorter than they could be.
const SKEW: usize = 8;

/// Some sequences of equal lengths.
#[derive(Clone, Copy)]
pub struct Alike {
    pub count: f64,
    pub queries: usize,
    pub keys: usize,
}

/// One batch if lengths are known or look like training's; otherwise an even one, and one with a single long sequence.
pub fn likely(problem: &Problem) -> Vec<Vec<Alike>> {
    let ((queries, keys), count) = (typical_lengths(problem), problem.batch as f64);
    let is_packed = problem.queries.storage != Storage::Batched;
    if is_packed && problem.keys.storage != Storage::Batched && !problem.keys.paged {
        let scaled = |factor: f64| {
            let [queries, keys] = [queries, keys].map(|length| (length as f64 * factor).ceil() as usize);
            Alike { count: count / SPREAD.len() as f64, queries, keys }
        };
        return vec![SPREAD.map(scaled).into()];
    }
    let even = vec![Alike { count, queries, keys }];
    if problem.keys.is_dense() || problem.batch < 2 {
        return vec![even];
    }
    // Packed queries are then one prompt among single tokens, and keys in one list mostly belong to one sequence.
    let [most_queries, fewest_queries] =
        if is_packed { [problem.query_slots().saturating_sub(problem.batch) + 1, 1] } else { [queries; 2] };
    let most_keys =
        if problem.keys.storage == Storage::Batched { keys } else { (SKEW * keys).min(problem.key_slots()) };
    let long = Alike { count: 1.0, queries: most_queries, keys: most_keys };
    vec![even, vec![long, Alike { count: count - 1.0, queries: fewest_queries, keys: most_keys.div_ceil(SKEW) }]]
}
