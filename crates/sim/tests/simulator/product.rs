//! A pipelined TMA and `wgmma` kernel, `out[block] = a · b[block]`, as it is and with one thing broken.

use half::{bf16, f16};
use rapt_ptx::device::{Device, DeviceError, Swizzle, TensorMap};
use rapt_ptx::ir::{Binary, Half, Op, Source, Statement};
use rapt_ptx::*;
use rapt_sim::Simulator;

use crate::{SEEDS, assert_reports, download, launch, upload};

/// No size is a whole number of tiles or panels, so copies are filled with zeros and clipped.
const ROWS: u32 = 100;
const DEPTH: u32 = 72;
const COLUMNS: u32 = 88;
const BLOCKS: u32 = 5;
const CTAS: u32 = ROWS.div_ceil(64);
/// How many rows before `a` its ragged map starts.
const LEAD: i32 = 1 << 30;

#[derive(Clone, Copy, Debug)]
enum Operands {
    SharedByTransposed,
    RegistersByTransposed,
    RegistersByPlain,
}

#[derive(Clone, Copy, Debug)]
struct Product {
    format: Half,
    swizzle: Swizzle,
    operands: Operands,
}

const PRODUCT: Product = Product { format: Half::BF16, swizzle: Swizzle::B128, operands: Operands::SharedByTransposed };

struct Maps {
    a: TensorMap,
    b: TensorMap,
    out: TensorMap,
}

impl Product {
    fn transposed(self) -> bool {
        !matches!(self.operands, Operands::RegistersByPlain)
    }

    fn shape(self, rows: u32, columns: u32) -> TileShape {
        TileShape { rows: rows.next_multiple_of(16), columns, swizzle: self.swizzle }
    }

    fn b_size(self) -> (u32, u32) {
        if self.transposed() { (COLUMNS, DEPTH) } else { (DEPTH, COLUMNS) }
    }

    fn program(self) -> Program<Maps> {
        let (a_shape, out_shape) = (self.shape(64, DEPTH), self.shape(16, COLUMNS));
        let b_shape = self.shape(self.b_size().0, self.b_size().1);
        record("product", 2 * WARPGROUP, 1, |parameters: &mut Parameters<Maps>, shared| {
            let a_map = parameters.tensor_map(|maps| maps.a);
            let b_map = parameters.tensor_map(|maps| maps.b);
            let out_map = parameters.tensor_map(|maps| maps.out);
            let a_ring = Ring::new(shared, 1, a_shape.bytes(), 4);
            let b_ring = Ring::new(shared, 2, b_shape.bytes(), 4);
            let (warp, first_row, zero) = (warp_index(), cta_index() * 64, var(0));
            let staging = shared.reserve(4 * out_shape.bytes()).plus(warp * out_shape.bytes() as i32);
            when(thread_index().eq(0), || shared.initialise_barriers());
            sync_cta(2 * WARPGROUP);
            await_earlier_grids();

            let produce = || {
                let slot = a_ring.sender().acquire();
                slot.full.arrive_expecting(a_shape.bytes());
                let at = [first_row + (LEAD - ROWS as i32), var(ROWS as i32), zero, zero];
                a_map.load(a_shape.at(&slot.data), at, slot.full);
                let sender = b_ring.sender();
                for_each(0, BLOCKS as i32, 1, |block| {
                    let slot = sender.acquire();
                    slot.full.arrive_expecting(b_shape.bytes());
                    b_map.load(b_shape.at(&slot.data), [zero, block, zero, zero], slot.full);
                });
            };
            let consume = || {
                let (a_slot, receiver) = (a_ring.receiver().wait(), b_ring.receiver());
                for_each(0, BLOCKS as i32, 1, |block| {
                    let b_slot = receiver.wait();
                    let sum = self.multiply(a_shape.at(a_slot.data()), b_shape.at(b_slot.data()), warp);
                    b_slot.release();
                    out_shape.at(&staging).write(zero, &sum.round(self.format));
                    sync_warp();
                    when(elect() & (first_row + warp * 16).lt(ROWS as i32), || {
                        out_map.store(out_shape.at(&staging), 0, [first_row + warp * 16, block, zero, zero]);
                        commit_stores();
                    });
                    await_store_sources();
                    sync_warp();
                });
            };
            branch(warp.lt(4), consume, || when(elect() & warp.eq(4), produce));
        })
    }

    fn multiply(self, a: SharedTile, b: SharedTile, warp: I32) -> Accumulator {
        match self.operands {
            Operands::SharedByTransposed => multiply_transposed(self.format, Lhs::Shared(a), b, COLUMNS).wait(),
            Operands::RegistersByTransposed => {
                multiply_transposed(self.format, Lhs::Registers(&a.read(warp * 16)), b, COLUMNS).wait()
            }
            Operands::RegistersByPlain => {
                let mut sum = Accumulator::undefined(COLUMNS);
                multiply_add(self.format, &mut sum, &a.read(warp * 16), b, false).wait();
                sum
            }
        }
    }

