//! Jobs, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::job::{Job, Rank, State};
use super::links::Link;

/// Each family's help, and its samples. The format wants a family's lines together.
#[derive(Default)]
struct Page(BTreeMap<&'static str, (&'static str, Vec<String>)>);

impl Page {
    fn add(&mut self, name: &'static str, help: &'static str, labels: &str, value: impl Display) {
        let (_, samples) = self.0.entry(name).or_insert((help, Vec::new()));
        samples.push(format!("outrigger_{name}{{{labels}}} {value}"));
    }

    fn add_job(&mut self, job: &Job) {
        // Prometheus keeps the label `job` for what it scrapes.
        let labels = format!("job_id=\"{}\",uid=\"{}\"", job.id, job.uid);
        let is_up = u8::from(!job.ranks.is_empty());
        self.add("job_up", "1 if a process on this host answered.", &labels, is_up);
        for rank in &job.ranks {
            let labels = format!("{labels},rank=\"{}\",host=\"{}\"", rank.rank, escape(&rank.host));
            let is_culprit = u8::from(job.culprit.ranks.contains(&rank.rank));
            self.add("rank_culprit", "1 if it holds the job up.", &labels, is_culprit);
            let straggler = job.stragglers.iter().find(|it| it.rank == rank.rank);
            let caused = straggler.map_or(0.0, |it| it.caused_wait_s);
            let help = "The waiting that it caused in the recent collectives.";
            self.add("rank_caused_wait_seconds", help, &labels, caused);
            self.add_rank(rank, &labels);
        }
    }

    fn add_rank(&mut self, rank: &Rank, labels: &str) {
        if rank.state != State::NotAsked {
            let is_up = u8::from(rank.state == State::Answering);
            self.add("rank_up", "1 if it answered.", labels, is_up);
        }
        if let Some(daemon) = &rank.daemon {
            let is_up = u8::from(daemon.is_answering);
            self.add("rank_daemon_up", "1 if its daemon answered.", labels, is_up);
        }
        for it in &rank.communicators {
            let labels = format!("{labels},communicator=\"{}\"", it.name);
            let waited = it.current.as_ref().map_or(0.0, |wait| wait.waited_s);
            self.add("call_wait_seconds", "The age of the current call.", &labels, waited);
            for (name, help, value) in [
                ("collectives_total", "Collectives called.", it.collectives),
                ("offloaded_calls_total", "Calls handed to the daemon.", it.offloaded_calls),
                ("offloaded_bytes_total", "Bytes in those calls.", it.offloaded_bytes),
                ("communicator_failed", "1 after a failure.", it.failure.is_some().into()),
            ] {
                self.add(name, help, &labels, value);
            }
        }
        rank.links.iter().for_each(|link| self.add_link(link, labels));
    }

    fn add_link(&mut self, link: &Link, labels: &str) {
        let Link { endpoint, to, transport, .. } = link;
        let labels =
            format!("{labels},endpoint=\"{endpoint}\",to=\"{to}\",transport=\"{transport}\"");
        let help = "How often a failed lane's traffic moved to the others.";
        self.add("link_failovers_total", help, &labels, link.failovers);
        for (index, lane) in link.lanes.iter().enumerate() {
            let port = lane.source_port.map(|port| port.to_string()).unwrap_or_default();
            let labels = format!("{labels},lane=\"{index}\",source_port=\"{port}\"");
            for (name, help, value) in [
                ("lane_up", "1 while it is in use.", (!lane.is_down).into()),
                ("lane_sent_bytes_total", "Payload bytes sent.", lane.sent_bytes),
                ("lane_received_bytes_total", "Payload bytes received.", lane.received_bytes),
            ] {
                self.add(name, help, &labels, value);
            }
        }
    }
}

pub fn render(jobs: &[Job]) -> String {
    let mut page = Page::default();
    jobs.iter().for_each(|job| page.add_job(job));
    let family = |(name, (help, samples)): (&str, (&str, Vec<String>))| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let samples = samples.join("\n");
        format!("# HELP outrigger_{name} {help}\n# TYPE outrigger_{name} {kind}\n{samples}")
    };
    Vec::from_iter(page.0.into_iter().map(family)).join("\n")
}

fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace(char::is_control, "?")
}
