//! Runs a grid: clusters one after another, their warps and copies interleaved at random.

use fastrand::Rng;
use rapt_ptx::device::{DeviceError, Launch};

use crate::cluster::{Cluster, Cta};
use crate::execute::{Executor, Outcome};
use crate::fault::{Fault, fault};
use crate::global::Global;
use crate::lanes::WARP;
use crate::program::Program;
use crate::registers::Registers;
use crate::shared::Shared;
use crate::warp::{Obstacle, Place, Warp};

const REGISTER_FILE: u32 = 65536;

pub fn run_grid(program: &Program, launch: &Launch, global: &mut Global, rng: &mut Rng) -> Result<(), DeviceError> {
    global.start_grid(launch.ctas);
    let warps_per_cta = program.threads as usize / WARP;
    let register_budget = (REGISTER_FILE / program.residents / program.threads / 8 * 8).min(256);
    let mut first_ctas: Vec<u32> = (0..launch.ctas).step_by(launch.cluster as usize).collect();
    rng.shuffle(&mut first_ctas);

    // Each cluster inherits the buffers of the one before.
    let (mut memories, mut register_files) = (Vec::new(), Vec::new());
    for first_cta in first_ctas {
        let memory = |_| memories.pop().unwrap_or_else(|| Shared::new(program.shared_bytes));
        let ctas = (0..launch.cluster).map(memory).map(|shared| Cta::new(shared, warps_per_cta));
        let mut cluster = Cluster::new(ctas.collect());
        let mut warps = Vec::new();
        for (rank, cta) in (first_cta..first_cta + launch.cluster).enumerate() {
            for index in 0..warps_per_cta {
                let registers = register_files.pop().unwrap_or_else(|| Registers::new(program.registers.len()));
                warps.push(Warp::new(Place { cta, rank, index }, registers, register_budget, &mut cluster.agents));
            }
        }
        run_cluster(program, launch, global, &mut cluster, &mut warps, rng)?;
        memories.extend(cluster.ctas.into_iter().map(|cta| cta.shared));
        register_files.extend(warps.into_iter().map(|warp| warp.registers));
    }
    Ok(())
}

fn run_cluster(
    program: &Program,
    launch: &Launch,
    global: &mut Global,
    cluster: &mut Cluster,
    warps: &mut [Warp],
    rng: &mut Rng,
) -> Result<(), DeviceError> {
    // Uneven paces let some warps run far ahead of others, and of the copies.
    let mut pace = || 1 << rng.u32(0..6);
    let (paces, copy_pace): (Vec<u32>, u32) = (warps.iter().map(|_| pace()).collect(), pace());
    let (mut ready, mut blocked): (Vec<usize>, Vec<usize>) = ((0..warps.len()).collect(), Vec::new());

    while !ready.is_empty() || !blocked.is_empty() {
        if !cluster.loads.is_empty() && (ready.is_empty() || rng.u32(0..64) < copy_pace) {
            cluster.land(rng.usize(..cluster.loads.len()));
            ready.append(&mut blocked);
            continue;
        }
        if ready.is_empty() {
            blocked.sort_unstable();
            return Err(deadlock(program, cluster, blocked.iter().map(|&index| &warps[index])));
        }
        let pick = rng.usize(..ready.len());
        if rng.u32(0..32) >= paces[ready[pick]] {
            continue;
        }
        let index = ready.swap_remove(pick);
        let warp = &mut warps[index];
        let steps_before = warp.steps;
        let outcome = Executor { program, launch, global, cluster, warp }.run();
        let outcome = outcome.map_err(|fault| report(program, cluster, warp, &fault))?;
        if warp.steps != steps_before {
            ready.append(&mut blocked);
        }
        match outcome {
            Outcome::Paused => ready.push(index),
            Outcome::Blocked => blocked.push(index),
            Outcome::Exited => {}
        }
    }
    warps
        .iter()
        .try_for_each(|warp| cluster.check_warpgroup(warp).map_err(|fault| report(program, cluster, warp, &fault)))
}

fn report(program: &Program, cluster: &Cluster, warp: &Warp, fault: &Fault) -> DeviceError {
    let lane = fault.lane.map(|lane| format!(" lane {lane}")).unwrap_or_default();
    let mut text =
        format!("{fault}\n  in {}, {}{lane}: {}", program.name, warp.place, program.describe(warp.control.next));
    if let Some(event) = fault.earlier {
        text += &format!(
            "\n  after {}: {}",
            cluster.agents.name(event.agent),
            program.describe(event.instruction as usize)
        );
    }
    DeviceError(text)
}

fn deadlock<'a>(program: &Program, cluster: &Cluster, blocked: impl Iterator<Item = &'a Warp>) -> DeviceError {
    let mut text = fault!(Deadlock, "no warp of {} can go on", program.name).to_string();
    for warp in blocked {
        let cta = &cluster.ctas[warp.place.rank];
        let awaited = match warp.obstacle.expect("a blocked warp has an obstacle") {
            Obstacle::Mbarrier { address, parity } => {
                format!("parity {parity} of the mbarrier at {address:#x}, {}", cta.mbarriers[&address])
            }
            Obstacle::NamedBarrier(id) => {
                let barrier = &cta.named_barriers[id];
                format!("named barrier {id}, which has {} of {} warps", barrier.present(), barrier.quorum)
            }
            Obstacle::Counter { count, least } => format!("a counter to rise from {count} to {least}"),
            Obstacle::ClusterBarrier => "the cluster's barrier".into(),
            Obstacle::Registers(count) => format!("{count} registers a thread, more than other warps have given up"),
        };
        text += &format!("\n  {} at instruction {} waits for {awaited}", warp.place, warp.control.next);
    }
    DeviceError(text)
}
