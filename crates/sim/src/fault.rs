//! What a kernel can do wrong.

use std::fmt;

use rapt_ptx::device::DeviceError;

use crate::clock::Event;

pub type Result<T = ()> = std::result::Result<T, Box<Fault>>;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    OutOfBounds,
    Misaligned,
    Uninitialised,
    Race,
    MissingFence,
    WrongSwizzle,
    RegisterInFlight,
    Divergence,
    UnfinishedWork,
    EarlyAccess,
    Deadlock,
    Runaway,
    Invalid,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::OutOfBounds => "out of bounds",
            Self::Misaligned => "misaligned",
            Self::Uninitialised => "uninitialised read",
            Self::Race => "race",
            Self::MissingFence => "missing fence",
            Self::WrongSwizzle => "wrong swizzle",
            Self::RegisterInFlight => "register in flight",
            Self::Divergence => "divergence",
            Self::UnfinishedWork => "unfinished work",
            Self::EarlyAccess => "early access",
            Self::Deadlock => "deadlock",
            Self::Runaway => "runaway loop",
            Self::Invalid => "invalid",
        }
    }

    #[cold]
    pub fn fault(self, detail: String) -> Box<Fault> {
        Box::new(Fault { kind: self, detail, lane: None, earlier: None })
    }
}

/// The scheduler adds the warp and the instruction when it reports one.
#[derive(Debug)]
pub struct Fault {
    kind: Kind,
    detail: String,
    pub lane: Option<usize>,
    /// The other party, if it takes two.
    pub earlier: Option<Event>,
}

impl Fault {
    pub fn in_lane(mut self: Box<Self>, lane: usize) -> Box<Self> {
        self.lane = Some(lane);
        self
    }

    pub fn after(mut self: Box<Self>, earlier: Event) -> Box<Self> {
        self.earlier = Some(earlier);
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.kind.name(), self.detail)
    }
}

impl From<Box<Fault>> for DeviceError {
    fn from(fault: Box<Fault>) -> Self {
        Self(fault.to_string())
    }
}

/// Makes a fault of the named kind, with a formatted detail.
macro_rules! fault {
    ($kind:ident, $($detail:tt)+) => { $crate::fault::Kind::$kind.fault(format!($($detail)+)) };
}

/// Returns a fault unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($fault:tt)+) => {
        if !$condition {
            return Err($crate::fault::fault!($($fault)+));
        }
    };
}

pub(crate) use {ensure, fault};
