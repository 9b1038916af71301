//! Pairs of links on loopback, and traffic that checks itself.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use outrigger_core::link::{Geometry, LinkError, Outgoing, Route, Sent, Ticket};
use outrigger_core::memory::View;
use outrigger_core::wire::{Header, Le64};
use outrigger_fabric::link::{DrivenLink, LinkSpec, Transport};
use outrigger_fabric::settings::{LanePolicy, Settings};
use outrigger_fabric::task::block_on;
use outrigger_fabric::{ControlConnection, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{getpeername, getsockname};
use socket2::Socket;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const SEGMENT: usize = 64 << 10;
pub const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

pub type AnyLink = Box<dyn DrivenLink>;

/// Settings of an end that sends from `ports`.
pub fn pinned(ports: &[u16]) -> Settings {
    let ports: Vec<_> = ports.iter().map(u16::to_string).collect();
    let file = format!("0.0.0.0,0.0.0.0={}", ports.join(","));
    with_policy(LanePolicy::with_port_file(&file).unwrap())
}

pub fn unpinned(lanes: u32) -> Settings {
    with_policy(LanePolicy::with_lanes(lanes))
}

fn with_policy(lanes: LanePolicy) -> Settings {
    let mut settings = Settings::default();
    (settings.lanes, settings.split_threshold_bytes) = (lanes, 0);
    settings
}

pub fn spec(settings: Settings, leads: bool) -> LinkSpec {
    let geometry = Geometry::new(SEGMENT as u32, 16).unwrap();
    LinkSpec { geometry, leads, settings: Arc::new(settings), context: Default::default() }
}

pub fn control_connections(ip: IpAddr) -> [ControlConnection; 2] {
    let listener = TcpListener::bind((ip, 0)).unwrap();
    let caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let streams = [caller, listener.accept().unwrap().0];
    streams.map(|stream| ControlConnection::new(stream, Instant::now() + TIMEOUT).unwrap())
}

/// Opens one end, with a probe of the paths if the settings ask for one.
pub async fn open(control: &mut ControlConnection, spec: &LinkSpec) -> Result<AnyLink> {
    outrigger_fabric::paths::establish(control, spec, Transport::Tcp).await
}

pub fn try_pair(ip: IpAddr, settings: [Settings; 2]) -> [Result<AnyLink>; 2] {
    establish(control_connections(ip), settings)
}

pub fn establish(
    controls: [ControlConnection; 2],
    settings: [Settings; 2],
) -> [Result<AnyLink>; 2] {
    let ([mut left, mut right], [ours, theirs]) = (controls, settings);
    thread::scope(|scope| {
        let other = scope.spawn(|| block_on(open(&mut right, &spec(theirs, false))));
        [block_on(open(&mut left, &spec(ours, true))), other.join().unwrap()]
    })
}

pub fn pair(ip: IpAddr, settings: [Settings; 2]) -> [End; 2] {
    try_pair(ip, settings).map(|link| End::new(link.unwrap()))
}

/// The payload of frame `number`. Lengths vary, from none to a segment.
fn payload(number: u64) -> &'static [u8] {
    static NOISE: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        (0..2 * SEGMENT as u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 23) as u8).collect()
    });
    let len = [SEGMENT, 8, SEGMENT, 0, SEGMENT - 1, 257, 9000][number as usize % 7];
    &NOISE[number as usize * 131 % SEGMENT..][..len]
}

/// A link that sends numbered frames up to a quota, and checks those that it takes.
pub struct End {
    pub link: AnyLink,
    pub quota: u64,
    pub sent: u64,
    pub taken: u64,
    tickets: VecDeque<Ticket>,
}

impl End {
    pub fn new(link: AnyLink) -> Self {
        Self { link, quota: 0, sent: 0, taken: 0, tickets: VecDeque::new() }
    }

    pub fn has_sent_all(&self) -> bool {
        self.sent == self.quota && self.tickets.is_empty()
    }

    /// One pass of a worker, which polls last and may then sleep. Returns whether anything moved.
    pub fn step(&mut self) -> Result<bool, LinkError> {
        let before = (self.sent, self.taken, self.tickets.len());
        while let Some(frame) = self.link.peek()? {
            assert_eq!(frame.header.value.get(), self.taken);
            // SAFETY: the payload is readable until the frame is released.
            let bytes = unsafe { std::slice::from_raw_parts(frame.payload.unwrap(), frame.len) };
            assert!(bytes == payload(self.taken), "frame {} is corrupt", self.taken);
            self.link.release()?;
            self.taken += 1;
        }
        self.collect_tickets()?;
        self.send()?;
        Ok(self.link.poll() || before != (self.sent, self.taken, self.tickets.len()))
    }

    pub fn collect_tickets(&mut self) -> Result<(), LinkError> {
        while let Some(&ticket) = self.tickets.front()
            && self.link.is_done(ticket)?
        {
            self.tickets.pop_front();
        }
        Ok(())
    }

    pub fn lanes_down(&self) -> Vec<bool> {
        self.link.stats().lanes.iter().map(|lane| lane.is_down).collect()
    }

