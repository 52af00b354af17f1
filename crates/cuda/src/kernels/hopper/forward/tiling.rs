//! What a [`Tiling`] means on Hopper, and whether it fits.

use rapt_core::Operand;
use rapt_ptx::TileShape;
use rapt_ptx::device::CLUSTER_SIZES;

use super::exchange::Exchange;
use super::relay::Relay;
use crate::kernels::Structure;
use crate::kernels::hopper::{Crew, WARPS_PER_GROUP, fits_shared_among};
use crate::kernels::pages::Paging;
use crate::kernels::schedule::pieces::SEGMENT_KEYS;
use crate::kernels::schedule::{Marks, Split, UNIT_ROWS};
use crate::kernels::tables::TableLayout;
use crate::kernels::tiling::{MOST_COLUMNS, Tiling};

/// The registers beside its matrices without which a consumer cannot be assembled.
const LEAST_SPARE: i32 = 24;

/// What a product needs beside its sums. The assembler wants both to fit before the warpgroups trade registers.
const PRODUCT_REGISTERS: u32 = 32;

/// The tiles of each tensor.
pub(super) struct Shapes {
    pub q: TileShape,
    pub k: TileShape,
    pub v: TileShape,
    pub out: TileShape,
}

impl Tiling {
    /// Whether a kernel can be generated with this tiling.
    pub(crate) fn fits(self, structure: &Structure) -> bool {
        let is_wide = structure.v_width > MOST_COLUMNS;
        let splits_soundly = match self.split {
            Split::Never => !structure.batch_invariant,
            Split::Cluster(size) => {
                let rings: u32 = self.buffers(structure)[..3].iter().sum();
                (size == 1 || CLUSTER_SIZES.contains(&size))
                    && !structure.batch_invariant
                    && self.consumers * Exchange::inbox_bytes(structure) <= rings
            }
            Split::Workspace(_) => !structure.batch_invariant || (SEGMENT_KEYS as u32).is_multiple_of(self.block_keys),
        };
        let can_stage_tables = !matches!(self.split, Split::Workspace(_))
            && structure.paging.is_none()
            && !self.tables(structure).is_empty();
        let can_crowd = || self.residents <= 4 && self.consumers == 1 && self.spare_registers(structure) >= LEAST_SPARE;
        let widest_product = self.block_keys.max(self.columns(structure)[0].end) / 2 + PRODUCT_REGISTERS;
        (1..=if self.split == Split::Never { 4 } else { 3 }).contains(&self.consumers)
            && (16..=256).contains(&self.block_keys)
            && self.block_keys.is_multiple_of(16)
            && (structure.maps.is_empty() || Marks::suit(self.block_keys))
            && self.narrow_keys < self.block_keys
            && self.narrow_keys.is_multiple_of(16)
            && (self.consumers > 1 || !self.takes_turns)
            && (1..=8).contains(&self.stages)
            && self.table_stages <= 4
            && (self.table_stages == 0 || can_stage_tables)
            && (1..=2).contains(&self.q_slots)
            && (self.staged_panels == 0 || structure.can_stage_out())
            && (self.residents == 1 || can_crowd())
&& widest_product <= self.crew(structure).launch_registers(self.residents)
            && (!is_wide || self.consumers == 1 && self.narrow_keys == 0 && self.staged_panels == 0)
            && !(self.is_serial(structure) && (self.overlap || self.takes_turns))
            // The assembler would wait for the product before the softmax.
&& !(self.is_eager && self.overlap)
&& splits_soundly
            && fits_shared_among(self.residents, &self.buffers(structure))
    }

    /// The registers that a consumer has left after its matrices.
    pub(crate) fn spare_registers(self, structure: &Structure) -> i32 {
        let weights = self.block_keys / 4 * (1 + u32::from(self.overlap));
        let matrices = self.block_keys / 2 + weights + self.columns(structure)[0].end / 2;
        self.crew(structure).consumer_registers(self.residents) as i32 - matrices as i32
    }

    /// Whether a block's values are used up before the next block's keys are awaited. Otherwise a unit holds two
    /// blocks at once, which takes a third if keys and values share their buffer.
    pub(crate) fn is_serial(self, structure: &Structure) -> bool {
        structure.v_width > MOST_COLUMNS || structure.is_latent() && self.stages < 3
    }

    /// Whether the producer loads tables or reads maps.
    pub(crate) fn has_busy_producer(self, structure: &Structure) -> bool {
        self.table_stages > 0 || !structure.maps.is_empty()
    }

    pub(super) fn crew(self, structure: &Structure) -> Crew {
        let consumers = self.consumers * self.columns(structure).len() as u32;
        // Copying pages row by row takes the next larger share that leaves no register unused.
        let producer_registers = match (consumers, structure.paging == Some(Paging::Rows)) {
            (1, _) if self.residents > 2 => 32,
            (1, _) | (2, true) => 40,
            (2, false) if self.has_busy_producer(structure) => 40,
            (2, false) => 24,
            (_, false) => 32,
            (_, true) => 56,
        };
        Crew { consumers, producer_registers, assistant_registers: None }
    }

    /// The tables that pass through shared memory.
    pub(crate) fn tables(self, structure: &Structure) -> Vec<(Operand, TableLayout)> {
        let layout =
            |operand| Some((operand, TableLayout::of(structure, operand, [UNIT_ROWS as u32, self.block_keys])?));
        [Operand::Bias, Operand::Mask].into_iter().filter(|_| self.table_stages > 0).filter_map(layout).collect()
    }

    /// The registers that the entries of the other tables take, while they are on their way.
    pub(crate) fn direct_entries(self, structure: &Structure) -> i32 {
        let tables = [Operand::Bias, Operand::Mask].into_iter().filter(|&operand| structure.has(operand)).count();
        (tables - self.tables(structure).len()) as i32 * self.block_keys as i32 / 2
    }

    pub(super) fn shapes(self, structure: &Structure) -> Shapes {
        let ([q, k, v], staged) = (self.inputs(structure), self.staged_panels * self.swizzle.columns());
        let out = TileShape::holding(UNIT_ROWS as u32 / WARPS_PER_GROUP, structure.v_width.min(staged), self.swizzle);
        Shapes { q, k, v, out }
    }

    /// The rings of queries, keys and values, and then the rest.
    fn buffers(self, structure: &Structure) -> [u32; 7] {
        let Shapes { q, k, v, out } = self.shapes(structure);
        [
            self.consumers * self.q_slots * q.bytes(),
            self.stages * k.bytes(),
            if structure.is_latent() { 0 } else { self.stages * v.bytes() },
            self.consumers * WARPS_PER_GROUP * out.bytes(),
            if structure.v_width > MOST_COLUMNS { Relay::bytes(self.block_keys) } else { 0 },
            self.consumers
                * self.table_stages
                * self.tables(structure).iter().map(|(_, layout)| layout.bytes()).sum::<u32>(),
            self.division().board_bytes(structure),
        ]
    }
}
