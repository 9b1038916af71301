//! A rank before it has a group: it publishes its address, and joins once it has everyone's.
//!
//! Each rank's [information](rank_info) is gathered at rank 0's [rendezvous], which sends the
//! [address table](address_table) down a [tree]. Or the embedder gathers it with its own allgather,
//! and each rank makes the table itself, on the [network] that the ranks have in common.

pub(super) mod address_table;
pub(super) mod network;
pub(super) mod rank_info;
pub(super) mod rendezvous;
pub(super) mod traffic;
pub(super) mod tree;

use std::marker::PhantomData;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use outrigger_core::Rank;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use self::address_table::AddressTable;
use self::rank_info::{RankInfo, blame, malformed};
use self::tree::Clients;
use super::launch::check_rank;
use super::{Control, Group, Launch, Reservation};
use crate::connect::handshake::encode;
use crate::endpoint::Member;
use crate::settings::Settings;
use crate::socket::EVERYWHERE;
use crate::task::block_on;
use crate::{ControlConnection, Error, ErrorKind, Result};

/// A rank whose settings are broken still needs these, in order to tell the others of its error.
const ESSENTIAL: [&str; 2] = ["OUTRIGGER_SECRET_FILE", "OUTRIGGER_CONNECT_TIMEOUT"];

/// A rank that is about to join a group, with an *extra* value that every member gets.
pub struct Bootstrap<T> {
    /// The settings given or, if they were an error, enough of them to reach the other ranks.
    pub settings: Arc<Settings>,
    extra: Result<Box<RawValue>>,
    /// The IP addresses to publish, if another group has found them. Empty means all.
    ips: Vec<IpAddr>,
    /// The endpoint to join on, unless it is to open its own.
    control: Option<Arc<Control>>,
    reservation: OnceLock<Result<Reservation>>,
    extra_type: PhantomData<fn() -> T>,
}

impl<T: Serialize + DeserializeOwned> Bootstrap<T> {
    /// An error in either argument is sent in place of the address, so every rank fails with it.
    pub fn new(settings: Result<Arc<Settings>>, extra: Result<T>) -> Result<Self> {
        let (settings, extra) = match (settings, extra) {
            (Ok(settings), Ok(extra)) => (settings, Ok(encode(&extra)?)),
            (Ok(settings), Err(error)) => (settings, Err(error)),
            (Err(error), _) => (Arc::new(essential_settings()), Err(error)),
        };
        let (ips, reservation) = (Vec::new(), OnceLock::new());
        Ok(Self { settings, extra, ips, control: None, reservation, extra_type: PhantomData })
    }

    /// Meets the other ranks where `launch` says. Returns the group and every rank's extra.
    pub fn rendezvous(mut self, launch: &Launch) -> Result<(Group, Vec<T>)> {
        launch.keep_port_free(&mut self.settings);
        check_rank(launch.rank, launch.size)?;
        if launch.size == 1 {
            let info = self.info_at(Some(launch), Some(&[Ipv4Addr::LOCALHOST.into()]));
            let table = AddressTable::compile(vec![info], &self.settings)?;
            return self.join_table(0, table, Clients::default());
        }
        let (table, clients) =
            self.run(launch, rendezvous::run(launch, &self)).map_err(|error| {
                // This rank's own error says more than its failure to tell the others of it.
                let is_cut_off = matches!(error.kind(), ErrorKind::Connect | ErrorKind::Timeout);
                let own = self.extra.clone().err().filter(|_| is_cut_off);
                own.map_or(error, |own| blame(own, launch.rank))
            })?;
        self.join_table(launch.rank, table, clients)
    }

    /// Joins as `rank`, given every rank's address in rank order. They may be padded with zeros.
    pub fn join(self, rank: Rank, addresses: &[Vec<u8>]) -> Result<(Group, Vec<T>)> {
        let infos = addresses.iter().map(|address| RankInfo::read(address)).collect();
        let table = network::align(AddressTable::compile(infos, &self.settings)?);
        self.join_table(rank, table, Clients::default())
    }

    fn join_table(
        self,
        rank: Rank,
        table: AddressTable,
        clients: Clients,
    ) -> Result<(Group, Vec<T>)> {
        let timeout = self.settings.connect_timeout;
        self.enter_table(rank, table, |it, members| it.join(rank, members, clients, timeout))
    }

    pub(super) fn enter_table(
        self,
        rank: Rank,
        table: AddressTable,
        enter: impl FnOnce(Reservation, Arc<[Member]>) -> Result<Group>,
    ) -> Result<(Group, Vec<T>)> {
        let listed = table.members.get(rank as usize).map(|(at, (id, _))| (at.endpoint, *id));
        let is_listed = |it: &Reservation| listed == Some((it.control.address().endpoint, it.id));
        let Some(reservation) = self.reservation.into_inner().transpose()?.filter(is_listed) else {
            let wrong =
                format_args!("address {rank} is not this rank's; addresses must be in rank order");
            return Err(Error::new(ErrorKind::InvalidArgument, wrong));
        };
        let part = |(address, (id, extra))| (Member { address: Arc::new(address), id }, extra);
        let (members, extras): (Vec<_>, Vec<_>) = table.members.into_iter().map(part).unzip();
        let group = enter(reservation, members.into())?;
        let decode = |(extra, rank): (Box<RawValue>, Rank)| {
            serde_json::from_str(extra.get()).map_err(|error| blame(malformed(error), rank))
        };
        Ok((group, extras.into_iter().zip(0..).map(decode).collect::<Result<_>>()?))
    }
}

