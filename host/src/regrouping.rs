//! Communicators that replace another: of its survivors, or of its ranks and some new processes.

use std::sync::Arc;
use std::time::Duration;

use outrigger_fabric::job::{self, Newcomers};

use crate::joining::{Joining, Parent};
use crate::{Communicator, ReduceOp, Result, invalid};

/// What became of a communicator's ranks when it was replaced. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survivors {
    /// Each survivor's old rank, by its new one. Newcomers have the ranks after these.
    pub old_ranks: Vec<usize>,
    /// For each survivor, the [sequence](Communicator::sequence) number up to which all its
    /// collectives succeeded.
    pub completed: Vec<u64>,
}

impl Survivors {
    /// The sequence number of the last collective that every survivor completed, or 0.
    pub fn last_completed(&self) -> u64 {
        self.completed.iter().copied().min().unwrap_or(0)
    }
}

/// Where new processes wait to [join](crate::Builder::join) a running job. It has a thread of its
/// own and belongs to no communicator. Dropping it turns away those that are waiting.
#[derive(Debug)]
pub struct Port(pub(crate) job::Port);

impl Port {
    /// Waits until `count` processes are waiting here, or for `timeout`. Returns how many are.
    pub fn wait(&self, count: usize, timeout: Duration) -> usize {
        self.0.wait(count, timeout)
    }
}

impl Communicator {
    /// The number of this rank's latest collective, counting from 1. Those that the library makes
    /// count too, as in a split.
    pub fn sequence(&self) -> u64 {
        self.handle.driver(&self.handle.lock()).sequence()
    }

    /// After a failure, builds a communicator from the ranks that call this, with the same daemons.
    /// They must be a majority of the ranks that are not known to be dead. Also returns each
    /// member's rank in this one.
    ///
    /// All get the same one. If a member is lost just as it forms, it fails like any other, and
    /// can be shrunk in turn.
    pub fn shrink(&self) -> Result<(Self, Vec<usize>)> {
        self.shrink_with_survivors().map(|(shrunk, survivors)| (shrunk, survivors.old_ranks))
    }

    /// The same, but it also tells how far each survivor had come.
    pub fn shrink_with_survivors(&self) -> Result<(Self, Survivors)> {
        if self.failure().is_none() {
            return Err(invalid("shrink: the communicator has not failed"));
        }
        // Ends its calls, which may be holding a daemon's staging memory.
        self.abort("shrinking");
        self.replace(None)
    }

    /// A collective that takes in the processes which are waiting at any rank's `port`. If there
    /// are none, it costs one small allreduce and returns `None`.
    ///
    /// Otherwise the new communicator replaces this one, which cannot be grown or shrunk again. A
    /// rank that is lost meanwhile is left out, as by a shrink.
    pub fn grow(&self, port: Option<&Port>) -> Result<Option<(Self, Survivors)>> {
        if self.handle.group.is_replaced() {
            return Err(invalid("grow: the communicator has already been replaced"));
        }
        let mut waiting = [port.map_or(0, |port| port.wait(0, Duration::ZERO)) as u64];
        if self.settings.offload.threshold_bytes <= size_of_val(&waiting) as u64 {
            self.check_daemon();
        }
        self.allreduce(&mut waiting, ReduceOp::Max)?;
        if waiting == [0] {
            return Ok(None);
        }
        self.replace(Some(port.map(|port| Newcomers::at(&port.0)).unwrap_or_default())).map(Some)
    }

    fn replace(&self, newcomers: Option<Newcomers>) -> Result<(Self, Survivors)> {
        let (group, endpoint) = (&self.handle.group, &self.handle.endpoint);
        let completed = self.handle.driver(&self.handle.lock()).completed();
        let parent = Parent { endpoint, group, local_rank: self.local_rank };
        let mut survivors = Survivors { old_ranks: Vec::new(), completed: Vec::new() };
        let joining = Joining::beside(&parent, Arc::clone(&self.settings))?;
        let new = joining.without_waiting().finish(|bootstrap| {
            let new = group.replace(bootstrap, completed, newcomers)?;
            survivors.old_ranks.extend(new.old_ranks.iter().map(|&rank| rank as usize));
            survivors.completed = new.completed;
            Ok((new.group, new.extras))
        })?;
        Ok((new, survivors))
    }
}
