//! A `cp.async` and `mma` kernel, `out = a · b`, with its operands stored in every way that a warp can read.

use half::bf16;
use rapt_ptx::device::{Device, DeviceError, Swizzle};
use rapt_ptx::ir::Half;
use rapt_ptx::warp::{Left, Window, add_product, add_product_transposed};
use rapt_ptx::*;
use rapt_sim::Simulator;

use crate::{Small, assert_reports, download, launch, upload};

/// Every matrix is this square. The products take parts that start inside a panel and end in half a step.
const SIDE: u32 = 96;
const FIRST: u32 = 24;
const ROWS: u32 = 32;
const DEPTH: u32 = 72;
const COLUMNS: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stored {
    InRegisters,
    AsRows,
    AsColumns,
}

#[derive(Clone, Copy, Debug)]
struct Product {
    swizzle: Swizzle,
    a: Stored,
    b: Stored,
    piece_bytes: u32,
    /// Groups of copies that may be unfinished when the product starts.
    pending: u32,
}

fn element(row: u32, column: u32) -> f32 {
    ((row * 7 + column * 3 + row * column) % 5) as f32 - 2.0
}

impl Product {
    fn program(self) -> Program<[u64; 2]> {
        let shape = TileShape::holding(SIDE, SIDE, self.swizzle);
        record("warp_product", WARP, 1, |parameters: &mut Parameters<[u64; 2]>, shared| {
            let [matrix, out] = [0, 1].map(|index| Global(parameters.scalar(move |addresses| addresses[index])));
            let [start, staging] = [(); 2].map(|()| shared.reserve(shape.bytes()));
            await_earlier_grids();
            let tile = shape.at(&start);
            for_each(lane(), SIDE as i32, WARP as i32, |row| {
                for byte in (0..2 * SIDE).step_by(self.piece_bytes as usize) {
                    let chunk = tile.chunk_address(row, var((byte % shape.row_bytes() / 16) as i32));
                    let to = chunk.plus((byte / shape.row_bytes() * shape.panel_bytes() + byte % 16) as i32);
                    copy_whole(
                        self.piece_bytes,
                        to,
                        matrix.plus((row * (2 * SIDE as i32) + byte as i32).widen()),
                        None,
                    );
                }
            });
            (0..2).for_each(|_| commit_copies());
            await_copy_groups(self.pending);
            sync_warp();

            let part = |rows, columns| Window::from(tile).rows(var(8), rows).columns(var(FIRST as i32), columns);
            let blocks = [0, 16].map(|first| part(ROWS, DEPTH).rows(var(first), 16).read());
            let a = match self.a {
                Stored::InRegisters => Left::Registers(&blocks),
                Stored::AsRows => Left::Rows(part(ROWS, DEPTH)),
                Stored::AsColumns => Left::Columns(part(DEPTH, ROWS)),
            };
            let sums = [(); 2].map(|()| Accumulator::zeros(COLUMNS));
            match self.b {
                Stored::AsColumns => add_product_transposed(Half::BF16, &sums, a, part(COLUMNS, DEPTH)),
                _ => add_product(Half::BF16, &sums, a, tile),
            }
            for (block, sum) in (0..).zip(&sums) {
                let window = Window::from(shape.at(&staging)).rows(var(16 * block), 16);
                window.write(&sum.round(Half::BF16));
                sync_warp();
                for (index, &pair) in (0..).zip(window.columns(var(0), COLUMNS).read().pairs()) {
                    let row = Accumulator::row_in_warp(index as usize % 2) + 16 * block;
                    let column = Accumulator::first_column() + index / 2 * 8;
                    out.plus(((row * COLUMNS as i32 + column) * 2).widen()).store(pair);
                }
            }
            await_copies();
        })
    }

    fn run(self, seed: u64) -> Result<Vec<bf16>, DeviceError> {
        let device = Simulator::new(seed).with_capability((8, 6), 100 << 10);
        let matrix = (0..SIDE * SIDE).flat_map(|at| bf16::from_f32(element(at / SIDE, at % SIDE)).to_le_bytes());
        let count = (ROWS * COLUMNS) as usize;
        let addresses = [upload(&device, &matrix.collect::<Vec<_>>()), device.allocate(2 * count)?];
        launch(&device, &self.program(), [1, 1], &addresses)?;
        Ok(download(&device, addresses[1], count).into_iter().map(bf16::from_le_bytes).collect())
    }

    fn expected(self) -> Vec<bf16> {
        let part = |row, column| element(8 + row, FIRST + column);
        let a = |row, k| if self.a == Stored::AsColumns { part(k, row) } else { part(row, k) };
        let b = |k, column| if self.b == Stored::AsColumns { part(column, k) } else { element(k, column) };
        let sum = |at: u32| (0..DEPTH).map(|k| a(at / COLUMNS, k) * b(k, at % COLUMNS)).sum();
        (0..ROWS * COLUMNS).map(|at| bf16::from_f32(sum(at))).collect()
    }
}

#[test]
fn a_warp_multiplies_operands_however_they_are_stored() {
    for (swizzle, piece_bytes) in [(Swizzle::B32, 4), (Swizzle::B64, 8), (Swizzle::B128, 16)] {
        for a in [Stored::InRegisters, Stored::AsRows, Stored::AsColumns] {
            for b in [Stored::AsRows, Stored::AsColumns] {
                let product = Product { swizzle, a, b, piece_bytes, pending: 1 };
                assert_eq!(product.run(0), Ok(product.expected()), "{product:?}");
            }
        }
    }
}

#[test]
fn a_group_that_is_still_pending_is_a_race() {
    let product = Product { swizzle: Swizzle::B128, a: Stored::AsRows, b: Stored::AsRows, piece_bytes: 16, pending: 2 };
    assert_reports(|seed| product.run(seed), &["race", "after a copy of CTA 0 warp 0"]);
}

#[test]
fn a_gpu_refuses_what_it_lacks() {
    let load = |capability, kernel: Small| {
        Simulator::new(0).with_capability(capability, 100 << 10).load(&kernel.program.kernel).unwrap_err().0
    };
    assert!(load((8, 9), Small::new(WARP, |_, _| arrive_in_cluster())).contains("sm_90 on compute capability 8.9"));
    assert!(load((12, 0), Small::new(WARPGROUP, |_, _| shrink_registers(24))).contains("sm_90a"));
    assert!(load((8, 6), Small::new(WARP, |_, shared| _ = shared.reserve(99 << 10))).contains("shared memory"));
}
