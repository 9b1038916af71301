//! One submission for the sends or the receives of many links.
//!
//! It makes the first round of each link's next flush or poll, which then has only the rest to do.

#![allow(unsafe_code)]

use std::any::Any;

use super::batch::{Batch, Direction};
use super::link::TcpLink;
use crate::link::{DrivenLink, LinkId};

const MOST_CALLS: usize = 64;

/// Finds a link among `L`. It must give each id a link of its own, and do nothing else.
pub(crate) type Find<L> = fn(&mut L, LinkId) -> &mut (dyn DrivenLink + 'static);

#[derive(Default)]
pub(crate) struct Submitter {
    /// How many links it could serve. A ring is of no use until there are two.
    links: usize,
    batch: Option<Batch>,
}

impl Submitter {
    /// Notes a link that it may be asked to serve.
    pub(crate) fn expect(&mut self, link: &mut (dyn DrivenLink + 'static)) {
        self.links += usize::from(servable(link).is_some());
        if self.links > 1 && self.batch.is_none() {
            self.batch = Some(Batch::new(MOST_CALLS, true));
        }
    }

    /// Writes what the links `ids`, in which none is twice, have queued. Each must be flushed next.
    pub(crate) fn send<L>(&mut self, ids: &[LinkId], links: &mut L, find: Find<L>) {
        self.run(Direction::Send, ids, links, find);
    }

    /// Reads from the links `ids`, in which no TCP link is twice. Each must be polled next.
    pub(crate) fn receive<L>(&mut self, ids: &[LinkId], links: &mut L, find: Find<L>) {
        self.run(Direction::Receive, ids, links, find);
    }

    fn run<L>(&mut self, direction: Direction, ids: &[LinkId], links: &mut L, find: Find<L>) {
        let Some(batch) = self.batch.as_mut().filter(|_| ids.len() > 1) else { return };
        let mut ids = ids.iter().copied().peekable();
        while ids.peek().is_some() {
            batch.clear();
            let mut owners = heapless::Vec::<LinkId, MOST_CALLS>::new();
            // A pinned lane has two connections, and both may have an operation.
            while batch.len() + 2 <= MOST_CALLS
                && let Some(id) = ids.next()
            {
                if let Some(link) = servable(find(links, id)) {
                    link.prepare(direction, batch);
                    owners.extend((owners.len()..batch.len()).map(|_| id));
                }
            }
            // SAFETY: no link has been used since it was prepared.
            let mut system_calls = unsafe { batch.run(direction) };
            for (index, id) in owners.into_iter().enumerate() {
                if let Some(link) = servable(find(links, id)) {
                    link.finish(direction, batch.outcome(index), std::mem::take(&mut system_calls));
                }
            }
        }
    }
}

fn servable<'a>(link: &'a mut (dyn DrivenLink + 'static)) -> Option<&'a mut TcpLink> {
    let link = (link as &mut dyn Any).downcast_mut::<TcpLink>()?;
    link.may_share_ring().then_some(link)
}
