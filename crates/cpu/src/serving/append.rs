//! Appending. One thread does it, in order, since tokens may name the same slot.

use rapt_core::Operand::{Cos, K, KNew, Out, Q, Sin, V, VNew};
use rapt_core::{Addresses, AppendProblem, DType, NewToken, Operands, Result};

use super::{load, store};
use crate::grid::Scratch;
use crate::isa::{InstructionSet, Isa, Job};
use crate::pool;
use crate::tensor::{Element, Tensor};

/// Writes the new tokens, or nothing if any entry is out of range.
///
/// # Safety
///
/// As for [`Plan::run`](crate::Plan::run), except that out may be the same tensor as q.
pub unsafe fn append(problem: &AppendProblem, addresses: &Addresses) -> Result<()> {
    // SAFETY: the caller's promise. Only outputs are stored to, and each row of q is read before its result is.
    let (tokens, tensors) = unsafe { (problem.tokens(addresses)?, Tensor::all(&problem.views, addresses)) };
    pool::for_each(1, 1, &|_, scratch| {
        InstructionSet::best().dispatch(DType::F32, Call { problem, tensors: &tensors, tokens: &tokens, scratch });
    })
}

struct Call<'a> {
    problem: &'a AppendProblem,
    tensors: &'a Operands<Tensor<'a>>,
    tokens: &'a [NewToken],
    scratch: &'a mut Scratch,
}

impl Job for Call<'_> {
    type Output = ();

    fn run<I: Isa, E: Element>(self, isa: I) {
        let Self { problem, tensors, tokens, scratch } = self;
        let heads =
            |operand| problem.views.get(operand).filter(|view| view.shape[3] > 0).map_or(0, |view| view.shape[1]);
        let vectors = |operand| tensors.get(operand).map_or(0, |tensor| tensor.width().div_ceil(I::LANES));
        let shapes = [vectors(K).max(vectors(V)), vectors(Cos), vectors(Sin)].map(|vectors| [1, vectors]);
        let [row, cos, sin] = scratch.grids(shapes).map(|grid| grid.vectors);
        isa.enter(
            #[inline(always)]
            || {
                for &NewToken { from, to, position } in tokens {
                    let (cos, sin): (&[f32], &[f32]) = match tensors.get(Cos) {
                        Some(&table) => {
                            (load(isa, table, [0, 0, position], cos), load(isa, tensors[Sin], [0, 0, position], sin))
                        }
                        None => (&[], &[]),
                    };
                    for (source, target, [entry, slot]) in [(KNew, K, to), (VNew, V, to), (Q, Out, from)] {
                        for head in 0..heads(source) {
                            let floats = load(isa, tensors[source], [from[0], head, from[1]], row);
                            if source != VNew {
                                problem.pairing.rotate(floats, cos, sin);
                            }
                            store(isa, tensors[target], [entry, head, slot], row);
                        }
                    }
                }

                let Some(&[entries, _, slots, _]) = problem.views.get(Out).map(|view| &view.shape) else { return };
                let mut written = tokens.iter().peekable();
                for from in (0..entries).flat_map(|entry| (0..slots).map(move |slot| [entry, slot])) {
                    if written.next_if(|token| token.from == from).is_none() {
                        (0..heads(Out)).for_each(|head| store(isa, tensors[Out], [from[0], head, from[1]], &[]));
                    }
                }
            },
        );
    }
}
