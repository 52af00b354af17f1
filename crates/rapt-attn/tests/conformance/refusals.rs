//! Bad calls get an error that names the argument, what was found and what is accepted.

use rapt_attn::DType::{BF16, Bool, F16, F32, F64, I32, I64};
use rapt_attn::Operand::*;
use rapt_attn::{
    Addresses, Align, Append, Attention, DType, Device, Error, Layout, Merge, Operand, Operands, Options, Plan, Result,
    Stream, Tensor, TensorMut, TensorSpec, Tensors,
};

use crate::case::{Case, Side, Table};
use crate::target::{Target, Trial};

type Entry = (Operand, DType, &'static [usize]);

const DENSE: &[Entry] =
    &[(Q, F16, &[2, 5, 4, 8]), (K, F16, &[2, 7, 2, 8]), (V, F16, &[2, 7, 2, 16]), (Out, F16, &[2, 5, 4, 16])];
const PACKED: &[Entry] = &[
    (Q, F16, &[5, 4, 8]),
    (K, F16, &[7, 2, 8]),
    (V, F16, &[7, 2, 8]),
    (Out, F16, &[5, 4, 8]),
    (CuSeqlensQ, I32, &[3]),
    (CuSeqlensK, I64, &[3]),
];

fn specs(base: &[Entry], changes: &[Entry]) -> Result<Operands<TensorSpec>> {
    let spec = |&(operand, dtype, shape): &Entry| Ok((operand, TensorSpec::contiguous(operand, dtype, shape)?));
    base.iter().chain(changes).map(spec).collect()
}

fn plan(base: &[Entry], changes: &[Entry]) -> Result<Plan> {
    Attention::new().plan_raw(&Device::cpu(), &specs(base, changes)?)
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, expected: &str) {
    match result {
        Err(Error::Invalid(message)) => assert!(message.contains(expected), "{message:?} lacks {expected:?}"),
        Err(other) => panic!("{other:?} is the wrong kind of error for {expected:?}"),
        Ok(_) => panic!("accepted, instead of {expected:?}"),
    }
}

#[test]
fn mismatched_dense_tensors() {
    let cases: &[(Entry, &str)] = &[
        ((Q, F64, &[2, 5, 4, 8]), "q has dtype float64, but it must be float16, bfloat16 or float32"),
        ((K, BF16, &[2, 7, 2, 8]), "k has dtype bfloat16, but it must be the same as q's, float16"),
        ((Out, BF16, &[2, 5, 4, 16]), "out has dtype bfloat16, but it must be float32 or the same as q's, float16"),
        ((Lse, F16, &[2, 4, 5]), "lse has dtype float16, but it must be float32"),
        ((Mask, F32, &[5, 7]), "mask has dtype float32, but it must be bool"),
        ((Bias, Bool, &[5, 7]), "bias has dtype bool, but it must be a float type"),
        ((SequsedK, F32, &[2]), "seqused_k has dtype float32, but it must be int32 or int64"),
        ((Q, F16, &[5, 8]), "q has shape [5, 8], but must be [B, S, H, D] or, when packed, [tokens, H, D]"),
        ((Q, F16, &[1, 2, 5, 4, 8]), "q has shape [1, 2, 5, 4, 8], but at most 4 axes"),
        ((Q, F16, &[5, 4, 8]), "needs cu_seqlens_q"),
        ((Q, F16, &[2, 5, 4, 16]), "q and k must have the same head width"),
        ((Q, F16, &[2, 5, 3, 8]), "k's 2 heads must divide q's 3: q has shape [2, 5, 3, 8], read as [B, S, H, D]"),
        ((Q, F16, &[3, 5, 4, 8]), "batch sizes differ: q (shape [3, 5, 4, 8]) describes 3 sequences, but k"),
        ((V, F16, &[2, 6, 2, 16]), "k and v may differ only in their last axis"),
        ((Out, F16, &[2, 5, 4, 8]), "out has shape [2, 5, 4, 8], but must be [2, 5, 4, 16]"),
        ((Lse, F32, &[2, 5, 4]), "lse has shape [2, 5, 4], but must be [2, 4, 5]"),
        (
            (Mask, Bool, &[2, 5, 7]),
            "mask has shape [2, 5, 7], which does not broadcast to [B, Hq, Sq, Sk] = [2, 4, 5, 7]",
        ),
        ((Bias, F32, &[5, 8]), "bias has shape [5, 8], which does not broadcast"),
        ((SequsedQ, I32, &[3]), "seqused_q (shape [3]) describes 3 sequences"),
        ((KStart, I32, &[2, 1]), "k_start has shape [2, 1], but must have one axis"),
        ((CuSeqlensQ, I32, &[3]), "but with cu_seqlens_q it must be [tokens, H, D]"),
        ((Q, F16, &[2, 1 << 31, 4, 8]), "no axis may exceed 1073741824"),
        ((Q, F16, &[1 << 30, 1 << 30, 1 << 30, 1 << 30]), "limit of 2^56 elements"),
    ];
    plan(DENSE, &[]).unwrap();
    cases.iter().for_each(|&(change, expected)| assert_refused(plan(DENSE, &[change]), expected));
    assert_refused(plan(&DENSE[..3], &[]), "out is missing");
}

#[test]
fn mismatched_packed_tensors() {
    plan(PACKED, &[(Lse, F32, &[4, 5]), (Mask, Bool, &[2, 1, 3, 99])]).unwrap();
    assert_refused(plan(PACKED, &[(CuSeqlensK, I32, &[4])]), "cu_seqlens_k (shape [4]) describes 3 sequences");
    assert_refused(plan(PACKED, &[(CuSeqlensQ, I32, &[0])]), "cu_seqlens_q is empty");
    assert_refused(plan(PACKED, &[(Mask, Bool, &[0, 4])]), "[2, 4, longest, longest]");
    assert_refused(plan(&PACKED[..5], &[(KStart, I32, &[2])]), "needs cu_seqlens_k, or both k_start and seqused_k");
}

#[test]
fn mismatched_pages_and_latent_queries() {
    const TABLE: Entry = (PageTable, I32, &[2, 3]);
    const LIST: Entry = (PageTable, I64, &[9]);
    let cases: &[(&[Entry], &str)] = &[
        (&[(PageTable, F32, &[2, 3])], "page_table has dtype float32, but it must be int32 or int64"),
        (&[(PageTable, I32, &[3, 3])], "page_table (shape [3, 3]) describes 3 sequences"),
        (&[LIST], "page_table has shape [9], but must be [B, pages], or have one axis and come with page_indptr"),
        (&[TABLE, (PageIndptr, I32, &[3])], "page_table has shape [2, 3]"),
        (&[LIST, (PageIndptr, I32, &[2])], "page_indptr (shape [2]) describes 1 sequences"),
        (&[LIST, (PageIndptr, I32, &[0])], "page_indptr is empty"),
        (&[(PageIndptr, I32, &[3])], "page_indptr was given without the page_table"),
        (&[TABLE, (CuSeqlensK, I32, &[3])], "go in seqused_k"),
        (&[TABLE, (K, F16, &[7, 2, 8]), (V, F16, &[7, 2, 16])], "with page_table it must be [pages, page, H, D]"),
        (&[TABLE, (K, F16, &[0, 7, 2, 8]), (V, F16, &[0, 7, 2, 16])], "at least one page of at least one slot"),
        (&[(PageTable, I32, &[2, 1 << 28])], "at most 2^30 are accepted"),
        (&[TABLE, (DOut, F16, &[2, 5, 4, 16])], "paged caches have no backward pass"),
        (&[(Qv, F16, &[2, 5, 4, 8])], "qv has shape [2, 5, 4, 8], but must be [2, 5, 4, 16]"),
        (&[(Qv, F32, &[2, 5, 4, 16])], "qv has dtype float32, but it must be the same as q's"),
        (&[(Status, I32, &[1])], "status has dtype int32, but it must be int64"),
    ];
    cases.iter().for_each(|(changes, expected)| assert_refused(plan(DENSE, changes), expected));
    let wider = Attention::new().v_in_k(true).plan_raw(&Device::cpu(), &specs(DENSE, &[]).unwrap());
    assert_refused(wider, "v must be the first columns of k");
}

#[test]
fn mismatched_appends() {
    const CACHE: &[Entry] = &[(K, F16, &[2, 7, 2, 8]), (KNew, F16, &[2, 3, 2, 8])];
    const USED: Entry = (SequsedK, I32, &[2]);
    const SLOTS: Entry = (Slots, I64, &[2, 3]);
    const COS: Entry = (Cos, F32, &[9, 4]);
    const SIN: Entry = (Sin, F32, &[9, 4]);
    let plan = |changes: &[Entry]| Append::new().plan_raw(&Device::cpu(), &specs(CACHE, changes)?);
    let cases: &[(&[Entry], &str)] = &[
        (&[], "seqused_k is missing; without slots"),
        (&[USED, SLOTS], "seqused_k was given with slots"),
        (&[USED, (V, F16, &[2, 7, 2, 8])], "v_new is missing; v needs it"),
        (&[USED, COS], "sin is missing; cos needs it"),
        (&[SLOTS, COS, SIN], "positions is missing"),
        (&[USED, (Q, F16, &[2, 3, 4, 8]), (Out, F16, &[2, 3, 4, 8])], "cos is missing; q needs it"),
        (&[USED, (Mask, Bool, &[7])], "mask is an operand of attention, not of append"),
        (&[USED, (KNew, BF16, &[2, 3, 2, 8])], "k_new has dtype bfloat16, but it must be the same as k's, float16"),
        (&[USED, (KNew, F16, &[2, 2, 3, 8])], "k_new and k must have the same heads and width"),
        (&[USED, (KNew, F16, &[3, 3, 2, 8])], "k_new (shape [3, 3, 2, 8]) describes 3 sequences"),
        (&[USED, (KNew, F16, &[3, 2, 8])], "needs cu_seqlens_q; without it k_new must be"),
        (&[USED, (V, F16, &[2, 7, 2, 4]), (VNew, F16, &[2, 4, 2, 4])], "v_new and k_new must have the same tokens"),
        (&[(Slots, I32, &[6])], "slots has shape [6], but must be [2, 3]"),
        (&[USED, (Cos, F32, &[9, 5]), (Sin, F32, &[9, 5])], "R at most k's width, 8"),
        (&[USED, COS, (Sin, F32, &[8, 4])], "sin has shape [8, 4], but must be [9, 4]"),
        (&[USED, COS, SIN, (Q, F16, &[2, 3, 4, 6]), (Out, F16, &[2, 3, 4, 6])], "the same tokens and width"),
    ];
    plan(&[USED, COS, SIN]).unwrap();
    cases.iter().for_each(|(changes, expected)| assert_refused(plan(changes), expected));
    assert_refused(self::plan(DENSE, &[SLOTS]), "slots is an operand of append, not of attention");
}

#[test]
fn mismatched_merges() {
    const PART: &[Entry] = &[(Out, F16, &[2, 5, 4, 8]), (Lse, F32, &[2, 4, 5])];
    const DOUT: Entry = (DOut, F16, &[2, 5, 4, 8]);
    let plan = |whole: &[Entry], last: &[Entry], changes: &[Entry]| {
        Merge::new().plan_raw(&Device::cpu(), &[specs(whole, &[])?, specs(PART, &[])?, specs(last, changes)?])
    };
    plan(&PART[..1], PART, &[(Out, F32, &[2, 5, 4, 8])]).unwrap();
    plan(&[DOUT], PART, &[DOUT]).unwrap();
    assert_refused(Merge::new().plan_raw(&Device::cpu(), &[]), "there are no parts");
    assert_refused(plan(PART, &PART[..1], &[]), "lse of part 1 is missing");
    assert_refused(plan(PART, PART, &[DOUT]), "dout is missing");
    assert_refused(plan(PART, PART, &[(Q, F16, &[1])]), "q of part 1 was given, but");
    assert_refused(plan(PART, PART, &[(Out, F16, &[2, 5, 4, 9])]), "out of part 1 has shape [2, 5, 4, 9], but must be");
    assert_refused(
        plan(PART, PART, &[(Lse, F32, &[2, 5, 4])]),
        "lse of part 1 has shape [2, 5, 4], but must be [2, 4, 5]",
    );
    assert_refused(plan(PART, PART, &[(Lse, F16, &[2, 4, 5])]), "lse of part 1 has dtype float16");
    assert_refused(plan(PART, PART, &[]).and_then(|plan| plan.run(&mut [])), "the whole and 2 parts");
}

#[test]
fn bad_options() {
    for scale in [f64::NAN, f64::INFINITY, 1e39] {
        let planned = Attention::new().scale(scale).plan_raw(&Device::cpu(), &specs(DENSE, &[]).unwrap());
        assert_refused(planned, "must be finite as a float32");
    }
    assert_refused("sbhd".parse::<Layout>(), r#"layout is "sbhd", but must be "bshd" or "bhsd""#);
    assert_eq!(("BHSD".parse(), "Top_Left".parse()), (Ok(Layout::Bhsd), Ok(Align::TopLeft)));
}

#[test]
fn outputs_are_described_before_they_exist() {
    let (options, dense, packed) = (Options::default(), specs(DENSE, &[]).unwrap(), specs(PACKED, &[]).unwrap());
    assert_eq!(options.out_spec(&dense[Q], &dense[V], F16), Ok(dense[Out]));
    assert_eq!(options.lse_spec(&dense[Q]).unwrap().shape(), [2, 4, 5]);
    assert_eq!(options.lse_spec(&packed[Q]).unwrap().shape(), [4, 5]);
}

#[test]
fn an_output_that_overlaps_itself() {
    for strides in [[320, 64, 0, 1], [320, 64, 15, 1], [-64, 64, 16, 1]] {
        let mut specs = specs(DENSE, &[]).unwrap();
        specs.set(Out, TensorSpec::new(Out, F16, &[2, 5, 4, 16], &strides, true).unwrap());
        assert_refused(Attention::new().plan_raw(&Device::cpu(), &specs), "may overlap itself");
    }
}

#[test]
fn bad_length_values() {
    let keys = Side { skipped: true, ..Side::padded(&[6, 4], 0) };
    let case = Case { mask: Some(Table::full(Bool)), ..Case::of(Side::packed(&[3, 3]), keys) };
    for (operand, entry, value, expected) in [
        (CuSeqlensQ, 0, -1.0, "cu_seqlens_q[0] is -1, but must be from 0 to 6"),
        (CuSeqlensQ, 2, 2.0, "cu_seqlens_q[2] is 2, but must be from 3 to 6: boundaries never decrease"),
        (CuSeqlensQ, 2, 7.0, "cu_seqlens_q[2] is 7, but must be from 3 to 6"),
        (CuSeqlensQ, 1, 1.0, "mask covers 3 queries, but sequence 1 has 5"),
        (KStart, 1, 7.0, "k_start[1] is 7, but must be from 0 to 6"),
        (KStart, 0, 1.0, "seqused_k[0] is 6, but must be from 0 to 5"),
        (SequsedK, 0, -2.0, "seqused_k[0] is -2"),
    ] {
        let mut trial = Trial::new(Target::Cpu, &case);
        trial.data.input(operand).set([0, 0, 0, entry], value);
        assert_refused(trial.plan().and_then(|(plan, data)| plan.run(&mut data.tensors())), expected);
    }
}

#[test]
fn tensors_outside_their_slices_or_unlike_the_plan() {
    let (data, shape) = ([0.0_f32; 32], [1, 4, 1, 8]);
    let good = || Tensor::new(&data, &shape);
    let call = |operand, tensor| {
        let mut out = [0.0_f32; 32];
        let tensors = Tensors::new(good(), good(), good(), TensorMut::new(&mut out, &shape));
        Attention::new().plan(&Device::cpu(), &tensors)?.run(&mut tensors.with(operand, tensor))
    };
    call(Q, good()).unwrap();
    assert_refused(call(Q, Tensor::new(&data[1..], &shape)), "takes 32 elements, but its slice has 31");
    assert_refused(call(K, good().strided(1, &[0, 8, 0, 1])), "reaches elements 1 to 32, but its slice has 32");
    assert_refused(call(K, good().strided(0, &[0, -8, 0, 1])), "reaches elements -24 to 7");
    assert_refused(call(K, good().strided(usize::MAX, &[0, 8, 0, 1])), "its slice has 32");
    assert_refused(call(K, good().strided(0, &[0, isize::MIN, 0, 1])), "limit of 2^56 elements");
    assert_refused(call(K, good().strided(0, &[8, 1])), "each axis needs one stride");
    assert_refused(call(V, Tensor::new(&data, &[1, 2, 2, 8])), "but in the plan it is float32 [1, 4, 1, 8]");
    assert_refused(call(Bias, Tensor::new(&data[..1], &[])), "but in the plan it is absent");
    assert_refused(call(Out, good()), "must be a TensorMut");
}

#[test]
fn bad_addresses() {
    let plan = plan(DENSE, &[(Lse, F32, &[2, 4, 5])]).unwrap();
    let mut memory = vec![0_u128; 1000];
    let base = memory.as_mut_ptr() as u64;
    let good = [(Q, base), (K, base), (V, base), (Out, base + 4096), (Lse, base + 8192)];
    let run = |entries: &[(Operand, u64)], change| {
        let addresses: Addresses = entries.iter().copied().chain([change]).collect();
        // SAFETY: every address that is not refused leaves its tensor inside `memory`.
        unsafe { plan.run_raw(&addresses, 0, Stream::default()) }
    };
    run(&good, (Lse, base + 4096 + 1280)).unwrap();
    assert_refused(run(&good, (K, base + 1)), "float16 needs a non-zero multiple of 2");
    assert_refused(run(&good, (K, 0)), "k is at address 0x0");
    assert_refused(run(&good, (K, base + 2)), "was planned at a multiple of 16");
    assert_refused(run(&good, (Out, base + 624)), "out overlaps q");
    assert_refused(run(&good, (Lse, base + 4096 + 1264)), "out overlaps lse");
    assert_refused(run(&good, (Mask, base)), "it takes only q, k, v, out, lse");
    assert_refused(run(&good[..4], (Q, base)), "lse is in the plan, but was not given");

    let shared = Attention::new().v_in_k(true).plan_raw(&Device::cpu(), &specs(PACKED, &[]).unwrap()).unwrap();
    let apart = [(Q, base), (K, base), (V, base + 16), (Out, base + 4096), (CuSeqlensQ, base), (CuSeqlensK, base)];
    // SAFETY: as above.
    assert_refused(unsafe { shared.run_host(&apart.into_iter().collect()) }, "so they must start together");
}

#[test]
fn the_accuracy_check_notices_wrong_results() {
    let mut trial = Trial::new(Target::Cpu, &Case::dense(1, 9, 40));
    trial.verify();
    let (plan, data) = trial.plan().unwrap();
    let index = [0, 1, 3, 0];
    for wrong in [data.out.get(index) + 0.05, f64::NAN] {
        data.out.set(index, wrong);
        data.lse.as_mut().unwrap().set(index, wrong);
        let accuracy = plan.check(&data.tensors()).unwrap();
        assert!(!accuracy.passes() && accuracy.worst == index && accuracy.lse_error > 0.1, "{accuracy:?}");
    }
}

#[test]
fn mismatched_gradients_and_dropout() {
    const DOUT: Entry = (DOut, F16, &[2, 5, 4, 16]);
    const STATS: Entry = (Stats, F32, &[2, 4, 5, 2]);
    let cases: &[(&[Entry], &str)] = &[
        (&[STATS, (DQ, F16, &[2, 5, 4, 8])], "dout is missing"),
        (&[DOUT], "stats is missing"),
        (&[(Stats, F32, &[2, 4, 5])], "stats has shape [2, 4, 5], but must be [2, 4, 5, 2]"),
        (&[STATS, (DOut, F16, &[2, 5, 4, 8])], "dout has shape [2, 5, 4, 8], but must be [2, 5, 4, 16]"),
        (&[STATS, DOUT, (DK, F16, &[2, 7, 4, 8])], "dk has shape [2, 7, 4, 8], but must be [2, 7, 2, 8]"),
        (
            &[STATS, DOUT, (DV, BF16, &[2, 7, 2, 16])],
            "dv has dtype bfloat16, but it must be float32 or the same as q's",
        ),
        (&[STATS, DOUT, (DLse, F32, &[2, 5, 4])], "dlse has shape [2, 5, 4], but must be [2, 4, 5]"),
        (&[STATS, DOUT, (DBias, F32, &[7])], "dbias was asked for, but the call has no bias"),
        (&[STATS, DOUT, (Bias, F32, &[7]), (DBias, F32, &[5, 7])], "dbias has shape [5, 7], but must be [7]"),
        (&[STATS, DOUT, (Bias, BF16, &[7]), (DBias, F16, &[7])], "float32 or the same as bias's, bfloat16"),
        (&[(Seed, I32, &[])], "seed has dtype int32, but it must be int64"),
        (&[(Seed, I64, &[2])], "seed has shape [2], but must have exactly one element"),
    ];
    cases.iter().for_each(|(changes, expected)| assert_refused(plan(DENSE, changes), expected));
    for (dropout, expected) in [(0.5, "seed is missing"), (-0.1, "must be from 0 to 1"), (f64::NAN, "dropout is NaN")] {
        assert_refused(
            Attention::new().dropout(dropout).plan_raw(&Device::cpu(), &specs(DENSE, &[]).unwrap()),
            expected,
        );
    }
}

#[test]
fn each_pass_writes_only_to_mutable_tensors() {
    let (data, mut spare, shape) = ([0.0_f32; 8], [0.0_f32; 8], [1, 1, 1, 8]);
    let x = || Tensor::new(&data, &shape);
    assert_refused(Tensors::backward(x(), x(), x(), x(), x()).with(DQ, x()).specs(), "dq was given as an input");
    let tensors = Tensors::new(x(), x(), x(), TensorMut::new(&mut spare, &shape));
    assert_refused(tensors.with(Stats, x()).specs(), "stats was given as an input");
    let tensors = Tensors::backward(x(), x(), x(), x(), x()).with_output(Q, TensorMut::new(&mut spare, &shape));
    assert_refused(tensors.specs(), "q was given as an output");
}

#[test]
fn the_accuracy_check_notices_wrong_gradients() {
    let mut trial = Trial::new(Target::Cpu, &Case { bias: Some(Table::full(BF16)), ..Case::dense(1, 9, 40).trained() });
    trial.verify_training();
    let (plan, index) = (trial.run_backward(), [0, 1, 3, 0]);
    assert_refused(plan.check(&trial.data.backward_tensors()), "check_gradients");
    trial.data.gradients.values_mut().for_each(|gradient| gradient.set(index, gradient.get(index) + 0.5));
    for (operand, accuracy) in plan.check_gradients(&trial.data.backward_tensors()).unwrap().iter() {
        assert!(!accuracy.passes() && accuracy.worst == index, "{operand}: {accuracy}");
    }
}

#[test]
fn bad_variants() {
    let plan_with =
        |attention: Attention, changes: &[Entry]| attention.plan_raw(&Device::cpu(), &specs(DENSE, changes)?);
    let plain = Attention::new;
    assert_refused(plan_with(plain().chunk(0), &[]), "chunk is 0, but must be at least 1");
    for cap in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert_refused(
            plan_with(plain().softcap(cap), &[]),
            &format!("softcap is {cap}, but must be from 1e-30 to 1e30"),
        );
    }
    let backward = [(DOut, F16, &[2, 5, 4, 16][..]), (Lse, F32, &[2, 4, 5])];
    let cases: &[(&[Entry], &str)] = &[
        (&[(AlibiSlopes, F32, &[2])], "alibi_slopes has shape [2], but must be [Hq] = [4] or [B, Hq] = [2, 4]"),
        (&[(AlibiSlopes, I32, &[4])], "alibi_slopes has dtype int32, but it must be a float type"),
        (&[(Sinks, F32, &[2, 4])], "sinks has shape [2, 4], but must be [Hq] = [4]"),
        (&[backward[0], backward[1], (DSinks, F32, &[4])], "dsinks was asked for, but the call has no sinks"),
        (&[backward[0], backward[1], (Sinks, F32, &[4]), (DSinks, F32, &[1])], "dsinks has shape [1], but must be [4]"),
        (&[(Table1, F32, &[4])], "table1 was given, but no score_mod or mask_mod reads it"),
    ];
    cases.iter().for_each(|(changes, expected)| assert_refused(plan(DENSE, changes), expected));

    let reads_integers = plain().mask_mod(|at| at.int(Table0, [at.key]).gt(0));
    let cases: &[(&[Entry], &str)] = &[
        (&[], "table0 is missing; mask_mod reads it"),
        (&[(Table0, F32, &[7])], "table0 has dtype float32, but it must be int32 or int64, as mask_mod reads it"),
        (&[(Table0, I32, &[2, 7])], "table0 has shape [2, 7], but mask_mod indexes it along 1 axes"),
        (&[(Table0, I32, &[0])], "table0 has shape [0], but mask_mod reads it, so it needs an element"),
        (&[backward[0], backward[1], (Table0, I32, &[7]), (DTable0, F32, &[7])], "only floats have gradients"),
    ];
    cases.iter().for_each(|(changes, expected)| assert_refused(plan_with(reads_integers.clone(), changes), expected));
    let reads_q = plain().score_mod(|_, at| at.float(Q, [at.key]));
    assert_refused(plan_with(reads_q, &[]), "score_mod reads q, but may read only table0 to table7");
    let long = plain().score_mod(|score, _| (0..256).fold(score, |x, _| x.tanh()));
    assert_refused(plan_with(long, &[]), "score_mod takes 257 steps, but may take at most 256");
}
