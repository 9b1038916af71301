//! Keeps a communicator's workers from beginning a collective that its host may take back.

#[derive(Default)]
pub struct Gate {
    /// The highest number that any worker has begun.
    last_begun: u64,
    withdrawn_from: Option<u64>,
}

impl Gate {
    pub fn try_begin(&mut self, number: u64) -> bool {
        let is_open = self.withdrawn_from.is_none_or(|from| number < from);
        if is_open {
            self.last_begun = self.last_begun.max(number);
        }
        is_open
    }

    /// Withdraws the collectives from `number` on, but for those that have begun. Returns the first
    /// that is withdrawn.
    pub fn withdraw(&mut self, number: u64) -> u64 {
        let from = number.max(self.last_begun.saturating_add(1));
        *self.withdrawn_from.insert(self.withdrawn_from.map_or(from, |it| it.min(from)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_worker_has_begun_is_withdrawn() {
        let mut gate = Gate::default();
        assert!(gate.try_begin(5) && gate.try_begin(4));
        assert_eq!(gate.withdraw(8), 8);
        assert_eq!(gate.withdraw(2), 6);
        assert!(gate.try_begin(5), "a slower worker still does its share");
        assert!(!gate.try_begin(6));
        assert_eq!(gate.withdraw(9), 6);
    }
}
