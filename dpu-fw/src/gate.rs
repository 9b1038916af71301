//! Keeps a communicator's workers from going on with a collective that its host may take back.
//!
//! A collective takes three steps: the first vote, the second vote and the run. Each worker asks here
//! before a step. A withdrawal names a step, and spares every collective up to the last that some worker
//! has taken that far. The workers share one gate, so none begins what another has given up.

use outrigger_core::offload::Step;

#[derive(Default)]
pub struct Gate {
    /// For each step, the last collective in which some worker has come at least that far.
    reached: [u64; 3],
    withdrawn_from: Option<u64>,
}

impl Gate {
    pub fn try_step(&mut self, step: Step, number: u64) -> bool {
        let is_open = self.withdrawn_from.is_none_or(|from| number < from);
        if is_open {
            self.reached[..=step as usize].iter_mut().for_each(|last| *last = number.max(*last));
        }
        is_open
    }

    /// Withdraws the collectives from `number` on, but none up to the last that has taken `step`.
    /// Returns the first that is withdrawn, unless it already was.
    pub fn withdraw(&mut self, number: u64, step: Step) -> Option<u64> {
        let from = number.max(self.reached[step as usize].saturating_add(1));
        self.withdrawn_from.is_none_or(|old| from < old).then(|| *self.withdrawn_from.insert(from))
    }

    /// Whether something is withdrawn, including the `current` collective if there is one.
    pub fn has_withdrawn(&self, current: Option<u64>) -> bool {
        self.withdrawn_from.is_some_and(|from| current.is_none_or(|number| number >= from))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_keeps_each_collective_that_has_come_too_far_on_any_worker() {
        let mut gate = Gate::default();
        assert!(gate.try_step(Step::Run, 3) && gate.try_step(Step::SecondVote, 5));
        assert!(gate.try_step(Step::FirstVote, 7));
        assert_eq!(gate.withdraw(0, Step::FirstVote), Some(8));
        assert!(gate.try_step(Step::FirstVote, 4), "a slower worker still does its share");
        assert_eq!(gate.withdraw(0, Step::SecondVote), Some(6));
        assert!(!gate.try_step(Step::SecondVote, 7), "other daemons would begin on this vote");
        assert!(gate.try_step(Step::Run, 5), "other daemons may have begun");
        assert_eq!(gate.withdraw(2, Step::Run), None);
        assert!(gate.has_withdrawn(Some(6)) && !gate.has_withdrawn(Some(5)));
    }
}
