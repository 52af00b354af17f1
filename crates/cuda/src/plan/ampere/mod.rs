//! Plans for the kernels that use `mma.sync`.

pub mod backward;
pub mod forward;

use rapt_core::{Operand, Operands, Problem};

use crate::kernels::ampere::loader::piece_bytes;

/// The inputs whose rows are aligned to 8 or 4 bytes only, and are copied in such pieces where they lie.
pub fn narrow_pieces(problem: &Problem) -> Operands<u32> {
    let caches = [Operand::K, Operand::V].into_iter().filter(|_| !problem.keys.paged);
    let inputs = [Operand::Q, Operand::Qv].into_iter().chain(caches);
    let pieces = inputs.filter_map(|operand| Some((operand, piece_bytes(problem.views.get(operand)?)?)));
    pieces.filter(|&(_, bytes)| bytes < 16).collect()
}
