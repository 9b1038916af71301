//! What an admitted host posts to its daemon. The job has one rank, so the daemon connects to nobody.

#![no_main]

use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock};
use std::thread::yield_now;
use std::time::Duration;

use outrigger_core::engine::{Channel, Extent};
use outrigger_core::link::{Access, LinkError, Outgoing, RemoteKey, Sent};
use outrigger_core::memory::View;
use outrigger_core::mux::{ChannelId, Mux};
use outrigger_core::wire::offload::{Descriptor, Fetch, HostBuffer, MaybeRemoteKey};
use outrigger_core::wire::{Fingerprint, FrameKind, Header, Le32, Le64};
use outrigger_dpu_fw::{Options, Server};
use outrigger_fabric::ControlConnection;
use outrigger_fabric::connect::{EndpointAddress, connect_to_daemon, link_geometry};
use outrigger_fabric::endpoint::Member;
use outrigger_fabric::job::Control;
use outrigger_fabric::link::{DrivenLink, LinkSpec};
use outrigger_fabric::memory::Region;
use outrigger_fabric::session::{
    CommunicatorSpec, DaemonStatus, Event, Request, SessionInfo, SessionRequest,
};
use outrigger_fabric::settings::Settings;
use outrigger_fabric::task::block_on;
use outrigger_fabric::wait::sleep;
use outrigger_fuzz::{Choices, assert_one_line};
use socket2::SockRef;

static DAEMON: LazyLock<Server> = LazyLock::new(|| {
    let mut options = Options::new(([127, 0, 0, 1], 0).into());
    options.staging_bytes = 128 << 10;
    Server::start(&options, Settings::default()).unwrap()
});

static MEMORY: LazyLock<Arc<Region>> = LazyLock::new(|| Region::shared(64 << 10).unwrap());

static HOST: LazyLock<EndpointAddress> = LazyLock::new(|| {
    Control::open(DAEMON.address().ip(), Arc::default(), true).unwrap().address().redacted()
});

struct Host<'a> {
    choices: Choices<'a>,
    connection: ControlConnection,
    link: Box<dyn DrivenLink>,
    mux: Mux,
    channel: ChannelId,
    /// The lengths that the daemon has asked for.
    fetches: Vec<usize>,
}

impl<'a> Host<'a> {
    /// Opens a session with one communicator.
    fn open(choices: Choices<'a>) -> Self {
        let settings = Arc::new(Settings::default());
        let mut connection =
            connect_to_daemon("127.0.0.1", DAEMON.address().port(), &settings).unwrap();
        SockRef::from(connection.stream()).set_linger(Some(Duration::ZERO)).unwrap();
        connection.send(&SessionRequest { host: HOST.clone() }).unwrap();
        let SessionInfo { address, workers } = connection.receive_blocking().unwrap();
        let geometry = link_geometry(&HOST, &address);
        let spec = LinkSpec { geometry, leads: true, settings, context: Default::default() };
        let link =
            block_on(outrigger_fabric::connect::establish(&mut connection, &spec, &address, &HOST))
                .unwrap();
        let opening = CommunicatorSpec {
            rank: 0,
            members: [Member { address, id: 1 }].into(),
            workers,
            algorithm: None,
            reproducible: false,
            timeout: Duration::ZERO,
            preconnect: false,
        };
        let mut mux = Mux::default();
        let channel = mux.open((1, 1), Channel::Collective, opening.geometry()).unwrap();
        connection.send(&Request::Open(opening)).unwrap();
        Self { choices, connection, link, mux, channel, fetches: Vec::new() }
    }

