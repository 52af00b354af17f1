//! What a call keeps in its scratch memory.

use rapt_core::{Error, Operand, Operands, Problem, Result, View};

use crate::kernels::is_tileable;

const ALIGNMENT: usize = 256;

/// The tile counter, if any, followed by copies of the inputs that the copy engine cannot read.
pub struct Workspace {
    pub has_counter: bool,
    /// Each copy's offset and layout.
    pub copies: Operands<(usize, View)>,
    pub bytes: usize,
}

/// The rows of a tensor, counting an axis that only repeats as one.
pub fn distinct_rows(view: &View) -> usize {
    (0..3).filter(|&axis| view.strides[axis] != 0).fold(1, |rows, axis| rows.saturating_mul(view.shape[axis]))
}

impl Workspace {
    pub fn new(problem: &Problem, has_counter: bool) -> Result<Self> {
        let mut workspace =
            Self { has_counter, copies: Operands::default(), bytes: ALIGNMENT * usize::from(has_counter) };
        for operand in [Operand::Q, Operand::K, Operand::V] {
            let view = &problem.views[operand];
            if !is_tileable(view) && !view.shape.contains(&0) {
                workspace.add_copy(operand, view)?;
            }
        }
        Ok(workspace)
    }

    fn add_copy(&mut self, operand: Operand, view: &View) -> Result<()> {
        let rows = distinct_rows(view);
        if rows > Problem::MAX_AXIS {
            let name = operand.name();
            return Err(Error::Unsupported(format!("{name} has {rows} unaligned rows; on a GPU at most 2^30 may be")));
        }
        let (mut strides, mut elements) = ([0, 0, 0, 1], view.shape[3].next_multiple_of(8));
        for axis in (0..3).rev().filter(|&axis| view.strides[axis] != 0) {
            strides[axis] = elements as isize;
            elements *= view.shape[axis];
        }
        self.copies.set(operand, (self.bytes, View { strides, aligned: true, ..*view }));
        self.bytes += (elements * view.dtype.bytes()).next_multiple_of(ALIGNMENT);
        Ok(())
    }
}
