//! Turns completions into arrivals, credits and reports to failover.

use std::mem;

use outrigger_core::lanes::failover::Cause;
use outrigger_core::link::LinkError;
use outrigger_core::timing::Nanos;

use super::VerbsLink;
use super::context::{Event, Payload};
use super::format::{Control, ControlMessage, Envelope};
use super::lane::{Closing, Purpose, WorkId};
use crate::objects::Fault;

impl VerbsLink {
    /// Takes in every completion that is there. Returns whether the link had any, or has just failed.
    #[inline]
    pub(super) fn reap(&mut self) -> bool {
        let had_failed = self.failure.is_some();
        let was_ready = self.take_events();
        let has_failed = !had_failed && self.failure.is_some();
        if has_failed {
            // The peer's last frames may be on a rail that was looked at before the failure showed.
            self.take_events();
            if self.goodbyes > 0 {
                self.await_goodbyes();
            }
        }
        was_ready || has_failed
    }

    fn take_events(&mut self) -> bool {
        let collected = self.member.collect(&mut self.events);
        let was_ready = collected == Ok(true) || !self.events.is_empty();
        if !self.events.is_empty() {
            let (mut events, now) = (mem::take(&mut self.events), self.now());
            self.counters.completions += events.len() as u64;
            for event in events.drain(..) {
                if let Err(error) = self.take_event(event, now) {
                    self.fail(error);
                }
            }
            self.events = events;
            self.member.unstage(|number| self.sender.has_arrived(number));
        }
        if let Err(error) = collected {
            self.fail(error);
        }
        was_ready
    }

    /// An event names no generation, and needs none: a lane's are all taken as it is closed.
    fn take_event(&mut self, event: Event, now: Nanos) -> Result<(), LinkError> {
        match event {
            Event::Sent { id, outcome } => self.finish(bytemuck::cast(id), outcome, now),
            Event::Frame { lane, number, envelope, payload } => {
                self.take_frame(lane.into(), number, envelope, payload, now)
            }
            Event::Control(message) => self.take_control(&message, now),
            Event::ReceiveFailed { lane, fault } => self.take_fault(lane.into(), fault),
            Event::DeviceFault => self.take_device_fault(),
        }
    }

    fn finish(
        &mut self,
        id: WorkId,
        outcome: Result<(), Fault>,
        now: Nanos,
    ) -> Result<(), LinkError> {
        let Some(lane) = self.lanes.get_mut(usize::from(id.lane)) else { return Ok(()) };
        if let Err(fault) = outcome {
            return self.take_fault(id.lane.into(), fault);
        }
        while let Some(purpose) = lane.finish_through(id.count, now) {
            match purpose {
                Purpose::None | Purpose::Filler(_) => {}
                Purpose::Frame(number) => self.sender.mark_arrived(number, now),
                Purpose::Transfer(number) => self.transfers.finish(number),
            }
        }
        Ok(())
    }

    #[cold]
    pub(super) fn take_fault(&mut self, lane: usize, fault: Fault) -> Result<(), LinkError> {
        match if self.lanes[lane].qp.device().has_failed() { Fault::DEVICE } else { fault } {
            Fault::Path(cause) if self.has_spare_lanes() => {
                self.failover.on_fault(lane, Cause::Failed(cause));
                Ok(())
            }
            Fault::Path(cause) => Err(self.loss(lane, cause)),
            Fault::Request(cause) => Err(self.lanes[lane].error(cause)),
        }
    }

    fn take_frame(
        &mut self,
        lane: usize,
        low_bits: u32,
        envelope: Envelope,
        payload: Payload,
        now: Nanos,
    ) -> Result<(), LinkError> {
        let number = self.receiver.widen(low_bits);
        let accepted = if number as u32 != low_bits {
            Err(LinkError::Protocol("a frame came without credit"))
        } else if envelope.len.get() as usize > self.geometry.segment_bytes() {
            Err(LinkError::Protocol("a frame is longer than a segment"))
        } else {
            self.sender.acknowledge(&envelope.ack, now).and_then(|()| self.receiver.claim(number))
        };
        if accepted.is_err() {
            self.member.release(payload);
            return accepted;
        }
        if let Payload::Copied(copy) = &payload {
            self.counters.copied_bytes += copy.len() as u64;
        }
        self.receiver.arrive(number, (envelope, payload));
        self.lanes[lane].counters.received_bytes += u64::from(envelope.len.get());
        Ok(())
    }

    fn take_control(&mut self, message: &ControlMessage, now: Nanos) -> Result<(), LinkError> {
        let control = message.parse()?;
        self.sender.acknowledge(&message.ack, now)?;
        match control {
            Control::Goodbye => {
                self.goodbyes = self.goodbyes.saturating_add(1);
                Err(LinkError::Closed)
            }
            Control::Status(status, qp) if self.has_spare_lanes() => {
                self.failover.on_status(status)?;
                let latest = &mut self.lanes[usize::from(status.connection)].closed_by_peer;
                if status.generation > latest.generation {
                    *latest = Closing { generation: status.generation, qp, ack: message.ack };
                }
                Ok(())
            }
            Control::Status(..) | Control::Ack => Ok(()),
        }
    }

    /// The error for the loss of the last lane. If only acknowledgements were lost, the peer has just left.
    pub(super) fn loss(&self, lane: usize, cause: &'static str) -> LinkError {
        let lane = &self.lanes[lane];
        let is_idle = self.sender.all_arrived() && self.transfers.is_empty();
        match is_idle && !lane.qp.device().has_failed() {
            true => LinkError::Closed,
            false => lane.error(cause),
        }
    }
}
