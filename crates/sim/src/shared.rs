//! A CTA's shared memory, with the accesses that a later one could race with.

use std::ops::Range;

use rapt_ptx::device::Swizzle;

use crate::clock::{Clock, Event};
use crate::fault::{Fault, Result, ensure, fault};

/// The first kibibyte belongs to the system.
pub const BASE: u32 = 1024;
/// The unit that swizzles move, and the widest access of one thread.
pub const CHUNK: u32 = 16;

/// Where the byte that would be at `address` lies in a swizzled tile.
#[inline]
pub fn swizzled(address: u32, swizzle: Swizzle) -> u32 {
    address ^ (address >> 3 & (swizzle as u32 - CHUNK))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Read,
    Write,
    /// By `wgmma` or TMA, which expect this layout, or plain bytes.
    AsyncRead(Option<Swizzle>),
    AsyncWrite(Option<Swizzle>),
    BarrierInit,
}

impl Use {
    #[inline]
    fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::AsyncRead(_))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::AsyncRead(_) => "asynchronous read",
            Self::AsyncWrite(_) => "asynchronous write",
            Self::BarrierInit => "mbarrier initialisation",
        }
    }
}

/// Who touches memory, how, and knowing what.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub how: Use,
    pub event: Event,
    pub clock: &'a Clock,
}

#[derive(Clone, Copy)]
struct Record {
    how: Use,
    event: Event,
    /// One bit for each byte of the chunk.
    bytes: u16,
}

impl Access<'_> {
    /// Checks this access against an earlier one of the same bytes, where either is a write.
    #[inline(always)]
    fn check_after(&self, earlier: &Record, address: u32) -> Result {
        let name = self.how.name();
        let fault: Box<Fault> = match (earlier.how, self.how) {
            (Use::BarrierInit, how) if how != Use::BarrierInit => {
                fault!(Invalid, "this {name} of shared address {address:#x} overlaps an mbarrier")
            }
            (how, _) if !self.clock.has_seen(earlier.event) => {
                fault!(
                    Race,
                    "nothing orders this {name} of shared address {address:#x} after an earlier {}",
                    how.name()
                )
            }
            (Use::Write, Use::AsyncRead(_)) if !self.clock.has_fenced(earlier.event) => {
                fault!(MissingFence, "no proxy fence follows the write to shared address {address:#x}")
            }
            (Use::AsyncWrite(Some(written)), Use::AsyncRead(Some(read))) if read != written => {
                fault!(
                    WrongSwizzle,
                    "shared address {address:#x} was written with {written:?} and is read with {read:?}"
                )
            }
            _ => return Ok(()),
        };
        Err(fault.after(earlier.event))
    }
}

pub struct Shared {
    bytes: Vec<u8>,
    /// For each chunk, the last write of each byte and each agent's last read since.
    history: Vec<Vec<Record>>,
}

impl Shared {
    pub fn new(bytes: u32) -> Self {
        Self { bytes: vec![0; bytes as usize], history: vec![Vec::new(); bytes.div_ceil(CHUNK) as usize] }
    }

    /// Makes every byte undefined.
    pub fn clear(&mut self) {
        self.history.iter_mut().for_each(Vec::clear);
    }

    /// Checks and records an access that stays within one chunk, and returns its bytes.
    #[inline(always)]
    pub fn touch(&mut self, address: u32, count: u32, access: &Access) -> Result<&mut [u8]> {
        let (start, size) = (address.wrapping_sub(BASE) as usize, self.bytes.len());
        let Some(data) = self.bytes.get_mut(start..start + count as usize) else {
            let end = BASE as usize + size;
            return Err(fault!(
                OutOfBounds,
                "{count} bytes at shared address {address:#x}, outside {BASE:#x}..{end:#x}"
            ));
        };
        let bytes = (((1u32 << count) - 1) << (address % CHUNK)) as u16;
        let history = &mut self.history[start / CHUNK as usize];
        let writes = access.how.writes();
        let (mut written, mut superseded) = (0, false);
        for earlier in history.iter_mut().filter(|earlier| earlier.bytes & bytes != 0) {
            if writes || earlier.how.writes() {
                access.check_after(earlier, address)?;
                written |= earlier.bytes;
            }
            if writes || (!earlier.how.writes() && earlier.event.agent == access.event.agent) {
                earlier.bytes &= !bytes;
                superseded = true;
            }
        }
        ensure!(writes || bytes & !written == 0, Uninitialised, "shared address {address:#x} was never written");
        if superseded {
            history.retain(|earlier| earlier.bytes != 0);
        }
        history.push(Record { how: access.how, event: access.event, bytes });
        Ok(data)
    }

    /// Gives an asynchronous write its time, which is unknown until it lands.
    pub fn date_write(&mut self, addresses: Range<u32>, time: u32) {
        let chunks = ((addresses.start - BASE) / CHUNK) as usize..(addresses.end - BASE).div_ceil(CHUNK) as usize;
        let first_byte = 1 << (addresses.start % CHUNK);
        let records = self.history[chunks].iter_mut().flatten();
        records.filter(|record| record.bytes & first_byte != 0).for_each(|record| record.event.time = time);
    }
}