    fn encode(self, value: i32) -> [u8; 2] {
        match self.format {
            Half::F16 => f16::from_f32(value as f32).to_le_bytes(),
            Half::BF16 => bf16::from_f32(value as f32).to_le_bytes(),
        }
    }

    /// A map of `BLOCKS` dense matrices.
    fn map(self, address: u64, (rows, columns): (u32, u32), tile_rows: u32) -> TensorMap {
        let shape = [columns, rows, BLOCKS, 1, 1].map(u64::from);
        let strides = [2 * columns, 2 * columns * rows, 0, 0].map(u64::from);
        let tile = [self.swizzle as u32 / 2, tile_rows, 1, 1, 1];
        TensorMap { address, element_bytes: 2, shape, strides, tile, swizzle: self.swizzle, fetches_wide: false }
    }

    /// Runs `program` on small integers, whose sums are exact, and checks its result.
    fn run(self, program: &Program<Maps>, seed: u64, edit_maps: impl Fn(&mut Maps)) -> Result<(), DeviceError> {
        let (device, mut rng) = (Simulator::new(seed), fastrand::Rng::with_seed(seed));
        let mut tensor = |count: u32| {
            let values: Vec<i32> = (0..count).map(|_| rng.i32(-4..=4)).collect();
            (upload(&device, &values.iter().flat_map(|&value| self.encode(value)).collect::<Vec<_>>()), values)
        };
        let ((a_address, a), (b_address, b)) = (tensor(ROWS * DEPTH), tensor(BLOCKS * COLUMNS * DEPTH));
        let count = BLOCKS * ROWS * COLUMNS;
        let out = device.allocate(2 * count as usize)?;

        let row_bytes = u64::from(2 * DEPTH);
        let ragged = TensorMap {
            shape: [DEPTH, LEAD as u32, LEAD as u32, 1, 1].map(u64::from),
            strides: [row_bytes, row_bytes, 0, 0],
            ..self.map(a_address - LEAD as u64 * row_bytes, (ROWS, DEPTH), 64)
        };
        let b_map = self.map(b_address, self.b_size(), self.b_size().0.next_multiple_of(16));
        let mut maps = Maps { a: ragged, b: b_map, out: self.map(out, (ROWS, COLUMNS), 16) };
        edit_maps(&mut maps);
        launch(&device, program, [CTAS, 1], &maps)?;

        for (index, found) in (0..count).zip(download(&device, out, count as usize)) {
            let (block, row, column) = (index / COLUMNS / ROWS, index / COLUMNS % ROWS, index % COLUMNS);
            let b_index = |k| if self.transposed() { column * DEPTH + k } else { k * COLUMNS + column };
            let term = |k| a[(row * DEPTH + k) as usize] * b[(block * COLUMNS * DEPTH + b_index(k)) as usize];
            assert_eq!(found, self.encode((0..DEPTH).map(term).sum()), "{self:?} at {block}, {row}, {column}");
        }
        Ok(())
    }

    /// Edits each instruction, and drops those for which `edit` returns false.
    #[track_caller]
    fn assert_edit_reports(self, mut edit: impl FnMut(&mut Op) -> bool, phrases: &[&str]) {
        let mut program = self.program();
        retain(&mut program.kernel.body, &mut edit);
        assert_reports(|seed| self.run(&program, seed, |_| {}), phrases);
    }

    /// Drops the `nth` instruction that `matches`.
    #[track_caller]
    fn assert_omission_reports(self, matches: fn(&Op) -> bool, nth: usize, phrases: &[&str]) {
        let mut seen = 0..;
        self.assert_edit_reports(|op| !matches(op) || seen.next() != Some(nth), phrases);
    }

    #[track_caller]
    fn assert_maps_report(self, edit: fn(&mut Maps), phrases: &[&str]) {
        let program = self.program();
        assert_reports(|seed| self.run(&program, seed, edit), phrases);
    }
}

fn retain(block: &mut Vec<Statement>, edit: &mut impl FnMut(&mut Op) -> bool) {
    block.retain_mut(|statement| {
        match statement {
            Statement::Op(op) => return edit(op),
            Statement::If { then, otherwise, .. } => [then, otherwise].into_iter().for_each(|side| retain(side, edit)),
            Statement::Loop(body) => retain(body, edit),
            Statement::Break(_) => {}
        }
        true
    });
}

fn is_barrier_wait(op: &Op) -> bool {
    matches!(op, Op::BarrierWait { .. })
}

#[test]
fn every_layout_gives_the_exact_product() {
    for swizzle in [Swizzle::B32, Swizzle::B64, Swizzle::B128] {
        for operands in [Operands::SharedByTransposed, Operands::RegistersByTransposed, Operands::RegistersByPlain] {
            for format in [Half::BF16, Half::F16] {
                let product = Product { format, swizzle, operands };
                let program = product.program();
                for seed in SEEDS {
                    product.run(&program, seed, |_| {}).unwrap_or_else(|fault| panic!("{product:?}: {fault}"));
                }
            }
        }
    }
}

