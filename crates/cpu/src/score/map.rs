//! Writes and reads the [`BlockMap`] of a `mask_mod`.

use std::ops::Range;

use rapt_core::{BlockMap, Masking, Operand, Operands, Problem, Result};

use super::{Interpreter, Run};
use crate::grid::Grid;
use crate::isa::{Isa, Vector};
use crate::pool;
use crate::sequence::{self, Sequence};
use crate::tensor::{Row, Tensor};
use crate::tile::{Position, pieces};

const WORD_BITS: usize = 32;
/// How many keys the mask is evaluated on at a time.
const RUN_KEYS: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Map<'a> {
    problem: &'a Problem,
    layout: BlockMap,
    words: Tensor<'a>,
}

impl<'a> Map<'a> {
    pub fn given(problem: &'a Problem, tensors: &Operands<Tensor<'a>>) -> Option<Self> {
        let words = *tensors.get(Operand::BlockMask)?;
        Some(Self { problem, layout: problem.block_map(Masking::Function)?, words })
    }

    /// Whether the mask may keep any of a row's `keys`, which are not empty.
    #[inline(always)]
    pub fn may_keep(&self, sequence: &Sequence, position: Position, keys: &Range<usize>) -> bool {
        let shift = BlockMap::bit_keys(sequence.keys.len());
        let is_set = |bit: usize| self.pair(sequence, position, bit / WORD_BITS).get(0) >> (bit % WORD_BITS) & 1 == 1;
        (keys.start >> shift..=(keys.end - 1) >> shift).any(is_set)
    }

    /// The words *any* and *all*.
    #[inline(always)]
    fn pair(&self, sequence: &Sequence, Position { head, query }: Position, word: usize) -> Row<u32> {
        let first =
            if self.layout.by_sequence { self.problem.first_slab(sequence.index, sequence.queries.start) } else { 0 };
        self.words.row([first + query / BlockMap::SIDE, head, word])
    }
}

/// Fills the map of a call that only maps.
pub(crate) fn survey<I: Isa>(isa: I, problem: &Problem, tensors: &Operands<Tensor>) -> Result<()> {
    let (Some(map), Some(mask)) = (Map::given(problem, tensors), problem.score.mask()) else { return Ok(()) };
    let (mask, mut sequences) =
        (Interpreter::new(mask, problem, tensors), sequence::locate(problem, tensors, |_, _| {})?);
    sequences.truncate(if map.layout.by_sequence { usize::MAX } else { 1 });
    let slabs = sequences.iter().flat_map(|it| pieces(0..it.queries.len(), BlockMap::SIDE).map(move |slab| (it, slab)));
    let slabs: Vec<_> = slabs.collect();
    let (heads, scores) = (map.layout.heads, slabs.iter().map(|(sequence, slab)| sequence.keys.len() * slab.len()));
    let (workers, _) =
        pool::workers_and_tasks(scores.fold(0, usize::saturating_add).saturating_mul(heads * mask.steps()));

    pool::for_each(workers, slabs.len() * heads, &|task, scratch| {
        let ((sequence, queries), head) = (&slabs[task / heads], task % heads);
        let [mut registers] = scratch.grids([[mask.steps(), RUN_KEYS / I::LANES]]);
        let bit_keys = 1 << BlockMap::bit_keys(sequence.keys.len());
        for (word, keys) in pieces(0..sequence.keys.len(), WORD_BITS * bit_keys).enumerate() {
            let (mut any, mut all) = (0, 0);
            for (bit, keys) in pieces(keys, bit_keys).enumerate() {
                let [kept, hidden] = findings(isa, &mask, sequence, head, [queries.clone(), keys], &mut registers);
                (any, all) = (any | u32::from(kept) << bit, all | u32::from(!hidden) << bit);
            }
            let pair = map.pair(sequence, Position { head, query: queries.start }, word);
            pair.set(0, any);
            pair.set(1, all);
        }
    })
}

/// Whether the mask keeps any score of a block, and whether it hides any.
fn findings<I: Isa>(
    isa: I,
    mask: &Interpreter,
    sequence: &Sequence,
    head: usize,
    [queries, keys]: [Range<usize>; 2],
    registers: &mut Grid<Vector<I>>,
) -> [bool; 2] {
    let (mut kept, mut hidden) = (false, false);
    for (query, keys) in queries.flat_map(|query| pieces(keys.clone(), RUN_KEYS).map(move |keys| (query, keys))) {
        mask.run(isa, Run::new::<I>(sequence, Position { head, query }, &keys), registers);
        let truths: &[f32] = bytemuck::cast_slice(&registers[mask.steps() - 1]);
        let count = truths[..keys.len()].iter().filter(|&&truth| truth != 0.0).count();
        (kept, hidden) = (kept || count > 0, hidden || count < keys.len());
        if kept && hidden {
            break;
        }
    }
    [kept, hidden]
}
