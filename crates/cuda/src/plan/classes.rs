//! The few tilings that a structure is ever compiled with. They follow from the registers and shared memory it leaves.

use std::ops::RangeInclusive;

use crate::Tiling;
use crate::kernels::Structure;
use crate::kernels::hopper::best_swizzle;

/// The shape of a class, before it is fitted to a structure.
struct Family {
    consumers: u32,
    overlap: bool,
    /// The blocks worth having, widest first, each with the width of its narrow form.
    blocks: &'static [(u32, u32)],
    /// The widths of values at which it ever wins.
    widths: RangeInclusive<u32>,
    /// What a consumer needs beside its matrices, if it is not to spill.
    working_registers: i32,
}

/// More consumers hide each other's softmax and share each load; fewer have wider blocks and make more tiles.
const FAMILIES: [Family; 5] = [
    Family { consumers: 4, overlap: false, blocks: &[(64, 32), (48, 16)], widths: 1..=96, working_registers: 28 },
    Family { consumers: 3, overlap: false, blocks: &[(128, 64), (64, 0)], widths: 49..=128, working_registers: 32 },
    Family { consumers: 2, overlap: true, blocks: &[(128, 64)], widths: 1..=128, working_registers: 48 },
    Family { consumers: 2, overlap: true, blocks: &[(64, 16), (32, 0)], widths: 1..=256, working_registers: 48 },
    Family {
        consumers: 1,
        overlap: true,
        blocks: &[(128, 64), (64, 0), (32, 0)],
        widths: 1..=256,
        working_registers: 48,
    },
];

/// The classes of `structure`; there is always one.
pub fn of(structure: &Structure) -> Vec<Tiling> {
    FAMILIES
        .iter()
        .filter(|family| family.widths.contains(&structure.v_width))
        .filter_map(|family| family.fit(structure))
        .collect()
}

impl Family {
    /// The family's widest block that fits, with as much buffering as shared memory then allows.
    fn fit(&self, structure: &Structure) -> Option<Tiling> {
        let mut tilings = self.blocks.iter().flat_map(|&block| self.bufferings(structure, block));
        tilings.find(|tiling| {
            // A score expression's loads are all in flight at once.
            let loads = structure.score.as_ref().map_or(0, |_| tiling.block_keys as i32);
            let draws = if structure.has_dropout { 16 } else { 0 };
            tiling.fits(structure) && tiling.spare_registers(structure) >= self.working_registers + loads + draws
        })
    }

    /// Best first. A second slot for queries is worth more than a third for keys, unless blocks are narrow.
    fn bufferings(&self, structure: &Structure, (block_keys, narrow_keys): (u32, u32)) -> impl Iterator<Item = Tiling> {
        let swizzle = best_swizzle(structure);
        let enough = if block_keys >= 96 { 2 } else { 3 };
        let whole = structure.v_width;
        let choices = [
            (4, 2, whole),
            (3, 2, whole),
            (enough, 2, whole),
            (enough, 2, 64),
            (4, 1, whole),
            (3, 1, whole),
            (2, 1, whole),
            (2, 1, 128),
            (2, 1, 64),
            (2, 1, 0),
        ];
        let can_stage = u32::from(structure.can_stage_out());
        choices.into_iter().map(move |(stages, q_slots, staged_columns)| Tiling {
            consumers: self.consumers,
            block_keys,
            narrow_keys,
            stages,
            q_slots,
            takes_turns: self.consumers > 1,
            overlap: self.overlap,
            staged_panels: can_stage * staged_columns.min(whole).div_ceil(swizzle as u32 / 2),

            swizzle,
        })
    }
}
