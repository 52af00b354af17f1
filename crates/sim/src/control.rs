//! Where a warp is, and which of its lanes are with it.

use rapt_ptx::ir::Source;

use crate::fault::Result;
use crate::lanes::{ALL, Mask, mask_where};
use crate::program::Branch;
use crate::registers::Registers;

/// An open `If` or `Loop`.
struct Frame {
    entered: Mask,
    /// The lanes that take an `If`'s other side, or that had left the loop around a `Loop`.
    aside: Mask,
}

pub struct Control {
    pub next: usize,
    pub active: Mask,
    /// The lanes that have left the innermost loop.
    broken: Mask,
    frames: Vec<Frame>,
}

impl Control {
    pub fn new() -> Self {
        Self { next: 0, active: ALL, broken: 0, frames: Vec::new() }
    }

    pub fn take(&mut self, branch: Branch, block_end: usize, registers: &Registers) -> Result {
        let active = self.active;
        let holds = |condition| -> Result<Mask> {
            let values = registers.read::<u32>(Source::Register(condition), active)?;
            Ok(active & mask_where(|lane| values[lane] != 0))
        };
        match branch {
            Branch::If(condition) => {
                self.active = holds(condition)?;
                self.frames.push(Frame { entered: active, aside: active & !self.active });
            }
            Branch::Else => self.active = self.frames.last().expect("an If is open").aside,
            Branch::EndIf => self.active = self.close().entered & !self.broken,
            Branch::Loop => self.frames.push(Frame { entered: active, aside: std::mem::take(&mut self.broken) }),
            Branch::Break(condition) => {
                self.broken |= holds(condition)?;
                self.active &= !self.broken;
            }
            Branch::Repeat { top } if active != 0 => {
                self.next = top;
                return Ok(());
            }
            Branch::Repeat { .. } => Frame { entered: self.active, aside: self.broken } = self.close(),
        }
        self.next = if self.active == 0 { block_end } else { self.next + 1 };
        Ok(())
    }

    fn close(&mut self) -> Frame {
        self.frames.pop().expect("blocks are nested")
    }
}
