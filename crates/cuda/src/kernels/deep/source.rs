//! How a sweep reaches one operand: its tiles and, for float32, its magnitudes and its exact elements.

use std::ops::Range;

use rapt_core::{DType, Operand, View};
use rapt_ptx::*;

use super::sweep::width;
use super::{Engine, Sweep, split};
use crate::kernels::addressing::{ElementRow, Elements, Rows, Tiles};
use crate::kernels::pages::{PageTable, PagedRows, Place};
use crate::kernels::{Call, Structure};

/// The rows of one head that may be looked at: from `first` up to the count of `rows`. There is at least one.
#[derive(Clone, Copy)]
pub struct Tokens {
    pub rows: Rows,
    pub first: I32,
}

pub struct Source {
    route: Route,
    pages: Option<PageTable>,
    /// A float32 operand as the caller gave it, and its magnitudes if the workspace has its terms.
    exact: Option<Elements>,
    magnitudes: Option<Elements>,
    /// Its columns do not matter.
    shape: TileShape,
}

enum Route {
    Tiles(Tiles),
    Rows(PagedRows),
}

/// Whether warps copy a sweep's tiles themselves.
pub fn is_gathered(structure: &Structure, sweep: &Sweep) -> bool {
    sweep.engine == Engine::Warp || structure.paging.is_some()
}

impl Source {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        structure: &Structure,
        sweep: &Sweep,
        side: usize,
        is_own: bool,
    ) -> Self {
        let (operand, is_single) = (sweep.operand(side, is_own), structure.is_single());
        let has_terms = split::operands(structure).any(|split| split == operand);
        // A raw element is moved as two of 16 bits.
        let halves = if is_single && !has_terms { 2 } else { 1 };
        let tensor = move |call: &Call| {
            let (address, view) = if has_terms { split::part(operand, 0)(call) } else { call.tensor(operand) };
            let ([entries, heads, tokens, width], [entry, head, token, _]) =
                (view.shape, view.strides.map(|n| n.wrapping_mul(halves)));
            let shape = [entries, heads, tokens, width * halves as usize];
            (address, View { dtype: DType::F16, shape, strides: [entry, head, token, 1], ..view })
        };
        let width = halves as u32 * width(structure, side);
        let shape = sweep.shape(structure, is_own, width);
        let is_paged = structure.paging.is_some() && matches!(operand, Operand::K | Operand::V);
        Self {
            route: match is_gathered(structure, sweep) {
                true => Route::Rows(PagedRows::over(Elements::declare_at(parameters, tensor), shape, width)),
                false => Route::Tiles(Tiles::declare_at(parameters, tensor, shape)),
            },
            pages: is_paged.then(|| PageTable::declare(parameters, structure)),
            exact: is_single.then(|| Elements::declare_at(parameters, move |call| call.given(operand))),
            magnitudes: has_terms.then(|| Elements::declare_at(parameters, split::part(operand, 1))),
            shape,
        }
    }

    /// Whether its rows arrive as float32.
    pub fn is_raw(&self) -> bool {
        self.exact.is_some() && self.magnitudes.is_none()
    }

    /// Each term's tile, where so many `columns` of all lie from `start` on.
    pub fn terms<'a>(&self, start: &'a Shared, offset: impl Value<i32>, columns: u32) -> Vec<SharedTile<'a>> {
        let shape = TileShape { columns: columns.next_multiple_of(8), ..self.shape };
        let first = shape.at(start).moved(offset);
        [first].into_iter().chain(self.exact.is_some().then(|| first.followed_by(shape))).collect()
    }

    /// The tile in which whole raw rows arrive, in the place of these terms.
    pub fn raw_tile<'a>(terms: &[SharedTile<'a>]) -> SharedTile<'a> {
        terms[0].columns(0..2 * terms[0].shape().columns)
    }

    /// Starts filling `terms` with these columns of the rows from `first` on. The whole warp calls it.
    pub fn load(&self, terms: &[SharedTile], done: Barrier, tokens: Tokens, first: I32, columns: Range<u32>) {
        let raw = [Self::raw_tile(terms)];
        let (terms, columns) = if self.is_raw() { (&raw[..], 0..2 * columns.end) } else { (terms, columns) };
        let heads = (0..).map(|term| tokens.rows.head * terms.len() as i32 + term).zip(terms);
        match &self.route {
            Route::Tiles(tiles) => when(elect(), || {
                heads.for_each(|(head, &tile)| {
                    tiles.load_columns(tile, columns.start, done, Rows { head, ..tokens.rows }, first)
                });
            }),
            Route::Rows(rows) => {
                let (rows, heads) = (rows.columns(columns), heads.collect::<Vec<_>>());
                for row in (0..self.shape.rows).step_by(WARP as usize) {
                    let place = self.place(tokens, first + lane().min(self.shape.rows as i32 - 1) + row as i32);
                    heads
                        .iter()
                        .for_each(|&(head, &tile)| rows.copy(tile, head, row, place, tokens.rows.count - first));
                }
            }
        }
    }

    /// A row's signed magnitude, if the workspace has it: zero outside `tokens`, and NaN on a page that does not exist.
    pub fn magnitude(&self, tokens: Tokens, token: I32) -> Option<F32> {
        let (magnitudes, place) = (self.magnitudes.as_ref()?, self.place(tokens, token));
        let magnitude: F32 = magnitudes.row(place.page, tokens.rows.head, place.row).start.load();
        let is_inside = token.ge(tokens.first) & token.lt(tokens.rows.count);
        Some(is_inside.select(place.is_bad.select(f32::NAN, magnitude), 0.0))
    }

    /// A row of a split operand, as the caller gave it.
    pub fn exact_row(&self, tokens: Tokens, token: I32) -> ElementRow {
        let (given, place) = (self.exact.as_ref().expect("the operand is split"), self.place(tokens, token));
        given.row(place.page, tokens.rows.head, place.row)
    }

    /// Where a row lies, or else the nearest of `tokens`.
    fn place(&self, Tokens { rows, first }: Tokens, token: I32) -> Place {
        let token = token.max(first).min(rows.count - 1);
        match &self.pages {
            Some(table) => table.check(rows, table.look_up(rows, token)),
            None => Place { page: rows.entry, row: rows.start + token, is_bad: var(false) },
        }
    }
}
