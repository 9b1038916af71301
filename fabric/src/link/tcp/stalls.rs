//! Finds the lanes that have gone silent while another connection works.

use outrigger_core::lanes::{Nanos, StallTimer};

use super::connection::{Cause, Connection};
use super::link::TcpLink;
use super::members;
use super::socket::{Pulse, has_undelivered_bytes, pulse};

/// How long one lane has gone unanswered.
#[derive(Default)]
pub(super) struct Silence {
    timer: StallTimer,
    /// The timeouts in a row that fell in an outage of every lane, and so say nothing of this one.
    excused_timeouts: u8,
}

impl Silence {
    fn observe(&mut self, pulse: Pulse, after_outage: bool, since_last_look: Nanos, now: Nanos) {
        if after_outage || pulse.timeouts < self.excused_timeouts {
            self.excused_timeouts = pulse.timeouts;
        }
        // Any packet from the peer ends the quiet, so a path that is dead one way need not be quiet.
        let is_stuck = pulse.timeouts - self.excused_timeouts >= 2;
        let is_quiet = pulse.owes_answer && pulse.quiet_for >= since_last_look;
        self.timer.observe(is_stuck || is_quiet, now);
    }
}

impl TcpLink {
    pub(super) fn look_for_stalls(&mut self, now: Nanos) {
        let since_last_look = now - std::mem::replace(&mut self.watch.looked_at, now);
        let (mut silent, mut answered_at, mut is_outage) = (0, 0, true);
        for index in members(self.sending) {
            let Connection { socket, silence, .. } = &mut self.connections[index];
            let Some((socket, pulse)) = socket.as_ref().and_then(|s| Some((s, pulse(s)?))) else {
                continue;
            };
            silence.observe(pulse, self.watch.is_outage, since_last_look, now);
            is_outage &= pulse.quiet_for >= StallTimer::LIMIT;
            if silence.timer.is_running() {
                silent |= 1 << index;
            } else {
                answered_at = answered_at.max(now.saturating_sub(pulse.quiet_for));
            }
            if has_undelivered_bytes(socket) {
                self.watch.look_soon(now);
            }
        }
        self.watch.is_outage = is_outage;
        if silent != 0 && silent == self.sending {
            answered_at = self.ask_backwards(now);
        }
        for index in members(silent) {
            let connection = &mut self.connections[index];
            if connection.silence.timer.has_expired(answered_at) {
                connection.fault.get_or_insert(Cause::Stalled);
                self.watch.note_fault(index);
            }
        }
        if silent != 0 {
            members(self.sending & !silent).for_each(|index| self.send_receipt(index));
        }
    }

    /// Tests the connections that only bring frames in. Returns when one last had an answer.
    ///
    /// Acknowledgements take paths of their own, so one dead path can silence every lane.
    fn ask_backwards(&mut self, now: Nanos) -> Nanos {
        let mut answered_at = 0;
        for index in members(self.receiving & !self.sending) {
            if let Connection { socket: Some(socket), writer, .. } = &self.connections[index]
                && writer.is_idle()
                && !has_undelivered_bytes(socket)
                && let Some(pulse) = pulse(socket)
            {
                answered_at = answered_at.max(now.saturating_sub(pulse.quiet_for));
                // The lanes repeat the receipt, since its credits may be lost going this way.
                members(self.sending | 1 << index).for_each(|index| self.send_receipt(index));
            }
        }
        answered_at
    }
}
