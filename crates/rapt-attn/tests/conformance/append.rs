//! Appending to caches. A case's queries stand for the new tokens, which are the last of its keys.

use std::collections::HashMap;

use fastrand::Rng;
use rapt_attn::Operand::*;
use rapt_attn::{Append, AppendPlan, DType, Device, Layout, Operand, Pairing, Tensor, TensorMut, Tensors, bf16};

use crate::buffer::Arrangement::*;
use crate::buffer::{Buffer, tensors};
use crate::case::{Case, Form, Side};
use crate::inference::{new_status, reported};
use crate::placement::Placement;
use crate::random::{one_in, pick, seeded};
use crate::refusals::assert_refused;
use crate::target::{PLANNING, Target, Trial};

pub const OUTPUTS: &[Operand] = &[K, V, Out, Status];
const POSITIONS: usize = 400;

#[derive(Clone, Copy, Debug)]
struct Extras {
    by_slots: bool,
    /// How many pairs of columns are rotated. Without any, there is no q.
    pairs: usize,
    pairing: Pairing,
    positions: bool,
    table_dtype: DType,
}

const ROTARY: Extras =
    Extras { by_slots: false, pairs: 32, pairing: Pairing::Halves, positions: false, table_dtype: DType::F32 };

/// One new token: its sequence, its place among the new ones and in the cache, and its position.
struct Token {
    sequence: usize,
    from: [usize; 2],
    to: [usize; 2],
    position: usize,
}

struct Call {
    append: Append,
    extras: Extras,
    buffers: HashMap<Operand, Buffer>,
    tokens: Vec<Token>,
}

impl Call {
    fn new(Trial { case, data, .. }: &Trial, extras: Extras) -> Self {
        let (rng, [q, k, v, out]) = (&mut Rng::with_seed(case.seed), case.arrangements);
        let mut buffers = data.inputs.clone();
        for (operand, width, arrangement) in [(KNew, case.width, v), (VNew, case.v_width, k)] {
            buffers.insert(
                operand,
                data.queries.blank(case, case.dtype, [case.kv_heads, width], arrangement).randomised(rng),
            );
        }
        if extras.pairs > 0 {
            buffers.insert(Out, buffers[&Q].like(case.dtype, out));
            let table = Buffer::new(extras.table_dtype, [1, 1, POSITIONS, extras.pairs], &[2, 3], q);
            buffers.extend([Cos, Sin].map(|operand| (operand, table.clone().randomised(rng))));
        } else {
            buffers.remove(&Q);
        }

        let mut tokens = Vec::new();
        for (b, (&new, &all)) in case.queries.lengths.iter().zip(&case.keys.lengths).enumerate() {
            tokens.extend((0..new).map(|t| Token {
                sequence: b,
                from: data.queries.locate(b, t),
                to: data.keys.locate(b, all - new + t),
                position: if extras.positions { rng.usize(..POSITIONS) } else { all - new + t },
            }));
        }
        if extras.by_slots {
            buffers.retain(|_, buffer| buffer.dtype() != case.length_dtype);
            let slot = |token: &Token| token.to[0] * data.keys.slots + token.to[1];
            buffers.insert(Slots, for_each_token(case, &data.queries, &tokens, slot));
        }
        if extras.positions && extras.pairs > 0 {
            buffers.insert(Positions, for_each_token(case, &data.queries, &tokens, |token| token.position));
        }
        buffers.insert(Status, new_status());
        Self { append: Append::new().layout(case.options.layout).pairing(extras.pairing), extras, buffers, tokens }
    }

    fn plan(&mut self, device: &Device) -> AppendPlan {
        let _shared = PLANNING.read();
        self.append.plan(device, &tensors(&mut self.buffers, OUTPUTS)).unwrap()
    }

    fn verify(mut self, device: &Device) {
        let before = self.buffers.clone();
        self.plan(device).run(&mut tensors(&mut self.buffers, OUTPUTS)).unwrap();
        reported(&self.buffers[&Status]).unwrap();
        self.assert_written(before, |_| true);
    }

