//! Warpgroup products. Each warp computes its 16 rows at once; operands and results stay locked until its wait.

use rapt_ptx::device::Swizzle;
use rapt_ptx::ir::{Half, Lhs, Register, Source};

use super::Executor;
use crate::clock::{Clock, Event};
use crate::cluster::WARPGROUP;
use crate::fault::{Result, ensure, fault};
use crate::lanes::lanewise;
use crate::product::{Core, DEPTH, Left, transpose, widen_core};
use crate::shared::{Access, CHUNK, Shared, Use, swizzled};

/// A decoded matrix descriptor. Operands are made of 8 × 8 core matrices, each row of which is one chunk.
struct Descriptor {
    start: u32,
    leading_offset: u32,
    stride_offset: u32,
    swizzle: Swizzle,
}

impl Descriptor {
    fn decode(bits: u64) -> Result<Self> {
        const KNOWN_FIELDS: u64 = 0xC000_3FFF_3FFF_3FFF;
        ensure!(
            bits & !KNOWN_FIELDS == 0,
            Invalid,
            "matrix descriptor {bits:#018x} sets a base offset or reserved bits"
        );
        let field = |shift: u32| ((bits >> shift) as u32 & 0x3FFF) * CHUNK;
        let swizzle = match bits >> 62 {
            1 => Swizzle::B128,
            2 => Swizzle::B64,
            3 => Swizzle::B32,
            _ => return Err(fault!(WrongSwizzle, "matrix descriptor {bits:#018x} has none, which is not simulated")),
        };
        Ok(Self { start: field(0), leading_offset: field(16), stride_offset: field(32), swizzle })
    }

    /// The unswizzled address of the core matrix that is number `mn` along M or N, and `k` along K.
    fn core_address(&self, mn: u32, k: u32, mn_major: bool) -> u32 {
        if mn_major {
            let cores_in_panel = self.swizzle as u32 / CHUNK;
            let (panel, core) = (mn / cores_in_panel, mn % cores_in_panel);
            self.start + panel * self.leading_offset + core * CHUNK + k * self.stride_offset
        } else {
            self.start + mn * self.stride_offset + k * CHUNK
        }
    }

    fn read_core(&self, start: u32, format: Half, shared: &mut Shared, event: Event, clock: &Clock) -> Result<Core> {
        let access = Access { how: Use::AsyncRead(Some(self.swizzle)), event, clock };
        let mut bytes = [[0; CHUNK as usize]; 8];
        for (row, bytes) in (0..).zip(&mut bytes) {
            let address = swizzled(start + row * self.swizzle as u32, self.swizzle);
            bytes.copy_from_slice(shared.touch(address, CHUNK, &access)?);
        }
        Ok(widen_core(format, bytes.as_flattened()))
    }
}

impl Executor<'_> {
    pub(super) fn wgmma(
        &mut self,
        format: Half,
        accumulator: &[Register],
        a: &Lhs,
        b: Register,
        mn_major: bool,
        accumulate: Source,
    ) -> Result {
        let width = 2 * accumulator.len();
        ensure!(width.is_multiple_of(8) && (8..=256).contains(&width), Invalid, "a wgmma of {width} columns");
        let a_bits = match *a {
            Lhs::Shared { descriptor: register, .. } => self.read_uniform(Source::Register(register))?,
            Lhs::Registers(_) => 0,
        };
        let b_bits = self.read_uniform(Source::Register(b))?;
        let keep = self.read_uniform::<u32>(accumulate)? != 0;
        self.require_whole_warpgroup([a_bits, b_bits])?;

        let (event, clock) = (self.warp.products.issue(self.warp.control.next as u32), &self.warp.clock);
        let (shared, registers) = (&mut self.cluster.ctas[self.warp.place.rank].shared, &mut self.warp.registers);

        let mut cores = [Core::default(); 4];
        for (index, core) in cores.iter_mut().enumerate() {
            *core = match a {
                Lhs::Registers(fragments) => {
                    let words = registers.lend_operand(fragments[index], event.time)?;
                    widen_core(format, lanewise(|lane| words[lane].to_le_bytes()).as_flattened())
                }
                Lhs::Shared { transposed, .. } => {
                    let (a, m) = (Descriptor::decode(a_bits)?, self.warp.place.index % WARPGROUP * 2 + index % 2);
                    let start = a.core_address(m as u32, index as u32 / 2, *transposed);
                    let core = a.read_core(start, format, shared, event, clock)?;
                    if *transposed { transpose(&core) } else { core }
                }
            };
        }
        let (left, b) = (Left::new(&cores), Descriptor::decode(b_bits)?);
        for (n, fragments) in (0..).zip(accumulator.chunks(4)) {
            let mut columns = [[0.0; 8]; DEPTH];
            for (k, half) in (0..).zip(columns.as_chunks_mut().0) {
                let core = b.read_core(b.core_address(n, k, mn_major), format, shared, event, clock)?;
                *half = if mn_major { core } else { transpose(&core) };
            }
            for (&register, terms) in fragments.iter().zip(&left.times(&columns)) {
                let sums = registers.lend_accumulator(register, event.time, keep)?;
                *sums = lanewise(|lane| (f32::from_bits(sums[lane]) + terms[lane]).to_bits());
            }
        }
        Ok(())
    }

    pub(super) fn wgmma_fence(&mut self) -> Result {
        self.warp.registers.fence();
        self.require_whole_warpgroup([0; 2])
    }

    pub(super) fn wgmma_commit(&mut self) -> Result {
        self.warp.products.commit();
        self.require_whole_warpgroup([0; 2])
    }

    pub(super) fn wgmma_wait(&mut self, pending: u32) -> Result {
        let finished = self.warp.products.wait(pending, &mut self.warp.clock);
        self.warp.registers.retire(finished);
        self.require_whole_warpgroup([0; 2])
    }
}
