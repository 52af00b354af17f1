//! The arguments of a merge.

use super::{Call, check_distinct_elements, check_dtype, check_shape};
use crate::DType::{BF16, F16, F32};
use crate::Operand::{DLse, DOut, Lse, Out};
use crate::ensure;
use crate::{Layout, MergeProblem, Operand, Operands, Options, Pass, Result, TensorSpec};

impl MergeProblem {
    /// Checks the tensors of the whole, and then of each part, against each other.
    pub fn new(layout: Layout, specs: &[Operands<TensorSpec>]) -> Result<Self> {
        ensure!(specs.len() > 1, "there are no parts to merge; at least one is needed");
        let (options, pass) = (&Options { layout, ..Options::default() }, Self::pass_of(specs));
        for (group, specs) in specs.iter().enumerate() {
            let (required, optional): (&[_], &[_]) = match (pass, group) {
                (Pass::Forward, 0) => (&[Out], &[Lse]),
                (Pass::Backward, 0) => (&[DOut], &[DLse]),
                _ => (&[Out, Lse], &[DOut, DLse]),
            };
            for &operand in required {
                ensure!(specs.get(operand).is_some(), "{} is missing", Self::name(group, operand));
            }
            for (operand, _) in specs.iter() {
                let is_known = required.contains(&operand) || optional.contains(&operand);
                ensure!(
                    is_known,
                    "{} was given, but this pass of a merge does not take it",
                    Self::name(group, operand)
                );
            }
        }

        let model = &specs[1][Out];
        layout.view(Out, model)?;
        let lse = options.lse_spec(model)?;
        let views = |(group, specs): (usize, &Operands<TensorSpec>)| {
            for (operand, spec) in specs.iter() {
                let name = Self::name(group, operand);
                if matches!(operand, Out | DOut) {
                    check_dtype(&name, spec, &[F16, BF16, F32], "float16, bfloat16 or float32")?;
                    check_shape(&name, spec, model.shape())?;
                } else {
                    check_dtype(&name, spec, &[F32], "float32")?;
                    check_shape(&name, spec, lse.shape())?;
                }
                if Self::outputs(pass, group).contains(&operand) {
                    check_distinct_elements(&name, spec)?;
                }
            }
            Call { options, specs }.views()
        };
        Ok(Self { pass, views: specs.iter().enumerate().map(views).collect::<Result<_>>()? })
    }

    /// The pass of a merge with these operands: backward if any of them is a gradient.
    pub fn pass_of<T>(operands: &[Operands<T>]) -> Pass {
        operands.iter().map(Pass::of).find(|&pass| pass == Pass::Backward).unwrap_or(Pass::Forward)
    }

    /// How messages name an operand in entry `group` of a call's tensors.
    pub fn name(group: usize, operand: Operand) -> String {
        group.checked_sub(1).map_or(operand.to_string(), |part| format!("{operand} of part {part}"))
    }
}