#[test]
fn a_missing_wait_for_a_full_slot() {
    // Depending on the schedule, the read comes before the copy is issued or while it is in flight.
    PRODUCT.assert_omission_reports(is_barrier_wait, 1, &["race:|uninitialised read:", "shared address", "Wgmma"]);
}

#[test]
fn a_missing_wait_for_an_empty_slot() {
    // The producer overwrites a slot, or announces its next copy while the last is in flight.
    PRODUCT.assert_omission_reports(is_barrier_wait, 3, &["race:|one arrival too many", "warp 4 lane 0"]);
}

#[test]
fn a_missing_barrier_after_initialisation() {
    PRODUCT.assert_omission_reports(
        |op| matches!(op, Op::NamedBarrier { .. }),
        0,
        &["race:|uninitialised read:", "mbarrier", "BarrierWait"],
    );
}

#[test]
fn a_missing_wait_for_a_store() {
    let wait = |op: &Op| matches!(op, Op::BulkWait { .. });
    PRODUCT.assert_omission_reports(wait, 0, &["race", "StoreMatrix", "after a TMA store"]);
}

#[test]
fn a_missing_wait_for_the_product() {
    let wait = |op: &Op| matches!(op, Op::WgmmaWait { .. });
    PRODUCT.assert_omission_reports(wait, 0, &["register in flight:", "Pack"]);
}

#[test]
fn a_missing_proxy_fence() {
    PRODUCT.assert_omission_reports(
        |op| *op == Op::FenceAsyncProxy,
        0,
        &["missing fence", "TensorStore", "StoreMatrix"],
    );
}

#[test]
fn a_missing_wgmma_fence() {
    PRODUCT.assert_omission_reports(|op| *op == Op::WgmmaFence, 0, &["missing fence", "wgmma.fence"]);
}

#[test]
fn a_missing_wait_for_earlier_grids() {
    PRODUCT.assert_omission_reports(|op| *op == Op::AwaitEarlierGrids, 0, &["early access", "TensorLoad"]);
}

#[test]
fn a_missing_release_deadlocks() {
    let release = |op: &Op| matches!(op, Op::BarrierArrive { expect_bytes: None, .. });
    PRODUCT.assert_omission_reports(release, 0, &["deadlock", "warp 0", "warp 4", "lacks 4 of 4 arrivals"]);
}

#[test]
fn a_missing_copy_deadlocks() {
    let load = |op: &Op| matches!(op, Op::TensorLoad { .. });
    PRODUCT.assert_omission_reports(load, 0, &["deadlock", "0 of 1 arrivals and 8192 bytes"]);
}

#[test]
fn a_copy_that_misses_its_tensor() {
    PRODUCT.assert_maps_report(|maps| maps.out.shape[1] = 16, &["out of bounds", "wholly outside"]);
}

#[test]
fn a_descriptor_with_the_wrong_swizzle() {
    let edit = |op: &mut Op| {
        if let Op::Binary { op: Binary::Or, b: Source::Constant(bits), .. } = op {
            *bits ^= 3 << 30;
        }
        true
    };
    PRODUCT.assert_edit_reports(edit, &["wrong swizzle", "written with B128 and is read with B64"]);
}

#[test]
fn adding_to_an_accumulator_that_holds_nothing() {
    let edit = |op: &mut Op| {
        if let Op::Wgmma { accumulate, .. } = op {
            *accumulate = Source::Constant(1);
        }
        true
    };
    PRODUCT.assert_edit_reports(edit, &["uninitialised read: register", "Wgmma"]);
}

#[test]
fn a_store_past_the_end_of_its_tensor() {
    PRODUCT.assert_maps_report(|maps| maps.out.address += 16, &["out of bounds", "global address", "TensorStore"]);
}

#[test]
fn a_load_of_memory_that_nobody_wrote() {
    PRODUCT.assert_maps_report(|maps| maps.b.address = maps.out.address, &["uninitialised read", "TensorLoad"]);
}

#[test]
fn tensor_maps_that_the_driver_would_refuse() {
    PRODUCT.assert_maps_report(|maps| maps.b.address += 8, &["the address is a multiple of 16"]);
    PRODUCT.assert_maps_report(|maps| maps.b.strides[0] += 2, &["strides are multiples of 16"]);
    PRODUCT.assert_maps_report(|maps| maps.b.strides[3] = 1 << 40, &["strides are below 2^40"]);
    PRODUCT.assert_maps_report(|maps| maps.b.shape[1] = 0, &["axes have 1 to 2^32 elements"]);
    PRODUCT.assert_maps_report(|maps| maps.b.tile[1] = 264, &["1 to 256 elements"]);
    PRODUCT.assert_maps_report(|maps| maps.b.swizzle = Swizzle::B64, &["as long as the swizzle"]);
}
