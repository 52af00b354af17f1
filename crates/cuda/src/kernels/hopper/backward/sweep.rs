//! The choices that shape a backward kernel, and whether they fit the hardware.

use std::fmt;
use std::ops::Range;

use rapt_core::{Operand, Problem};
use rapt_ptx::device::Swizzle;
use rapt_ptx::{I32, Ring, SharedMemory, TileShape};

use super::itinerary;
use super::record::RECORD_BYTES;
use crate::kernels::hopper::{Crew, fits_shared};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::tables::TableLayout;
use crate::kernels::{Structure, summary};

/// One pass over all scores: which gradients it computes, and how it divides the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    pub dq: bool,
    pub dk: bool,
    pub dv: bool,
    /// Whether it computes the gradients of the bias and of the tables that functions read.
    pub dbias: bool,
    /// Whether a CTA takes all the tiles that visit its units, and summarises those, so that no kernel need run before.
    pub is_solo: bool,
    /// Whether CTAs keep to [runs](super::runs) of streams.
    pub has_runs: bool,
    /// Whether the consumers take whole tiles in turn, in a solo sweep whose streams are one step of few keys each.
    pub takes_turns: bool,
    /// Whether the bias's gradient is dS as that lies in shared memory; or else is summed in registers over a run.
    pub mirrors_bias: bool,
    pub carries_bias: bool,
    /// Whether a score's gradient passes the expression unchanged.
    pub is_additive: bool,
    pub timing: Timing,
    /// Whether a further warpgroup computes dQ, so that the consumers never stop for it.
    pub has_assistant: bool,
    /// What shared memory holds: units of queries, tiles of keys, and steps' gradients of scores.
    pub stages: u32,
    pub key_slots: u32,
    pub ds_slots: u32,
    /// Steps' entries of the bias and the mask. With none, they are read from global memory.
    pub table_slots: u32,
    /// The keys of each.
    pub table_keys: u32,
    /// The columns of dQ that leave at once.
    pub chunk: u32,
    /// The panels of dK and dV that leave at once, if an assistant has the outboxes.
    pub staged_panels: u32,
    /// Whether a consumer keeps its keys, and its values, in registers, which spares shared memory's bandwidth.
    pub holds: [bool; 2],
    pub swizzle: Swizzle,
}

/// When a step starts computing dP. The sooner it does, the more registers it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Timing {
    /// Together with the scores.
    Early,
    /// Once they are modified.
    Middle,
    /// Once they are weights.
    Late,
}

/// The tiles of each matrix.
#[derive(Clone, Copy)]
pub(super) struct Shapes {
    pub q: TileShape,
    pub dout: TileShape,
    pub k: TileShape,
    pub v: TileShape,
    pub ds: TileShape,
    /// One panel of a warpgroup's rows of a gradient.
    pub panel: TileShape,
}

impl Sweep {
    /// Warpgroups that compute, 64 keys each. Each has an outbox, and each outbox a courier.
    pub(super) const CONSUMERS: u32 = 2;
    pub const TILE_KEYS: u32 = Self::CONSUMERS * UNIT_ROWS as u32;
    /// The most units that a tile of a solo sweep may visit.
    pub const SOLO_UNITS: u32 = 8;

    /// The units of a stream, if every slot is used.
    pub fn stream_units(problem: &Problem) -> usize {
        problem.query_slots().div_ceil(UNIT_ROWS as usize) * problem.group()
    }

    pub fn fits(self, structure: &Structure) -> bool {
        let Shapes { q, dout, k, v, ds, panel } = self.shapes(structure);
        fits_shared(&[
            self.key_slots * k.bytes(),
            self.value_slots() * v.bytes() * u32::from(self.needs_ds()),
            self.stages * (q.bytes() + dout.bytes()),
            self.summary_bytes(),
            u32::from(self.takes_turns) * self.records(structure) * self.record_bytes(),
            self.out_slots() * dout.bytes(),
            self.ds_slots * ds.bytes() * u32::from(self.dq),
            Self::CONSUMERS * self.outbox_bytes(structure),
            Self::CONSUMERS * self.staged_panels * panel.bytes(),
            self.table_slots * self.tables(structure).map(|(_, layout)| layout.bytes()).sum::<u32>(),
            u32::from(!structure.maps.is_empty()) * self.records(structure) * itinerary::LIST_BYTES,
        ])
    }

