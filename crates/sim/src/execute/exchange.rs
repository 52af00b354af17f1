//! Instructions that pass values between the lanes of a warp.

use rapt_ptx::ir::{Register, Shuffle, Source};

use super::Executor;
use crate::fault::Result;
use crate::lanes::{ALL, Mask, WARP, contains, lanewise, mask_where};

impl Executor<'_> {
    pub(super) fn shuffle(&mut self, mode: Shuffle, dst: Register, value: Source, operand: Source) -> Result {
        self.require_whole_warp()?;
        let operands = self.read::<u32>(operand)?;
        let sources = lanewise(|lane| {
            let operand = operands[lane] as usize % WARP;
            match mode {
                Shuffle::Index => operand,
                Shuffle::Xor => lane ^ operand,
                Shuffle::Up => lane.checked_sub(operand).unwrap_or(lane),
            }
        });
        let registers = &mut self.warp.registers;
        let (values, defined) = (registers.read::<u32>(value, 0)?, registers.defined(value));
        let defined = mask_where(|lane| contains(defined, sources[lane]));
        registers.write(dst, &lanewise(|lane| values[sources[lane]]), ALL, defined)
    }

    pub(super) fn vote(&mut self, dst: Register, condition: Register, tally: fn(Mask) -> u32) -> Result {
        self.require_whole_warp()?;
        let votes = self.read::<u32>(Source::Register(condition))?;
        self.write(dst, &[tally(mask_where(|lane| votes[lane] != 0)); WARP])
    }

    pub(super) fn elect(&mut self, dst: Register) -> Result {
        self.require_whole_warp()?;
        self.write(dst, &lanewise(|lane| u32::from(lane == 0)))
    }
}
