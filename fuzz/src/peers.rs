//! A transport whose other ends say anything.

use bytemuck::Zeroable;
use outrigger_core::Rank;
use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{
    Channel, Command, Config, Direction, Extent, Fault, HostPiece, Location, ScratchUse, Share,
    Transport,
};
use outrigger_core::link::{
    Access, Geometry, Incoming, Link, LinkError, Outgoing, RemoteKey, Sent, Started, Ticket,
};
use outrigger_core::memory::{Span, View};
use outrigger_core::offload::{Bridge, Reach};
use outrigger_core::schedule::{Algorithm, Topology};
use outrigger_core::wire::offload::{Descriptor, Fetch, HostBuffer, MaybeRemoteKey};
use outrigger_core::wire::{Fingerprint, FrameKind, Header, Le32, Le64};

use crate::Choices;
use crate::arena::{Arena, BUFFER_BYTES, SEGMENT_BYTES};

/// The index of the link between a host and its DPU. Those to peers come before it.
const OFFLOAD: usize = 16;

/// A worker votes from memory of its own, by an allreduce of this length.
const VOTE_BYTES: usize = 56;

static SLOT: [u8; SEGMENT_BYTES] = [1; SEGMENT_BYTES];

/// The transport, and whichever link was last asked for.
pub struct Peers<'a> {
    pub choices: Choices<'a>,
    pub arena: Arena,
    pub config: Config,
    pub is_worker: bool,
    reach: Reach,
    /// A peer's output, as a link would map it.
    window: View,
    /// What a peer that agreed would send.
    agreeable: Fingerprint,
    fronts: [Option<Incoming>; OFFLOAD + 1],
    offload_slot: Vec<u8>,
    /// The last data that was sent, and by link the copy of it that came back.
    last_sent: (Header, Vec<u8>),
    echoes: [Vec<u8>; OFFLOAD],
    tables: Vec<Vec<Extent>>,
    link: usize,
}

