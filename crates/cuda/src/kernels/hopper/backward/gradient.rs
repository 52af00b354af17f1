//! Where dQ, dK or dV is written.

use std::ops::Range;

use rapt_core::{DType, Operand};
use rapt_ptx::*;

use crate::kernels::addressing::{Elements, Rows, Tiles};
use crate::kernels::{Call, Structure};

pub struct Gradient {
    route: Route,
    pub columns: u32,
}

enum Route {
    /// Through the outbox.
    Staged(Tiles),
    /// In float32, straight from registers; added to what is there if `add`.
    Direct { elements: Elements, add: bool },
}

impl Gradient {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        structure: &Structure,
        operand: Operand,
        panel: TileShape,
        columns: u32,
    ) -> Self {
        let route = match structure.working_dtype(operand) {
            DType::F32 => Route::Direct {
                elements: Elements::declare(parameters, operand),
                add: structure.is_summed_in_memory(operand),
            },
            _ => Route::Staged(Tiles::declare(parameters, operand, panel)),
        };
        Self { route, columns }
    }

    /// The panels of these columns that go through the outbox, each with its first column.
    pub fn panels(&self, columns: Range<u32>) -> Vec<(&Tiles, u32)> {
        let Route::Staged(tiles) = &self.route else { return Vec::new() };
        columns.step_by(tiles.shape.columns as usize).map(|column| (tiles, column)).collect()
    }

    /// Writes a warp's rows from `first_row` if they go directly, and otherwise returns their panels.
    pub fn write_or_split(
        &self,
        values: &Accumulator,
        rows: Rows,
        first_row: I32,
        first_column: u32,
    ) -> Vec<Accumulator> {
        let (elements, add) = match &self.route {
            Route::Staged(tiles) => return values.split(tiles.shape.columns).collect(),
            Route::Direct { elements, add } => (elements, *add),
        };
        elements.write_floats(values, rows, first_row, first_column, add);
        Vec::new()
    }
}
