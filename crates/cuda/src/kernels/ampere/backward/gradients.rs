//! How sums become gradients, and the kernel that does so for the ledger's dQ.

use rapt_core::{DType, Operand};
use rapt_ptx::device::Swizzle;
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use crate::kernels::addressing::{Elements, Rows};
use crate::kernels::ampere::storer::store_rows;
use crate::kernels::ledger::{Entry, Listed, Units};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Call, Structure, dropout};

/// The blocks of 16 rows in a unit.
const BLOCKS: u32 = UNIT_ROWS as u32 / 16;
/// One register of a whole warp.
const REGISTER_BYTES: u32 = 4 * WARP;

pub struct Gradient {
    elements: Elements,
    /// Absent if it is in float32.
    half: Option<Half>,
    is_added_to: bool,
}

impl Gradient {
    /// The operand, if it is wanted.
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, operand: Operand) -> Option<Self> {
        Elements::declare_given(parameters, structure, operand).map(|elements| Self {
            elements,
            half: (structure.working_dtype(operand) != DType::F32).then_some(structure.half),
            is_added_to: structure.is_summed_in_memory(operand),
        })
    }

    /// Stores a warp's 16 rows from `first_row`, perhaps through its own `buffer`.
    pub fn store(&self, values: &Accumulator, rows: Rows, first_row: I32, buffer: SharedTile) {
        let Some(half) = self.half else {
            return self.elements.write_floats(values, rows, first_row, 0, self.is_added_to);
        };
        let start = self.elements.token(rows, first_row).start;
        store_rows(half, values, buffer, |row| {
            (start.plus(row.widen() * self.elements.stride(2)), row.lt(rows.count - first_row))
        });
    }
}

/// Where a thread's registers are summed, for the columns from `first_column` of one block of a unit's dQ. They lie as
/// they do in the warp, so that each access fills a cache line.
pub fn places_of_sums(entry: Entry, block: I32, first_column: u32) -> impl Iterator<Item = Global> {
    let first = entry.sums(first_column).plus((block * (4 * REGISTER_BYTES as i32) + lane() * 4).widen());
    (0..).map(move |register: u32| first.plus(i64::from((register / 4 * 4 * BLOCKS + register % 4) * REGISTER_BYTES)))
}

/// Each CTA scales and stores one unit's dQ.
pub fn generate_rounding(structure: &Structure) -> Program<Call> {
    record("rapt_round", BLOCKS * WARP, 1, |parameters, shared| {
        let shape = TileShape::holding(UNIT_ROWS as u32, structure.qk_width, Swizzle::B128);
        let (units, buffer) = (Units::declare(parameters, structure), shared.reserve(shape.bytes()));
        let dq = Gradient::declare(parameters, structure, Operand::DQ).expect("only dQ is summed in the ledger");
        let factor = parameters.scalar(|call| call.problem().scale as f32) * dropout::declare_gain(parameters);
        admit_later_grids();
        await_earlier_grids();
        // The sweep ended with the last units, so those may still be in the cache.
        let Listed { entry, rows, first_row, has_queries, .. } = units.nth(cta_count() - 1 - cta_index());
        when(has_queries, || {
            let (block, sums) = (warp_index(), Accumulator::undefined(shape.columns));
            places_of_sums(entry, block, 0).zip(sums.registers()).for_each(|(place, sum)| sum.set(place.load::<f32>()));
            sums.scale_rows([factor; 2]);
            dq.store(&sums, rows, first_row + block * 16, shape.at(&buffer).rows_from(block * 16));
        });
    })
}
