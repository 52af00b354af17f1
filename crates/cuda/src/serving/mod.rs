//! The kernels that go with attention in a server: appending to a cache, and merging partial results.
//!
//! Their first parameters are the addresses of their tensors. All others are worked out when a call is planned.

mod append;
mod merge;
mod plan;
mod runs;

use std::ops::{Add, Mul, Sub};

use rapt_core::{DType, Operands, Real, View};
use rapt_ptx::*;

use crate::kernels::addressing::Elements;
pub use plan::Serving;

const THREADS: u32 = 128;

/// Names a kernel: equal kinds generate equal code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    /// The type of each tensor, grouped as the problem's views are.
    dtypes: Vec<Operands<DType>>,
    /// How many columns a thread moves at a time.
    run: i32,
    task: Task,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Task {
    Append(append::Structure),
    Merge { width: i32 },
}

/// What a kernel's arguments are computed from.
pub(crate) struct Shapes {
    views: Vec<Operands<View>>,
    batch: usize,
}

impl Kind {
    fn generate(&self) -> Program<Shapes> {
        let name = if matches!(self.task, Task::Append(_)) { "rapt_append" } else { "rapt_merge" };
        record(name, THREADS, 1, |parameters, _| {
            let tensors = self.declare(parameters);
            match self.task {
                Task::Append(structure) => append::generate(parameters, &tensors[0], structure, self.run),
                Task::Merge { width } => merge::generate(parameters, &tensors, width, self.run),
            }
        })
    }

    fn declare(&self, parameters: &mut Parameters<Shapes>) -> Vec<Operands<runs::Tensor>> {
        let starts: Vec<_> =
            self.dtypes.iter().map(|group| group.map(|_, _| Global(parameters.scalar(|_| 0)))).collect();
        let declare = |(group, dtypes): (usize, &Operands<DType>)| {
            dtypes.map(|operand, &dtype| {
                let view = move |shapes: &Shapes| shapes.views[group][operand];
                runs::Tensor { elements: Elements::starting_at(parameters, starts[group][operand], view), dtype }
            })
        };
        self.dtypes.iter().enumerate().map(declare).collect()
    }
}

/// A register, for the core's arithmetic.
#[derive(Clone, Copy)]
struct Float(F32);

macro_rules! operators {
    ($($trait:ident $method:ident),+) => {$(
        impl $trait for Float {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )+};
}
operators!(Add add, Sub sub, Mul mul);

impl Real for Float {
    fn constant(value: f32) -> Self {
        Self(var(value))
    }

    fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    fn exp(self) -> Self {
        Self((self.0 * std::f32::consts::LOG2_E).exp2())
    }

    fn ln(self) -> Self {
        Self(self.0.log2() * std::f32::consts::LN_2)
    }

    fn recip(self) -> Self {
        Self(self.0.recip())
    }

    fn weigh(self, other: Self) -> Self {
        Self(self.0.eq(0.0).select(0.0, self.0 * other.0))
    }
}
