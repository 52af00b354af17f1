//! A warp's registers, and who may touch them.

use rapt_ptx::ir::{Register, Source};

use crate::fault::{Result, ensure, fault};
use crate::lanes::{self, ALL, Lanes, Mask, WARP, contains, lanewise};

/// A type that a register can be read as. Predicates are the `u32`s zero and one.
pub trait Value: Copy + Default {
    const WIDE: bool = size_of::<Self>() == 8;
    fn from_raw(bits: u64) -> Self;
    fn to_raw(self) -> u64;
}

macro_rules! values {
    ($($ty:ty: $from:expr, $to:expr;)+) => {$(
        impl Value for $ty {
            #[inline(always)]
            fn from_raw(bits: u64) -> Self {
                $from(bits)
            }
            #[inline(always)]
            fn to_raw(self) -> u64 {
                $to(self)
            }
        }
    )+};
}

values! {
    u32: |bits| bits as u32, u64::from;
    i32: |bits| bits as i32, |value| u64::from(value as u32);
    u64: |bits| bits, |value| value;
    i64: u64::cast_signed, i64::cast_unsigned;
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
}

#[derive(Clone, Copy, Default)]
struct Status {
    defined: Mask,
    /// The last `wgmma` groups to accumulate into the register, and to read it.
    written_by: u32,
    read_by: u32,
    /// How many `wgmma.fence`s came before the last ordinary write.
    fences: u32,
}

pub struct Registers {
    low: Vec<Lanes<u32>>,
    high: Vec<Lanes<u32>>,
    status: Vec<Status>,
    fences: u32,
    retired_groups: u32,
}

impl Registers {
    pub fn new(count: usize) -> Self {
        let words = || vec![[0; WARP]; count];
        Self { low: words(), high: words(), status: vec![Status::default(); count], fences: 0, retired_groups: 0 }
    }

    /// Makes every register undefined.
    pub fn clear(&mut self) {
        self.status.fill(Status::default());
        (self.fences, self.retired_groups) = (0, 0);
    }

    /// The lanes in which `source` has a value.
    #[inline(always)]
    pub fn defined(&self, source: Source) -> Mask {
        match source {
            Source::Register(Register(index)) => self.status[index as usize].defined,
            Source::Constant(_) => ALL,
        }
    }

    #[inline(always)]
    fn check_defined(&self, Register(index): Register, needed: Mask) -> Result {
        match needed & !self.status[index as usize].defined {
            0 => Ok(()),
            missing => Err(fault!(Uninitialised, "register {index} has no value").in_lane(lanes::first(missing))),
        }
    }

    /// Reads all lanes, of which those in `needed` must be defined.
    pub fn read<T: Value>(&self, source: Source, needed: Mask) -> Result<Lanes<T>> {
        let register = match source {
            Source::Register(register) => register,
            Source::Constant(bits) => return Ok([T::from_raw(bits); WARP]),
        };
        let index = register.0 as usize;
        let settled = self.status[index].written_by <= self.retired_groups;
        ensure!(settled, RegisterInFlight, "register {index} is read before the wait for the wgmma that writes it");
        self.check_defined(register, needed)?;
        let low = &self.low[index];
        Ok(if T::WIDE {
            let high = &self.high[index];
            lanewise(|lane| T::from_raw(u64::from(high[lane]) << 32 | u64::from(low[lane])))
        } else {
            lanewise(|lane| T::from_raw(low[lane].into()))
        })
    }

    /// Writes the `active` lanes, of which those in `defined` get a meaningful value.
    pub fn write<T: Value>(&mut self, to: Register, values: &Lanes<T>, active: Mask, defined: Mask) -> Result {
        let index = to.0 as usize;
        let status = &mut self.status[index];
        let settled = status.written_by.max(status.read_by) <= self.retired_groups;
        ensure!(settled, RegisterInFlight, "register {index} is written before the wait for a wgmma that uses it");
        status.defined = status.defined & !active | defined & active;
        status.fences = self.fences;
        blend(&mut self.low[index], lanewise(|lane| values[lane].to_raw() as u32), active);
        if T::WIDE {
            blend(&mut self.high[index], lanewise(|lane| (values[lane].to_raw() >> 32) as u32), active);
        }
        Ok(())
    }

    pub fn fence(&mut self) {
        self.fences += 1;
    }

    #[inline]
    fn check_fenced(&self, Register(index): Register) -> Result {
        let fenced = self.status[index as usize].fences < self.fences;
        ensure!(fenced, MissingFence, "no wgmma.fence lies between the last write to register {index} and this wgmma");
        Ok(())
    }

    /// Hands a fragment of the left operand to `wgmma` group `group`.
    pub fn lend_operand(&mut self, register: Register, group: u32) -> Result<Lanes<u32>> {
        let values = self.read(Source::Register(register), ALL)?;
        self.check_fenced(register)?;
        self.status[register.0 as usize].read_by = group;
        Ok(values)
    }

    /// Hands an accumulator to `wgmma` group `group`, zeroed unless `keep`.
    #[inline]
    pub fn lend_accumulator(&mut self, register: Register, group: u32, keep: bool) -> Result<&mut Lanes<u32>> {
        let index = register.0 as usize;
        self.check_fenced(register)?;
        if keep {
            self.check_defined(register, ALL)?;
        } else {
            self.low[index] = [0; WARP];
        }
        let status = &mut self.status[index];
        ensure!(status.read_by <= self.retired_groups, RegisterInFlight, "register {index} is still a wgmma's operand");
        (status.defined, status.written_by) = (ALL, group);
        Ok(&mut self.low[index])
    }

    /// Takes back what was lent to the first `groups` groups.
    pub fn retire(&mut self, groups: u32) {
        self.retired_groups = self.retired_groups.max(groups);
    }
}

#[inline(always)]
fn blend(old: &mut Lanes<u32>, new: Lanes<u32>, active: Mask) {
    *old =
        if active == ALL { new } else { lanewise(|lane| if contains(active, lane) { new[lane] } else { old[lane] }) };
}
