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

    /// Returns the number from which no collective has begun, or now will.
    pub fn withdraw(&mut self) -> u64 {
        *self.withdrawn_from.get_or_insert(self.last_begun.saturating_add(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_worker_has_begun_is_withdrawn() {
        let mut gate = Gate::default();
        assert!(gate.try_begin(5) && gate.try_begin(4));
        assert_eq!(gate.withdraw(), 6);
        assert!(gate.try_begin(5), "a slower worker still does its share");
        assert!(!gate.try_begin(6));
        assert_eq!(gate.withdraw(), 6);
    }
}
