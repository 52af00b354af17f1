//! What a plan checks about addresses before each run.

use std::ops::Range;

use rapt_core::ensure;

use crate::{Addresses, Operand, Operands, Pass, Result, TensorSpec};

/// The memory that one operand takes, relative to its first element.
pub(crate) struct Footprint {
    pub(crate) operand: Operand,
    pub(crate) is_output: bool,
    spec: TensorSpec,
    bytes: Range<isize>,
}

impl Footprint {
    /// Whether the first element was planned at an aligned address.
    pub(crate) fn aligned(&self) -> bool {
        self.spec.aligned()
    }

    pub(crate) fn at(&self, address: u64) -> Range<u64> {
        address.wrapping_add_signed(self.bytes.start as i64)..address.wrapping_add_signed(self.bytes.end as i64)
    }

    fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Whether the two keep to their own parts of some period, as slices of one packed tensor do.
    fn interleaves(&self, other: &Self, addresses: &Addresses) -> bool {
        let distance = i128::from(addresses[other.operand]) - i128::from(addresses[self.operand]);
        self.axes().map(|(_, step)| step.abs()).filter(|&period| period > 0).any(|period| {
            let [own, others] = [self, other].map(|footprint| footprint.reach_modulo(period));
            let gap = (distance + others.start - own.start).rem_euclid(period);
            own.end - own.start <= gap && gap + (others.end - others.start) <= period
        })
    }

    /// The bytes that the elements cover without the axes whose steps are multiples of `period`.
    fn reach_modulo(&self, period: i128) -> Range<i128> {
        let reaches = self.axes().filter(|(_, step)| step % period != 0).map(|(size, step)| (size - 1) * step);
        let element = 0..self.spec.dtype().bytes() as i128;
        reaches.fold(element, |bytes, reach| bytes.start + reach.min(0)..bytes.end + reach.max(0))
    }

    /// Each axis's size, and its step in bytes.
    fn axes(&self) -> impl Iterator<Item = (i128, i128)> {
        let bytes = self.spec.dtype().bytes() as i128;
        let axes = self.spec.shape().iter().zip(self.spec.strides());
        axes.map(move |(&size, &stride)| (size as i128, stride as i128 * bytes))
    }
}

/// The footprints of a plan's operands, worked out once so that a run only compares integers.
pub(crate) struct Guard(Vec<Footprint>);

impl Guard {
    pub(crate) fn new(specs: &Operands<TensorSpec>) -> Self {
        let outputs = Pass::of(specs).outputs();
        let footprint = |(operand, spec): (Operand, &TensorSpec)| Footprint {
            operand,
            is_output: outputs.contains(&operand),
            spec: *spec,
            bytes: spec.byte_range(),
        };
        Self(specs.iter().map(footprint).collect())
    }

    pub(crate) fn footprints(&self) -> &[Footprint] {
        &self.0
    }

    /// Checks that the addresses are those of the plan's operands, suit their types, and keep outputs apart.
    pub(crate) fn check(&self, addresses: &Addresses) -> Result<()> {
        for footprint in &self.0 {
            ensure!(
                addresses.get(footprint.operand).is_some(),
                "{} is in the plan, but was not given",
                footprint.operand
            );
        }
        ensure!(
            addresses.iter().count() == self.0.len(),
            "operands were given that the plan does not have; it takes only {}",
            self.0.iter().map(|footprint| footprint.operand.name()).collect::<Vec<_>>().join(", ")
        );
        for Footprint { operand, spec, .. } in self.occupied() {
            let dtype = spec.dtype();
            let (address, bytes) = (addresses[*operand], dtype.bytes() as u64);
            ensure!(
                address != 0 && address & (bytes - 1) == 0,
                "{operand} is at address {address:#x}, but {dtype} needs a non-zero multiple of {bytes}"
            );
        }
        for output in self.occupied().filter(|footprint| footprint.is_output) {
            let written = output.at(addresses[output.operand]);
            for other in self.occupied().filter(|other| other.operand != output.operand) {
                let used = other.at(addresses[other.operand]);
                ensure!(
                    written.end <= used.start
                        || used.end <= written.start
                        || (other.is_output && output.interleaves(other, addresses)),
                    "{} overlaps {}; an output needs a range of addresses to itself",
                    output.operand,
                    other.operand
                );
            }
        }
        Ok(())
    }

    /// Checks that what was planned as aligned still is. The addresses have passed [`Guard::check`].
    pub(crate) fn check_alignment(&self, addresses: &Addresses) -> Result<()> {
        for &Footprint { operand, .. } in self.occupied().filter(|footprint| footprint.aligned()) {
            let (address, alignment) = (addresses[operand], TensorSpec::ALIGNMENT);
            ensure!(
                address.is_multiple_of(alignment),
                "{operand} is at address {address:#x}, but was planned at a multiple of {alignment}; plan again"
            );
        }
        Ok(())
    }

    fn occupied(&self) -> impl Iterator<Item = &Footprint> {
        self.0.iter().filter(|footprint| !footprint.is_empty())
    }
}
