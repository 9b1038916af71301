//! Prometheus metrics, over just enough HTTP for a scraper.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;

use outrigger_fabric::session::{DaemonStatus, MetricsPage, Queries, SessionStatus};
use outrigger_fabric::task::{Tasks, pause, readable, send_all};
use outrigger_fabric::timeouts::ACCEPT_RETRY;
use outrigger_fabric::{Context, ErrorKind, Result};

const MAX_REQUEST_BYTES: usize = 8 << 10;

/// Listens at `address`. Also returns the address with the port that it got.
pub fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind(address).and_then(|listener| {
        listener.set_nonblocking(true)?;
        listener.local_addr().map(|address| (listener, address))
    });
    bound.context(ErrorKind::System, format_args!("cannot serve metrics on {address}"))
}

/// Answers scrapers until `tasks` are cancelled. `status` gives `None` once the daemon has stopped.
pub async fn serve(
    listener: TcpListener,
    tasks: Tasks,
    status: impl Fn() -> Option<DaemonStatus> + Clone + Send + 'static,
) {
    let queries = Queries::default();
    while readable(&[listener.as_fd()], None).await.is_some() {
        match listener.accept() {
            Ok((client, _)) => tasks.spawn(queries.admit(answer(client, status.clone()))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => pause(ACCEPT_RETRY).await,
        }
    }
}

async fn answer(
    mut client: TcpStream,
    status: impl Fn() -> Option<DaemonStatus>,
) -> io::Result<()> {
    client.set_nonblocking(true)?;
    let (mut request, mut len) = (vec![0; MAX_REQUEST_BYTES], 0);
    while !request[..len].ends_with(b"\r\n\r\n") && !request[..len].ends_with(b"\n\n") {
        readable(&[client.as_fd()], None).await;
        match client.read(&mut request[len..])? {
            0 => return Ok(()),
            more => len += more,
        }
    }
    let mut words = request.split(|byte| b" ?\r\n".contains(byte));
    let (code, body) = match (words.next(), words.next()) {
        (Some(b"GET"), Some(b"/metrics")) => {
            let Some(status) = status() else { return Ok(()) };
            ("200 OK", render(&status))
        }
        _ => ("404 Not Found", "the only request served is GET /metrics\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {code}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    send_all(client.as_fd(), response.as_bytes()).await
}

fn render(status: &DaemonStatus) -> String {
    let DaemonStatus { staging, link_memory, totals, .. } = status;
    let mut page = MetricsPage::default();
    for (name, help, value) in [
        ("uptime_seconds", "Time since the start.", status.uptime_s),
        ("draining", "1 after SIGTERM.", status.draining.into()),
        ("workers", "Worker threads.", status.workers.into()),
        ("sessions", "Open sessions.", status.sessions.len() as u64),
        ("max_sessions", "The most sessions at once.", status.max_sessions.into()),
        ("sessions_admitted_total", "Sessions admitted.", status.sessions_admitted),
        ("sessions_refused_total", "Sessions refused at a limit.", status.sessions_refused),
        ("sessions_failed_total", "Sessions that ended in a failure.", status.sessions_failed),
        ("staging_bytes", "Staging memory.", staging.bytes),
        ("staging_held_bytes", "Staging memory that sessions hold.", staging.held_bytes),
        ("link_memory_bytes", "The limit on links' slots.", link_memory.bytes),
        ("link_memory_held_bytes", "Link memory that sessions hold.", link_memory.held_bytes),
        ("calls_total", "Calls posted by hosts.", totals.calls),
        ("completed_calls_total", "Calls completed.", totals.completed_calls),
        ("call_bytes_total", "Bytes in the calls posted.", totals.bytes),
    ] {
        page.add(&format!("dpu_{name}"), help, "", value);
    }
    page.add(
        "dpu_build_info",
        "The daemon's release.",
        &format!("version=\"{}\"", status.version),
        1,
    );
    for session in status.sessions.iter().filter(|session| session.ranks > 0) {
        let SessionStatus { id, rank, totals, communicators, .. } = session;
        let (job, host) =
            (session.job.map(String::from).unwrap_or_default(), MetricsPage::escape(&session.host));
        // Prometheus keeps the label `job` for what it scrapes.
        let labels = format!("session=\"{id}\",job_id=\"{job}\",host=\"{host}\",rank=\"{rank}\"");
        page.add("dpu_session_calls_total", "Calls posted by one rank.", &labels, totals.calls);
        page.add("dpu_session_call_bytes_total", "Bytes in those calls.", &labels, totals.bytes);
        page.add(
            "dpu_session_communicators",
            "One process's communicators.",
            &labels,
            communicators,
        );
    }
    format!("{page}\n")
}
