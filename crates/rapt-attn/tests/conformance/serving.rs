//! One step of a language-model server, built from append, attention and merge.

use rapt_attn::Operand::*;
use rapt_attn::{Append, DType, Layout};

use crate::buffer::Arrangement::Contiguous;
use crate::buffer::{Buffer, tensors};
use crate::case::{Case, Side, Table};
use crate::merge::Group;
use crate::target::{PLANNING, Target, Trial};
use crate::{append, merge};

const PAGE: usize = 16;
const PREFIX_PAGES: usize = 6;
const PREFIX: usize = PREFIX_PAGES * PAGE;
/// Two requests decode, one is in prefill, and the last has a draft to verify.
const NEW: [usize; 4] = [1, 1, 45, 7];
const LENGTHS: [usize; 4] = [PREFIX + 1, PREFIX + 200, PREFIX + 60, PREFIX + 30];
/// The parent of each token of the draft. The first is the root.
const PARENTS: [usize; 7] = [0, 0, 0, 1, 1, 2, 5];

fn descends_from(token: usize, ancestor: usize) -> bool {
    token == ancestor || (token > 0 && descends_from(PARENTS[token], ancestor))
}

/// Whether query `i` of request `b` may see key `j`, apart from causality.
fn is_allowed(b: usize, i: usize, j: usize) -> bool {
    let in_draft = j.checked_sub(LENGTHS[3] - NEW[3]).filter(|&node| b == 3 && i < NEW[3] && node < NEW[3]);
    in_draft.is_none_or(|node| descends_from(i, node))
}

/// The step is done in one attention call, and then with the prefix attended to once for all requests.
pub fn a_step_with_a_shared_prefix_and_a_draft_tree(target: Target) {
    let mask = Table { varies: [true, false, true, true], ..Table::full(DType::Bool) };
    let case = Case::of(Side::packed(&NEW), Side::paged(&LENGTHS, PAGE, false)).heads(8, 2).causal();
    target.each([Case { mask: Some(mask), ..case }], |step| {
        let table = step.data.input(PageTable);
        let first = table.clone();
        table.update(|[.., column], page| if column < PREFIX_PAGES { first.get([0, 0, 0, column]) } else { page });
        step.data.input(Mask).update(|[b, _, i, j], _| u8::from(is_allowed(b, i, j)).into());
        append_the_new_tokens(target, step);
        step.verify();

        let mut groups = [outputs(step), prefix(target, step), suffixes(target, step)];
        groups[0].values_mut().for_each(|buffer| buffer.update(|_, _| f64::NAN));
        merge::run(&target.device(0), Layout::Bshd, &mut groups);
        (step.data.out, step.data.lse) = (groups[0][&Out].clone(), groups[0].remove(&Lse));
        let accuracy = step.plan().and_then(|(plan, data)| plan.check(&data.tensors())).unwrap();
        assert!(accuracy.passes() && accuracy.lse_error <= step.lse_tolerance(), "{accuracy:?}");
    });
}

/// Takes the step's tokens out of the cache, and has an append with attention's own lengths put them back.
fn append_the_new_tokens(target: Target, Trial { case, data, .. }: &mut Trial) {
    let mut buffers: Group =
        [K, V, CuSeqlensQ, SequsedK, PageTable].map(|operand| (operand, data.inputs[&operand].clone())).into();
    for (cache, operand) in [(K, KNew), (V, VNew)] {
        let mut new = data.queries.blank(case, case.dtype, [case.kv_heads, 64], Contiguous);
        for b in 0..NEW.len() {
            let cached = data.keys.elements(b, case.kv_heads, 64).skip((LENGTHS[b] - NEW[b]) * case.kv_heads * 64);
            for (at, slot) in data.queries.elements(b, case.kv_heads, 64).zip(cached) {
                new.set(at, data.inputs[&cache].get(slot));
                buffers.get_mut(&cache).unwrap().set(slot, f64::NAN);
            }
        }
        buffers.insert(operand, new);
    }
    let _shared = PLANNING.read();
    let tensors = &mut tensors(&mut buffers, append::OUTPUTS);
    Append::new().plan(&target.device(0), tensors).and_then(|plan| plan.run(tensors)).unwrap();
    assert!([K, V].iter().all(|cache| buffers[cache] == data.inputs[cache]), "the cache is not as it was");
}

/// All the queries, as one sequence that sees the whole prefix.
fn prefix(target: Target, step: &Trial) -> Group {
    let case = Case::of(Side::packed(&[NEW.iter().sum()]), Side::paged(&[PREFIX], PAGE, false)).heads(8, 2);
    let pages = (0..PREFIX_PAGES).map(|column| step.data.inputs[&PageTable].get([0, 0, 0, column]) as i64).collect();
    let mut trial = Trial::new(target, &case);
    trial.data.inputs.extend([Q, K, V].map(|operand| (operand, step.data.inputs[&operand].clone())));
    trial.data.inputs.insert(PageTable, Buffer::of_integers(DType::I32, &[pages], true, Contiguous));
    trial.run();
    outputs(&trial)
}

/// Each request's queries, on the keys that are its own.
fn suffixes(target: Target, step: &Trial) -> Group {
    let mut trial = Trial::new(target, &step.case);
    trial.data.inputs = step.data.inputs.clone();
    trial.data.inputs.insert(KStart, Buffer::of_integers(DType::I32, &[vec![PREFIX as i64; 4]], false, Contiguous));
    trial.data.input(SequsedK).update(|_, length| length - PREFIX as f64);
    trial.data.input(Mask).update(|[b, _, i, j], _| u8::from(is_allowed(b, i, PREFIX + j)).into());
    trial.run();
    outputs(&trial)
}

fn outputs(trial: &Trial) -> Group {
    [Out, Lse].into_iter().zip(trial.data.outputs().cloned()).collect()
}
