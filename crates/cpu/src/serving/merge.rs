//! Merging, and its gradients.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::Simd;
use rapt_core::Operand::{DLse, DOut, Lse, Out};
use rapt_core::{Addresses, Blend, DType, MergeProblem, Operands, Pass, Result};

use super::{load, store};
use crate::grid::Scratch;
use crate::isa::{InstructionSet, Isa, Job, Vector};
use crate::pool;
use crate::tensor::{Element, Tensor};

/// Fetching an element from memory takes about as long as this many multiply-adds.
const WORK_PER_ELEMENT: usize = 16;

/// Computes the outputs that the problem has. `addresses` has an entry for each of its views.
///
/// # Safety
///
/// As for [`Plan::run`](crate::Plan::run), except that forward's outputs may be the same tensors as a part's.
pub unsafe fn merge(problem: &MergeProblem, addresses: &[Addresses]) -> Result<()> {
    // SAFETY: the caller's promise. Each row belongs to one task, which reads it before it stores to outputs.
    let all = |(views, addresses)| unsafe { Tensor::all(views, addresses) };
    let tensors: Vec<_> = problem.views.iter().zip(addresses).map(all).collect();
    let [entries, heads, tokens, width] = problem.shape();
    let rows = entries * heads * tokens;
    let (workers, tasks) = pool::workers_and_tasks((rows * width).saturating_mul(problem.parts() * WORK_PER_ELEMENT));
    pool::for_each(workers, tasks, &|task, scratch| {
        let rows = task * rows.div_ceil(tasks)..rows.min((task + 1) * rows.div_ceil(tasks));
        let call = Call { problem, whole: &tensors[0], parts: &tensors[1..] };
        InstructionSet::best().dispatch(DType::F32, Task { call, rows, scratch });
    })
}

#[derive(Clone, Copy)]
struct Call<'a> {
    problem: &'a MergeProblem,
    whole: &'a Operands<Tensor<'a>>,
    parts: &'a [Operands<Tensor<'a>>],
}

struct Task<'a> {
    call: Call<'a>,
    rows: Range<usize>,
    scratch: &'a mut Scratch,
}

impl Job for Task<'_> {
    type Output = ();

    fn run<I: Isa, E: Element>(self, isa: I) {
        let Self { call, rows, scratch } = self;
        let ([_, heads, tokens, width], parts) = (call.problem.shape(), call.parts.len());
        let shapes = [width, width, parts, parts].map(|floats| [1, floats.div_ceil(I::LANES)]);
        let [row, other, lses, dots] = scratch.grids::<Vector<I>, 4>(shapes).map(|grid| grid.vectors);
        let [lses, dots] = [lses, dots].map(|vectors| &mut cast_slice_mut::<_, f32>(vectors)[..parts]);
        isa.enter(
            #[inline(always)]
            || {
                for number in rows {
                    let index = [number / tokens / heads, number / tokens % heads, number % tokens];
                    lses.iter_mut().zip(call.parts).for_each(|(lse, part)| *lse = part[Lse].row(index).get(0));
                    let blend = Blend::new(lses);
                    match call.problem.pass {
                        Pass::Forward => call.forward(isa, index, &blend, [row, other]),
                        Pass::Backward => call.backward(isa, index, &blend, [row, other], dots),
                    }
                }
            },
        );
    }
}

impl Call<'_> {
    #[inline(always)]
    fn forward<I: Isa>(self, isa: I, index: [usize; 3], blend: &Blend<f32>, [row, sums]: [&mut [Vector<I>]; 2]) {
        sums.fill(Zeroable::zeroed());
        for (number, part) in self.parts.iter().enumerate() {
            blend.add(number, load(isa, part[Out], index, row), cast_slice_mut(sums));
        }
        store(isa, self.whole[Out], index, sums);
        if let Some(lse) = self.whole.get(Lse) {
            lse.row(index).set(0, blend.lse);
        }
    }

    #[inline(always)]
    fn backward<I: Isa>(
        self,
        isa: I,
        index: [usize; 3],
        blend: &Blend<f32>,
        [row, dout]: [&mut [Vector<I>]; 2],
        dots: &mut [f32],
    ) {
        let vectors = load(isa, self.whole[DOut], index, dout).len().div_ceil(I::LANES);
        for (number, part) in self.parts.iter().enumerate() {
            load(isa, part[Out], index, row);
            let mut sums = Zeroable::zeroed();
            for (&out, &dout) in row.iter().zip(&dout[..vectors]) {
                sums = isa.mul_add(out, dout, sums);
            }
            dots[number] = isa.simd().reduce_sum_f32s(sums);
            if let Some(&gradient) = part.get(DOut) {
                row.fill(Zeroable::zeroed());
                blend.add(number, cast_slice(&dout[..vectors]), cast_slice_mut(row));
                store(isa, gradient, index, row);
            }
        }
        let dlse = self.whole.get(DLse).map_or(0.0, |dlse| dlse.row(index).get(0));
        for (part, gradient) in self.parts.iter().zip(blend.lse_gradients(dots, dlse)) {
            if let Some(dlse) = part.get(DLse) {
                dlse.row(index).set(0, gradient);
            }
        }
    }
}
