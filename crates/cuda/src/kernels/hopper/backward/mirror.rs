//! Stores the gradients of a step's scores as they lie in shared memory, where they are the bias's gradient too.

use rapt_core::Operand;
use rapt_ptx::*;

use super::Sweep;
use super::record::{Field, KeyTile};
use crate::kernels::Call;
use crate::kernels::addressing::{Rows, Tiles};
use crate::kernels::schedule::UNIT_ROWS;

pub struct Mirror {
    /// Each is one consumer's part of a step.
    panels: Tiles,
    /// The gradient's queries and keys. Bad lengths may reach past them.
    shape: [I32; 2],
}

impl Mirror {
    pub fn declare(parameters: &mut Parameters<Call>, ds: TileShape) -> Self {
        let size = |call: &Call, axis: usize| call.tensor(Operand::DBias).1.shape[axis] as i32;
        Self {
            panels: Tiles::declare(parameters, Operand::DBias, TileShape { columns: UNIT_ROWS as u32, ..ds }),
            shape: [2, 3].map(|axis| parameters.scalar(move |call| size(call, axis))),
        }
    }

    /// Stores the `index`th step's panel of the consumer that is `only` named, or else of both, in one thread.
    pub fn store(&self, tile: KeyTile, index: I32, slot: Filled, only: Option<I32>) {
        let (step, [queries, keys]) = (tile.step(index), self.shape);
        let count = tile.get(Field::Queries).min(queries);
        let rows = Rows { entry: tile.sequence(), head: step.head, start: var(0), count };
        for consumer in only.map_or_else(|| (0..Sweep::CONSUMERS as i32).map(var).collect(), |only| vec![only]) {
            let (key, shape) = (tile.first_key() + consumer * UNIT_ROWS, self.panels.shape);
            when(key.lt(tile.get(Field::KeyEnd).min(keys)) & step.first_query.lt(count), || {
                self.panels.store(
                    shape.at(&slot.data().plus(consumer * shape.bytes() as i32)),
                    rows,
                    step.first_query,
                    key,
                )
            });
        }
        commit_stores();
        await_store_sources();
        slot.release_alone();
    }
}
