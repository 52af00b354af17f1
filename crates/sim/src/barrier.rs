//! The state of mbarriers, named barriers and the cluster's barrier.

use std::collections::BTreeMap;
use std::fmt;

use crate::clock::{Agent, Clock, Event};
use crate::fault::{Result, ensure};

/// The limit on an mbarrier's arrivals and outstanding bytes.
const MAX_COUNT: u32 = (1 << 20) - 1;

pub struct Mbarrier {
    pub agent: Agent,
    pub initialised: Event,
    arrivals: u32,
    missing_arrivals: u32,
    /// Negative while copies land ahead of their announcement.
    missing_bytes: i64,
    phase: u32,
    gathered: Clock,
    released: Clock,
}

impl Mbarrier {
    pub fn new(agent: Agent, initialised: Event, arrivals: u32) -> Result<Self> {
        ensure!((1..=MAX_COUNT).contains(&arrivals), Invalid, "{arrivals} arrivals; the range is 1 to {MAX_COUNT}");
        let (gathered, released) = Default::default();
        Ok(Self {
            agent,
            initialised,
            arrivals,
            missing_arrivals: arrivals,
            missing_bytes: 0,
            phase: 0,
            gathered,
            released,
        })
    }

    pub fn arrive(&mut self, clock: &Clock, expect_bytes: u32) -> Result {
        ensure!(self.missing_arrivals > 0, Invalid, "one arrival too many on an mbarrier {self}");
        self.missing_arrivals -= 1;
        self.missing_bytes += i64::from(expect_bytes);
        ensure!(self.missing_bytes <= MAX_COUNT.into(), Invalid, "over {MAX_COUNT} bytes on an mbarrier {self}");
        self.gather(clock);
        self.complete_phase();
        Ok(())
    }

    /// Those who wait for the current phase will learn `clock`.
    pub fn gather(&mut self, clock: &Clock) {
        self.gathered.join(clock);
    }

    /// Counts a copy's bytes, and returns the time from which waiters can rely on them.
    pub fn receive(&mut self, bytes: u32) -> u32 {
        let time = self.phase + 1;
        self.missing_bytes -= i64::from(bytes);
        self.complete_phase();
        time
    }

    fn complete_phase(&mut self) {
        if self.missing_arrivals == 0 && self.missing_bytes == 0 {
            self.phase += 1;
            self.missing_arrivals = self.arrivals;
            self.gathered.advance(self.agent, self.phase);
            self.released.clone_from(&self.gathered);
        }
    }

    /// What a waiter learns, if it may pass. As in hardware, only the parity of the current phase is compared.
    pub fn try_wait(&self, parity: u32) -> Option<&Clock> {
        (self.phase & 1 != parity).then_some(&self.released)
    }
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { phase, missing_arrivals, arrivals, missing_bytes, .. } = self;
        write!(f, "whose phase {phase} lacks {missing_arrivals} of {arrivals} arrivals and {missing_bytes} bytes")
    }
}

/// A barrier at which whole warps meet.
#[derive(Default)]
pub struct Meeting {
    /// The warps that have arrived, and whether each waits.
    present: BTreeMap<Agent, bool>,
    gathered: Clock,
    released: BTreeMap<Agent, Clock>,
    /// The number of warps that ends the meeting.
    pub quorum: usize,
}

impl Meeting {
    pub fn present(&self) -> usize {
        self.present.len()
    }

    pub fn arrive(&mut self, warp: Agent, clock: &Clock, wait: bool) -> Result {
        let again = self.present.insert(warp, wait).is_some();
        ensure!(!again, Race, "the warp arrives twice at a barrier that has not yet completed");
        self.gathered.join(clock);
        self.end_if_complete();
        Ok(())
    }

    /// Stops counting on a warp that has exited.
    pub fn excuse(&mut self) {
        self.quorum -= 1;
        self.end_if_complete();
    }

    fn end_if_complete(&mut self) {
        if self.present() == self.quorum {
            let clock = std::mem::take(&mut self.gathered);
            let waiters = std::mem::take(&mut self.present).into_iter().filter(|&(_, waits)| waits);
            self.released.extend(waiters.map(|(warp, _)| (warp, clock.clone())));
        }
    }

    /// What a waiting warp learns, if it may leave.
    pub fn try_leave(&mut self, warp: Agent) -> Option<Clock> {
        self.released.remove(&warp)
    }
}
