//! Warpgroup products. Each warp computes its 16 rows at once; operands and results stay locked until its wait.

use rapt_ptx::device::Swizzle;
use rapt_ptx::ir::{Half, Lhs, Register, Source};

use super::Executor;
use crate::cluster::WARPGROUP;
use crate::fault::{Result, ensure};
use crate::lanes::WARP;
use crate::product::{self, Columns, DEPTH, Rows, widen};
use crate::shared::{Access, CHUNK, Shared, Use, swizzled};

/// A decoded matrix descriptor. Operands are made of 8 × 8 core matrices, each row of which is one chunk.
struct Descriptor {
    start: u32,
    leading_offset: u32,
    stride_offset: u32,
    swizzle: Option<Swizzle>,
}

/// Eight rows of eight elements, as memory holds them.
type Core = [[f32; 8]; 8];

impl Descriptor {
    fn decode(bits: u64) -> Result<Self> {
        const KNOWN_FIELDS: u64 = 0xC000_3FFF_3FFF_3FFF;
        ensure!(
            bits & !KNOWN_FIELDS == 0,
            Invalid,
            "matrix descriptor {bits:#018x} sets a base offset or reserved bits"
        );
        let field = |shift: u32| ((bits >> shift) as u32 & 0x3FFF) * CHUNK;
        let swizzle = [None, Some(Swizzle::B128), Some(Swizzle::B64), Some(Swizzle::B32)][(bits >> 62) as usize];
        Ok(Self { start: field(0), leading_offset: field(16), stride_offset: field(32), swizzle })
    }

    /// The unswizzled address of the core matrix that is number `mn` along M or N, and `k` along K.
    fn core_address(&self, mn: u32, k: u32, mn_major: bool) -> u32 {
        let chunks_in_row = self.row_bytes() / CHUNK;
        self.start
            + match self.swizzle {
                None => mn * self.stride_offset + k * self.leading_offset,
                Some(_) if mn_major => {
                    mn / chunks_in_row * self.leading_offset + mn % chunks_in_row * CHUNK + k * self.stride_offset
                }
                Some(_) => mn * self.stride_offset + k * CHUNK,
            }
    }

    fn row_bytes(&self) -> u32 {
        self.swizzle.map_or(CHUNK, |swizzle| swizzle as u32)
    }

    #[inline(always)]
    fn read_core(&self, start: u32, format: Half, shared: &mut Shared, access: &Access) -> Result<Core> {
        let access = Access { how: Use::AsyncRead(self.swizzle), ..*access };
        let mut bytes = [[0; CHUNK as usize]; 8];
        for (row, bytes) in (0..).zip(&mut bytes) {
            let address = start + row * self.row_bytes();
            let address = self.swizzle.map_or(address, |swizzle| swizzled(address, swizzle));
            bytes.copy_from_slice(shared.touch(address, CHUNK, &access)?);
        }
        let mut core = Core::default();
        for (value, &bits) in core.as_flattened_mut().iter_mut().zip(bytes.as_flattened().as_chunks().0) {
            *value = widen(format, u16::from_le_bytes(bits));
        }
        Ok(core)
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
            Lhs::Shared(register) => self.read_uniform(Source::Register(register))?,
            Lhs::Registers(_) => 0,
        };
        let b_bits = self.read_uniform(Source::Register(b))?;
        let keep = self.read_uniform::<u32>(accumulate)? != 0;
        self.require_whole_warpgroup([a_bits, b_bits])?;

        let event = self.warp.products.issue(self.warp.control.next as u32);
        let access = Access { how: Use::AsyncRead(None), event, clock: &self.warp.clock };
        let (shared, registers) = (&mut self.cluster.ctas[self.warp.place.rank].shared, &mut self.warp.registers);

        // The left operand is four core matrices: upper and lower rows of the first half of K, then of the second.
        let mut rows: [Rows; 2] = [[[0.0; WARP]; DEPTH]; 2];
        for index in 0..4 {
            let (lower, half) = (index % 2, index / 2);
            let mut core = Core::default();
            if let Lhs::Registers(fragments) = a {
                let words = registers.lend_operand(fragments[index], event.time)?;
                for (pair, word) in core.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(words) {
                    *pair = [widen(format, word as u16), widen(format, (word >> 16) as u16)];
                }
            } else {
                let (a, m) = (Descriptor::decode(a_bits)?, self.warp.place.index % WARPGROUP * 2 + lower);
                core = a.read_core(a.core_address(m as u32, half as u32, false), format, shared, &access)?;
            }
            for k in 0..8 {
                rows[lower][8 * half + k] = crate::lanes::lanewise(|lane| core[lane / 4][k]);
            }
        }

        let b = Descriptor::decode(b_bits)?;
        for (n, fragments) in (0..).zip(accumulator.chunks(4)) {
            let mut columns = [Columns::default(); 2];
            for half in 0..2 {
                let core = b.read_core(b.core_address(n, half as u32, mn_major), format, shared, &access)?;
                for k in 0..8 {
                    for n in 0..8 {
                        columns[n % 2][8 * half + k][n / 2] = if mn_major { core[k][n] } else { core[n][k] };
                    }
                }
            }
            for (index, &register) in fragments.iter().enumerate() {
                let sums = registers.lend_accumulator(register, event.time, keep)?;
                product::accumulate(sums, &rows[index / 2], &columns[index % 2]);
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
