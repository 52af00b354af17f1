//! Brings tiles of a dense mask or bias through shared memory, and reads them as an accumulator's entries.
//!
//! Entries outside the table may be anything: they belong to scores that are hidden anyway.

use std::cell::Cell;

use rapt_core::{BlockMap, DType, Operand, Operands, Problem, View};
use rapt_ptx::device::{Swizzle, TensorMap};
use rapt_ptx::ir::Half;
use rapt_ptx::warp::load_matrices;
use rapt_ptx::*;

use super::addressing::{Elements, is_tileable};
use super::scores::Term;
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
                let (first, stride) = (self.first_entry(elements, corner), elements.stride(2));
                let start = first.plus((var(0) - within_chunk(first.0)).widen());
                // Whatever lies past the end of a row or a matrix may be read along, as long as it is the table's.
                let (is_rows, queries) = (self.layout.route == Route::Rows, i64::from(self.layout.queries));
                let reach = if is_rows {
                    start.plus(stride * queries + i64::from(self.layout.pitch()))
                } else {
                    start.plus(i64::from(self.layout.span_bytes()))
                };
                let is_inner = reach.0.le(end.0) & stride.cast::<u64>().lt(i32::MAX as u64 / queries as u64);
                match is_rows {
                    true => branch(
                        is_inner,
                        || self.copy_inner_rows(to, first, stride),
                        || self.copy_rows(to, first, stride, corner),
                    ),
                    false => branch(
                        is_inner,
                        || self.copy_inner_span(to, start),
                        || self.copy_span(to, first, stride, corner),
                    ),
                }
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

    /// A thread's entries of a warp's block, by row and index as in an [`Accumulator`]. The block starts at these
    /// multiples of 16 in the tile, and its rows are queries or, if `transposed`, keys. A reader serves one branch.
    pub fn reader<'a>(
        &'a self,
        tile: Shared,
        shift: I32,
        [first_query, first_key]: [I32; 2],
        transposed: bool,
    ) -> Box<dyn Fn(usize, usize) -> Term + 'a> {
        let layout = self.layout;
        if let (Route::Tensor, DType::F16 | DType::BF16) = (layout.route, layout.dtype) {
            return Box::new(self.matrix_reader(tile, [first_query, first_key], transposed));
        }
        let turned = move |[row, column]: [I32; 2]| if transposed { [column, row] } else { [row, column] };
        let [own_query, own_key] = turned([Accumulator::row_in_warp(0), Accumulator::first_column()]);
        let (own_query, own_byte) = (first_query + own_query, (first_key + own_key) * layout.entry_bytes());
        let stride =
            if let Source::Rows(elements, _) = &self.source { low_word(elements.stride(2).cast()) } else { var(0) };
        let pairs = [None; 2].map(Cell::new);
        Box::new(move |row, index| {
            let offsets = [8 * row as i32, Accumulator::column_offset(index)];
            let [query, key] = if transposed { [offsets[1], offsets[0]] } else { offsets };
            let byte = key * layout.entry_bytes();
            let address = match layout.route {
                Route::Tensor => self.swizzled(tile, [own_query, own_byte], [query, byte]),
                Route::OneRow => tile.plus(shift + own_byte).plus(byte),
                Route::Span => tile.plus(shift + own_byte + (own_query + query) * stride).plus(byte),
                Route::Rows => {
                    let start = (shift + (own_query + query % PERIOD) * stride) & (CHUNK_BYTES - 1);
                    tile.plus(own_query * layout.pitch() + start + own_byte).plus(query * layout.pitch() + byte)
                }
            };
            if layout.route != Route::Tensor || transposed {
                return Term::Fetched(address.load_bytes(layout.dtype.bytes()), layout.dtype);
            }
            // Neighbours in an aligned row take one load.
            let pair = remembered(&pairs[row], index / 2, || {
                let first = address.plus(-(index as i32 % 2) * layout.entry_bytes());
                if layout.dtype == DType::Bool {
                    let both = first.load_bytes(2);
                    [both & 0xFF, both & 0xFF00]
                } else {
                    first.load_all()
                }
            });
            Term::Fetched(pair[index % 2], layout.dtype)
        })
    }

    /// Reads 16×16 entries at a time.
    fn matrix_reader(
        &self,
        tile: Shared,
        [first_query, first_key]: [I32; 2],
        transposed: bool,
    ) -> impl Fn(usize, usize) -> Term {
        let half = if self.layout.dtype == DType::F16 { Half::F16 } else { Half::BF16 };
        let lane = lane();
        let (query, byte) = match transposed {
            false => (lane & 15, lane & 16),
            true => ((lane & 7) + ((lane & 16) >> 1), (lane & 8) << 1),
        };
        let (own, square) = ([first_query + query, first_key * 2 + byte], Cell::new(None));
        move |row, index| {
            let pairs = remembered(&square, index / 4, || {
                let further = 16 * (index / 4) as i32;
                load_matrices::<4>(
                    self.swizzled(tile, own, if transposed { [further, 0] } else { [0, 2 * further] }),
                    transposed,
                )
            });
            Term::Float(pairs[index / 2 % 2 * 2 + row].unpack(half)[index % 2])
        }
    }

    /// The address of a byte of a row, each given as a thread's own part and a constant. The assembler then shares
    /// the arithmetic among the entries.
    fn swizzled(&self, tile: Shared, [own_query, own_byte]: [I32; 2], [query, byte]: [i32; 2]) -> Shared {
        let shape = self.layout.panels();
        let (row_bytes, panel_bytes) = (shape.row_bytes() as i32, shape.panel_bytes() as i32);
        let (row_offset, near_byte) = ((own_query + query % 8) * row_bytes, own_byte + byte % row_bytes);
        let within_row = (near_byte & (row_bytes - 1)) ^ ((row_offset >> 3) & (row_bytes - CHUNK_BYTES));
        let near = (near_byte >> row_bytes.ilog2() as i32) * panel_bytes + row_offset + within_row;
        tile.plus(near).plus(byte / row_bytes * panel_bytes + query / 8 * 8 * row_bytes)
    }

    /// Each lane takes one chunk of every [`PERIOD`]th row at a time.
    fn copy_inner_rows(&self, tile: Shared, first: Global, stride: I64) {
        let (layout, shift, stride) = (self.layout, within_chunk(first.0), low_word(stride.cast()));
        let start = first.plus((var(0) - shift).widen());
        deal_all(PERIOD * layout.pitch() / CHUNK_BYTES, |first| {
            let item = lane() + first;
            let (row, chunk) = Divisor::constant(layout.pitch() / CHUNK_BYTES).divide(item);
            let offset = ((shift + row * stride) & -CHUNK_BYTES) + chunk * CHUNK_BYTES;
            for further in (0..layout.queries as i32).step_by(PERIOD as usize) {
                let from = start.plus(U64::join([(offset + stride * further).cast(), var(0)]).cast::<i64>());
                copy_whole(
                    CHUNK_BYTES as u32,
                    tile.plus(item * CHUNK_BYTES).plus(further * layout.pitch()),
                    from,
                    None,
                );
            }
        });
    }

    /// Likewise, but reads nothing past a row's end or the last row.
    fn copy_rows(&self, tile: Shared, first: Global, stride: I64, corner: Corner) {
        let (layout, (row_bytes, last_row)) = (self.layout, self.extent(corner));
        deal(var(PERIOD * layout.pitch() / CHUNK_BYTES), |item| {
            let (row, chunk) = Divisor::constant(layout.pitch() / CHUNK_BYTES).divide(item);
            let start = first.plus(row.min(last_row).widen() * stride);
            let offset = chunk * CHUNK_BYTES - within_chunk(start.0);
            let bytes = (row_bytes - offset).min(CHUNK_BYTES).max(0);
            let mut from = start.plus(bytes.gt(0).select(offset, offset - chunk * CHUNK_BYTES).widen());
            for further in (0..layout.queries as i32).step_by(PERIOD as usize) {
                let exists = (last_row - row).ge(further);
                if further > 0 {
                    from = from.plus(exists.select(stride * i64::from(PERIOD), 0));
                }
                copy_chunk(tile.plus(item * CHUNK_BYTES).plus(further * layout.pitch()), from, exists.select(bytes, 0));
            }
        });
    }

    fn copy_inner_span(&self, tile: Shared, start: Global) {
        deal_all(self.layout.span_bytes() as i32 / CHUNK_BYTES, |first| {
            let [own, offset] = [lane() * CHUNK_BYTES, var(first * CHUNK_BYTES)];
            copy_whole(
                CHUNK_BYTES as u32,
                tile.plus(own).plus(offset),
                start.plus(own.widen()).plus(offset.widen()),
                None,
            );
        });
    }

    /// Zeros follow the span as far as readers look.
    fn copy_span(&self, tile: Shared, first: Global, stride: I64, corner: Corner) {
        let (layout, stride, (row_bytes, last_row)) = (self.layout, low_word(stride.cast()), self.extent(corner));
        let (shift, rows) = (within_chunk(first.0), layout.queries as i32 - 1);
        let (start, end) = (first.plus((var(0) - shift).widen()), shift + last_row.min(rows) * stride + row_bytes);
        deal(Divisor::constant(CHUNK_BYTES).divide_up(stride * rows + layout.pitch()), |chunk| {
            let offset = chunk * CHUNK_BYTES;
            let bytes = (end - offset).min(CHUNK_BYTES).max(0);
            copy_chunk(tile.plus(offset), start.plus(bytes.gt(0).select(offset, 0).widen()), bytes);
        });
    }

    /// The bytes that each of a tile's rows has in the table, and how many rows follow the first there.
    fn extent(&self, corner: Corner) -> (I32, I32) {
        let entry_bytes = self.layout.entry_bytes();
        let keys = (self.last[1] - corner.key + 1).min(self.layout.row_bytes as i32 / entry_bytes);
        (keys * entry_bytes, self.last[0] - corner.query)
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

/// Deals `count` items round the lanes. If those left a loop at different times, the assembler might not make them
/// meet again.
fn deal(count: I32, body: impl FnOnce(I32)) {
    for_each(0, count, WARP as i32, |first| when((first + lane()).lt(count), || body(first + lane())));
}

/// Likewise, without a loop. `body` is given the first lane's item.
fn deal_all(count: i32, body: impl Fn(i32)) {
    for first in (0..count).step_by(WARP as usize) {
        when(lane().lt(count - first), || body(first));
    }
}

/// The value kept for `key`, which replaces any other.
fn remembered<T: Copy>(kept: &Cell<Option<(usize, T)>>, key: usize, make: impl FnOnce() -> T) -> T {
    let entry = kept.get().filter(|&(known, _)| known == key).unwrap_or_else(|| (key, make()));
    kept.set(Some(entry));
    entry.1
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