    /// The tokens that `is_sound` picks have arrived, padding's queries are zero, and nothing else has changed.
    fn assert_written(&self, mut expected: HashMap<Operand, Buffer>, is_sound: impl Fn(&Token) -> bool) {
        let before = expected.clone();
        for (source, target) in [(KNew, K), (VNew, V), (Q, Out)] {
            let (Some(found), Some(expected)) = (self.buffers.get(&target), expected.get_mut(&target)) else {
                continue;
            };
            if target == Out {
                expected.update(|_, _| 0.0);
            }
            let [_, heads, _, width] = found.shape();
            for token in self.tokens.iter().filter(|token| is_sound(token) || target == Out) {
                let [entry, slot] = if target == Out { token.from } else { token.to };
                for (head, column) in (0..heads * width).map(|n| (n / width, n % width)) {
                    let (at, (exact, size)) =
                        ([entry, head, slot, column], self.exact(&before, source, token, head, column));
                    // One rounding of the result, and float32's of the two products and their sum.
                    let allowed =
                        (found.dtype().rounding() * exact.abs() + 2.0 * DType::F32.rounding() * size).max(3e-8);
                    let is_close = (found.get(at) - exact).abs() <= if size == 0.0 { 0.0 } else { allowed };
                    assert!(
                        is_close || !is_sound(token),
                        "{target}{at:?} is {}, not {exact}: {:?}",
                        found.get(at),
                        self.extras
                    );
                    expected.copy_element(at, found);
                }
            }
            assert!(expected == found, "{target} changed outside the new tokens: {:?}", self.extras);
        }
    }

    /// An element of a token, and the size of its terms if it is rotated.
    fn exact(
        &self,
        buffers: &HashMap<Operand, Buffer>,
        source: Operand,
        token: &Token,
        head: usize,
        column: usize,
    ) -> (f64, f64) {
        let (read, pairs) =
            (|column| buffers[&source].get([token.from[0], head, token.from[1], column]), self.extras.pairs);
        if source == VNew || column >= 2 * pairs {
            return (read(column), 0.0);
        }
        let (pair, partner) = match self.extras.pairing {
            Pairing::Halves => (column % pairs, (column + pairs) % (2 * pairs)),
            Pairing::Interleaved => (column / 2, column ^ 1),
        };
        let [cos, sin] = [Cos, Sin].map(|table| buffers[&table].get([0, 0, token.position, pair]));
        let terms = [read(column) * cos, read(partner) * if partner > column { -sin } else { sin }];
        (terms[0] + terms[1], terms[0].abs() + terms[1].abs())
    }
}

/// Slots or positions, which for padding are −1.
fn for_each_token(case: &Case, new: &Placement, tokens: &[Token], value: impl Fn(&Token) -> usize) -> Buffer {
    let mut rows = vec![vec![-1; new.slots]; new.shape(0, 0)[0]];
    tokens.iter().for_each(|token| rows[token.from[0]][token.from[1]] = value(token) as i64);
    Buffer::of_integers(case.length_dtype, &rows, case.queries.form == Form::Batched, case.minor_arrangement)
}

fn random_case(rng: &mut Rng) -> Case {
    let batch = rng.usize(1..5);
    let (form, used) = (pick(rng, &[Form::Batched, Form::Packed]), one_in(rng, 3));
    let mut new: Vec<_> = (0..batch).map(|_| pick(rng, &[0, 1, 1, 3, 20])).collect();
    if form == Form::Batched && !used {
        new = vec![new[0]; batch];
    }
    let lengths = new.iter().map(|new| new + pick(rng, &[0, 1, 15, 90])).collect();
    let paged = Form::Paged { size: pick(rng, &[1, 5, 16]), listed: rng.bool() };
    let cache = pick(rng, &[Form::Batched, Form::Pooled, paged, paged]);
    let keys =
        Side { lengths, form: cache, skipped: one_in(rng, 3) || cache == Form::Pooled, used: true, spare: [2, 3] };
    let choices: &[_] = match rng.u8(..4) {
        0 => &[Contiguous, Offset(1), PaddedRows(1), Sparse, ColumnMajor, Reversed],
        1 => &[Contiguous, PaddedRows(2), PaddedRows(4)],
        _ => &[Contiguous, Transposed, Fused, Reversed],
    };
    let (kv_heads, width) = (rng.usize(1..4), pick(rng, &[8, 20, 64, 64, 128]));
    let mut case = Case {
        seed: rng.u32(..).into(),
        dtype: pick(rng, &[DType::BF16, DType::F16, DType::F32]),
        arrangements: [(); 4].map(|()| pick(rng, choices)),
        length_dtype: pick(rng, &[DType::I32, DType::I64]),
        minor_arrangement: pick(rng, &[Contiguous, Sparse]),
        ..Case::of(Side { lengths: new, form, skipped: false, used, spare: [rng.usize(..3), rng.usize(..3)] }, keys)
    };
    case.options.layout = pick(rng, &[Layout::Bshd, Layout::Bhsd]);
    case.heads(kv_heads * rng.usize(1..4), kv_heads).widths(width, pick(rng, &[width, width, 0, 3, 512]))
}

