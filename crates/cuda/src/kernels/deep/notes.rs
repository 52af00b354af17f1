//! What consumers need to know of each streamed row beside its elements: its magnitudes, and a query's summary.

use rapt_core::Pass;
use rapt_ptx::*;

use super::tiles::{Block, Tile};
use super::{Cta, Owner, Sweep, split};
use crate::kernels::ledger::{Ledger, Numbering};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::summary::{self, Summary};
use crate::kernels::{Call, Structure};

/// The size of one side's magnitudes, and of the word that says whether any is of a lossy row.
const SIDE_BYTES: u32 = 4 * UNIT_ROWS as u32 + 16;
const SLOTS: u32 = 3;

pub struct Notes {
    pub ring: Ring,
    summaries: Option<Summaries>,
    summary_offset: i32,
}

/// Where the ledger has each unit's summary.
pub struct Summaries(Ledger, Numbering);

impl Summaries {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self(Ledger::declare(parameters), Numbering::declare(parameters, structure))
    }

    /// That of the unit which holds `query`.
    pub fn of(&self, tile: Tile, head: I32, query: I32) -> Global {
        let Self(ledger, numbering) = self;
        let first = numbering.first_entry(tile.sequence(), tile.queries(), head);
        ledger.entry(first + (query >> UNIT_ROWS.ilog2() as i32) * numbering.heads.value).summary()
    }
}

/// One block's notes.
#[derive(Clone, Copy)]
pub struct Note<'a> {
    notes: &'a Notes,
    start: &'a Shared,
}

/// The size of a slot's magnitudes, and of its summary.
fn parts(structure: &Structure, sweep: &Sweep) -> [u32; 2] {
    let has_summary = sweep.pass == Pass::Backward && sweep.owner == Owner::Keys;
    [(split::terms(structure) - 1) * 2 * SIDE_BYTES, u32::from(has_summary) * summary::BYTES]
}

impl Notes {
    pub fn bytes(structure: &Structure, sweep: &Sweep) -> u32 {
        SLOTS * parts(structure, sweep).iter().sum::<u32>()
    }

    /// The notes, if the sweep has any.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        sweep: &Sweep,
        readers: u32,
    ) -> Option<Self> {
        let [magnitudes, summary] = parts(structure, sweep);
        (magnitudes + summary > 0).then(|| Self {
            ring: Ring::new(shared, SLOTS, magnitudes + summary, readers),
            summaries: (summary > 0).then(|| Summaries::declare(parameters, structure)),
            summary_offset: magnitudes as i32,
        })
    }

    pub fn read<'a>(&'a self, slot: &'a Filled) -> Note<'a> {
        Note { notes: self, start: slot.data() }
    }

    /// The writing warp's whole job.
    pub(super) fn write(&self, cta: &Cta) {
        let sender = self.ring.sender();
        cta.scheduler.each_tile(|tile| {
            tile.each_head(|head| tile.each_block(head, None, |block| self.write_block(cta, &sender, tile, block)))
        });
    }

    /// Each lane reads two rows' magnitudes and some of the summary, before it waits for a slot.
    fn write_block(&self, cta: &Cta, sender: &Sender, tile: Tile, block: Block) {
        let (tokens, own) = (tile.streamed(block), block.first + ((lane() * 2) & (cta.sweep.block as i32 - 1)));
        let magnitudes = cta.streamed.each_ref().map(|source| {
            let source = source.as_ref()?;
            Some([source.magnitude(tokens, own)?, source.magnitude(tokens, own + 1)?])
        });
        let summary = self.summaries.iter().flat_map(|summaries| {
            let first = summaries.of(tile, block.head, block.first).plus((lane() * 8).widen());
            (0..summary::BYTES as i32)
                .step_by(8 * WARP as usize)
                .map(move |offset| (self.summary_offset + offset, first.plus(i64::from(offset)).load_all::<f32, 2>()))
        });
        let summary: Vec<_> = summary.collect();

        let slot = sender.acquire();
        let own = slot.data.plus(lane() * 8);
        for (side, pair) in (0..).step_by(SIDE_BYTES as usize).zip(magnitudes) {
            let Some(pair) = pair else { continue };
            own.plus(side).store_all(&pair);
            let lossy = (pair[0].lt(0.0) | pair[1].lt(0.0)).ballot();
            when(lane().eq(0), || slot.data.plus(side + 4 * UNIT_ROWS).store_all(&[lossy]));
        }
        summary.iter().for_each(|(offset, pair)| own.plus(*offset).store_all(pair));
        slot.hand_over();
    }
}

impl Note<'_> {
    /// The signed magnitudes of a side's rows, for each of the thread's among a block's `columns`.
    pub fn magnitudes(self, side: usize, columns: u32) -> Vec<F32> {
        let first = self.side(side).plus(Accumulator::first_column() * 4);
        (0..4 * columns as i32).step_by(32).flat_map(|offset| first.plus(offset).load_all::<f32, 2>()).collect()
    }

    /// The signed magnitude of one of them.
    pub fn magnitude(self, side: usize, row: I32) -> F32 {
        self.side(side).plus(row * 4).load()
    }

    pub fn has_lossy_row(self, side: usize) -> Pred {
        !self.side(side).plus(4 * UNIT_ROWS).load::<u32>().eq(0)
    }

    /// The summary, from the block's first query on.
    pub fn summary(self, block: Block) -> Summary {
        Summary(self.start.plus((block.first & (UNIT_ROWS - 1)) * 4 + self.notes.summary_offset))
    }

    fn side(self, side: usize) -> Shared {
        self.start.plus(side as i32 * SIDE_BYTES as i32)
    }
}
