//! Moves known bytes over a link that nothing else uses, checks them and times them.
//!
//! The sender doubles its bursts until one takes long enough to time, so a slow link is given little.
//! An empty frame ends a burst, and the receiver answers it with another.

#![allow(unsafe_code)]

use std::sync::{Arc, LazyLock};
use std::time::Instant;
use std::{slice, thread};

use outrigger_core::link::{Incoming, LinkError, Outgoing, Sent};
use outrigger_core::memory::View;
use outrigger_core::wire::{Header, Le64};

use crate::link::DrivenLink;
use crate::memory::Region;
use crate::timeouts::{BUSY_POLL, TIMED_BURST, backoff};
use crate::{Error, ErrorKind, Result};

/// No link has a smaller segment.
const FRAME_BYTES: usize = 64 << 10;
/// The last burst has two to this power frames, however fast the link is.
const MOST_DOUBLINGS: u32 = 11;
/// Each frame starts a byte later in the pattern, so that a stale buffer does not pass for a new one.
const OFFSETS: u64 = 251;

/// It is never written again or freed, so a link may read it for as long as it likes.
static PATTERN: LazyLock<Result<Arc<Region>>> = LazyLock::new(|| {
    let region = Region::local(FRAME_BYTES + OFFSETS as usize)?;
    let view = region.view();
    // SAFETY: the region is new, and nothing else has its address.
    let bytes = unsafe { slice::from_raw_parts_mut(view.address, view.len()) };
    for (byte, at) in bytes.iter_mut().zip(0u32..) {
        *byte = (at.wrapping_mul(0x9e37_79b1) >> 24) as u8;
    }
    Ok(region)
});

pub(super) struct Transfer<'a> {
    pub link: &'a mut dyn DrivenLink,
    pub deadline: Instant,
}

impl Transfer<'_> {
    /// Sends and receives in turn, as the peer does. Returns the bits a second that it sent.
    pub fn both_ways(&mut self, leads: bool) -> Result<f64> {
        let early = if leads { 0 } else { self.receive()? };
        let rate = self.send()?;
        match if leads { self.receive()? } else { early } {
            0 => Ok(rate),
            wrong => {
                Err(Error::new(ErrorKind::Mismatch, format!("{wrong} frames had wrong bytes")))
            }
        }
    }

    /// Keeps the link moving until `step` gives a value.
    pub fn until<T>(
        &mut self,
        mut step: impl FnMut(&mut dyn DrivenLink) -> Result<Option<T>>,
    ) -> Result<T> {
        let began = Instant::now();
        loop {
            let outcome = step(self.link)?;
            self.link.flush();
            if Instant::now() >= self.deadline && outcome.is_none() {
                return Err(Error::new(ErrorKind::Timeout, "the data did not arrive in time"));
            }
            match outcome {
                Some(value) => return Ok(value),
                None if self.link.poll() => {}
                None if began.elapsed() < BUSY_POLL => thread::yield_now(),
                None => thread::sleep(backoff(began.elapsed())),
            }
        }
    }

    fn send(&mut self) -> Result<f64> {
        let (mut best, mut sent) = (0.0, 0);
        for doublings in 0..=MOST_DOUBLINGS {
            let (frames, began) = (1 << doublings, Instant::now());
            for number in sent..sent + frames {
                self.put(0, payload(number)?)?;
            }
            sent += frames;
            self.put(0, View::EMPTY)?;
            self.take(|_| ())?;
            let time = began.elapsed();
            // The best, since a burst may have had to wait for a core.
            best = f64::max(best, (8 * FRAME_BYTES as u64 * frames) as f64 / time.as_secs_f64());
            if time >= TIMED_BURST && doublings > 0 {
                break;
            }
        }
        self.put(1, View::EMPTY)?;
        Ok(best)
    }

    /// Returns how many frames were wrong.
    fn receive(&mut self) -> Result<u64> {
        let (mut received, mut wrong) = (0, 0);
        while received < 2 << MOST_DOUBLINGS && Instant::now() < self.deadline {
            let expected = payload(received)?;
            match self
                .take(|frame| (frame.len, frame.header.value.get(), holds(frame, expected)))?
            {
                (0, 0, _) => self.put(0, View::EMPTY)?,
                (0, ..) => return Ok(wrong),
                (.., is_right) => (received, wrong) = (received + 1, wrong + u64::from(!is_right)),
            }
        }
        Err(Error::new(ErrorKind::Timeout, "the data did not end in time"))
    }

    /// In an empty frame, a `value` of 1 says that no more will come.
    fn put(&mut self, value: u64, payload: View) -> Result<()> {
        let header = Header { value: Le64::new(value), ..Header::default() };
        let mut frame = Outgoing::whole(&header, payload);
        // As part of a long message, it may take any lane.
        (frame.message_bytes, frame.continues) = (payload.span.len << 14, false);
        self.until(|link| {
            // SAFETY: the payload is empty, or part of the pattern.
            let sent = unsafe { link.send(frame) }.map_err(lost)?;
            Ok((sent != Sent::Refused).then_some(()))
        })
    }

    fn take<T>(&mut self, look: impl Fn(Incoming) -> T) -> Result<T> {
        self.until(|link| {
            let Some(frame) = link.peek().map_err(lost)? else { return Ok(None) };
            let seen = look(frame);
            link.release().map(|()| Some(seen)).map_err(lost)
        })
    }
}

