//! Two connected ends that one thread drives, and numbered frames to send between them.

use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{slice, thread};

use outrigger_core::link::{
    Access, Geometry, Incoming, LinkError, Outgoing, RemoteKey, Route, Sent, Ticket,
};
use outrigger_core::memory::View;
use outrigger_core::wire::{Header, Le64};
use outrigger_fabric::link::{DrivenLink, LinkContext, LinkSpec};
use outrigger_fabric::memory::Region;
use outrigger_fabric::settings::Settings;
use outrigger_fabric::task::block_on;
use outrigger_fabric::{ControlConnection, Result};

pub type End = Box<dyn DrivenLink>;
pub type Ends = [End; 2];
pub type MakePair = fn(Geometry, Settings) -> Ends;

/// Long enough for a loaded machine or an emulated one.
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const SEGMENT: usize = 64 << 10;
/// The size of [`Pair::target`].
pub const TARGET_BYTES: usize = 4 * SEGMENT;

/// Payloads are cut from this. It never changes, so no test has to wait before it lets go of one.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (0..2 * SEGMENT as u32).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8 | 1).collect()
});
static SHARED_PATTERN: LazyLock<Arc<Region>> = LazyLock::new(patterned_region);

pub fn usual() -> Geometry {
    Geometry::new(SEGMENT as u32, 4).unwrap()
}

pub fn tiny() -> Geometry {
    Geometry::new(256, 1).unwrap()
}

/// Two ends of a control connection on a local address.
pub fn control_connections(address: IpAddr) -> [ControlConnection; 2] {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [caller, listener.accept().unwrap().0]
        .map(|stream| ControlConnection::new(stream, Instant::now() + TIMEOUT).unwrap())
}

pub async fn over_tcp(
    control: &mut ControlConnection,
    spec: &LinkSpec,
) -> outrigger_fabric::Result<Box<dyn DrivenLink>> {
    outrigger_fabric::paths::establish(control, spec, outrigger_fabric::link::Transport::Tcp).await
}

/// Sets up both ends, each on a thread that then exits, and checks that the talk is still usable.
pub fn connect(
    establish: impl AsyncFn(&mut ControlConnection, &LinkSpec) -> Result<End> + Copy + Send + 'static,
    at: IpAddr,
    geometry: Geometry,
    settings: Settings,
) -> Ends {
    connect_within(establish, at, geometry, settings, Default::default())
}

/// The same, for ends with the given contexts.
pub fn connect_within(
    establish: impl AsyncFn(&mut ControlConnection, &LinkSpec) -> Result<End> + Copy + Send + 'static,
    at: IpAddr,
    geometry: Geometry,
    settings: Settings,
    [ours, theirs]: [LinkContext; 2],
) -> Ends {
    let settings = Arc::new(settings);
    let [first, second] = control_connections(at);
    let threads =
        [(first, true, ours), (second, false, theirs)].map(|(mut connection, leads, context)| {
            let spec = LinkSpec { geometry, leads, settings: settings.clone(), context };
            thread::spawn(move || {
                let link = block_on(establish(&mut connection, &spec)).unwrap();
                assert_eq!(block_on(connection.exchange(&leads)), Ok(!leads));
                link
            })
        });
    threads.map(|thread| thread.join().unwrap())
}

pub fn bytes<'a>(view: View) -> &'a mut [u8] {
    // SAFETY: each test keeps the view's owner alive, and uses the slice while no link writes it.
    unsafe { slice::from_raw_parts_mut(view.address, view.len()) }
}

pub fn patterned_region() -> Arc<Region> {
    let region = Region::shared(PATTERN.len()).unwrap();
    bytes(region.view()).copy_from_slice(&PATTERN);
    region
}

/// A frame whose header and payload follow from its number.
#[derive(Clone, Copy, Debug)]
pub struct Numbered {
    pub number: u64,
    pub len: usize,
}

pub fn frame(number: usize, len: usize) -> Numbered {
    Numbered { number: number as u64, len }
}

impl Numbered {
    pub fn header(self) -> Header {
        let filled: Header = bytemuck::pod_read_unaligned(&PATTERN[self.start()..][..32]);
        Header { value: Le64::new(self.number), ..filled }
    }

