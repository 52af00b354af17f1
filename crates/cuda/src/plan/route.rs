//! Which kernels compute a problem.

use rapt_core::{Error, Pass, Problem, Result};
use rapt_ptx::device::Properties;

use super::{Grid, ampere, backward, decode, deep, forward};
use crate::kernels::ampere::forward::Layout;
use crate::kernels::{Kind, Structure};
use crate::{Decoding, Family, Tiling};

/// The kind of kernel, and its form where there is a choice.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// Only a mask's blocks are mapped.
    Mapping,
    Tiled(Tiling),
    Decoded(Decoding),
    Backward,
    /// Either pass in float32, or the gradients of wide heads.
    Deep,
}

/// A route's main kernels, and the size and number of the entries that they need in the workspace.
type Kernels = (Vec<(Kind, Grid)>, [usize; 2]);

impl Route {
    /// The route of least estimated cost.
    pub fn choose(problem: &Problem, structure: &Structure, device: &Properties) -> Result<Self> {
        Ok(match problem.pass {
            _ if problem.only_maps => Self::Mapping,
            _ if deep::suits(problem) => Self::Deep,
            Pass::Backward => Self::Backward,
            Pass::Forward => match decode::choose(problem, structure, device) {
                Some(decoding) => Self::Decoded(decoding),
                None => Self::Tiled(
                    forward::ranked(problem, structure, device).first().ok_or_else(|| too_wide(structure, device))?.0,
                ),
            },
        })
    }

    /// Refuses a route that a caller chose, if it cannot run.
    pub fn check(self, problem: &Problem, structure: &Structure, device: &Properties) -> Result<Self> {
        let fits = match (self, Family::of(device)?) {
            _ if problem.pass == Pass::Backward || problem.only_maps || deep::suits(problem) => false,
            (Self::Tiled(tiling), Family::Hopper) => tiling.fits(structure),
            (Self::Tiled(tiling), Family::Ampere) => Layout { structure, tiling }.fits(device),
            (Self::Decoded(decoding), _) => decode::fits(decoding, problem, structure, device),
            (Self::Mapping | Self::Backward | Self::Deep, _) => false,
        };
        if fits { Ok(self) } else { Err(Error::Unsupported(format!("{self:?} does not fit this problem"))) }
    }

    /// It leaves in `structure` only the maps and stencils that the kernels read.
    pub fn kernels(self, problem: &Problem, structure: &mut Structure, device: &Properties) -> Result<Kernels> {
        let with_partials = |attention: Vec<(Kind, Grid)>| {
            let bytes = attention[0].1.pieces.bytes;
            (attention, [bytes, 1])
        };
        Ok(match (self, Family::of(device)?) {
            (Self::Mapping, _) => Kernels::default(),
            (Self::Deep, _) => (deep::attention(problem, structure, device)?, deep::ledger(problem)),
            (Self::Decoded(decoding), _) => with_partials(decode::attention(problem, structure, decoding)),
            (Self::Tiled(tiling), Family::Hopper) => {
                structure.has_stencils = forward::has_stencils(problem, structure, tiling, device);
                with_partials(forward::attention(problem, structure, tiling, device))
            }
            (Self::Tiled(tiling), Family::Ampere) => {
                with_partials(ampere::forward::attention(problem, structure, tiling, device))
            }
            (Self::Backward, Family::Hopper) => {
                let attention = backward::attention(problem, structure, device);
                let ledger = backward::ledger(problem, &attention);
                (attention, ledger)
            }
            (Self::Backward, Family::Ampere) => {
                let layout =
                    ampere::backward::layout(problem, structure, device).ok_or_else(|| too_wide(structure, device))?;
                (ampere::backward::attention(problem, structure, layout, device)?, ampere::backward::ledger(problem))
            }
        })
    }
}

fn too_wide(Structure { qk_width, v_width, .. }: &Structure, device: &Properties) -> Error {
    let (name, kibibytes) = (&device.name, device.shared_bytes >> 10);
    Error::Unsupported(format!(
        "q and v have head widths {qk_width} and {v_width}, too wide for the {kibibytes} KiB of shared memory of \
         {name}; widths up to 512 fit, or 576 with the values in the keys"
    ))
}
