//! The few tilings that a structure is ever compiled with. They follow from the registers and shared memory it leaves.

use crate::Tiling;
use crate::kernels::Structure;
use crate::kernels::hopper::best_swizzle;

/// The shape of a class, before it is fitted to a structure.
struct Family {
    consumers: u32,
    overlap: bool,
    /// The blocks worth having, widest first.
    block_keys: &'static [u32],
    /// What a consumer needs beside its matrices, if it is not to spill.
    working_registers: i32,
}

/// More consumers hide each other's softmax and share each load; fewer have wider blocks and make more tiles.
const FAMILIES: [Family; 5] = [
    Family { consumers: 4, overlap: false, block_keys: &[96, 64, 48], working_registers: 28 },
    Family { consumers: 3, overlap: false, block_keys: &[128, 96, 80, 64], working_registers: 32 },
    Family { consumers: 2, overlap: true, block_keys: &[128, 96, 64], working_registers: 48 },
    Family { consumers: 2, overlap: false, block_keys: &[80, 64, 32], working_registers: 48 },
    Family { consumers: 1, overlap: true, block_keys: &[128, 96, 64, 32], working_registers: 48 },
];

/// The classes of `structure`; there is always one.
pub fn of(structure: &Structure) -> Vec<Tiling> {
    FAMILIES.iter().filter_map(|family| family.fit(structure)).collect()
}

impl Family {
    /// The family's widest block that fits, with as much buffering as shared memory then allows.
    fn fit(&self, structure: &Structure) -> Option<Tiling> {
        let mut tilings = self.block_keys.iter().flat_map(|&block_keys| self.bufferings(structure, block_keys));
        tilings.find(|tiling| {
            // A score expression's loads are all in flight at once.
            let loads = structure.score.as_ref().map_or(0, |_| tiling.block_keys as i32);
            let draws = if structure.has_dropout { 16 } else { 0 };
            tiling.fits(structure) && tiling.spare_registers(structure) >= self.working_registers + loads + draws
        })
    }

    /// Best first. A second slot for queries is worth more than a third for keys, unless blocks are narrow.
    fn bufferings(&self, structure: &Structure, block_keys: u32) -> impl Iterator<Item = Tiling> {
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
            narrow_keys: if block_keys == 64 { 0 } else { (block_keys / 2).next_multiple_of(16) % block_keys },
            stages,
            q_slots,
            takes_turns: self.consumers > 1,
            overlap: self.overlap,
            staged_panels: can_stage * staged_columns.min(whole).div_ceil(swizzle as u32 / 2),

            swizzle,
        })
    }
}
