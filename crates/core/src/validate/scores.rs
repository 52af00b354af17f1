//! The arguments that hide or change scores.

use super::{Call, check_dtype};
use crate::DType::{BF16, Bool, F16, F32, F64, I32, I64};
use crate::Operand::{AlibiSlopes, Sinks};
use crate::{Band, DType, Error, Functions, Kind, Lookup, Masking, Operand, Problem, Result, TensorSpec, ensure};

impl Call<'_> {
    /// Sizes past the longest possible sequence hide nothing more, and are lowered to it.
    pub(super) fn band(&self) -> Result<Band<i64>> {
        let ((left, right), chunk) = (self.options.window, self.options.chunk);
        ensure!(chunk != Some(0), "chunk is 0, but must be at least 1");
        let [left, right] = [left, right].map(|side| side.map(|size| size.min(Problem::MAX_AXIS - 1)));
        Ok(Band { left, right, chunk: chunk.map(|size| size.min(Problem::MAX_AXIS)) }.map(|size| size as i64))
    }

    pub(super) fn check_score_options(&self, problem: &Problem) -> Result<()> {
        if let Some(cap) = self.options.softcap {
            ensure!((1e-30..=1e30).contains(&cap), "softcap is {cap}, but must be from 1e-30 to 1e30, or absent");
        }
        let (batch, heads) = (problem.batch, problem.heads());
        if let Some(shape) = self.given(AlibiSlopes).map(|slopes| self.shape(slopes)) {
            ensure!(
                shape == [heads] || shape == [batch, heads] || shape == [1, heads],
                "alibi_slopes has shape {shape:?}, but must be [Hq] = [{heads}] or [B, Hq] = [{batch}, {heads}]"
            );
        }
        if let Some(shape) = self.given(Sinks).map(|sinks| self.shape(sinks)) {
            ensure!(shape == [heads], "sinks has shape {shape:?}, but must be [Hq] = [{heads}]");
        }
        Ok(())
    }

    pub(super) fn check_block_mask(&self, problem: &Problem) -> Result<()> {
        let Some(spec) = self.specs.get(Operand::BlockMask) else { return Ok(()) };
        let Some(map) = problem.block_map(Masking::Function) else {
            return Err(Error::Invalid("block_mask was given without the mask_mod that it was made from".into()));
        };
        let expected = TensorSpec::contiguous(Operand::BlockMask, I32, &map.shape())?;
        ensure!(
            spec.unaligned() == expected.unaligned() || spec.elements() + expected.elements() == 0,
            "block_mask is {spec}, but this call's must be {expected}"
        );
        Ok(())
    }

    pub(super) fn check_functions(&self, functions: &Functions) -> Result<()> {
        for (name, function) in functions.iter() {
            let (steps, most) = (function.program.ops().len(), Functions::MAX_STEPS);
            ensure!(steps <= most, "{name} takes {steps} steps, but may take at most {most}");
            function.program.lookups().try_for_each(|(_, lookup)| self.check_lookup(name, lookup))?;
        }
        for table in Operand::TABLES.into_iter().filter_map(|table| self.given(table)) {
            let mut lookups = functions.iter().flat_map(|(_, function)| function.program.lookups());
            ensure!(
                lookups.any(|(_, lookup)| lookup.table == table),
                "{table} was given, but no score_mod or mask_mod reads it"
            );
        }
        Ok(())
    }

    fn check_lookup(&self, name: &str, Lookup { table, kind, index }: Lookup) -> Result<()> {
        ensure!(Operand::TABLES.contains(&table), "{name} reads {table}, but may read only table0 to table7");
        ensure!(self.given(table).is_some(), "{table} is missing; {name} reads it");
        let (accepted, wording): (&[DType], _) = match kind {
            Kind::Float => (&[F16, BF16, F32, F64], "a float type"),
            Kind::Int => (&[I32, I64], "int32 or int64"),
            Kind::Truth => (&[Bool], "bool"),
        };
        check_dtype(table, &self.specs[table], accepted, &format!("{wording}, as {name} reads it"))?;
        let (shape, indices) = (self.shape(table), index.iter().flatten().count());
        ensure!(shape.len() == indices, "{table} has shape {shape:?}, but {name} indexes it along {indices} axes");
        ensure!(!shape.contains(&0), "{table} has shape {shape:?}, but {name} reads it, so it needs an element");
        Ok(())
    }
}
