//! How float32 reaches the tensor cores, and the kernel that prepares it.
//!
//! Each row is scaled by a power of two so that its largest finite element lies between 2¹⁴ and 2¹⁵. To within a
//! float32 rounding, an element is then a float16 *term* plus 2⁻¹¹ times a second. The row's *magnitude* is the power of
//! two at or below that largest element, or zero for a row of zeros.
//!
//! A negated magnitude marks a *lossy* row, which the tensor cores cannot be trusted with: an element is not finite, or is
//! so small beside the largest that its terms underflow; or a few elements dwarf the rest.

use rapt_core::{DType, Operand, Pass, View};
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use crate::kernels::addressing::Elements;
use crate::kernels::{Call, Structure};

/// What a product of two scaled numbers is multiplied by, beside both magnitudes: 2⁻²⁸.
pub(super) const UNSCALE: f32 = 1.0 / (1 << 28) as f32;
/// The bits of the least magnitude, 2⁻¹¹², which scales the least float32 to a float16; and of the greatest.
const MAGNITUDES: [u32; 2] = [15 << 23, 254 << 23];
/// What a second term counts for. Stored at its true size, it would underflow that much sooner.
pub(super) const SECOND_TERM: f32 = 1.0 / 2048.0;
/// From here up, two terms keep 21 bits of a scaled element.
const LEAST_KEPT: f32 = 1.0 / 32768.0;
/// If most of a row's elements are scaled to less, its magnitude would swamp the weights of rows that are like those.
const DWARFED: f32 = 0.5;

/// A consumer has the registers to split a row this wide.
const WIDEST_RAW: u32 = 128;

/// Four lanes share a row.
const THREADS: u32 = 256;
pub const ROWS_PER_CTA: usize = THREADS as usize / 4;

/// How many 16-bit terms an input's element has.
pub fn terms(structure: &Structure) -> u32 {
    1 + u32::from(structure.is_single())
}

/// Whether consumers split their own queries, in shared memory. Forward reads each only once, so a copy would triple
/// that traffic.
pub fn has_raw_queries(structure: &Structure) -> bool {
    let is_forward = Pass::of(&structure.dtypes) == Pass::Forward;
    structure.is_single() && is_forward && structure.qk_width <= WIDEST_RAW && !structure.has(Operand::Qv)
}

/// The operands that the kernel splits.
pub fn operands(structure: &Structure) -> impl Iterator<Item = Operand> {
    let is_split = |operand| structure.is_single() && !(operand == Operand::Q && has_raw_queries(structure));
    // The sweeps start with the keys, which then have the best chance to be in the cache.
    let operands = [Operand::Qv, Operand::DOut, Operand::Q, Operand::V, Operand::K];
    operands.into_iter().filter(move |&operand| is_split(operand) && structure.has(operand))
}

/// The layouts of a tensor's terms, where head `2h + t` is term `t` of head `h`, and of its magnitudes.
pub fn layouts(given: &View) -> [View; 2] {
    let [entries, heads, tokens, width] = given.shape;
    let row = width.next_multiple_of(16);
    let view =
        |dtype, shape, strides: [usize; 4]| View { dtype, shape, strides: strides.map(|n| n as isize), aligned: true };
    [
        view(DType::F16, [entries, 2 * heads, tokens, width], [tokens * 2 * heads * row, row, 2 * heads * row, 1]),
        view(DType::F32, [entries, heads, tokens, 1], [heads * tokens, tokens, 1, 1]),
    ]
}

/// The address and layout of an operand's terms (0) or magnitudes (1).
pub(super) fn part(operand: Operand, index: usize) -> impl Fn(&Call) -> (u64, View) + Copy {
    move |call| {
        let (offset, view) = call.plan.workspace.splits[operand][index];
        (call.workspace + offset as u64, view)
    }
}

/// The magnitude of numbers up to `largest`, which is not negative.
pub(super) fn magnitude(largest: F32) -> F32 {
    (largest.cast::<u32>() & 0x7F80_0000).max(MAGNITUDES[0]).min(MAGNITUDES[1]).cast()
}

/// What numbers of this magnitude are scaled by: 2¹⁴ over it.
pub(super) fn scaling(magnitude: F32) -> F32 {
    (var((254 + 14) << 23) - magnitude.cast::<u32>()).cast()
}

/// The first terms of two scaled numbers, and what those leave.
pub(super) fn split_pair(pair: [F32; 2]) -> (U32, [F32; 2]) {
    let first = U32::pack(Half::F16, pair);
    let rounded = first.unpack(Half::F16);
    (first, [0, 1].map(|index| pair[index] - rounded[index]))
}

/// One operand's share of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Split {
    pub operand: Operand,
    pub width: u32,
    /// Whether its rows can be read four elements at a time.
    pub in_vectors: bool,
}

/// The CTAs that a tensor takes.
pub fn ctas(given: &View) -> usize {
    given.shape[..3].iter().product::<usize>().div_ceil(ROWS_PER_CTA)
}

