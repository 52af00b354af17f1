//! Asynchronous writes to shared memory that each thread addresses itself: its own copies, and what it sends to a peer.

use rapt_ptx::ir::{Address, Portion, Register, Source, Space};

use super::sync::MBARRIER_BYTES;
use super::{Executor, RANK_SHIFT};
use crate::cluster::Load;
use crate::fault::{Result, ensure};
use crate::lanes::{self, Lanes, WARP, lanewise};
use crate::shared::{Access, Use};

const WITHIN_CTA: u32 = (1 << RANK_SHIFT) - 1;

impl Executor<'_> {
    pub(super) fn map_shared(&mut self, dst: Register, address: Register, rank: Source) -> Result {
        let (addresses, ranks) = (self.read::<u32>(Source::Register(address))?, self.read::<u32>(rank)?);
        self.write(dst, &lanewise(|lane| addresses[lane] & WITHIN_CTA | ranks[lane] << RANK_SHIFT))
    }

    fn cluster_addresses(&self, address: Address, alignment: u32) -> Result<Lanes<u32>> {
        Ok(self.shared_addresses(address, alignment)?.map(|own| own.wrapping_add(self.shared_window())))
    }

    pub(super) fn send(&mut self, to: Address, values: &[Source], barrier: Address) -> Result {
        let size = 4 * values.len() as u32;
        ensure!(matches!(size, 8 | 16), Invalid, "{size} bytes are sent; an instruction sends 8 or 16");
        let (to, barriers) = (self.cluster_addresses(to, size)?, self.cluster_addresses(barrier, MBARRIER_BYTES)?);
        let values = values.iter().map(|&value| self.read::<u32>(value)).collect::<Result<Vec<_>>>()?;
        self.each_lane(|this, lane| {
            let (rank, address, barrier) = (to[lane] >> RANK_SHIFT, to[lane] & WITHIN_CTA, barriers[lane] & WITHIN_CTA);
            ensure!(barriers[lane] >> RANK_SHIFT == rank, Invalid, "the mbarrier is not in the CTA that is sent to");
            let rank = rank as usize;
            let event = this.start_load(rank, barrier)?;
            let access = Access { how: Use::AsyncWrite(None), event, clock: &this.warp.clock };
            let words = this.cluster.ctas[rank].shared.touch(address, size, &access)?.as_chunks_mut().0;
            words.iter_mut().zip(&values).for_each(|(word, value)| *word = value[lane].to_le_bytes());
            this.cluster.loads.push(Load { rank, addresses: address..address + size, barrier, event });
            Ok(())
        })
    }

    pub(super) fn copy(&mut self, size: u32, to: Address, from: Address, read: Portion) -> Result {
        ensure!(matches!(size, 4 | 8 | 16), Invalid, "a copy of {size} bytes; an instruction copies 4, 8 or 16");
        let (to, from) = (self.shared_addresses(to, size)?, self.addresses(Space::Global, from, size)?);
        let bytes = match read {
            Portion::All => [size; WARP],
            Portion::First(bytes) => self.read::<u32>(bytes)?,
            Portion::AllUnless(blank) => self.read::<u32>(Source::Register(blank))?.map(|blank| size * (1 - blank)),
        };
        let event = self.warp.copies.issue(self.warp.control.next as u32);
        self.each_lane(|Self { cluster, warp, global, .. }, lane| {
            ensure!(bytes[lane] <= size, Invalid, "{} bytes are read for a copy of {size}", bytes[lane]);
            let access = Access { how: Use::Write, event, clock: &warp.clock };
            let piece = cluster.ctas[warp.place.rank].shared.touch(to[lane], size, &access)?;
            piece.fill(0);
            if bytes[lane] == 0 { Ok(()) } else { global.read(from[lane], &mut piece[..bytes[lane] as usize]) }
        })
    }

    /// Those who wait for the phase learn that the copies have landed; the warp itself does not.
    pub(super) fn copy_arrive(&mut self, at: Address) -> Result {
        self.require_whole_warp()?;
        let addresses = self.shared_addresses(at, MBARRIER_BYTES)?;
        let (warp, mut landed) = (&mut *self.warp, Default::default());
        warp.copies.commit();
        warp.copies.wait(0, &mut landed);
        lanes::each(warp.control.active).try_for_each(|lane| {
            self.cluster.ctas[warp.place.rank].mbarrier(addresses[lane], &warp.clock)?.gather(&landed);
            Ok(())
        })
    }

    pub(super) fn copy_commit(&mut self) -> Result {
        self.warp.copies.commit();
        self.require_whole_warp()
    }

    pub(super) fn copy_wait(&mut self, pending: u32) -> Result {
        self.warp.copies.wait(pending, &mut self.warp.clock);
        self.require_whole_warp()
    }
}