    pub fn payload(self) -> &'static [u8] {
        &PATTERN[self.start()..][..self.len]
    }

    pub fn private(self) -> View {
        View::private(self.payload().as_ptr(), self.len)
    }

    pub fn shared(self) -> View {
        self.within(&SHARED_PATTERN)
    }

    /// The payload in a [`patterned_region`].
    pub fn within(self, region: &Region) -> View {
        region.view().part(self.start() as u64, self.len as u64).unwrap()
    }

    /// Offers it as part of a long message, so that a link with several lanes uses them.
    pub fn try_send(
        self,
        link: &mut End,
        payload: View,
        route: Route<'_>,
    ) -> Result<Sent, LinkError> {
        self.offer_to(link.as_mut(), payload, route)
    }

    pub fn offer_to(
        self,
        link: &mut dyn DrivenLink,
        payload: View,
        route: Route<'_>,
    ) -> Result<Sent, LinkError> {
        let (header, continues) = (&self.header(), !self.number.is_multiple_of(5));
        let mut outgoing = Outgoing::whole(header, payload);
        (outgoing.route, outgoing.message_bytes, outgoing.continues) = (route, 1 << 30, continues);
        // SAFETY: payloads are static, or outlive the links of their test.
        unsafe { link.send(outgoing) }
    }

    /// Whether `incoming` is this frame, with its payload.
    pub fn matches(self, incoming: Incoming) -> bool {
        let payload = incoming.payload.map(|address| &*bytes(View::private(address, incoming.len)));
        incoming.header == self.header()
            && incoming.len == self.len
            && (self.len == 0 || payload == Some(self.payload()))
    }

    /// Takes this frame if it has arrived.
    pub fn take(self, link: &mut End) -> Option<()> {
        let incoming = link.peek().unwrap()?;
        assert!(self.matches(incoming), "expected {self:?}, got {incoming:?}");
        link.release().unwrap();
        Some(())
    }

    fn start(self) -> usize {
        self.number as usize % 251
    }
}

pub fn ticket(sent: Sent) -> Option<Ticket> {
    match sent {
        Sent::Reading(ticket) | Sent::ZeroCopy(ticket) => Some(ticket),
        Sent::Copied | Sent::Refused => None,
    }
}

pub fn accepted(sent: Result<Sent, LinkError>) -> Option<Sent> {
    Some(sent.unwrap()).filter(|&sent| sent != Sent::Refused)
}

/// Repeats `attempt` until it gives something.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let (deadline, mut tries) = (Instant::now() + TIMEOUT, 0);
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(Instant::now() < deadline, "it never happened");
        tries += 1;
        if tries > 10 {
            thread::sleep(Duration::from_micros(200));
        }
    }
}

/// One pass of a worker.
pub fn pass<T>(link: &mut End, calls: impl FnOnce(&mut End) -> T) -> T {
    link.poll();
    let result = calls(link);
    link.flush();
    result
}

/// Drives one end alone until `attempt` gives something.
#[track_caller]
pub fn drive<T>(link: &mut End, mut attempt: impl FnMut(&mut End) -> Option<T>) -> T {
    eventually(|| pass(link, &mut attempt))
}

/// By default `a` sends and `b` receives.
pub struct Pair {
    pub a: End,
    pub b: End,
    /// Zeroed memory for `b` to expose. It is declared last so that it outlives the links.
    pub target: Arc<Region>,
}

impl Pair {
    pub fn new(make: MakePair, geometry: Geometry) -> Self {
        let [a, b] = make(geometry, Settings::default());
        Self { a, b, target: Region::shared(TARGET_BYTES).unwrap() }
    }

    pub fn reverse(&mut self) {
        std::mem::swap(&mut self.a, &mut self.b);
    }

    /// Drives both ends until `attempt` gives something.
    #[track_caller]
    pub fn until<T>(&mut self, mut attempt: impl FnMut(&mut End, &mut End) -> Option<T>) -> T {
        eventually(|| pass(&mut self.a, |a| pass(&mut self.b, |b| attempt(a, b))))
    }

    /// Gives whatever is under way a moment, before a check that something did not happen.
    pub fn settle(&mut self) {
        let end = Instant::now() + Duration::from_millis(20);
        self.until(|_, _| (Instant::now() > end).then_some(()));
    }

    #[track_caller]
    pub fn send(&mut self, frame: Numbered, payload: View, route: Route<'_>) -> Sent {
        self.until(|a, _| accepted(frame.try_send(a, payload, route)))
    }

    #[track_caller]
    pub fn receive(&mut self, frame: Numbered) {
        self.until(|_, b| frame.take(b));
    }

    /// Waits until `a` has finished with the source.
    #[track_caller]
    pub fn finish(&mut self, sent: Sent) {
        if let Some(ticket) = ticket(sent) {
            self.until(|a, _| a.is_done(ticket).unwrap().then_some(()));
        }
    }

    /// Sends a frame, receives it, and waits for its source.
    #[track_caller]
    pub fn carry(&mut self, frame: Numbered, payload: View, route: Route<'_>) {
        let sent = self.send(frame, payload, route);
        self.receive(frame);
        self.finish(sent);
    }

    /// Has `b` open a part of the target.
    pub fn expose(&mut self, offset: usize, len: usize, access: Access) -> RemoteKey {
        let window = self.target.view().part(offset as u64, len as u64).unwrap();
        // SAFETY: the target outlives the links.
        let remote_key = unsafe { self.b.expose(window, access) }.unwrap().expect("a remote key");
        assert_eq!(remote_key.len.get(), len as u64);
        remote_key
    }

    /// Checks that the target holds `expected` at `offset`, and zeros elsewhere.
    #[track_caller]
    pub fn assert_target(&self, offset: usize, expected: &[u8]) {
        let mut whole = vec![0; TARGET_BYTES];
        whole[offset..][..expected.len()].copy_from_slice(expected);
        assert!(*bytes(self.target.view()) == whole, "the target holds the wrong bytes");
    }
}
