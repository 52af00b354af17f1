//! The state of one warp.

use std::fmt;

use crate::clock::{Agent, Agents, Clock, Event};
use crate::control::Control;
use crate::lanes::{Lanes, Mask};
use crate::registers::Registers;

/// Asynchronous work that is committed in groups and waited for in order. A group's number is its time.
#[derive(Clone, Copy)]
pub struct Groups {
    agent: Agent,
    committed: u32,
    pub latest: Option<Event>,
}

impl Groups {
    pub fn new(agent: Agent) -> Self {
        Self { agent, committed: 0, latest: None }
    }

    /// Adds an instruction to the open group.
    pub fn issue(&mut self, instruction: u32) -> Event {
        *self.latest.insert(Event { agent: self.agent, time: self.committed + 1, instruction })
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    /// Finishes all but the last `pending` groups, and returns how many that makes.
    pub fn wait(&self, pending: u32, clock: &mut Clock) -> u32 {
        let finished = self.committed.saturating_sub(pending);
        clock.advance(self.agent, finished);
        finished
    }
}

/// Why a warp cannot go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    Mbarrier { address: u32, parity: u32 },
    Counter { count: u32, least: u32 },
    NamedBarrier(usize),
    ClusterBarrier,
    Registers(u32),
}

/// A warp's place in the grid.
#[derive(Clone, Copy)]
pub struct Place {
    pub cta: u32,
    /// The CTA's index in its cluster.
    pub rank: usize,
    /// The warp's index in its CTA.
    pub index: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "CTA {} warp {}", self.cta, self.index)
    }
}

pub struct Warp {
    pub place: Place,
    pub agent: Agent,
    pub clock: Clock,
    pub control: Control,
    pub registers: Registers,
    pub products: Groups,
    /// The `cp.async` copies of all its threads.
    pub copies: Groups,
    /// Each thread's TMA stores, from its first one on.
    pub stores: Lanes<Option<Groups>>,
    /// The lanes that have passed `griddepcontrol.wait`.
    pub awaited_grids: Mask,
    /// Registers of each thread, as `setmaxnreg` counts them.
    pub register_budget: u32,
    /// How many warpgroup-wide instructions the warp has run.
    pub warpgroup_steps: usize,
    pub steps: u64,
    pub obstacle: Option<Obstacle>,
}

impl Warp {
    pub fn new(place: Place, mut registers: Registers, register_budget: u32, agents: &mut Agents) -> Self {
        registers.clear();
        let mut warp = Self {
            place,
            agent: agents.add(place.to_string()),
            clock: Clock::default(),
            control: Control::new(),
            registers,
            products: Groups::new(agents.add(format!("a wgmma of {place}"))),
            copies: Groups::new(agents.add(format!("a copy of {place}"))),
            stores: [None; _],
            awaited_grids: 0,
            register_budget,
            warpgroup_steps: 0,
            steps: 0,
            obstacle: None,
        };
        warp.tick();
        warp
    }

    /// The current instruction.
    pub fn now(&self) -> Event {
        Event { agent: self.agent, time: self.clock.time(self.agent), instruction: self.control.next as u32 }
    }

    /// Sets what follows apart from what others have just been told about.
    pub fn tick(&mut self) {
        self.clock.advance(self.agent, self.clock.time(self.agent) + 1);
    }
}