fn payload(number: u64) -> Result<View> {
    let pattern = PATTERN.as_ref().map_err(Error::clone)?.view();
    Ok(pattern.part(number % OFFSETS, FRAME_BYTES as u64).unwrap_or(View::EMPTY))
}

/// Whether a frame that is not yet released has the bytes of `expected`, a part of the pattern.
fn holds(frame: Incoming, expected: View) -> bool {
    // SAFETY: both have that many bytes. No slice is made, since a peer can write a shared slot.
    let is_equal =
        |at: *const u8| unsafe { libc::memcmp(at.cast(), expected.address.cast(), frame.len) == 0 };
    frame.len == expected.len() && frame.payload.is_some_and(is_equal)
}

fn lost(error: LinkError) -> Error {
    Error::new(ErrorKind::PeerLost, error)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use outrigger_core::link::Geometry;

    use super::*;
    use crate::ControlConnection;
    use crate::link::{LinkSpec, Transport};
    use crate::task::block_on;

    /// What an end that follows makes of a leader that does `lead`, if it waits for `patience`.
    fn follow(patience: Duration, lead: impl FnOnce(&mut Transfer) + Send) -> Result<f64> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        let open = |stream, leads| {
            let (geometry, (settings, context)) = (Geometry::new(1 << 16, 4), Default::default());
            let spec = LinkSpec { geometry: geometry.unwrap(), leads, settings, context };
            let mut control = ControlConnection::new(stream, deadline).unwrap();
            block_on(crate::paths::establish(&mut control, &spec, Transport::Tcp)).unwrap()
        };
        thread::scope(|scope| {
            let _leader = scope.spawn(move || {
                let mut link = open(client, true);
                let mut transfer = Transfer { link: link.as_mut(), deadline };
                lead(&mut transfer);
                transfer.until(|link| Ok(link.peek().err())).unwrap();
            });
            let mut link = open(listener.accept().unwrap().0, false);
            Transfer { link: link.as_mut(), deadline: Instant::now() + patience }.both_ways(false)
        })
    }

    #[test]
    fn wrong_bytes_and_silence_are_errors() {
        let error = follow(Duration::from_secs(60), |leader| {
            [0, 0, 2, 2].iter().for_each(|&it| leader.put(0, payload(it).unwrap()).unwrap());
            leader.put(1, View::EMPTY).unwrap();
            assert_eq!(leader.receive(), Ok(0));
        });
        assert_eq!(error.unwrap_err().to_string(), "2 frames had wrong bytes");
        let error = follow(Duration::from_millis(50), |_| ()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
    }
}
