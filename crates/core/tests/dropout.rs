//! Dropout's draws pass for independent and uniform. Each statistic is a standard normal if they are.

use rapt_core::reference::draw;

const SIDE: usize = 1024;
/// Of the two thousand statistics below, a perfect generator would put one past this once in a thousand tries.
const MOST_DEVIATIONS: f64 = 5.0;
const THRESHOLDS: [u32; 3] = [655, 6554, 32768];

/// A head's draws for `SIDE` queries and keys, from `corner` on.
fn draws(seed: u64, [sequence, head]: [usize; 2], corner: usize) -> Vec<u32> {
    (0..SIDE * SIDE).map(|n| draw(seed, [sequence, head, corner + n / SIDE, corner + n % SIDE])).collect()
}

/// Whether each weight is dropped, with mean 0 and variance 1.
fn standardised(draws: &[u32], threshold: u32) -> Vec<f64> {
    let p = f64::from(threshold) / 65536.0;
    draws.iter().map(|&draw| (f64::from(u8::from(draw < threshold)) - p) / (p * (1.0 - p)).sqrt()).collect()
}

fn assert_normal(terms: impl Iterator<Item = f64>, what: std::fmt::Arguments) {
    let (count, sum) = terms.fold((0.0_f64, 0.0), |(count, sum), term| (count + 1.0, sum + term));
    let deviations = sum / count.sqrt();
    assert!(deviations.abs() < MOST_DEVIATIONS, "{what}: {deviations:.1} standard deviations");
}

/// The variance of a squared standard normal is 2.
fn assert_chi_squared(normals: impl Iterator<Item = f64>, what: std::fmt::Arguments) {
    assert_normal(normals.map(|x| (x * x - 1.0) / 2_f64.sqrt()), what);
}

#[test]
fn every_draw_is_equally_likely() {
    for (seed, corner) in [(0, 0), (1, 0), (u64::MAX, 1 << 16), (1 << 32, (1 << 30) - SIDE)] {
        let draws = draws(seed, [0, 0], corner);
        let mut counts = vec![0.0; 65536];
        draws.iter().for_each(|&draw| counts[draw as usize] += 1.0);
        let mean = draws.len() as f64 / 65536.0;
        assert_chi_squared(counts.iter().map(|count| (count - mean) / mean.sqrt()), format_args!("seed {seed}"));
        for threshold in THRESHOLDS {
            assert_normal(standardised(&draws, threshold).into_iter(), format_args!("seed {seed} at {threshold}"));
        }
    }
}

#[test]
fn rows_and_columns_drop_their_share() {
    for (seed, threshold) in (0..4).flat_map(|seed| THRESHOLDS.map(|threshold| (seed, threshold))) {
        let dropped = standardised(&draws(seed, [0, 0], 0), threshold);
        for (axis, [across, along]) in [("rows", [SIDE, 1]), ("columns", [1, SIDE])] {
            let total = |line: usize| (0..SIDE).map(|n| dropped[line * across + n * along]).sum::<f64>();
            let totals = (0..SIDE).map(|line| total(line) / (SIDE as f64).sqrt());
            assert_chi_squared(totals, format_args!("{axis} of seed {seed} at {threshold}"));
        }
    }
}

#[test]
fn neighbours_are_independent() {
    const LAGS: [usize; 12] = [0, 1, 2, 3, 4, 7, 8, 9, 16, 32, 64, 256];
    for (seed, threshold) in [(0, 6554), (1, 32768), (2, 6554), (3, 32768)] {
        let dropped = standardised(&draws(seed, [0, 0], 0), threshold);
        for (down, right) in LAGS.into_iter().flat_map(|down| LAGS.map(|right| (down, right))).skip(1) {
            let products = dropped.iter().zip(&dropped[down * SIDE + right..]).map(|(a, b)| a * b);
            assert_normal(products, format_args!("seed {seed}, {down} queries and {right} keys apart"));
        }
    }
}

/// Too few rounds show first where two counters differ in one bit.
#[test]
fn every_bit_of_a_position_changes_the_draw() {
    for (axis, bit) in [2, 3].into_iter().flat_map(|axis| (0..30).map(move |bit| (axis, bit))) {
        let flips: Vec<_> = (0..1 << 16)
            .map(|n: usize| {
                let mut index = [0, 0, n >> 8, n & 255];
                // Opens a gap for the bit, so that no pair is counted twice.
                index[axis] += index[axis] >> bit << bit;
                let before = draw(7, index);
                index[axis] |= 1 << bit;
                before ^ draw(7, index)
            })
            .collect();
        for place in 0..16 {
            let signs = flips.iter().map(|flip| f64::from(flip >> place & 1) * 2.0 - 1.0);
            assert_normal(signs, format_args!("bit {bit} of axis {axis}, at bit {place} of the draw"));
        }
    }
}

#[test]
fn heads_sequences_and_seeds_are_independent() {
    let places = [[0, 0], [0, 1], [1, 0], [1, 1], [0, 65536], [65536, 0]].map(|place| (0, place));
    let seeds = [1, 2, 1 << 32, 1 << 63].map(|seed| (seed, [0, 0]));
    let masks: Vec<_> = places.into_iter().chain(seeds).map(|(seed, place)| draws(seed, place, 0)).collect();
    for threshold in [6554, 32768] {
        let dropped: Vec<_> = masks.iter().map(|draws| standardised(draws, threshold)).collect();
        for (a, b) in (0..masks.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let products = dropped[a].iter().zip(&dropped[b]).map(|(x, y)| x * y);
            assert_normal(products, format_args!("masks {a} and {b} at {threshold}"));
        }
    }
}
