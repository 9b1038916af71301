//! A job as the command shows it, put together from its processes' reports. This is also its JSON.
//!
//! A rank here is always a rank of the job, which is its place in the job's report.

use std::collections::{BTreeMap, HashMap};

use outrigger_fabric::connect::PeerId;
use outrigger_fabric::job::inspect::{
    CallReport, CommunicatorName, CommunicatorReport, DaemonReport, MemberReport, ProcessReport,
    Reply,
};
use outrigger_fabric::session::JobId;
use serde::Serialize;

use super::culprit::{self, Culprit};
use super::links::{self, Link};
use super::local::LocalJob;
use super::stragglers::{self, Straggler};

/// The most ranks that one call is said to wait for.
const MOST_AWAITED: usize = 16;

#[derive(Serialize)]
pub struct Job {
    pub id: JobId,
    pub uid: u32,
    pub command: String,
    pub ranks: Vec<Rank>,
    /// The worst comes first.
    pub stragglers: Vec<Straggler>,
    pub culprit: Culprit,
}

#[derive(Serialize)]
pub struct Rank {
    pub rank: usize,
    pub host: String,
    pub pid: Option<u32>,
    pub state: State,
    pub communicators: Vec<Communicator>,
    pub links: Vec<Link>,
    pub daemon: Option<DaemonReport>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[display("answers")]
    Answering,
    /// Only this host's kernel can tell.
    #[display("is stopped")]
    Stopped,
    #[display("does not answer in time, though it is not stopped")]
    Slow,
    #[display("is stopped or cut off")]
    Silent,
    #[display("has no threads and is not calling progress, or is stopped or cut off")]
    SilentWithoutThreads,
    #[display("has left or died")]
    Gone,
    #[display("could not be asked in time")]
    NotAsked,
}

/// One rank's side of a communicator.
#[derive(Serialize)]
pub struct Communicator {
    pub name: String,
    pub own_rank: u32,
    pub size: u32,
    pub collectives: u64,
    pub offloaded_calls: u64,
    pub offloaded_bytes: u64,
    pub current: Option<Wait>,
    pub failure: Option<String>,
}

#[derive(Serialize)]
pub struct Wait {
    pub call: String,
    pub number: Option<u64>,
    pub waited_s: f64,
    pub waits_for: Vec<usize>,
    /// Whether every rank is known to have made this collective.
    pub is_made_by_all: bool,
}

/// The reports of a job, indexed.
pub struct Reports<'a> {
    pub members: &'a [MemberReport],
    /// Each endpoint's rank, and its index among that rank's endpoints.
    ranks: HashMap<PeerId, (usize, usize)>,
    /// The side of each rank that has answered.
    pub communicators: BTreeMap<CommunicatorName, BTreeMap<usize, &'a CommunicatorReport>>,
}

impl<'a> Reports<'a> {
    pub fn new(members: &'a [MemberReport]) -> Self {
        let mut ranks = HashMap::new();
        let mut communicators = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (rank, member) in members.iter().enumerate() {
            let siblings = process(member).into_iter().flat_map(|process| &process.siblings);
            let endpoints = [&member.endpoint].into_iter().chain(siblings).enumerate();
            ranks.extend(endpoints.map(|(index, &endpoint)| (endpoint, (rank, index))));
            for side in process(member).iter().flat_map(|process| &process.communicators) {
                communicators.entry(side.name).or_default().insert(rank, side);
            }
        }
        Self { members, ranks, communicators }
    }

    pub fn rank_of(&self, endpoint: PeerId) -> Option<usize> {
        self.ranks.get(&endpoint).map(|&(rank, _)| rank)
    }

    /// The job's rank that is a communicator's rank 0, and that rank's id for it.
    pub fn name(&self, (leader, id): CommunicatorName) -> String {
        match self.ranks.get(&leader) {
            Some((rank, 0)) => format!("{rank}.{id}"),
            Some((rank, endpoint)) => format!("{rank}.{endpoint}.{id}"),
            None => format!("{leader:x}.{id}"),
        }
    }

