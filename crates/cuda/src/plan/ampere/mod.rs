//! Plans for the kernels that use `mma.sync`.

pub mod backward;
pub mod forward;

use rapt_core::{Operand, Operands, Problem};

use crate::kernels::ampere::loader::piece_bytes;

/// The inputs whose rows are aligned to 8 or 4 bytes only, and are copied in such pieces where they lie.
pub fn narrow_pieces(problem: &Problem) -> Operands<u32> {
    let caches = [Operand::K, Operand::V].into_iter().filter(|_| !problem.keys.paged);
    let inputs = [Operand::Q, Operand::Qv].into_iter().chain(caches);
    let pieces = inputs.filter_map(|operand| Some((operand, piece_bytes(problem.views.get(operand)?)?)));
    pieces.filter(|&(_, bytes)| bytes < 16).collect()
}

#[cfg(test)]
mod tests {
    use rapt_core::{DType, Operand, Operands, Options, Problem, TensorSpec};
    use rapt_ptx::ir::Half;

    use crate::Architecture;
    use crate::kernels::Structure;

    #[test]
    fn the_most_demanding_options_fit_the_least_shared_memory() {
        use Operand::*;
        let shapes = [(Q, 4), (K, 4), (V, 4), (Out, 4), (Bias, 1)];
        let spec = |(operand, rank)| (operand, TensorSpec::contiguous(operand, DType::F16, &vec![1; rank]).unwrap());
        let options = Options { batch_invariant: true, ..Options::default() };
        let problem = Problem::new(&options, &Operands::from_iter(shapes.map(spec))).unwrap();
        let (base, device) = (Structure::of(&problem, Half::F16), Architecture::SM_86.typical());
        for (qk_width, v_width) in (1..=72).flat_map(|a| (1..=64).map(move |b| (8 * a, 8 * b))) {
            let structure = Structure { qk_width, v_width, v_in_k: qk_width > 512, ..base.clone() };
            assert!(!super::forward::classes(&structure, &device).is_empty(), "{qk_width}, {v_width}");
            let has_backward = !super::backward::layouts(&structure, &device).is_empty();
            assert!(has_backward || qk_width.max(v_width) > 256, "{qk_width}, {v_width}");
        }
    }
}
