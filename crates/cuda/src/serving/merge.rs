//! The kernel that merges partial results, or computes the gradients of that. A few neighbouring lanes share each row.

use rapt_core::Operand::{DLse, DOut, Lse, Out};
use rapt_core::{Blend, MergeProblem, Operands, Pass, Real};
use rapt_ptx::*;

use super::runs::Tensor;
use super::{Float, Shapes, THREADS};

/// How many lanes share a row.
pub fn lanes(width: i32, run: i32) -> u32 {
    ((width / run) as u32).next_power_of_two().min(WARP)
}

struct Kernel<'a> {
    whole: &'a Operands<Tensor>,
    parts: &'a [Operands<Tensor>],
    width: i32,
    run: i32,
    lanes: i32,
    /// The thread's row. Past the last one it repeats that, and writes nothing.
    index: [I32; 3],
    is_row: Pred,
    /// Its place among the row's lanes.
    member: I32,
}

pub fn generate(parameters: &mut Parameters<Shapes>, tensors: &[Operands<Tensor>], width: i32, run: i32) {
    let shape = |shapes: &Shapes| shapes.views[1][Lse].shape.map(|size| size as i32);
    let rows = parameters.scalar(move |shapes| shape(shapes).iter().product::<i32>());
    let [heads, tokens] = [1, 2].map(|axis| parameters.divisor(move |shapes| shape(shapes)[axis]));
    let lanes = lanes(width, run) as i32;
    let row = cta_index() * (THREADS as i32 / lanes) + (thread_index() >> lanes.ilog2() as i32);
    let (matrix, token) = tokens.divide(row.min(rows - 1));
    let (entry, head) = heads.divide(matrix);
    let (index, is_row, member) = ([entry, head, token], row.lt(rows), thread_index() & (lanes - 1));
    let kernel = Kernel { whole: &tensors[0], parts: &tensors[1..], width, run, lanes, index, is_row, member };
    admit_later_grids();
    await_earlier_grids();

    let mut lses: Vec<_> = kernel.parts.iter().map(|part| kernel.scalar(&part[Lse])).collect();
    let blend = Blend::new(&mut lses);
    match MergeProblem::pass_of(tensors) {
        Pass::Forward => kernel.forward(&blend),
        Pass::Backward => kernel.backward(&blend),
    }
}

impl Kernel<'_> {
    fn forward(&self, blend: &Blend<Float>) {
        self.each_run(|column, is_own| {
            let mut sums = self.zeros();
            for (number, part) in self.parts.iter().enumerate() {
                blend.add(number, &self.read(&part[Out], column), &mut sums);
            }
            when(is_own, || self.whole[Out].row(self.index).write(column, &sums));
        });
        // The whole's LSE may replace a part's, which the row's other lanes have to read first.
        sync_warp();
        self.set_scalar(self.whole.get(Lse), blend.lse);
    }

    fn backward(&self, blend: &Blend<Float>) {
        let dots: Vec<_> = self.parts.iter().map(|_| var(0.0)).collect();
        self.each_run(|column, is_own| {
            let dout = self.read(&self.whole[DOut], column);
            for (part, dot) in self.parts.iter().zip(&dots) {
                let terms = self.read(&part[Out], column).into_iter().zip(&dout);
                dot.set(is_own.select(terms.fold(*dot, |sum, (out, dout)| out.0.mul_add(dout.0, sum)), *dot));
            }
            when(is_own, || {
                for (number, part) in self.parts.iter().enumerate() {
                    let Some(gradient) = part.get(DOut) else { continue };
                    let mut share = self.zeros();
                    blend.add(number, &dout, &mut share);
                    gradient.row(self.index).write(column, &share);
                }
            });
        });
        let total =
            |dot: F32| Float((0..self.lanes.ilog2()).fold(dot, |sum, bit| sum + sum.in_lane(lane() ^ (1 << bit))));
        let dots: Vec<_> = dots.into_iter().map(total).collect();
        let dlse = self.whole.get(DLse).map_or(Float::constant(0.0), |dlse| self.scalar(dlse));
        for (part, gradient) in self.parts.iter().zip(blend.lse_gradients(&dots, dlse)) {
            self.set_scalar(part.get(DLse), gradient);
        }
    }

    /// Runs `body` on a column that may be read, and whether the run there is this thread's to write.
    ///
    /// Without a branch before them, the loads of a narrow row need not wait for those of the LSEs.
    fn each_run(&self, body: impl Fn(I32, Pred)) {
        let (first, step) = (self.member * self.run, self.lanes * self.run);
        if self.width > step {
            for_each(first, self.width, step, |column| body(column, self.is_row));
        } else if self.width > 0 {
            body(first.min(self.width - self.run), self.is_row & first.lt(self.width));
        }
    }

    fn zeros(&self) -> Vec<Float> {
        vec![Float::constant(0.0); self.run as usize]
    }

    fn read(&self, tensor: &Tensor, column: I32) -> Vec<Float> {
        tensor.row(self.index).read(column, self.run)
    }

    fn scalar(&self, tensor: &Tensor) -> Float {
        tensor.row(self.index).read(var(0), 1)[0]
    }

    fn set_scalar(&self, tensor: Option<&Tensor>, value: Float) {
        let Some(tensor) = tensor else { return };
        when(self.is_row & self.member.eq(0), || tensor.row(self.index).write(var(0), &[value]));
    }
}
