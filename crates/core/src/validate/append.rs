//! The arguments of an append.

use super::{Call, check_dtype, check_shape};
use crate::DType::{BF16, F16, F32, I32, I64};
use crate::Operand::*;
use crate::ensure;
use crate::{
    AppendProblem, DType, Error, Growth, Layout, Operand, Operands, Options, Pairing, Problem, Result, TensorSpec, View,
};

const LENGTHS: [Operand; 6] = [SequsedK, SequsedQ, CuSeqlensQ, KStart, PageTable, PageIndptr];

impl AppendProblem {
    /// Checks a call's tensors against each other. [`AppendProblem::tokens`] checks the integers' values.
    pub fn new(layout: Layout, pairing: Pairing, specs: &Operands<TensorSpec>) -> Result<Self> {
        let call = Call { options: &Options { layout, ..Options::default() }, specs };
        call.check_append_operands()?;
        call.check_append_dtypes()?;
        let views = call.views()?;
        call.check_append_shapes(&views)?;
        call.check_outputs(Self::OUTPUTS)?;
        if call.given(Slots).is_some() {
            return Ok(Self { views, growth: None, batch: 0, pairing });
        }
        let growth = Growth { new: call.queries(KNew)?, cached: call.keys(&views)? };
        Ok(Self { batch: call.batch(&views, KNew, growth.cached)?, views, growth: Some(growth), pairing })
    }
}

impl Call<'_> {
    fn check_append_operands(&self) -> Result<()> {
        let has = |operand| self.given(operand).is_some();
        for operand in [K, KNew] {
            ensure!(has(operand), "{operand} is missing; k and k_new are required");
        }
        let needs = [(V, VNew), (VNew, V), (Cos, Sin), (Sin, Cos), (Positions, Cos), (Q, Out), (Out, Q), (Q, Cos)];
        for (operand, needed) in needs {
            ensure!(!has(operand) || has(needed), "{needed} is missing; {operand} needs it");
        }
        if !has(Slots) {
            ensure!(has(SequsedK), "seqused_k is missing; without slots, it has to say where the new tokens end");
            return Ok(());
        }
        ensure!(!has(Cos) || has(Positions), "positions is missing; with slots, cos and sin need it");
        for operand in LENGTHS {
            ensure!(!has(operand), "{operand} was given with slots, which alone say where the new tokens go");
        }
        Ok(())
    }

    fn check_append_dtypes(&self) -> Result<()> {
        let cache = self.specs[K].dtype();
        for (operand, spec) in self.specs.iter() {
            let (accepted, wording): (&[DType], _) = match operand {
                K => (&[F16, BF16, F32], "float16, bfloat16 or float32"),
                V | KNew | VNew | Q | Out => (&[cache], "the same as k's"),
                Cos | Sin => (&[cache, F32], "float32 or the same as k's"),
                Status => (&[I64], "int64"),
                _ if LENGTHS.contains(&operand) || matches!(operand, Slots | Positions) => {
                    (&[I32, I64], "int32 or int64")
                }
                _ => return Err(Error::Invalid(format!("{operand} is an operand of attention, not of append"))),
            };
            check_dtype(operand, spec, accepted, wording)?;
        }
        Ok(())
    }

    fn check_append_shapes(&self, views: &Operands<View>) -> Result<()> {
        // Each pair agrees along some of the axes: batch or page, head, token and column.
        let agreements: [(_, _, &[usize], _); 6] = [
            (V, K, &[0, 1, 2], "may differ only in their last axis"),
            (KNew, K, &[1, 3], "must have the same heads and width"),
            (VNew, V, &[1, 3], "must have the same heads and width"),
            (VNew, KNew, &[0, 2], "must have the same tokens"),
            (Q, KNew, &[0, 2, 3], "must have the same tokens and width"),
            (Out, Q, &[0, 1, 2, 3], "must have the same shape"),
        ];
        for (a, b, axes, rule) in agreements {
            ensure!(
                views.get(a).is_none_or(|view| axes.iter().all(|&axis| view.shape[axis] == views[b].shape[axis])),
                "{a} and {b} {rule}, but {}, and {}",
                self.describe(a),
                self.describe(b)
            );
        }

        let [entries, _, tokens, width] = views[KNew].shape;
        for operand in [Slots, Positions] {
            let Some(spec) = self.specs.get(operand) else { continue };
            check_shape(operand, spec, &[entries, tokens][usize::from(self.is_flat(KNew))..])?;
        }
        let [pages, _, size, _] = views[K].shape;
        ensure!(
            self.given(Slots).is_none() || pages as u64 * size as u64 <= Problem::MAX_AXIS as u64,
            "{}, but with slots it may have at most 2^30 of them",
            self.describe(K)
        );

        let Some(cos) = self.specs.get(Cos) else { return Ok(()) };
        ensure!(
            matches!(*cos.shape(), [positions, pairs] if positions > 0 && 2 * pairs <= width),
            "cos has shape {:?}, but must be [positions, R/2], with at least one position and R at most k's width, {width}",
            cos.shape()
        );
        check_shape(Sin, &self.specs[Sin], cos.shape())
    }
}
