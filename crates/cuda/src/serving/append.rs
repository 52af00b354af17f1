//! The kernel that writes new keys and values into a cache, and rotates keys and queries.
//!
//! A thread moves one item: a run of columns, or two runs that are rotated together. A warp's items belong to one token,
//! whose place each warp works out for itself.

use rapt_core::Operand::{Cos, K, KNew, Out, PageTable, Positions, Q, Sin, Slots, Status, V, VNew};
use rapt_core::{
    AppendProblem, Arrival, Capacity, Entry, Growth, Integer, Operand, Operands, Pairing, Real, Storage, View,
};
use rapt_ptx::*;

use super::runs::{Row, Tensor};
use super::{Float, Shapes, THREADS};
use crate::kernels::faults::Watch;
use crate::kernels::lengths::Int;

/// Each tensor that is read, and where it goes. A token's items come in this order.
const MOVES: [(Operand, Operand); 3] = [(KNew, K), (VNew, V), (Q, Out)];

/// What the code depends on, besides types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Structure {
    growth: Option<Growth>,
    pairing: Pairing,
    pairs: i32,
    width: i32,
    v_width: i32,
}

impl Structure {
    pub fn of(problem: &AppendProblem) -> Self {
        let [width, v_width] = [K, V].map(|cache| problem.views.get(cache).map_or(0, |view| view.shape[3] as i32));
        Self { growth: problem.growth, pairing: problem.pairing, pairs: problem.pairs() as i32, width, v_width }
    }

    /// The warps of a launch. Those of one token past the last look for faults in sequences that have no token.
    pub fn warps(self, views: &Operands<View>, run: i32) -> u128 {
        let [entries, _, tokens, _] = views[KNew].shape;
        ((entries * tokens) as u128 + u128::from(views.get(Status).is_some()))
            * self.warps_per_token(views, run) as u128
    }

    fn warps_per_token(self, views: &Operands<View>, run: i32) -> usize {
        let items = |(source, _)| views.get(source).map_or(0, |view| view.shape[1] * self.items(source, run) as usize);
        MOVES.map(items).iter().sum::<usize>().div_ceil(WARP as usize).max(1)
    }

    /// The items in one row of `source`.
    fn items(self, source: Operand, run: i32) -> i32 {
        if source == VNew { self.v_width / run } else { (self.width - self.pairs) / run }
    }
}

struct Kernel<'a> {
    tensors: &'a Operands<Tensor>,
    structure: Structure,
    run: i32,
    batch: I32,
    /// Of k_new, and of k.
    capacities: [Capacity<Int>; 2],
    /// The batch entries or pages of k, and the slots in each.
    pages: I32,
    page: Divisor,
    /// The rows of cos and sin.
    positions: I32,
    watch: Watch,
}

/// Where a token goes.
struct Place {
    /// False for padding.
    is_new: Pred,
    /// Whether `to` is a slot of the cache.
    is_stored: Pred,
    to: [I32; 2],
    position: I32,
}

pub fn generate(parameters: &mut Parameters<Shapes>, tensors: &Operands<Tensor>, structure: Structure, run: i32) {
    let size = |operand, axis: usize| {
        move |shapes: &Shapes| shapes.views[0].get(operand).map_or(0, |view| view.shape[axis] as i32)
    };
    let capacity = |side| {
        let of = move |shapes: &Shapes| Capacity::of(&shapes.views[0], side).map(|size| size as i32);
        Capacity {
            entries: parameters.scalar(move |shapes| of(shapes).entries),
            page: parameters.scalar(move |shapes| of(shapes).page),
        }
        .map(Int)
    };
    let kernel = Kernel {
        tensors,
        structure,
        run,
        capacities: [KNew, K].map(capacity),
        batch: parameters.scalar(|shapes| shapes.batch as i32),
        pages: parameters.scalar(size(K, 0)),
        page: parameters.divisor(size(K, 2)),
        positions: parameters.scalar(size(Cos, 2)),
        watch: Watch::new(),
    };
    let warps_per_token = parameters.divisor(move |shapes| structure.warps_per_token(&shapes.views[0], run) as i32);
    let slots = parameters.divisor(size(KNew, 2));
    let tokens = parameters.scalar(move |shapes| size(KNew, 0)(shapes) * size(KNew, 2)(shapes));
    let heads = MOVES.map(|(source, _)| parameters.scalar(size(source, 1)));
    admit_later_grids();
    await_earlier_grids();

    let (token, warp) = warps_per_token.divide(cta_index() * (THREADS / WARP) as i32 + warp_index());
    when(token.lt(tokens), || {
        let (from, item) = (slots.divide(token).into(), warp * WARP as i32 + lane());
        let place = kernel.place(token, from);
        for ((source, target), heads) in MOVES.into_iter().zip(heads) {
            let items = structure.items(source, run);
            if tensors.get(source).is_some() && items > 0 {
                when(item.ge(0) & item.lt(heads * items), || {
                    kernel.move_item([source, target], from, &place, Divisor::constant(items).divide(item));
                });
                item.set(item - heads * items);
            }
        }
    });
    let Some(status) = tensors.get(Status) else { return };
    if let Some(growth) = structure.growth {
        when(token.eq(tokens) & warp.eq(0), || {
            for_each(lane(), kernel.batch, WARP as i32, |b| _ = kernel.arrival(growth, b))
        });
    }
    kernel.watch.report(status.elements.vector().start);
}