fn verify_random(target: Target, by_slots: bool, count: usize) {
    target.each((0..count).map(|n| random_case(&mut seeded(8 + u64::from(by_slots), n))), |trial| {
        let (rng, half) = (&mut Rng::with_seed(!trial.case.seed), trial.case.width / 2);
        let extras = Extras {
            by_slots,
            pairs: pick(rng, &[0, half, half, half / 2, 3]),
            pairing: pick(rng, &[Pairing::Halves, Pairing::Interleaved]),
            positions: by_slots || one_in(rng, 3),
            table_dtype: pick(rng, &[DType::F32, trial.case.dtype]),
        };
        Call::new(trial, extras).verify(&target.device(trial.case.seed));
    });
}

pub fn appending_by_lengths(target: Target) {
    verify_random(target, false, if target == Target::Gpu { 40 } else { 150 });
}

pub fn appending_by_slots(target: Target) {
    verify_random(target, true, if target == Target::Gpu { 20 } else { 60 });
}

/// A GPU searches the boundaries 32 at a time.
pub fn appending_to_many_sequences(target: Target) {
    let cases = [0, 32, 33, 1100].map(|batch| {
        let [new, all] = [0, 2].map(|old| (0..batch).map(|b| b * 7 % 3 + old).collect::<Vec<_>>());
        Case::of(Side { spare: [1, 2], ..Side::packed(&new) }, Side::paged(&all, 2, true)).heads(1, 1).widths(8, 8)
    });
    target.each(cases, |trial| Call::new(trial, Extras { pairs: 4, ..ROTARY }).verify(&target.device(0)));
}

/// The two pieces of a latent cache share its rows, and so do q, k_new and v_new those of their projection.
pub fn appending_to_views_of_one_buffer(target: Target) {
    let mut projection: Vec<_> = (0..2 * 24).map(|n| bf16::from_f32(n as f32)).collect();
    let (mut cache, mut stand_ins) = ([bf16::ZERO; 3 * 16], [[bf16::ZERO; 48]; 3]);
    fn third(data: &[bf16], first: usize) -> Tensor<'_> {
        Tensor::new(data, &[2, 1, 8]).strided(first, &[24, 0, 1])
    }
    let [k, v, out] = stand_ins.each_mut();
    // A quarter turn takes (x, y) to (−y, x).
    let tensors = Tensors::default()
        .with_output(K, TensorMut::new(k, &[3, 1, 8]).strided(8, &[16, 0, 1]))
        .with_output(V, TensorMut::new(v, &[3, 1, 8]).strided(0, &[16, 0, 1]))
        .with_output(Out, TensorMut::new(out, &[2, 1, 8]).strided(0, &[24, 0, 1]))
        .with(Q, third(&projection, 0))
        .with(KNew, third(&projection, 8))
        .with(VNew, third(&projection, 16))
        .with(Slots, Tensor::new(&[2, 0], &[2]))
        .with(Positions, Tensor::new(&[0, 0], &[2]))
        .with(Cos, Tensor::new(&[0.0_f32], &[1, 1]))
        .with(Sin, Tensor::new(&[1.0_f32], &[1, 1]));
    let _shared = PLANNING.read();
    let plan = Append::new().plan(&target.device(0), &tensors).unwrap();
    let mut addresses = tensors.addresses();
    let mut expected = projection.clone();
    let (qkv, kv) = (projection.as_mut_ptr() as u64, cache.as_mut_ptr() as u64);
    for (operand, address) in [(Q, qkv), (Out, qkv), (KNew, qkv + 16), (VNew, qkv + 32), (V, kv), (K, kv + 16)] {
        addresses.set(operand, address);
    }
    // SAFETY: each tensor lies inside `projection` or `cache` as it did inside its stand-in, or is a constant.
    unsafe { plan.run_host(&addresses) }.unwrap();

    let turned = |row: &[bf16]| [&[-row[1], row[0]], &row[2..8]].concat();
    let row = |token: usize| [&expected[24 * token + 16..][..8], &turned(&expected[24 * token + 8..])].concat();
    assert_eq!(cache[..], [row(1), vec![bf16::ZERO; 16], row(0)].concat());
    for row in expected.chunks_mut(24) {
        row[..2].swap(0, 1);
        row[0] = -row[0];
    }
    assert_eq!(projection, expected);
}

