//! One warp's products.

use rapt_ptx::ir::{Half, Register, Source};

use super::Executor;
use crate::fault::{Result, ensure};
use crate::lanes::lanewise;
use crate::product::{Core, DEPTH, Left, transpose, widen_core};

impl Executor<'_> {
    pub(super) fn mma(&mut self, format: Half, sum: [Register; 4], a: &[Register], b: &[Register]) -> Result {
        self.require_whole_warp()?;
        let counts = (a.len(), b.len());
        ensure!(matches!(counts, (4, 2) | (2, 1)), Invalid, "an mma whose operands have {counts:?} registers");
        let core = |register: Register| {
            let words = self.read::<u32>(Source::Register(register))?;
            Result::Ok(widen_core(format, words.map(u32::to_le_bytes).as_flattened()))
        };
        // A product of half the depth is padded with zeros.
        let (mut cores, mut columns) = ([Core::default(); 4], [[0.0; 8]; DEPTH]);
        for (slot, &register) in cores.iter_mut().zip(a) {
            *slot = core(register)?;
        }
        for (half, &register) in columns.as_chunks_mut().0.iter_mut().zip(b) {
            *half = transpose(&core(register)?);
        }
        sum.into_iter().zip(Left::new(&cores).times(&columns)).try_for_each(|(register, terms)| {
            let sums = self.read::<f32>(Source::Register(register))?;
            self.write(register, &lanewise(|lane| sums[lane] + terms[lane]))
        })
    }
}
