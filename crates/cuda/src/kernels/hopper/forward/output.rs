//! Writing results. Each warp stores its own 16 rows, so none waits for another.

use rapt_core::{DType, Operand, Sequences};
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use crate::kernels::addressing::{ElementRow, Elements, Rows, Tiles};
use crate::kernels::hopper::store_through;
use crate::kernels::schedule::Unit;
use crate::kernels::softmax::Totals;
use crate::kernels::{Call, Structure, dropout};

enum Destination {
    /// Through a buffer for each warp, and the copy engine.
    Staged { tiles: Tiles, buffers: Shared },
    /// Straight from registers: two columns at a time if `paired`.
    Direct { elements: Elements, is_single: bool, paired: bool },
}

pub struct Output {
    half: Half,
    width: i32,
    queries: Sequences,
    out: Destination,
    lse: Option<Elements>,
    stats: Option<Elements>,
    /// What dropout multiplies the kept weights by.
    gain: Option<F32>,
}

impl Output {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        staging: Option<TileShape>,
        warps: u32,
    ) -> Self {
        let out = match staging {
            Some(shape) => Destination::Staged {
                tiles: Tiles::declare(parameters, Operand::Out, shape),
                buffers: shared.reserve(warps * shape.bytes()),
            },
            None => Destination::Direct {
                elements: Elements::declare(parameters, Operand::Out),
                is_single: structure.dtypes[Operand::Out] == DType::F32,
                paired: structure.tileable_out && structure.v_width.is_multiple_of(2),
            },
        };
        let [lse, stats] =
            [Operand::Lse, Operand::Stats].map(|operand| Elements::declare_given(parameters, structure, operand));
        let gain = structure.has_dropout.then(|| dropout::declare_gain(parameters));
        Self {
            half: structure.half,
            width: structure.v_width as i32,
            queries: structure.queries,
            out,
            lse,
            stats,
            gain,
        }
    }

    pub fn warm(&self) {
        if let Destination::Staged { tiles, .. } = &self.out {
            tiles.warm();
        }
    }

    /// Normalises and writes the rows of `unit` from `warp_row`. Padding, and rows that saw no key, get zeros.
    pub fn store(&self, unit: Unit, warp: I32, warp_row: I32, out: &Accumulator, totals: Totals) {
        let (span, first) = (unit.queries(), unit.first_row() + warp_row);
        let rows = Rows { count: span.room, ..Rows::of(self.queries, unit.sequence(), unit.head(), span) };
        when(first.lt(rows.count).any_in_warp(), || {
            let queries = [0, 1].map(|row| first + Accumulator::row_in_warp(row));
            let is_padding = queries.map(|query| self.queries.used.map_or(var(false), |_| query.ge(span.len)));
            let is_blank = [0, 1].map(|row| totals.factors[row].eq(f32::INFINITY) | is_padding[row]);
            // Multiplying by zero would not do: these rows may hold NaN.
            rarely((is_blank[0] | is_blank[1]).any_in_warp(), || {
                out.update(|value, row, _| is_blank[row].select(0.0, value));
                totals.clear_rows(is_blank);
            });
            out.scale_rows(totals.factors.map(|factor| self.gain.map_or(factor, |gain| factor * gain)));

            match &self.out {
                Destination::Staged { tiles, buffers } => {
                    let buffer = buffers.plus(warp * tiles.shape.bytes() as i32);
                    for (index, part) in (0..).zip(out.split(tiles.shape.columns)) {
                        store_through(buffer, self.half, &[(tiles, index * tiles.shape.columns, part)], rows, first);
                    }
                }
                Destination::Direct { elements, is_single, paired } => {
                    for (row, query) in queries.into_iter().enumerate() {
                        when(query.lt(rows.count), || {
                            self.write_row(elements.token(rows, query), &out.row(row), *is_single, *paired)
                        });
                    }
                }
            }
            let query = Totals::own_row(queries);
            when((lane() & 2).eq(0) & query.lt(rows.count), || {
                if let Some(lse) = &self.lse {
                    lse.token(rows, query).start.store(totals.lse);
                }
                if let Some(stats) = &self.stats {
                    let stats = stats.token(rows, query);
                    stats.start.store(totals.reference);
                    stats.at(var(1)).store(totals.log_sum);
                }
            });
        });
    }

    /// Shared memory must outlive the copies out of it.
    pub fn finish(&self) {
        if let Destination::Staged { .. } = self.out {
            await_store_sources();
        }
    }

    fn write_row(&self, to: ElementRow, values: &[F32], is_single: bool, paired: bool) {
        let (first, bytes) = (Accumulator::first_column(), if is_single { 4 } else { 2 });
        let start = to.start.plus((first * bytes).widen());
        for (index, values) in (0..).step_by(1 + usize::from(paired)).zip(values.chunks(1 + usize::from(paired))) {
            let offset = Accumulator::column_offset(index);
            let write = || {
                let address = if paired { start.plus(i64::from(offset * bytes)) } else { to.at(first + offset) };
                match is_single {
                    true => address.store_all(values),
                    false => address
                        .store_bytes(2 * values.len(), U32::pack(self.half, [values[0], values[values.len() - 1]])),
                }
            };
            // Only the last eight columns can overhang the true width.
            if offset | 7 < self.width { write() } else { when((first + offset).lt(self.width), write) }
        }
    }
}
