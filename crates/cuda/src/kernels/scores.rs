//! What happens to a block of `q·k` before the softmax: the score expression, and hiding keys by position.

use rapt_core::{DType, Operand, Operands, ScoreOp, ScoreProgram, Visibility};
use rapt_ptx::*;

use super::addressing::{ElementRow, Elements, decode};
use super::lengths::Extent;
use super::schedule::Unit;
use super::softmax::Scale;
use super::{Call, Structure};

/// A tensor with an entry for each score, or broadcast to have one.
pub struct Captured {
    elements: Elements,
    dtype: DType,
    /// The last row and column. Blocks overhang sequences, and bad lengths may overhang the tensor.
    last: [I32; 2],
}

/// A warp's block of scores whose rows are 16 keys and whose columns are queries.
#[derive(Clone, Copy)]
pub struct Transposed {
    pub sequence: I32,
    pub head: I32,
    pub first_key: I32,
    pub first_query: I32,
}

impl Transposed {
    /// Hides the scores that are not visible by position and, if `past_queries`, those of queries past the end.
    pub fn hide(self, block: &Accumulator, extent: Extent, past_queries: bool) {
        let corner = self.query(0);
        let starts = [0, 1].map(|row| extent.first_query(self.key(row)) - corner);
        block.update(|score, row, index| {
            let offset = Accumulator::column_offset(index);
            let is_seen = starts[row].le(offset);
            if past_queries { is_seen & (extent.queries - corner).gt(offset) } else { is_seen }
                .select(score, f32::NEG_INFINITY)
        });
    }

    fn key(self, row: usize) -> I32 {
        self.first_key + Accumulator::row_in_warp(row)
    }

    fn query(self, index: usize) -> I32 {
        self.first_query + Accumulator::first_column() + Accumulator::column_offset(index)
    }
}

impl Captured {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, operand: Operand) -> Self {
        let elements = Elements::declare(parameters, operand);
        let last = [2, 3].map(|axis| parameters.scalar(move |call| call.tensor(operand).1.shape[axis] as i32 - 1));
        Self { elements, dtype: structure.working_dtype(operand), last }
    }

    /// Adds a block to the entries of its scores. It is zero wherever it overhangs.
    pub fn add(&self, block: &Accumulator, place: Transposed) {
        for (row, column) in self.columns(place).into_iter().enumerate() {
            for (index, value) in block.row(row).into_iter().enumerate() {
                when(!value.eq(0.0), || column.at(place.query(index).min(self.last[0])).add_float(value));
            }
        }
    }

    /// The thread's entries of two rows, in a block of keys. Inside contiguous rows, each is a single instruction.
    fn fetch(&self, rows: [ElementRow; 2], first_key: I32, columns: u32) -> [Vec<U32>; 2] {
        let fetched = [(); 2].map(|()| (0..columns / 4).map(|_| U32::undefined()).collect::<Vec<_>>());
        let fetch = |rows: [ElementRow; 2], column: &dyn Fn(i32) -> I32| {
            for (row, entries) in rows.into_iter().zip(&fetched) {
                for (index, entry) in entries.iter().enumerate() {
                    entry.set(row.fetch(column(Accumulator::column_offset(index)), self.dtype));
                }
            }
        };
        let own_key = first_key + Accumulator::first_column();
        let [(first, is_contiguous), (second, _)] = rows.map(|row| row.assume_contiguous(own_key, self.dtype));
        let is_inside = (first_key + (columns as i32 - 1)).le(self.last[1]);
        branch(
            is_contiguous & is_inside,
            || fetch([first, second], &var),
            || fetch(rows, &|offset| (own_key + offset).min(self.last[1])),
        );
        fetched
    }

    /// The entries of each of the thread's two keys.
    fn columns(&self, place: Transposed) -> [ElementRow; 2] {
        [0, 1].map(|row| self.elements.column(place.sequence, place.head, place.key(row).min(self.last[1])))
    }
}

pub struct Scores {
    visibility: Visibility,
    program: Option<ScoreProgram>,
    captured: Operands<Captured>,
    pub scale: F32,
    pub remaining_scale: Scale,
}

/// What the softmax must still multiply scores by.
pub fn remaining_scale(parameters: &mut Parameters<Call>, structure: &Structure) -> Scale {
    let is_folded = structure.score.is_none();
    Scale::declare(parameters, move |call| if is_folded { call.problem().scale } else { 1.0 })
}

impl Scores {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let scale = parameters.scalar(|call| call.problem().scale as f32);

