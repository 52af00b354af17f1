//! Seeded calls, and their comparison with the reference.

#![allow(dead_code, reason = "each test file uses its own part")]

use fastrand::Rng;
use half::{bf16, f16};
use rapt_core::DType::{BF16, Bool, F16, F32, F64};
use rapt_core::Operand::{Bias, Mask};
use rapt_core::{
    Accuracy, Addresses, Align, DType, Layout, Operand, Operands, Options, Problem, TensorSpec, reference,
};
use rapt_cpu::{InstructionSet, Plan};

pub const INPUTS: [DType; 3] = [F16, BF16, F32];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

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

    /// Any sizes, types, strides and options.
    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let dtype = pick(rng, &INPUTS);
        let kv_heads = rng.usize(1..3);
        let heads = kv_heads * pick(rng, &[1, 1, 2, 3, 7]);
        let [queries, keys] = [[2, 5, 70], [20, 100, 600]].map(|most| pick(rng, &most)).map(|most| rng.usize(1..=most));
        // On only a few scores, plain attention is sometimes nearly exact by luck, and is then no yardstick.
        let batch = (8192 / keys).clamp(64, 512).div_ceil(heads * queries);
        let widths = [(); 2].map(|()| pick(rng, &[1, 7, 16, 32, 33, 48, 64, 72, 80, 128, 144]));
        let sizes = Sizes { batch, heads: [heads, kv_heads], tokens: [queries, keys], widths };
        let mut call = Self::new(seed, [dtype, pick(rng, &[dtype, F32])], sizes, rng.bool());
        call.options.causal = rng.bool();
        call.options.align = pick(rng, &[Align::BottomRight, Align::TopLeft]);
        call.options.scale = pick(rng, &[None, None, Some(1.0), Some(-0.3)]);
        let mut broadcast = || [batch, heads, queries, keys].map(|size| pick(rng, &[size, size, 1]));
        let (mask_shape, bias_shape) = (broadcast(), broadcast());
        if rng.u8(..3) == 0 {
            call.set(Mask, Bool, &mask_shape, |_, x| if x > -1.0 { 129.0 + x } else { 0.0 });
        }
        if rng.u8(..3) == 0 {
            call.set(Bias, pick(rng, &[F16, BF16, F32, F64]), &bias_shape, |_, x| x);
        }
        call
    }

    /// Adds a window or chunks, and perhaps softcap, ALiBi and sinks.
    pub fn vary(&mut self) {
        let (rng, heads) = (&mut self.rng, self.specs[Operand::Q].shape()[1]);
        match rng.bool() {
            true => self.options.window = (Some(rng.usize(20..200)), rng.bool().then(|| rng.usize(..50))),
            false => self.options.chunk = Some(rng.usize(20..200)),
        }
        self.options.softcap = rng.bool().then_some(20.0);
        for (operand, gain) in [(Operand::AlibiSlopes, 0.01), (Operand::Sinks, 2.0)] {
            if self.rng.bool() {
                self.set(operand, F32, &[heads], |_, x| gain * x);
            }
        }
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
        let forward = Plan::with_instruction_set(&self.problem(), instruction_set).unwrap();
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

    pub fn drop_out(&mut self, probability: f64) {
        self.options.dropout = probability;
        self.set(Operand::Seed, DType::I64, &[], |_, x| x * 1e18);
    }

    pub fn has(&self, operand: Operand) -> bool {
        self.specs.get(operand).is_some()
    }

    /// Adds dout, dlse and room for the statistics and these gradients.
    pub fn differentiate(&mut self, gradients: &[Operand]) {
        for &operand in [Operand::DOut, Operand::DLse].iter().chain(gradients) {
            let primal = self.specs[operand.primal().unwrap()];
            self.set(operand, primal.dtype(), primal.shape(), |_, x| x);
        }
        let stats = self.options.stats_spec(&self.specs[Operand::Q]).unwrap();
        self.set(Operand::Stats, DType::F32, stats.shape(), |_, x| x);
    }

    /// Runs both passes of a call that was [differentiated](Call::differentiate), and gives the gradients.
    pub fn train(&mut self, instruction_set: InstructionSet) -> Vec<Vec<f64>> {
        let backward = Problem::new(&self.options, &self.specs).unwrap();
        let gradients = || backward.pass.outputs().iter().copied().filter(|&operand| backward.has(operand));
        gradients().for_each(|operand| self.edit(operand, |_, _| f64::NAN));
        for problem in [&self.forward(), &backward] {
            // SAFETY: the call owns separate memory for each tensor.
            unsafe { Plan::with_instruction_set(problem, instruction_set).unwrap().run(&self.addresses) }.unwrap();
        }
        gradients().map(|operand| self.read(operand)).collect()
    }

    /// Holds the output and the gradients of every instruction set to the accuracy rule.
    pub fn check_training(&mut self) {
        let problem = self.problem();
        for instruction_set in InstructionSet::available() {
            self.train(instruction_set);
            // SAFETY: the call owns each tensor's memory.
            let (out, gradients) = unsafe {
                (
                    Accuracy::of_output(&self.forward(), &self.addresses),
                    Accuracy::of_gradients(&problem, &self.addresses),
                )
            };
            for (operand, accuracy) in gradients.iter().chain([(Operand::Out, &out)]) {
                let is_sound = accuracy.passes() && accuracy.undefined == 0;
                assert!(is_sound, "{instruction_set}: {operand}{:?}: {accuracy} in {problem:?}", accuracy.worst);
            }
        }
    }

    fn forward(&self) -> Problem {
        let specs = self.specs.iter().filter(|(operand, _)| operand.primal().is_none());
        Problem::new(&self.options, &specs.map(|(operand, spec)| (operand, *spec)).collect()).unwrap()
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
