//! Asynchronous matrix products on a warpgroup's tensor cores. The left operand and the result have 64 rows.

use std::marker::PhantomData;

use crate::device::Swizzle;
use crate::ir::{self, Half, Op, Register};
use crate::record::{count_wgmma_groups, emit};
use crate::{Accumulator, Fragments, SharedTile, U64, Value};

/// The depth of one instruction's product.
const STEP: u32 = 16;

/// The left operand of a product.
#[derive(Clone, Copy)]
pub enum Lhs<'a> {
    /// All 64 rows, in shared memory.
    Shared(SharedTile<'a>),
    /// Each warp's 16 rows, in its registers.
    Registers(&'a Fragments),
}

/// A product in flight. It borrows its operands, so their slots cannot be released before it is awaited.
#[must_use]
pub struct Pending<'a> {
    result: Accumulator,
    group: u32,
    operands: PhantomData<&'a ()>,
}

impl Pending<'_> {
    /// Waits for this product and those before it; later ones keep running.
    pub fn wait(self) -> Accumulator {
        emit(Op::WgmmaWait { pending: count_wgmma_groups(0) - self.group });
        self.result
    }
}

/// Starts `a · bᵀ` over the first `columns` rows of `b`. Both hold zeros from their last column to a multiple of 16.
pub fn multiply_transposed<'a>(ty: Half, a: Lhs<'a>, b: SharedTile<'a>, columns: u32) -> Pending<'a> {
    let product = Accumulator::undefined(columns);
    issue(product.clone(), || {
        for depth in (0..b.shape.columns).step_by(STEP as usize) {
            let b = descriptor(b, b.shape.column_offset(depth));
            step(ty, &product, lhs(a, depth), b, false, (depth > 0).source());
        }
    })
}

/// Starts `sum += a · b`, or `sum = a · b` unless `accumulate`, over as many rows of `b` as `a` has columns.
pub fn multiply_add<'a>(
    ty: Half,
    sum: &'a mut Accumulator,
    a: &'a Fragments,
    b: SharedTile<'a>,
    accumulate: impl Value<bool>,
) -> Pending<'a> {
    issue(sum.clone(), || {
        for depth in (0..a.columns()).step_by(STEP as usize) {
            let b = descriptor(b, depth * b.shape.row_bytes());
            let accumulate = if depth == 0 { accumulate.source() } else { true.source() };
            step(ty, sum, lhs(Lhs::Registers(a), depth), b, true, accumulate);
        }
    })
}

/// Starts setting `sum` to the sum of each `a · b` or, if `transposed`, `a · bᵀ`; or adding that to it, if `accumulate`.
pub fn multiply_all<'a>(
    ty: Half,
    sum: &'a Accumulator,
    factors: &[(Lhs<'a>, SharedTile<'a>)],
    transposed: bool,
    mut accumulate: bool,
) -> Pending<'a> {
    issue(sum.clone(), || {
        for &(a, b) in factors {
            let depth = match a {
                Lhs::Shared(tile) => tile.shape.columns,
                Lhs::Registers(fragments) => fragments.columns(),
            };
            for depth in (0..depth).step_by(STEP as usize) {
                let offset = if transposed { b.shape.column_offset(depth) } else { depth * b.shape.row_bytes() };
                step(ty, sum, lhs(a, depth), descriptor(b, offset), !transposed, accumulate.source());
                accumulate = true;
            }
        }
    })
}

/// Starts `aᵀ · b`, where `a` has 64 columns and as many rows as `b`.
pub fn multiply_turned<'a>(ty: Half, a: SharedTile<'a>, b: SharedTile<'a>) -> Pending<'a> {
    let product = Accumulator::undefined(b.shape.columns);
    issue(product.clone(), || {
        for depth in (0..b.shape.rows).step_by(STEP as usize) {
            let [a, b] = [a, b].map(|tile| descriptor(tile, depth * tile.shape.row_bytes()));
            step(ty, &product, ir::Lhs::Shared { descriptor: a, transposed: true }, b, true, (depth > 0).source());
        }
    })
}

fn issue<'a>(result: Accumulator, steps: impl FnOnce()) -> Pending<'a> {
    emit(Op::WgmmaFence);
    steps();
    emit(Op::WgmmaCommit);
    Pending { result, group: count_wgmma_groups(1), operands: PhantomData }
}

fn step(ty: Half, sum: &Accumulator, a: ir::Lhs, b: Register, b_transposed: bool, accumulate: ir::Source) {
    let accumulator = sum.0.iter().map(|element| element.0).collect();
    emit(Op::Wgmma { ty, accumulator, a, b, b_transposed, accumulate });
}

fn lhs(a: Lhs, depth: u32) -> ir::Lhs {
    match a {
        Lhs::Shared(tile) => {
            ir::Lhs::Shared { descriptor: descriptor(tile, tile.shape.column_offset(depth)), transposed: false }
        }
        Lhs::Registers(fragments) => ir::Lhs::Registers(std::array::from_fn(|i| fragments.0[depth as usize / 4 + i].0)),
    }
}

/// The PTX manual's matrix descriptor for the part of `tile` that starts `offset` bytes in.
fn descriptor(tile: SharedTile, offset: u32) -> Register {
    let shape = tile.shape;
    let mode: u32 = match shape.swizzle {
        Swizzle::B128 => 1,
        Swizzle::B64 => 2,
        Swizzle::B32 => 3,
    };
    // All distances are in units of 16 bytes. In a cluster, an address's upper bits hold the CTA's rank.
    let start = (tile.start.0.cast::<u32>() & 0x3FFFF) >> 4;
    let low = start + (offset / 16 + ((shape.panel_bytes() / 16) << 16));
    // The address's top bit is zero. Mixing it in stops the assembler from rebuilding the constant for every step.
    let high = (tile.start.0.cast::<u32>() >> 31) | ((8 * shape.row_bytes() / 16) | (mode << 30));
    U64::join([low, high]).0
}