        let ops = structure.score.iter().flat_map(ScoreProgram::ops);
        let operands = ops.filter_map(|op| if let ScoreOp::Load(operand) = op { Some(*operand) } else { None });
        let captured = operands.map(|operand| (operand, Captured::declare(parameters, structure, operand)));
        Self {
            captured: captured.collect(),
            visibility: structure.visibility,
            program: structure.score.clone(),
            scale,
            remaining_scale: remaining_scale(parameters, structure),
        }
    }

    /// Starts on the 16 rows of `unit` that begin at `warp_row`.
    pub fn of_warp(&self, unit: Unit, warp_row: I32) -> WarpScores<'_> {
        let shared_end = unit.extent(self.visibility).key_end(unit.query_of(warp_row));
        WarpScores { scores: self, unit, warp_row, shared_end: shared_end.uniform() }
    }

    /// Starts reading what the score expression needs for the block at `first_key`, before its products are ready.
    pub fn fetch(&self, unit: Unit, warp_row: I32, first_key: I32, columns: u32) -> Fetched {
        self.captured.map(|_, tensor| {
            let rows = thread_rows(warp_row).map(|row| {
                tensor.elements.row(unit.sequence(), unit.head_of(row), unit.query_of(row).min(tensor.last[0]))
            });
            tensor.fetch(rows, first_key, columns)
        })
    }

    /// Applies the score expression to a transposed block of products.
    pub fn evaluate_transposed(&self, block: &Accumulator, place: Transposed) {
        let columns = self.captured.map(|_, tensor| tensor.columns(place));
        self.evaluate(block, |tensor, operand, row, index| {
            columns[operand][row].read(place.query(index).min(tensor.last[0]), tensor.dtype)
        });
    }

    /// Applies the score expression, if there is one; `read` gives a captured tensor's entry by row and index.
    fn evaluate(&self, block: &Accumulator, read: impl Fn(&Captured, Operand, usize, usize) -> F32) {
        let Some(program) = &self.program else { return };
        block.update(|product, row, index| {
            let mut values: Vec<F32> = Vec::new();
            for op in program.ops() {
                values.push(match *op {
                    ScoreOp::Score => product * self.scale,
                    ScoreOp::Load(operand) => read(&self.captured[operand], operand, row, index),
                    ScoreOp::Add(a, b) => values[a] + values[b],
                    ScoreOp::Keep { keep, value } => values[keep].eq(0.0).select(f32::NEG_INFINITY, values[value]),
                    other => unreachable!("the planner refuses the options that need {other:?}"),
                });
            }
            values[values.len() - 1]
        });
    }
}

/// Each captured tensor's entries for a thread's two rows of a block.
pub type Fetched = Operands<[Vec<U32>; 2]>;

pub struct WarpScores<'a> {
    scores: &'a Scores,
    unit: Unit,
    warp_row: I32,
    /// Every row of the warp sees every key before this one.
    shared_end: I32,
}

impl WarpScores<'_> {
    /// [`Scores::fetch`] for these rows.
    pub fn fetch(&self, first_key: I32, columns: u32) -> Fetched {
        self.scores.fetch(self.unit, self.warp_row, first_key, columns)
    }

    /// Turns the products of the block that starts at `first_key` into the softmax's input.
    pub fn modify(&self, block: &Accumulator, first_key: I32, fetched: &Fetched) {
        self.scores.evaluate(block, |tensor, operand, row, index| decode(fetched[operand][row][index], tensor.dtype));
        when((first_key + block.columns() as i32).gt(self.shared_end), || self.hide(block, first_key));
    }

    fn hide(&self, block: &Accumulator, first_key: I32) {
        let extent = self.unit.extent(self.scores.visibility);
        let visible = thread_rows(self.warp_row)
            .map(|row| Accumulator::elements_before(extent.key_end(self.unit.query_of(row)) - first_key));
        // The assembler moves a bit mask into predicates seven at a time, which beats comparing each column.
        let masks = visible.map(|count| [0, 32].map(|skip| (var(1u32) << (count - skip).max(0).cast::<u32>()) - 1));
        block.update(|score, row, index| {
            (masks[row][index / 32] & (1 << (index % 32))).eq(0).select(f32::NEG_INFINITY, score)
        });
    }
}

/// The thread's rows of a unit.
fn thread_rows(warp_row: I32) -> [I32; 2] {
    [0, 1].map(|row| warp_row + Accumulator::row_in_warp(row))
}
