//! Merging partial results, and its gradients, against the same in float64.

use std::collections::HashMap;

use fastrand::Rng;
use rapt_attn::Operand::{DLse, DOut, Lse, Out};
use rapt_attn::{DType, Device, Layout, Merge, MergePlan, Operand, Tensors};

use crate::buffer::Arrangement::{self, *};
use crate::buffer::{Buffer, tensors};
use crate::random::{one_in, pick, seeded};
use crate::target::{PLANNING, Target};

/// A dozen or so float32 roundings, in the exponential, the logarithm and the sums.
const ARITHMETIC: f64 = 1e-6;

pub type Group = HashMap<Operand, Buffer>;

/// The whole and then the parts, each with out, lse and their gradients.
struct Call {
    layout: Layout,
    groups: Vec<Group>,
}

/// The tensors of a forward pass, or of a backward one if the whole has dout.
fn tensors_of(groups: &mut [Group]) -> Vec<Tensors<'_>> {
    let whole: &[_] = if groups[0].contains_key(&DOut) { &[] } else { &[Out, Lse] };
    let outputs = std::iter::once(whole).chain(std::iter::repeat(&[DOut, DLse][..]));
    groups.iter_mut().zip(outputs).map(|(group, outputs)| tensors(group, outputs)).collect()
}

pub fn run(device: &Device, layout: Layout, groups: &mut [Group]) -> MergePlan {
    let _shared = PLANNING.read();
    let tensors = &mut tensors_of(groups);
    let plan = Merge::new().layout(layout).plan(device, tensors).unwrap();
    plan.run(tensors).unwrap();
    plan
}

