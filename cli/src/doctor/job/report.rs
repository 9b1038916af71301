//! Turns a job's observations into a report whose length does not grow with the job.

use std::collections::{BTreeMap, BTreeSet};

use outrigger::Transport;
use outrigger_core::Rank;
use outrigger_fabric::Result;
use outrigger_fabric::paths::RailCheck;

use super::{Ends, Observation, Trial};
use crate::doctor::Check;
use crate::output::counted;

/// The most items of a list, unless all are asked for.
const MOST_LISTED: usize = 8;
/// A trial is slow if the upper quartile of its kind is this many times as fast. Ranks that share a
/// NIC or a core differ by less. The median would not do: of three ranks, one is in most pairs.
const SLOW_FACTOR: f64 = 4.0;

pub struct Report<'a> {
    /// By rank.
    pub hosts: Vec<&'a str>,
    /// Whether rank 0 has RDMA and may use it, so that TCP is a fallback.
    pub expects_rdma: bool,
    pub is_verbose: bool,
}

impl Report<'_> {
    /// `outcome` says whether the ranks got through all their rounds.
    pub fn checks(&self, observations: Vec<Observation>, outcome: Result<()>) -> Vec<Check> {
        let (mut problems, mut kinds) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        let mut pairs = BTreeSet::new();
        for observation in observations {
            match observation {
                // Details such as addresses differ between hosts that have the same problem.
                Observation::Problem(rank, check) => {
                    problems.entry(Check { details: Vec::new(), ..check }).or_default().push(rank);
                }
                Observation::Trial(trial) => {
                    if let Ends::Ranks(pair) = trial.ends {
                        pairs.insert(pair);
                    }
                    kinds.entry(self.kind(&trial)).or_default().push(trial);
                }
            }
        }
        let (size, hosts) = (self.hosts.len(), BTreeSet::from_iter(&self.hosts).len());
        let (ranks, hosts) = (counted(size, "rank"), counted(hosts, "host"));
        let (tried, all) = (pairs.len(), counted(size * (size - 1) / 2, "pair"));
        let job = Check::new("job", format_args!("{ranks} on {hosts}, {tried} of {all} tried"));
        let mut checks = vec![match outcome {
            Ok(()) => job,
            Err(error) => job
                .details([format!("stopped early: {error}")])
                .fails("see what that rank printed, and whether its host is up"),
        }];
        // Rank 0's own are in the report already.
        let mut problems = Vec::from_iter(problems.into_iter().filter(|(_, ranks)| ranks != &[0]));
        problems.sort_by(|(a, _), (b, _)| b.severity.cmp(&a.severity));
        let unlisted = problems.split_off(problems.len().min(self.most_listed())).len();
        checks.extend(problems.into_iter().map(|(check, ranks)| {
            let ranks = self.abridge(ranks.iter().map(|&rank| self.name(rank)));
            check.details([format!("on {}", ranks.join(", "))])
        }));
        if unlisted > 0 {
            let summary = format!("the ranks have {}", counted(unlisted, "other problem"));
            checks.push(Check::new("job", summary).warns("list them with --verbose"));
        }
        checks.extend(kinds.into_iter().rev().flat_map(|(kind, trials)| self.judge(kind, trials)));
        checks
    }

    /// Trials of one kind should be about as fast as each other.
    fn kind(&self, trial: &Trial) -> Kind {
        let (topic, pair) = match trial.ends {
            Ends::Ranks(pair) => ("rails", Some(pair)),
            Ends::Daemon(..) => ("host to DPU", None),
            Ends::Daemons(pair) => ("DPU to DPU", Some(pair)),
        };
        let is_local = pair.is_some_and(|[a, b]| self.host(a) == self.host(b));
        (topic, trial.check.transport, is_local)
    }

    /// An entry each for the trials that failed, those that were slow, and the rest.
    fn judge(&self, (topic, transport, is_local): Kind, mut trials: Vec<Trial>) -> Vec<Check> {
        trials.sort_by(|a, b| slower_rate(a).total_cmp(&slower_rate(b)));
        let (failed, working) =
            trials.split_at(trials.partition_point(|it| it.check.rates.is_err()));
        let rates = working.iter().flat_map(|it| it.check.rates.iter().flatten().copied());
        let mut rates = Vec::from_iter(rates);
        rates.sort_by(f64::total_cmp);
        let quartile = rates.get(rates.len() * 3 / 4).copied().unwrap_or_default();
        let is_slow = |trial: &Trial| slower_rate(trial) * SLOW_FACTOR < quartile;
        let (slow, fine) = working.split_at(working.partition_point(is_slow));

        let is_fallback = self.expects_rdma && transport == Some(Transport::Tcp);
        let transport = transport.map_or("not connected".to_owned(), |it| format!("over {it}"));
        let place = if is_local { " within a host" } else { "" };
        let entry = |part: &[Trial], verdict: &str, is_fault: bool| {
            let count = format!("{} of {}", part.len(), trials.len());
            let suspect = self.suspect(part).filter(|_| is_fault).unwrap_or_default();
            let check =
                Check::new(topic, format!("{transport}{place}: {count} {verdict}{suspect}"));
            (!part.is_empty())
                .then(|| check.details(self.abridge(part.iter().map(|it| self.line(it)))))
        };
        let usual = format!("where a quarter reach {}", bits_a_second(quartile));
        let (failed_fix, slow_fix) = match topic {
            "rails" => (
                "check the route, the MTU and the firewalls between those addresses",
                "check that port's rate and error counters, and that nothing else was running",
            ),
            _ => (
                "check that the daemon runs and admits this host, and read its log",
                "check that the daemon uses its fast port, and that nothing else was running",
            ),
        };
        let entries = [
            entry(failed, "failed", true).map(|check| check.fails(failed_fix)),
            entry(slow, &format!("slow, {usual}"), true).map(|check| check.warns(slow_fix)),
            entry(fine, &format!("passed, {usual}"), false).map(|check| match is_fallback {
                true => check.warns(
                    "rank 0 has RDMA, so see why these do not in the ranks' and daemons' logs",
                ),
                false => check,
            }),
        ];
        entries.into_iter().flatten().collect()
    }

    /// Names the one rank, or else the one host, that several trials all have at an end.
    fn suspect(&self, trials: &[Trial]) -> Option<String> {
        let only = |name: &dyn Fn(Rank) -> String| {
            let ends = trials.iter().map(|it| BTreeSet::from_iter(ranks(it).map(name)));
            let mut common = ends.reduce(|a, b| &a & &b)?;
            common.pop_first().filter(|_| common.is_empty() && trials.len() > 1)
        };
        let has_several_hosts = self.hosts.iter().any(|&host| host != self.host(0));
        let host = || only(&|rank| self.host(rank).into()).filter(|_| has_several_hosts);
        let suspect = only(&|rank| self.name(rank)).or_else(host);
        suspect.map(|suspect| format!("; each involves {suspect}"))
    }

    fn line(&self, Trial { ends, check }: &Trial) -> String {
        let RailCheck { transport, rail, source_ports, rates } = check;
        let names = match ends {
            Ends::Ranks([a, b]) | Ends::Daemons([a, b]) => {
                format!("{} to {}", self.name(*a), self.name(*b))
            }
            Ends::Daemon(rank, daemon) => format!("{} to {daemon}", self.name(*rank)),
        };
        let outcome = match (rates, ends) {
            (Err(error), _) => error.to_string(),
            (Ok([out, back]), Ends::Ranks(_)) => {
                format!("{}, and {} back", bits_a_second(*out), bits_a_second(*back))
            }
            (Ok([rate, _]), _) => format!("allreduce at {}", bits_a_second(*rate)),
        };
        let lanes = lanes(source_ports).filter(|_| *transport != Some(Transport::Shm));
        let parts = [Some(outcome), Some(rail.clone()).filter(|it| !it.is_empty()), lanes];
        format!("{names}: {}", Vec::from_iter(parts.into_iter().flatten()).join("; "))
    }

    fn most_listed(&self) -> usize {
        if self.is_verbose { usize::MAX } else { MOST_LISTED }
    }

    fn abridge(&self, items: impl ExactSizeIterator<Item = String>) -> Vec<String> {
        let more = items.len().saturating_sub(self.most_listed());
        let rest = (more > 0).then(|| format!("and {more} more"));
        items.take(self.most_listed()).chain(rest).collect()
    }

    fn host(&self, rank: Rank) -> &str {
        self.hosts.get(rank as usize).unwrap_or(&"?")
    }

    fn name(&self, rank: Rank) -> String {
        format!("rank {rank} ({})", self.host(rank))
    }
}

