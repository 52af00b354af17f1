//! Brings tiles of a dense mask or bias through shared memory, and reads them as an accumulator's entries.
//!
//! Entries outside the table may be anything: they belong to scores that are hidden anyway.

mod copy;
mod read;

use rapt_core::{BlockMap, DType, Operand, Operands, Problem, View};
use rapt_ptx::device::{Swizzle, TensorMap};
use rapt_ptx::*;

use super::addressing::{Elements, is_tileable};
use super::{Call, Structure};

/// Rows this many apart lie alike in their chunks, whatever the stride.
const PERIOD: i32 = CHUNK_BYTES;
/// The longest stride at which the rows of a tile are copied as one span.
const CLOSE_STRIDE: u32 = 63;
/// An aligned copy of a table pays for its kernel if the call has this many blocks of scores, and reads each entry
/// this often. It must also stay in the cache.
const FEWEST_BLOCKS: usize = 2048;
const FEWEST_READS: usize = 16;
const MOST_COPIED_ENTRIES: usize = 1 << 22;

/// How a table whose rows are contiguous is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// By the copy engine, into swizzled panels; from a copy in the workspace, if it cannot reach the table.
    Tensor,
    /// With `cp.async`, as the aligned chunks that cover each row. Readers make up for where the row starts.
    Rows,
    /// Likewise, where rows lie so close that they are copied as one span, with whatever lies between them.
    Span,
    /// A span of the one row that all queries share.
    OneRow,
}

impl Route {
    /// Those of the problem's mask and bias.
    pub fn all(problem: &Problem) -> Operands<Self> {
        let route = |operand| {
            let view = problem.views.get(operand)?;
            let own = Self::of(view);
            Some((
                operand,
                if own != Some(Self::Span) && is_worth_copying(problem, view) { Self::Tensor } else { own? },
            ))
        };
        [Operand::Mask, Operand::Bias].into_iter().filter_map(route).collect()
    }

    fn of(view: &View) -> Option<Self> {
        match view.strides {
            _ if view.dtype == DType::F64 || view.shape.contains(&0) => None,
            [.., 0, 1] => Some(Self::OneRow),
            [.., 1] if is_tileable(view) => Some(Self::Tensor),
            [.., stride, 1] if (1..=CLOSE_STRIDE as isize).contains(&stride) => Some(Self::Span),
            [.., 1] => Some(Self::Rows),
            _ => None,
        }
    }
}

fn is_worth_copying(problem: &Problem, view: &View) -> bool {
    let distinct = (0..4).filter(|&axis| view.strides[axis] != 0).map(|axis| view.shape[axis]);
    let entries = distinct.fold(1, usize::saturating_mul);
    let scores = (problem.batch * problem.heads()).saturating_mul(view.shape[2]).saturating_mul(view.shape[3]);
    let blocks = (problem.slabs() * problem.heads()).saturating_mul(view.shape[3].div_ceil(BlockMap::SIDE));
    !view.strides[2..].contains(&0)
        && (1..=MOST_COPIED_ENTRIES.min(scores / FEWEST_READS)).contains(&entries)
        && blocks >= FEWEST_BLOCKS
}

/// A tile's first entry. Its key is a multiple of 16.
#[derive(Clone, Copy)]
pub struct Corner {
    pub sequence: I32,
    pub head: I32,
    pub query: I32,
    pub key: I32,
}

/// How a tile lies in shared memory.
#[derive(Clone, Copy)]
pub struct TableLayout {
    route: Route,
    dtype: DType,
    queries: u32,
    row_bytes: u32,
}

impl TableLayout {
    /// For tiles of this many queries and keys, both multiples of 16; absent if the table must stay in global memory.
    pub fn of(structure: &Structure, operand: Operand, [queries, keys]: [u32; 2]) -> Option<Self> {
        let (route, dtype) = (*structure.table_routes.get(operand)?, structure.working_dtype(operand));

        Some(Self { route, dtype, queries, row_bytes: keys * dtype.bytes() as u32 })
    }

    /// The size of a slot.
    pub fn bytes(self) -> u32 {
        let bytes = match self.route {
            Route::Tensor => self.panels().bytes(),
            Route::Rows => self.queries * self.pitch() as u32,
            Route::Span | Route::OneRow => self.span_bytes(),
        };
        bytes.next_multiple_of(SharedMemory::ALIGNMENT)
    }

    /// The most that a span takes, in whole chunks.
    fn span_bytes(self) -> u32 {
        let stride = if self.route == Route::Span { CLOSE_STRIDE * self.dtype.bytes() as u32 } else { 0 };
        ((self.queries - 1) * stride + self.pitch() as u32).next_multiple_of(CHUNK_BYTES as u32)
    }

    /// The tile as if its bytes were 16-bit elements.
    fn panels(self) -> TileShape {
        let divides = |swizzle: &Swizzle| self.row_bytes.is_multiple_of(*swizzle as u32);
        let swizzle = [Swizzle::B128, Swizzle::B64].into_iter().find(divides).unwrap_or(Swizzle::B32);
        TileShape::holding(self.queries, self.row_bytes / 2, swizzle)
    }