impl Call {
    /// A fifth of the parts' rows saw no key, and hold NaN; in the first row, none of them did.
    fn new(rng: &mut Rng, parts: usize, shape: [usize; 4], dtypes: &[DType], arrangements: &[Arrangement]) -> Self {
        let (layout, first) = (pick(rng, &[Layout::Bshd, Layout::Bhsd]), usize::from(shape[0] == 1 && rng.bool()));
        let axes = if layout == Layout::Bshd || first == 1 { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
        let group = |number: usize| {
            let out = Buffer::new(pick(rng, dtypes), shape, &axes[first..], pick(rng, arrangements));
            let lse = Buffer::new(
                DType::F32,
                [shape[0], shape[1], shape[2], 1],
                &[0, 1, 2][first..],
                pick(rng, arrangements),
            );
            let mut group = Group::from([(DOut, out.clone()), (DLse, lse.clone()), (Out, out), (Lse, lse)]);
            let [out, lse] = if number == 0 { [DOut, DLse] } else { [Out, Lse] };
            let [mut values, mut lses] = [out, lse].map(|operand| group[&operand].clone().randomised(rng));
            if number > 0 {
                lses.update(|at, x| if at == [0; 4] || one_in(rng, 5) { f64::NEG_INFINITY } else { 3.0 * x });
                values.update(|[b, h, i, _], x| if lses.get([b, h, i, 0]).is_finite() { x } else { f64::NAN });
            }
            group.extend([(out, values), (lse, lses)]);
            group
        };
        Self { layout, groups: (0..=parts).map(group).collect() }
    }

    /// The groups with only these operands, of the whole and of the parts.
    fn select(&self, operands: [&[Operand]; 2]) -> Vec<Group> {
        let only = |(number, group): (usize, &Group)| {
            operands[number.min(1)].iter().map(|it| (*it, group[it].clone())).collect()
        };
        self.groups.iter().enumerate().map(only).collect()
    }

    /// Runs both passes, with or without the optional tensors.
    fn verify(&self, device: &Device, is_full: bool) {
        let mut forward = self.select([if is_full { &[Out, Lse] } else { &[Out] }, &[Out, Lse]]);
        let mut backward =
            self.select(if is_full { [&[DOut, DLse], &[Out, Lse, DOut, DLse]] } else { [&[DOut], &[Out, Lse, DLse]] });
        for groups in [&mut forward, &mut backward] {
            let plan = run(device, self.layout, groups);
            assert_eq!(plan.workspace_bytes() > 0, device.gpu().is_some() && groups.len() > 17, "{plan}");
            assert!(
                groups.iter().flat_map(Group::values).all(Buffer::gaps_are_intact),
                "memory around a tensor was written"
            );
        }
        self.groups[1][&Lse].indices().for_each(|row| self.verify_row(row, &forward[0], &backward));
    }

    fn verify_row(&self, row @ [b, h, i, _]: [usize; 4], whole: &Group, backward: &[Group]) {
        let (parts, width) = (&self.groups[1..], self.groups[1][&Out].shape()[3]);
        let read = |buffer: &Buffer| (0..width).map(|column| buffer.get([b, h, i, column])).collect::<Vec<_>>();
        let lses: Vec<_> = parts.iter().map(|part| part[&Lse].get(row)).collect();
        let max = lses.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = lses.iter().filter(|lse| lse.is_finite()).map(|lse| (lse - max).exp()).sum();
        let seen = || (0..parts.len()).filter(|&part| lses[part].is_finite());
        let weight = |part: usize| if lses[part].is_finite() { (lses[part] - max).exp() / total } else { 0.0 };
        let outs: Vec<_> = parts.iter().map(|part| read(&part[&Out])).collect();
        let out: Vec<f64> =
            (0..width).map(|column| seen().map(|part| weight(part) * outs[part][column]).sum()).collect();

        // Bundles of parts pass through a rounded LSE.
        let relative = ARITHMETIC * if parts.len() > 16 { 1.0 + max.abs().min(10.0) } else { 1.0 };
        let assert_near = |group: &Group, operand, exact: &[f64], size: f64| {
            let Some(buffer) = group.get(&operand) else { return };
            for (column, &exact) in exact.iter().enumerate() {
                let found = buffer.get([b, h, i, column]);
                let is_near = exact.is_finite()
                    && (found - exact).abs() <= buffer.dtype().rounding() * exact.abs() + relative * size;
                assert!(found == exact || is_near, "{operand}{row:?}, column {column}, is {found}, not {exact}");
            }
        };
        assert_near(whole, Out, &out, 1.0);
        assert_near(whole, Lse, &[max + total.ln()], 1.0);
        let (dout, dlse) = (read(&backward[0][&DOut]), backward[0].get(&DLse).map_or(0.0, |dlse| dlse.get(row)));
        for (part, gradients) in backward[1..].iter().enumerate() {
            let (weight, size) = (weight(part), f64::from(u8::from(lses[part].is_finite())));
            assert_near(gradients, DOut, &dout.iter().map(|dout| weight * dout).collect::<Vec<_>>(), size);
            let pull: f64 = (0..width).map(|column| dout[column] * (outs[part][column] - out[column])).sum();
            let exact = if weight == 0.0 { 0.0 } else { weight * (pull + dlse) };
            assert_near(gradients, DLse, &[exact], size * (1.0 + width as f64).sqrt());
        }
    }
}

pub fn merging_any_number_of_parts(target: Target) {
    for parts in [1, 2, 3, 16, 17, 40, 270] {
        let call = Call::new(&mut seeded(10, parts), parts, [2, 3, 5, 16], &[DType::BF16], &[Contiguous]);
        call.verify(&target.device(0), true);
    }
}

pub fn merging_any_types_and_strides(target: Target) {
    for (n, width) in [0, 1, 6, 20, 64, 72, 128, 256, 512, 576, 33, 80].into_iter().enumerate() {
        let rng = &mut seeded(11, n);
        let arrangements: &[_] =
            if n % 3 == 2 { &[Offset(1), Sparse, ColumnMajor] } else { &[Contiguous, Transposed, Reversed] };
        let shape = [1 + n % 2, rng.usize(1..5), rng.usize(1..40), width];
        Call::new(rng, 2 + n % 2, shape, &[DType::F16, DType::BF16, DType::F32], arrangements)
            .verify(&target.device(0), n % 4 != 3);
    }
    Call::new(&mut seeded(11, 99), 2, [2, 3, 0, 8], &[DType::F16], &[Contiguous]).verify(&target.device(0), true);
}

/// Huge LSEs, the lowest float, and parts so far apart that one takes all.
pub fn merging_extreme_lses(target: Target) {
    let mut call = Call::new(&mut seeded(12, 0), 3, [1, 4, 9, 8], &[DType::F32], &[Contiguous]);
    for part in &mut call.groups[1..] {
        let extreme =
            |[_, head, ..]: [usize; 4], lse: f64| [lse + 1e9, f32::MIN.into(), lse * 1e30, lse - 3000.0][head];
        part.get_mut(&Lse).unwrap().update(|at, lse| if lse.is_finite() { extreme(at, lse) } else { lse });
    }
    call.verify(&target.device(0), true);
}

/// That is how a GPU marks a row whose lengths were bad, so the part must not pass for one without keys.
pub fn merging_keeps_a_nan_lse(target: Target) {
    let call = Call::new(&mut seeded(14, 0), 2, [1, 1, 9, 8], &[DType::BF16], &[Contiguous]);
    let mut groups = call.select([&[Out, Lse]; 2]);
    groups[2].get_mut(&Lse).unwrap().update(|[.., i, _], lse| if i % 2 == 0 { f64::NAN } else { lse });
    run(&target.device(0), call.layout, &mut groups);
    for result in groups[0].values() {
        assert!(result.indices().all(|at| result.get(at).is_nan() == (at[2] % 2 == 0)));
    }
}

pub fn merging_into_a_part(target: Target) {
    let call = Call::new(&mut seeded(13, 0), 2, [2, 3, 20, 72], &[DType::BF16], &[Contiguous]);
    let mut groups = call.select([&[Out, Lse]; 2]);
    let plan = run(&target.device(0), call.layout, &mut groups);
    let mut addresses: Vec<_> = groups.iter_mut().map(|group| tensors(group, &[Out, Lse]).addresses()).collect();
    addresses[0] = addresses[1];
    // SAFETY: the first part's tensors are laid out as the whole's, and were borrowed mutably.
    unsafe { plan.run_host(&addresses) }.unwrap();
    assert!(groups[1] == groups[0], "the part does not hold the whole");
}
