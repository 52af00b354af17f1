//! The forward pass.
//!
//! `schedule` cuts a call into tiles of query rows. For each block of keys, `kernel` packs K and V once, then takes the
//! tile's rows a band at a time through a product, the softmax and another product. A tile of very few rows, as in
//! decoding, skips the packing.

mod kernel;
mod schedule;

use std::sync::OnceLock;

use rapt_core::{Operands, Problem, Result};

use crate::isa::Isa;
use crate::pool;
use crate::tensor::{Element, Tensor};
use crate::tile::Blocking;
use kernel::Kernel;
use schedule::Schedule;
pub(crate) use schedule::{FEW_ROWS, blocking, has_few_rows, reason_to_pack};

pub(crate) fn run<I: Isa, E: Element>(
    isa: I,
    problem: &Problem,
    tensors: &Operands<Tensor>,
    blocking: Blocking,
) -> Result<()> {
    let kernel = Kernel::<I, E>::new(isa, problem, tensors, blocking);
    let clear = |entry, slots| kernel.clear(entry, slots);
    let schedule = Schedule::new(problem, tensors, blocking, clear)?;
    let (splits, tasks) = (schedule.splits, schedule.tiles * schedule.splits);
    let parts: Vec<_> = (0..if splits > 1 { tasks } else { 0 }).map(|_| OnceLock::new()).collect();

    pool::for_each(schedule.workers, tasks, &|task, scratch| {
        let tile = schedule.tile(task / splits);
        let progress = kernel.attend(&tile, [task % splits, splits], false, scratch);
        match parts.get(task) {
            Some(part) => _ = part.set(progress.to_part()),
            None => kernel.finish(&tile, &progress),
        }
    })?;

    // Merging in a fixed order gives the same bits whichever thread finished first.
    let mut parts: Vec<_> = parts.into_iter().filter_map(OnceLock::into_inner).collect();
    for (number, parts) in parts.chunks_mut(splits).enumerate() {
        if let [first, rest @ ..] = parts {
            let mut progress = first.progress();
            rest.iter_mut().for_each(|part| kernel.merge(&mut progress, &part.progress()));
            kernel.finish(&schedule.tile(number), &progress);
        }
    }
    Ok(())
}