    /// A daemon takes its host's frames whatever else it waits for, so this ends.
    fn send(&mut self, header: Header, payload: &[u8]) -> Result<(), LinkError> {
        let Self { link, mux, channel, fetches, .. } = self;
        let (link, payload) = (&mut **link, View::private(payload.as_ptr(), payload.len()));
        loop {
            // SAFETY: a payload this small is copied before `send` returns.
            let sent = unsafe { mux.send(*channel, link, Outgoing::whole(&header, payload)) }?;
            link.flush();
            yield_now();
            while let Some(frame) = mux.peek(*channel, link)? {
                let payload = frame.payload.filter(|_| frame.len == size_of::<Fetch>());
                // SAFETY: the frame has not been released.
                let fetch = payload.map(|at| unsafe { at.cast::<Fetch>().read_unaligned() });
                fetches.extend(fetch.map(|fetch| fetch.len.get() as usize));
                mux.release(*channel, link)?;
            }
            if sent != Sent::Refused {
                return Ok(());
            }
        }
    }

    /// None, a true one, or one with a byte changed.
    fn remote_key(&mut self, len: u64) -> Result<Option<RemoteKey>, LinkError> {
        let access = self.choices.pick(&[None, Some(Access::Read), Some(Access::Write)]);
        let window = MEMORY.view().part(self.choices.number(), len);
        let Some((window, access)) = window.zip(access) else { return Ok(None) };
        // SAFETY: the region is never freed.
        let mut remote_key = unsafe { self.link.expose(window, access) }?;
        if let Some(remote_key) = remote_key.as_mut().filter(|_| self.choices.is_rare()) {
            let bytes = bytemuck::bytes_of_mut(remote_key);
            bytes[usize::from(self.choices.byte()) % size_of::<RemoteKey>()] = self.choices.byte();
        }
        Ok(remote_key)
    }

    fn post(&mut self) -> Result<(), LinkError> {
        let call = self.choices.call();
        let mut buffer = || -> Result<_, LinkError> {
            let len = self.choices.length(&call, 1);
            let (remote_key, has_extents) =
                (MaybeRemoteKey::new(self.remote_key(len)?), self.choices.is_rare());
            Ok(HostBuffer { len: Le64::new(len), remote_key, has_extents: has_extents.into() })
        };
        let buffers = [buffer()?, buffer()?];
        let workers = Le32::new(self.choices.number() as u32 ^ 1);
        let (in_place, id) = (self.choices.byte() % 2, self.choices.number());
        let descriptor = Descriptor { buffers, in_place, workers, number: Le64::new(id) };
        let mut header = Header::new(FrameKind::Descriptor, id as u32, 0);
        header.fingerprint = Fingerprint::of(&call);
        self.send(header, bytemuck::bytes_of(&descriptor))
    }

    fn misbehave(&mut self) -> Result<(), LinkError> {
        let blank = |kind| Header::new(kind, 0, 0);
        while !self.choices.is_spent() {
            match self.choices.byte() % 4 {
                0 => self.post()?,
                1 => {
                    let extent = Extent::new(self.choices.number(), self.choices.number());
                    self.send(blank(FrameKind::Extents), bytemuck::bytes_of(&extent))?;
                }
                2 => {
                    let len = self.fetches.pop().unwrap_or(1).min(256);
                    self.send(blank(FrameKind::Fetched), &[1; 256][..len])?;
                }
                _ => {
                    let mut header: Header = self.choices.pod();
                    // The control frames have a target of their own, and would spoil this end's credit.
                    header.kind %= FrameKind::Open as u8;
                    let payload = self.choices.pod::<[u8; 256]>();
                    let len = self.choices.byte().into();
                    self.send(header, &payload[..len])?;
                }
            }
        }
        // A frame of no kind ends any session that has lasted until here.
        self.send(Header::default(), &[])
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut host = Host::open(Choices::new(input));
    // The daemon may close the channel at any point. If it never does, the fuzzer reports a timeout.
    let _ = host.misbehave();
    while sleep([host.connection.stream().as_fd()], None) == [false] {}
    let Ok(Event::Ended(cause) | Event::Failed(1, cause)) = host.connection.receive_blocking()
    else {
        panic!("the daemon gave no cause")
    };
    assert_one_line(&cause);
    drop(host);
    let is_clear =
        |status: DaemonStatus| status.sessions.is_empty() && status.staging.held_bytes == 0;
    while !is_clear(DAEMON.status()) {
        yield_now();
    }
});