/// The topic, the transport, and whether it stays on one host.
type Kind = (&'static str, Option<Transport>, bool);

fn ranks(trial: &Trial) -> impl Iterator<Item = Rank> {
    match trial.ends {
        Ends::Ranks(pair) | Ends::Daemons(pair) => pair.into_iter(),
        Ends::Daemon(rank, _) => [rank; 2].into_iter(),
    }
}

/// A trial that failed comes before any other.
fn slower_rate(trial: &Trial) -> f64 {
    trial.check.rates.as_ref().map_or(f64::NEG_INFINITY, |[out, back]| out.min(*back))
}

fn lanes(source_ports: &[Vec<Option<u16>>; 2]) -> Option<String> {
    let [out, back] = source_ports.each_ref().map(|ports| {
        let pinned = Vec::from_iter(ports.iter().flatten().map(u16::to_string));
        if pinned.is_empty() { "any".to_owned() } else { pinned.join(",") }
    });
    let back = (!source_ports[1].is_empty() && back != out).then(|| format!(", and {back} back"));
    let (count, back) = (source_ports[0].len(), back.unwrap_or_default());
    (count > 0).then(|| format!("{}, source ports {out}{back}", counted(count, "lane")))
}

fn bits_a_second(rate: f64) -> String {
    if rate >= 1e9 {
        format!("{:.1} Gbit/s", rate / 1e9)
    } else {
        format!("{:.1} Mbit/s", rate / 1e6)
    }
}

#[cfg(test)]
mod tests {
    use outrigger::{Error, ErrorKind};

    use super::*;
    use crate::doctor::job::schedule;

    #[test]
    fn tcp_is_flagged_only_where_rdma_was_expected() {
        for expects_rdma in [false, true] {
            let (transport, rates) = (Some(Transport::Tcp), Ok([1e9; 2]));
            let check = RailCheck {
                transport,
                rail: String::new(),
                source_ports: Default::default(),
                rates,
            };
            let trial = Observation::Trial(Trial { ends: Ends::Daemon(0, "dpu".into()), check });
            let report = Report { hosts: vec!["host"], expects_rdma, is_verbose: false };
            let text = report.checks(vec![trial], Ok(()))[1].to_string();
            assert_eq!(text.starts_with("warn  host to DPU  over tcp"), expects_rdma, "{text}");
        }
    }

    #[test]
    fn a_thousand_ranks_get_a_short_report_that_names_the_slow_and_the_dead() {
        let names = Vec::from_iter((0..1000).map(|rank| format!("node{}", rank / 8)));
        let machines = Vec::from_iter((0..1000).map(|rank| rank / 8));
        let trial = |pair: [Rank; 2]| {
            let is_local = pair[0] / 8 == pair[1] / 8;
            let rates = match pair {
                _ if is_local => Ok([9e11; 2]),
                [500, _] | [_, 500] => Ok([1e11, 1e10]),
                _ if pair.iter().any(|it| it / 8 == 7) => {
                    Err(Error::new(ErrorKind::Connect, "cut"))
                }
                _ => Ok([1e11, 4e10]),
            };
            let transport = Some(if is_local { Transport::Shm } else { Transport::Verbs });
            let source_ports = [vec![Some(61100), Some(61101)], vec![None; 2]];
            let check = RailCheck { transport, rail: "a to b".into(), source_ports, rates };
            Observation::Trial(Trial { ends: Ends::Ranks(pair), check })
        };
        let report = |is_verbose| {
            let low_limit =
                |rank| Observation::Problem(rank, Check::new("memlock", "low").warns("raise"));
            let trials = schedule::rounds(&machines, false).concat().into_iter().map(trial);
            let report = Report {
                hosts: names.iter().map(String::as_str).collect(),
                expects_rdma: true,
                is_verbose,
            };
            let checks = report.checks(trials.chain((0..1000).map(low_limit)).collect(), Ok(()));
            Vec::from_iter(checks.iter().map(Check::to_string)).join("\n")
        };
        let text = report(false);
        for expected in [
            "ok    job          1000 ranks on 125 hosts, 2000 of 499500 pairs tried",
            "rank 7 (node0), and 992 more",
            "FAIL  rails        over verbs: 16 of 1000 failed; each involves node7",
            "2 of 1000 slow, where a quarter reach 100.0 Gbit/s; each involves rank 500 (node62)",
            "rank 492 (node61) to rank 500 (node62): 100.0 Gbit/s, and 10.0 Gbit/s back; a to b; \
             2 lanes, source ports 61100,61101, and any back",
            "ok    rails        over verbs: 982 of 1000 passed",
        ] {
            assert!(text.contains(expected), "no {expected:?} in\n{text}");
        }
        assert!(text.lines().count() < 50 && report(true).lines().count() > 2000, "{text}");
    }
}
