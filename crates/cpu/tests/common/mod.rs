//! Seeded calls, and their comparison with the reference.

use fastrand::Rng;
use half::{bf16, f16};
use rapt_core::{Addresses, DType, Layout, Operand, Operands, Options, Problem, TensorSpec, reference};
use rapt_cpu::{Forward, InstructionSet};

/// The sizes of a call.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub batch: usize,
    pub heads: [usize; 2],
    pub tokens: [usize; 2],
    pub widths: [usize; 2],
}

/// A call whose tensors are heads-first and own their memory.
pub struct Call {
    pub options: Options,
    pub rng: Rng,
    /// Whether later tensors get reversed and gapped axes, with NaN in the gaps.
    pub scatter: bool,
    specs: Operands<TensorSpec>,
    memory: Vec<Vec<u8>>,
    addresses: Addresses,
}

impl Call {
    /// Fills q, k and v with values from −2 to 2.
    pub fn new(seed: u64, dtypes: [DType; 2], sizes: Sizes, scatter: bool) -> Self {
        let Sizes { batch, heads: [heads, kv_heads], tokens: [queries, keys], widths: [width, v_width] } = sizes;
        let options = Options { layout: Layout::Bhsd, ..Options::default() };
        let (specs, addresses) = Default::default();
        let mut call = Self { options, rng: Rng::with_seed(seed), scatter, specs, memory: Vec::new(), addresses };
        call.set(Operand::Q, dtypes[0], &[batch, heads, queries, width], |_, x| x);
        call.set(Operand::K, dtypes[0], &[batch, kv_heads, keys, width], |_, x| x);
        call.set(Operand::V, dtypes[0], &[batch, kv_heads, keys, v_width], |_, x| x);
        call.set(Operand::Out, dtypes[1], &[batch, heads, queries, v_width], |_, x| x);
        call.set(Operand::Lse, DType::F32, &[batch, heads, queries], |_, x| x);
        call
    }

    /// Adds a tensor. `value` gets each element's index along the view's axes, and a number from −2 to 2.
    pub fn set(&mut self, operand: Operand, dtype: DType, shape: &[usize], value: impl Fn([usize; 4], f64) -> f64) {
        let (mut strides, mut elements) = (vec![0; shape.len()], 1);
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            let step: isize = if self.scatter { [1, 1, 1, 1, 2, -1][self.rng.usize(..6)] } else { 1 };
            *stride = step * elements;
            elements *= step.abs() * size.max(1) as isize;
        }
        let spec = TensorSpec::new(operand, dtype, shape, &strides, false).unwrap();
        let mut memory = vec![0xff; spec.byte_range().len()];
        self.addresses.set(operand, memory.as_mut_ptr().wrapping_offset(-spec.byte_range().start) as u64);
        self.memory.push(memory);
        self.specs.set(operand, spec);

        let mut padded = [1; 4];
        padded[4 - shape.len()..].copy_from_slice(shape);
        let mut view = rapt_core::View { dtype, shape: padded, strides: [0; 4], aligned: false };
        view.strides[4 - shape.len()..].copy_from_slice(&strides);
        for index in view.indices() {
            let x = value(index, self.rng.f64() * 4.0 - 2.0);
            write(self.addresses[operand], &view, index, x);
        }
    }

    /// Changes each element of an input, given its index and its value.
    pub fn edit(&mut self, operand: Operand, change: impl Fn([usize; 4], f64) -> f64) {
        let view = self.problem().views[operand];
        for (index, x) in view.indices().zip(self.read(operand)) {
            write(self.addresses[operand], &view, index, change(index, x));
        }
    }

    /// The output and the LSE.
    pub fn run(&mut self, instruction_set: InstructionSet) -> [Vec<f64>; 2] {
        [Operand::Out, Operand::Lse].into_iter().for_each(|operand| self.edit(operand, |_, _| 77.0));
        let forward = Forward::with_instruction_set(&self.problem(), instruction_set).unwrap();
        // SAFETY: the call owns separate memory for each tensor.
        unsafe { forward.run(&self.addresses) }.unwrap();
        [self.read(Operand::Out), self.read(Operand::Lse)]
    }

    /// Holds every instruction set to twice the error of plain attention in the inputs' type, plus one rounding.
    pub fn check(&mut self) {
        let problem = self.problem();
        // SAFETY: the call owns each tensor's memory.
        let [exact, plain] = [None, Some(problem.dtype())]
            .map(|rounding| unsafe { reference::forward(&problem, &self.addresses, rounding) });
        let epsilon: f64 = match problem.dtype() {
            DType::F16 => f16::EPSILON.into(),
            DType::BF16 => bf16::EPSILON.into(),
            _ => f32::EPSILON.into(),
        };
        let largest = exact.out.iter().fold(0.0, |largest, x| x.abs().max(largest));
        let plain_error = Some(max_error(&plain.out, &exact.out)).filter(|error| error.is_finite()).unwrap_or(0.0);
        let allowed = 2.0 * plain_error + largest * epsilon / 2.0;
        for instruction_set in InstructionSet::available() {
            let [out, lse] = self.run(instruction_set);
            let error = max_error(&out, &exact.out);
            assert!(error <= allowed, "{instruction_set}: error {error:e} exceeds {allowed:e} in {problem:?}");
            for (&lse, &exact) in lse.iter().zip(&exact.lse) {
                let allowed = 1e-5 * (1.0 + exact.abs().min(f32::MAX.into()));
                assert!(distance(lse, exact) <= allowed, "{instruction_set}: LSE {lse}, not {exact}, in {problem:?}");
            }
        }
    }

    fn problem(&self) -> Problem {
        Problem::new(&self.options, &self.specs).unwrap()
    }

    fn read(&self, operand: Operand) -> Vec<f64> {
        let view = self.problem().views[operand];
        // SAFETY: the call owns the tensor's memory, and the indices are the view's own.
        view.indices().map(|index| unsafe { view.read(self.addresses[operand], index) }).collect()
    }
}

fn write(address: u64, view: &rapt_core::View, index: [usize; 4], x: f64) {
    let element = (address as *mut u8).wrapping_offset(view.offset(index) * view.dtype.bytes() as isize);
    // SAFETY: `Call` passes only its own tensors, and indices inside them.
    unsafe {
        match view.dtype {
            DType::F16 => element.cast::<f16>().write_unaligned(f16::from_f64(x)),
            DType::BF16 => element.cast::<bf16>().write_unaligned(bf16::from_f64(x)),
            DType::F32 => element.cast::<f32>().write_unaligned(x as f32),
            DType::F64 => element.cast::<f64>().write_unaligned(x),
            DType::Bool => element.write(x as u8),
            DType::I32 => element.cast::<i32>().write_unaligned(x as i32),
            DType::I64 => element.cast::<i64>().write_unaligned(x as i64),
        }
    }
}

fn max_error(result: &[f64], exact: &[f64]) -> f64 {
    result.iter().zip(exact).map(|(&a, &b)| distance(a, b)).fold(0.0, f64::max)
}

/// NaN matches only NaN, and an infinity only itself.
fn distance(a: f64, b: f64) -> f64 {
    if a == b || (a.is_nan() && b.is_nan()) { 0.0 } else { f64::INFINITY.min((a - b).abs()) }
}
