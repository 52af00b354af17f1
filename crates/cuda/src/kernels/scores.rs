//! What happens to a block of `q·k` before the softmax: the score expression, and hiding keys by position.

use rapt_core::{DType, Operand, Operands, ScoreOp, ScoreProgram, Visibility};
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::addressing::{ElementRow, Elements};
use super::lengths::key_end;
use super::schedule::Unit;
use super::softmax::Scale;
use super::{Call, Structure};

/// A tensor that the score expression reads.
struct Captured {
    elements: Elements,
    dtype: DType,
    /// The last row and column. Blocks overhang sequences, and bad lengths may overhang the tensor.
    last: [I32; 2],
}

pub struct Scores {
    visibility: Visibility,
    program: Option<ScoreProgram>,
    captured: Operands<Captured>,
    scale: F32,
    /// What the softmax must still multiply scores by.
    pub remaining_scale: Scale,
}

impl Scores {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let scale = parameters.scalar(|call| call.problem().scale as f32);
        let is_folded = structure.score.is_none();
        let ops = structure.score.iter().flat_map(ScoreProgram::ops);
        let operands = ops.filter_map(|op| if let ScoreOp::Load(operand) = op { Some(*operand) } else { None });
        let captured = operands.map(|operand: Operand| {
            let elements = Elements::declare(parameters, operand);
            let last = [2, 3].map(|axis| parameters.scalar(move |call| call.tensor(operand).1.shape[axis] as i32 - 1));
            (operand, Captured { elements, dtype: structure.dtypes[operand], last })
        });
        Self {
            captured: captured.collect(),
            visibility: structure.visibility,
            program: structure.score.clone(),
            scale,
            remaining_scale: Scale::declare(parameters, move |call| if is_folded { call.problem().scale } else { 1.0 }),
        }
    }

    /// Starts on the 16 rows of `unit` that begin at `warp_row`.
    pub fn of_warp(&self, unit: Unit, warp_row: I32) -> WarpScores<'_> {
        let shared_end = key_end(self.visibility, unit.first_row() + warp_row, unit.queries().len, unit.keys().len);
        WarpScores { scores: self, unit, warp_row, shared_end: shared_end.uniform() }
    }
}

pub struct WarpScores<'a> {
    scores: &'a Scores,
    unit: Unit,
    warp_row: I32,
    /// Every row of the warp sees every key before this one.
    shared_end: I32,
}

impl WarpScores<'_> {
    /// Turns the products of the block that starts at `first_key` into the softmax's input.
    pub fn modify(&self, block: &Accumulator, first_key: I32) {
        if let Some(program) = &self.scores.program {
            self.evaluate(program, block, first_key);
        }
        when((first_key + block.columns() as i32).gt(self.shared_end), || self.hide(block, first_key));
    }

    fn queries(&self) -> [I32; 2] {
        let first = self.unit.first_row() + self.warp_row;
        [0, 1].map(|row| first + Accumulator::row_in_warp(row))
    }

    fn hide(&self, block: &Accumulator, first_key: I32) {
        let (queries, keys) = (self.unit.queries().len, self.unit.keys().len);
        let visible = self.queries().map(|query| {
            Accumulator::elements_before(key_end(self.scores.visibility, query, queries, keys) - first_key)
        });
        // The assembler moves a bit mask into predicates seven at a time, which beats comparing each column.
        let masks = visible.map(|count| [0, 32].map(|skip| (var(1u32) << (count - skip).max(0).cast::<u32>()) - 1));
        block.update(|score, row, index| {
            (masks[row][index / 32] & (1 << (index % 32))).eq(0).select(f32::NEG_INFINITY, score)
        });
    }

    fn evaluate(&self, program: &ScoreProgram, block: &Accumulator, first_key: I32) {
        let (sequence, head, queries) = (self.unit.sequence(), self.unit.head(), self.queries());
        let captured = &self.scores.captured;
        let rows =
            captured.map(|_, tensor| queries.map(|i| tensor.elements.row(sequence, head, i.min(tensor.last[0]))));
        let first_key = first_key + Accumulator::first_column();
        block.update(|product, row, index| {
            let key = first_key + Accumulator::column_offset(index);
            let mut values: Vec<F32> = Vec::new();
            for op in program.ops() {
                values.push(match *op {
                    ScoreOp::Score => product * self.scores.scale,
                    ScoreOp::Load(operand) => captured[operand].read(rows[operand][row], key),
                    ScoreOp::Add(a, b) => values[a] + values[b],
                    ScoreOp::Keep { keep, value } => values[keep].eq(0.0).select(f32::NEG_INFINITY, values[value]),
                });
            }
            values[values.len() - 1]
        });
    }
}

impl Captured {
    fn read(&self, row: ElementRow, key: I32) -> F32 {
        let element = row.at(key.min(self.last[1]));
        match self.dtype {
            DType::Bool => element.load_bytes(1).eq(0).select(0.0, 1.0),
            DType::F16 => element.load_bytes(2).unpack(Half::F16)[0],
            DType::BF16 => element.load_bytes(2).unpack(Half::BF16)[0],
            DType::F32 => element.load(),
            DType::F64 => narrow(element.load()),
            DType::I32 | DType::I64 => unreachable!("validation admits no integer mask or bias"),
        }
    }
}

/// Rounds a double so that a finite one stays finite: the lowest double must not hide a key.
fn narrow(bits: U64) -> F32 {
    let is_finite = (bits + bits).lt(f64::INFINITY.to_bits() << 1);
    let rounded = bits.narrow_double();
    is_finite.select(rounded.max(f32::MIN).min(f32::MAX), rounded)
}
