//! Sinks: a logit for each head that joins a row's denominator once all of its keys are summed.

use std::f32::consts::{LN_2, LOG2_E};

use rapt_core::{DType, Operand};
use rapt_ptx::*;

use super::addressing::Elements;
use super::scores::remaining_scale;
use super::{Call, Structure};

pub struct Sinks {
    logits: Elements,
    dtype: DType,
    /// What a row's reference is still to be multiplied by.
    scale: F32,
}

impl Sinks {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Option<Self> {
        let logits = Elements::declare_given(parameters, structure, Operand::Sinks)?;
        Some(Self {
            logits,
            dtype: structure.dtypes[Operand::Sinks],
            scale: remaining_scale(parameters, structure).natural,
        })
    }

    /// The share of a row's weight that its keys keep, and its LSE, reference and log-sum with the sink counted.
    /// Padding, which `is_query` rules out, has no sink.
    pub fn join(&self, head: I32, is_query: Pred, [lse, reference, log_sum]: [F32; 3]) -> (F32, [F32; 3]) {
        let sink = self.logits.row(var(0), head, var(0)).read(var(0), self.dtype);
        let sink = is_query.select(sink, f32::NEG_INFINITY);
        let beside_reference = (-reference).mul_add(self.scale, sink);
        let lead = beside_reference - log_sum;
        // The smaller of the two parts of the denominator, over the larger.
        let ratio = (lead.abs() * -LOG2_E).exp2();
        let share = lead.gt(0.0).select(ratio, 1.0) * (ratio + 1.0).recip();
        let grown = |own: F32, sink: F32| (ratio + 1.0).log2().mul_add(LN_2, own.max(sink));
        let is_blank = log_sum.eq(f32::NEG_INFINITY);
        let lse = is_blank.select(sink, grown(lse, sink));
        (is_blank.select(1.0, share), [lse, reference, is_blank.select(log_sum, grown(log_sum, beside_reference))])
    }
}