pub fn generate(splits: &[Split]) -> Program<Call> {
    record("rapt_split", THREADS, 1, |parameters: &mut Parameters<Call>, _| {
        admit_later_grids();
        await_earlier_grids();
        let cta = cta_index();
        for &split @ Split { operand, .. } in splits {
            let given = Elements::declare_at(parameters, move |call| call.given(operand));
            let [terms, magnitudes] = [0, 1].map(|index| Elements::declare_at(parameters, part(operand, index)));
            let shape = move |call: &Call| call.given(operand).1.shape;
            let [heads, tokens] = [1, 2].map(|axis| parameters.divisor(move |call| shape(call)[axis] as i32));
            let rows = parameters.scalar(move |call| shape(call)[..3].iter().product::<usize>() as i32);
            let count = parameters.scalar(move |call| ctas(&call.given(operand).1) as i32);
            when(cta.ge(0) & cta.lt(count), || {
                let row = cta * ROWS_PER_CTA as i32 + (thread_index() >> 2);
                let (slot, head) = heads.divide(row.min(rows - 1));
                let (entry, token) = tokens.divide(slot);
                let (vectors, magnitude) = split_row(&read_row(split, &given, [entry, head, token]));
                when(row.lt(rows), || {
                    for term in 0..2 {
                        let first =
                            terms.row(entry, head * 2 + term as i32, token).start.plus(((lane() & 3) * 8).widen());
                        for (offset, vector) in (0..).step_by(32).zip(&vectors) {
                            first.plus(offset).store_all(&vector.map(|pair| pair[term]));
                        }
                    }
                    when((lane() & 3).eq(0), || magnitudes.row(entry, head, token).start.store(magnitude));
                });
            });
            cta.set(cta - count);
        }
    })
}

/// Turns the thread's two of a warp's `raw` rows, which are float32, into `terms`. The tiles start at one address.
/// Returns the rows' signed magnitudes.
pub(super) fn split_in_place(raw: SharedTile, terms: &[SharedTile], first_row: I32) -> [F32; 2] {
    let (shape, quarter) = (terms[0].shape(), lane() & 3);
    let chunk = |tile: SharedTile, row: I32, first: u32, own: I32| {
        let chunks = shape.row_bytes() / CHUNK_BYTES as u32;
        tile.chunk_address(row, own + (first % chunks) as i32).plus((first / chunks * shape.panel_bytes()) as i32)
    };
    [0, 1].map(|row| {
        let (row, steps) = (first_row + Accumulator::row_in_warp(row), 0..shape.columns / 16);
        let vectors: Vec<_> = steps.clone().map(|step| chunk(raw, row, 4 * step, quarter).load_all()).collect();
        sync_warp();
        let (vectors, magnitude) = split_row(&vectors);
        for (step, vector) in steps.zip(vectors) {
            for (term, &tile) in terms.iter().enumerate() {
                chunk(tile, row, 2 * step, quarter >> 1)
                    .plus((quarter & 1) * 8)
                    .store_all(&vector.map(|pair| pair[term]));
            }
        }
        magnitude
    })
}

/// The thread's four of every sixteen elements, with zeros past the end.
fn read_row(Split { width, in_vectors, .. }: Split, given: &Elements, [entry, head, token]: [I32; 3]) -> Vec<[F32; 4]> {
    let (row, own, width) = (given.row(entry, head, token), (lane() & 3) * 4, width as i32);
    let read = |first: i32| {
        let inside = |offset: i32, value: F32| {
            if first + 16 <= width { value } else { own.lt(width - first - offset).select(value, 0.0) }
        };
        // Loads are clamped instead of skipped, so that all are in flight at once.
        if in_vectors {
            let column = if first + 16 <= width { own } else { own.min(width - 4 - first) };
            row.start.plus((column * 4).widen()).plus(4 * i64::from(first)).load_all().map(|value| inside(0, value))
        } else {
            [0, 1, 2, 3].map(|offset| inside(offset, row.at((own + (first + offset)).min(width - 1)).load()))
        }
    };
    (0..width).step_by(16).map(read).collect()
}

/// The terms of each pair of each of the thread's vectors, and the row's signed magnitude.
fn split_row(vectors: &[[F32; 4]]) -> (Vec<[[U32; 2]; 2]>, F32) {
    // A size of zero stands for an element that is not finite.
    let sizes: Vec<F32> = vectors.iter().flatten().map(|x| x.abs().lt(f32::INFINITY).select(x.abs(), 0.0)).collect();
    let largest = sizes.iter().copied().fold(var(0.0), F32::max).reduce_quad(F32::max);
    let magnitude = magnitude(largest);
    let scaling = scaling(magnitude);
    let (has_loss, dwarfed_lead) = (var(false), var(0));
    for (x, size) in vectors.iter().flatten().zip(sizes) {
        let (counts, size) = (!x.eq(0.0), size * scaling);
        has_loss.set(has_loss | counts & size.lt(LEAST_KEPT));
        dwarfed_lead.set(dwarfed_lead + counts.select(size.lt(DWARFED).select(1, -1), 0));
    }
    let is_lossy = has_loss.select(1 << 16, dwarfed_lead).reduce_quad(|a: I32, b| a + b).gt(0);
    let split = |pair: [F32; 2]| {
        let (first, rest) = split_pair(pair.map(|x| x * scaling));
        [first, U32::pack(Half::F16, rest.map(|rest| rest * SECOND_TERM.recip()))]
    };
    let terms = vectors.iter().map(|&[a, b, c, d]| [[a, b], [c, d]].map(split));
    (terms.collect(), is_lossy.select(-magnitude, largest.eq(0.0).select(0.0, magnitude)))
}
