//! The gradient of the sinks. The kernel that opens the ledger leaves each warp's share in its entry, and a second
//! adds up each head's, always in the same order.

use std::f32::consts::LOG2_E;

use rapt_core::{DType, Operand};
use rapt_ptx::*;

use super::addressing::Elements;
use super::ledger::{self, Ledger};
use super::summary::Statistics;
use super::{Call, Structure};

/// The shares in an entry.
pub const SHARES: u32 = 8;
const WARPS: u32 = 16;

pub struct SinkGradient {
    logits: Elements,
    dtype: DType,
}

impl SinkGradient {
    /// The sinks, if their gradient is wanted.
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Option<Self> {
        structure.has(Operand::DSinks).then(|| Self {
            logits: Elements::declare(parameters, Operand::Sinks),
            dtype: structure.dtypes[Operand::Sinks],
        })
    }

    /// What a row whose `dO·O` is `product` gives its head's sink.
    pub fn term(&self, head: I32, row: Statistics, product: F32) -> F32 {
        let sink = self.logits.row(var(0), head, var(0)).read(var(0), self.dtype);
        let exponent = (-row.reference).mul_add(row.scale.natural, sink) - row.log_sum;
        // The LSE of a row that sees no key is its sink.
        let is_blind = row.log_sum.eq(f32::NEG_INFINITY);
        let term = is_blind.select(row.dlse, (exponent.min(0.0) * LOG2_E).exp2() * (row.dlse - product));
        (row.is_absent | sink.eq(f32::NEG_INFINITY)).select(0.0, term)
    }
}

/// The second kernel, which has a CTA for each head.
pub fn generate(structure: &Structure) -> Program<Call> {
    record("rapt_sinks", WARPS * WARP, 1, |parameters: &mut Parameters<Call>, shared| {
        let (ledger, gradient) = (Ledger::declare(parameters), Elements::declare(parameters, Operand::DSinks));
        let slabs = parameters.scalar(|call| ledger::slabs(call.problem()) as i32);
        let totals = shared.reserve(4 * WARPS);
        admit_later_grids();
        await_earlier_grids();

        let sum = var(0.0);
        for_each(thread_index(), slabs, (WARPS * WARP) as i32, |slab| {
            let first = ledger.entry(slab * cta_count() + cta_index()).sink_shares();
            let shares =
                (0..4 * i64::from(SHARES)).step_by(16).flat_map(|offset| first.plus(offset).load_all::<f32, 4>());
            sum.set(sum + shares.reduce(|a, b| a + b).expect("an entry has shares"));
        });
        let sum = sum.reduce_warp(|a, b| a + b);
        when(elect(), || totals.plus((thread_index() >> 5) * 4).store_all(&[sum]));
        sync_cta(WARPS * WARP);
        when(thread_index().eq(0), || {
            let total = (0..WARPS as i32).fold(var(0.0), |total, warp| total + totals.plus(4 * warp).load::<f32>());
            gradient.row(var(0), cta_index(), var(0)).write(var(0), structure.dtypes[Operand::DSinks], total);
        });
    })
}
