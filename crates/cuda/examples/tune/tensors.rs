//! Random inputs on a device, shared by all problems. They last until the process ends.

use half::{bf16, f16};
use rapt_core::{Addresses, DType, Operand, Operands, Problem, reference};
use rapt_cuda::{Gpu, Prepared, Stream};

use crate::Result;
use crate::notation::Case;

/// Inputs repeat after this many elements, which no tile's size divides.
const PERIOD: usize = 12_000_017;
const WORKSPACE_BYTES: usize = 128 << 20;
/// Outputs are compared up to this many elements.
const COMPARED: usize = 1 << 20;
const INPUTS: [Operand; 8] =
    [Operand::Q, Operand::K, Operand::V, Operand::Qv, Operand::Mask, Operand::Bias, Operand::Sinks, Operand::Table0];

pub struct Tensors {
    /// Standard normal values, which hold the inputs one after another. Few of their bytes are zero, as a mask.
    host: Vec<u8>,
    device: u64,
    out: u64,
    lse: u64,
    pub workspace: u64,
}

fn bytes(problem: &Problem, operand: Operand) -> usize {
    problem.views.get(operand).map_or(0, |view| view.byte_range().len().next_multiple_of(256))
}

impl Tensors {
    /// For problems of this type.
    pub fn random(gpu: &Gpu, dtype: DType, problems: &[Problem]) -> Result<Self> {
        let most = |operands: &[Operand]| {
            let sum = |problem| operands.iter().map(|&operand| bytes(problem, operand)).sum::<usize>();
            problems.iter().map(sum).max().unwrap_or(0).max(256)
        };
        let mut random = fastrand::Rng::with_seed(0);
        let mut normal = || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos();
        let round =
            |x| if dtype == DType::F16 { f16::from_f32(x).to_le_bytes() } else { bf16::from_f32(x).to_le_bytes() };
        let host: Vec<u8> = (0..PERIOD.min(most(&INPUTS) / 2)).flat_map(|_| round(normal())).collect();

        let allocate = |bytes| gpu.device().allocate(bytes);
        let periods = most(&INPUTS).div_ceil(host.len());
        let device = allocate(periods * host.len())?;
        for index in 0..periods {
            // SAFETY: the allocation holds this many periods.
            unsafe { gpu.device().upload(device + (index * host.len()) as u64, &host) }?;
        }
        let (out, lse) = (allocate(most(&[Operand::Out]))?, allocate(most(&[Operand::Lse]))?);
        Ok(Self { host, device, out, lse, workspace: allocate(WORKSPACE_BYTES)? })
    }

    pub fn addresses(&self, gpu: &Gpu, case: &Case, problem: &Problem) -> Result<Addresses> {
        let upload = |(operand, values): (Operand, Vec<i32>)| {
            let bytes: Vec<u8> = values.into_iter().flat_map(i32::to_le_bytes).collect();
            let address = gpu.device().allocate(bytes.len())?;
            // SAFETY: the allocation is this large.
            unsafe { gpu.device().upload(address, &bytes) }?;
            Ok((operand, address))
        };
        Ok(self.locate(problem, self.device, &case.tables().into_iter().map(upload).collect::<Result<_>>()?))
    }

    /// The first elements of the output in memory, by float64, for a problem small enough to fit one period.
    pub fn reference(&self, case: &Case, problem: &Problem) -> Vec<f64> {
        assert!(self.host.len() >= INPUTS.into_iter().map(|operand| bytes(problem, operand)).sum());
        let tables = case.tables();
        let tables = tables.iter().map(|(operand, values)| (*operand, values.as_ptr() as u64)).collect();
        let addresses = self.locate(problem, self.host.as_ptr() as u64, &tables);
        // SAFETY: the inputs are large enough, and the reference does not touch the outputs.
        let found = unsafe { reference::forward(problem, &addresses, None) }.out;
        let (view, mut out) = (problem.views[Operand::Out], vec![0.0; found.len()]);
        let [_, heads, tokens, width] = view.shape;
        for (i, value) in found.into_iter().enumerate() {
            let index = [i / width / tokens / heads, i / width / tokens % heads, i / width % tokens, i % width];
            out[view.offset(index) as usize] = value;
        }
        out.truncate(COMPARED);
        out
    }

    /// The same elements, by `plan`.
    pub fn output(&self, gpu: &Gpu, problem: &Problem, plan: &Prepared, addresses: &Addresses) -> Result<Vec<f64>> {
        assert!(plan.workspace_bytes() <= WORKSPACE_BYTES);
        let mut out = vec![[0xFF; 2]; problem.views[Operand::Out].shape.iter().product::<usize>().min(COMPARED)];
        // SAFETY: every buffer was sized for this problem.
        unsafe {
            gpu.device().upload(self.out, out.as_flattened())?;
            plan.run(addresses, self.workspace, Stream::default())?;
            gpu.device().download(out.as_flattened_mut(), self.out)?;
        }
        let widen = |bits| match problem.dtype() {
            DType::F16 => f16::from_le_bytes(bits).to_f64(),
            _ => bf16::from_le_bytes(bits).to_f64(),
        };
        Ok(out.into_iter().map(widen).collect())
    }

    fn locate(&self, problem: &Problem, inputs: u64, tables: &Operands<u64>) -> Addresses {
        let place = |operand| {
            let before = INPUTS.into_iter().take_while(|&other| other != operand);
            inputs + before.map(|other| bytes(problem, other) as u64).sum::<u64>()
        };
        problem.views.map(|operand, _| match operand {
            Operand::V if problem.v_in_k => place(Operand::K),
            Operand::Out => self.out,
            Operand::Lse => self.lse,
            _ => tables.get(operand).copied().unwrap_or_else(|| place(operand)),
        })
    }
}
