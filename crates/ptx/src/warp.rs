//! Matrix products of one warp, which every GPU from `sm_80` on has. They are done when they return.
//!
//! A warp may sum several blocks of 16 rows at once, which then share each load of the right operand.

use crate::ir::{Address, Half, Op};
use crate::record::emit;
use crate::{Accumulator, F32, Fragments, I32, Reg, Shared, SharedTile, TileShape, U32, lane};

/// `sum += a · b` for 16 rows and 8 columns. The depth is 16 if `a` has four registers and `b` two, or 8 with half
/// as many. `a` is laid out as [`Fragments`] are; lane `4n + p` holds rows `2p` and `2p + 1` of each eight in column `n`
/// of `b`.
pub fn mma(ty: Half, sum: [F32; 4], a: &[U32], b: &[U32]) {
    assert!(matches!((a.len(), b.len()), (4, 2) | (2, 1)));
    let [a, b] = [a, b].map(|pairs| pairs.iter().map(|pair| pair.0).collect());
    emit(Op::Mma { ty, sum: sum.map(|element| element.0), a, b });
}

/// Reads one, two or four 8×8 matrices, whose rows of 16 bytes lanes 0 to 7, 8 to 15 and so on point at.
///
/// Lane `4r + p` gets elements `2p` and `2p + 1` of each one's row `r` or, if `transposed`, of its column `r`.
pub fn load_matrices<const COUNT: usize>(rows: Shared, transposed: bool) -> [U32; COUNT] {
    load(rows.address(), COUNT, transposed).try_into().expect("a register for each matrix")
}

fn load(from: Address, count: usize, transposed: bool) -> Vec<U32> {
    let pairs: Vec<U32> = (0..count).map(|_| Reg::undefined()).collect();
    emit(Op::LoadMatrix { dst: pairs.iter().map(|pair| pair.0).collect(), from, transposed });
    pairs
}

/// Part of a [`SharedTile`], which may start at any multiple of 8 rows and columns.
#[derive(Clone, Copy)]
pub struct Window<'a> {
    tile: SharedTile<'a>,
    first_column: Option<I32>,
    rows: u32,
    columns: u32,
}

impl<'a> From<SharedTile<'a>> for Window<'a> {
    fn from(tile: SharedTile<'a>) -> Self {
        Self { tile, first_column: None, rows: tile.shape.rows, columns: tile.shape.columns }
    }
}

impl Window<'_> {
    /// The `count` rows from `first` on.
    pub fn rows(self, first: I32, count: u32) -> Self {
        Self { tile: self.tile.rows_from(first), rows: count, ..self }
    }

    /// The `count` columns from `first` on.
    pub fn columns(self, first: I32, count: u32) -> Self {
        Self { first_column: Some(self.first_column.map_or(first, |own| own + first)), columns: count, ..self }
    }

    /// The first 16 rows, in the warp's registers.
    pub fn read(self) -> Fragments {
        let blocks = self.blocks(Order::Down, false);
        Fragments(steps(self.columns).flat_map(|(column, width)| blocks.load(0, column, width / 4)).collect())
    }

    /// Writes the first 16 rows with plain stores, which unlike [`SharedTile::write`] cost no more on older GPUs.
    pub fn write(self, fragments: &Fragments) {
        let places = self.places(Accumulator::row_in_warp(0), Accumulator::first_column(), 8);
        for (index, &pair) in (0..).zip(&fragments.0) {
            let Address { offset, .. } = places.address(index % 2 * 8, index / 2 * 8);
            places.first(index / 2 * 8).plus(offset).store_all(&[pair]);
        }
    }

    /// Writes the warp's 16 rows as the first 16 columns, for [`publish_shared`](crate::publish_shared) to follow.
    pub fn write_transposed(self, fragments: &Fragments) {
        let places = self.blocks(Order::Across, true).places;
        for (row, block) in (0..).step_by(16).zip(fragments.0.chunks(4)) {
            let values = block.iter().map(|pair| pair.0).collect();
            emit(Op::StoreMatrix { to: places.address(row, 0), values, transposed: true });
        }
    }

    /// Where the element at `row` and `column` lies, and those a multiple of `step` columns further on.
    fn places(self, row: I32, column: I32, step: u32) -> Places {
        let shape = self.tile.shape;
        let (row_bytes, panel_columns) = (shape.row_bytes() as i32, shape.panel_columns());
        let row_offset = row * row_bytes;
        let swizzle = (row_offset >> 3) & (row_bytes - 16);
        let place = |further: u32| match self.first_column {
            None => row_offset + ((column * 2) ^ swizzle ^ (2 * further as i32)),
            Some(first) => {
                let column = first + column + further as i32;
                let panel = (column >> panel_columns.ilog2() as i32) * shape.panel_bytes() as i32;
                panel + row_offset + (((column * 2) & (row_bytes - 1)) ^ swizzle)
            }
        };
        let within_panel = (0..panel_columns.min(self.columns)).step_by(step as usize);
        Places { firsts: within_panel.map(|further| self.tile.start.plus(place(further))).collect(), shape, step }
    }

    fn blocks(self, order: Order, transposed: bool) -> Blocks {
        let lane = lane();
        let (row, column) = match order {
            Order::Down => (lane & 15, (lane & 16) >> 1),
            Order::Across => ((lane & 7) + ((lane & 16) >> 1), lane & 8),
        };
        Blocks { places: self.places(row, column, 16), transposed }
    }
}

