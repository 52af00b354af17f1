//! Happens-before, as vector clocks.
//!
//! A warp is an agent. So is whatever finishes on its own and is waited for: a warp's `wgmma` groups, a thread's bulk
//! groups, and an mbarrier, whose phases date the copies that it counts.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Agent(u16);

/// The names of a cluster's agents.
#[derive(Default)]
pub struct Agents(Vec<String>);

impl Agents {
    pub fn add(&mut self, name: String) -> Agent {
        self.0.push(name);
        Agent((self.0.len() - 1) as u16)
    }

    pub fn name(&self, agent: Agent) -> &str {
        &self.0[usize::from(agent.0)]
    }
}

/// What an agent did at one of its times, which start at one.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub agent: Agent,
    pub time: u32,
    pub instruction: u32,
}

#[derive(Clone, Copy, Default)]
struct Horizon {
    seen: u32,
    /// Up to here, writes have also passed a proxy fence.
    fenced: u32,
}

/// How much of each agent's past is known to be over.
#[derive(Clone, Default)]
pub struct Clock(Vec<Horizon>);

impl Clock {
    #[inline]
    fn horizon(&self, agent: Agent) -> Horizon {
        self.0.get(usize::from(agent.0)).copied().unwrap_or_default()
    }

    fn cover(&mut self, agents: usize) {
        self.0.resize(self.0.len().max(agents), Horizon::default());
    }

    #[inline]
    pub fn time(&self, agent: Agent) -> u32 {
        self.horizon(agent).seen
    }

    #[inline]
    pub fn has_seen(&self, event: Event) -> bool {
        event.time <= self.time(event.agent)
    }

    #[inline]
    pub fn has_fenced(&self, event: Event) -> bool {
        event.time <= self.horizon(event.agent).fenced
    }

    pub fn advance(&mut self, agent: Agent, time: u32) {
        let index = usize::from(agent.0);
        self.cover(index + 1);
        self.0[index].seen = self.0[index].seen.max(time);
    }

    pub fn join(&mut self, other: &Self) {
        self.cover(other.0.len());
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            *mine = Horizon { seen: mine.seen.max(theirs.seen), fenced: mine.fenced.max(theirs.fenced) };
        }
    }

    pub fn fence(&mut self) {
        self.0.iter_mut().for_each(|horizon| horizon.fenced = horizon.seen);
    }
}
