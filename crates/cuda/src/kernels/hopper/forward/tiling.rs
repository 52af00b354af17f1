//! The choices that shape a Hopper kernel, and whether they fit the hardware.

use std::fmt;
use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::TileShape;
use rapt_ptx::device::{CLUSTER_SIZES, Swizzle};

use super::exchange::Exchange;
use super::relay::Relay;
use crate::kernels::Structure;
use crate::kernels::hopper::{Crew, WARPS_PER_GROUP, fits_shared_among};
use crate::kernels::pages::Paging;
use crate::kernels::schedule::pieces::SEGMENT_KEYS;
use crate::kernels::schedule::{Division, Marks, Split, UNIT_ROWS};
use crate::kernels::tables::TableLayout;

/// The most columns that one warpgroup can sum.
const MOST_COLUMNS: u32 = 256;
/// The registers beside its matrices without which a consumer cannot be assembled.
const LEAST_SPARE: i32 = 24;

/// How a forward kernel divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Units of 64 rows in a tile: 1 to 4. Each has a warpgroup, or two if values are over 256 wide.
    pub consumers: u32,
    /// Keys in a block: a multiple of 16, up to 256.
    pub block_keys: u32,
    /// A unit's last block is computed this narrow if that covers it: a smaller multiple of 16, or 0.
    pub narrow_keys: u32,
    /// Blocks of keys, and of values, that shared memory holds.
    pub stages: u32,
    /// Units of queries that it holds for each consumer.
    pub q_slots: u32,
    /// Tiles of the mask, and of the bias, that it holds for each consumer; with 0, threads read their own entries.
    pub table_stages: u32,
    /// Whether the softmax finds each block's maxima, instead of keeping stale ones.
    pub is_eager: bool,
    /// Whether consumers take turns at the tensor cores.
    pub takes_turns: bool,
    /// Whether a block's softmax runs while the same warpgroup's product with values is in flight.
    pub overlap: bool,
    /// Panels of output that pass through shared memory at a time; with 0, it goes straight from registers.
    pub staged_panels: u32,
    /// The layout of tiles in shared memory. Narrower ones waste less of it on odd widths.
    pub swizzle: Swizzle,
    /// CTAs that fit on a multiprocessor: 1, or up to 4 with one consumer. A class that splits leaves its second place to the next call.
    pub residents: u32,
    /// Whether CTAs share the keys of a tile. Its number is a launch argument.
    pub split: Split,
    /// A unit holds at most `1 << most_packing` heads. Fewer make more tiles, and smaller partials. A launch argument.
    pub most_packing: u32,
}

/// The tiles of each tensor. With `qv`, queries and keys are the two pieces side by side, values first.
pub(crate) struct Shapes {
    pub q: TileShape,
    pub k: TileShape,
    pub v: TileShape,
    pub out: TileShape,
}

/// The columns of a tile that come from one tensor.
pub(crate) struct Part {
    pub operand: Operand,
    pub shape: TileShape,
    pub width: u32,
    /// Of its first panel.
    pub offset: i32,
}

impl Tiling {
    /// The [`Tiling::most_packing`] that rules out none.
    pub const ANY_PACKING: u32 = UNIT_ROWS.ilog2();
    /// The tiling without its launch arguments, so that equal classes have equal code.
    pub(crate) fn class(self) -> Self {
        let split = match self.split {
            Split::Never => Split::Never,
            Split::Cluster(_) => Split::Cluster(1),
            Split::Workspace(_) => Split::Workspace(0),
        };
        Self { split, most_packing: Self::ANY_PACKING, ..self }
    }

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
        (1..=if self.split == Split::Never { 4 } else { 3 }).contains(&self.consumers)
            && (16..=256).contains(&self.block_keys)
            && self.block_keys.is_multiple_of(16)
            && (structure.maps.is_empty() || Marks::suit(self.block_keys))
            && self.narrow_keys < self.block_keys
            && self.narrow_keys.is_multiple_of(16)
            && (self.consumers > 1 || !self.takes_turns)
            && (1..=8).contains(&self.stages)
            && self.table_stages <= 4
            && (self.table_stages == 0
                || !matches!(self.split, Split::Workspace(_)) && structure.paging.is_none() && !self.tables(structure).is_empty())
            && (1..=2).contains(&self.q_slots)
            && (self.staged_panels == 0 || structure.can_stage_out())
            && (self.residents == 1 || self.residents <= 4 && self.consumers == 1 && self.spare_registers(structure) >= LEAST_SPARE)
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

    /// The output columns of each of a unit's warpgroups.
    pub(crate) fn columns(self, structure: &Structure) -> Vec<Range<u32>> {
        let all = structure.v_width.next_multiple_of(8);
        let each = all.div_ceil(all.div_ceil(MOST_COLUMNS)).next_multiple_of(self.swizzle.columns());
        (0..all).step_by(each as usize).map(|first| first..all.min(first + each)).collect()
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

    pub(crate) fn division(self) -> Division {
        Division { units: self.consumers, block_keys: self.block_keys, split: self.split }
    }

    /// The first column of q and k in their tiles.
    fn key_column(self, structure: &Structure) -> u32 {
        if structure.has(Operand::Qv) { structure.v_width.next_multiple_of(self.swizzle.columns()) } else { 0 }
    }

    /// The parts of a tile of queries or keys, given the operands that have the values' and the keys' width.
    pub(crate) fn parts(self, structure: &Structure, tile: TileShape, [latent, plain]: [Operand; 2]) -> Vec<Part> {
        let part = |operand, width, offset| Part {
            operand,
            shape: TileShape::holding(tile.rows, width, self.swizzle),
            width,
            offset,
        };
        let latent = structure.has(Operand::Qv).then(|| part(latent, structure.v_width, 0));
        let offset = latent.as_ref().map_or(0, |part| part.shape.bytes() as i32);
        latent.into_iter().chain([part(plain, structure.qk_width, offset)]).collect()
    }

    pub(crate) fn shapes(self, structure: &Structure) -> Shapes {
        let shape = |rows, width| TileShape::holding(rows, width, self.swizzle);
        let depth = self.key_column(structure) + structure.qk_width;
        Shapes {
            q: shape(UNIT_ROWS as u32, depth),
            k: shape(self.block_keys, depth),
            v: shape(self.block_keys, structure.v_width),
            out: shape(
                UNIT_ROWS as u32 / WARPS_PER_GROUP,
                structure.v_width.min(self.staged_panels * self.swizzle.columns()),
            ),
        }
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

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{} tiles, {} stages", self.consumers * UNIT_ROWS as u32, self.block_keys, self.stages)?;
        if self.residents > 1 {
            write!(f, ", {} on a multiprocessor", self.residents)?;
        }
        match self.split {
            Split::Never | Split::Cluster(1) | Split::Workspace(0) => Ok(()),
            Split::Cluster(size) => write!(f, ", keys split over clusters of {size}"),
            Split::Workspace(_) => f.write_str(", long sequences split through the workspace"),
        }
    }
}
