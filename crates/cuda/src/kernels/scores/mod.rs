//! What happens to a block of `q·k` before the softmax, and to its gradient on the way back. Every family uses it.

mod evaluate;
mod functions;
mod graph;
mod patch;
mod tables;

use std::collections::{BTreeMap, HashMap};

use rapt_core::{Binary, DType, Kind, Operand, Operands, ScoreOp, saturate};
use rapt_ptx::*;

pub use evaluate::Term;
pub use patch::{Patch, PatchRows};
pub use tables::Captured;

use super::lengths::Sight;
use super::softmax::Scale;
use super::{Call, Structure};
use evaluate::{At, Evaluation, Results, weigh};
use functions::SignedDivisor;
use graph::{Graph, Spread};

/// A call's score expression and masks.
pub struct Scores {
    pub sight: Sight,
    pub scale: F32,
    pub remaining_scale: Scale,
    graph: Graph,
    /// What the expression reads, and the gradients of its tables.
    pub captured: Operands<Captured>,
    /// The launch's numbers, by step, and those that divide integers.
    scalars: HashMap<usize, Term>,
    divisors: HashMap<usize, SignedDivisor>,
    /// Whether a quotient may not be a product with a reciprocal, which rounds twice.
    is_exact: bool,
}

/// What the softmax must still multiply scores by.
pub fn remaining_scale(parameters: &mut Parameters<Call>, structure: &Structure) -> Scale {
    let is_folded = structure.score.is_none();
    Scale::declare(parameters, move |call| if is_folded { call.problem().scale } else { 1.0 })
}

impl Scores {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let graph = Graph::of(structure);
        let (mut captured, mut scalars, mut divisors) = (Operands::default(), HashMap::new(), HashMap::new());
        let number = |slot: usize| move |call: &Call| call.problem().scalars[slot];
        let mut tensors: Vec<_> = graph.of_tables.iter().filter_map(|(lookup, _)| lookup.table.gradient()).collect();
        for (step, &op) in graph.ops.iter().enumerate() {
            match op {
                ScoreOp::Load(operand) => tensors.push(operand),
                ScoreOp::Gather(lookup) => tensors.push(lookup.table),
                ScoreOp::Scalar(Kind::Int, slot) => {
                    scalars.insert(step, Term::Int(parameters.scalar(move |call| number(slot)(call) as i32)));
                }
                ScoreOp::Scalar(_, slot) => {
                    scalars.insert(step, Term::Float(parameters.scalar(move |call| saturate(number(slot)(call)))));
                }
                ScoreOp::Binary(Binary::IntDiv, _, divisor) => {
                    if let ScoreOp::Scalar(_, slot) = graph.ops[divisor] {
                        let declare = || SignedDivisor::declare(parameters, move |call| number(slot)(call) as i32);
                        divisors.entry(divisor).or_insert_with(declare);
                    }
                }
                _ => {}
            }
        }
        for operand in Operand::ALL.into_iter().filter(|operand| tensors.contains(operand)) {
            captured.set(operand, Captured::declare(parameters, structure, operand));
        }
        Self {
            sight: Sight::declare(parameters, structure),
            scale: parameters.scalar(|call| call.problem().scale as f32),
            remaining_scale: remaining_scale(parameters, structure),
            is_exact: structure.dtypes[Operand::Q] == DType::F32,
            graph,
            captured,
            scalars,
            divisors,
        }
    }

    /// Starts on the block of this many columns at `patch`. It emits nothing.
    pub fn block(&self, patch: Patch, columns: u32) -> ScoreBlock<'_> {
        let spreads = self.graph.spreads(patch.rows);
        ScoreBlock { scores: self, patch, columns, spreads, fetched: Results::new(), supplies: Vec::new() }
    }
}

/// Gives the entry of a thread's score, by its row and index.
type Supply<'a> = Box<dyn Fn(usize, usize) -> Term + 'a>;

/// One block of scores. Only what [`ScoreBlock::fetch`] read is kept between calls, so each may lie in its own branch.
pub struct ScoreBlock<'a> {
    scores: &'a Scores,
    pub patch: Patch,
    columns: u32,
    spreads: Vec<Spread>,
    fetched: Results,
    supplies: Vec<(Operand, Supply<'a>)>,
}

/// How much each of a block's results grows with its scaled score, unless that is always 1.
pub struct Slopes(Option<Accumulator>);

impl Slopes {
    /// Takes the gradients of the results back to the scaled scores. Being linear, it may be applied to the weights.
    pub fn apply(&self, gradients: &Accumulator) -> Accumulator {
        let Some(slopes) = &self.0 else { return gradients.clone() };
        gradients.map(|gradient, row, index| weigh(gradient, slopes.get(row, index)))
    }
}

impl<'a> ScoreBlock<'a> {
    /// Takes the entries of the mask or the bias from `read`, and not from global memory.
    pub fn supplied(mut self, operand: Operand, read: impl Fn(usize, usize) -> Term + 'a) -> Self {
        self.supplies.push((operand, Box::new(read)));
        self
    }

