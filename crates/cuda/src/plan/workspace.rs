//! What a call keeps in its scratch memory.

use rapt_core::{Error, Operand, Operands, Problem, Result, View};

use crate::kernels::deep::split;
use crate::kernels::tables::Route;
use crate::kernels::tally::Tally;
use crate::kernels::{Structure, bias_gradient, is_tileable, sparsity};

const ALIGNMENT: usize = 256;

/// Tile counters, if any; copies of the tensors that the copy engine cannot reach; and the ledger, which holds forward's partials or backward's sums.
#[derive(Default)]
pub struct Workspace {
    pub has_counters: bool,
    /// Each copy's offset and layout.
    pub copies: Operands<(usize, View)>,
    /// The offsets of the maps of the mask and of `mask_mod`.
    pub maps: [Option<usize>; 2],
    /// Those of the terms and the magnitudes of each float32 input.
    pub splits: Operands<[(usize, View); 2]>,
    /// That of the stencils of `mask_mod`.
    pub stencils: usize,
    /// The ledger's offset.
    pub ledger: usize,
    pub entry_bytes: usize,
    pub bytes: usize,
}

/// The rows of a tensor, counting an axis that only repeats as one.
pub fn distinct_rows(view: &View) -> usize {
    (0..3).filter(|&axis| view.strides[axis] != 0).fold(1, |rows, axis| rows.saturating_mul(view.shape[axis]))
}

impl Workspace {
    /// The ledger is given by the size of its entries, and their number.
    pub fn new(
        problem: &Problem,
        structure: &Structure,
        has_counters: bool,
        [entry_bytes, entries]: [usize; 2],
    ) -> Result<Self> {
        let mut workspace = Self { has_counters, bytes: ALIGNMENT * usize::from(has_counters), ..Self::default() };
        for operand in [
            Operand::Q,
            Operand::Qv,
            Operand::K,
            Operand::V,
            Operand::DOut,
            Operand::DQ,
            Operand::DK,
            Operand::DV,
            Operand::DTable0,
            Operand::DTable1,
            Operand::DTable2,
            Operand::DTable3,
            Operand::DTable4,
            Operand::DTable5,
            Operand::DTable6,
            Operand::DTable7,
        ] {
            let Some(view) = problem.views.get(operand).filter(|_| !(operand == Operand::V && structure.v_in_k)) else {
                continue;
            };
            // Splitting reads any strides. Only the summary reads dO as it is.
            if operand != Operand::DOut && split::operands(structure).any(|split| split == operand) {
                continue;
            }
            let dtype = structure.working_dtype(operand);
            // Gradients are written in whole vectors.
            let overhangs = problem.pass.outputs().contains(&operand) && !view.shape[3].is_multiple_of(8);
            let is_reachable = is_tileable(view) || structure.narrow_pieces.get(operand).is_some();
            let tally = structure.tally(operand);
            if (!is_reachable || view.dtype != dtype || overhangs || tally == Tally::Exact) && !view.shape.contains(&0)
            {
                workspace.add_copy(operand, &View { dtype, ..*view }, tally)?;
            }
        }
        for (operand, _) in structure.table_routes.iter().filter(|(_, route)| **route == Route::Tensor) {
            let (view, dtype) = (&problem.views[operand], structure.working_dtype(operand));
            if !is_tileable(view) || view.dtype != dtype {
                workspace.add_copy(operand, &View { dtype, ..*view }, structure.tally(operand))?;
            }
        }
        for &masking in structure.maps.iter().filter(|&&masking| !sparsity::is_given(structure, masking)) {
            let words: usize = problem.block_map(masking).unwrap_or_default().shape().iter().product();
            workspace.maps[masking as usize] = Some(workspace.bytes);
            workspace.bytes += (4 * words).next_multiple_of(ALIGNMENT);
        }
        split::operands(structure).try_for_each(|operand| workspace.add_split(operand, &problem.views[operand]))?;
        workspace.stencils = workspace.bytes;
        if structure.has_stencils {
            workspace.bytes += sparsity::stencils::size(problem).0;
        }
        (workspace.ledger, workspace.entry_bytes) = (workspace.bytes, entry_bytes);
        workspace.bytes += entries * entry_bytes;
        Ok(workspace)
    }

    fn add_split(&mut self, operand: Operand, view: &View) -> Result<()> {
        let rows = view.shape[..3].iter().map(|&size| size as u128).product::<u128>();
        // Each head becomes two.
        if 2 * rows > Problem::MAX_AXIS as u128 {
            return Err(Error::Unsupported(format!(
                "{operand} has {rows} float32 rows; on a GPU it may have at most 2^29"
            )));
        }
        let parts = split::layouts(view).map(|part| {
            let offset = self.bytes;
            self.bytes += (part.shape[0] * part.strides[0] as usize * part.dtype.bytes()).next_multiple_of(ALIGNMENT);
            (offset, part)
        });
        self.splits.set(operand, parts);
        Ok(())
    }

    /// Makes room for the sums of a broadcast bias's gradient, which stand in for it as a copy would.
    pub fn add_bias_sums(&mut self, problem: &Problem, tally: Tally, parts: usize) -> Result<()> {
        let sums = bias_gradient::sums(problem, parts);
        if sums.shape.contains(&0) { Ok(()) } else { self.add_copy(Operand::DBias, &sums, tally) }
    }

    fn add_copy(&mut self, operand: Operand, view: &View, tally: Tally) -> Result<()> {
        let rows = distinct_rows(view);
        if rows.max(view.shape[3] * tally.words()) > Problem::MAX_AXIS {
            let name = operand.name();
            return Err(Error::Unsupported(format!(
                "{name} needs a copy with {rows} rows of {} elements; on a GPU either may be at most 2^30",
                view.shape[3] * tally.words()
            )));
        }
        let (mut strides, mut elements) = (
            [0, 0, 0, tally.words() as isize],
            view.shape[3].next_multiple_of(8.max(16 / view.dtype.bytes())) * tally.words(),
        );

        for axis in (0..3).rev().filter(|&axis| view.strides[axis] != 0) {
            strides[axis] = elements as isize;
            elements *= view.shape[axis];
        }
        self.copies.set(operand, (self.bytes, View { strides, aligned: true, ..*view }));
        self.bytes += (elements * view.dtype.bytes()).next_multiple_of(ALIGNMENT);
        Ok(())
    }
}
