//! A call's score programs as one list of distinct steps, and along what each step's result varies.

use rapt_core::{Binary, Coordinate, Lookup, Operand, ScoreOp, ScoreProgram};

use super::PatchRows;
use crate::kernels::Structure;

#[derive(Default)]
pub struct Graph {
    pub ops: Vec<ScoreOp>,
    /// The steps that give the softmax's input, and the truth of all masks.
    pub value: Option<usize>,
    pub keep: Option<usize>,
    /// Those that take a gradient back to the scaled score, to the bias, and to elements of tables.
    pub of_score: Option<usize>,
    pub of_bias: Option<usize>,
    pub of_tables: Vec<(Lookup, usize)>,
}

/// Which of a thread's scores share a step's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spread {
    All,
    Row,
    Column,
    /// Those with the same distance from query to key.
    Diagonal,
    None,
}

impl Spread {
    fn join(self, other: Self) -> Self {
        if self == other || self.min(other) == Self::All { self.max(other) } else { Self::None }
    }
}

impl Graph {
    pub fn of(structure: &Structure) -> Self {
        let mut graph = Self::default();
        graph.keep = structure.mask.as_ref().and_then(|mask| graph.add(mask).pop());
        let Some(score) = &structure.score else { return graph };
        graph.value = graph.add(score).pop();
        if structure.has(Operand::DOut) {
            let derivative = score.derivative(|operand| operand.gradient().is_some_and(|it| structure.has(it)));
            let steps = graph.add(&derivative.program);
            let renamed = |lookup: Lookup| Lookup { index: lookup.index.map(|step| Some(steps[step?])), ..lookup };
            graph.of_score = Some(steps[derivative.score]);
            graph.of_bias = derivative.bias.map(|step| steps[step]);
            graph.of_tables = derivative.tables.iter().map(|&(lookup, term)| (renamed(lookup), steps[term])).collect();
        }
        graph
    }

    /// The steps that `results` read, however indirectly, and themselves.
    pub fn needed_by(&self, results: impl IntoIterator<Item = usize>) -> impl Iterator<Item = (usize, ScoreOp)> {
        let mut is_needed = vec![false; self.ops.len()];
        results.into_iter().for_each(|step| is_needed[step] = true);
        for (step, op) in self.ops.iter().enumerate().rev() {
            if is_needed[step] {
                op.for_each_input(|input| is_needed[input] = true);
            }
        }
        self.ops.iter().copied().enumerate().filter(move |&(step, _)| is_needed[step])
    }

    /// The spread of each step in a block with such rows.
    pub fn spreads(&self, rows: PatchRows) -> Vec<Spread> {
        let [head, query, key] = match rows {
            PatchRows::Queries { .. } => [Spread::All, Spread::Row, Spread::Column],
            PatchRows::Packed { .. } => [Spread::Row, Spread::Row, Spread::Column],
            PatchRows::Keys { .. } => [Spread::All, Spread::Column, Spread::Row],
        };
        // How many times each sum of coordinates counts the query and the key.
        let mut counts: Vec<Option<[i32; 2]>> = Vec::new();
        let mut spreads: Vec<Spread> = Vec::new();
        for &op in &self.ops {
            let sum = |a: usize, b: usize, sign: i32| {
                let (a, b) = counts[a].zip(counts[b])?;
                Some([0, 1].map(|axis| a[axis].wrapping_add(b[axis].wrapping_mul(sign))))
            };
            let (mut spread, count) = match op {
                ScoreOp::Load(Operand::AlibiSlopes) => (head, None),
                ScoreOp::Score | ScoreOp::Gradient | ScoreOp::Load(_) => (Spread::None, None),
                ScoreOp::Coordinate(Coordinate::Head) => (head, None),
                ScoreOp::Coordinate(Coordinate::Query) => (query, Some([1, 0])),
                ScoreOp::Coordinate(Coordinate::Key) => (key, Some([0, 1])),
                ScoreOp::Binary(Binary::IntAdd, a, b) => (Spread::All, sum(a, b, 1)),
                ScoreOp::Binary(Binary::IntSub, a, b) => (Spread::All, sum(a, b, -1)),
                _ => (Spread::All, None),
            };
            op.for_each_input(|input| spread = spread.join(spreads[input]));
            let is_diagonal = head == Spread::All && count.is_some_and(|[a, b]| a != 0 && a.wrapping_add(b) == 0);
            counts.push(if spread == Spread::All { Some([0, 0]) } else { count });
            spreads.push(if is_diagonal { Spread::Diagonal } else { spread });
        }
        spreads
    }

    /// Adds the steps that are new, and gives the place of each.
    fn add(&mut self, program: &ScoreProgram) -> Vec<usize> {
        let mut places: Vec<usize> = Vec::new();
        for op in program.ops() {
            let op = op.map(|input| places[input]);
            places.push(self.ops.iter().position(|&known| known == op).unwrap_or_else(|| {
                self.ops.push(op);
                self.ops.len() - 1
            }));
        }
        places
    }
}
