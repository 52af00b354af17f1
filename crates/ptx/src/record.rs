//! Collects the instructions that a kernel function emits.

use std::cell::RefCell;

use crate::device::Argument;
use crate::ir::{Kernel, Op, Register, Statement, Type};
use crate::{Parameters, SharedMemory};

#[derive(Default)]
struct Recording {
    registers: Vec<Type>,
    block: Vec<Statement>,
    wgmma_groups: u32,
}

// Operators take no context, so the kernel being recorded is found through the thread.
thread_local!(static RECORDING: RefCell<Recording> = RefCell::default());

/// A kernel, and how to compute its arguments from a `C`.
pub struct Program<C> {
    /// The instructions.
    pub kernel: Kernel,
    parameters: Parameters<C>,
}

impl<C> Program<C> {
    /// The kernel's arguments for one launch.
    pub fn arguments(&self, call: &C) -> Vec<Argument> {
        self.parameters.bind(call).collect()
    }
}

/// Runs `body` and returns what it emitted, as a kernel of `threads` threads a CTA, whose registers leave
/// room for `residents` CTAs on a multiprocessor.
pub fn record<C>(
    name: &str,
    threads: u32,
    residents: u32,
    body: impl FnOnce(&mut Parameters<C>, &mut SharedMemory),
) -> Program<C> {
    let outer = RECORDING.take();
    let (mut parameters, mut shared) = (Parameters::new(), SharedMemory::default());
    body(&mut parameters, &mut shared);
    let Recording { registers, block, .. } = RECORDING.replace(outer);
    let kernel = Kernel {
        name: name.into(),
        threads,
        residents,
        shared_bytes: shared.bytes(),
        parameters: parameters.kinds(),
        registers,
        body: block,
    };
    Program { kernel, parameters }
}

pub(crate) fn new_register(ty: Type) -> Register {
    RECORDING.with_borrow_mut(|recording| {
        recording.registers.push(ty);
        Register(recording.registers.len() as u32 - 1)
    })
}

pub(crate) fn append(statement: Statement) {
    RECORDING.with_borrow_mut(|recording| recording.block.push(statement));
}

pub(crate) fn emit(op: Op) {
    append(Statement::Op(op));
}

/// The statements that `body` emits, kept out of the current block.
pub(crate) fn nested(body: impl FnOnce()) -> Vec<Statement> {
    let swap = |block| RECORDING.with_borrow_mut(|recording| std::mem::replace(&mut recording.block, block));
    let outer = swap(Vec::new());
    body();
    swap(outer)
}

/// Counts `more` committed `wgmma` groups, and returns how many the kernel's text has so far.
pub(crate) fn count_wgmma_groups(more: u32) -> u32 {
    RECORDING.with_borrow_mut(|recording| {
        recording.wgmma_groups += more;
        recording.wgmma_groups
    })
}
