//! The threads that keep the rings full.

use rapt_core::Operand;
use rapt_ptx::*;

use super::Cta;
use crate::kernels::addressing::Rows;
use crate::kernels::hopper::Feed;
use crate::kernels::schedule::Unit;

impl Cta<'_> {
    /// The whole job of loader `index`, which is one thread.
    pub(super) fn load(&self, index: I32) {
        for (role, operand) in (0..).zip([Operand::K, Operand::Q, Operand::V]) {
            when(index.eq(role), || match operand {
                Operand::Q => self.load_queries(),
                Operand::K => self.load_blocks(&self.k),
                _ => self.load_blocks(&self.v),
            });
        }
    }

    fn load_queries(&self) {
        let Feed { tiles, ring } = &self.q;
        let senders: Vec<_> = (0..self.tiling.consumers as i32).map(|index| ring.nth(var(index)).sender()).collect();
        tiles.warm();
        self.output.warm();
        await_earlier_grids();
        self.scheduler.board.each_tile_alone(|tile| {
            let each_unit = |body: &dyn Fn(&Sender, Rows, I32)| {
                for (index, sender) in (0..).zip(&senders) {
                    let unit = Unit::nth(tile, index);
                    when(unit.key_end().gt(0), || {
                        let rows = Rows::of(self.structure.queries, unit.sequence(), unit.head(), unit.queries());
                        body(sender, rows, unit.first_row());
                    });
                }
            };
            if self.tiling.q_slots == 1 {
                // The slot comes free only just before it is needed again.
                each_unit(&|_, rows, first| tiles.prefetch(rows, first));
            }
            each_unit(&|sender, rows, first| tiles.fill(sender.acquire(), rows, first));
        });
    }

    fn load_blocks(&self, Feed { tiles, ring }: &Feed) {
        let sender = ring.sender();
        tiles.warm();
        await_earlier_grids();
        self.scheduler.board.each_tile_alone(|tile| {
            let unit = Unit::nth(tile, 0);
            let rows = Rows::of(self.structure.keys, unit.sequence(), unit.kv_head(), unit.keys());
            // Keys that no unit sees are not worth their bandwidth.
            let rows = Rows { count: unit.tile_key_end(), ..rows };
            self.each_block(0, rows.count, |first| tiles.fill(sender.acquire(), rows, first));
        });
    }
}
