//! Which GPUs can run an instruction.

use crate::ir::{Kernel, Op, Statement};

/// A compute capability, major and minor.
pub type Capability = (u32, u32);

/// A set of instructions. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// Runs on compute capability 8.0 and later.
    Sm80,
    /// Runs on 9.0 and later.
    Sm90,
    /// Runs on 9.0 alone.
    Sm90a,
}

impl Target {
    /// The largest set that a GPU runs, if it runs any.
    pub fn of(capability: Capability) -> Option<Self> {
        match capability {
            (..8, _) => None,
            (8, _) => Some(Self::Sm80),
            (9, 0) => Some(Self::Sm90a),
            _ => Some(Self::Sm90),
        }
    }

    /// Its name in PTX.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sm80 => "sm_80",
            Self::Sm90 => "sm_90",
            Self::Sm90a => "sm_90a",
        }
    }
}

impl Op {
    /// The least target that has the instruction, or for which the printer has a stand-in.
    fn least_target(&self) -> Target {
        match self {
            Self::Wgmma { .. }
            | Self::WgmmaFence
            | Self::WgmmaCommit
            | Self::WgmmaWait { .. }
            | Self::SetRegisters { .. } => Target::Sm90a,
            Self::ClusterArrive
            | Self::ClusterWait
            | Self::StoreMatrix { transposed: true, .. }
            | Self::MapShared { .. }
            | Self::Send { .. }
            | Self::BarrierArrive { expect_bytes: Some(_), .. }
            | Self::TensorLoad { .. }
            | Self::TensorStore { .. }
            | Self::TensorPrefetch { .. }
            | Self::TensorMapPrefetch { .. }
            | Self::BulkLoad { .. }
            | Self::BulkStore { .. }
            | Self::BulkCommit
            | Self::BulkWait { .. } => Target::Sm90,
            _ => Target::Sm80,
        }
    }
}

impl Kernel {
    /// The least target that can run the kernel.
    pub fn least_target(&self) -> Target {
        greatest(&self.body, &Op::least_target).unwrap_or(Target::Sm80)
    }

    /// The oldest version of PTX, from 8.0 on, that has all of the kernel's instructions.
    pub fn version(&self) -> (u32, u32) {
        (8, greatest(&self.body, &|op| matches!(op, Op::Send { .. }).into()).unwrap_or(0))
    }
}

fn greatest<T: Ord>(block: &[Statement], of: &impl Fn(&Op) -> T) -> Option<T> {
    let each = block.iter().map(|statement| match statement {
        Statement::Op(op) => Some(of(op)),
        Statement::If { then, otherwise, .. } => greatest(then, of).max(greatest(otherwise, of)),
        Statement::Loop(body) => greatest(body, of),
        Statement::Break(_) => None,
    });
    each.max().flatten()
}
