//! Gives `outrigger-verbs` this crate's memory, and makes its link a [`DrivenLink`].

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use outrigger_core::link::LinkError;
use outrigger_core::memory::{RegionId, View};
use outrigger_verbs::Error as VerbsError;
use outrigger_verbs::link::{Counters, LaneCounters, Memory, Pinned, VerbsLink};

use crate::link::verbs::room_for_ordinary_memory;
use crate::link::{DrivenLink, LaneStats, LinkId, LinkStats, Transport};
use crate::memory::{self, Region};

#[derive(Debug)]
pub(super) struct ProcessMemory;

impl Memory for ProcessMemory {
    fn allocate(&self, len: usize, numa_node: Option<u32>) -> Result<Arc<dyn Pinned>, VerbsError> {
        let region = Region::local_on(len, numa_node);
        let region = region.map_err(|error| VerbsError::System(error.to_string()))?;
        region.hide_from_children();
        Ok(region)
    }

    fn lookup(&self, id: RegionId) -> Option<Arc<dyn Pinned>> {
        let region = memory::lookup(id)?;
        if !memory::keeps_pinned_pages() {
            // libibverbs would hide only the bytes in use, which fails within a huge page.
            region.hide_from_children();
        }
        Some(region)
    }
}

// SAFETY: a region stays mapped, with the rights that it states, while anything holds it. The caller's
// memory does until its registration has revoked it.
unsafe impl Pinned for Region {
    fn view(&self) -> View {
        Region::view(self)
    }

    fn is_retired(&self) -> bool {
        Region::is_retired(self)
    }

    fn is_revocable(&self) -> bool {
        Region::is_revocable(self)
    }

    fn is_writable(&self) -> bool {
        Region::is_writable(self)
    }
}

impl DrivenLink for VerbsLink {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn set_id(&mut self, id: LinkId) {
        VerbsLink::set_id(self, id);
    }

    fn expose_ordinary_memory(&mut self) {
        self.register_windows(room_for_ordinary_memory());
    }

    fn poll(&mut self) -> bool {
        VerbsLink::poll(self)
    }

    fn flush(&mut self) {
        VerbsLink::flush(self);
    }

    fn arm(&mut self) {
        VerbsLink::arm(self);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        VerbsLink::descriptor(self)
    }

    fn wake_at(&self) -> Option<Instant> {
        VerbsLink::wake_at(self)
    }

    fn is_drained(&mut self) -> bool {
        VerbsLink::is_drained(self)
    }

    fn quiesce(&mut self) -> bool {
        VerbsLink::quiesce(self)
    }

    fn sweep(&mut self) {
        VerbsLink::sweep(self);
    }

    fn stats(&self) -> LinkStats {
        let Counters { copied_bytes, work_requests, doorbells, completions } = self.counters;
        let lanes = self.lane_counters().map(|(counters, is_in_use)| {
            let LaneCounters { source_port, sent_bytes, received_bytes } = counters;
            LaneStats { source_port, is_down: !is_in_use, sent_bytes, received_bytes }
        });
        let (lanes, failovers) = (lanes.collect(), self.failovers());
        LinkStats { lanes, copied_bytes, work_requests, doorbells, completions, failovers }
    }

    fn rails(&self) -> Vec<String> {
        VerbsLink::rails(self)
    }

    fn failure(&self) -> Option<LinkError> {
        self.failure
    }
}
