//! A communicator on a host, or on one worker of its daemon: the production code, polled and closed
//! as its real owner does that.

use outrigger_core::engine::{Command, Engine, Fault, Token};
use outrigger_core::link::{Link, LinkError};
use outrigger_core::mux::CommunicatorId;
use outrigger_core::offload::{Client, Proxy};
use outrigger_core::wire::FrameKind;

use crate::chance::{Actor, Agenda};
use crate::communicator::Communicator;
use crate::network::{LinkId, Network};
use crate::port::{Port, Routes, id_of};
use crate::staging::{Access, Pool};

enum Role {
    Host(Box<Engine>, Client),
    Worker(Box<Proxy>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Open,
    Closing,
    /// Nothing can touch its memory.
    Closed,
}

pub struct Member {
    role: Role,
    pub routes: Routes,
    pub phase: Phase,
    pub is_probing: bool,
    /// A cached call that is polled by itself, as a blocking caller does, and how many more times.
    brief: Option<(Token, u64)>,
    /// The links on which a peer waits to be cleared.
    pub requests: Vec<LinkId>,
}

impl Member {
    /// `None` if the node's rank is not in the communicator, which has this `index`.
    pub fn new(
        network: &mut Network,
        node: usize,
        (index, communicator): (usize, &Communicator),
    ) -> Option<Self> {
        let (job, team) = (network.job, node / network.job.ranks() as usize);
        let rank = communicator.rank_of(job.rank_of(node))?;
        let peers = Vec::from_iter(communicator.ranks.iter().map(|&it| job.counterpart(node, it)));
        let right = peers[(rank as usize + 1) % peers.len()];
        let mut routes = Routes { communicator: index, node, peers, right, ..Routes::default() };
        let config = communicator.config(job, rank);
        let best_grade = network.agenda.dice.pick(&[0, 0, 0, 0, 0, 0, 1, 9]);
        let port = &mut Port::new(network, &mut routes);
        let role = match team {
            0 => Role::Host(
                Engine::borrowing(config).into(),
                Client::new(job.geometry, job.workers, port),
            ),
            _ => Role::Worker(Proxy::new(config, team as u16 - 1, best_grade).into()),
        };
        Some(Self {
            role,
            routes,
            phase: Phase::Open,
            is_probing: false,
            brief: None,
            requests: Vec::new(),
        })
    }

    pub fn id(&self) -> CommunicatorId {
        id_of(self.routes.communicator, self.routes.node)
    }

    pub fn engine(&self) -> &Engine {
        match &self.role {
            Role::Host(engine, _) => engine,
            Role::Worker(proxy) => proxy.engine(),
        }
    }

    /// Whether `fault` only says that its host has finished.
    pub fn is_dismissed_by(&self, fault: Fault) -> bool {
        let is_idle = matches!(&self.role, Role::Worker(proxy) if proxy.in_flight() == 0);
        is_idle && fault == Fault::Host(LinkError::Closed)
    }

    /// Returns how many completions the call will have.
    ///
    /// # Safety
    ///
    /// The command's memory must last as long as the world.
    pub unsafe fn submit(
        &mut self,
        token: Token,
        command: &Command,
        network: &mut Network,
    ) -> usize {
        let Role::Host(engine, client) = &mut self.role else { panic!("a worker makes no calls") };
        let polls = network.agenda.dice.pick(&[0, 1, 3, 50]);
        let is_alone = polls > 0 && engine.in_flight() == 0;
        let port = &mut Port::new(network, &mut self.routes);
        self.brief = None;
        // SAFETY: the caller's promise, and the engine has checked what the client is given.
        unsafe {
            if is_alone && engine.submit_cached(token, command, port) {
                self.brief = Some((token, polls));
                return 1;
            }
            engine.submit(token, command, port).unwrap();
            if command.call.offloaded {
                client.submit(token, command, engine.submitted(), port);
            }
        }
        1 + usize::from(command.call.offloaded)
    }

