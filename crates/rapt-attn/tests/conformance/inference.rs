//! Paged and latent caches, and what a bad page or length does.

use rapt_attn::Operand::{CuSeqlensQ, K, KNew, KStart, PageIndptr, PageTable, SequsedK, Status, V};
use rapt_attn::{Append, DType, Fault, Layout, Operand, Operands, Stream, TensorSpec};

use crate::buffer::{Arrangement, Buffer};
use crate::case::{Case, Side};
use crate::data::Data;
use crate::refusals::assert_refused;
use crate::target::{PLANNING, Target, Trial};

/// Decoding, and a batch that mixes it with prefill.
fn decode_and_mixed(keys: Side) -> [Case; 2] {
    [Side::dense(3, 1), Side::packed(&[1, 70, 5])].map(|queries| Case::of(queries, keys.clone()).heads(4, 2).causal())
}

pub fn pages_of_any_size(target: Target) {
    let cases = [1, 3, 16, 64, 100, 256].into_iter().enumerate().flat_map(|(n, size)| {
        decode_and_mixed(Side::paged(&[333, 128, 5], size, n % 2 == 1)).map(|mut case| {
            case.options.layout = if n % 3 == 0 { Layout::Bhsd } else { Layout::Bshd };
            case
        })
    });
    target.verify(cases);
}

pub fn pages_without_lengths_are_full(target: Target) {
    let sides = [Side::paged(&[96; 3], 16, false), Side::paged(&[160, 0, 16], 16, true)];
    target.verify(sides.into_iter().flat_map(|keys| decode_and_mixed(Side { used: false, ..keys })));
}

pub fn sequences_may_share_pages(target: Target) {
    target.each(decode_and_mixed(Side::paged(&[100, 150, 70], 16, false)), |trial| {
        let table = trial.data.input(PageTable);
        let first = table.clone();
        table.update(|[.., column], page| if column < 4 { first.get([0, 0, 0, column]) } else { page });
        trial.verify();
    });
}

/// One plan serves every length, while the slots past it hold NaN.
pub fn a_paged_sequence_grows(target: Target) {
    let longest = if matches!(target, Target::Simulator | Target::Ampere) { 600 } else { 2048 };
    target.each([Case::of(Side::dense(1, 1), Side::paged(&[longest], 16, false)).heads(4, 1)], |trial| {
        let full = trial.data.clone();
        for length in [1, 2, 15, 16, 17, 127, 128, 129, 257, longest - 1, longest] {
            trial.data = full.clone();
            trial.data.input(SequsedK).set([0; 4], length as f64);
            for operand in [K, V] {
                let unused = full.keys.elements(0, 1, 64).skip(length * 64);
                unused.for_each(|index| trial.data.input(operand).set(index, f64::NAN));
            }
            trial.verify();
        }
    });
}

pub fn nan_stays_on_its_pages(target: Target) {
    target.each(decode_and_mixed(Side::paged(&[100, 150, 70], 4, true)), |trial| {
        let poison = |data: &mut Data| {
            for (operand, index) in data.keys.clone().elements(1, 2, 64).flat_map(|index| [(K, index), (V, index)]) {
                data.input(operand).set(index, f64::NAN);
            }
        };
        trial.assert_rows_survive(poison, |data, entry, slot| !data.queries.holds(1, entry, slot));
    });
}

/// Decoding from pages, and prefill.
fn latent_cases() -> [Case; 2] {
    let decode = Case::of(Side::dense(2, 2), Side::paged(&[200, 70], 64, false)).heads(16, 1);
    [decode.causal(), Case::dense(1, 40, 100).heads(4, 1).causal()]
}

pub fn latent_queries(target: Target) {
    let few_rows = Case::dense(2, 1, 150).widths(32, 64);
    let cases = latent_cases().map(|case| case.widths(64, 512)).into_iter().chain([few_rows]);
    target.each(cases.map(|case| Case { qv: true, ..case }), |trial| {
        trial.verify();
        let width = (trial.case.width + trial.case.v_width) as f64;
        assert_eq!(trial.plan().unwrap().0.problem().scale, 1.0 / width.sqrt());
    });
}

pub fn values_inside_the_keys(target: Target) {
    let narrow = Case::dense(2, 1, 150).widths(128, 64);
    target.verify(latent_cases().map(|case| case.widths(576, 512)).into_iter().chain([narrow]).map(Case::v_in_k));
}

pub fn bad_pages_are_reported(target: Target) {
    let sides = [(1, false), (16, true), (128, false)].map(|(size, listed)| Side::paged(&[90, 200, 70], size, listed));
    target.each(sides.into_iter().flat_map(decode_and_mixed), |trial| {
        // Every query of the second sequence sees this key.
        let (index, pages) = (trial.data.keys.table_index(1, 129), trial.data.input(K).shape()[0]);
        for page in [-1, pages as i32, i32::MAX] {
            assert_is_reported(target, trial, PageTable, index, page, 1);
        }
    });
}

