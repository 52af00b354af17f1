//! A loaded kernel: checked against the hardware's limits, with its control flow flattened.

use rapt_ptx::Target;
use rapt_ptx::device::{Argument, CLUSTER_SIZES, Launch, Properties};
use rapt_ptx::ir::{Kernel, Op, Parameter, Register, Statement, Type};

use crate::fault::{Result, ensure, fault};
use crate::tensor_map;

const MAX_THREADS: u32 = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Branch {
    If(Register),
    Else,
    EndIf,
    Loop,
    Break(Register),
    Repeat { top: usize },
}

#[derive(Debug)]
pub enum Instruction {
    Op(Op),
    /// If the branch leaves no lane active, the warp skips to `block_end`.
    Branch {
        branch: Branch,
        block_end: usize,
    },
}

pub struct Program {
    pub name: String,
    pub threads: u32,
    pub residents: u32,
    pub shared_bytes: u32,
    pub registers: Vec<Type>,
    pub code: Vec<Instruction>,
    parameters: Vec<Parameter>,
}

impl Program {
    pub fn new(kernel: &Kernel, device: &Properties) -> Result<Self> {
        let &Kernel { threads, residents, shared_bytes, .. } = kernel;
        let whole_warps = threads.is_multiple_of(32) && (1..=MAX_THREADS).contains(&threads);
        ensure!(whole_warps, Invalid, "{threads} threads; a CTA has a multiple of 32, up to {MAX_THREADS}");
        let (needed, (major, minor)) = (kernel.least_target(), device.capability);
        let runs = Target::of(device.capability) >= Some(needed);
        ensure!(runs, Invalid, "instructions of {} on compute capability {major}.{minor}", needed.name());
        let limit = device.shared_bytes_each(residents);
        ensure!(shared_bytes <= limit, Invalid, "{shared_bytes} bytes of shared memory; the limit is {limit}");
        let mut code = Vec::new();
        flatten(&mut code, None, &kernel.body, false)?;
        let (name, registers, parameters) = (kernel.name.clone(), kernel.registers.clone(), kernel.parameters.clone());
        Ok(Self { name, threads, residents, shared_bytes, registers, code, parameters })
    }

    pub fn check_launch(&self, &Launch { ctas, cluster, arguments, .. }: &Launch) -> Result {
        ensure!(cluster == 1 || CLUSTER_SIZES.contains(&cluster), Invalid, "a cluster of {cluster} CTAs");
        ensure!(ctas > 0 && ctas.is_multiple_of(cluster), Invalid, "a grid of {ctas} CTAs in clusters of {cluster}");
        let (given, wanted) = (arguments.len(), self.parameters.len());
        ensure!(given == wanted, Invalid, "{given} arguments for {wanted} parameters");
        for (index, pair) in self.parameters.iter().zip(arguments).enumerate() {
            match pair {
                (Parameter::Scalar(_), Argument::Scalar(_)) => {}
                (Parameter::TensorMap, Argument::TensorMap(map)) => tensor_map::check(map)?,
                (wanted, given) => return Err(fault!(Invalid, "argument {index} is {given:?}, not a {wanted:?}")),
            }
        }
        Ok(())
    }

    /// An instruction's number and text, with long lists of registers cut short.
    pub fn describe(&self, index: usize) -> String {
        let text = match self.code.get(index) {
            Some(Instruction::Op(Op::Wgmma { ty, accumulator, a, b, .. })) => {
                format!(
                    "Wgmma {{ {ty:?}, n: {}, into: {:?}.., a: {a:?}, b: {b:?} }}",
                    2 * accumulator.len(),
                    accumulator.first()
                )
            }
            Some(Instruction::Op(op)) => format!("{op:?}"),
            Some(Instruction::Branch { branch, .. }) => format!("{branch:?}"),
            None => "Exit".into(),
        };
        format!("instruction {index}, {text}")
    }
}

/// Appends a block, after the branch that opens it.
fn flatten(code: &mut Vec<Instruction>, opening: Option<Branch>, block: &[Statement], in_loop: bool) -> Result {
    fn push(code: &mut Vec<Instruction>, branch: Branch) -> usize {
        code.push(Instruction::Branch { branch, block_end: 0 });
        code.len() - 1
    }

    let mut branches = Vec::from_iter(opening.map(|branch| push(code, branch)));
    for statement in block {
        match statement {
            Statement::Op(op) => code.push(Instruction::Op(op.clone())),
            Statement::If { condition, then, otherwise, .. } => {
                flatten(code, Some(Branch::If(*condition)), then, in_loop)?;
                flatten(code, Some(Branch::Else), otherwise, in_loop)?;
                branches.push(push(code, Branch::EndIf));
            }
            Statement::Loop(body) => {
                let top = code.len() + 1;
                flatten(code, Some(Branch::Loop), body, true)?;
                branches.push(push(code, Branch::Repeat { top }));
            }
            Statement::Break(condition) => {
                ensure!(in_loop, Invalid, "a break outside any loop");
                branches.push(push(code, Branch::Break(*condition)));
            }
        }
    }
    let end = code.len();
    for index in branches {
        if let Instruction::Branch { block_end, .. } = &mut code[index] {
            *block_end = end;
        }
    }
    Ok(())
}
