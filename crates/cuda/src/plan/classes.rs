//! The few tilings that a structure is ever compiled with. They follow from the registers and shared memory it leaves.

use std::ops::RangeInclusive;

use rapt_core::{Masking, Operand};

use crate::kernels::Structure;
use crate::kernels::hopper::best_swizzle;
use crate::kernels::pages::Paging;
use crate::{Split, Swizzle, Tiling};

/// The shape of a class, before it is fitted to a structure.
struct Family {
    consumers: u32,
    overlap: bool,
    /// The blocks worth having, widest first, each with the width of its narrow form.
    blocks: &'static [(u32, u32)],
    /// The widths of values at which it ever wins.
    widths: RangeInclusive<u32>,
    /// The registers that a consumer needs beside its matrices, if it is not to spill.
    spare: i32,
    residents: u32,
    split: Split,
    /// Whether it is for narrow bands, in which the maxima of most blocks move.
    is_banded: bool,
    tables: Tables,
}

/// Whether a dense mask or bias passes through shared memory, which rules out packing heads.
#[derive(Clone, Copy, PartialEq)]
enum Tables {
    Direct,
    Staged,
    StagedIfPossible,
}

const LONE: Family = Family {
    consumers: 1,
    overlap: true,
    widths: 1..=256,
    spare: 48,
    blocks: &[(128, 64), (64, 0), (32, 0), (16, 0)],
    residents: 1,
    split: Split::Never,
    is_banded: false,
    tables: Tables::StagedIfPossible,
};
const HALF_SIZE: Family = Family { residents: 2, blocks: &[(64, 0)], ..LONE };
const PAIR: Family = Family { consumers: 2, widths: 1..=128, blocks: &[(128, 64), (64, 16)], ..LONE };
const ANY_PAIR: Family = Family { widths: 1..=256, blocks: &[(128, 64), (64, 16), (32, 0)], ..PAIR };
const TRIO: Family =
    Family { consumers: 3, overlap: false, widths: 49..=128, spare: 32, blocks: &[(128, 64), (64, 0)], ..LONE };
const QUARTET: Family = Family { consumers: 4, overlap: false, widths: 1..=72, spare: 28, blocks: &[(64, 0)], ..LONE };
/// Streams of a single unit share nothing, so several CTAs hide each other's waits instead.
const CROWD: Family = Family { consumers: 1, residents: 4, widths: 1..=32, ..QUARTET };
const BANDED: Family = Family { is_banded: true, ..QUARTET };
/// Two warpgroups share one unit's columns.
const WIDE: Family = Family { overlap: false, widths: 257..=512, blocks: &[(64, 0), (32, 0), (16, 0)], ..LONE };

const IN_CLUSTERS: Split = Split::Cluster(1);
const IN_WORKSPACE: Split = Split::Workspace(0);

/// More consumers hide each other's softmax and share each load; fewer have wider blocks and make more tiles.
const FAMILIES: [Family; 21] = [
    QUARTET,
    Family { widths: 1..=96, blocks: &[(64, 32), (48, 16)], ..QUARTET },
    TRIO,
    PAIR,
    Family { widths: 97..=256, blocks: &[(64, 16), (32, 0)], ..PAIR },
    LONE,
    CROWD,
    Family { residents: 3, widths: 33..=96, ..CROWD },
    BANDED,
    Family { consumers: 3, widths: 73..=128, spare: 32, ..BANDED },
    Family { consumers: 2, widths: 129..=256, spare: 48, ..BANDED },
    Family { split: IN_CLUSTERS, tables: Tables::Direct, ..HALF_SIZE },
    Family { split: IN_CLUSTERS, tables: Tables::Direct, ..LONE },
    Family { split: IN_CLUSTERS, tables: Tables::Direct, blocks: &[(64, 0)], ..LONE },
    Family { split: IN_CLUSTERS, tables: Tables::Staged, blocks: &[(64, 0)], ..LONE },
    Family { split: IN_CLUSTERS, tables: Tables::Direct, ..WIDE },
    Family { split: IN_WORKSPACE, ..HALF_SIZE },
    Family { split: IN_WORKSPACE, ..LONE },
    Family { split: IN_WORKSPACE, ..ANY_PAIR },
    Family { split: IN_WORKSPACE, ..TRIO },
    Family { split: IN_WORKSPACE, ..WIDE },
];

/// The widest block under batch invariance: one that every family has.
const INVARIANT_KEYS: u32 = 64;

