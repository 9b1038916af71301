//! Chooses the algorithm for a call, and keeps the plans that were compiled lately.

use alloc::vec::Vec;

use super::Plan;
use super::compile::Compiler;
use crate::Rank;
use crate::call::{Call, Collective};
use crate::engine::check::CheckedCommand;
use crate::engine::{Config, Location};
use crate::link::Geometry;
use crate::reduce::partial_width;
use crate::schedule::{self, Algorithm, Schedule, Shape};

/// Beyond this many plans the oldest is compiled over, which reuses its memory.
const MAX_PLANS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
struct PlanKey {
    collective: Collective,
    /// `None` when a DPU runs the call.
    algorithm: Option<Algorithm>,
    root: Rank,
    in_place: bool,
    is_staged: bool,
    partial_width: u32,
    geometry: Geometry,
}

/// Where a plan is, until one is compiled over.
#[derive(Clone, Copy)]
pub struct PlanId {
    index: usize,
    replaced: usize,
}

#[derive(Default)]
pub struct PlanCache {
    keys: Vec<PlanKey>,
    plans: Vec<Plan>,
    current: usize,
    /// How many plans have been compiled over.
    replaced: usize,
    schedule: Schedule,
    compiler: Compiler,
    /// What was chosen for the latest new kind of call.
    pub choice: Option<(Call, Algorithm)>,
}

impl PlanCache {
    #[inline]
    pub fn current(&self) -> &Plan {
        &self.plans[self.current]
    }

    pub fn current_id(&self) -> PlanId {
        PlanId { index: self.current, replaced: self.replaced }
    }

    /// Selects the plan for a call like the one for which `id` was current.
    #[inline]
    pub fn select_again(
        &mut self,
        id: &mut PlanId,
        checked: &CheckedCommand,
        config: &Config,
    ) -> &Plan {
        if id.replaced != self.replaced {
            self.select(checked, config);
            *id = self.current_id();
        }
        self.current = id.index;
        self.current()
    }

    #[inline]
    pub fn select(&mut self, checked: &CheckedCommand, config: &Config) -> &Plan {
        let call = &checked.call;
        let runs_here = checked.location != Location::Offloaded;
        let algorithm = runs_here.then(|| schedule::select(call, &config.topology, config.tuning));
        let has_partials =
            call.collective.reduces() && !algorithm.is_none_or(Algorithm::is_reproducible);
        let key = PlanKey {
            collective: call.collective,
            algorithm,
            root: call.root,
            in_place: checked.in_place,
            is_staged: checked.location == Location::Staged,
            partial_width: if has_partials { partial_width(call.dtype, call.op) } else { 1 },
            geometry: checked.geometry.unwrap_or(config.geometry),
        };
        if self.keys.get(self.current) != Some(&key) {
            let known = self.keys.iter().position(|known| *known == key);
            self.current = known.unwrap_or_else(|| self.compile(key, call, config));
        }
        self.current()
    }

    #[cold]
    fn compile(&mut self, key: PlanKey, call: &Call, config: &Config) -> usize {
        let index = if self.plans.len() < MAX_PLANS {
            self.keys.push(key);
            self.plans.push(Plan::default());
            self.plans.len() - 1
        } else {
            let oldest = self.replaced % MAX_PLANS;
            self.replaced += 1;
            self.keys[oldest] = key;
            oldest
        };
        let PlanKey { collective, root, in_place, is_staged, partial_width, geometry, .. } = key;
        let (rank, topology, has_wide_partials) =
            (config.rank(), &config.topology, partial_width > 1);
        let shape = Shape { collective, rank, root, in_place, has_wide_partials, topology };
        let nothing = Schedule::default();
        let schedule = key.algorithm.map_or(&nothing, |algorithm| {
            self.choice = Some((*call, algorithm));
            self.schedule.build(algorithm, &shape);
            &self.schedule
        });
        let plan = &mut self.plans[index];
        self.compiler.compile(schedule, &shape, is_staged, partial_width, (config, geometry), plan);
        index
    }
}
