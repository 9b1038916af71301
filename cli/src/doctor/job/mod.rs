//! `outrigger doctor --job`: the ranks try their daemons and their rails, and rank 0 reports.

mod daemons;
mod report;
mod schedule;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outrigger_core::Rank;
use outrigger_fabric::job::{Bootstrap, Group, Launch, Rounds};
use outrigger_fabric::link::verbs::{Availability, availability};
use outrigger_fabric::paths::RailCheck;
use outrigger_fabric::settings::Settings;
use outrigger_fabric::timeouts::{CHECK_VERDICT, DEFAULT_CHECK};
use outrigger_fabric::{Error, Result};
use serde::{Deserialize, Serialize};

use self::report::Report;
use self::schedule::Round;
use super::{Check, Severity, check_machine, conclude};

/// Rank 0's count for all.
#[derive(Clone, Copy, clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// Try every pair of ranks, also in a job of more than 8
    #[arg(long, requires = "job")]
    all_pairs: bool,
    /// List every pair that was tried, and not only the worst
    #[arg(short, long, requires = "job")]
    verbose: bool,
    /// The most seconds that one pair's rails may take, and the same for their daemons
    #[arg(long, requires = "job", default_value_t = DEFAULT_CHECK.as_secs() as u16)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=3600))]
    seconds: u16,
}

#[derive(Serialize, Deserialize)]
enum Observation {
    /// A problem with a rank's machine or settings.
    Problem(Rank, Check),
    Trial(Trial),
}

#[derive(Serialize, Deserialize)]
struct Trial {
    ends: Ends,
    check: RailCheck,
}

#[derive(Clone, Serialize, Deserialize)]
enum Ends {
    Ranks([Rank; 2]),
    /// A rank and its daemon, which has this address.
    Daemon(Rank, String),
    /// The daemons of two ranks.
    Daemons([Rank; 2]),
}

pub fn main(options: Options) -> Result<ExitCode> {
    let settings = Settings::from_env();
    let launch = Launch::from_env(&settings.clone().unwrap_or_default());
    let launch = launch.and_then(|launch| launch.check_identity().map(|()| launch));
    let launch = launch.map_err(|error| settings.clone().err().unwrap_or(error))?;
    let mut checks = check_machine();
    let bootstrap = Bootstrap::new(settings.map(Arc::new), Ok(options))?;
    let settings = &Arc::clone(&bootstrap.settings);
    let (group, options) = match bootstrap.rendezvous(&launch) {
        Ok((group, options)) => (group, options[0]),
        Err(error) if launch.rank == 0 => {
            checks.push(Check::new("job", error).fails("the ranks must meet before any check"));
            return conclude(&checks);
        }
        Err(error) => return Err(error),
    };

    let machines = Vec::from_iter(group.members().iter().map(|it| it.address.node.machine));
    let schedule = schedule::rounds(&machines, options.all_pairs);
    let time = Duration::from_secs(options.seconds.into());
    let mut rank =
        Examiner { group: &group, settings, local_rank: launch.local_rank, time, all: Vec::new() };
    let outcome = group.control.tasks().run(rank.run(&checks, &schedule));
    if launch.rank != 0 {
        // A launcher would answer a failure by ending rank 0, before that has printed.
        let is_unreported = |error: &Error| error.ranks().contains(&0);
        return outcome.err().filter(is_unreported).map_or(Ok(ExitCode::SUCCESS), Err);
    }
    let hosts = group.members().iter().map(|it| it.address.node.name.as_str()).collect();
    let expects_rdma =
        settings.transport.is_none() && availability(settings) == Availability::Usable;
    let report = Report { hosts, expects_rdma, is_verbose: options.verbose };
    checks.extend(report.checks(rank.all, outcome));
    conclude(&checks)
}

struct Examiner<'a> {
    group: &'a Group,
    settings: &'a Settings,
    local_rank: u32,
    /// For each step.
    time: Duration,
    /// On rank 0, the observations of all ranks.
    all: Vec<Observation>,
}

impl Examiner<'_> {
    /// Stops after the round in which a rank is lost, since a launcher will soon end the others.
    async fn run(&mut self, own: &[Check], schedule: &[Round]) -> Result<()> {
        let (rank, settings) = (self.group.rank(), self.settings);
        let mut rounds = Rounds::begin(self.group).await?;
        let problems = own.iter().filter(|check| check.severity != Severity::Fine);
        let problems = problems.map(|check| Observation::Problem(rank, check.clone())).collect();
        rounds.end(problems, Instant::now() + settings.connect_timeout, &mut self.all).await?;

        let deadline = Instant::now() + self.time + CHECK_VERDICT;
        let daemon = settings.daemon(self.local_rank).ok().filter(|_| settings.offload.enabled);
        let own = daemon.map(|daemon| Trial {
            ends: Ends::Daemon(rank, daemon.to_string()),
            check: daemons::check_own(self.local_rank, self.time),
        });
        let has_daemon = own.as_ref().is_some_and(|trial| trial.check.rates.is_ok());
        rounds.end(Vec::from_iter(own.map(Observation::Trial)), deadline, &mut self.all).await?;

        let steps = if settings.offload.enabled { 2 } else { 1 };
        for round in schedule {
            let deadline = Instant::now() + steps * (self.time + CHECK_VERDICT) + CHECK_VERDICT;
            let mut found = Vec::new();
            if let Some(&pair) = round.iter().find(|pair| pair.contains(&rank)) {
                let trials = self.examine(&mut rounds, pair, has_daemon).await;
                found.extend(trials.into_iter().map(Observation::Trial));
            }
            rounds.end(found, deadline, &mut self.all).await?;
        }
        Ok(())
    }

    /// The lower rank reports for both, unless they could not meet.
    async fn examine(
        &self,
        rounds: &mut Rounds<'_>,
        pair: [Rank; 2],
        has_daemon: bool,
    ) -> Vec<Trial> {
        let leads = self.group.rank() == pair[0];
        let (peer, deadline) = (pair[usize::from(leads)], Instant::now() + self.time);
        let between_ranks = |check| Trial { ends: Ends::Ranks(pair), check };
        let mut control = match rounds.meet(peer, deadline).await {
            Ok(control) => control,
            Err(error) => return vec![between_ranks(RailCheck::failed(None, error))],
        };
        let checks = rounds.check_rails(&mut control, peer, self.local_rank).await;
        let mut trials = Vec::from_iter(checks.into_iter().map(between_ranks));
        // An offloaded job needs its hosts' links too, so a fault there would only be seen again.
        let may_offload = has_daemon && trials.iter().all(|trial| trial.check.rates.is_ok());
        control.deadline = deadline.max(Instant::now()) + CHECK_VERDICT;
        if self.settings.offload.enabled
            && control.exchange(&may_offload).await == Ok(true)
            && may_offload
        {
            control.deadline = Instant::now() + self.time;
            let check = daemons::check_pair(control, leads, self.local_rank, self.time);
            trials.push(Trial { ends: Ends::Daemons(pair), check });
        }
        if leads { trials } else { Vec::new() }
    }
}
