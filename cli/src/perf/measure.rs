//! The passes over one size. Each figure has a pass of its own, so that none disturbs another.

use std::thread;
use std::time::{Duration, Instant};

use outrigger::{ReduceOp, Result};
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use super::Arguments;
use super::case::Case;
use super::counters::Counters;
use super::team::Team;

pub struct Measured {
    /// The median over the calls of the slowest rank's time.
    pub time: Duration,
    /// The same with the writing of the input and the reading of the result, which pay for what the
    /// call left in another core's cache.
    pub step: Duration,
    /// The mean CPU time of a call, on the rank that used most.
    pub host_cpu: Duration,
    pub counters: Counters,
    pub overlap: Option<Overlap>,
    /// Wrong elements, over all calls and ranks.
    pub wrong: u64,
}

/// A background call: waited for at once, after a sleep, and after a spin. A percentage is by OSU's
/// formula: the share of the pure time that does not show on top of the compute.
#[derive(Serialize)]
pub struct Overlap {
    pub pure_us: f64,
    pub sleeping_us: f64,
    pub sleeping_overlap_percent: f64,
    pub busy_us: f64,
    pub busy_overlap_percent: f64,
}

pub fn measure(case: &mut Case, team: &Team, arguments: &Arguments) -> Result<Measured> {
    let calls = arguments.iterations(case.bytes, team.world.size());
    let mut passes = Passes { case, team, wrong: 0, around_calls: Vec::new() };
    passes.time(calls.div_ceil(5))?;
    let (time, step) = passes.time(calls)?;
    let host_cpu = passes.host_cpu(calls)?;
    let counters = passes.count(calls.div_ceil(5))?;
    let overlap = arguments.overlap.then(|| passes.overlap(calls)).transpose()?;

    let own = (passes.wrong + passes.case.count_disturbed()) as u64;
    let mut wrong = [own];
    team.combine(&mut wrong, ReduceOp::Sum)?;
    // A library that sums wrongly must not hide that here.
    Ok(Measured { time, step, host_cpu, counters, overlap, wrong: wrong[0].max(own) })
}

struct Passes<'a> {
    case: &'a mut Case,
    team: &'a Team,
    wrong: usize,
    /// For each call of the last pass, the time to write its input and read its result.
    around_calls: Vec<Duration>,
}

impl Passes<'_> {
    /// Returns the time of a call, and of a whole step.
    fn time(&mut self, calls: usize) -> Result<(Duration, Duration)> {
        let world = &self.team.world;
        let times = self.repeat(calls, |case| {
            let start = Instant::now();
            case.buffers.run(world)?;
            Ok(start.elapsed())
        })?;
        let steps = times.iter().zip(&self.around_calls).map(|(&call, &around)| call + around);
        let step = self.median_of_slowest(steps)?;
        Ok((self.median_of_slowest(times)?, step))
    }

    /// Reading the CPU clock takes longer than a small call, so its own cost is taken off.
    fn host_cpu(&mut self, calls: usize) -> Result<Duration> {
        let world = &self.team.world;
        let cpu_clock = || read(ClockId::ProcessCPUTime);
        let clock_cost =
            (0..9).map(|_| cpu_clock().abs_diff(cpu_clock())).min().unwrap_or_default();
        let times = self.repeat(calls, |case| {
            let start = cpu_clock();
            case.buffers.run(world)?;
            Ok(cpu_clock().saturating_sub(start + clock_cost))
        })?;
        self.median_of_slowest([times.iter().sum::<Duration>() / calls as u32])
    }

    /// This is a pass of its own, since asking a daemon for its counters wakes other threads.
    fn count(&mut self, calls: usize) -> Result<Counters> {
        let (world, mut counters) = (&self.team.world, Counters::default());
        self.repeat(calls, |case| {
            let before = world.stats();
            case.buffers.run(world)?;
            counters.add_call(&before, &world.stats());
            Ok(Duration::ZERO)
        })?;
        Ok(counters)
    }

    fn overlap(&mut self, calls: usize) -> Result<Overlap> {
        let (pure, _) = self.time_during(calls, || Duration::ZERO)?;
        let mut with = |compute: fn(Duration) -> Duration| {
            let (total, exposed) = self.time_during(calls, || compute(pure))?;
            let percent = (100.0 - 100.0 * exposed.div_duration_f64(pure)).max(0.0);
            Result::<_>::Ok((micros(total), percent))
        };
        let (sleeping_us, sleeping_overlap_percent) = with(sleep)?;
        let (busy_us, busy_overlap_percent) = with(spin)?;
        let pure_us = micros(pure);
        Ok(Overlap {
            pure_us,
            sleeping_us,
            sleeping_overlap_percent,
            busy_us,
            busy_overlap_percent,
        })
    }

    /// Times background calls with `compute` between start and wait. Returns the whole time, and
    /// the part of it beyond what `compute` says that it took.
    fn time_during(
        &mut self,
        calls: usize,
        compute: impl Fn() -> Duration,
    ) -> Result<(Duration, Duration)> {
        let world = &self.team.world;
        let times = self.repeat(calls, |case| {
            let (start, mut computed) = (Instant::now(), Duration::ZERO);
            case.buffers.run_during(world, &mut || computed = compute())?;
            let total = start.elapsed();
            Ok((total, total.saturating_sub(computed)))
        })?;
        let (totals, exposed): (Vec<_>, Vec<_>) = times.into_iter().unzip();
        Ok((self.median_of_slowest(totals)?, self.median_of_slowest(exposed)?))
    }

    /// Makes each call on fresh input, and checks it.
    fn repeat<T>(
        &mut self,
        calls: usize,
        mut call: impl FnMut(&mut Case) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut samples = Vec::with_capacity(calls);
        self.around_calls.clear();
        for _ in 0..calls {
            let start = Instant::now();
            self.case.rewrite();
            let writing = start.elapsed();
            self.team.barrier()?;
            samples.push(call(self.case)?);
            // A rank that checked at once would take a core or memory bandwidth from a slower one.
            self.team.barrier()?;
            let start = Instant::now();
            self.wrong += self.case.count_wrong();
            self.around_calls.push(writing + start.elapsed());
        }
        Ok(samples)
    }

    fn median_of_slowest(&self, times: impl IntoIterator<Item = Duration>) -> Result<Duration> {
        let mut nanos = Vec::from_iter(times.into_iter().map(|time| time.as_nanos() as u64));
        self.team.combine(&mut nanos, ReduceOp::Max)?;
        nanos.sort_unstable();
        Ok(Duration::from_nanos(nanos[nanos.len() / 2]))
    }
}

/// Compute that leaves the core free, as a wait for a GPU does.
fn sleep(length: Duration) -> Duration {
    let start = Instant::now();
    thread::sleep(length);
    start.elapsed()
}

/// Compute that needs the core. It goes by its own CPU time, so time taken from it is not overlap.
fn spin(length: Duration) -> Duration {
    let start = read(ClockId::ThreadCPUTime);
    loop {
        let used = read(ClockId::ThreadCPUTime).saturating_sub(start);
        if used >= length {
            return used;
        }
    }
}

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

pub fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}
