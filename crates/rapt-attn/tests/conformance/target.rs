//! Runs cases on a back end and judges the results.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, RwLock};
use std::{env, thread};

use rapt_attn::{Accuracy, Architecture, DType, Device, Operand, Operands, Plan};
use rapt_cuda::Family;

use crate::buffer::Buffer;
use crate::case::Case;
use crate::data::Data;

/// Held for writing by a test that counts the kernels of the one shared GPU.
pub static PLANNING: RwLock<()> = RwLock::new(());

/// The LSE's relative error, for scores of unit spread: some dozens of float32 roundings.
const LSE_TOLERANCE: f64 = 4e-6;

/// Each size of shared memory, the smallest first.
const WITHOUT_WGMMA: [Architecture; 4] =
    [Architecture::SM_86, Architecture::SM_80, Architecture::SM_120, Architecture::SM_100];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Cpu,
    Simulator,
    /// The simulator as a GPU without `wgmma`; each case's seed picks which.
    Ampere,
    Gpu,
}

/// One case under test. Failed checks panic, and [`Target::each`] reports them with the case.
pub struct Trial {
    pub case: Case,
    pub data: Data,
    device: Device,
    plan: Option<Plan>,
}

impl Target {
    pub fn device(self, seed: u64) -> Device {
        match self {
            Self::Cpu => Device::cpu(),
            Self::Simulator => Device::simulator_of(
                seed,
                env::var("RAPT_ARCH").map_or(Architecture::SM_90, |name| name.parse().unwrap()),
            ),
            Self::Ampere => Device::simulator_of(seed, WITHOUT_WGMMA[seed as usize % WITHOUT_WGMMA.len()]),
            Self::Gpu => Device::cuda(0).unwrap_or_else(|error| panic!("{error}")),
        }
    }

    /// Whether it runs Hopper's kernels, which `RAPT_ARCH` may keep a real GPU from.
    pub fn is_hopper(self) -> bool {
        self.device(0).gpu().is_some_and(|gpu| Family::of(gpu.device().properties()) == Ok(Family::Hopper))
    }

    pub fn dtypes(self) -> &'static [DType] {
        if self == Self::Cpu { &[DType::BF16, DType::F16, DType::F32] } else { &[DType::BF16, DType::F16] }
    }

    /// Holds every case to the accuracy rule.
    pub fn verify(self, cases: impl IntoIterator<Item = Case>) {
        self.each(cases, |trial| {
            trial.verify();
        });
    }

    /// Holds both passes of every case to the accuracy rule.
    pub fn verify_training(self, cases: impl IntoIterator<Item = Case>) {
        self.each(cases, |trial| {
            trial.verify_training();
        });
    }

    /// Tests all cases, in parallel, and then fails with a list of those that panicked.
    pub fn each(self, cases: impl IntoIterator<Item = Case>, test: impl Fn(&mut Trial) + Sync) {
        let only = setting("RAPT_ONLY");
        let cases: Vec<_> = cases.into_iter().filter(|case| only.is_none_or(|seed| seed == case.seed)).collect();
        let (shard, shards) = (setting("RAPT_SHARD").unwrap_or(0) as usize, setting("RAPT_SHARDS").map(|n| n as usize));
        let [first, end] = [shard, shard + 1].map(|index| index * cases.len() / shards.unwrap_or(1));
        let (cases, threads) =
            (&cases[first..end], shards.map_or_else(|| thread::available_parallelism().map_or(1, usize::from), |_| 1));
        let (next, failures) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            while let Some(case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                let mut trial = Trial::new(self, case);
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| test(&mut trial))) {
                    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                    let failure = format!("{}\n  {:?}\n  {case:?}", text.unwrap_or_default(), trial.plan);
                    failures.lock().unwrap().push(failure);
                }
            }
        };
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(work);
            }
        });
        let failures = failures.into_inner().unwrap();
        assert!(
            failures.is_empty(),
            "{} of {} cases failed:\n\n{}",
            failures.len(),
            cases.len(),
            failures.join("\n\n")
        );
    }
}

impl Trial {
    pub fn new(target: Target, case: &Case) -> Self {
        Self { case: case.clone(), data: Data::new(case), device: target.device(case.seed), plan: None }
    }

    /// The plan, which is made on first use.
    pub fn plan(&mut self) -> rapt_attn::Result<(&Plan, &mut Data)> {
        let plan = self.plan.take().map(Ok).unwrap_or_else(|| {
            let _shared = PLANNING.read();
            self.case.attention().plan(&self.device, &self.data.tensors())
        })?;
        Ok((self.plan.insert(plan), &mut self.data))
    }

    pub fn run(&mut self) {
        self.plan().and_then(|(plan, data)| plan.run(&mut data.tensors())).unwrap_or_else(|error| panic!("{error}"));
        self.assert_gaps_are_intact();
    }