impl<'a> Peers<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        let (mut choices, mut arena) = (Choices::new(input), Arena::default());
        let (config, window) = (config(&mut choices), arena.take(BUFFER_BYTES));
        let reach = choices.pick(&[Reach::Mapped, Reach::Remote, Reach::Served]);
        let (agreeable, fronts, offload_slot, last_sent, echoes, tables, link) = Default::default();
        Self {
            choices,
            arena,
            config,
            is_worker: false,
            reach,
            window,
            agreeable,
            fronts,
            offload_slot,
            last_sent,
            echoes,
            tables,
            link,
        }
    }

    /// Any call, which most of the peers' frames will agree with from now on.
    fn call(&mut self) -> Call {
        let call = self.choices.call();
        let mut theirs = call;
        if theirs.collective.is_tagged() {
            (theirs.collective, theirs.root) = (Collective::Receive, self.config.rank());
        }
        self.agreeable = Fingerprint::of(&theirs);
        call
    }

    /// A staged call's lengths are a host's word. Any other call has memory of the length it says.
    pub fn command(&mut self, location: Location) -> Command {
        let (call, ranks) = (self.call(), self.config.ranks());
        let [(input, input_extents), (output, output_extents)] = [(); 2].map(|()| {
            let len = self.choices.length(&call, ranks);
            let span = match location {
                Location::Staged => Span { len, ..Span::EMPTY },
                _ => self.arena.take(BUFFER_BYTES.min(len as usize)).span,
            };
            let table = if call.collective.is_uneven() { self.table() } else { Vec::new() };
            let extents = Span::private(table.as_ptr().cast(), size_of_val(&table[..]));
            self.tables.push(table);
            (span, extents)
        });
        let choices = &mut self.choices;
        let mut command = Command::new(call, input, output);
        (command.input_extents, command.output_extents) = (input_extents, output_extents);
        (command.location, command.in_place) = (location, choices.is_rare());
        if choices.is_rare() {
            command.share = Share { index: choices.number() as u16, of: choices.number() as u16 };
        }
        command
    }

    fn table(&mut self) -> Vec<Extent> {
        let Self { choices, config, .. } = self;
        (0..config.ranks()).map(|_| Extent::new(choices.number(), choices.number())).collect()
    }

    fn remote_key(&mut self) -> MaybeRemoteKey {
        MaybeRemoteKey::new((!self.choices.is_rare()).then(RemoteKey::zeroed))
    }

    fn descriptor(&mut self, call: &Call) -> Descriptor {
        let buffers = [(); 2].map(|()| HostBuffer {
            len: Le64::new(self.choices.length(call, self.config.ranks())),
            remote_key: self.remote_key(),
            has_extents: self.choices.is_rare().into(),
        });
        let workers = Le32::new(self.choices.number() as u32 ^ 1);
        let (in_place, number) = (self.choices.byte() % 2, Le64::new(self.choices.number()));
        Descriptor { buffers, in_place, workers, number }
    }

    /// What a host or a DPU might send the other.
    fn offload_frame(&mut self) -> Option<Incoming> {
        use FrameKind as Kind;
        let kinds = [
            Kind::Descriptor,
            Kind::Extents,
            Kind::Fetched,
            Kind::Fetch,
            Kind::Store,
            Kind::Completion,
        ];
        let kind = *kinds.get(usize::from(self.choices.byte() % 8).checked_sub(1)?)?;
        let mut header = Header::new(kind, self.choices.number() as u32, self.choices.number());
        self.offload_slot = match kind {
            Kind::Descriptor => {
                let call = self.call();
                header.fingerprint = Fingerprint::of(&call);
                bytemuck::bytes_of(&self.descriptor(&call)).to_vec()
            }
            Kind::Extents => bytemuck::cast_slice(&self.table()).to_vec(),
            Kind::Fetch => {
                let (buffer, len) = (self.choices.number() as u8, Le64::new(self.choices.number()));
                bytemuck::bytes_of(&Fetch { buffer, len, reply_to: self.remote_key() }).to_vec()
            }
            _ => vec![1; self.choices.number() as usize % (SEGMENT_BYTES + 1)],
        };
        if self.choices.is_rare() {
            header = self.choices.pod();
        }
        let payload = (!self.choices.is_rare()).then_some(self.offload_slot.as_ptr());
        Some(Incoming { header, len: self.offload_slot.len(), payload })
    }

    fn check_operand(&self, view: View) {
        if !self.is_worker || view.len() > VOTE_BYTES {
            self.arena.check(view);
        }
    }

    fn transfer(&mut self, local: View) -> Started {
        assert!(local.len() <= SEGMENT_BYTES);
        self.arena.check(local);
        Ok((!self.choices.is_spent()).then_some(Ticket(self.choices.byte().into())))
    }

    /// What this rank last sent, perhaps with a word changed. Little else would get past a vote.
    fn echo(&mut self) -> Incoming {
        let (header, mut payload) = self.last_sent.clone();
        if self.choices.is_rare()
            && let Some(word) =
                payload.chunks_exact_mut(8).nth(usize::from(self.choices.byte() % 8))
        {
            word.copy_from_slice(&self.choices.number().to_le_bytes());
        }
        let slot = &mut self.echoes[self.link];
        *slot = payload;
        Incoming { header, len: slot.len(), payload: Some(slot.as_ptr()) }
    }

    fn frame(&mut self) -> Option<Incoming> {
        if self.link == OFFLOAD {
            return self.offload_frame();
        }
        let choices = &mut self.choices;
        use FrameKind::{Announce, Data, Probe, PutCts, Tagged, TaggedCts, TaggedRts, ZeroCopyCts};
        let kinds = [Data, Announce, PutCts, TaggedCts, Tagged, Probe, TaggedRts, ZeroCopyCts];
        let Some(&kind) = kinds.get(usize::from(choices.byte() % 16).checked_sub(1)?) else {
            return Some(self.echo());
        };
        let header = Header {
            kind: kind as u8,
            sequence: Le32::new(choices.number() as u32),
            fingerprint: if choices.is_rare() { choices.pod() } else { self.agreeable },
            value: Le64::new(choices.number()),
            ..Header::default()
        };
        let len = choices.number() as usize % (SEGMENT_BYTES + 1);
        Some(Incoming { header, len, payload: (!choices.is_rare()).then_some(SLOT.as_ptr()) })
    }
}