/// The classes of `structure`; there is always one.
pub fn of(structure: &Structure) -> Vec<Tiling> {
    if !structure.batch_invariant {
        return fitted(structure, 1..=u32::MAX);
    }
    // The block decides a row's bits, so it must not depend on where keys are stored, nor on whether masks are mapped.
    let maps = Vec::from_iter(structure.mask.as_ref().map(|_| Masking::Function));
    let demanding = Structure { paging: Some(Paging::Rows), maps, ..structure.clone() };
    let block = fitted(&demanding, 1..=INVARIANT_KEYS).iter().map(|class| class.block_keys).max().unwrap_or(0);
    fitted(structure, block..=block)
}

fn fitted(structure: &Structure, blocks: RangeInclusive<u32>) -> Vec<Tiling> {
    let families = FAMILIES.iter().filter(|family| {
        family.widths.contains(&structure.v_width) && (!family.is_banded || structure.has_first_key())
    });
    let mut classes: Vec<_> = families.filter_map(|family| family.fit(structure, &blocks)).collect();
    classes.dedup();
    classes
}

impl Family {
    /// The family's widest block that fits, with as much buffering as shared memory then allows. Tables are read
    /// straight from global memory only if no block leaves room for them.
    fn fit(&self, structure: &Structure, allowed: &RangeInclusive<u32>) -> Option<Tiling> {
        let blocks = self.blocks.iter().filter(|(keys, _)| allowed.contains(keys));
        let direct = blocks.flat_map(|&block| self.bufferings(structure, block));
        // The maps leave few tiles of a mask to be loaded.
        let most = if structure.has(Operand::Bias) || structure.maps.is_empty() { 4 } else { 2 };
        let staged = direct.clone().map(|tiling| Tiling { table_stages: tiling.stages.min(most), ..tiling });
        let staged = staged.filter(|_| self.tables != Tables::Direct);
        staged.chain(direct.filter(|_| self.tables != Tables::Staged)).find(|tiling| {
            // An entry that is on its way holds a register, and its address may hold another.
            let loads = 2 * tiling.direct_entries(structure).min(tiling.block_keys as i32 / 2);
            let has_extra_work = structure.has_dropout || structure.has_lookups();
            let extra = match tiling.block_keys {
                65.. if has_extra_work => 16,
                _ if structure.has_lookups() && structure.mask.is_some() => 8,
                _ => 0,
            };
            // A pair can do without what its producer takes for tables and maps.
            let lent = if tiling.consumers == 2 && tiling.has_busy_producer(structure) { 8 } else { 0 };
            tiling.fits(structure) && tiling.spare_registers(structure) + lent >= self.spare + loads + extra
        })
    }

    /// Best first. A second slot for queries is worth more than a third for keys, unless blocks are narrow or a lone
    /// consumer is decoding.
    fn bufferings(
        &self,
        structure: &Structure,
        (block_keys, narrow_keys): (u32, u32),
    ) -> impl Iterator<Item = Tiling> + Clone {
        // A lone tile waits for its copies, and wide panels take the fewest.
        let is_hurried = self.split == IN_CLUSTERS && (33..=128).contains(&structure.qk_width.max(structure.v_width));
        let swizzle = if is_hurried { Swizzle::B128 } else { best_swizzle(structure) };
        let enough = if block_keys >= 96 { 2 } else { 3 };
        let whole = structure.v_width;
        let two_slots = [(4, 2, whole), (3, 2, whole), (enough, 2, whole), (enough, 2, 64)];
        let one_slot = [(4, 1, whole), (3, 1, whole), (2, 1, whole), (2, 1, 128), (2, 1, 64), (2, 1, 0)];
        // With wide values, staging the output gains more than a third stage.
        let without_staging = Vec::from_iter((whole <= 128).then_some((3, 1, 0)));
        let choices = match self.split {
            Split::Never if self.residents > 1 => vec![(3, 2, whole), (2, 2, whole), (2, 1, whole)],
            // Units start at different blocks, so a tile is best held whole.
            _ if self.is_banded => [&[8, 7, 6, 5].map(|stages| (stages, 2, whole))[..], &two_slots, &one_slot].concat(),
            _ if self.split == IN_CLUSTERS || self.residents > 1 => {
                [&one_slot[..2], &without_staging, &one_slot[2..]].concat()
            }
            Split::Workspace(_) if self.consumers == 1 => [&two_slots[..2], &one_slot].concat(),
            _ => [&two_slots[..], &one_slot].concat(),
        };
        let can_stage = u32::from(structure.can_stage_out() && *self.widths.end() <= 256);
        // Under ALiBi, scores rise all the way to the diagonal.
        let is_eager = self.is_banded || self.residents > 2 || structure.has(Operand::AlibiSlopes);
        choices.into_iter().map(move |(stages, q_slots, staged_columns)| {
            let tiling = Tiling {
                consumers: self.consumers,
                block_keys,
                narrow_keys,
                stages,
                q_slots,
                table_stages: 0,
                is_eager,
                takes_turns: self.consumers > 1,
                overlap: self.overlap && !is_eager,
                staged_panels: can_stage * staged_columns.min(whole).div_ceil(swizzle.columns()),
                swizzle,
                residents: self.residents,
                split: self.split,
                most_packing: Tiling::ANY_PACKING,
            };
            if tiling.is_serial(structure) { Tiling { takes_turns: false, overlap: false, ..tiling } } else { tiling }
        })
    }
}

