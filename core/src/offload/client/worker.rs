//! The host's end of the link to one of the DPU's workers.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::Rank;
use crate::call::Call;
use crate::engine::raw::{
    CallBuffers, INPUT, INPUT_EXTENTS, OUTPUT, Operation, PeerLink, Posting, Window,
};
use crate::engine::{Channel, Fault, Result, Transport};
use crate::link::{Access, Geometry, Route};
use crate::offload::Reach;
use crate::queues::{KEPT_CAPACITY, Table, trim};
use crate::wire::offload::{Descriptor, Fetch, HostBuffer, MaybeRemoteKey};
use crate::wire::{Fingerprint, FrameKind, Header, Le32, Le64};

const _: () = assert!(size_of::<Descriptor>() <= crate::link::COPIED_BYTES);

pub struct PostedCall {
    pub call: Call,
    pub tag: u64,
    pub in_place: bool,
    /// Its number among the host's collectives.
    pub sequence: u64,
    /// The input's table runs on into the output's, if they go in one frame.
    pub buffers: CallBuffers<4>,
    pub has_extents: [bool; 2],
    pub workers: usize,
    pub workers_left: usize,
}

/// What one worker has of a call.
#[derive(Default)]
struct Part {
    /// `None` until the buffers have been exposed, where the link can do that.
    windows: Option<[Option<Window>; 2]>,
    /// How many of the descriptor and its two tables have been dealt with.
    frames_posted: usize,
    /// The frames from the call's memory that the link is still reading.
    reading: usize,
    /// Whether the DPU will ask this host for the pieces.
    is_served: bool,
    is_complete: bool,
}

impl Part {
    fn is_with_dpu(&self) -> bool {
        self.frames_posted == 3 && !self.is_complete
    }
}

#[derive(Default)]
pub struct WorkerLink {
    index: Rank,
    /// Whether the DPU asks this host for the pieces even of a buffer that is exposed.
    serves_all: bool,
    segment_bytes: u64,
    parts: Vec<Part>,
    unposted: VecDeque<u32>,
    reading: VecDeque<(Operation, u32)>,
    /// Whether the last thing that the DPU sent was a request for this host's CPU.
    pub is_serving: bool,
    served_parts: usize,
    /// The calls that this worker has finished with, for the client to take.
    pub ended: Vec<u32>,
}

impl WorkerLink {
    pub fn new(index: usize, geometry: Geometry, reach: Reach) -> Self {
        let (serves_all, segment_bytes) = (reach == Reach::Served, geometry.segment_bytes() as u64);
        Self { index: index as Rank, serves_all, segment_bytes, ..Self::default() }
    }

    /// Whether some call cannot end without this host's CPU.
    pub fn needs_host(&self) -> bool {
        self.served_parts > 0 || !self.unposted.is_empty() || !self.reading.is_empty()
    }

    pub fn post(&mut self, number: u32) {
        self.parts.resize_with(self.parts.len().max(number as usize + 1), Part::default);
        self.unposted.push_back(number);
    }

    /// Frees the room that very many calls needed. There must be none.
    pub fn trim(&mut self) {
        if self.parts.len() > KEPT_CAPACITY {
            self.parts = Vec::new();
        }
        trim(&mut self.unposted);
    }

    /// Returns whether anything moved.
    pub fn poll(&mut self, links: &mut impl Transport, calls: &Table<PostedCall>) -> Result<bool> {
        let mut moved = false;
        while let Some(&number) = self.unposted.front()
            && self.post_frames(links, number, &calls[number])?
        {
            self.unposted.pop_front();
            moved = true;
        }
        while let Some(&mut (ref mut send, number)) = self.reading.front_mut()
            && let Some(pin) = send.poll(links)?
        {
            pin.remove([calls[number].buffers.pins()]);
            self.reading.pop_front();
            self.parts[number as usize].reading -= 1;
            self.end_if_over(links, number, &calls[number])?;
            moved = true;
        }
        if let Some(number) = self.take_frame(links, calls)? {
            self.end_if_over(links, number, &calls[number])?;
            moved = true;
        }
        Ok(moved)
    }