// SAFETY: it gives no addresses, and hands out no block twice.
unsafe impl Transport for Peers<'_> {
    type Link = Self;

    fn link(&mut self, peer: Rank, channel: Channel) -> Option<&mut Self> {
        self.link = 2 * peer as usize + channel as usize;
        Some(self)
    }

    fn address(&mut self, _: Span) -> Option<*mut u8> {
        None
    }

    fn borrow_scratch(&mut self, _: ScratchUse, bytes: usize) -> Result<Option<View>, Fault> {
        assert!(bytes <= self.config.scratch_bytes());
        Ok((!self.choices.is_rare()).then(|| self.arena.take(bytes)))
    }

    fn return_scratch(&mut self, _: ScratchUse, block: View) {
        self.arena.take_back(block);
    }

    unsafe fn stage(&mut self, _: Direction, _: HostPiece, scratch: View) -> Started {
        self.transfer(scratch)
    }

    fn is_staged(&mut self, _: Direction, _: Ticket) -> Result<bool, LinkError> {
        Ok(true)
    }
}

impl Bridge for Peers<'_> {
    fn offload_link(&mut self, _: usize) -> &mut Self {
        self.link = OFFLOAD;
        self
    }

    fn reach(&mut self, _: usize) -> Reach {
        self.reach
    }
}

// SAFETY: a payload is part of a slot, and a window part of the arena.
unsafe impl Link for Peers<'_> {
    unsafe fn send(&mut self, frame: Outgoing<'_>) -> Result<Sent, LinkError> {
        assert!(frame.payload.len() <= SEGMENT_BYTES);
        let carries_data =
            [FrameKind::Data, FrameKind::Tagged, FrameKind::Fetched, FrameKind::Store];
        if carries_data.map(|kind| kind as u8).contains(&frame.header.kind) {
            self.check_operand(frame.payload);
            // SAFETY: the caller vouches for the payload.
            let bytes =
                unsafe { std::slice::from_raw_parts(frame.payload.address, frame.payload.len()) };
            self.last_sent = (*frame.header, bytes.to_vec());
        }
        let answers = [Sent::Copied, Sent::Reading(Ticket(0)), Sent::ZeroCopy(Ticket(0))];
        Ok(if self.choices.is_spent() { Sent::Refused } else { self.choices.pick(&answers) })
    }

    fn is_done(&mut self, _: Ticket) -> Result<bool, LinkError> {
        Ok(!self.choices.is_rare())
    }

    fn peek(&mut self) -> Result<Option<Incoming>, LinkError> {
        self.fronts[self.link] = self.fronts[self.link].or_else(|| self.frame());
        Ok(self.fronts[self.link])
    }

    fn release(&mut self) -> Result<(), LinkError> {
        self.fronts[self.link].take().expect("there is no frame to release");
        Ok(())
    }

    unsafe fn expose(&mut self, window: View, _: Access) -> Result<Option<RemoteKey>, LinkError> {
        self.check_operand(window);
        Ok(Some(RemoteKey { len: Le64::new(window.span.len), token: [0; 48] }))
    }

    fn map(&mut self, _: &RemoteKey) -> Result<Option<View>, LinkError> {
        // It ends at a guard, whatever length the peer gives it.
        let len = self.choices.number().min(self.window.span.len);
        Ok(self
            .window
            .part(self.window.span.len - len, len)
            .filter(|_| self.link != OFFLOAD || self.reach == Reach::Mapped))
    }

    fn is_one_sided(&self) -> bool {
        self.reach == Reach::Remote
    }

    unsafe fn read(&mut self, _: &RemoteKey, _: u64, into: View) -> Started {
        self.transfer(into)
    }

    unsafe fn write(&mut self, _: &RemoteKey, _: u64, from: View) -> Started {
        self.transfer(from)
    }
}

fn config(choices: &mut Choices) -> Config {
    let (ranks, hosts) = (2 + choices.byte() % 7, 1 + choices.byte() % 4);
    let topology = Topology::new((0..ranks).map(|rank| rank % hosts));
    let geometry = Geometry::new(SEGMENT_BYTES as u32, choices.pick(&[1, 2, 4])).unwrap();
    let mut config = Config::new((choices.byte() % ranks).into(), topology, geometry).unwrap();
    config.tuning.algorithm = Algorithm::from_code(choices.byte() % 16);
    (config.stages, config.put_from_bytes) = (true, choices.number());
    config
}
