//! The gradient of the bias, for every family.
//!
//! Unless the bias is broadcast, each score's is stored where it belongs. Otherwise warps add theirs to float32 *sums*
//! in the workspace, which have the bias's size and lie as the warps hold them, so that each addition fills a cache
//! line. A last kernel folds those. Where additions keep a fixed order, the sums come in several *parts*.

use rapt_core::{DType, Operand, Problem, View};
use rapt_ptx::*;

use super::addressing::Elements;
use super::scores::Patch;
use super::tally::Tally;
use super::{Call, Structure};

/// The sums are squares of this many queries and keys.
const SIDE: usize = 16;
/// The sums of a bias that is broadcast along queries, or along keys, keep this many apart: one for each thread
/// of a CTA that adds.
const KEPT_APART: [usize; 2] = [SIDE, 128];
const FOLDING_WARPS: u32 = 8;

/// The axes along which several scores share an entry of the bias.
pub fn broadcast_axes(problem: &Problem) -> [bool; 4] {
    let scores = [problem.batch, problem.heads(), problem.query_slots(), problem.key_slots()];
    let Some(view) = problem.views.get(Operand::DBias) else { return [false; 4] };
    [0, 1, 2, 3].map(|axis| view.shape[axis] == 1 && scores[axis] != 1)
}

/// The shape of the sums: matrices, squares down, squares across, and entries in a square.
pub fn sums(problem: &Problem, parts: usize) -> View {
    let view = problem.views[Operand::DBias];
    let [down, across] = [0, 1].map(|side| (view.shape[2 + side] * spread(problem)[side]).div_ceil(SIDE));
    let shape = [parts * view.shape[0] * view.shape[1], down, across, SIDE * SIDE];
    View { dtype: DType::F32, shape, strides: [1; 4], ..view }
}

/// How many queries and keys of the sums each entry of the bias has.
fn spread(problem: &Problem) -> [usize; 2] {
    [0, 1].map(|side| if broadcast_axes(problem)[2 + side] { KEPT_APART[side] } else { 1 })
}

/// The bias's gradient as the caller gave it.
struct Given {
    elements: Elements,
    dtype: DType,
    /// The size of each axis.
    shape: [I32; 4],
}

impl Given {
    fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self {
            elements: Elements::declare_at(parameters, |call| call.given(Operand::DBias)),
            dtype: structure.dtypes[Operand::DBias],
            shape: [0, 1, 2, 3]
                .map(|axis| parameters.scalar(move |call| call.given(Operand::DBias).1.shape[axis] as i32)),
        }
    }

    fn store(&self, block: &Accumulator, patch: Patch) {
        let [.., queries, keys] = self.shape;
        let [rows, columns] = if patch.is_transposed() { [keys, queries] } else { [queries, keys] };
        for row in 0..2 {
            let line = if patch.is_transposed() { Elements::column } else { Elements::row };
            let entries = line(&self.elements, patch.sequence, patch.head(row), patch.row(row)).from(patch.column(0));
            let room = patch.row(row).lt(rows).select(columns - patch.column(0), 0);
            for (index, value) in block.row(row).into_iter().enumerate() {
                let offset = Accumulator::column_offset(index);
                when(room.gt(offset), || entries.write(var(offset), self.dtype, value));
            }
        }
    }
}

struct Sums {
    squares: Elements,
    tally: Tally,
    /// The bias's entries and heads.
    matrices: [I32; 2],
    /// Masks of the bits of a query and of a key that count, and how many of each the sums have room for.
    bits: [I32; 2],
    room: [I32; 2],
}

impl Sums {
    fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let bits = |call: &Call, side: usize| match spread(call.problem())[side] {
            1 => i32::MAX,
            spread => spread as i32 - 1,
        };
        let room = |call: &Call, side: usize| (call.tensor(Operand::DBias).1.shape[1 + side] * SIDE) as i32;
        Self {
            squares: Elements::declare(parameters, Operand::DBias),
            tally: structure.bias_tally,
            matrices: [0, 1].map(|axis| parameters.scalar(move |call| call.given(Operand::DBias).1.shape[axis] as i32)),
            bits: [0, 1].map(|side| parameters.scalar(move |call| bits(call, side))),
            room: [0, 1].map(|side| parameters.scalar(move |call| room(call, side))),
        }
    }

    fn add(&self, block: &Accumulator, patch: Patch, part: I32) {
        let [entries, heads] = self.matrices;
        let matrix = (part * entries + patch.sequence.min(entries - 1)) * heads + patch.head(0).min(heads - 1);
        let turned = |[row, column]: [I32; 2]| if patch.is_transposed() { [column, row] } else { [row, column] };
        for (square, first) in block.split(SIDE as u32).zip((0..).step_by(SIDE)) {
            let own = turned([patch.row(0), patch.shifted(first).column(0)]);
            let [query, key] = [0, 1].map(|side| own[side] & self.bits[side]);
            when(query.lt(self.room[0]) & key.lt(self.room[1]), || {
                let start = self.entry(matrix, query, key);
                square.map(|value, row, index| {
                    let [query, key] = turned([var(8 * row as i32), var(Accumulator::column_offset(index))]);
                    self.tally.add(start.plus(self.within_square(query, key)), value);
                    value
                });
            });
        }
    }

    fn entry(&self, matrix: I32, query: I32, key: I32) -> Global {
        let [down, across] = [query, key].map(|index| index >> SIDE.ilog2() as i32);
        self.squares.row(matrix, down, across).start.plus(self.within_square(query, key))
    }

    /// In bytes: by register and then by lane, in a block whose rows are keys.
    fn within_square(&self, query: I32, key: I32) -> I64 {
        let register = ((query & 8) >> 1) + ((key & 8) >> 2) + (query & 1);
        ((register * WARP as i32 + (key & 7) * 4 + ((query & 6) >> 1)) * (4 * self.tally.words() as i32)).widen()
    }
}