    /// The first warpgroup has more to do than forward's, so it gives up only the registers that wide sums need.
    pub(super) fn crew(self, structure: &Structure) -> Crew {
        let columns = u32::from(self.dk) * structure.qk_width + u32::from(self.dv) * structure.v_width;
        // Listing an itinerary needs them more than an expression does.
        let has_extra_work = structure.has_dropout || self.timing == Timing::Late && structure.maps.is_empty();
        // Sums of an odd multiple of 8 columns leave gaps between the registers.
        let has_gaps = [structure.qk_width, structure.v_width].iter().any(|width| width.div_ceil(8) % 2 == 1);
        let is_tight = self.dk && self.dv && (columns > 128 && has_extra_work || columns > 224 && has_gaps);
        let (producer_registers, assistant_registers) = match (self.has_assistant, self.chunk) {
            (true, ..=64) => (40, Some(72)),
            (true, _) => (32, Some(80)),
            (false, _) => (if is_tight { 24 } else { 40 }, None),
        };
        Crew { consumers: Self::CONSUMERS, producer_registers, assistant_registers }
    }

    /// Whether a tile's first consumer completes a solo sweep's summaries, and not the assistant.
    pub(super) fn consumer_summarises(self) -> bool {
        self.is_solo && (self.takes_turns || !self.has_assistant)
    }

    /// The tables that go through shared memory.
    pub(super) fn tables(self, structure: &Structure) -> impl Iterator<Item = (Operand, TableLayout)> {
        let layout =
            move |table| Some((table, TableLayout::of(structure, table, [UNIT_ROWS as u32, self.table_keys])?));
        [Operand::Bias, Operand::Mask].into_iter().filter(move |_| self.table_slots > 0).filter_map(layout)
    }

    /// The tiles that may be announced at once. A ring whose length is a power of two takes fewer registers to follow.
    pub(super) fn records(self, structure: &Structure) -> u32 {
        match self.stages {
            _ if self.takes_turns => 8,
            1 if !structure.maps.is_empty() => 2,
            _ => 4,
        }
    }

    /// Eight records are too many for the header, and are padded to be a buffer of their own.
    pub(super) fn record_bytes(self) -> u32 {
        if self.takes_turns { RECORD_BYTES.next_power_of_two() } else { RECORD_BYTES }
    }

    /// Whether the gradients of the scores are needed.
    pub(super) fn needs_ds(self) -> bool {
        self.dq || self.dk || self.dbias
    }

    /// The consumers that share a tile.
    pub(super) fn sharers(self) -> u32 {
        if self.takes_turns { 1 } else { Self::CONSUMERS }
    }

    /// The slots of a ring that the `group`th consumer uses.
    pub(super) fn own_slots(self, ring: Ring, group: I32) -> Ring {
        if self.takes_turns { ring.every_other(group) } else { ring }
    }

    pub(super) fn value_slots(self) -> u32 {
        if self.takes_turns { self.key_slots } else { 1 }
    }

    /// The units of out that shared memory holds.
    pub(super) fn out_slots(self) -> u32 {
        u32::from(self.is_solo) * (self.stages - u32::from(!self.takes_turns))
    }

    pub(super) fn summary_bytes(self) -> u32 {
        (if self.is_solo { 2 * Self::SOLO_UNITS } else { self.stages } * summary::BYTES).max(SharedMemory::ALIGNMENT)
    }

    /// The columns of dQ in each of a step's parcels.
    pub(super) fn chunks(self, structure: &Structure) -> Vec<Range<u32>> {
        let columns = self.shapes(structure).q.columns * u32::from(self.dq);
        (0..columns).step_by(self.chunk as usize).map(|first| first..columns.min(first + self.chunk)).collect()
    }

    /// Room for a chunk in float32; and without an assistant, for twice its panels of dK and dV.
    pub(super) fn outbox_bytes(self, structure: &Structure) -> u32 {
        let panel = self.shapes(structure).panel;
        let rounded = self.chunk.div_ceil(panel.columns) * panel.bytes();
        if self.has_assistant { rounded.max(self.chunk * summary::COLUMN_BYTES) } else { 2 * rounded }
    }

    pub(super) fn shapes(self, structure: &Structure) -> Shapes {
        let shape = |rows, width| TileShape::holding(rows, width, self.swizzle);
        let (unit, keys) = (UNIT_ROWS as u32, self.sharers() * UNIT_ROWS as u32);
        Shapes {
            q: shape(unit, structure.qk_width),
            dout: shape(unit, structure.v_width),
            k: shape(keys, structure.qk_width),
            v: shape(keys, structure.v_width),
            ds: match self.mirrors_bias {
                true => TileShape::holding(unit, keys, Swizzle::B128),
                false => TileShape::holding(keys, unit, Swizzle::B128),
            },
            panel: shape(unit, self.swizzle.columns()),
        }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let wanted = [(self.dq, "dq "), (self.dk, "dk "), (self.dv, "dv "), (self.dbias, "dbias ")];
        wanted.into_iter().filter(|(is_wanted, _)| *is_wanted).try_for_each(|(_, name)| f.write_str(name))?;
        write!(f, "in {UNIT_ROWS}x{} tiles, {} stages", Self::TILE_KEYS, self.stages)?;
        f.write_str(if self.is_solo { ", solo" } else { "" })
    }
}