    /// Starts the loads that need no product, for the expression and, if asked, for the masks. Otherwise each is read
    /// where it is needed.
    pub fn fetch(mut self, for_masks: bool) -> Self {
        let graph = &self.scores.graph;
        let mut evaluation = Evaluation::new(&self, None, None);
        for (step, op) in graph.needed_by(graph.value.into_iter().chain(graph.keep.filter(|_| for_masks))) {
            match op {
                ScoreOp::Load(operand) if self.supplies.iter().any(|(supplied, _)| *supplied == operand) => {}
                ScoreOp::Load(operand) if self.spreads[step] == Spread::None => {
                    let table = &self.scores.captured[operand];
                    let entries = table.fetch(self.patch, self.columns);
                    for at @ (row, index) in self.places() {
                        let key = (step, evaluation.slot(step, at));
                        evaluation.results.insert(key, Term::Fetched(entries[row][index], table.dtype));
                    }
                }
                ScoreOp::Load(_) | ScoreOp::Gather(_)
                    if graph.needed_by([step]).all(|(_, op)| op != ScoreOp::Score) =>
                {
                    self.places().for_each(|at| _ = evaluation.term(step, at));
                }
                _ => {}
            }
        }
        let is_load = |step: usize| matches!(graph.ops[step], ScoreOp::Load(_) | ScoreOp::Gather(_));
        self.fetched = evaluation.results.into_iter().filter(|&((step, _), _)| is_load(step)).collect();
        self
    }

    /// Replaces products with the expression's results, if there is an expression. Masks and position come after.
    pub fn modify(&self, products: &Accumulator) {
        self.modify_with_slopes(products);
    }

    /// Likewise, in a backward pass.
    pub fn modify_with_slopes(&self, products: &Accumulator) -> Slopes {
        let Graph { value: Some(value), of_score, .. } = self.scores.graph else { return Slopes(None) };
        let (mut evaluation, mut slopes) = (Evaluation::new(self, Some(products), None), None);
        products.update(|_, row, index| {
            match of_score.map(|step| evaluation.term(step, (row, index))) {
                None | Some(Term::One) => {}
                Some(slope) => slopes
                    .get_or_insert_with(|| Accumulator::undefined(self.columns))
                    .get(row, index)
                    .set(slope.float()),
            }
            evaluation.term(value, (row, index)).float()
        });
        Slopes(slopes)
    }

    /// Sets to −∞ the scores that the mask or `mask_mod` hides.
    pub fn mask(&self, block: &Accumulator) {
        self.each_truth(|keep, (row, index)| {
            let score = block.get(row, index);
            score.set(keep.select(score, f32::NEG_INFINITY));
        });
    }

    /// Gives `visit` the truth of all masks at each of the thread's scores, if there are masks.
    pub fn each_truth(&self, mut visit: impl FnMut(Pred, At)) {
        let Some(keep) = self.scores.graph.keep else { return };
        let mut evaluation = Evaluation::new(self, None, None);
        self.places().for_each(|at| visit(evaluation.term(keep, at).truth(), at));
    }

    /// The gradients of the bias's entries, given a copy of the products and the gradients of the results. A copy that
    /// is not needed costs nothing.
    pub fn bias_gradients(&self, products: &Accumulator, gradients: &Accumulator) -> Accumulator {
        let Some(step) = self.scores.graph.of_bias else { return Accumulator::zeros(self.columns) };
        let mut evaluation = Evaluation::new(self, Some(products), Some(gradients));
        gradients.map(|_, row, index| evaluation.term(step, (row, index)).float())
    }

    /// Likewise, but adds to the gradients of the tables that functions read.
    pub fn add_table_gradients(&self, products: &Accumulator, gradients: &Accumulator) {
        let mut evaluation = Evaluation::new(self, Some(products), Some(gradients));
        for &(lookup, term) in &self.scores.graph.of_tables {
            // Scores that read the same element add to it together.
            let mut sums: BTreeMap<Vec<i32>, (At, F32)> = BTreeMap::new();
            for at in self.places() {
                let slots = lookup.index.into_iter().flatten().map(|step| evaluation.slot(step, at)).collect();
                let term = evaluation.term(term, at).float();
                sums.entry(slots).and_modify(|(_, sum)| *sum = *sum + term).or_insert((at, term));
            }
            let table = &self.scores.captured[lookup.table.gradient().expect("only floats have terms")];
            let is_by_row = lookup.index.into_iter().flatten().all(|step| self.spreads[step] <= Spread::Row);
            for (at, sum) in sums.into_values() {
                let sum = if is_by_row { (lane() & 3).eq(0).select(sum.reduce_quad(|a, b| a + b), 0.0) } else { sum };
                table.add(evaluation.element(table, lookup, at), sum);
            }
        }
    }

    /// The thread's scores, in the order of their registers.
    fn places(&self) -> impl Iterator<Item = At> + use<> {
        (0..self.columns as usize / 2).map(|i| (i / 2 % 2, i / 4 * 2 + i % 2))
    }
}