    /// A row that starts inside a chunk takes one more.
    fn pitch(self) -> i32 {
        self.row_bytes as i32 + CHUNK_BYTES
    }

    fn entry_bytes(self) -> i32 {
        self.dtype.bytes() as i32
    }
}

pub struct TableTiles {
    pub layout: TableLayout,
    source: Source,
    /// The table's last query and key. Bad lengths may reach past them.
    last: [I32; 2],
}

enum Source {
    /// With the table's last sequence and head, to which those of a broadcast axis are lowered.
    Map(TensorMapParameter, [I32; 2]),
    /// With the address past the table's highest entry.
    Rows(Elements, Global),
}

impl TableTiles {
    pub fn declare(parameters: &mut Parameters<Call>, operand: Operand, layout: TableLayout) -> Self {
        let mut last = |axis: usize| parameters.scalar(move |call| call.tensor(operand).1.shape[axis] as i32 - 1);
        let (matrices, last) = ([last(0), last(1)], [last(2), last(3)]);
        let source = match layout.route {
            Route::Tensor => {
                Source::Map(parameters.tensor_map(move |call| tensor_map(call, operand, layout)), matrices)
            }
            _ => {
                let end = |(address, view): (u64, View)| address.wrapping_add_signed(view.byte_range().end as i64);
                Source::Rows(
                    Elements::declare(parameters, operand),
                    Global(parameters.scalar(move |call| end(call.tensor(operand)))),
                )
            }
        };
        Self { layout, source, last }
    }

    /// Readies the warp that fills slots.
    pub fn warm(&self) {
        if let Source::Map(map, _) = self.source {
            when(elect(), || map.warm());
        }
    }

    /// What `done` must expect for each [`TableTiles::load`].
    pub fn expected_bytes(&self) -> u32 {
        if let Source::Map(..) = self.source { self.layout.panels().bytes() } else { 0 }
    }

    /// Starts copying a tile. A whole warp calls it, then arrives at `done`, and calls [`TableTiles::finish`] at last.
    pub fn load(&self, to: Shared, done: Barrier, corner: Corner) {
        let corner = self.inside(corner);
        match &self.source {
            Source::Map(map, [last_sequence, last_head]) => when(elect(), || {
                let shape = self.layout.panels();
                let (sequence, head) = (corner.sequence.min(*last_sequence), corner.head.min(*last_head));
                for panel in 0..shape.panels() as i32 {
                    let further = panel * shape.row_bytes() as i32 / self.layout.entry_bytes();
                    let at = [(corner.key + further).min(self.last_start()), corner.query, head, sequence, var(0)];
                    map.load_box(to.plus(panel * shape.panel_bytes() as i32), at, done);
                }
            }),
            Source::Rows(elements, end) => {
                self.copy(elements, *end, to, corner);
                sync_warp();
                done.count_copies();
            }
        }
        sync_warp();
    }

    pub fn finish(&self) {
        if let Source::Rows(..) = self.source {
            await_copies();
        }
    }

    /// What readers need to know of a tile. It is the same for all tiles of the same queries.
    pub fn shift(&self, corner: Corner) -> I32 {
        match &self.source {
            Source::Map(..) => var(0),
            Source::Rows(elements, _) => within_chunk(self.first_entry(elements, self.inside(corner)).0),
        }
    }

    fn first_entry(&self, elements: &Elements, corner: Corner) -> Global {
        let row = elements.row(corner.sequence, corner.head, corner.query);
        row.start.plus(corner.key.widen() * i64::from(self.layout.entry_bytes()))
    }

    fn inside(&self, corner: Corner) -> Corner {
        Corner { query: corner.query.min(self.last[0]), key: corner.key.min(self.last_start()), ..corner }
    }

    /// The last key at which a copy may start.
    fn last_start(&self) -> I32 {
        self.last[1] & -16
    }
}

fn low_word(number: U64) -> I32 {
    number.halves()[0].cast()
}

fn within_chunk(address: U64) -> I32 {
    low_word(address) & (CHUNK_BYTES - 1)
}

fn tensor_map(call: &Call, operand: Operand, layout: TableLayout) -> TensorMap {
    let (address, view) = call.tensor(operand);
    let (element_bytes, shape) = (view.dtype.bytes() as u32, layout.panels());
    let [sequences, heads, queries, keys] = view.shape.map(|size| size as u64);
    let [sequence, head, query, _] = view.strides.map(|stride| stride as u64 * u64::from(element_bytes));
    TensorMap {
        address,
        element_bytes,
        shape: [keys, queries, heads, sequences, 1],
        strides: [query, head, sequence, 0],
        tile: [shape.row_bytes() / element_bytes, shape.rows, 1, 1, 1],
        swizzle: shape.swizzle,
        fetches_wide: false,
    }
}
