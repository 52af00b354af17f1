//! The tensors of a case. Every slot outside the sequences holds NaN, and so do the outputs.

use std::collections::HashMap;

use fastrand::Rng;
use rapt_attn::{DType, Operand, Tensors};

use crate::buffer::{Arrangement, Buffer};
use crate::case::{Backward, Case, Form, Table};
use crate::placement::Placement;

#[derive(Clone)]
pub struct Data {
    pub inputs: HashMap<Operand, Buffer>,
    pub out: Buffer,
    pub lse: Option<Buffer>,
    pub stats: Option<Buffer>,
    pub status: Option<Buffer>,
    /// dout, and any dlse.
    pub incoming: HashMap<Operand, Buffer>,
    pub gradients: HashMap<Operand, Buffer>,
    pub queries: Placement,
    pub keys: Placement,
}

impl Data {
    pub fn new(case: &Case) -> Self {
        let rng = &mut Rng::with_seed(case.seed);
        let (queries, keys) = (Placement::new(&case.queries, rng), Placement::new(&case.keys, rng));
        let [q, k, v, out] = case.arrangements;
        let mut inputs = HashMap::new();
        for (operand, placement, heads, width, arrangement, amplitude) in [
            (Operand::Q, &queries, case.heads, case.width, q, case.amplitude),
            (Operand::K, &keys, case.kv_heads, case.width, k, case.amplitude),
            (Operand::V, &keys, case.kv_heads, case.v_width, v, 1.0),
            (Operand::Qv, &queries, case.heads, case.v_width, q, case.amplitude),
        ] {
            if (operand == Operand::V && case.options.v_in_k) || (operand == Operand::Qv && !case.qv) {
                continue;
            }
            let mut buffer = placement.blank(case, case.dtype, [heads, width], arrangement);
            for b in 0..case.batch() {
                placement.elements(b, heads, width).for_each(|index| buffer.set(index, amplitude * normal(rng)));
            }
            inputs.insert(operand, buffer);
        }
        for (operand, table) in [(Operand::Mask, case.mask), (Operand::Bias, case.bias)] {
            inputs.extend(table.map(|table| (operand, fill_table(case, table, [&queries, &keys], rng))));
        }
        inputs.extend(case.modifiers.inputs(case, rng));
        inputs.extend(Placement::operands(case, &queries, &keys));
        if case.options.dropout > 0.0 {
            let mut seed = Buffer::new(DType::I64, [1; 4], &[], Arrangement::Contiguous);
            seed.set([0; 4], rng.i64(..) as f64);
            inputs.insert(Operand::Seed, seed);
        }

        let out_dtype = if case.float32_out { DType::F32 } else { case.dtype };
        let per_row = |width| {
            let axes = &[0, 1, 2, 3][usize::from(case.queries.form != Form::Batched)..2 + width];
            Buffer::new(DType::F32, queries.shape(case.heads, width), axes, case.minor_arrangement)
        };
        let from_lse = case.backward.as_ref().map(|backward| backward.from_lse);
        let dlse = per_row(1);
        let mut data = Self {
            inputs,
            out: queries.blank(case, out_dtype, [case.heads, case.v_width], out),
            lse: (case.lse || from_lse == Some(true)).then(|| per_row(1)),
            stats: (from_lse == Some(false)).then(|| per_row(2)),
            status: None,
            incoming: HashMap::new(),
            gradients: HashMap::new(),
            queries,
            keys,
        };
        if let Some(backward) = &case.backward {
            data.add_gradients(case, backward, dlse, rng);
        }
        data
    }

    fn add_gradients(&mut self, case: &Case, backward: &Backward, dlse: Buffer, rng: &mut Rng) {
        let dout = (Operand::DOut, self.out.like(self.out.dtype(), backward.dout), case.v_width);
        for (operand, mut buffer, width) in [dout].into_iter().chain(backward.dlse.then_some((Operand::DLse, dlse, 1)))
        {
            for b in 0..case.batch() {
                self.queries.elements(b, case.heads, width).for_each(|index| buffer.set(index, normal(rng)));
            }
            self.incoming.insert(operand, buffer);
        }

        let [q, k, v, _] = case.arrangements;
        let bias = case.bias.map_or(Arrangement::Contiguous, |table| table.arrangement);
        let others = [Operand::DSinks, Operand::DTable0, Operand::DTable1].map(|it| (it, case.modifiers.arrangement));
        for (operand, arrangement) in
            [(Operand::DQ, q), (Operand::DK, k), (Operand::DV, v), (Operand::DBias, bias)].into_iter().chain(others)
        {
            let primal = operand.primal().and_then(|primal| self.inputs.get(&primal));
            let Some(primal) = primal.filter(|_| backward.gradients.contains(&operand)) else { continue };
            let dtype = if backward.float32_gradients { DType::F32 } else { primal.dtype() };
            let arrangement = if arrangement == Arrangement::Expanded { Arrangement::Contiguous } else { arrangement };
            self.gradients.insert(operand, primal.like(dtype, arrangement));
        }
    }

