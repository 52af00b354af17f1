//! Sums of one row. Unfused attention gets those exactly, whereas two terms may miss an element's last bit.

use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::blend::Blend;
use super::consumer::Consumer;
use super::split::UNSCALE;
use super::sweep::width;
use super::tiles::{Block, Tile};

/// How far that bit and a rounding can take a result.
const SPLIT_ERROR: f32 = 2.0 * f32::EPSILON;

/// For each of the thread's rows, the latest streamed row whose weight may have been all of its sum.
pub(super) struct Lone {
    /// Whether the thread has such a weight in the latest block.
    pub is_near: [Pred; 2],
    /// Its [number](Tile::number), or −1.
    numbers: [I32; 2],
}

impl Lone {
    pub fn new() -> Self {
        Self { is_near: [var(false), var(false)], numbers: [var(-1), var(-1)] }
    }

    /// Looks at the `leading` terms of a block's scaled weights, where a lone one is exactly 2¹⁴.
    pub fn find(&self, tile: Tile, block: Block, leading: &Fragments) {
        rarely((self.is_near[0] | self.is_near[1]).any_in_warp(), || {
            let terms =
                Accumulator::from_registers(leading.pairs().iter().flat_map(|pair| pair.unpack(Half::F16)).collect());
            for row in 0..2 {
                let latest = |found, (index, term): (usize, F32)| {
                    term.eq(UNSCALE.sqrt().recip()).select(Accumulator::column_offset(index), found)
                };
                let offset = terms.row(row).into_iter().enumerate().fold(var(-1), latest);
                let number = tile.number(block.head, block.first + Accumulator::first_column() + offset);
                let found = (self.is_near[row] & offset.ge(0)).select(number, -1).reduce_quad(I32::max);
                self.numbers[row].set(found.ge(0).select(found, self.numbers[row]));
            }
        });
    }

    /// In the rows that `may_be_lone`, replaces each finished sum with that row's element times the row's factor, if
    /// they differ by no more than splitting explains.
    pub fn mend(&self, consumer: &Consumer, tile: Tile, blend: &Blend, may_be_lone: [Pred; 2], factors: [F32; 2]) {
        let (cta, first) = (consumer.cta, Accumulator::first_column() + blend.sum.columns.start as i32);
        for row in 0..2 {
            rarely(may_be_lone[row] & self.numbers[row].ge(0), || {
                let block = tile.numbered(self.numbers[row]);
                let elements = cta.streamed(1).exact_row(tile.streamed(block), block.first);
                for (index, sum) in blend.values.row(row).into_iter().enumerate() {
                    let column = (first + Accumulator::column_offset(index)).min(width(cta.structure, 1) as i32 - 1);
                    let exact = elements.at(column).load::<f32>() * factors[row];
                    sum.set((sum - exact).abs().lt(exact.abs() * SPLIT_ERROR).select(exact, sum));
                }
            });
        }
        sync_warp();
    }
}