#[cfg(test)]
mod tests {
    use rapt_core::{DType, Functions, Operand, Operands, Options, Problem, TensorSpec};
    use rapt_ptx::ir::Half;

    use crate::kernels::Structure;
    use crate::kernels::pages::Paging;
    use crate::plan::sweeps;

    #[test]
    fn the_most_demanding_options_fit_at_every_pair_of_widths() {
        use Operand::*;
        for (width, v_width) in (1..=32).flat_map(|a| (1..=32).map(move |b| (8 * a, 8 * b))) {
            let spec =
                |operand, dtype, shape: &[usize]| (operand, TensorSpec::contiguous(operand, dtype, shape).unwrap());
            let widths = [Q, K, DQ, DK].map(|x| (x, width)).into_iter().chain([V, Out, DOut, DV].map(|x| (x, v_width)));
            let others = [spec(Bias, DType::F32, &[1]), spec(Seed, DType::I64, &[1]), spec(Lse, DType::F32, &[1; 3])];
            let specs: Operands<_> =
                widths.map(|(x, width)| spec(x, DType::F16, &[1, 1, 1, width])).chain(others).collect();
            let problem = Problem::new(&Options { dropout: 0.5, ..Options::default() }, &specs).unwrap();
            let structure = Structure::of(&problem, Half::F16);
            assert!((1..=14).contains(&super::of(&structure).len()), "{width}, {v_width}");
            let maps = vec![rapt_core::Masking::Tensor];
            for (subset, score) in (1..16).flat_map(|subset| [(subset, None), (subset, structure.score.clone())]) {
                let wanted = [DQ, DK, DV, DBias].into_iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1);
                let dtypes = wanted.map(|(_, gradient)| (gradient, DType::F16)).collect();
                let sweeps = sweeps::of(
                    &Structure { dtypes, score, maps: maps.clone(), ..structure.clone() },
                    sweeps::Manner::default(),
                );
                assert!((1..=2).contains(&sweeps.len()), "{width}, {v_width}, gradients {subset:04b}");
            }
        }
    }

    #[test]
    fn maps_leave_the_invariant_block_as_it_is() {
        use Operand::*;
        let spec = |operand, dtype, shape: &[usize]| (operand, TensorSpec::contiguous(operand, dtype, shape).unwrap());
        let mut functions = Functions::default();
        functions.set_mask_mod(|at| at.key.le(at.query));
        for (width, v_width) in (1..=9).flat_map(|a| (1..=8).map(move |b| (64 * a, 64 * b))) {
            let widths = [(Q, width), (K, width), (V, v_width), (Out, v_width)];
            let specs = widths.map(|(x, width)| spec(x, DType::F16, &[1, 999, 1, width])).into_iter().collect();
            let options = Options { batch_invariant: true, ..Options::default() };
            let mapped = Structure::of(&Problem::with_functions(&options, &functions, &specs).unwrap(), Half::F16);
            for mapped in [Structure { v_in_k: v_width <= width, ..mapped.clone() }, mapped] {
                let unmapped = Structure { maps: Vec::new(), ..mapped.clone() };
                assert_eq!(super::of(&mapped)[0].block_keys, super::of(&unmapped)[0].block_keys, "{width}, {v_width}");
            }
        }
    }

    #[test]
    fn forward_has_a_class_that_needs_no_clusters_for_the_widest_heads() {
        use Operand::*;
        let spec = |operand, shape: &[usize]| (operand, TensorSpec::contiguous(operand, DType::F16, shape).unwrap());
        for (width, v_width) in (1..=18).flat_map(|a| (1..=16).map(move |b| (32 * a, 32 * b))) {
            let widths = [(Q, width), (K, width), (V, v_width), (Out, v_width)];
            let specs = widths.map(|(x, width)| spec(x, &[1, 1, 1, width])).into_iter().chain([spec(Bias, &[1])]);
            let plain = Structure::of(&Problem::new(&Options::default(), &specs.collect()).unwrap(), Half::F16);
            for (batch_invariant, paging) in [(false, Some(Paging::Rows)), (true, Some(Paging::Runs)), (true, None)] {
                let classes = super::of(&Structure { has_dropout: true, batch_invariant, paging, ..plain.clone() });
                assert!(classes.iter().any(|class| class.split != super::IN_CLUSTERS), "{width}, {v_width}");
            }
        }
    }
}