/// A thread's addresses in one panel. All others lie at constant offsets from those.
struct Places {
    firsts: Vec<Shared>,
    shape: TileShape,
    step: u32,
}

impl Places {
    fn first(&self, column: u32) -> Shared {
        self.firsts[(column % self.shape.panel_columns() / self.step) as usize]
    }

    fn address(&self, row: u32, column: u32) -> Address {
        let offset = column / self.shape.panel_columns() * self.shape.panel_bytes() + row * self.shape.row_bytes();
        Address { offset: offset as i32, ..self.first(column).address() }
    }
}

/// Which quarter of a 16×16 block follows the upper left one. An operand's registers must be neighbours, so the wrong
/// order costs moves.
#[derive(Clone, Copy)]
enum Order {
    Down,
    Across,
}

struct Blocks {
    places: Places,
    transposed: bool,
}

impl Blocks {
    /// The first `quarters` of the block at `row` and `column`.
    fn load(&self, row: u32, column: u32, quarters: u32) -> Vec<U32> {
        load(self.places.address(row, column), quarters as usize, self.transposed)
    }
}

/// A start and a length.
type Step = (u32, u32);

/// Each 16 of `count`, and the 8 that may remain.
fn steps(count: u32) -> impl Iterator<Item = Step> {
    (0..count).step_by(16).map(move |start| (start, (count - start).min(16)))
}

/// The left operand of a product: 16 rows for each sum.
#[derive(Clone, Copy)]
pub enum Left<'a> {
    /// In the warp's registers.
    Registers(&'a [Fragments]),
    /// The first rows of a matrix.
    Rows(Window<'a>),
    /// The first columns of a matrix, turned into rows.
    Columns(Window<'a>),
}

impl<'a> Left<'a> {
    fn depth(self) -> u32 {
        match self {
            Self::Registers(blocks) => blocks[0].columns(),
            Self::Rows(window) => window.columns,
            Self::Columns(window) => window.rows,
        }
    }

    /// Gives a block's registers for a step.
    fn reader(self) -> Box<dyn Fn(u32, Step) -> Vec<U32> + 'a> {
        match self {
            Self::Registers(blocks) => Box::new(move |block, (start, length)| {
                blocks[block as usize].0[start as usize / 4..][..length as usize / 4].to_vec()
            }),
            Self::Rows(window) => {
                let blocks = window.blocks(Order::Down, false);
                Box::new(move |block, (start, length)| blocks.load(16 * block, start, length / 4))
            }
            Self::Columns(window) => {
                let blocks = window.blocks(Order::Across, true);
                Box::new(move |block, (start, length)| blocks.load(start, 16 * block, length / 4))
            }
        }
    }
}

/// `sums += a · bᵀ`, over all columns of `b` and as many of its rows as a sum has columns.
pub fn add_product_transposed<'a>(ty: Half, sums: &[Accumulator], a: Left, b: impl Into<Window<'a>>) {
    let b = b.into();
    let (whole, last) = (b.blocks(Order::Across, false), b.blocks(Order::Down, false));
    add_products(ty, sums, a, b.columns, |(start, length), (column, width)| {
        if length == 16 { &whole } else { &last }.load(column, start, length * width / 64)
    });
}

/// `sums += a · b`, over as many rows of `b` as `a` has columns, and as many of its columns as a sum has.
pub fn add_product<'a>(ty: Half, sums: &[Accumulator], a: Left, b: impl Into<Window<'a>>) {
    let b = b.into();
    let (whole, last) = (b.blocks(Order::Down, true), b.blocks(Order::Across, true));
    add_products(ty, sums, a, a.depth(), |(start, length), (column, width)| {
        if length == 16 { &whole } else { &last }.load(start, column, length * width / 64)
    });
}

/// `b` gives the right operand's registers for a step of the depth and a step of the columns.
fn add_products(ty: Half, sums: &[Accumulator], a: Left, depth: u32, b: impl Fn(Step, Step) -> Vec<U32>) {
    let read = a.reader();
    for step in steps(depth) {
        let a: Vec<_> = (0..sums.len() as u32).map(|block| read(block, step)).collect();
        for columns in steps(sums[0].columns()) {
            for (eight, b) in (columns.0 as usize / 8..).zip(b(step, columns).chunks(step.1 as usize / 8)) {
                sums.iter().zip(&a).for_each(|(sum, a)| mma(ty, sum.0.as_chunks().0[eight], a, b));
            }
        }
    }
}
