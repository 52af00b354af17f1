//! The threads that share a call's work with the caller.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use rapt_core::{Error, Result};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::grid::Scratch;

const MAX_THREADS: usize = 1024;
/// The multiply-adds that make waking another thread worth its cost.
const WORK_PER_THREAD: usize = 1 << 22;
/// The tasks that each thread should get, for the last ones to even out the load.
const TASKS_PER_THREAD: usize = 4;

thread_local! {
    static SCRATCH: Cell<Scratch> = Cell::default();
}

/// Zero until it is set or first asked for.
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// The most threads that a call uses, the caller's included.
pub fn threads() -> usize {
    match THREADS.load(Ordering::Relaxed) {
        0 => {
            let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
            THREADS.compare_exchange(0, cores, Ordering::Relaxed, Ordering::Relaxed).err().unwrap_or(cores)
        }
        threads => threads,
    }
}

/// Sets the most threads that later calls use, up to 1024. Zero restores the default, one for each core.
pub fn set_threads(threads: usize) {
    THREADS.store(threads.min(MAX_THREADS), Ordering::Relaxed);
}

/// How many threads suit this many multiply-adds, and how many tasks those threads would like.
pub(crate) fn workers_and_tasks(work: usize) -> (usize, usize) {
    let workers = (work / WORK_PER_THREAD).clamp(1, threads());
    (workers, if workers == 1 { 1 } else { workers * TASKS_PER_THREAD })
}

/// Does each of `tasks` once. Up to `workers` threads claim them in order.
pub(crate) fn for_each(workers: usize, tasks: usize, work: &(dyn Fn(usize, &mut Scratch) + Sync)) -> Result<()> {
    let next_task = AtomicUsize::new(0);
    run(workers.min(tasks), &|| {
        let mut scratch = SCRATCH.take();
        while let task = next_task.fetch_add(1, Ordering::Relaxed)
            && task < tasks
        {
            work(task, &mut scratch);
        }
        SCRATCH.set(scratch);
    })
}

/// Runs `work` on `workers` threads at once, of which the caller's is one.
fn run(workers: usize, work: &(dyn Fn() + Sync)) -> Result<()> {
    if workers <= 1 {
        work();
        return Ok(());
    }
    Helpers::of_this_process().pool(threads().max(workers) - 1)?.in_place_scope(|scope| {
        (1..workers).for_each(|_| scope.spawn(|_| work()));
        work();
    });
    Ok(())
}

/// One process's pool. A forked child has none of its parent's threads, and may find this lock held, so it abandons
/// the whole thing and starts again.
struct Helpers {
    process: u32,
    pool: Mutex<Option<Arc<ThreadPool>>>,
}

impl Helpers {
    fn of_this_process() -> &'static Self {
        static CURRENT: AtomicPtr<Helpers> = AtomicPtr::new(std::ptr::null_mut());
        let process = std::process::id();
        loop {
            let current = CURRENT.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some(helpers) = unsafe { current.as_ref() }.filter(|helpers| helpers.process == process) {
                return helpers;
            }
            let fresh = Box::leak(Box::new(Self { process, pool: Mutex::default() }));
            // If another thread gets there first, the next turn finds its helpers.
            _ = CURRENT.compare_exchange(current, fresh, Ordering::Release, Ordering::Relaxed);
        }
    }

    fn pool(&self, size: usize) -> Result<Arc<ThreadPool>> {
        let mut slot = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pool) = slot.as_ref().filter(|pool| pool.current_num_threads() == size) {
            return Ok(pool.clone());
        }
        let pool = ThreadPoolBuilder::new().num_threads(size).thread_name(|index| format!("rapt-{index}")).build();
        let pool = pool.map_err(|error| Error::Device(format!("could not start {size} CPU threads: {error}")))?;
        Ok(slot.insert(Arc::new(pool)).clone())
    }
}
