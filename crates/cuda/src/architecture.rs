//! The kinds of GPU that Rapt plans for, and the kernels that each runs.

use std::fmt;
use std::str::FromStr;

use rapt_core::{Error, Result};
use rapt_ptx::device::Properties;
use rapt_ptx::{Capability, Target};

/// A kind of GPU, named as `nvcc` names it: `sm_80`, `sm_86`, `sm_89`, `sm_90`, `sm_100` or `sm_120`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// Its compute capability.
    pub capability: Capability,
    /// The shared memory of a multiprocessor.
    pub shared_bytes: u32,
    /// A typical card: its name, its multiprocessors and the mebibytes of its second-level cache.
    card: (&'static str, u32, u64),
}

impl Architecture {
    /// The A100.
    pub const SM_80: Self = Self { capability: (8, 0), shared_bytes: 164 << 10, card: ("A100", 108, 40) };
    /// Other Ampere cards.
    pub const SM_86: Self = Self { capability: (8, 6), shared_bytes: 100 << 10, card: ("RTX 3090", 82, 6) };
    /// Ada.
    pub const SM_89: Self = Self { capability: (8, 9), shared_bytes: 100 << 10, card: ("RTX 4090", 128, 72) };
    /// Hopper.
    pub const SM_90: Self = Self { capability: (9, 0), shared_bytes: 228 << 10, card: ("H100", 132, 50) };
    /// Blackwell for data centres.
    pub const SM_100: Self = Self { capability: (10, 0), shared_bytes: 228 << 10, card: ("B200", 148, 126) };
    /// Other Blackwell cards.
    pub const SM_120: Self = Self { capability: (12, 0), shared_bytes: 100 << 10, card: ("RTX 5090", 170, 96) };
    /// All of those.
    pub const ALL: [Self; 6] = [Self::SM_80, Self::SM_86, Self::SM_89, Self::SM_90, Self::SM_100, Self::SM_120];

    /// A typical card, for planning without one.
    pub fn typical(self) -> Properties {
        let Self { capability, shared_bytes, card: (name, multiprocessors, l2) } = self;
        let clusters = if self == Self::SM_90 { [66, 39, 30, 17, 15, 7] } else { [0; _] };
        Properties { name: name.into(), capability, multiprocessors, shared_bytes, l2_bytes: l2 << 20, clusters }
    }

    /// What a `real` GPU tells planners in order to run this architecture's kernels.
    pub(crate) fn posed_by(self, real: Properties) -> Result<Properties> {
        if Target::of(real.capability) < Target::of(self.capability) || real.shared_bytes < self.shared_bytes {
            let (Properties { name, capability: (major, minor), .. }, kibibytes) = (real, self.shared_bytes >> 10);
            return Err(Error::Unsupported(format!(
                "{name} (sm_{major}{minor}) cannot run the kernels of {self}, which need its instructions and \
                 {kibibytes} KiB of shared memory"
            )));
        }
        Ok(Properties { capability: self.capability, shared_bytes: self.shared_bytes, ..real })
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sm_{}{}", self.capability.0, self.capability.1)
    }
}

impl FromStr for Architecture {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|known| known.to_string() == name).ok_or_else(|| {
            let names = Self::ALL.map(|known| known.to_string()).join(", ");
            Error::Invalid(format!("the architecture is {name:?}; it must be one of {names}"))
        })
    }
}

/// A set of attention kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `wgmma` and the copy engine, which only compute capability 9.0 has together.
    Hopper,
    /// `mma.sync` and `cp.async`.
    Ampere,
}

impl Family {
    /// The kernels that a device runs; an error if it is too old for any.
    pub fn of(Properties { name, capability: capability @ (major, minor), .. }: &Properties) -> Result<Self> {
        match Target::of(*capability) {
            Some(Target::Sm90a) => Ok(Self::Hopper),
            Some(Target::Sm80 | Target::Sm90) => Ok(Self::Ampere),
            None => Err(Error::Unsupported(format!(
                "{name} has compute capability {major}.{minor}; Rapt's GPU kernels need 8.0 (Ampere) or newer"
            ))),
        }
    }
}

#[test]
fn a_gpu_poses_only_as_what_it_can_run() {
    let poses = |real: Architecture| Architecture::ALL.map(|pose| pose.posed_by(real.typical()).is_ok());
    assert_eq!(poses(Architecture::SM_90), [true; 6]);
    assert_eq!(poses(Architecture::SM_80), [true, true, true, false, false, false]);
    assert_eq!(poses(Architecture::SM_120), [false, true, true, false, false, true]);
}

#[test]
fn an_old_gpu_is_refused() {
    let turing = Properties { name: "T4".into(), capability: (7, 5), ..Architecture::SM_86.typical() };
    let error = Family::of(&turing).unwrap_err().to_string();
    assert!(error.contains("T4 has compute capability 7.5") && error.contains("8.0"), "{error}");
}
