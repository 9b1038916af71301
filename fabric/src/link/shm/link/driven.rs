//! How a shared-memory link sleeps, wakes and ends.

use std::os::fd::{AsFd, BorrowedFd};

use outrigger_core::link::LinkError;
use rustix::thread::futex::{self, WaitFlags};

use super::{Result, ShmLink};
use crate::link::shm::attach::Attachment;
use crate::link::shm::regions::MAX_REGIONS;
use crate::link::shm::ring::Notify;
use crate::link::shm::socket::Message;
use crate::link::shm::{Context, MARKS, SleepOn};
use crate::link::{DrivenLink, LinkId, LinkStats, PeerState, Transport};
use crate::wait::FutexWord;

/// More than an honest peer can have waiting. The bound keeps any other from holding this thread.
const MAX_MESSAGES: usize = 4 * MAX_REGIONS;

#[derive(Debug, Default)]
pub(super) struct Sleep {
    /// Its mark on its worker's doorbell.
    mark: u32,
    /// The peer's count of messages when the socket was last read.
    messages: u64,
    /// An owner that never sleeps still looks for a dead peer each time this wraps.
    polls: u16,
    has_reported_end: bool,
}

impl ShmLink {
    #[cold]
    pub(super) fn read_messages(&mut self) -> Result<()> {
        for _ in 0..MAX_MESSAGES {
            match self.socket.receive()? {
                Some(Message::Wake) => {}
                Some(Message::Region(id, file)) => self.imports.add(id, file)?,
                Some(Message::Retired(id)) => self.imports.retire(id),
                None => break,
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn notify_peer(&mut self, notify: Notify) {
        let mut wake = |sleep_on, word| {
            match sleep_on {
                // If the socket is full, what fills it wakes the peer.
                SleepOn::Descriptors => drop(self.socket.send(Message::Wake)),
                SleepOn::Futex => drop(futex::wake(word, futex::Flags::empty(), 1)),
            }
            self.counters.doorbells += 1;
        };
        let doorbell = self.remote.doorbell();
        match notify {
            Notify::Futex => wake(SleepOn::Futex, self.rings.their_word()),
            Notify::Mark(mark) => doorbell.ring(mark, |sleep_on| wake(sleep_on, doorbell.word())),
        }
    }

    /// Reads the socket's messages, and looks for the peer's death.
    #[cold]
    fn check_socket(&mut self) {
        self.sleep.messages = self.rings.messages();
        // The failure is kept.
        let _ = self.attempt(|link| {
            if link.socket.check() && link.check_readable().is_ok() {
                link.read_messages()?;
            }
            link.check_open()
        });
    }
}

impl DrivenLink for ShmLink {
    fn transport(&self) -> Transport {
        Transport::Shm
    }

    fn set_id(&mut self, id: LinkId) {
        self.sleep.mark = id % MARKS;
    }

    fn expose_ordinary_memory(&mut self) {
        if crate::memory::keeps_pinned_pages() {
            self.attachment =
                Attachment::new(&self.arena, self.socket.socket.as_fd(), self.segment_bytes);
        }
    }

    fn shm_context(&self) -> Option<&Context> {
        Some(&self.context)
    }

    /// Frames and credits are only reported, since whoever wants them reads the rings directly.
    fn poll(&mut self) -> bool {
        self.sleep.polls = self.sleep.polls.wrapping_add(1);
        if self.sleep.polls == 0 || self.sleep.messages != self.rings.messages() {
            self.check_socket();
        }
        let has_credit = self.awaits_credit && self.attempt(|link| link.vacant(0)) != Ok(None);
        self.awaits_credit &= !has_credit;
        let has_ended = self.attempt(|link| link.check_open()).is_err();
        let ends_now = has_ended && !std::mem::replace(&mut self.sleep.has_reported_end, true);
        self.rings.has_new_frames() || has_credit || ends_now
    }

    fn poll_readable(&mut self) -> bool {
        self.check_socket();
        self.poll()
    }

    #[inline(always)]
    fn flush(&mut self) {
        if let Some(notify) = self.rings.peer_to_notify() {
            self.notify_peer(notify);
        }
    }

    fn arm(&mut self) {
        self.rings.arm(Notify::Mark(self.sleep.mark));
    }

    fn futex_word(&mut self) -> Option<FutexWord> {
        let (word, asleep) = self.rings.arm(Notify::Futex);
        Some(FutexWord::new(word.as_ptr(), asleep, WaitFlags::empty()))
    }

    fn disarm(&mut self) {
        self.rings.disarm();
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.socket.as_fd()
    }

    fn exit_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.socket.process.as_ref().map(AsFd::as_fd)
    }

    fn peer_state(&self) -> PeerState {
        let doorbell = self.remote.doorbell();
        match doorbell.is_armed() || self.rings.is_peer_futex_waiting() {
            true => PeerState::Asleep,
            false => PeerState::Awake { cpu: doorbell.cpu() },
        }
    }

    fn is_drained(&mut self) -> bool {
        // A frame in the ring outlives this process, but closing takes back the zero-copy payloads.
        self.rings.are_zero_copies_released() == Ok(true)
    }

    fn quiesce(&mut self) -> bool {
        // A forked child has a copy of the link, which its parent is still using.
        if !self.owner.is_current() {
            return !self.remote_keys.any_writable();
        }
        if !self.is_quiesced {
            self.is_quiesced = true;
            self.front = None;
            self.failure.get_or_insert(LinkError::Closed);
            self.imports.retire_all();
            self.rings.close();
            self.flush();
            self.remote_keys.attached_writable().iter().for_each(|key| self.shut_out(key));
        }
        if self.remote_keys.any_writable() {
            self.socket.check();
            if !self.has_peer_left() || self.remote_keys.are_passed_on() {
                return false;
            }
        }
        self.remote_keys.revoke_all();
        true
    }

    fn sweep(&mut self) {
        if self.exports.sweep(&self.socket) {
            self.rings.count_message();
        }
        self.imports.sweep(self.front.and_then(|front| front.region));
    }

    fn stats(&self) -> LinkStats {
        LinkStats { lanes: vec![self.lane.clone()], ..self.counters }
    }

    fn failure(&self) -> Option<LinkError> {
        self.failure
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.quiesce();
        // In a forked child the pool is the parent's, and its lock may be held for good.
        if self.owner.is_current() {
            self.slots.close(self.rings.in_flight().end, self.socket.is_peer_gone);
        }
    }
}