pub fn bad_lengths_are_reported(target: Target) {
    let lengths = [90, 200, 70];
    let sides = [Side::padded(&lengths, 9), Side::paged(&lengths, 16, true)].map(|side| Side { skipped: true, ..side });
    target.each(sides.into_iter().flat_map(decode_and_mixed), |trial| {
        let faults = [
            (SequsedK, 1, 400, 1),
            (SequsedK, 0, -1, 0),
            (KStart, 2, -5, 2),
            (PageIndptr, 3, 999, 2),
            (CuSeqlensQ, 3, 77, 2),
        ];
        for (operand, entry, value, sequence) in faults {
            if trial.data.inputs.contains_key(&operand) {
                assert_is_reported(target, trial, operand, [0, 0, 0, entry], value, sequence);
            }
        }
    });
}

/// As under a graph: the same addresses are run with good lengths, bad ones, and good ones again.
pub fn a_status_lasts_until_it_is_taken(target: Target) {
    let device = target.device(0);
    let gpu = device.gpu().expect("only a GPU reports a status").device();
    let operands: [(_, _, &[_]); 4] = [
        (K, DType::F16, &[1, 16, 1, 64]),
        (KNew, DType::F16, &[1, 1, 1, 64]),
        (SequsedK, DType::I32, &[1]),
        (Status, DType::I64, &[1]),
    ];
    let specs: Operands<_> = operands
        .into_iter()
        .map(|(operand, dtype, shape)| (operand, TensorSpec::contiguous(operand, dtype, shape).unwrap()))
        .collect();
    let _shared = PLANNING.read();
    let plan = Append::new().plan_raw(&device, &specs).unwrap();
    let addresses = specs.map(|_, spec| gpu.allocate(spec.byte_range().len()).unwrap());
    // SAFETY: each address was allocated for its tensor, and is freed once the device is idle.
    unsafe {
        specs
            .iter()
            .for_each(|(operand, spec)| gpu.upload(addresses[operand], &vec![0; spec.byte_range().len()]).unwrap());
        let status_after = |lengths: &[i32]| {
            for length in lengths {
                gpu.upload(addresses[SequsedK], &length.to_ne_bytes()).unwrap();
                plan.run_raw(&addresses, Stream::default()).unwrap();
            }
            device.take_status(addresses[Status])
        };
        status_after(&[16]).unwrap();
        assert_refused(status_after(&[17, 3]), "seqused_k holds 17 for sequence 0, which is out of range");
        status_after(&[5]).unwrap();
        addresses.iter().for_each(|(_, &address)| gpu.free(address));
    }
}

pub fn a_plan_explains_itself(target: Target) {
    let [case, _] = decode_and_mixed(Side::paged(&[100, 150, 70], 16, false));
    target.each([case.batch_invariant()], |trial| {
        let (plan, _) = trial.plan().unwrap();
        let explanation = plan.explain();
        for fact in ["in pages of 16, 4 query heads on 2 key heads", "batch-invariant", &plan.device().to_string()] {
            assert!(explanation.contains(fact), "{explanation} lacks {fact:?}");
        }
    });
}

/// A status of zero.
pub fn new_status() -> Buffer {
    Buffer::of_integers(DType::I64, &[vec![0]], false, Arrangement::Contiguous)
}

/// What a status reports.
pub fn reported(status: &Buffer) -> rapt_attn::Result<()> {
    Fault::check(i64::from_ne_bytes(status.element([0; 4]).try_into().unwrap()))
}

/// The host refuses the entry. A GPU gives that sequence NaN and the others their usual bits, and notes the fault.
pub fn assert_is_reported(
    target: Target,
    trial: &mut Trial,
    operand: Operand,
    index: [usize; 4],
    value: i32,
    b: usize,
) {
    trial.data = Data { status: Some(new_status()), ..Data::new(&trial.case) };
    let mut broken = trial.data.clone();
    broken.input(operand).set(index, value.into());
    trial.verify();

    let (plan, sound) = trial.plan().unwrap();
    reported(sound.status.as_ref().unwrap()).unwrap();
    assert_refused(plan.run(&mut broken.tensors()), &format!("{}] is {value}, but must be from", index[3]));
    if target == Target::Cpu {
        return;
    }
    let tensors = broken.tensors();
    // SAFETY: the plan was made for tensors like these, which outlive the staging.
    let mut staged = unsafe { plan.stage_raw(&tensors.addresses()) }.unwrap();
    staged.run().and_then(|()| staged.finish()).unwrap();
    assert_refused(reported(broken.status.as_ref().unwrap()), &format!("{operand} holds {value} for sequence {b}"));
    for (was, is) in sound.outputs().zip(broken.outputs()) {
        assert!(is.gaps_are_intact(), "memory around an output was written");
        for at @ [entry, _, slot, _] in was.indices() {
            let is_right = match sound.queries.holds(b, entry, slot) {
                true => is.get(at).is_nan(),
                false => was.element(at) == is.element(at),
            };
            assert!(is_right, "with {operand}{index:?} at {value}, {at:?} went from {} to {}", was.get(at), is.get(at));
        }
    }
}