/// Where a kernel leaves the gradients of the bias's entries.
pub struct BiasGradient(Route);

enum Route {
    Stored(Given),
    Summed(Sums),
}

impl BiasGradient {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self(match structure.broadcasts_bias {
            false => Route::Stored(Given::declare(parameters, structure)),
            true => Route::Summed(Sums::declare(parameters, structure)),
        })
    }

    /// Takes a block of neighbouring rows that starts at multiples of 16, and is zero past its sequence's ends.
    pub fn add(&self, block: &Accumulator, patch: Patch) {
        self.add_to_part(block, patch, var(0));
    }

    /// Likewise, where the sums have several parts.
    pub fn add_to_part(&self, block: &Accumulator, patch: Patch, part: I32) {
        match &self.0 {
            Route::Stored(given) => given.store(block, patch),
            Route::Summed(sums) => sums.add(block, patch, part),
        }
    }
}

/// How the sums are folded. A warp takes a *piece* of a row: 32 entries or, if each has that many terms, one.
#[derive(Clone, Copy)]
pub struct Folding {
    terms: usize,
    lanes_each: usize,
    row_pieces: usize,
    pub pieces: usize,
}

impl Folding {
    pub fn of(problem: &Problem, sums: &View) -> Self {
        let [entries, heads, queries, keys] = problem.views[Operand::DBias].shape;
        let terms = sums.shape[0] / (entries * heads).max(1) * spread(problem).iter().product::<usize>();
        let lanes_each = if terms < WARP as usize { 1 } else { WARP as usize };
        let row_pieces = keys.div_ceil(WARP as usize / lanes_each);
        let pieces = [entries, heads, queries].into_iter().fold(row_pieces, usize::saturating_mul);
        Self { terms, lanes_each, row_pieces, pieces }
    }

    pub fn ctas(self) -> u32 {
        self.pieces.div_ceil(FOLDING_WARPS as usize) as u32
    }
}

/// The kernel that folds the sums.
pub fn generate(structure: &Structure) -> Program<Call> {
    record("rapt_fold", FOLDING_WARPS * WARP, 1, |parameters, _| {
        let folding = |call: &Call| Folding::of(call.problem(), &call.tensor(Operand::DBias).1);
        let (given, sums) = (Given::declare(parameters, structure), Sums::declare(parameters, structure));
        let terms = parameters.scalar(move |call| folding(call).terms as i32);
        let pieces = parameters.scalar(move |call| folding(call).pieces as i32);
        let lanes_each = parameters.scalar(move |call| folding(call).lanes_each as i32);
        let row_pieces = parameters.divisor(move |call| folding(call).row_pieces as i32);
        let [heads, queries] =
            [1, 2].map(|axis| parameters.divisor(move |call| call.given(Operand::DBias).1.shape[axis] as i32));
        let [down, across] = [0, 1].map(|side| parameters.divisor(move |call| spread(call.problem())[side] as i32));
        admit_later_grids();
        await_earlier_grids();

        let piece = cta_index() * FOLDING_WARPS as i32 + warp_index();
        when(piece.lt(pieces), || {
            let ((row, place), is_shared) = (row_pieces.divide(piece), lanes_each.gt(1));
            let ((matrix, query), key) = (queries.divide(row), is_shared.select(place, place * WARP as i32 + lane()));
            let (sum, term, exists) = (var(0.0), is_shared.select(lane(), 0), key.lt(given.shape[3]));
            repeat(|exit| {
                exit.when(term.ge(terms) | !exists);
                let (line, further_key) = across.divide(term);
                let (part, further_query) = down.divide(line);
                let matrix = part * given.shape[0] * heads.value + matrix;
                sum.set(sum + sums.tally.read(sums.entry(matrix, query + further_query, key + further_key)));
                term.set(term + lanes_each);
            });
            let sum = is_shared.select(sum.reduce_warp(|a, b| a + b), sum);
            let (entry, head) = heads.divide(matrix);
            when(exists & (!is_shared | lane().eq(0)), || {
                given.elements.row(entry, head, query).write(key, given.dtype, sum)
            });
        });
    })
}
