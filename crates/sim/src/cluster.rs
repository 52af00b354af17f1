//! What the warps of a running cluster share.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::barrier::{Mbarrier, Meeting};
use crate::clock::{Agent, Agents, Clock, Event};
use crate::fault::{Result, ensure, fault};
use crate::shared::Shared;
use crate::warp::Warp;

pub const WARPGROUP: usize = 4;
pub const NAMED_BARRIERS: usize = 16;

/// A warpgroup-wide instruction, with the operands that all four warps must agree on.
pub type WarpgroupStep = (Event, [u64; 2]);

pub struct Cta {
    pub shared: Shared,
    pub mbarriers: BTreeMap<u32, Mbarrier>,
    pub named_barriers: [Meeting; NAMED_BARRIERS],
    /// Registers that `setmaxnreg` has given up, counted for one lane of each warp.
    pub spare_registers: u32,
    /// For each warpgroup, what its foremost warp has run.
    pub warpgroup_steps: Vec<Vec<WarpgroupStep>>,
    running_warps: usize,
    /// The latest copy or arrival of each outside agent, which the CTA must outlive.
    visits: BTreeMap<Agent, Event>,
    /// What the warps that have exited knew.
    farewell: Clock,
}

impl Cta {
    pub fn new(mut shared: Shared, warps: usize) -> Self {
        shared.clear();
        Self {
            shared,
            mbarriers: BTreeMap::new(),
            named_barriers: Default::default(),
            spare_registers: 0,
            warpgroup_steps: vec![Vec::new(); warps / WARPGROUP],
            running_warps: warps,
            visits: BTreeMap::new(),
            farewell: Clock::default(),
        }
    }

    /// The mbarrier at `address`, for a warp that knows `clock`.
    pub fn mbarrier(&mut self, address: u32, clock: &Clock) -> Result<&mut Mbarrier> {
        ensure!(self.running_warps > 0, UnfinishedWork, "the CTA with the mbarrier at {address:#x} has exited");
        let barrier = self.mbarriers.get_mut(&address);
        let barrier = barrier.ok_or_else(|| fault!(Uninitialised, "no mbarrier is at shared address {address:#x}"))?;
        if !clock.has_seen(barrier.initialised) {
            let fault =
                fault!(Race, "nothing orders this use of the mbarrier at {address:#x} after its initialisation");
            return Err(fault.after(barrier.initialised));
        }
        Ok(barrier)
    }

    fn note_visit(&mut self, event: Event) {
        self.visits.insert(event.agent, event);
    }
}

/// A TMA load, or what a peer has sent, that has not yet told its mbarrier.
pub struct Load {
    pub rank: usize,
    pub addresses: Range<u32>,
    pub barrier: u32,
    pub event: Event,
}

pub struct Cluster {
    pub ctas: Vec<Cta>,
    pub agents: Agents,
    pub barrier: Meeting,
    pub loads: Vec<Load>,
}

impl Cluster {
    pub fn new(ctas: Vec<Cta>) -> Self {
        let mut barrier = Meeting::default();
        barrier.quorum = ctas.iter().map(|cta| cta.running_warps).sum();
        Self { ctas, agents: Agents::default(), barrier, loads: Vec::new() }
    }

    pub fn cta(&mut self, rank: usize) -> Result<&mut Cta> {
        let size = self.ctas.len();
        self.ctas.get_mut(rank).ok_or_else(|| fault!(OutOfBounds, "CTA rank {rank} in a cluster of {size}"))
    }

    pub fn land(&mut self, load: usize) {
        let Load { rank, addresses, barrier, event } = self.loads.swap_remove(load);
        let cta = &mut self.ctas[rank];
        let barrier = cta.mbarriers.get_mut(&barrier).expect("found when the load was issued");
        let time = barrier.receive(addresses.end - addresses.start);
        cta.shared.date_write(addresses, time);
        cta.note_visit(Event { time, ..event });
    }

    /// Lets a warp exit, and with the last one its CTA.
    pub fn exit(&mut self, warp: &Warp) -> Result {
        let own_work =
            warp.stores.iter().flatten().chain([&warp.products, &warp.copies]).filter_map(|groups| groups.latest);
        check_awaited(own_work, &warp.clock, "the warp exits without waiting for its asynchronous work")?;
        self.barrier.excuse();
        let rank = warp.place.rank;
        let cta = &mut self.ctas[rank];
        cta.farewell.join(&warp.clock);
        cta.running_warps -= 1;
        if cta.running_warps > 0 {
            return Ok(());
        }
        let loads = self.loads.iter().filter(|load| load.rank == rank).map(|load| load.event);
        let visits = loads.chain(cta.visits.values().copied());
        check_awaited(visits, &cta.farewell, "the CTA exits without waiting for a copy or arrival aimed at it")
    }

    /// Checks that an exited warp ran all that the others of its warpgroup did.
    pub fn check_warpgroup(&self, warp: &Warp) -> Result {
        let steps = self.ctas[warp.place.rank].warpgroup_steps.get(warp.place.index / WARPGROUP);
        match steps.and_then(|steps| steps.get(warp.warpgroup_steps)) {
            Some(&(event, _)) => Err(fault!(Divergence, "the warp skipped a warpgroup-wide instruction").after(event)),
            None => Ok(()),
        }
    }
}

fn check_awaited(mut work: impl Iterator<Item = Event>, clock: &Clock, complaint: &str) -> Result {
    work.find(|&event| !clock.has_seen(event))
        .map_or(Ok(()), |event| Err(fault!(UnfinishedWork, "{complaint}").after(event)))
}
