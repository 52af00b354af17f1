//! What takes the place of an instruction on GPUs older than it.

use super::Printer;
use crate::ir::Op;

impl Printer<'_> {
    /// The text for `sm_80`, if it differs.
    pub(super) fn stand_in(&self, op: &Op) -> Option<String> {
        Some(match op {
            // There, grids never overlap, and all accesses go through one proxy.
            Op::AwaitEarlierGrids | Op::AdmitLaterGrids | Op::FenceAsyncProxy | Op::FenceBarrierInit => String::new(),
            Op::Elect { dst } => {
                format!("{{ .reg .b32 lane; mov.u32 lane, %laneid; setp.eq.u32 {}, lane, 0; }}", self.name(*dst))
            }
            Op::StoreMatrix { to, values, transposed: false } => {
                let stores = values.iter().enumerate().map(|(matrix, value)| {
                    format!(
                        "add.u32 owner, row, {}; shfl.sync.idx.b32 at, {}, owner, 31, -1; add.u32 at, at, pair; \
                         st.shared.b32 [at+{}], {};",
                        8 * matrix,
                        self.name(to.base),
                        to.offset,
                        self.name(*value)
                    )
                });
                format!(
                    "{{ .reg .b32 row, pair, owner, at; mov.u32 row, %laneid; and.b32 pair, row, 3; \
                     shl.b32 pair, pair, 2; shr.u32 row, row, 2; {} }}",
                    stores.collect::<Vec<_>>().join(" ")
                )
            }
            _ => return None,
        })
    }
}
