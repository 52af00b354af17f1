//! Ordinary loads and stores.

use rapt_ptx::ir::{Address, Register, Source, Space};

use super::{Executor, Progress};
use crate::fault::{Result, ensure, fault};
use crate::global::Writer;
use crate::lanes::{self, Lanes, WARP, lanewise};
use crate::shared::{Access, CHUNK, Use};
use crate::warp::Obstacle;

/// The bytes of one thread's access.
type Bytes = [u8; CHUNK as usize];

impl Executor<'_> {
    pub(super) fn await_earlier_grids(&mut self) -> Result {
        self.warp.awaited_grids |= self.warp.control.active;
        Ok(())
    }

    pub(super) fn require_earlier_grids(&self) -> Result {
        lanes::each(self.warp.control.active & !self.warp.awaited_grids).next().map_or(Ok(()), |lane| {
            Err(fault!(EarlyAccess, "global memory is touched before the wait for earlier grids").in_lane(lane))
        })
    }

    pub(super) fn addresses(&self, space: Space, address: Address, size: u32) -> Result<Lanes<u64>> {
        ensure!(size.is_power_of_two() && size <= CHUNK, Invalid, "an access of {size} bytes");
        if space == Space::Shared {
            return Ok(self.shared_addresses(address, size)?.map(u64::from));
        }
        self.require_earlier_grids()?;
        let bases = self.read::<u64>(Source::Register(address.base))?;
        let addresses = lanewise(|lane| bases[lane].wrapping_add_signed(address.offset.into()));
        self.check_aligned("global", addresses, size)?;
        Ok(addresses)
    }

    pub(super) fn touch_shared(&mut self, address: u32, size: u32, how: Use) -> Result<&mut [u8]> {
        let access = Access { how, event: self.warp.now(), clock: &self.warp.clock };
        self.cluster.ctas[self.warp.place.rank].shared.touch(address, size, &access)
    }

    pub(super) fn load(&mut self, space: Space, bytes: u32, dst: &[Register], from: Address) -> Result {
        let size = bytes * dst.len() as u32;
        let addresses = self.addresses(space, from, size)?;
        let mut loaded = [Bytes::default(); WARP];
        self.each_lane(|this, lane| {
            let into = &mut loaded[lane][..size as usize];
            match space {
                Space::Global => this.global.read(addresses[lane], into)?,
                Space::Shared => into.copy_from_slice(this.touch_shared(addresses[lane] as u32, size, Use::Read)?),
            }
            Ok(())
        })?;
        let bits = 8 * bytes;
        (0..).zip(dst).try_for_each(|(index, &dst)| {
            let element = |lane: usize| (u128::from_le_bytes(loaded[lane]) >> (index * bits)) as u64;
            self.write_bits(dst, &lanewise(|lane| element(lane) & u64::MAX >> (64 - bits)))
        })
    }

    pub(super) fn store(&mut self, space: Space, bytes: u32, to: Address, values: &[Source]) -> Result {
        let size = bytes * values.len() as u32;
        let addresses = self.addresses(space, to, size)?;
        let (mut stored, bytes) = ([Bytes::default(); WARP], bytes as usize);
        for (index, &value) in values.iter().enumerate() {
            for (stored, value) in stored.iter_mut().zip(self.read::<u64>(value)?) {
                stored[index * bytes..][..bytes].copy_from_slice(&value.to_le_bytes()[..bytes]);
            }
        }
        let writer = self.global.writer(self.warp.place.cta);
        self.each_lane(|this, lane| {
            let from = &stored[lane][..size as usize];
            match space {
                Space::Global => this.global.write(addresses[lane], from, writer)?,
                Space::Shared => this.touch_shared(addresses[lane] as u32, size, Use::Write)?.copy_from_slice(from),
            }
            Ok(())
        })
    }

    pub(super) fn atomic_add(&mut self, dst: Register, at: Address, value: Source) -> Result {
        let old = self.add_to_counters(at, value)?;
        self.write(dst, &old)
    }

    pub(super) fn atomic_store(&mut self, at: Address, value: Register) -> Result {
        let (addresses, values) = (self.addresses(Space::Global, at, 8)?, self.read::<u64>(Source::Register(value))?);
        self.each_lane(|this, lane| this.global.write(addresses[lane], &values[lane].to_le_bytes(), Writer::ORDERED))
    }

    pub(super) fn wide_add(&mut self, at: Address, value: Register) -> Result {
        let (addresses, values) = (self.addresses(Space::Global, at, 8)?, self.read::<u64>(Source::Register(value))?);
        self.each_lane(|this, lane| {
            let mut old = [0; 8];
            this.global.read(addresses[lane], &mut old)?;
            let sum = u64::from_le_bytes(old).wrapping_add(values[lane]);
            this.global.write(addresses[lane], &sum.to_le_bytes(), Writer::ORDERED)
        })
    }

    pub(super) fn float_add(&mut self, at: Address, value: Source) -> Result {
        self.combine_atomically(at, value, |a, b| (f32::from_bits(a) + f32::from_bits(b)).to_bits()).map(drop)
    }

    pub(super) fn counter_raise(&mut self, at: Address) -> Result<Progress> {
        self.add_to_counters(at, Source::Constant(1)).map(|_| Progress::Pause)
    }

    pub(super) fn counter_wait(&mut self, at: Address, least: Source) -> Result<Progress> {
        let (counts, least) = (self.add_to_counters(at, Source::Constant(0))?, self.read::<u32>(least)?);
        Ok(match lanes::each(self.warp.control.active).find(|&lane| counts[lane] < least[lane]) {
            Some(lane) => Progress::Blocked(Obstacle::Counter { count: counts[lane], least: least[lane] }),
            None => Progress::Pause,
        })
    }

    fn add_to_counters(&mut self, at: Address, value: Source) -> Result<Lanes<u32>> {
        self.combine_atomically(at, value, u32::wrapping_add)
    }

    /// Returns what the words held before.
    fn combine_atomically(&mut self, at: Address, value: Source, combine: fn(u32, u32) -> u32) -> Result<Lanes<u32>> {
        let (addresses, values) = (self.addresses(Space::Global, at, 4)?, self.read::<u32>(value)?);
        let mut old = [[0; 4]; WARP];
        self.each_lane(|this, lane| {
            this.global.read(addresses[lane], &mut old[lane])?;
            let sum = combine(u32::from_le_bytes(old[lane]), values[lane]);
            this.global.write(addresses[lane], &sum.to_le_bytes(), Writer::ORDERED)
        })?;
        Ok(old.map(u32::from_le_bytes))
    }

    /// The address of each row of `count` 8 × 8 matrices, eight lanes to a matrix.
    fn matrix_rows(&self, address: Address, count: usize) -> Result<Lanes<u32>> {
        self.require_whole_warp()?;
        ensure!(matches!(count, 1 | 2 | 4), Invalid, "{count} matrices; an instruction moves 1, 2 or 4");
        self.shared_addresses(address, CHUNK)
    }

    pub(super) fn store_matrix(&mut self, to: Address, values: &[Register], transposed: bool) -> Result {
        let rows = self.matrix_rows(to, values.len())?;
        for (&register, rows) in values.iter().zip(rows.chunks(8)) {
            let words = self.read::<u32>(Source::Register(register))?.map(u32::to_le_bytes);
            let words = if transposed { transpose(words) } else { words };
            for (&address, row) in rows.iter().zip(words.chunks(4)) {
                self.touch_shared(address, CHUNK, Use::Write)?.copy_from_slice(row.as_flattened());
            }
        }
        Ok(())
    }

    pub(super) fn load_matrix(&mut self, dst: &[Register], from: Address, transposed: bool) -> Result {
        let rows = self.matrix_rows(from, dst.len())?;
        for (&register, rows) in dst.iter().zip(rows.chunks(8)) {
            let mut words = [[0; 4]; WARP];
            for (&address, row) in rows.iter().zip(words.chunks_mut(4)) {
                row.as_flattened_mut().copy_from_slice(self.touch_shared(address, CHUNK, Use::Read)?);
            }
            let words = if transposed { transpose(words) } else { words };
            self.write(register, &words.map(u32::from_le_bytes))?;
        }
        Ok(())
    }
}

/// An 8×8 matrix of 16-bit elements, two in each lane, turned over.
fn transpose(words: [[u8; 4]; WARP]) -> [[u8; 4]; WARP] {
    let element = |row: usize, column: usize| words.as_flattened().as_chunks::<2>().0[8 * row + column];
    lanewise(|lane| {
        let [[a, b], [c, d]] = [0, 1].map(|row| element(lane % 4 * 2 + row, lane / 4));
        [a, b, c, d]
    })
}
