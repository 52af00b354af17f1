//! The backward pass.
//!
//! `kernel` takes a tile of query rows past a range of keys, recomputing their weights, and adds to whichever gradients
//! it is handed. `schedule` gives every element of a gradient to one task, which sums its terms in a fixed order. So no
//! thread waits for another, and the bits do not depend on how many there are.

mod bias;
mod kernel;
mod rows;
mod schedule;
mod tables;

use std::sync::OnceLock;

use rapt_core::Operand::{DK, DQ, DSinks, DV};
use rapt_core::{Operands, Problem, Result};

use crate::grid::Scratch;
use crate::isa::Isa;
use crate::pool;
use crate::tensor::{Element, Tensor};
use crate::tile::{Blocking, Tile, pieces};
use bias::BiasSums;
use kernel::{Kernel, Targets};
pub(crate) use schedule::blocking;
use schedule::{Schedule, Task};
use tables::TableSums;

pub(crate) fn run<I: Isa, E: Element>(
    isa: I,
    problem: &Problem,
    tensors: &Operands<Tensor>,
    blocking: Blocking,
) -> Result<()> {
    let kernel = Kernel::<I, E>::new(isa, problem, tensors, blocking);
    let schedule =
        Schedule::new(problem, tensors, blocking, |operand, entry, slots| kernel.clear(operand, entry, slots))?;
    let Schedule { sequences, tasks, workers } = &schedule;
    let group = problem.group();
    let mut in_order: Vec<_> = sequences.iter().collect();
    in_order.sort_by_key(|sequence| sequence.index);
    let parts: Vec<_> = (0..tables::parts(problem)).map(|_| OnceLock::new()).collect();

    pool::for_each(*workers, tasks.len(), &|task, scratch| match tasks[task].clone() {
        Task::Queries { sequence, kv_head, rows } => {
            let (sequence, mut targets) = (&sequences[sequence], Targets { dq: true, ..Targets::none() });
            kernel.sweep(
                &Tile::of_group(sequence, kv_head, group, rows),
                0..sequence.keys.len(),
                &mut targets,
                scratch,
            );
        }
        Task::Keys { members, kv_head, slots, with_queries } => {
            // This grows with the sequence, so it is not kept from call to call as a thread's scratch is.
            let mut memory = Scratch::default();
            let mut targets = kernel.key_targets(slots.clone(), &mut memory);
            targets.dq = with_queries && problem.has(DQ);
            for sequence in &sequences[members.clone()] {
                let own = &sequence.keys;
                let keys = slots.start.max(own.start) - own.start..slots.end.min(own.end) - own.start;
                for rows in pieces(0..group * sequence.queries.len(), blocking.rows) {
                    kernel.sweep(&Tile::of_group(sequence, kv_head, group, rows), keys.clone(), &mut targets, scratch);
                }
            }
            for (operand, sums) in [(DK, &targets.dk), (DV, &targets.dv)] {
                if let Some(sums) = sums {
                    kernel.store_keys(operand, [sequences[members.start].index, kv_head], slots.clone(), sums);
                }
            }
        }
        Task::Bias(patch) => {
            let mut sums = BiasSums::new(patch.clone());
            let mut targets = Targets { dbias: Some(&mut sums), ..Targets::none() };
            for (tile, keys) in patch.scores(problem, &in_order, blocking) {
                kernel.sweep(&tile, keys, &mut targets, scratch);
            }
            sums.store(tensors);
        }
        Task::Sink { head } => {
            let tiles = in_order.iter().flat_map(|sequence| {
                pieces(0..sequence.queries.len(), blocking.rows).map(|rows| Tile::of_head(sequence, head, group, rows))
            });
            let sum = tiles.fold(0.0, |sum, tile| sum + kernel.sink_gradient(&tile, scratch));
            tensors[DSinks].store_sums([0, head, 0], 0, &[sum]);
        }
        Task::Tables { part } => {
            let mut sums = TableSums::new(problem);
            let mut targets = Targets { dtables: Some(&mut sums), ..Targets::none() };
            let tiles = in_order.iter().flat_map(|&sequence| {
                (0..problem.kv_heads()).flat_map(move |kv_head| {
                    let rows = pieces(0..group * sequence.queries.len(), blocking.rows);
                    rows.map(move |rows| Tile::of_group(sequence, kv_head, group, rows))
                })
            });
            for tile in tiles.skip(part).step_by(parts.len()) {
                kernel.sweep(&tile, 0..tile.sequence.keys.len(), &mut targets, scratch);
            }
            _ = parts[part].set(sums);
        }
    })?;
    if let Some(sums) = parts.into_iter().filter_map(OnceLock::into_inner).reduce(TableSums::merge) {
        sums.store(tensors);
    }
    Ok(())
}
