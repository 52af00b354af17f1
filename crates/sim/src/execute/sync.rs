//! Instructions that order warps, or make them wait.

use rapt_ptx::ir::{Address, Source};

use super::{Executor, Progress};
use crate::barrier::{Mbarrier, Meeting};
use crate::cluster::NAMED_BARRIERS;
use crate::fault::{Result, ensure};
use crate::lanes::{self, WARP};
use crate::shared::Use;
use crate::warp::{Obstacle, Warp};

pub(super) const MBARRIER_BYTES: u32 = 8;

fn leave(warp: &mut Warp, meeting: &mut Meeting, obstacle: Obstacle) -> Progress {
    let Some(clock) = meeting.try_leave(warp.agent) else { return Progress::Blocked(obstacle) };
    warp.clock.join(&clock);
    Progress::Pause
}

impl Executor<'_> {
    pub(super) fn named_barrier(&mut self, id: Source, threads: u32, wait: bool) -> Result<Progress> {
        let (id, warps) = (self.read_uniform::<u32>(id)? as usize, threads as usize / WARP);
        ensure!(id < NAMED_BARRIERS, Invalid, "named barrier {id}; there are {NAMED_BARRIERS}");
        ensure!(warps > 0 && threads.is_multiple_of(32), Invalid, "a barrier of {threads} threads, not of whole warps");
        let meeting = &mut self.cluster.ctas[self.warp.place.rank].named_barriers[id];
        if self.warp.obstacle.is_none() {
            let agreed = meeting.present() == 0 || meeting.quorum == warps;
            ensure!(agreed, Invalid, "named barrier {id} is used for {warps} and for {} warps at once", meeting.quorum);
            meeting.quorum = warps;
            meeting.arrive(self.warp.agent, &self.warp.clock, wait)?;
            self.warp.tick();
        }
        Ok(if wait { leave(self.warp, meeting, Obstacle::NamedBarrier(id)) } else { Progress::Pause })
    }

    pub(super) fn cluster_arrive(&mut self) -> Result<Progress> {
        self.require_whole_warp()?;
        self.cluster.barrier.arrive(self.warp.agent, &self.warp.clock, true)?;
        self.warp.tick();
        Ok(Progress::Pause)
    }

    pub(super) fn cluster_wait(&mut self) -> Result<Progress> {
        self.require_whole_warp()?;
        Ok(leave(self.warp, &mut self.cluster.barrier, Obstacle::ClusterBarrier))
    }

    pub(super) fn barrier_init(&mut self, at: Address, arrivals: u32) -> Result {
        let addresses = self.shared_addresses(at, MBARRIER_BYTES)?;
        self.each_lane(|this, lane| {
            let (address, cta) = (addresses[lane], this.warp.place.cta);
            this.touch_shared(address, MBARRIER_BYTES, Use::BarrierInit)?;
            let agent = this.cluster.agents.add(format!("a copy counted by CTA {cta}'s mbarrier at {address:#x}"));
            let barrier = Mbarrier::new(agent, this.warp.now(), arrivals)?;
            this.cta().mbarriers.insert(address, barrier);
            Ok(())
        })
    }

    pub(super) fn barrier_arrive(&mut self, at: Address, bytes: Option<Source>) -> Result<Progress> {
        let addresses = self.shared_addresses(at, MBARRIER_BYTES)?;
        let bytes = self.read::<u32>(bytes.unwrap_or(Source::Constant(0)))?;
        self.each_lane(|Self { cluster, warp, .. }, lane| {
            cluster.ctas[warp.place.rank].mbarrier(addresses[lane], &warp.clock)?.arrive(&warp.clock, bytes[lane])
        })?;
        self.warp.tick();
        Ok(Progress::Pause)
    }

    pub(super) fn barrier_wait(&mut self, at: Address, parity: Source) -> Result<Progress> {
        let (addresses, parities) = (self.shared_addresses(at, MBARRIER_BYTES)?, self.read::<u32>(parity)?);
        let cta = &mut self.cluster.ctas[self.warp.place.rank];
        let mut passed = None;
        for (address, parity) in lanes::each(self.warp.control.active).map(|lane| (addresses[lane], parities[lane])) {
            if passed.replace((address, parity)) == Some((address, parity)) {
                continue;
            }
            ensure!(parity < 2, Invalid, "a parity of {parity}");
            match cta.mbarrier(address, &self.warp.clock)?.try_wait(parity) {
                Some(clock) => self.warp.clock.join(clock),
                None => return Ok(Progress::Blocked(Obstacle::Mbarrier { address, parity })),
            }
        }
        Ok(Progress::Pause)
    }

    pub(super) fn fence_async_proxy(&mut self) -> Result {
        self.warp.clock.fence();
        self.warp.tick();
        Ok(())
    }

    /// Warps start with an even share of the register file, the most that the compiler could have given them.
    pub(super) fn set_registers(&mut self, count: u32, increase: bool) -> Result<Progress> {
        let held = self.warp.register_budget;
        if self.warp.obstacle.is_none() {
            self.require_whole_warpgroup([0; 2])?;
            let possible = count.is_multiple_of(8) && (24..=256).contains(&count);
            ensure!(possible, Invalid, "{count} registers; a thread has a multiple of 8 from 24 to 256");
            ensure!(increase || count <= held, Invalid, "a decrease from {held} registers to {count}");
        }
        let Some(spare) = (self.cta().spare_registers + held).checked_sub(count) else {
            return Ok(Progress::Blocked(Obstacle::Registers(count)));
        };
        self.cta().spare_registers = spare;
        self.warp.register_budget = count;
        Ok(Progress::Pause)
    }
}
