//! Functions that generate kernels, and the parts that they share.

pub mod addressing;
pub mod ampere;
pub mod bias_gradient;
mod clear;
pub mod combine;
pub mod decode;
pub mod deep;
mod delivery;
mod dropout;
pub mod faults;
pub mod hopper;
pub mod ledger;
pub mod lengths;
pub mod pages;
pub mod partial;
pub mod repack;
mod results;
pub mod schedule;
mod scores;
pub mod segments;
mod sink_gradient;
mod sinks;
mod softmax;
pub mod sparsity;
mod summary;
pub mod tables;
pub mod tally;
pub mod tiling;
pub mod zero;

use std::sync::Arc;

use rapt_core::{
    Addresses, Band, DType, Masking, Operand, Operands, Pass, Problem, ScoreProgram, Sequences, Storage, View,
    Visibility,
};
use rapt_ptx::Program;
use rapt_ptx::ir::Half;

pub use addressing::is_tileable;

use crate::plan::{Grid, Plan};
use hopper::{backward, forward};
use pages::Paging;
use tally::Tally;

/// Names a kernel: equal kinds generate equal code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Zeroes the tile counters.
    Clear,
    /// Copies an operand into the workspace, or out of it.
    Repack(repack::Repack),
    Forward(Structure, tiling::Tiling),
    /// Adds up the partials of a forward kernel whose tiles have this many units.
    Combine(Structure, u32),
    Decode(Structure, decode::Decoding),
    /// Adds up the partials of a decoding kernel's runs.
    CombineRuns(Structure),
    /// Makes the map of a mask's blocks.
    Survey(Structure, Masking),
    /// Makes the stencils of `mask_mod`, from its map.
    Stencils(Structure),
    /// Zeroes the gradients of slots in no sequence.
    Zero(Structure),
    /// Prepares the ledger for the backward pass.
    Summary(Structure),
    /// Adds up the gradient of the sinks, from the ledger.
    SinkGradient(Structure),
    /// Turns the sums of a broadcast bias's gradient into that gradient.
    Fold(Structure),
    /// One of the backward pass's sweeps, and its index among them.
    Backward(Structure, backward::Sweep, usize),
    /// Splits float32 inputs into float16 terms.
    Split(Vec<deep::split::Split>),
    /// A sweep over deep rows, and its index among them.
    Deep(Structure, deep::Sweep, usize),
    AmpereForward(Structure, tiling::Tiling),
    AmpereBackward(Structure, ampere::backward::Layout),
    /// Turns the sums that it leaves in the ledger into dQ.
    Round(Structure),
}

impl Kind {
    /// Generates the kernel.
    pub fn generate(&self) -> Program<Call> {
        match self {
            Self::Clear => clear::generate(),
            Self::Repack(copy) => repack::generate(*copy),
            Self::Forward(structure, tiling) => forward::generate(structure, *tiling),
            Self::Combine(structure, units) => combine::generate(structure, *units),
            Self::Decode(structure, decoding) => decode::generate(structure, *decoding),
            Self::CombineRuns(structure) => combine::generate_for_runs(structure),
            Self::Survey(structure, masking) => sparsity::survey::generate(structure, *masking),
            Self::Stencils(structure) => sparsity::stencils::generate(structure),
            Self::Zero(structure) => zero::generate(structure),
            Self::Summary(structure) => ledger::generate(structure),
            Self::SinkGradient(structure) => sink_gradient::generate(structure),
            Self::Fold(structure) => bias_gradient::generate(structure),
            Self::Backward(structure, sweep, index) => backward::generate(structure, *sweep, *index),
            Self::Split(splits) => deep::split::generate(splits),
            Self::Deep(structure, sweep, index) => deep::generate(structure, sweep, *index),
            Self::AmpereForward(structure, tiling) => ampere::forward::generate(structure, *tiling),
            Self::AmpereBackward(structure, layout) => ampere::backward::generate(structure, *layout),
            Self::Round(structure) => ampere::backward::generate_rounding(structure),
        }
    }
}