impl<T> Bootstrap<T> {
    /// Joins on the endpoint of `group`, at the IP addresses that it has there. Call it before
    /// [`Bootstrap::address`].
    pub fn beside(mut self, group: &Group) -> Self {
        self.ips = group.members()[group.rank() as usize].address.node.ips.clone();
        self.on(Some(Arc::clone(&group.control)))
    }

    /// Joins on the endpoint that has `control`, which listens at the [`listen_address`]. Call it
    /// before [`Bootstrap::address`].
    pub fn on(self, control: Option<Arc<Control>>) -> Self {
        Self { control, ..self }
    }

    /// The bytes to give every other rank, at most [`MAX_CARD_BYTES`](super::MAX_CARD_BYTES).
    pub fn address(&self) -> Vec<u8> {
        serde_json::to_vec(&self.info()).expect("an address is plain data")
    }

    pub(super) fn info(&self) -> Result<RankInfo> {
        self.info_at(None, Some(&self.ips[..]).filter(|ips| !ips.is_empty()))
    }

    /// What this rank publishes, given its ends of the connections to the root of `launch`. A job
    /// that is confined to loopback has no interface to choose.
    pub(super) fn info_by(&self, launch: &Launch, local_ips: &[IpAddr]) -> Result<RankInfo> {
        match self.settings.interfaces.as_ref().filter(|_| launch.root.loopback().is_none()) {
            Some(filter) => self.info_at(Some(launch), Some(&filter.addresses(local_ips)?)),
            None => self.info_at(Some(launch), Some(local_ips)),
        }
    }

    /// What this rank publishes, with these IP addresses or else all.
    pub(super) fn info_at(
        &self,
        launch: Option<&Launch>,
        ips: Option<&[IpAddr]>,
    ) -> Result<RankInfo> {
        let member = self.reservation(launch).map(|reservation| {
            let listener = &reservation.control.listener;
            let address = ips.map_or_else(|| listener.address(None), |it| listener.address_at(it));
            (listener.with_other_ips(address), reservation.id)
        });
        RankInfo::new(member, self.extra.clone(), &self.settings)
    }

    /// The first use opens the endpoint, if none was given, and reserves an id on it.
    pub(super) fn reservation(&self, launch: Option<&Launch>) -> Result<&Reservation> {
        let settings = &self.settings;
        let open = || Control::open(listen_address(settings, launch), Arc::clone(settings), false);
        let reserve = || Ok(Reservation::new(&self.control.clone().map_or_else(open, Ok)?));
        self.reservation.get_or_init(reserve).as_ref().map_err(Error::clone)
    }

    /// Runs `work` while the endpoint's tasks go on. A rank that could open no endpoint still has
    /// to tell the others of that.
    pub(super) fn run<R>(&self, launch: &Launch, work: impl Future<Output = R>) -> R {
        match self.reservation(Some(launch)) {
            Ok(reservation) => reservation.control.tasks().run(work),
            Err(_) => block_on(work),
        }
    }

    /// Connects to the listener `id` at the root of `launch`, with a `request` that is made from
    /// what this rank publishes.
    pub(super) async fn call_root(
        &self,
        launch: &Launch,
        id: u64,
        deadline: Instant,
        request: impl Fn(Result<RankInfo>) -> Result<Box<RawValue>>,
    ) -> Result<ControlConnection> {
        let mut attempts = launch.root.attempts(id, &self.settings.port_range, deadline).await?;
        let request = |to: &ControlConnection| request(self.info_by(launch, &[to.local.ip()]));
        attempts.connect(&launch.key(&self.settings), request).await
    }
}

/// Where a rank listens: only on loopback if its job is confined to that, and otherwise everywhere.
pub fn listen_address(settings: &Settings, launch: Option<&Launch>) -> IpAddr {
    let alone = |launch: &Launch| (launch.size == 1).then_some(Ipv4Addr::LOCALHOST.into());
    let loopback = launch.and_then(|launch| launch.root.loopback().or(alone(launch)));
    match (&settings.addresses[..], loopback) {
        (&[only], _) | ([], Some(only)) if only.is_loopback() => only,
        _ => EVERYWHERE.into(),
    }
}

fn essential_settings() -> Settings {
    let with = |names: &[&str]| {
        Settings::from_lookup(|name| std::env::var_os(name).filter(|_| names.contains(&name)))
    };
    let either = with(&ESSENTIAL).or_else(|_| with(&ESSENTIAL[..1]));
    either.or_else(|_| with(&ESSENTIAL[1..])).unwrap_or_default()
}
