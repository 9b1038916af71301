//! Jobs, in Prometheus's text format.

use outrigger_fabric::session::MetricsPage;

use super::job::{Job, Rank, State};
use super::links::Link;

pub fn render(jobs: &[Job]) -> String {
    let mut page = MetricsPage::default();
    jobs.iter().for_each(|job| add_job(&mut page, job));
    page.to_string()
}

fn add_job(page: &mut MetricsPage, job: &Job) {
    // Prometheus keeps the label `job` for what it scrapes.
    let labels = format!("job_id=\"{}\",uid=\"{}\"", job.id, job.uid);
    let is_up = u8::from(!job.ranks.is_empty());
    page.add("job_up", "1 if a process on this host answered.", &labels, is_up);
    for rank in &job.ranks {
        let labels =
            format!("{labels},rank=\"{}\",host=\"{}\"", rank.rank, MetricsPage::escape(&rank.host));
        let is_culprit = u8::from(job.culprit.ranks.contains(&rank.rank));
        page.add("rank_culprit", "1 if it holds the job up.", &labels, is_culprit);
        let straggler = job.stragglers.iter().find(|it| it.rank == rank.rank);
        let caused = straggler.map_or(0.0, |it| it.caused_wait_s);
        let help = "The waiting that it caused in the recent collectives.";
        page.add("rank_caused_wait_seconds", help, &labels, caused);
        add_rank(page, rank, &labels);
    }
}

fn add_rank(page: &mut MetricsPage, rank: &Rank, labels: &str) {
    if rank.state != State::NotAsked {
        let is_up = u8::from(rank.state == State::Answering);
        page.add("rank_up", "1 if it answered.", labels, is_up);
    }
    if let Some(daemon) = &rank.daemon {
        let is_up = u8::from(daemon.is_answering);
        page.add("rank_daemon_up", "1 if its daemon answered.", labels, is_up);
    }
    for it in &rank.communicators {
        let labels = format!("{labels},communicator=\"{}\"", it.name);
        let waited = it.current.as_ref().map_or(0.0, |wait| wait.waited_s);
        page.add("call_wait_seconds", "The age of the current call.", &labels, waited);
        for (name, help, value) in [
            ("collectives_total", "Collectives called.", it.collectives),
            ("offloaded_calls_total", "Calls handed to the daemon.", it.offloaded_calls),
            ("offloaded_bytes_total", "Bytes in those calls.", it.offloaded_bytes),
            ("communicator_failed", "1 after a failure.", it.failure.is_some().into()),
        ] {
            page.add(name, help, &labels, value);
        }
    }
    rank.links.iter().for_each(|link| add_link(page, link, labels));
}

fn add_link(page: &mut MetricsPage, link: &Link, labels: &str) {
    let Link { endpoint, to, transport, .. } = link;
    let labels = format!("{labels},endpoint=\"{endpoint}\",to=\"{to}\",transport=\"{transport}\"");
    let help = "How often a failed lane's traffic moved to the others.";
    page.add("link_failovers_total", help, &labels, link.failovers);
    for (index, lane) in link.lanes.iter().enumerate() {
        let port = lane.source_port.map(|port| port.to_string()).unwrap_or_default();
        let labels = format!("{labels},lane=\"{index}\",source_port=\"{port}\"");
        for (name, help, value) in [
            ("lane_up", "1 while it is in use.", (!lane.is_down).into()),
            ("lane_sent_bytes_total", "Payload bytes sent.", lane.sent_bytes),
            ("lane_received_bytes_total", "Payload bytes received.", lane.received_bytes),
        ] {
            page.add(name, help, &labels, value);
        }
    }
}