/// The host refuses the call. A GPU stores nothing that is misplaced, gives q NaN, and does the rest.
pub fn appending_reports_bad_entries(target: Target) {
    let case = Case::of(Side::packed(&[2, 0, 1, 9]), Side { skipped: true, ..Side::paged(&[20, 4, 1, 40], 16, false) });
    let (trial, device) = (Trial::new(target, &case), target.device(0));
    let by_slots = Extras { by_slots: true, positions: true, ..ROTARY };
    let faults = [
        (ROTARY, SequsedK, [0, 0, 0, 3], 8, 3),
        (ROTARY, SequsedK, [0, 0, 0, 3], 1 << 20, 3),
        (ROTARY, SequsedK, [0, 0, 0, 1], -1, 1),
        (ROTARY, KStart, [0, 0, 0, 0], -1, 0),
        (ROTARY, CuSeqlensQ, [0, 0, 0, 4], 13, 3),
        (ROTARY, PageTable, trial.data.keys.table_index(2, 0), -1, 2),
        (ROTARY, PageTable, trial.data.keys.table_index(2, 0), 99, 2),
        (by_slots, Slots, [0, 0, 0, 2], i32::MAX, 2),
        (by_slots, Positions, [0, 0, 0, 2], POSITIONS as i32, 2),
    ];
    for (extras, operand, index, value, sequence) in faults {
        let mut call = Call::new(&trial, extras);
        call.buffers.get_mut(&operand).unwrap().set(index, value.into());
        let (mut before, plan) = (call.buffers.clone(), call.plan(&device));
        assert_refused(plan.run(&mut tensors(&mut call.buffers, OUTPUTS)), &format!("{}] is {value}, but", index[3]));
        assert!(call.buffers == before, "a call that was refused for {operand} wrote something");
        if target == Target::Cpu {
            continue;
        }
        run_unchecked(&plan, &mut call);
        assert_refused(reported(&call.buffers[&Status]), &format!("{operand} holds {value} for"));
        for Token { from, to, .. } in call.tokens.iter().filter(|token| token.sequence == sequence) {
            assert!(call.buffers[&Out].get([from[0], 1, from[1], 5]).is_nan(), "{operand}: q is not NaN");
            // A bad position still has a good slot, where attention has to find NaN.
            if operand == Positions {
                assert!(call.buffers[&K].get([to[0], 1, to[1], 5]).is_nan(), "the key is not NaN");
                [K, V].into_iter().for_each(|cache| {
                    let (found, expected) = (&call.buffers[&cache], before.get_mut(&cache).unwrap());
                    found.indices().filter(|at| [at[0], at[2]] == *to).for_each(|at| expected.copy_element(at, found));
                });
            }
        }
        call.assert_written(before, |token| token.sequence != sequence);
    }

    let long = Trial::new(target, &Case::of(Side::dense(1, 1), Side::padded(&[POSITIONS + 1], 0)));
    let mut call = Call::new(&long, ROTARY);
    let (plan, expected) = (call.plan(&device), "cos is too short for the 401 tokens of sequence 0");
    assert_refused(plan.run(&mut tensors(&mut call.buffers, OUTPUTS)), expected);
    if target != Target::Cpu {
        run_unchecked(&plan, &mut call);
        assert_refused(reported(&call.buffers[&Status]), expected);
    }
}

fn run_unchecked(plan: &AppendPlan, call: &mut Call) {
    let tensors = tensors(&mut call.buffers, OUTPUTS);
    // SAFETY: the plan was made for these tensors, which outlive the staging.
    let mut staged = unsafe { plan.stage_raw(&tensors.addresses()) }.unwrap();
    staged.run().and_then(|()| staged.finish()).unwrap();
}