    fn wait(&self, side: &CommunicatorReport, call: &CallReport) -> Wait {
        let sides = &self.communicators[&side.name];
        let (mut waits_for, mut is_made_by_all) = (Vec::new(), false);
        if let Some(number) = call.number {
            let listed = sides.values().map(|it| &it.members).find(|it| !it.is_empty());
            let have_all_answered = sides.len() == side.size as usize;
            let members = match listed {
                _ if have_all_answered => Vec::new(),
                Some(listed) => listed.iter().filter_map(|&it| self.rank_of(it)).collect(),
                // Some member is missing, and may be any rank that is silent.
                None => (0..self.members.len()).collect(),
            };
            let is_silent = |&rank: &usize| matches!(self.members[rank].reply, Reply::Silent);
            let behind = sides.iter().filter(|(_, it)| it.calls < number).map(|(&rank, _)| rank);
            waits_for
                .extend(members.into_iter().filter(is_silent).chain(behind).take(MOST_AWAITED));
            is_made_by_all = waits_for.is_empty() && have_all_answered;
        }
        if waits_for.is_empty() {
            waits_for.extend(call.peer.and_then(|peer| self.rank_of(peer)));
        }
        let (number, waited_s) = (call.number, seconds(call.duration_us));
        Wait { call: call.call.clone(), number, waited_s, waits_for, is_made_by_all }
    }

    fn communicator(&self, side: &CommunicatorReport) -> Communicator {
        Communicator {
            name: self.name(side.name),
            own_rank: side.rank,
            size: side.size,
            collectives: side.calls,
            offloaded_calls: side.offloaded_calls,
            offloaded_bytes: side.offloaded_bytes,
            current: side.current.as_ref().map(|call| self.wait(side, call)),
            failure: side.failure.clone(),
        }
    }
}

impl Job {
    /// The `earlier` report, which may be empty, gives the rates.
    pub fn new(local: &LocalJob, report: &[MemberReport], earlier: &[MemberReport]) -> Self {
        let reports = Reports::new(report);
        let earlier: HashMap<_, _> = earlier.iter().map(|it| (it.endpoint, process(it))).collect();
        let describe = |(rank, member): (usize, &MemberReport)| {
            let own = process(member);
            let here = local.processes.iter().find(|it| it.endpoint == member.endpoint);
            let state = match member.reply {
                Reply::Here(_) => State::Answering,
                _ if here.is_some_and(|it| local.stopped_pids.contains(&it.pid)) => State::Stopped,
                Reply::Silent if member.is_threadless => State::SilentWithoutThreads,
                Reply::Silent if here.is_some() => State::Slow,
                Reply::Silent => State::Silent,
                Reply::Gone => State::Gone,
                Reply::NotAsked => State::NotAsked,
            };
            let mut sides = Vec::from_iter(own.iter().flat_map(|it| &it.communicators));
            sides.sort_by_key(|side| (reports.ranks.get(&side.name.0), side.name.1));
            let before = earlier.get(&member.endpoint).copied().flatten();
            Rank {
                rank,
                host: member.host.clone(),
                pid: here.map(|it| it.pid).or(own.map(|it| it.pid)),
                state,
                communicators: sides.iter().map(|side| reports.communicator(side)).collect(),
                links: own.map(|own| links::describe(&reports, own, before)).unwrap_or_default(),
                daemon: own.and_then(|it| it.daemon.clone()),
            }
        };
        let ranks = Vec::from_iter(report.iter().enumerate().map(describe));
        let (stragglers, culprit) = (stragglers::rank(&reports), culprit::find(&ranks));
        let LocalJob { id, uid, .. } = *local;
        Self { id, uid, command: local.command.clone(), ranks, stragglers, culprit }
    }
}

impl Rank {
    pub fn waits(&self) -> impl Iterator<Item = (&Communicator, &Wait)> {
        self.communicators.iter().filter_map(|it| Some((it, it.current.as_ref()?)))
    }
}

pub fn process(member: &MemberReport) -> Option<&ProcessReport> {
    if let Reply::Here(process) = &member.reply { Some(process) } else { None }
}

pub fn seconds(microseconds: u64) -> f64 {
    microseconds as f64 / 1e6
}
