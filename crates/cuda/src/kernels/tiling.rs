//! The choices that shape a forward kernel of either family.

use std::fmt;
use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::TileShape;
use rapt_ptx::device::Swizzle;

use super::Structure;
use super::schedule::{Division, Split, UNIT_ROWS};

/// The most columns that one warp can sum.
pub const MOST_COLUMNS: u32 = 256;

/// How a forward kernel divides its work.
///
/// Without `wgmma`, only the units, the block, the stages, the swizzle, the residents, the split and the packing count.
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

    /// The output columns of each of a unit's warpgroups.
    pub(crate) fn columns(self, structure: &Structure) -> Vec<Range<u32>> {
        let all = structure.v_width.next_multiple_of(8);
        let each = all.div_ceil(all.div_ceil(MOST_COLUMNS)).next_multiple_of(self.swizzle.columns());
        (0..all).step_by(each as usize).map(|first| first..all.min(first + each)).collect()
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

    /// The tiles of a unit's queries, and of a block's keys and values. With `qv`, queries and keys are the two pieces
    /// side by side, values first.
    pub(crate) fn inputs(self, structure: &Structure) -> [TileShape; 3] {
        let depth = self.key_column(structure) + structure.qk_width;
        [(UNIT_ROWS as u32, depth), (self.block_keys, depth), (self.block_keys, structure.v_width)]
            .map(|(rows, width)| TileShape::holding(rows, width, self.swizzle))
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
