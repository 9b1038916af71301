//! Two hosts and their DPUs in one thread, which counts every poll and every use of a link.

use std::task::Poll;

use outrigger_core::Rank;
use outrigger_core::call::{Call, Collective};
use outrigger_core::engine::{
    Channel, Command, Config, Engine, Fault, Location, Refusal, ScratchUse, Transport,
};
use outrigger_core::link::Geometry;
use outrigger_core::memory::{Span, View};
use outrigger_core::offload::{Bridge, Client, Priority, Proxy, Reach, Staging};
use outrigger_core::reduce::DataType;
use outrigger_core::schedule::Topology;

use crate::queue::{QueueLink, QueueTransport};

pub struct Links {
    peer: QueueTransport,
    offload: QueueTransport,
    /// By [`ScratchUse`].
    scratch: [Vec<u8>; 3],
    uses: u64,
}

// SAFETY: it has no regions, and each purpose has a block of its own.
unsafe impl Transport for Links {
    type Link = QueueLink;

    fn link(&mut self, peer: Rank, channel: Channel) -> Option<&mut QueueLink> {
        self.uses += 1;
        self.peer.link(peer, channel)
    }

    fn address(&mut self, _: Span) -> Option<*mut u8> {
        None
    }

    fn borrow_scratch(&mut self, purpose: ScratchUse, _: usize) -> Result<Option<View>, Fault> {
        let block = &mut self.scratch[purpose as usize];
        Ok(Some(View::private(block.as_mut_ptr(), block.len())))
    }
}

impl Bridge for Links {
    fn offload_link(&mut self, _: usize) -> &mut QueueLink {
        self.uses += 1;
        self.offload.link(0, Channel::Collective).unwrap()
    }

    fn reach(&mut self, _: usize) -> Reach {
        Reach::Served
    }
}

/// Every call here is small enough to borrow from the transport.
struct NoStaging;

// SAFETY: it reserves nothing.
unsafe impl Staging for NoStaging {
    fn next_priority(&mut self) -> Priority {
        Priority::default()
    }

    fn reserve(&mut self, _: Priority, _: &[usize]) -> Poll<Option<(usize, View)>> {
        Poll::Ready(None)
    }

    fn release(&mut self, _: bool) {}

    fn admit(&mut self, _: ScratchUse) -> bool {
        true
    }

    fn dismiss(&mut self, _: ScratchUse) {}
}

pub struct Member {
    pub engine: Engine,
    pub client: Client,
    pub proxy: Proxy,
    pub host_links: Links,
    dpu_links: Links,
    /// An element for each call, which is never moved.
    pub data: Vec<u64>,
    is_offloaded: bool,
    pub is_probing: bool,
    /// The completions that are still to come.
    pub unfinished: usize,
    polls: u64,
}

impl Member {
    /// Submits a call on element `index` of the data.
    pub fn try_post(&mut self, what: Collective, tag: u64, index: usize) -> Result<(), Refusal> {
        assert!(index < self.data.len());
        let span = Span::private(self.data.as_mut_ptr().wrapping_add(index).cast(), 8);
        let peer = 1 - self.engine.config().rank();
        let call = Call::new(what, DataType::U64, 1);
        let mut command = match what {
            Collective::Send => Command::new(call.with_root(peer), span, Span::EMPTY),
            Collective::Receive => Command::new(call.with_root(peer), Span::EMPTY, span),
            _ => Command::in_place(call, span),
        };
        command.tag = tag;
        // SAFETY: the member keeps the data, and the tests leave an element to its call.
        unsafe { self.submit(index as u64, command) }
    }

    /// # Safety
    ///
    /// The command's memory must be left to it until it has finished.
    pub unsafe fn submit(&mut self, token: u64, mut command: Command) -> Result<(), Refusal> {
        if self.is_offloaded {
            (command.call.offloaded, command.location) = (true, Location::Offloaded);
        }
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.engine.submit(token, &command, &mut self.host_links)?;
            if self.is_offloaded {
                self.client.submit(token, &command, self.engine.submitted(), &mut self.host_links);
            }
        }
        self.unfinished += 1 + usize::from(self.is_offloaded);
        Ok(())
    }

    pub fn post(&mut self, what: Collective, tag: u64, index: usize) {
        self.try_post(what, tag, index).unwrap();
    }

    pub fn poll(&mut self) -> Result<bool, Fault> {
        self.polls += 1;
        let links = &mut self.host_links;
        let polled = self.engine.poll(links);
        self.unfinished -= std::iter::from_fn(|| self.engine.completed()).count();
        let mut moved = polled? | (self.is_probing && self.engine.probe(links)?);
        moved |= self.client.poll(links, |_| self.unfinished -= 1).map_err(Fault::Host)?;
        // SAFETY: the links are always the same, and map nothing.
        Ok(moved | unsafe { self.proxy.poll(&mut self.dpu_links, &mut NoStaging, drop) }?)
    }
}

pub struct Pair(pub [Member; 2]);

impl Pair {
    /// Each rank's data has `elements`, which start as their indices.
    pub fn new(elements: usize, is_offloaded: bool) -> Self {
        let geometry = Geometry::new(4096, 2).unwrap();
        let member = |rank, host_peer, dpu_peer| {
            let config = Config::new(rank, Topology::new(["one", "two"]), geometry).unwrap();
            let scratch = || [(); 3].map(|()| vec![0; 64 << 10]);
            let links = |peer, offload| Links { peer, offload, scratch: scratch(), uses: 0 };
            let [up, down] = QueueTransport::pair(geometry);
            let mut host_links = links(host_peer, down);
            Member {
                engine: Engine::borrowing(config.clone()),
                client: Client::new(geometry, 1, &mut host_links),
                proxy: Proxy::new(config, 0, 0),
                host_links,
                dpu_links: links(dpu_peer, up),
                data: (0..elements as u64).collect(),
                is_offloaded,
                is_probing: false,
                unfinished: 0,
                polls: 0,
            }
        };
        let ([a, b], [c, d]) = (QueueTransport::pair(geometry), QueueTransport::pair(geometry));
        Self([member(0, a, c), member(1, b, d)])
    }

    /// Polls until nothing moves.
    pub fn settle(&mut self) -> Result<(), Fault> {
        while self.0[0].poll()? | self.0[1].poll()? {}
        Ok(())
    }

    pub fn finish(&mut self) {
        self.settle().unwrap();
        for member in &self.0 {
            assert_eq!(member.unfinished, 0, "it hangs in {:?}", member.engine.stall());
            assert_eq!((member.engine.in_flight(), member.proxy.in_flight()), (0, 0));
        }
    }

    pub fn work(&self) -> u64 {
        self.0.iter().map(|it| it.polls + it.host_links.uses + it.dpu_links.uses).sum()
    }
}