    pub fn input(&mut self, operand: Operand) -> &mut Buffer {
        self.inputs.get_mut(&operand).expect("the case has this input")
    }

    /// Fills sequence `b` with sequence `source`'s first keys, and its queries from `first_query` on.
    pub fn copy_sequence(&mut self, b: usize, from: &Self, source: usize, first_query: usize) {
        let of_queries = [Operand::Q, Operand::Qv].map(|operand| (operand, &self.queries, &from.queries, first_query));
        let of_keys = [Operand::K, Operand::V].map(|operand| (operand, &self.keys, &from.keys, 0));
        for (operand, own, other, first) in of_queries.into_iter().chain(of_keys) {
            let Some(to) = self.inputs.get_mut(&operand) else { continue };
            let [_, heads, _, width] = to.shape();
            let sources = other.elements(source, heads, width).skip(first * heads * width);
            own.elements(b, heads, width)
                .zip(sources)
                .for_each(|(at, source)| to.set(at, from.inputs[&operand].get(source)));
        }
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Buffer> {
        [&self.out].into_iter().chain(&self.lse).chain(&self.stats)
    }

    pub fn tensors(&mut self) -> Tensors<'_> {
        let [q, k] = [Operand::Q, Operand::K].map(|operand| &self.inputs[&operand]);
        let v = self.inputs.get(&Operand::V).unwrap_or(k).first_columns(self.out.shape()[3]);
        let mut tensors = Tensors::new(q.tensor(), k.tensor(), v, self.out.tensor_mut());
        let optional =
            [(Operand::Lse, &mut self.lse), (Operand::Stats, &mut self.stats), (Operand::Status, &mut self.status)];
        for (operand, output) in optional {
            if let Some(output) = output {
                tensors = tensors.with_output(operand, output.tensor_mut());
            }
        }
        self.inputs.iter().fold(tensors, |tensors, (&operand, buffer)| tensors.with(operand, buffer.tensor()))
    }

    pub fn backward_tensors(&mut self) -> Tensors<'_> {
        let [q, k, v] = [Operand::Q, Operand::K, Operand::V].map(|operand| self.inputs[&operand].tensor());
        let mut tensors = Tensors::backward(q, k, v, self.out.tensor(), self.incoming[&Operand::DOut].tensor());
        for (operand, saved) in [(Operand::Lse, &self.lse), (Operand::Stats, &self.stats)] {
            if let Some(saved) = saved {
                tensors = tensors.with(operand, saved.tensor());
            }
        }
        for (&operand, buffer) in self.inputs.iter().chain(&self.incoming) {
            tensors = tensors.with(operand, buffer.tensor());
        }
        self.gradients
            .iter_mut()
            .fold(tensors, |tensors, (&operand, buffer)| tensors.with_output(operand, buffer.tensor_mut()))
    }
}

/// A mask that keeps most keys, or a bias with some −∞. Entries that no sequence reaches stay true, or NaN.
fn fill_table(case: &Case, table: Table, placements: [&Placement; 2], rng: &mut Rng) -> Buffer {
    let sides = [&case.queries, &case.keys];
    let [rows, columns] =
        [0, 1].map(|n| if sides[n].form == Form::Batched { placements[n].slots } else { sides[n].longest().max(1) });
    let full = [case.batch(), case.heads, rows, columns];
    let shape = [0, 1, 2, 3].map(|axis| if table.varies[axis] { full[axis] } else { 1 });
    let axes: Vec<_> = (0..4).skip_while(|&axis| !table.varies[axis] && axis != 1).collect();

    let mut buffer = Buffer::new(table.dtype, shape, &axes, table.arrangement);
    buffer.update(|[b, _, i, j], unreached| {
        let [queries, keys] = sides.map(|side| if table.varies[0] { side.lengths[b] } else { side.longest() });
        match (i < queries && j < keys, table.dtype, rng.u8(0..8)) {
            (false, ..) => unreached,
            (true, DType::Bool, 0 | 1) => 0.0,
            (true, DType::Bool, _) => rng.u8(1..).into(),
            (true, _, 0) => f64::NEG_INFINITY,
            (true, ..) => 2.0 * normal(rng),
        }
    });
    buffer
}

/// Nearly standard normal, and never past ±3.5: the sum of four uniform draws.
pub fn normal(rng: &mut Rng) -> f64 {
    (rng.f64() + rng.f64() + rng.f64() + rng.f64() - 2.0) * 3.0_f64.sqrt()
}