    /// Returns whether anything moved.
    pub fn poll(
        &mut self,
        network: &mut Network,
        pool: &mut Pool,
        completed: &mut Vec<Token>,
    ) -> Result<bool, Fault> {
        let (id, node, now) = (self.id(), self.routes.node, network.agenda.now);
        let port = &mut Port::new(network, &mut self.routes);
        let moved = match &mut self.role {
            Role::Worker(proxy) => {
                // SAFETY: what a port maps lasts as long as the world.
                unsafe { proxy.poll(port, &mut Access { pool, id, now }, drop) }?
            }
            Role::Host(engine, _) if self.brief.is_some() => {
                let (token, polls) = self.brief.unwrap();
                let (_, is_over) = engine.poll_cached(port)?;
                self.brief = (!is_over && polls > 1).then_some((token, polls - 1));
                completed.extend(is_over.then_some(token));
                true
            }
            Role::Host(engine, client) => {
                let moved = engine.poll(port)? | (self.is_probing && engine.probe(port)?);
                completed.extend(std::iter::from_fn(|| engine.completed()));
                let is_left_alone = !client.needs_host() && !client.is_serving();
                let served = client.poll(port, |it| completed.push(it)).map_err(Fault::Host)?;
                let is_needed = is_left_alone && client.is_serving();
                assert!(!is_needed, "a DPU needs a host that may be asleep");
                moved | served
            }
        };
        if let Some(time) = pool.retries_at(id).filter(|&time| time > now) {
            network.agenda.wake_in(Actor::Retry(node, self.routes.communicator), time - now);
        }
        let begun = self.engine().begun();
        self.requests.retain(|&link| !network.get(link).0.clear(id, begun));
        Ok(moved)
    }

    /// Goes on closing, and returns whether that is done. A worker lets go of its host last, since it
    /// may have passed the host's windows on to its peers.
    pub fn close(&mut self, network: &mut Network, pool: &mut Pool) -> bool {
        let (id, node) = (self.id(), self.routes.node);
        let is_quiesced = match self.role {
            Role::Host(..) => network.close(node, id, false) & network.close(node, id, true),
            Role::Worker(_) => network.close(node, id, false) && network.close(node, id, true),
        };
        if is_quiesced {
            self.phase = Phase::Closed;
            self.routes.scratch.take_all_back();
            pool.forget(id);
        }
        is_quiesced
    }

    /// After calls that all went well, it has given back all that it took.
    pub fn check_is_idle(&self, pool: &Pool, agenda: &mut Agenda) {
        let Routes { node, scratch, open_windows, peers, announced, heard, .. } = &self.routes;
        assert_eq!(*open_windows, 0, "node {node} did not revoke a remote key");
        assert!(scratch.is_all_back() && !pool.serves(self.id()), "node {node} holds memory");
        // Ranks that disagree may never talk, unless each call is compared with the next rank's.
        let calls = self.engine().config().calls_before + 1..=self.engine().submitted();
        let is_untold = |call: &u32| peers.len() > 1 && !announced.contains(call);
        for call in calls.clone().map(|call| call as u32).filter(is_untold) {
            agenda.count("announcement left out");
            assert!(heard.contains(&call), "node {node} and its neighbour did not compare {call}");
            let is_last = call == *calls.end() as u32;
            assert!(
                is_last || !is_untold(&call.wrapping_add(1)),
                "node {node} is silent at {call}"
            );
        }
    }

    /// When its communicator is at rest after such calls, only probes may remain for it.
    pub fn check_all_is_taken(&mut self, network: &mut Network) {
        let (node, channels) = (self.routes.node, self.routes.channels.clone());
        let mut port = Port::new(network, &mut self.routes);
        for (other, kind) in channels.into_keys() {
            let link = port.channel(other, kind).unwrap();
            while let Ok(Some(frame)) = link.peek() {
                assert_eq!(frame.header.kind, FrameKind::Probe as u8, "node {node} left a frame");
                link.release().unwrap();
            }
        }
    }
}
