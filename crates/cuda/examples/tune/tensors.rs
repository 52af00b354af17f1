//! Random inputs on a device, shared by all problems. They last until the process ends.

use half::{bf16, f16};
use rapt_core::{Addresses, DType, Operand, Problem, reference};
use rapt_cuda::{Gpu, Prepared, Stream};

use crate::Result;
use crate::notation::Case;

/// Inputs repeat after this many elements, which no tile's size divides.
const PERIOD: usize = 3_000_017;

pub struct Tensors {
    /// Standard normal values, as bf16 and as fp16: q, k and v are its three thirds.
    host: [Vec<u8>; 2],
    device: [u64; 2],
    tensor_bytes: u64,
    out: u64,
    lse: u64,
    boundaries: u64,
    pub workspace: u64,
}

impl Tensors {
    pub fn random(gpu: &Gpu, problems: &[Problem]) -> Result<Self> {
        let largest = problems.iter().map(|problem| problem.views[Operand::Q].shape.iter().product::<usize>()).max();
        let tensor_bytes = (2 * largest.unwrap_or(1)).next_multiple_of(256);
        let mut random = fastrand::Rng::with_seed(0);
        let mut normal = || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos();
        let values: Vec<f32> = (0..PERIOD.min(3 * tensor_bytes / 2)).map(|_| normal()).collect();
        let roundings: [fn(f32) -> [u8; 2]; 2] =
            [|x| bf16::from_f32(x).to_le_bytes(), |x| f16::from_f32(x).to_le_bytes()];
        let host = roundings.map(|round| values.iter().flat_map(|&value| round(value)).collect::<Vec<u8>>());

        let allocate = |bytes| gpu.device().allocate(bytes);
        let mut device = [0; 2];
        for (address, period) in device.iter_mut().zip(&host) {
            let periods = (3 * tensor_bytes).div_ceil(period.len());
            *address = allocate(periods * period.len())?;
            for index in 0..periods {
                // SAFETY: the allocation holds this many periods.
                unsafe { gpu.device().upload(*address + (index * period.len()) as u64, period) }?;
            }
        }
        let (out, lse) = (allocate(tensor_bytes)?, allocate(tensor_bytes)?);
        let (boundaries, workspace) = (allocate(1 << 20)?, allocate(256)?);
        Ok(Self { host, device, tensor_bytes: tensor_bytes as u64, out, lse, boundaries, workspace })
    }

    pub fn addresses(&self, gpu: &Gpu, case: &Case, problem: &Problem) -> Result<Addresses> {
        let boundaries: Vec<u8> = boundaries(case).into_iter().flat_map(i32::to_le_bytes).take(1 << 20).collect();
        // SAFETY: the allocation is as large as `take` allows.
        unsafe { gpu.device().upload(self.boundaries, &boundaries) }?;
        Ok(self.locate(problem, self.device[usize::from(case.dtype == DType::F16)], self.boundaries))
    }

    /// For a problem small enough to fit one period.
    pub fn reference(&self, case: &Case, problem: &Problem) -> Vec<f64> {
        let (inputs, boundaries) = (&self.host[usize::from(case.dtype == DType::F16)], boundaries(case));
        assert!(inputs.len() as u64 >= 3 * self.tensor_bytes);
        let addresses = self.locate(problem, inputs.as_ptr() as u64, boundaries.as_ptr() as u64);
        // SAFETY: the inputs are large enough, and the reference does not touch the outputs.
        unsafe { reference::forward(problem, &addresses, None) }.out
    }

    /// The output's relative L2 error.
    pub fn error(&self, gpu: &Gpu, case: &Case, problem: &Problem, plan: &Prepared, expected: &[f64]) -> Result<f64> {
        let mut out = vec![0xFF; self.tensor_bytes as usize];
        // SAFETY: every buffer was sized for this problem.
        unsafe {
            gpu.device().upload(self.out, &out)?;
            plan.run(&self.addresses(gpu, case, problem)?, self.workspace, Stream::default())?;
            gpu.device().download(&mut out, self.out)?;
        }
        let view = problem.views[Operand::Out];
        let [_, heads, tokens, width] = view.shape;
        let squared_errors = expected.iter().enumerate().map(|(i, expected)| {
            let index = [i / width / tokens / heads, i / width / tokens % heads, i / width % tokens, i % width];
            let bits = out.as_chunks().0[view.offset(index) as usize];
            let found = if case.dtype == DType::F16 {
                f16::from_le_bytes(bits).to_f64()
            } else {
                bf16::from_le_bytes(bits).to_f64()
            };
            (found - expected).powi(2)
        });
        Ok((squared_errors.sum::<f64>() / expected.iter().map(|x| x * x).sum::<f64>()).sqrt())
    }

    fn locate(&self, problem: &Problem, inputs: u64, boundaries: u64) -> Addresses {
        problem.views.map(|operand, _| match operand {
            Operand::Q | Operand::K | Operand::V => inputs + operand as u64 * self.tensor_bytes,
            Operand::Out => self.out,
            Operand::Lse => self.lse,
            _ => boundaries,
        })
    }
}

fn boundaries(case: &Case) -> Vec<i32> {
    (0..=case.lengths.len()).map(|count| case.lengths[..count].iter().sum::<usize>() as i32).collect()
}
