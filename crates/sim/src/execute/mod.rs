//! Runs one warp's instructions.

mod arithmetic;
mod copy;
mod exchange;
mod memory;
mod mma;
mod sync;
mod tma;
mod wgmma;

use rapt_ptx::device::{Argument, Launch};
use rapt_ptx::ir::{Address, Op, Register, Source, Special, Type};

use crate::cluster::{Cluster, Cta, WARPGROUP};
use crate::fault::{Result, ensure, fault};
use crate::global::Global;
use crate::lanes::{self, ALL, Lanes, WARP, lanewise};
use crate::program::{Branch, Instruction, Program};
use crate::registers::Value;
use crate::shared;
use crate::warp::{Obstacle, Warp};

/// The instructions that one warp may run before it counts as stuck in a loop.
const MAX_STEPS: u64 = 1 << 25;

/// As in hardware, shared addresses carry the CTA's rank in their top byte.
const RANK_SHIFT: u32 = 24;

/// Why a warp gave way to the others.
pub enum Outcome {
    Paused,
    Blocked,
    Exited,
}

enum Progress {
    Continue,
    /// The instruction is done, and other warps may care.
    Pause,
    /// The instruction must be tried again.
    Blocked(Obstacle),
}

pub struct Executor<'a> {
    pub program: &'a Program,
    pub launch: &'a Launch<'a>,
    pub global: &'a mut Global,
    pub cluster: &'a mut Cluster,
    pub warp: &'a mut Warp,
}

