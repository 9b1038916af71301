//! Turns completions into arrivals, credits and news about lanes.

use std::mem;

use outrigger_core::lanes::Nanos;
use outrigger_core::link::LinkError;

use super::format::{Incarnation, News, Notice};
use super::lane::{Lane, Purpose, State, WorkId};
use super::{VerbsLink, system};
use crate::objects::{Completion, Fault};

impl VerbsLink {
    /// Takes in every completion that is there.
    #[inline]
    pub(super) fn reap(&mut self) {
        let had_failed = self.failure.is_some();
        self.reap_each_queue();
        // The peer's last frames may be on a rail that was looked at before its goodbye came.
        if !had_failed && self.failure.is_some() {
            self.reap_each_queue();
        }
    }

    fn reap_each_queue(&mut self) {
        if let Err(error) = self.queues.iter().try_for_each(|queue| queue.poll(&mut self.reaped)) {
            self.fail(system("cannot poll an RDMA completion queue", &error));
        }
        if self.reaped.is_empty() {
            return;
        }
        let (mut reaped, now) = (mem::take(&mut self.reaped), self.now());
        self.counters.completions += reaped.len() as u64;
        for completion in reaped.drain(..) {
            if let Err(error) = self.complete(completion, now) {
                self.fail(error);
            }
        }
        self.reaped = reaped;

        let mut receiving = self.lanes.iter_mut().filter(|lane| lane.state != State::Closed);
        if self.failure.is_none()
            && let Err(error) = receiving.try_for_each(Lane::replenish)
        {
            self.fail(system("cannot post RDMA receives", &error));
        }
    }

    fn complete(&mut self, completion: Completion, now: Nanos) -> Result<(), LinkError> {
        let id = WorkId::unpack(completion.id);
        let (index, watched) = (usize::from(id.incarnation.lane), self.has_spare_lanes());
        let Some(lane) = current(&mut self.lanes, id.incarnation) else { return Ok(()) };
        match completion.outcome {
            Ok(immediate) if id.is_receive => {
                lane.spend_receive(id.count, &self.slots);
                match immediate {
                    Some(number) => return self.take_frame(index, number, now),
                    None => {
                        let notice = lane.notice(id.count, &self.slots);
                        return self.take_notice(&notice, now);
                    }
                }
            }
            Ok(_) => {
                lane.health.answered_at = now;
                while let Some(purpose) = lane.finish_through(id.count) {
                    match purpose {
                        Purpose::None => {}
                        Purpose::Frame(number) => self.sender.mark_arrived(number, now),
                        Purpose::Transfer(number) => self.transfers.finish(number),
                    }
                }
            }
            Err(Fault::Path(cause)) if watched => _ = lane.health.fault.get_or_insert(cause),
            Err(Fault::Path(cause)) => return Err(self.loss(index, cause)),
            Err(Fault::Request(cause)) => return Err(lane.error(cause)),
        }
        Ok(())
    }

    fn take_frame(&mut self, lane: usize, low_bits: u32, now: Nanos) -> Result<(), LinkError> {
        let number = self.receiver.widen(low_bits);
        if number as u32 != low_bits {
            return Err(LinkError::Protocol("a frame came without credit"));
        }
        let envelope = self.slots.envelope(self.receiver.slot(number));
        if envelope.len.get() as usize > self.geometry.segment_bytes() {
            return Err(LinkError::Protocol("a frame is longer than a segment"));
        }
        self.sender.acknowledge(&envelope.receipt, now)?;
        self.receiver.claim(number)?;
        self.receiver.arrive(number, envelope);
        self.lanes[lane].counters.received_bytes += u64::from(envelope.len.get());
        Ok(())
    }

    fn take_notice(&mut self, notice: &Notice, now: Nanos) -> Result<(), LinkError> {
        let news = notice.news()?;
        self.sender.acknowledge(&notice.receipt, now)?;
        match news {
            News::Receipt => {}
            News::Goodbye => return Err(LinkError::Closed),
            News::Stalled(lane) => {
                if current(&mut self.lanes, lane).is_some() {
                    self.give_up(lane.lane.into());
                }
            }
            News::Closed(lane) => {
                if let Some(lane) = current(&mut self.lanes, lane) {
                    lane.health.closed_by_peer = true;
                }
            }
        }
        Ok(())
    }

    /// The error for the loss of the last lane. If only receipts were lost, the peer has just left.
    pub(super) fn loss(&self, lane: usize, cause: &'static str) -> LinkError {
        match self.sender.all_arrived() && self.transfers.is_empty() {
            true => LinkError::Closed,
            false => self.lanes[lane].error(cause),
        }
    }
}

/// The lane, unless its QP has been connected afresh since.
#[inline]
fn current(lanes: &mut [Lane], incarnation: Incarnation) -> Option<&mut Lane> {
    lanes.get_mut(usize::from(incarnation.lane)).filter(|lane| lane.incarnation == incarnation)
}
