//! Turns a caller's arguments into a problem, or says what is wrong with them.

mod append;
mod attention;
mod merge;
mod scores;
mod sequences;

use std::fmt::Display;

use crate::Operand::*;
use crate::ensure;
use crate::{DType, Operand, Operands, Options, Result, TensorSpec, View};

struct Call<'a> {
    options: &'a Options,
    specs: &'a Operands<TensorSpec>,
}

impl Call<'_> {
    fn given(&self, operand: Operand) -> Option<Operand> {
        self.specs.get(operand).map(|_| operand)
    }

    fn shape(&self, operand: Operand) -> &[usize] {
        self.specs[operand].shape()
    }

    fn is_flat(&self, operand: Operand) -> bool {
        self.shape(operand).len() == 3
    }

    /// Shows how q, k or v was read, since the wrong layout is the usual cause of a mismatch.
    fn describe(&self, operand: Operand) -> String {
        let axes = match self.is_flat(operand) {
            true => "[tokens, H, D]",
            false if matches!(operand, K | V) && self.given(PageTable).is_some() => self.options.layout.paged_axes(),
            false => self.options.layout.axes(),
        };
        format!("{} has shape {:?}, read as {axes}", operand.name(), self.shape(operand))
    }

    fn views(&self) -> Result<Operands<View>> {
        self.specs.iter().map(|(operand, spec)| Ok((operand, self.view(operand, spec)?))).collect()
    }

    fn view(&self, operand: Operand, spec: &TensorSpec) -> Result<View> {
        let shape = spec.shape();
        match operand {
            Q | Qv | K | V | Out | DOut | DQ | DK | DV | KNew | VNew => self.options.layout.view(operand, spec),
            Lse | DLse => Ok(spec.view([3, 2, 1, usize::MAX].map(|back| shape.len().checked_sub(back)))),
            Mask | Bias | DBias | BlockMask | Stats | PageTable | Slots | Positions | Cos | Sin => {
                Ok(spec.broadcast_view())
            }
            Table0 | Table1 | Table2 | Table3 | Table4 | Table5 | Table6 | Table7 | DTable0 | DTable1 | DTable2
            | DTable3 | DTable4 | DTable5 | DTable6 | DTable7 => Ok(spec.broadcast_view()),
            AlibiSlopes | Sinks | DSinks => {
                Ok(spec.view([2, 1, usize::MAX, usize::MAX].map(|back| shape.len().checked_sub(back))))
            }
            Seed | Status => {
                ensure!(spec.elements() == 1, "{operand} has shape {shape:?}, but must have exactly one element");
                Ok(spec.broadcast_view())
            }
            CuSeqlensQ | CuSeqlensK | SequsedQ | SequsedK | KStart | PageIndptr => {
                ensure!(shape.len() == 1, "{} has shape {shape:?}, but must have one axis", operand.name());
                Ok(spec.broadcast_view())
            }
        }
    }

    fn check_outputs(&self, outputs: &[Operand]) -> Result<()> {
        let mut given = outputs.iter().filter_map(|&operand| Some((operand, self.specs.get(operand)?)));
        given.try_for_each(|(operand, spec)| check_distinct_elements(operand, spec))
    }
}

/// `wording` says what is `accepted`. Where it refers to another operand's type, that comes first.
fn check_dtype(name: impl Display, spec: &TensorSpec, accepted: &[DType], wording: &str) -> Result<()> {
    ensure!(
        accepted.contains(&spec.dtype()),
        "{name} has dtype {}, but it must be {wording}{}",
        spec.dtype(),
        if wording.contains("the same as") { format!(", {}", accepted[0]) } else { String::new() }
    );
    Ok(())
}

fn check_shape(name: impl Display, spec: &TensorSpec, expected: &[usize]) -> Result<()> {
    ensure!(spec.shape() == expected, "{name} has shape {:?}, but must be {expected:?}", spec.shape());
    Ok(())
}

fn check_distinct_elements(name: impl Display, spec: &TensorSpec) -> Result<()> {
    ensure!(
        !spec.broadcast_view().may_overlap_itself(),
        "{name} has shape {:?} and strides {:?}, so it may overlap itself; each element needs its own memory",
        spec.shape(),
        spec.strides()
    );
    Ok(())
}
