//! Global memory: allocations far apart, with the last writer of every byte.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::fault::{Result, ensure, fault};

const PAGE: usize = 4096;
const FIRST_ADDRESS: u64 = 0x7000_0000_0000;
const GAP: u64 = 1 << 24;
const MAX_ALLOCATION: usize = 80 << 30;
/// What the host sees in bytes that nobody wrote: a NaN in every float format.
const UNWRITTEN: u8 = 0xFF;

/// CTAs are numbered on from one launch to the next, so that earlier launches' writes need no clearing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Writer(u32);

impl Writer {
    const NOBODY: Self = Self(0);
    /// The host or an atomic, which race with nothing.
    pub const ORDERED: Self = Self(1);
}

struct Page {
    bytes: [u8; PAGE],
    writers: [Writer; PAGE],
}

/// Pages appear when written, so that a test of 64-bit offsets can afford a huge tensor.
struct Allocation {
    bytes: usize,
    pages: Vec<Option<Box<Page>>>,
}

pub struct Global {
    allocations: BTreeMap<u64, Allocation>,
    next_address: u64,
    grid: Range<u32>,
}

impl Global {
    pub fn new() -> Self {
        let first_cta = Writer::ORDERED.0 + 1;
        Self { allocations: BTreeMap::new(), next_address: FIRST_ADDRESS, grid: first_cta..first_cta }
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let possible = (1..=MAX_ALLOCATION).contains(&bytes);
        ensure!(possible, Invalid, "an allocation of {bytes} bytes; the range is 1 to {MAX_ALLOCATION}");
        let address = self.next_address;
        self.next_address += (bytes as u64).next_multiple_of(256) + GAP;
        let pages = std::iter::repeat_with(|| None).take(bytes.div_ceil(PAGE)).collect();
        self.allocations.insert(address, Allocation { bytes, pages });
        Ok(address)
    }

    pub fn free(&mut self, address: u64) {
        self.allocations.remove(&address);
    }

    pub fn start_grid(&mut self, ctas: u32) {
        self.grid = self.grid.end..self.grid.end + ctas;
    }

    pub fn writer(&self, cta: u32) -> Writer {
        Writer(self.grid.start + cta)
    }

    /// Visits each page of an access, with the bytes touched in the page and their place in the access.
    fn visit(
        &mut self,
        address: u64,
        bytes: usize,
        mut visit: impl FnMut(&mut Option<Box<Page>>, Range<usize>, Range<usize>) -> Result,
    ) -> Result {
        let Some((base, allocation)) = self.allocations.range_mut(..=address).next_back() else {
            return Err(fault!(OutOfBounds, "global address {address:#x} is below every allocation"));
        };
        let (start, size) = ((address - base) as usize, allocation.bytes);
        ensure!(
            start.saturating_add(bytes) <= size,
            OutOfBounds,
            "{bytes} bytes at global address {address:#x}, which is {start} bytes into an allocation of {size}"
        );
        let mut done = 0;
        while done < bytes {
            let (page, offset) = ((start + done) / PAGE, (start + done) % PAGE);
            let count = (bytes - done).min(PAGE - offset);
            visit(&mut allocation.pages[page], offset..offset + count, done..done + count)?;
            done += count;
        }
        Ok(())
    }

    pub fn read(&mut self, address: u64, into: &mut [u8]) -> Result {
        self.visit(address, into.len(), |page, within, part| match page {
            Some(page) if !page.writers[within.clone()].contains(&Writer::NOBODY) => {
                into[part].copy_from_slice(&page.bytes[within]);
                Ok(())
            }
            _ => Err(fault!(Uninitialised, "not all {} bytes at global address {address:#x} were written", into.len())),
        })
    }

    /// As `read`, but the host may copy the holes in a strided tensor.
    pub fn download(&mut self, address: u64, into: &mut [u8]) -> Result {
        self.visit(address, into.len(), |page, within, part| {
            match page {
                Some(page) => into[part].copy_from_slice(&page.bytes[within]),
                None => into[part].fill(UNWRITTEN),
            }
            Ok(())
        })
    }

    pub fn write(&mut self, address: u64, from: &[u8], writer: Writer) -> Result {
        let first = self.writer(0);
        self.visit(address, from.len(), |page, within, part| {
            let page =
                page.get_or_insert_with(|| Box::new(Page { bytes: [UNWRITTEN; _], writers: [Writer::NOBODY; _] }));
            let writers = &mut page.writers[within.clone()];
            if writer != Writer::ORDERED
                && let Some(rival) = writers.iter().find(|&&other| other >= first && other != writer)
            {
                return Err(fault!(Race, "CTA {} also wrote at global address {address:#x}", rival.0 - first.0));
            }
            writers.fill(writer);
            page.bytes[within].copy_from_slice(&from[part]);
            Ok(())
        })
    }
}