    /// Runs, and holds the result to the accuracy rule.
    pub fn verify(&mut self) -> Accuracy {
        self.run();
        let accuracy = self.plan().and_then(|(plan, data)| plan.check(&data.tensors())).unwrap();
        let Data { out, queries, .. } = &self.data;
        assert_eq!(accuracy.undefined, 0, "the case has no finite answer");
        assert!(accuracy.passes(), "out{:?} is {}: {accuracy}", accuracy.worst, out.get(accuracy.worst));
        assert!(accuracy.lse_error <= self.lse_tolerance(), "the LSE's relative error is {:.2e}", accuracy.lse_error);
        for index @ [entry, _, slot, _] in out.indices() {
            assert!(queries.is_occupied(entry, slot) || out.get(index) == 0.0, "out{index:?} is padding, but not zero");
        }
        accuracy
    }

    /// Runs the backward pass, on what the forward pass left.
    pub fn run_backward(&mut self) -> Plan {
        let tensors = &mut self.data.backward_tensors();
        let plan = {
            let _shared = PLANNING.read();
            self.case.attention().plan(&self.device, tensors)
        };
        let plan = plan.and_then(|plan| plan.run(tensors).map(|()| plan)).unwrap_or_else(|error| panic!("{error}"));
        assert!(self.data.gradients.values().all(Buffer::gaps_are_intact), "memory around a gradient was written");
        plan
    }

    /// Runs both passes, and holds the output and the gradients to the accuracy rule.
    pub fn verify_training(&mut self) -> Operands<Accuracy> {
        self.verify();
        let plan = self.run_backward();
        let accuracies = plan.check_gradients(&self.data.backward_tensors()).unwrap();
        assert_eq!(accuracies.iter().count(), self.data.gradients.len());
        for (operand, accuracy) in accuracies.iter() {
            let (gradient, worst) = (&self.data.gradients[&operand], accuracy.worst);
            assert_eq!(accuracy.undefined, 0, "{operand} has no finite answer");
            assert!(accuracy.passes(), "{operand}{worst:?} is {}: {accuracy}, with {plan}", gradient.get(worst));
            let side = if operand == Operand::DQ { &self.data.queries } else { &self.data.keys };
            for index @ [entry, _, slot, _] in
                gradient.indices().filter(|_| matches!(operand, Operand::DQ | Operand::DK | Operand::DV))
            {
                let is_sound = gradient.get(index) == 0.0 || side.is_occupied(entry, slot);
                assert!(is_sound, "{operand}{index:?} is padding, but not zero");
            }
        }
        accuracies
    }

    /// Verifies the plans that the cost model passed over, as well as the one it chose.
    pub fn verify_every_tile_class(&mut self) {
        let (plan, _) = self.plan().unwrap();
        let plans = {
            let _shared = PLANNING.read();
            plan.alternatives().unwrap()
        };
        assert!(!plans.is_empty(), "the planner has no tile classes");
        for plan in plans {
            (self.plan, self.data) = (Some(plan), Data::new(&self.case));
            self.verify();
        }
    }

    /// The tile classes that the GPU's planner chose among.
    pub fn tilings(&mut self) -> Vec<rapt_cuda::Tiling> {
        let (plan, _) = self.plan().unwrap();
        rapt_cuda::tilings_on(plan.device().gpu().unwrap().device().properties(), plan.problem()).unwrap()
    }

    /// Goes on with this tiling, and fresh data.
    pub fn retile(&mut self, tiling: rapt_cuda::Tiling) {
        self.replan(|plan| plan.with_tiling(tiling));
    }

    pub fn replan(&mut self, change: impl FnOnce(&Plan) -> rapt_attn::Result<Plan>) {
        let (plan, _) = self.plan().unwrap();
        let _shared = PLANNING.read();
        (self.plan, self.data) = (Some(change(plan).unwrap()), Data::new(&self.case));
    }

    /// A score's rounding error follows the size of its terms, even where they cancel.
    pub fn lse_tolerance(&self) -> f64 {
        LSE_TOLERANCE * (1.0 + self.case.score_spread())
    }

    pub fn assert_gaps_are_intact(&self) {
        assert!(self.data.outputs().all(|output| output.gaps_are_intact()), "memory around an output was written");
    }

    /// Runs again after `change`, which must leave the bits of the rows that `is_kept` picks by batch entry and slot.
    pub fn assert_rows_survive(&mut self, change: impl Fn(&mut Data), is_kept: impl Fn(&Data, usize, usize) -> bool) {
        self.data = Data::new(&self.case);
        self.run();
        let before = self.data.clone();
        self.data = Data::new(&self.case);
        change(&mut self.data);
        self.run();
        for (name, (old, new)) in ["out", "lse"].into_iter().zip(before.outputs().zip(self.data.outputs())) {
            for index in old.indices().filter(|&[entry, _, slot, _]| is_kept(&before, entry, slot)) {
                let (was, is) = (old.get(index), new.get(index));
                assert!(
                    !was.is_nan() && old.element(index) == new.element(index),
                    "{name}{index:?} went from {was} to {is}"
                );
            }
        }
    }
}

/// A number from the environment.
pub fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}
