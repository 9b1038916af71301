//! What each rank publishes about itself, and the checks that turn all ranks' into an address
//! table.

use std::collections::{BTreeMap, HashMap};

use outrigger_core::Rank;
use outrigger_core::mux::CommunicatorId;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::address_table::{AddressTable, Extra};
use crate::connect::handshake::encode;
use crate::connect::{EndpointAddress, Key, choose};
use crate::job::clip;
use crate::job::launch::check_rank;
use crate::link::Transport;
use crate::link::verbs::{self, Availability};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// The longest that one rank's address may be.
pub const MAX_CARD_BYTES: usize = 16 << 10;

/// What the public API calls a rank's address: its endpoint's, and what the ranks must agree on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    pub address: EndpointAddress,
    extra: Extra,
    /// The address's seed, signed with the secret.
    signature: Option<u128>,
    /// The settings that must be the same on every rank.
    shared: BTreeMap<String, String>,
}

impl RankInfo {
    /// A rank's information, or the error that stands in for it. Either is short enough to send.
    pub fn new(
        member: Result<(EndpointAddress, CommunicatorId)>,
        extra: Result<Box<RawValue>>,
        settings: &Settings,
    ) -> Result<Self> {
        let info = || {
            let (extra, (address, id)) = (extra?, member?);
            check_forced_verbs(settings)?;
            let sign = |_| Key::of_secret(settings).sign(&[&address.seed.to_le_bytes()]);
            let signature = settings.secret.as_ref().map(sign);
            let shared = settings.shared().into_iter();
            let shared = shared.map(|(variable, value)| (variable.to_owned(), value)).collect();
            Ok(Self { address, extra: (id, extra), signature, shared })
        };
        let info = info().map_err(|error: Error| clip(error.blaming([])));
        match encode(&info)?.get().len() {
            ..=MAX_CARD_BYTES => info,
            len => Err(Error::new(
                ErrorKind::InvalidArgument,
                format_args!("its address has {len} bytes, past the limit of {MAX_CARD_BYTES}"),
            )),
        }
    }

    /// Reads what an embedder gathered, which it may have padded with zeros.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let len = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        if len > MAX_CARD_BYTES {
            return Err(malformed(format!("{len} bytes, past the limit of {MAX_CARD_BYTES}")));
        }
        serde_json::from_slice(&bytes[..len]).map_err(malformed)?
    }

    /// Compares the settings of `rank` with rank 0's.
    fn agrees_with(&self, first: &Self, rank: Rank) -> Result<()> {
        let differ = |variable: &str, theirs: &str, ours: &str| {
            let both = format!("{variable} is {theirs} on rank 0 but {ours} on rank {rank}");
            Err(Error::new(ErrorKind::Mismatch, both).blaming([0, rank]))
        };
        for variable in first.shared.keys().chain(self.shared.keys()) {
            let [theirs, ours] =
                [first, self].map(|it| it.shared.get(variable).map_or("unset", String::as_str));
            if theirs != ours {
                return differ(variable, theirs, ours);
            }
        }
        match [first, self].map(|info| if info.signature.is_some() { "set" } else { "unset" }) {
            [theirs, ours] if theirs != ours => differ("OUTRIGGER_SECRET_FILE", theirs, ours),
            _ => Ok(()),
        }
    }
}

fn check_forced_verbs(settings: &Settings) -> Result<()> {
    if settings.transport != Some(Transport::Verbs) {
        return Ok(());
    }
    let why = match verbs::availability(settings) {
        Availability::Usable => return Ok(()),
        Availability::NoDevice => "this machine has no RDMA device".to_owned(),
        Availability::Unusable(why) => why,
    };
    Err(Error::new(ErrorKind::Config, format_args!("OUTRIGGER_TRANSPORT is verbs, but {why}")))
}

impl AddressTable {
    pub fn compile(infos: Vec<Result<RankInfo>>, settings: &Settings) -> Result<Self> {
        check_rank(0, u32::try_from(infos.len()).unwrap_or(u32::MAX))?;
        let infos = infos.into_iter().zip(0..).map(|(info, rank)| info.map_err(|e| blame(e, rank)));
        let infos = infos.collect::<Result<Vec<_>>>()?;
        let mut ranks_by_id = HashMap::new();
        for (info, rank) in infos.iter().zip(0..) {
            info.agrees_with(&infos[0], rank)?;
            if let Some(twin) = ranks_by_id.insert(info.address.endpoint, rank) {
                let twice = format!("ranks {twin} and {rank} have the same address");
                return Err(Error::new(ErrorKind::InvalidArgument, twice).blaming([twin, rank]));
            }
        }
        check_secrets(&infos, settings)?;
        check_transports(&infos)?;
        let members = infos.into_iter().map(|info| (info.address, info.extra)).collect();
        Ok(Self { members, old_ranks: Vec::new() })
    }
}

pub fn malformed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("its address is malformed ({why})"))
}

/// One rank's own error, as every rank reports it.
pub fn blame(error: Error, rank: Rank) -> Error {
    error.during(format_args!("rank {rank}")).blaming([rank])
}

fn check_secrets(infos: &[RankInfo], settings: &Settings) -> Result<()> {
    let key = Key::of_secret(settings);
    let is_wrong = |RankInfo { address, signature, .. }: &RankInfo| {
        signature.is_some_and(|signature| !key.verify(&[&address.seed.to_le_bytes()], signature))
    };
    let Some(rank) = infos.iter().position(is_wrong) else { return Ok(()) };
    let why = format_args!("OUTRIGGER_SECRET_FILE holds another secret on rank {rank} than here");
    Err(Error::new(ErrorKind::Mismatch, why).blaming([rank as Rank]))
}

/// If one rank that forces a transport can use it with all the others, then every pair can.
fn check_transports(infos: &[RankInfo]) -> Result<()> {
    let ranked = || infos.iter().map(|info| &info.address.node).zip(0..);
    let Some((forcing, first)) = ranked().find(|(node, _)| node.transport.is_some()) else {
        return Ok(());
    };
    ranked().try_for_each(|(node, rank)| {
        choose(forcing, node).map(drop).map_err(|error| {
            error.during(format_args!("ranks {first} and {rank}")).blaming([first, rank])
        })
    })
}
