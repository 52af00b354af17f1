//! What a plan checks about tensors and addresses before each run.
//!
//! A call's tensors come in groups: one for attention and for an append, and for a merge the whole and each part.

use std::ops::Range;

use rapt_core::{MergeProblem, ensure};

use crate::{Addresses, Error, Operand, Operands, Result, TensorSpec};

/// The memory that one operand takes, relative to its first element.
pub(crate) struct Footprint {
    pub(crate) group: usize,
    pub(crate) operand: Operand,
    pub(crate) is_output: bool,
    pub(crate) spec: TensorSpec,
    bytes: Range<isize>,
}

impl Footprint {
    /// The address of its first element, in a call that has passed [`Guard::check`].
    pub(crate) fn first(&self, addresses: &[Addresses]) -> u64 {
        addresses[self.group][self.operand]
    }

    pub(crate) fn range(&self, addresses: &[Addresses]) -> Range<u64> {
        let first = self.first(addresses);
        first.wrapping_add_signed(self.bytes.start as i64)..first.wrapping_add_signed(self.bytes.end as i64)
    }

    #[inline]
    pub(crate) fn meets(&self, others: &Range<u64>, addresses: &[Addresses]) -> bool {
        let own = self.range(addresses);
        own.start < others.end && others.start < own.end
    }

    /// Whether it starts with `owner` and lies within it, so that a copy of that is a copy of both.
    pub(crate) fn is_view_of(&self, owner: &Self, addresses: &[Addresses]) -> bool {
        let is_inside = owner.bytes.start <= self.bytes.start && self.bytes.end <= owner.bytes.end;
        self.first(addresses) == owner.first(addresses) && is_inside && (owner.spec.aligned() || !self.spec.aligned())
    }

    fn name(&self) -> String {
        MergeProblem::name(self.group, self.operand)
    }

    /// Whether the two keep to their own parts of some period, as slices of one packed tensor do.
    fn interleaves(&self, other: &Self, addresses: &[Addresses]) -> bool {
        let distance = i128::from(other.first(addresses)) - i128::from(self.first(addresses));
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
pub(crate) struct Guard {
    specs: Vec<Operands<TensorSpec>>,
    /// Those of the operands that have elements.
    footprints: Vec<Footprint>,
    /// Which operands each group has.
    members: Vec<u64>,
    /// Each output, and the input that it may be the same tensor as.
    in_place: &'static [(Operand, Operand)],
}

impl Guard {
    /// `outputs` gives those of a group.
    pub(crate) fn new(
        specs: &[Operands<TensorSpec>],
        outputs: impl Fn(usize) -> &'static [Operand],
        in_place: &'static [(Operand, Operand)],
    ) -> Self {
        let mut footprints = Vec::new();
        for (group, specs) in specs.iter().enumerate() {
            for (operand, &spec) in specs.iter().filter(|(_, spec)| spec.elements() > 0) {
                let is_output = outputs(group).contains(&operand);
                footprints.push(Footprint { group, operand, is_output, spec, bytes: spec.byte_range() });
            }
        }
        Self { specs: specs.to_vec(), footprints, members: specs.iter().map(members).collect(), in_place }
    }

    pub(crate) fn footprints(&self) -> &[Footprint] {
        &self.footprints
    }

    /// Checks that host tensors are those that were planned for, however they are aligned.
    pub(crate) fn check_specs(&self, given: &[Operands<TensorSpec>]) -> Result<()> {
        self.check_groups(given.len())?;
        for (group, specs) in given.iter().zip(&self.specs).enumerate() {
            for operand in Operand::ALL {
                let [given, planned] = [specs.0, specs.1].map(|specs| specs.get(operand).map(|spec| spec.unaligned()));
                let describe = |spec: Option<TensorSpec>| spec.map_or("absent".to_owned(), |spec| spec.to_string());
                ensure!(
                    given == planned,
                    "{} is {}, but in the plan it is {}",
                    MergeProblem::name(group, operand),
                    describe(given),
                    describe(planned)
                );
            }
        }
        Ok(())
    }

    /// Checks that the addresses are those of the plan's operands, suit their types, and keep outputs apart.
    pub(crate) fn check(&self, addresses: &[Addresses]) -> Result<()> {
        self.check_groups(addresses.len())?;
        for (group, (given, &planned)) in addresses.iter().zip(&self.members).enumerate() {
            if members(given) != planned {
                return self.refuse_operands(group, given);
            }
        }
        for footprint in &self.footprints {
            let (address, dtype) = (footprint.first(addresses), footprint.spec.dtype());
            let bytes = dtype.bytes() as u64;
            ensure!(
                address != 0 && address & (bytes - 1) == 0,
                "{} is at address {address:#x}, but {dtype} needs a non-zero multiple of {bytes}",
                footprint.name()
            );
        }
        for output in self.footprints.iter().filter(|footprint| footprint.is_output) {
            let range = output.range(addresses);
            for other in
                self.footprints.iter().filter(|&other| !std::ptr::eq(output, other) && other.meets(&range, addresses))
            {
                ensure!(
                    self.replaces(output, other, addresses) || output.interleaves(other, addresses),
                    "{} overlaps {}; an output needs a range of addresses to itself",
                    output.name(),
                    other.name()
                );
            }
        }
        Ok(())
    }

    /// Checks that what was planned as aligned still is. The addresses have passed [`Guard::check`].
    pub(crate) fn check_alignment(&self, addresses: &[Addresses]) -> Result<()> {
        for footprint in self.footprints.iter().filter(|footprint| footprint.spec.aligned()) {
            let (address, alignment) = (footprint.first(addresses), TensorSpec::ALIGNMENT);
            ensure!(
                address.is_multiple_of(alignment),
                "{} is at address {address:#x}, but was planned at a multiple of {alignment}; plan again",
                footprint.name()
            );
        }
        Ok(())
    }

    fn replaces(&self, output: &Footprint, input: &Footprint, addresses: &[Addresses]) -> bool {
        self.in_place.contains(&(output.operand, input.operand))
            && output.first(addresses) == input.first(addresses)
            && output.spec.unaligned() == input.spec.unaligned()
    }

    fn check_groups(&self, given: usize) -> Result<()> {
        let parts = self.specs.len() - 1;
        ensure!(
            given == parts + 1,
            "{given} groups of tensors were given, but the plan has the whole and {parts} parts"
        );
        Ok(())
    }

    #[cold]
    fn refuse_operands(&self, group: usize, given: &Addresses) -> Result<()> {
        let planned = || self.specs[group].iter().map(|(operand, _)| operand);
        for operand in planned() {
            ensure!(
                given.get(operand).is_some(),
                "{} is in the plan, but was not given",
                MergeProblem::name(group, operand)
            );
        }
        let names: Vec<_> = planned().map(|operand| MergeProblem::name(group, operand)).collect();
        Err(Error::Invalid(format!(
            "operands were given that the plan does not have; it takes only {}",
            names.join(", ")
        )))
    }
}

/// A bit for each operand that is present.
fn members<T>(operands: &Operands<T>) -> u64 {
    Operand::ALL.into_iter().fold(0, |bits, operand| bits << 1 | u64::from(operands.get(operand).is_some()))
}
