//! Addresses in global and shared memory, and plain access through them.

use crate::ir::{Address, Op, Register, Space, Special};
use crate::record::emit;
use crate::threads::special;
use crate::{Barrier, F32, I32, I64, Reg, Scalar, U32, U64, Value};

fn load<T: Scalar, const N: usize>(space: Space, bytes: usize, base: Register) -> [Reg<T>; N] {
    let values = [(); N].map(|()| Reg::undefined());
    let dst = values.iter().map(|value| value.0).collect();
    emit(Op::Load { space, bytes: bytes as u32, dst, from: Address { base, offset: 0 } });
    values
}

fn store<T: Scalar>(space: Space, bytes: usize, base: Register, values: &[Reg<T>]) {
    let values = values.iter().map(|value| value.source()).collect();
    emit(Op::Store { space, bytes: bytes as u32, to: Address { base, offset: 0 }, values });
}

/// An address in global memory.
#[derive(Clone, Copy)]
pub struct Global(pub U64);

impl Global {
    /// The address `bytes` further on.
    pub fn plus(self, bytes: impl Value<i64>) -> Self {
        let address: I64 = self.0.cast();
        Self((address + bytes).cast())
    }

    /// Reads a `T`.
    pub fn load<T: Scalar>(self) -> Reg<T> {
        self.load_all::<T, 1>()[0]
    }

    /// Reads one, two or four values side by side; the address is aligned to their total size.
    pub fn load_all<T: Scalar, const N: usize>(self) -> [Reg<T>; N] {
        load(Space::Global, size_of::<T>(), self.0.0)
    }

    /// Reads one, two or four bytes, zero-extended.
    pub fn load_bytes(self, bytes: usize) -> U32 {
        load::<u32, 1>(Space::Global, bytes, self.0.0)[0]
    }

    /// Writes a `T`.
    pub fn store<T: Scalar>(self, value: Reg<T>) {
        self.store_all(&[value]);
    }

    /// Writes one, two or four values side by side; the address is aligned to their total size.
    pub fn store_all<T: Scalar>(self, values: &[Reg<T>]) {
        store(Space::Global, size_of::<T>(), self.0.0, values);
    }

    /// Writes the value's low `bytes`.
    pub fn store_bytes(self, bytes: usize, value: U32) {
        store(Space::Global, bytes, self.0.0, &[value]);
    }

    /// Adds to a counter atomically, and returns what it held before.
    pub fn fetch_add(self, value: impl Value<i32>) -> I32 {
        Reg::define(|dst| Op::AtomicAdd { dst, at: self.address(), value: value.source() })
    }

    /// Writes two words, low one first, as one. Of several threads that do so, one wins.
    pub fn store_atomically(self, words: [I32; 2]) {
        let value = U64::join(words.map(Reg::cast));
        emit(Op::AtomicStore { at: self.address(), value: value.0 });
    }

    /// Adds to a 64-bit integer atomically.
    pub fn add_wide(self, value: I64) {
        emit(Op::WideAdd { at: self.address(), value: value.0 });
    }

    /// Adds to a float atomically.
    pub fn add_float(self, value: F32) {
        emit(Op::FloatAdd { at: self.address(), value: value.source() });
    }

    /// Waits until a counter reaches `least`. Later copies see what was stored before it was raised.
    pub fn await_count(self, least: I32) {
        emit(Op::CounterWait { at: self.address(), least: least.source() });
    }

    /// A counter's value. Later copies see what was stored before it was raised that far.
    pub fn read_count(self) -> I32 {
        Reg::define(|dst| Op::CounterRead { dst, at: self.address() })
    }

    /// Adds one to a counter, after the stores that this thread has awaited.
    pub fn raise_count(self) {
        emit(Op::CounterRaise { at: self.address() });
    }

    pub(crate) fn address(self) -> Address {
        Address { base: self.0.0, offset: 0 }
    }
}

/// An address in the CTA's shared memory.
#[derive(Clone, Copy)]
pub struct Shared(pub I32);

impl Shared {
    /// The address `bytes` further on.
    pub fn plus(self, bytes: impl Value<i32>) -> Self {
        Self(self.0 + bytes)
    }

    /// Reads a `T`.
    pub fn load<T: Scalar>(self) -> Reg<T> {
        self.load_all::<T, 1>()[0]
    }

    /// Reads one, two or four values side by side; the address is aligned to their total size.
    pub fn load_all<T: Scalar, const N: usize>(self) -> [Reg<T>; N] {
        load(Space::Shared, size_of::<T>(), self.0.0)
    }

    /// Reads one, two or four bytes, zero-extended.
    pub fn load_bytes(self, bytes: usize) -> U32 {
        load::<u32, 1>(Space::Shared, bytes, self.0.0)[0]
    }

    /// Writes one, two or four values side by side; the address is aligned to their total size.
    pub fn store_all<T: Scalar>(self, values: &[Reg<T>]) {
        store(Space::Shared, size_of::<T>(), self.0.0, values);
    }

    pub(crate) fn address(self) -> Address {
        Address { base: self.0.0, offset: 0 }
    }
}

/// Hands out a CTA's shared memory. Barriers and small buffers share its header, so that tiles need no padding.
#[derive(Default)]
pub struct SharedMemory {
    small_bytes: u32,
    large_bytes: u32,
    /// Each barrier's offset, and the arrivals that complete a phase.
    barriers: Vec<(u32, u32)>,
}

impl SharedMemory {
    /// What barriers and small buffers take.
    pub const HEADER: u32 = 1024;
    /// Large buffers start at a multiple of this, where every swizzle pattern starts.
    pub const ALIGNMENT: u32 = 1024;

    /// Reserves `bytes`: aligned for a tile if there are enough of them to be one, and to 16 bytes otherwise.
    pub fn reserve(&mut self, bytes: u32) -> Shared {
        let offset = if bytes < Self::ALIGNMENT {
            self.reserve_small(bytes)
        } else {
            let offset = self.bytes();
            self.large_bytes += bytes.next_multiple_of(Self::ALIGNMENT);
            offset
        };
        Self::at(offset)
    }

    /// Reserves a barrier for each entry of `arrivals`, eight bytes apart, and returns the first.
    pub fn barriers(&mut self, arrivals: &[u32]) -> Barrier {
        let first = self.reserve_small(8 * arrivals.len() as u32);
        self.barriers.extend((first..).step_by(8).zip(arrivals.iter().copied()));
        Barrier(Self::at(first))
    }

    /// Initialises every barrier. One thread calls it, and all synchronise before using them.
    pub fn initialise_barriers(&self) {
        for &(offset, arrivals) in &self.barriers {
            emit(Op::BarrierInit { at: Self::at(offset).address(), arrivals });
        }
        emit(Op::FenceBarrierInit);
    }

    pub(crate) fn bytes(&self) -> u32 {
        Self::HEADER + self.large_bytes
    }

    fn reserve_small(&mut self, bytes: u32) -> u32 {
        let offset = self.small_bytes;
        self.small_bytes += bytes.next_multiple_of(16);
        assert!(self.small_bytes <= Self::HEADER, "barriers and small buffers outgrew their space");
        offset
    }

    fn at(offset: u32) -> Shared {
        Shared(special(Special::SharedBase)).plus(offset as i32)
    }
}