impl Kernel<'_> {
    /// The place of the `token`th new token, which lies at this batch entry and slot.
    fn place(&self, token: I32, from @ [entry, slot]: [I32; 2]) -> Place {
        let place = Place { is_new: var(false), is_stored: var(false), to: [var(0), var(0)], position: var(0) };
        let sequence = var(entry);
        match self.structure.growth {
            Some(growth) => when(self.batch.gt(0), || {
                if let Storage::Packed(boundaries) = growth.new.storage {
                    sequence.set(self.sequence_of(boundaries, slot));
                }
                self.place_by_length(growth, sequence, slot, &place);
            }),
            None => self.place_by_slot(token, from, &place),
        }
        place.is_stored.set(place.is_new & self.watch.is_sound());

        if let Some(positions) = self.tensors.get(Positions) {
            let position = positions.integer(entry, slot);
            when(place.is_new, || place.position.set(self.below(Positions, token, position, self.positions)));
        } else if self.tensors.get(Cos).is_some() {
            when(place.is_new, || _ = self.below(Cos, sequence, place.position + 1, self.positions + 1));
        }
        place
    }

    fn place_by_slot(&self, token: I32, [entry, slot]: [I32; 2], place: &Place) {
        let slot = self.tensors[Slots].integer(entry, slot);
        place.is_new.set(slot.ge(0));
        when(place.is_new, || {
            let (page, row) = self.page.divide(self.below(Slots, token, slot, self.pages * self.page.value));
            place.to.into_iter().zip([page, row]).for_each(|(to, index)| to.set(index));
        });
    }

    fn place_by_length(&self, growth: Growth, sequence: I32, slot: I32, place: &Place) {
        let arrival = self.arrival(growth, sequence);
        let token = slot - arrival.source.start.0;
        place.is_new.set(token.ge(0) & token.lt(arrival.source.len.0));
        place.position.set(arrival.position.0 + token);
        when(place.is_new & self.watch.is_sound(), || {
            let mut to = [sequence, arrival.slot.0 + token];
            if growth.cached.paged {
                let (column, row) = self.page.divide(to[1]);
                to = [
                    self.below(PageTable, sequence, self.tensors[PageTable].integer(sequence, column), self.pages),
                    row,
                ];
            }
            place.to.into_iter().zip(to).for_each(|(to, index)| to.set(index));
        });
    }

    fn arrival(&self, growth: Growth, sequence: I32) -> Arrival<Int> {
        growth.arrival(Int(sequence), self.capacities, |entry| {
            Int(self.watch.check(entry, sequence, self.tensors[entry.operand].integer(var(0), entry.index.0)))
        })
    }

    /// The last sequence that starts at or before `slot`. The warp looks at 32 boundaries at a time.
    fn sequence_of(&self, boundaries: Operand, slot: I32) -> I32 {
        let (first, count) = (var(0), var(self.batch));
        repeat(|exit| {
            exit.when(count.le(1));
            let step = (count + 31) >> 5;
            let offset = lane() * step;
            let start = self.tensors[boundaries].integer(var(0), first + offset.min(count - 1));
            let earlier: I32 = (offset.lt(count) & start.le(slot)).ballot().count_ones().cast();
            let skipped = (earlier.max(1) - 1) * step;
            first.set(first + skipped);
            count.set(step.min(count - skipped));
        });
        first
    }

    /// `value`, which is a fault unless it is from zero up to `end`.
    fn below(&self, operand: Operand, sequence: I32, value: I32, end: I32) -> I32 {
        let zero = Int::constant(0);
        self.watch.check(Entry { operand, index: zero, low: zero, high: Int(end - 1) }, sequence, value)
    }

    fn move_item(
        &self,
        [source, target]: [Operand; 2],
        [entry, slot]: [I32; 2],
        place: &Place,
        (head, item): (I32, I32),
    ) {
        let ([page, row], run) = (if target == Out { [entry, slot] } else { place.to }, self.run);
        let (from, to) = (self.tensors[source].row([entry, head, slot]), self.tensors[target].row([page, head, row]));
        let (pairs, column) = (if source == VNew { 0 } else { self.structure.pairs }, item * run);
        let write = || match pairs {
            0 => to.copy(from, column, run),
            _ => branch(
                column.lt(pairs),
                || self.rotate(from, to, column, place.position),
                || to.copy(from, column + pairs, run),
            ),
        };
        if target != Out {
            return when(place.is_stored, write);
        }
        branch(place.is_new, write, || {
            let zeros = vec![Float::constant(0.0); run as usize];
            to.write(column + pairs, &zeros);
            when(column.lt(pairs), || to.write(column, &zeros));
        });
    }

    /// Rotates the run of pairs that starts with pair `first`. A token with any fault gets NaN.
    fn rotate(&self, from: Row, to: Row, first: I32, position: I32) {
        let (Structure { pairing, pairs, .. }, run, is_sound) = (self.structure, self.run, self.watch.is_sound());
        let columns = match pairing {
            Pairing::Halves => [first, first + pairs],
            Pairing::Interleaved => [first * 2, first * 2 + run],
        };
        let mut values = columns.map(|column| from.read(column, run)).concat();
        let row = [var(0), var(0), is_sound.select(position, 0)];
        let [cos, sin] = [Cos, Sin].map(|table| self.tensors[table].row(row).read(first, run));
        let cos: Vec<_> = cos.into_iter().map(|cos| Float(is_sound.select(cos.0, f32::NAN))).collect();
        pairing.rotate(&mut values, &cos, &sin);
        columns.into_iter().zip(values.chunks(run as usize)).for_each(|(column, values)| to.write(column, values));
    }
}