/// What a kernel's code depends on. Sizes, strides and the scale are launch arguments instead.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Structure {
    /// The type of q, k and v or, if they are float32, of their terms.
    pub half: Half,
    /// The type of each operand that the call has.
    pub dtypes: Operands<DType>,
    pub qk_width: u32,
    pub v_width: u32,
    pub queries: Sequences,
    pub keys: Sequences,
    pub visibility: Visibility,
    /// Which limits the band has.
    pub band: Band<()>,
    /// What happens to a score, masks aside. Absent when the softmax can apply the scale itself, and that is all.
    pub score: Option<ScoreProgram>,
    /// The truth of the mask and `mask_mod` together.
    pub mask: Option<ScoreProgram>,
    /// That of `mask_mod` alone.
    pub mask_mod: Option<ScoreProgram>,
    /// The masks that have a map of their blocks. A plan whose kernels read none may clear it.
    pub maps: Vec<Masking>,
    /// Whether `mask_mod` has stencils. A plan whose kernel reads them may set it.
    pub has_stencils: bool,
    pub has_dropout: bool,
    /// Whether the gradient of the bias is wanted, and several scores share an entry.
    pub broadcasts_bias: bool,
    /// How that gradient is summed, and how those of the tables that functions read are.
    pub bias_tally: Tally,
    pub table_tally: Tally,
    /// How the mask and the bias can reach shared memory; absent for one that cannot.
    pub table_routes: Operands<tables::Route>,
    /// Whether the output's rows are contiguous and aligned.
    pub tileable_out: bool,
    /// The inputs that are copied 8 or 4 bytes at a time, because their rows are aligned no better.
    pub narrow_pieces: Operands<u32>,
    pub paging: Option<Paging>,
    /// Whether the values are the keys' first columns, and are loaded only as those.
    pub v_in_k: bool,
    pub batch_invariant: bool,
}

impl Structure {
    /// The structure of a problem whose inputs are of type `half`.
    pub fn of(problem: &Problem, half: Half) -> Self {
        let is_forward = problem.pass == Pass::Forward;
        let has_diagonal = problem.visibility.causal || problem.band != Band::default();
        let broadcasts_bias = bias_gradient::broadcast_axes(problem).contains(&true);
        let tally = |is_used: bool| if is_used && problem.deterministic { Tally::Exact } else { Tally::Float };
        let is_in_runs = problem.keys.skipped.is_none() && problem.capacity(Operand::K).page.is_multiple_of(8);
        Self {
            half,
            dtypes: problem.views.map(|_, view| view.dtype),
            qk_width: problem.qk_width() as u32,
            v_width: problem.v_width() as u32,
            queries: problem.queries,
            keys: problem.keys,
            visibility: if has_diagonal { problem.visibility } else { Visibility::default() },
            band: problem.band.map(|_| ()),
            score: (!problem.folds_scale()).then(|| problem.score.unmasked()),
            mask: problem.score.mask(),
            mask_mod: problem.score.mask_mod(),
            maps: sparsity::worth_mapping(problem),
            has_stencils: false,
            has_dropout: problem.dropout.is_some(),
            broadcasts_bias,
            bias_tally: tally(broadcasts_bias),
            table_tally: tally(
                Operand::TABLES.into_iter().filter_map(Operand::gradient).any(|table| problem.has(table)),
            ),
            table_routes: tables::Route::all(problem),
            tileable_out: is_tileable(&problem.views[Operand::Out]),
            narrow_pieces: Operands::default(),
            paging: problem.keys.paged.then_some(if is_in_runs { Paging::Runs } else { Paging::Rows }),
            v_in_k: is_forward && problem.v_in_k && !problem.has(Operand::Qv) && problem.dtype() != DType::F32,
            batch_invariant: is_forward && problem.batch_invariant,
        }
    }

    /// Whether the call has this operand.
    pub fn has(&self, operand: Operand) -> bool {
        self.dtypes.get(operand).is_some()
    }

    /// Whether the host knows which blocks each tile has.
    pub fn has_known_tiles(&self) -> bool {
        self.is_dense() && self.maps.is_empty()
    }

    /// Whether the keys that a query sees depend on its position.
    pub fn has_diagonal(&self) -> bool {
        self.visibility.causal || self.band != Band::default()
    }

