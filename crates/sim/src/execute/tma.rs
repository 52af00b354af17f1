//! Tensor and bulk copies. Their bytes move at once, and the race checks treat them as in flight until they are waited for.

use rapt_ptx::device::{Argument, Swizzle, TensorMap};
use rapt_ptx::ir::{Address, Register, Source, Space};

use super::Executor;
use super::sync::MBARRIER_BYTES;
use crate::clock::Event;
use crate::cluster::Load;
use crate::fault::{Result, ensure, fault};
use crate::global::Writer;
use crate::lanes;
use crate::shared::{Access, CHUNK, Use, swizzled};
use crate::tensor_map::{Coordinates, Row, rows};
use crate::warp::Groups;

const LONGEST_ROW: usize = Swizzle::B128 as usize;
const MAP_BYTES: u64 = 128;
const PARAMETER_SPACE: u64 = 0x6000_0000_0000;

/// The generic address of the tensor map that is parameter `index`.
pub(super) fn map_address(index: usize) -> u64 {
    PARAMETER_SPACE + index as u64 * MAP_BYTES
}

fn chunk_offsets(bytes: u32) -> Result<impl Iterator<Item = u32>> {
    ensure!(bytes.is_multiple_of(CHUNK), Misaligned, "a copy of {bytes} bytes, not a multiple of {CHUNK}");
    Ok((0..bytes).step_by(CHUNK as usize))
}

/// One thread's copy.
struct Transfer {
    map: TensorMap,
    corner: Coordinates,
    shared: u32,
}

impl Transfer {
    /// Each row, with its shared address before swizzling.
    fn rows(&self) -> impl Iterator<Item = (Row, u32)> {
        rows(&self.map, self.corner).zip((self.shared..=u32::MAX).step_by(self.map.swizzle as usize))
    }
}