    /// Returns whether the descriptor and its tables have all gone.
    fn post_frames(
        &mut self,
        links: &mut impl Transport,
        number: u32,
        posted: &PostedCall,
    ) -> Result<bool> {
        let mut link = PeerLink::new(links, self.index, Channel::Collective);
        let part = &mut self.parts[number as usize];
        if part.frames_posted == 0 {
            let mut expose = |side, access| match posted.buffers.len(side) {
                0 => Ok(None),
                _ => link.expose(posted.buffers.whole(side)?, access),
            };
            let windows = match &mut part.windows {
                Some(windows) => windows,
                none => {
                    let output = expose(OUTPUT, Access::Write)?;
                    none.insert([expose(INPUT, Access::Read)?, output])
                }
            };
            let buffers = [INPUT, OUTPUT].map(|side| HostBuffer {
                len: Le64::new(posted.buffers.len(side)),
                remote_key: MaybeRemoteKey::new(
                    windows[side].as_ref().map(Window::remote_key).copied(),
                ),
                has_extents: posted.has_extents[side].into(),
            });
            let (in_place, workers) = (posted.in_place.into(), Le32::new(posted.workers as u32));
            let descriptor =
                Descriptor { buffers, in_place, workers, number: Le64::new(posted.sequence) };
            let mut header = Header::new(FrameKind::Descriptor, number, posted.tag);
            header.fingerprint = Fingerprint::of(&posted.call);
            if !link.send_small(&header, bytemuck::bytes_of(&descriptor))? {
                return Ok(false);
            }
            let is_out_of_reach =
                |side: usize| windows[side].is_none() && posted.buffers.len(side) > 0;
            part.is_served = self.serves_all || is_out_of_reach(INPUT) || is_out_of_reach(OUTPUT);
            part.frames_posted = 1;
            self.served_parts += usize::from(part.is_served);
        }
        for side in part.frames_posted - 1..2 {
            let (header, table) =
                (Header::new(FrameKind::Extents, number, 0), INPUT_EXTENTS + side);
            if posted.buffers.len(table) > 0 {
                let posting = link.send(&header, posted.buffers.whole(table)?, Route::Slot)?;
                if !self.note_send(number, posting) {
                    return Ok(false);
                }
            }
            self.parts[number as usize].frames_posted += 1;
        }
        Ok(true)
    }

    /// Takes the next frame and returns its call, unless there is none or it must wait for credit.
    fn take_frame(
        &mut self,
        links: &mut impl Transport,
        calls: &Table<PostedCall>,
    ) -> Result<Option<u32>> {
        let index = self.index;
        let broken = |what| Fault::protocol(index, what);
        let mut link = PeerLink::new(links, index, Channel::Collective);
        let Some(frame) = link.peek()? else { return Ok(None) };
        let (number, offset) = (frame.header.sequence.get(), frame.header.value.get());
        let is_posted = self.parts.get(number as usize).is_some_and(Part::is_with_dpu);
        let posted =
            calls.get(number).filter(|_| is_posted).ok_or_else(|| broken("a frame for no call"))?;
        let kind = FrameKind::from_code(frame.header.kind);
        self.is_serving = kind != Some(FrameKind::Completion);
        match kind {
            Some(FrameKind::Completion) => self.parts[number as usize].is_complete = true,
            Some(FrameKind::Store) => {
                let target = posted.buffers.slice(OUTPUT, offset, frame.len as u64)?;
                if let Some(payload) = frame.payload {
                    target.bytes_mut()?.copy_from(payload)?;
                }
            }
            Some(FrameKind::Fetch) => {
                let is_sound = |fetch: &Fetch| {
                    fetch.len.get() <= self.segment_bytes && usize::from(fetch.buffer) <= OUTPUT
                };
                let fetch =
                    frame.read().filter(is_sound).ok_or_else(|| broken("a malformed fetch"))?;
                let payload = posted.buffers.slice(fetch.buffer.into(), offset, fetch.len.get())?;
                let header = Header::new(FrameKind::Fetched, number, offset);
                let reply_to = fetch.reply_to.get();
                let put = |remote_key| Route::Put { remote_key, offset: 0 };
                let route = reply_to.as_ref().map_or(Route::Slot, put);
                if !self.note_send(number, link.send(&header, payload, route)?) {
                    return Ok(None);
                }
            }
            _ => return Err(broken("a frame that a DPU does not send")),
        }
        link.release().map(|()| Some(number))
    }

    /// Keeps track of a frame from a call's memory. Returns false if the link has refused it.
    fn note_send(&mut self, number: u32, posting: Posting) -> bool {
        match posting {
            Posting::Refused => return false,
            Posting::Copied => {}
            Posting::Started(send) => {
                self.parts[number as usize].reading += 1;
                self.reading.push_back((send, number));
            }
        }
        true
    }

    fn end_if_over(
        &mut self,
        links: &mut impl Transport,
        number: u32,
        posted: &PostedCall,
    ) -> Result<()> {
        let part = &mut self.parts[number as usize];
        if part.is_complete && part.reading == 0 {
            self.served_parts -= usize::from(part.is_served);
            for window in core::mem::take(part).windows.into_iter().flatten().flatten() {
                window.revoke(links)?.remove([posted.buffers.pins()]);
            }
            self.ended.push(number);
        }
        Ok(())
    }
}
