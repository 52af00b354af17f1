//! Visibility's two directions agree, and a score program is pure structure.

use rapt_core::Operand::{K, Out, Q, Table0, V};
use rapt_core::{Align, Band, DType, Functions, Options, Problem, ScoreOp, TensorSpec, Visibility};

#[test]
fn a_key_is_seen_by_exactly_the_queries_that_see_it() {
    let sizes = [None, Some(0), Some(1), Some(3), Some(20)];
    let windows = sizes.into_iter().flat_map(|left| sizes.map(|right| (left, right)));
    let bands =
        windows.flat_map(|(left, right)| [None, Some(1), Some(3), Some(20)].map(|chunk| Band { left, right, chunk }));
    let aligns = [Align::BottomRight, Align::TopLeft];
    for band in bands {
        for visibility in aligns.into_iter().flat_map(|align| [false, true].map(|causal| Visibility { causal, align }))
        {
            for (queries, keys) in [(1_i64, 1), (1, 9), (9, 1), (7, 7), (4, 11), (11, 4)] {
                for (query, key) in (0..queries).flat_map(|query| (0..keys).map(move |key| (query, key))) {
                    let diagonal = query + if visibility.align == Align::TopLeft { 0 } else { keys - queries };
                    let sees = (!visibility.causal || key <= diagonal)
                        && band.left.is_none_or(|left| diagonal - left <= key)
                        && band.right.is_none_or(|right| key <= diagonal + right)
                        && band.chunk.is_none_or(|size| key.div_euclid(size) == diagonal.div_euclid(size));
                    let found = [
                        visibility.keys_of(band, query, queries, keys).contains(&key),
                        visibility.queries_of(band, key, queries, keys).contains(&query),
                    ];
                    assert_eq!(found, [sees; 2], "{query} of {queries}, {key} of {keys}: {visibility:?}, {band:?}");
                }
            }
        }
    }
}

fn problem(cap: f64, gain: f64, reach: i32, entries: usize) -> Problem {
    let mut functions = Functions::default();
    functions.set_score_mod(|score, at| score * gain + at.float(Table0, [at.key - at.query + reach]) / cap);
    functions.set_mask_mod(|at| (at.key - at.query).abs().le(reach));
    let spec = |operand, shape: &[usize]| (operand, TensorSpec::contiguous(operand, DType::F32, shape).unwrap());
    let specs =
        [Q, K, V, Out].map(|operand| spec(operand, &[1, 4, 2, 8])).into_iter().chain([spec(Table0, &[entries])]);
    Problem::with_functions(&Options { softcap: Some(cap), ..Options::default() }, &functions, &specs.collect())
        .unwrap()
}

/// Even numbers that coincide, or would let a step be folded away.
#[test]
fn new_numbers_leave_the_structure_as_it_is() {
    let (first, second) = (problem(1.0, 1.0, 0, 1), problem(30.0, -2.5, 7, 15));
    assert_eq!(first.score, second.score);
    assert_eq!(first.score.derivative(|_| true), second.score.derivative(|_| true));
    assert_ne!(first.scalars, second.scalars);
}

#[test]
fn programs_keep_only_the_steps_that_they_need() {
    let program = problem(1.0, 1.0, 0, 1).score;
    let reads_tables = |ops: &[ScoreOp]| ops.iter().any(|op| matches!(op, ScoreOp::Gather(_)));
    assert!(reads_tables(program.ops()) && !reads_tables(program.derivative(|_| false).program.ops()));
    assert!(!program.mask().unwrap().ops().contains(&ScoreOp::Score));
}