impl Executor<'_> {
    fn tensor_map(&self, register: Register, lane: usize) -> Result<TensorMap> {
        let address = self.read::<u64>(Source::Register(register))?[lane];
        match self.launch.arguments.iter().enumerate().find(|&(index, _)| map_address(index) == address) {
            Some((_, &Argument::TensorMap(map))) => Ok(map),
            _ => Err(fault!(Invalid, "no tensor map is at address {address:#x}")),
        }
    }

    fn corner(&self, at: &[Source], lane: usize) -> Result<Coordinates> {
        let mut corner = Coordinates::default();
        ensure!(at.len() == corner.len(), Invalid, "{} coordinates for a tensor of five axes", at.len());
        for (coordinate, &source) in corner.iter_mut().zip(at) {
            *coordinate = self.read(source)?[lane];
        }
        Ok(corner)
    }

    fn transfer(&self, map: Register, at: &[Source], shared: Address, lane: usize) -> Result<Transfer> {
        self.require_earlier_grids()?;
        let map = self.tensor_map(map, lane)?;
        let corner = self.corner(at, lane)?;
        let start = i64::from(corner[0]) * i64::from(map.element_bytes);
        ensure!(
            start % i64::from(CHUNK) == 0,
            Misaligned,
            "the tile's rows start at byte {start}, not a multiple of {CHUNK}"
        );
        let touches_tensor = rows(&map, corner).any(|row| !row.inside.is_empty());
        ensure!(touches_tensor, OutOfBounds, "the tile at {corner:?} lies wholly outside its tensor");
        // A swizzle's pattern repeats every eight rows.
        let shared = self.shared_addresses(shared, 8 * map.swizzle as u32)?[lane];
        Ok(Transfer { map, corner, shared })
    }

    pub(super) fn tensor_hint(&mut self, map: Register) -> Result {
        self.each_lane(|this, lane| this.tensor_map(map, lane).map(drop))
    }

    pub(super) fn tensor_prefetch(&mut self, map: Register, at: &[Source]) -> Result {
        self.each_lane(|this, lane| {
            let corner = this.corner(at, lane)?;
            let is_whole = rows(&this.tensor_map(map, lane)?, corner).all(|row| !row.inside.is_empty());
            ensure!(is_whole, OutOfBounds, "the prefetched tile at {corner:?} has rows outside its tensor");
            Ok(())
        })
    }

    pub(super) fn tensor_load(&mut self, to: Address, map: Register, at: &[Source], barrier: Address) -> Result {
        let (barriers, rank) = (self.shared_addresses(barrier, MBARRIER_BYTES)?, self.warp.place.rank);
        self.each_lane(|this, lane| this.load_tile(&this.transfer(map, at, to, lane)?, rank, barriers[lane]))
    }

    fn load_tile(&mut self, transfer: &Transfer, rank: usize, barrier: u32) -> Result {
        let event = self.start_load(rank, barrier)?;
        let (cta, clock, swizzle) = (self.cluster.cta(rank)?, &self.warp.clock, transfer.map.swizzle);
        let access = Access { how: Use::AsyncWrite(Some(swizzle)), event, clock };
        let mut end = transfer.shared;
        for (row, start) in transfer.rows() {
            let mut bytes = [0; LONGEST_ROW];
            if !row.inside.is_empty() {
                self.global.read(row.address, &mut bytes[row.inside])?;
            }
            for (offset, chunk) in (0..swizzle as u32).step_by(CHUNK as usize).zip(bytes.chunks_exact(CHUNK as usize)) {
                cta.shared.touch(swizzled(start + offset, swizzle), CHUNK, &access)?.copy_from_slice(chunk);
            }
            end += swizzle as u32;
        }
        self.cluster.loads.push(Load { rank, addresses: transfer.shared..end, barrier, event });
        Ok(())
    }

    pub(super) fn tensor_store(&mut self, map: Register, at: &[Source], from: Address) -> Result {
        self.each_lane(|this, lane| this.store_tile(&this.transfer(map, at, from, lane)?, lane))
    }

    fn store_tile(&mut self, transfer: &Transfer, lane: usize) -> Result {
        let (place, swizzle, event) = (self.warp.place, transfer.map.swizzle, self.start_store(lane));
        let access = Access { how: Use::AsyncRead(Some(swizzle)), event, clock: &self.warp.clock };
        let (shared, writer) = (&mut self.cluster.ctas[place.rank].shared, self.global.writer(place.cta));
        for (row, start) in transfer.rows().filter(|(row, _)| !row.inside.is_empty()) {
            let mut bytes = [0; LONGEST_ROW];
            let bytes = &mut bytes[row.inside.clone()];
            for (offset, chunk) in row.inside.step_by(CHUNK as usize).zip(bytes.chunks_mut(CHUNK as usize)) {
                let address = swizzled(start + offset as u32, swizzle);
                chunk.copy_from_slice(shared.touch(address, chunk.len() as u32, &access)?);
            }
            self.global.write(row.address, bytes, writer)?;
        }
        Ok(())
    }

    pub(super) fn bulk_load(&mut self, to: Address, from: Address, bytes: u32, barrier: Address) -> Result {
        let (to, from) = (self.shared_addresses(to, CHUNK)?, self.addresses(Space::Global, from, CHUNK)?);
        let (barriers, rank) = (self.shared_addresses(barrier, MBARRIER_BYTES)?, self.warp.place.rank);
        self.each_lane(|this, lane| {
            let (barrier, addresses) = (barriers[lane], to[lane]..to[lane] + bytes);
            let event = this.start_load(rank, barrier)?;
            let access = Access { how: Use::AsyncWrite(None), event, clock: &this.warp.clock };
            for offset in chunk_offsets(bytes)? {
                let chunk = this.cluster.ctas[rank].shared.touch(to[lane] + offset, CHUNK, &access)?;
                this.global.read(from[lane] + u64::from(offset), chunk)?;
            }
            this.cluster.loads.push(Load { rank, addresses, barrier, event });
            Ok(())
        })
    }

    pub(super) fn bulk_store(&mut self, to: Address, from: Address, bytes: u32, add: bool) -> Result {
        let (to, from) = (self.addresses(Space::Global, to, CHUNK)?, self.shared_addresses(from, CHUNK)?);
        let place = self.warp.place;
        let writer = if add { Writer::ORDERED } else { self.global.writer(place.cta) };
        self.each_lane(|this, lane| {
            let event = this.start_store(lane);
            let access = Access { how: Use::AsyncRead(None), event, clock: &this.warp.clock };
            for offset in chunk_offsets(bytes)? {
                let (address, mut sums) = (to[lane] + u64::from(offset), [[0; 4]; CHUNK as usize / 4]);
                let chunk = this.cluster.ctas[place.rank].shared.touch(from[lane] + offset, CHUNK, &access)?;
                if add {
                    this.global.read(address, sums.as_flattened_mut())?;
                    for (sum, &term) in sums.iter_mut().zip(chunk.as_chunks().0) {
                        *sum = (f32::from_le_bytes(*sum) + f32::from_le_bytes(term)).to_le_bytes();
                    }
                }
                this.global.write(address, if add { sums.as_flattened() } else { chunk }, writer)?;
            }
            Ok(())
        })
    }

    /// Nobody can have seen a load's write until it lands and gets its real time.
    pub(super) fn start_load(&mut self, rank: usize, barrier: u32) -> Result<Event> {
        let agent = self.cluster.cta(rank)?.mbarrier(barrier, &self.warp.clock)?.agent;
        Ok(Event { agent, time: u32::MAX, ..self.warp.now() })
    }

    fn start_store(&mut self, lane: usize) -> Event {
        let (place, instruction) = (self.warp.place, self.warp.now().instruction);
        let name = || format!("a TMA store of {place} lane {lane}");
        self.warp.stores[lane].get_or_insert_with(|| Groups::new(self.cluster.agents.add(name()))).issue(instruction)
    }

    pub(super) fn bulk_commit(&mut self) -> Result {
        self.each_lane(|this, lane| {
            this.warp.stores[lane].iter_mut().for_each(Groups::commit);
            Ok(())
        })
    }

    pub(super) fn bulk_wait(&mut self) -> Result {
        for groups in lanes::each(self.warp.control.active).filter_map(|lane| self.warp.stores[lane]) {
            groups.wait(0, &mut self.warp.clock);
        }
        Ok(())
    }
}
