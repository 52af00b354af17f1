//! The reference's gradients are the derivatives of its output and LSE.

use rapt_core::DType::{F32, I32, I64};
use rapt_core::Operand::*;
use rapt_core::{Addresses, Functions, Operand, Operands, Options, Problem, TensorSpec, reference};

const STEP: f32 = 1.0 / 1024.0;

/// Multiples of 1/64 below 1, to which [`STEP`] adds exactly.
fn values(operand: Operand, shape: &[usize]) -> Vec<f32> {
    let value = |n| (reference::draw(operand as u64, [0, 0, 0, n]) % 128) as f32 / 64.0 - 1.0;
    (0..shape.iter().product()).map(value).collect()
}

#[test]
fn gradients_match_central_differences() {
    compare(Options::default(), &Functions::default(), &[]);
}

#[test]
fn gradients_of_the_variants_match_central_differences() {
    let mut functions = Functions::default();
    functions.set_score_mod(|score, at| {
        let x = at.float(Table0, [at.key - at.query + 1]) * 0.5;
        (score * x.exp() - x.sin() * x.cos()) / (x * x + 2.0).sqrt() + (2.0 - x).ln() * -score.tanh()
    });
    let options = Options { window: (Some(2), None), softcap: Some(1.5), ..Options::default() };
    let others: [(_, &[usize]); 5] =
        [(AlibiSlopes, &[4]), (Sinks, &[4]), (DSinks, &[4]), (Table0, &[3]), (DTable0, &[3])];
    compare(options, &functions, &others);
}

/// Two sequences that share some keys, with grouped heads, a broadcast bias and dropout.
fn compare(options: Options, functions: &Functions, others: &[(Operand, &[usize])]) {
    let (q, k, v, out, lse, bias) = ([2, 4, 3, 2], [7, 2, 2], [7, 2, 3], [2, 4, 3, 3], [2, 4, 3], [4, 1, 5]);
    let shapes: [(Operand, &[usize]); 12] = [
        (Q, &q),
        (K, &k),
        (V, &v),
        (Bias, &bias),
        (Out, &out),
        (Lse, &lse),
        (DOut, &out),
        (DLse, &lse),
        (DQ, &q),
        (DK, &k),
        (DV, &v),
        (DBias, &bias),
    ];
    let shapes = shapes.iter().chain(others).copied();
    let (starts, used, seed) = ([0, 2], [5, 4], [3_i64]);
    let integers = [(KStart, I32, starts.as_ptr() as u64, 2), (SequsedK, I32, used.as_ptr() as u64, 2)];
    let integers = integers.into_iter().chain([(Seed, I64, seed.as_ptr() as u64, 1)]);

    let spec = |operand, dtype, shape: &[usize]| (operand, TensorSpec::contiguous(operand, dtype, shape).unwrap());
    let specs = shapes.clone().map(|(operand, shape)| spec(operand, F32, shape));
    let specs = specs.chain(integers.clone().map(|(operand, dtype, _, len)| spec(operand, dtype, &[len]))).collect();
    let options = Options { layout: rapt_core::Layout::Bhsd, causal: true, dropout: 0.3, ..options };
    let problem = Problem::with_functions(&options, functions, &specs).unwrap();

    let floats: Operands<_> = shapes.map(|(operand, shape)| (operand, values(operand, shape))).collect();
    let addresses = |floats: &Operands<Vec<f32>>| -> Addresses {
        let floats = floats.iter().map(|(operand, values)| (operand, values.as_ptr() as u64));
        floats.chain(integers.clone().map(|(operand, _, address, _)| (operand, address))).collect()
    };
    let loss = |operand, element: usize, step: f32| {
        let mut moved = floats.clone();
        moved.get_mut(operand).unwrap()[element] += step;
        // SAFETY: each address is that of an array as large as its tensor.
        let output = unsafe { reference::forward(&problem, &addresses(&moved), None) };
        let terms = output.out.iter().zip(&floats[DOut]).chain(output.lse.iter().zip(&floats[DLse]));
        terms.map(|(x, &weight)| x * f64::from(weight)).sum::<f64>()
    };

    // SAFETY: as above.
    let gradients = unsafe { reference::backward(&problem, &addresses(&floats), None) };
    assert_eq!(gradients.iter().count(), 4 + others.len() / 2);
    for (operand, gradient) in gradients.iter() {
        let input = operand.primal().unwrap();
        for (element, (&found, index)) in gradient.iter().zip(problem.views[operand].indices()).enumerate() {
            let at = problem.views[input].offset(index) as usize;
            let slope = (loss(input, at, STEP) - loss(input, at, -STEP)) / f64::from(2.0 * STEP);
            assert!((found - slope).abs() < 1e-6, "element {element} of {operand} is {found}, not {slope}");
        }
    }
}
