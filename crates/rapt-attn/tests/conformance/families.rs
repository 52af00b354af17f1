//! What only the kernels without `wgmma` do.

use crate::case::Case;
use crate::target::Target;

/// Decoding, both shapes of tile and backward all copy rows that are aligned to 8 or 4 bytes for themselves.
pub fn narrow_rows_are_read_where_they_lie(target: Target) {
    let shapes = [(1, 90), (70, 90), (130, 200)].map(|(queries, keys)| Case::dense(2, queries, keys).heads(3, 1));
    let cases =
        shapes.into_iter().flat_map(|case| [(36, 20), (6, 66)].map(|(k, v)| case.clone().widths(k, v).trained()));
    target.each(cases, |trial| {
        trial.verify_training();
        let plan = trial.plan().unwrap().0.to_string();
        assert!(plan.starts_with("Ampere") && !plan.contains("repacked"), "{plan}");
    });
}