    /// Sends what the quota and the credits allow, without reading.
    pub fn send(&mut self) -> Result<(), LinkError> {
        while self.sent < self.quota {
            let header = &Header { value: Le64::new(self.sent), ..Header::default() };
            let bytes = payload(self.sent);
            let payload = View::private(bytes.as_ptr(), bytes.len());
            let (route, message_bytes) = (Route::Slot, payload.span.len);
            let mut frame = Outgoing::whole(header, payload);
            (frame.route, frame.message_bytes) = (route, message_bytes);
            // SAFETY: the payload is static.
            match unsafe { self.link.send(frame) }? {
                Sent::Refused => break,
                Sent::Copied => {}
                Sent::Reading(ticket) | Sent::ZeroCopy(ticket) => self.tickets.push_back(ticket),
            }
            self.sent += 1;
        }
        self.link.flush();
        Ok(())
    }

    pub fn sent_bytes(&self) -> Vec<u64> {
        self.link.stats().lanes.iter().map(|lane| lane.sent_bytes).collect()
    }
}

/// Drives `ends` until `done`, sleeping only on what the links ask for, so a lost wake-up fails.
pub fn try_run(ends: &mut [End], done: impl FnMut(&mut [End]) -> bool) -> Result<(), LinkError> {
    assert!(run_until(ends, Instant::now() + TIMEOUT, done)?, "the links are stuck");
    Ok(())
}

pub fn run(ends: &mut [End], done: impl FnMut(&mut [End]) -> bool) {
    try_run(ends, done).unwrap();
}

pub fn run_for(ends: &mut [End], time: Duration) {
    run_until(ends, Instant::now() + time, |_| false).unwrap();
}

fn run_until(
    ends: &mut [End],
    deadline: Instant,
    mut done: impl FnMut(&mut [End]) -> bool,
) -> Result<bool, LinkError> {
    let mut idle = false;
    while Instant::now() < deadline {
        let mut moved = false;
        for end in &mut *ends {
            moved |= idle && end.link.poll_readable();
            moved |= end.step()?;
        }
        if done(ends) {
            return Ok(true);
        }
        if idle && !moved {
            let wake = ends.iter().filter_map(|end| end.link.wake_at()).fold(deadline, Ord::min);
            let limit = Timespec::try_from(wake.saturating_duration_since(Instant::now())).unwrap();
            let descriptors = ends.iter().map(|end| end.link.descriptor());
            let mut watched: Vec<_> =
                descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let _ = rustix::event::poll(&mut watched, Some(&limit));
        }
        idle = !moved;
    }
    Ok(false)
}

/// Sends `frames` more each way, and waits until all have been taken.
pub fn exchange(ends: &mut [End; 2], frames: u64) {
    ends.iter_mut().for_each(|end| end.quota += frames);
    run(ends, |ends| {
        (0..2).all(|side| ends[side].has_sent_all() && ends[1 - side].taken == ends[side].quota)
    });
}

/// Keeps traffic going until `lane` of the first end carries some again.
pub fn await_revival(ends: &mut [End; 2], lane: usize) {
    let (before, deadline) = (ends[0].sent_bytes()[lane], Instant::now() + TIMEOUT);
    while ends[0].sent_bytes()[lane] == before {
        assert!(Instant::now() < deadline, "lane {lane} never came back");
        run_for(ends, Duration::from_millis(50));
        exchange(ends, 30);
    }
}

/// This process's connected sockets whose local port is `port`. Each test has ports of its own.
pub fn sockets_from(port: u16) -> Vec<Socket> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok());
    let numbers: Vec<_> = numbers.collect();
    // SAFETY: another test's descriptor may close meanwhile, but it is only asked its address.
    let descriptors = numbers.into_iter().map(|number| unsafe { BorrowedFd::borrow_raw(number) });
    let is_wanted = |fd: &BorrowedFd<'_>| {
        let local = getsockname(fd).ok().and_then(|local| SocketAddr::try_from(local).ok());
        local.is_some_and(|local| local.port() == port) && getpeername(fd).is_ok()
    };
    let wanted: Vec<_> = descriptors.filter(is_wanted).collect();
    wanted.iter().map(|fd| fd.try_clone_to_owned().unwrap().into()).collect()
}

pub fn cut(port: u16) {
    sockets_from(port).iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
}

/// Closes the first end as a worker would, and returns the second once it has noticed.
pub fn close_first(mut ends: [End; 2]) -> End {
    let since = Instant::now();
    while !ends[0].link.is_drained() && since.elapsed() < Duration::from_secs(2) {
        thread::sleep(Duration::from_millis(1));
        ends[1].step().unwrap();
        ends[0].link.poll();
    }
    let [leaver, stayer] = ends;
    drop(leaver);
    let mut stayer = [stayer];
    assert_eq!(try_run(&mut stayer, |_| false), Err(LinkError::Closed));
    let [stayer] = stayer;
    stayer
}

/// The warnings that `body` logs on this thread.
pub fn warnings(body: impl FnOnce()) -> Vec<String> {
    // With only one subscriber, a thread that has none turns a warning off for all by reaching it first.
    let _second = tracing::Dispatch::new(Log::default());
    let log = Arc::new(Log::default());
    tracing::subscriber::with_default(log.clone(), body);
    log.0.lock().unwrap().clone()
}

#[derive(Default)]
struct Log(Mutex<Vec<String>>);

impl Subscriber for Log {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &Event<'_>) {
        if *event.metadata().level() == Level::WARN {
            event.record(&mut |_: &Field, text: &dyn Debug| {
                self.0.lock().unwrap().push(format!("{text:?}"));
            });
        }
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