impl Executor<'_> {
    /// Runs up to the next point at which the order of warps matters. Only a fruitless retry counts no step.
    pub fn run(&mut self) -> Result<Outcome> {
        loop {
            self.warp.steps += u64::from(self.warp.obstacle.is_none());
            match self.program.code.get(self.warp.control.next) {
                Some(Instruction::Op(op)) => match self.execute(op)? {
                    Progress::Continue => self.warp.control.next += 1,
                    Progress::Pause => {
                        self.warp.steps += u64::from(self.warp.obstacle.take().is_some());
                        self.warp.control.next += 1;
                        return Ok(Outcome::Paused);
                    }
                    Progress::Blocked(obstacle) => {
                        self.warp.obstacle = Some(obstacle);
                        return Ok(Outcome::Blocked);
                    }
                },
                Some(&Instruction::Branch { branch, block_end }) => {
                    let repeats = matches!(branch, Branch::Repeat { .. });
                    ensure!(
                        !repeats || self.warp.steps < MAX_STEPS,
                        Runaway,
                        "the warp has run {MAX_STEPS} instructions"
                    );
                    self.warp.control.take(branch, block_end, &self.warp.registers)?;
                    if repeats {
                        return Ok(Outcome::Paused);
                    }
                }
                None => return self.cluster.exit(self.warp).map(|()| Outcome::Exited),
            }
        }
    }

    fn execute(&mut self, op: &Op) -> Result<Progress> {
        match *op {
            Op::Special { dst, which } => self.special(dst, which),
            Op::Parameter { dst, index } => self.parameter(dst, index),
            Op::Unary { op, ty, dst, a } => self.unary(op, ty, dst, a),
            Op::Binary { op, ty, dst, a, b } => self.binary(op, ty, dst, a, b),
            Op::MulWide { low, high, a, b } => self.mul_wide(low, high, a, b),
            Op::Fma { dst, a, b, c } => self.fma(dst, a, b, c),
            Op::Compare { how, ty, dst, a, b } => self.compare(how, ty, dst, a, b),
            Op::Select { ty, dst, condition, yes, no } => self.select(ty, dst, condition, yes, no),
            Op::Convert { how, dst, a } => self.convert(how, dst, a),
            Op::Pack { to, dst, low, high } => self.pack(to, dst, low, high),
            Op::Join { dst, low, high } => self.join(dst, low, high),

            Op::Load { space, bytes, ref dst, from } => self.load(space, bytes, dst, from),
            Op::Store { space, bytes, to, ref values } => self.store(space, bytes, to, values),
            Op::AtomicAdd { dst, at, value } => self.atomic_add(dst, at, value),
            Op::AtomicStore { at, value } => self.atomic_store(at, value),
            Op::WideAdd { at, value } => self.wide_add(at, value),
            Op::FloatAdd { at, value } => self.float_add(at, value),
            Op::CounterWait { at, least } => return self.counter_wait(at, least),
            Op::CounterRead { dst, at } => self.atomic_add(dst, at, Source::Constant(0)),
            Op::CounterRaise { at } => return self.counter_raise(at),
            Op::StoreMatrix { to, ref values, transposed } => self.store_matrix(to, values, transposed),
            Op::LoadMatrix { ref dst, from, transposed } => self.load_matrix(dst, from, transposed),

            Op::Shuffle { mode, dst, value, lane } => self.shuffle(mode, dst, value, lane),
            Op::Any { dst, condition } => self.vote(dst, condition, |ballot| u32::from(ballot != 0)),
            Op::Ballot { dst, condition } => self.vote(dst, condition, |ballot| ballot),
            Op::Elect { dst } => self.elect(dst),
            Op::SyncWarp => self.require_whole_warp(),
            Op::NamedBarrier { id, threads, wait } => return self.named_barrier(id, threads, wait),
            Op::ClusterArrive => return self.cluster_arrive(),
            Op::ClusterWait => return self.cluster_wait(),

            Op::BarrierInit { at, arrivals } => self.barrier_init(at, arrivals),
            Op::BarrierArrive { at, expect_bytes } => return self.barrier_arrive(at, expect_bytes),
            Op::BarrierWait { at, parity } => return self.barrier_wait(at, parity),
            Op::FenceAsyncProxy => self.fence_async_proxy(),

            Op::MapShared { dst, address, rank } => self.map_shared(dst, address, rank),
            Op::Send { to, ref values, barrier } => self.send(to, values, barrier),
            Op::Copy { size, to, from, read } => self.copy(size, to, from, read),
            Op::CopyArrive { at } => self.copy_arrive(at),
            Op::CopyWait => self.copy_commit().and_then(|()| self.copy_wait(0)),
            Op::CopyCommit => self.copy_commit(),
            Op::CopyWaitGroups { pending } => self.copy_wait(pending),

            Op::TensorLoad { to, map, ref at, barrier } => self.tensor_load(to, map, at, barrier),
            Op::TensorStore { map, ref at, from } => self.tensor_store(map, at, from),
            Op::TensorPrefetch { map, ref at } => self.tensor_prefetch(map, at),
            Op::TensorMapPrefetch { map } => self.tensor_hint(map),
            Op::BulkLoad { to, from, bytes, barrier } => self.bulk_load(to, from, bytes, barrier),
            Op::BulkStore { to, from, bytes, add } => self.bulk_store(to, from, bytes, add),
            Op::BulkCommit => self.bulk_commit(),
            Op::BulkWait { .. } => self.bulk_wait(),

            Op::Mma { ty, sum, ref a, ref b } => self.mma(ty, sum, a, b),
            Op::Wgmma { ty, ref accumulator, ref a, b, b_transposed, accumulate } => {
                self.wgmma(ty, accumulator, a, b, b_transposed, accumulate)
            }
            Op::WgmmaFence => self.wgmma_fence(),
            Op::WgmmaCommit => self.wgmma_commit(),
            Op::WgmmaWait { pending } => self.wgmma_wait(pending),

            Op::SetRegisters { count, increase } => return self.set_registers(count, increase),
            Op::AwaitEarlierGrids => self.await_earlier_grids(),
            Op::FenceBarrierInit | Op::AdmitLaterGrids => Ok(()),
        }
        .map(|()| Progress::Continue)
    }

    fn special(&mut self, dst: Register, which: Special) -> Result {
        let place = self.warp.place;
        let values = match which {
            Special::Thread => lanewise(|lane| (place.index * WARP + lane) as u32),
            Special::Cta => [place.cta; WARP],
            Special::CtaCount => [self.launch.ctas; WARP],
            Special::SharedBase => [self.shared_window() + shared::BASE; WARP],
        };
        self.write(dst, &values)
    }

    fn parameter(&mut self, dst: Register, index: usize) -> Result {
        let bits = match self.launch.arguments.get(index) {
            Some(&Argument::Scalar(bits)) => bits,
            Some(Argument::TensorMap(_)) => tma::map_address(index),
            None => return Err(fault!(Invalid, "the kernel has no parameter {index}")),
        };
        self.write_bits(dst, &[bits; WARP])
    }

    #[inline(always)]
    fn read<T: Value>(&self, source: Source) -> Result<Lanes<T>> {
        self.warp.registers.read(source, self.warp.control.active)
    }

    #[inline(always)]
    fn write<T: Value>(&mut self, dst: Register, values: &Lanes<T>) -> Result {
        self.warp.registers.write(dst, values, self.warp.control.active, ALL)
    }

    /// Writes as many bits as the register holds.
    fn write_bits(&mut self, dst: Register, bits: &Lanes<u64>) -> Result {
        match self.program.registers[dst.0 as usize] {
            Type::U64 | Type::S64 => self.write(dst, bits),
            _ => self.write(dst, &lanewise(|lane| bits[lane] as u32)),
        }
    }

    /// Reads an operand that all lanes must agree on.
    fn read_uniform<T: Value + PartialEq>(&self, source: Source) -> Result<T> {
        self.require_whole_warp()?;
        let values = self.read::<T>(source)?;
        ensure!(values == [values[0]; WARP], Divergence, "the lanes disagree on {source:?}");
        Ok(values[0])
    }

    fn shared_window(&self) -> u32 {
        (self.warp.place.rank as u32) << RANK_SHIFT
    }

    /// Addresses within the CTA's own shared memory.
    fn shared_addresses(&self, address: Address, alignment: u32) -> Result<Lanes<u32>> {
        let (bases, window) = (self.read::<u32>(Source::Register(address.base))?, self.shared_window());
        let addresses = lanewise(|lane| bases[lane].wrapping_add_signed(address.offset).wrapping_sub(window));
        self.check_aligned("shared", lanewise(|lane| addresses[lane].into()), alignment)?;
        Ok(addresses)
    }

    fn check_aligned(&self, space: &str, addresses: Lanes<u64>, alignment: u32) -> Result {
        let misaligned = lanes::mask_where(|lane| addresses[lane] & u64::from(alignment - 1) != 0);
        lanes::each(misaligned & self.warp.control.active).next().map_or(Ok(()), |lane| {
            let address = addresses[lane];
            Err(fault!(Misaligned, "{space} address {address:#x} is not a multiple of {alignment}").in_lane(lane))
        })
    }

    fn cta(&mut self) -> &mut Cta {
        &mut self.cluster.ctas[self.warp.place.rank]
    }

    /// Runs `action` for each active lane in turn, and blames that lane for its fault.
    fn each_lane(&mut self, mut action: impl FnMut(&mut Self, usize) -> Result) -> Result {
        lanes::each(self.warp.control.active)
            .try_for_each(|lane| action(self, lane).map_err(|fault| fault.in_lane(lane)))
    }

    fn require_whole_warp(&self) -> Result {
        let active = self.warp.control.active;
        ensure!(active == ALL, Divergence, "a warp-wide instruction runs in lanes {active:#010x} only");
        Ok(())
    }

    /// Checks that the four warps of a warpgroup run this instruction in the same order, with the same operands.
    fn require_whole_warpgroup(&mut self, operands: [u64; 2]) -> Result {
        self.require_whole_warp()?;
        let (now, group, position) = (self.warp.now(), self.warp.place.index / WARPGROUP, self.warp.warpgroup_steps);
        self.warp.warpgroup_steps += 1;
        let steps = self.cta().warpgroup_steps.get_mut(group);
        let steps = steps.ok_or_else(|| fault!(Divergence, "the warp's warpgroup has fewer than four warps"))?;
        match steps.get(position) {
            None => steps.push((now, operands)),
            Some(&(first, theirs)) if (first.instruction, theirs) != (now.instruction, operands) => {
                let fault = fault!(
                    Divergence,
                    "a warpgroup disagrees on an instruction or its operands, {operands:x?} and {theirs:x?}"
                );
                return Err(fault.after(first));
            }
            Some(_) => {}
        }
        Ok(())
    }
}
