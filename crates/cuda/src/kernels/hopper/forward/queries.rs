//! The thread that loads queries.

use rapt_core::{Operand, Storage};
use rapt_ptx::*;

use super::{Cta, Tiling};
use crate::kernels::addressing::{Rows, Tiles};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::schedule::pieces::segment_end;
use crate::kernels::schedule::{Split, Unit, Walk};
use crate::kernels::{Call, Structure};

/// The tensors that make up a tile, each with the offset of its first panel.
type Parts = Vec<(Tiles, i32)>;

pub struct Queries {
    /// The first consumer's ring; each has its own.
    pub ring: Ring,
    pub shape: TileShape,
    /// For units of one head, and for packed ones. The latter can also serve a packing of 0, if all units have that.
    plain: Parts,
    packed: Parts,
}

impl Queries {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        tiling: Tiling,
    ) -> Self {
        let shape = tiling.shapes(structure).q;
        let mut parts = |is_needed: bool, declare: fn(&mut _, _, _) -> Tiles| {
            let parts = tiling.parts(structure, shape, [Operand::Qv, Operand::Q]).into_iter().filter(|_| is_needed);
            parts.map(|part| (declare(parameters, part.operand, part.shape), part.offset)).collect()
        };
        let packs = tiling.split != Split::Never;
        Self {
            ring: Ring::several(shared, tiling.consumers, tiling.q_slots, shape.bytes(), WARPS_PER_GROUP),
            shape,
            plain: parts(!packs || structure.queries.storage != Storage::Batched, Tiles::declare),
            packed: parts(packs, Tiles::declare_packed),
        }
    }

    fn fill(&self, slot: Vacant, unit: Unit, rows: Rows) {
        let first_row = unit.first_row();
        slot.full.arrive_expecting(self.shape.bytes());
        // Everything before this overlaps the previous kernel.
        await_earlier_grids();
        let load = |parts: &Parts| {
            for (tiles, offset) in parts {
                tiles.load(slot.data.plus(*offset), slot.full, rows, first_row);
            }
        };
        match (self.plain.is_empty(), self.packed.is_empty()) {
            (false, false) => branch(unit.packing().eq(0), || load(&self.plain), || load(&self.packed)),
            (false, true) => load(&self.plain),
            (true, _) => load(&self.packed),
        }
    }
}

impl Cta<'_> {
    /// One thread's whole job. `prepare` is given one of a tile's units and its walk, and returns what follows its queries.
    pub(super) fn load_queries<F: FnOnce()>(&self, prepare: impl FnOnce(Unit, Walk) -> F) {
        let Queries { ring, plain, packed, .. } = &self.q;
        let senders: Vec<_> = (0..self.tiling.consumers as i32).map(|index| ring.nth(var(index)).sender()).collect();
        plain.iter().chain(packed).for_each(|(tiles, _)| tiles.warm());
        self.output.warm();
        self.scheduler.board.each_tile_alone(|tile| {
            let each_unit = |has_keys: &dyn Fn(Unit) -> Pred, body: &dyn Fn(&Sender, Unit, Rows)| {
                for (index, sender) in (0..).zip(&senders) {
                    let unit = self.scheduler.unit(tile, index);
                    when(has_keys(unit), || {
                        body(
                            sender,
                            unit,
                            Rows::of(self.structure.queries, unit.sequence(), unit.head(), unit.queries()),
                        );
                    });
                }
            };
            let (any, walk) = (self.scheduler.unit(tile, 0), self.scheduler.walk(tile).alone());
            let (then, has_keys) = (prepare(any, walk), |unit: Unit| unit.key_end().gt(unit.key_start()));
            if self.tiling.q_slots == 1 && packed.is_empty() {
                // The slot comes free only just before it is needed again.
                each_unit(&has_keys, &|_, unit, rows| {
                    plain.iter().for_each(|(tiles, _)| tiles.prefetch(rows, unit.first_row()));
                });
            }
            let fill = |sender: &Sender, unit, rows| self.q.fill(sender.acquire(), unit, rows);
            if self.segments.is_none() {
                each_unit(&has_keys, &fill);
            } else {
                let first_key = any.first_key();
                repeat(|exit| {
                    exit.when(first_key.ge(any.tile_key_end()));
                    let end = segment_end(first_key);
                    each_unit(&|unit| unit.key_end().min(end).gt(unit.key_start().max(first_key)), &fill);
                    first_key.set(walk.from(end, any.tile_key_end()));
                });
            }
            then();
        });
    }
}