    /// Whether q, k and v are float32.
    pub fn is_single(&self) -> bool {
        self.dtypes[Operand::Q] == DType::F32
    }

    /// Whether the gradient of the bias, or of a table that a function reads, is wanted.
    pub fn has_table_gradients(&self) -> bool {
        Operand::TABLES
            .into_iter()
            .chain([Operand::Bias])
            .filter_map(Operand::gradient)
            .any(|gradient| self.has(gradient))
    }

    /// Whether a query may miss its sequence's first keys.
    pub fn has_first_key(&self) -> bool {
        self.band.left.or(self.band.chunk).is_some()
    }

    /// Whether the score expression reads a function's table.
    pub fn has_lookups(&self) -> bool {
        self.score.iter().any(|score| score.lookups().next().is_some())
    }

    /// Whether a block's scores go through an expression or a mask.
    pub fn modifies_scores(&self) -> bool {
        self.score.is_some() || self.mask.is_some()
    }

    /// Whether a gradient is wanted that comes from those of the scores.
    pub fn wants_score_gradients(&self) -> bool {
        let is_wanted = |&operand: &Operand| self.has(operand) && !matches!(operand, Operand::DV | Operand::DSinks);
        Pass::Backward.outputs().iter().any(is_wanted)
    }

    /// Whether any CTA may have a share of an element of this gradient, so that all add to it in memory.
    pub fn is_summed_in_memory(&self, operand: Operand) -> bool {
        operand.primal().is_some_and(|primal| Operand::TABLES.contains(&primal))
            || operand == Operand::DBias && self.broadcasts_bias
            || matches!(operand, Operand::DK | Operand::DV) && self.keys.storage == Storage::Pooled
    }

    /// What each element of such a gradient is.
    pub fn tally(&self, operand: Operand) -> Tally {
        match operand.primal() {
            Some(Operand::Bias) => self.bias_tally,
            Some(table) if Operand::TABLES.contains(&table) => self.table_tally,
            _ => Tally::Float,
        }
    }

    /// The type in which the attention kernels read or write an operand that may have a copy in the workspace.
    pub fn working_dtype(&self, operand: Operand) -> DType {
        match operand {
            _ if self.is_summed_in_memory(operand) => DType::F32,
            Operand::DOut => self.dtypes[Operand::Q],
            Operand::Bias if self.dtypes[operand] == DType::F64 && self.table_routes.get(operand).is_some() => {
                DType::F32
            }
            _ => self.dtypes[operand],
        }
    }

    /// Whether the host knows every length.
    pub fn is_dense(&self) -> bool {
        self.queries.is_dense() && self.keys.is_dense()
    }

    /// Whether a block's values are needed for its scores or are part of its keys, so that the two share a buffer.
    pub fn is_latent(&self) -> bool {
        self.v_in_k || self.has(Operand::Qv)
    }

    /// Whether the copy engine can write the output.
    pub fn can_stage_out(&self) -> bool {
        self.tileable_out && self.dtypes[Operand::Out] != DType::F32 && self.v_width.is_multiple_of(8)
    }
}

/// One run of a plan: what kernels compute their arguments from.
pub struct Call {
    pub plan: Arc<Plan>,
    pub addresses: Addresses,
    pub workspace: u64,
}

impl Call {
    fn problem(&self) -> &Problem {
        &self.plan.problem
    }

    /// The address and layout of an operand as the caller gave it.
    fn given(&self, operand: Operand) -> (u64, View) {
        (self.addresses[operand], self.problem().views[operand])
    }

    /// The address and layout of an operand as attention reads it: its copy in the workspace, if it has one.
    fn tensor(&self, operand: Operand) -> (u64, View) {
        match self.plan.workspace.copies.get(operand) {
            Some(&(offset, view)) => (self.workspace + offset as u64, view),
            None => self.given(operand),
        }
    }

    /// The grid of the `index`th attention kernel.
    fn grid(&self, index: usize) -> &Grid {
        &self.plan.attention[index].1
    }

    /// The address of its tile counter, or zero if there is none.
    fn counter(&self, index: usize) -> u64 {
        if self.plan.workspace.has_counters { self.workspace + 4 * index as u64 } else { 0 }
    }
}
