//! The DPU list: which DPUs serve which host.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::net::IpAddr;

use super::device::{Confidence, Device};
use super::host_port::HostPort;
use super::text::{Diagnostic, Line, Quoted};

/// A parsed DPU list, whose lines are `host dpu...` or `host dpu1 mlx5_0:1 dpu2 mlx5_1:1,`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DpuList {
    entries: Vec<HostEntry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct HostEntry {
    host: String,
    line: u32,
    column: u32,
    dpus: Vec<Dpu>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dpu {
    /// Where its daemon listens.
    pub endpoint: HostPort,
    /// The host's RDMA device that leads to it.
    pub device: Option<Device>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostError {
    Missing,
    /// Several lines could mean it, and none exactly.
    Ambiguous(Diagnostic),
}

impl DpuList {
    pub const MAX_HOSTS: usize = 131_072;
    pub const MAX_DPUS: usize = 64;

    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        let mut entries = Vec::new();
        let mut line_of_host = BTreeMap::new();
        for line in Line::all(text) {
            let entry = HostEntry::parse(&line?)?;
            if entries.len() == Self::MAX_HOSTS {
                let cause = format!("a list may have at most {} hosts", Self::MAX_HOSTS);
                return Err(entry.fault(cause));
            }
            if let Some(first) = line_of_host.insert(canonical(&entry.host), entry.line) {
                let (host, again) = (Quoted(&entry.host), entry.line);
                return Err(entry.fault(format!(
                    "host {host} is ambiguous: it is on line {first} and line {again}; \
                     put all its DPUs on one line"
                )));
            }
            entries.push(entry);
        }
        Ok(Self { entries })
    }

    /// The hosts, as written and in order, each with its DPUs.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &[Dpu])> {
        self.entries.iter().map(|entry| (entry.host.as_str(), entry.dpus.as_slice()))
    }

    /// The DPUs of `host`: at least one.
    ///
    /// Letter case does not matter. An exact match wins; failing that, a short name matches a
    /// qualified one, whichever of the two is in the list.
    pub fn dpus_of(&self, host: &str) -> Result<&[Dpu], HostError> {
        let wanted = canonical(host);
        let mut near = Vec::new();
        for entry in &self.entries {
            let listed = canonical(&entry.host);
            if listed == wanted {
                return Ok(&entry.dpus);
            }
            if qualifies(&listed, &wanted) || qualifies(&wanted, &listed) {
                near.push(entry);
            }
        }
        match near[..] {
            [] => Err(HostError::Missing),
            [only] => Ok(&only.dpus),
            [first, second, ..] => Err(HostError::Ambiguous(second.fault(format!(
                "host {} is ambiguous: it could be {} on line {} or {} on line {}",
                Quoted(host),
                Quoted(&first.host),
                first.line,
                Quoted(&second.host),
                second.line,
            )))),
        }
    }
}

impl HostEntry {
    fn parse(line: &Line<'_>) -> Result<Self, Diagnostic> {
        let content = line.text.strip_suffix(',').unwrap_or(line.text);
        if let Some(comma) = content.find(',') {
            let cause = "a comma may only end a line; put spaces between a host and its DPUs";
            return Err(line.fault(&content[comma..], cause));
        }
        let mut words = content.split_whitespace();
        let word = words.next().ok_or_else(|| line.fault(content, "a host is missing"))?;
        let HostPort { host, port } = word.parse().map_err(|cause| line.fault(word, cause))?;
        if port.is_some() {
            return Err(line.fault(word, "a host takes no port; only its DPUs do"));
        }
        let mut dpus = Vec::new();
        for word in words {
            add_word(&mut dpus, word).map_err(|cause| line.fault(word, cause))?;
        }
        if dpus.is_empty() {
            return Err(line.fault(line.end(), format!("host {} has no DPU", Quoted(&host))));
        }
        Ok(Self { host, line: line.number, column: line.column(word), dpus })
    }

    fn fault(&self, cause: String) -> Diagnostic {
        Diagnostic::new(self.line, self.column, cause)
    }
}

/// Takes `word` as the device of the DPU before it, or else as one more DPU.
fn add_word(dpus: &mut Vec<Dpu>, word: &str) -> Result<(), String> {
    let is_full = dpus.len() == DpuList::MAX_DPUS;
    // In `node1 roce1 roce2`, the DPUs themselves may be named as devices are.
    let is_plain = |dpu: &Dpu| Confidence::of(&dpu.endpoint.to_string()) == Confidence::None;
    let shown = Quoted(word);
    match (Confidence::of(word), dpus.last_mut().filter(|dpu| dpu.device.is_none())) {
        (Confidence::Certain, Some(dpu)) => dpu.device = Some(word.parse()?),
        (Confidence::Likely, Some(dpu)) if is_plain(dpu) => dpu.device = Some(word.parse()?),
        (Confidence::Certain, None) => {
            return Err(format!(
                "the RDMA device {shown} has no DPU before it; if it is a DPU, give its address"
            ));
        }
        (Confidence::Likely | Confidence::Possible, Some(_)) => {
            return Err(format!(
                "{shown} is ambiguous: it could be a DPU or an RDMA device; add its port, \
                 as in {} for a DPU or {} for a device",
                Quoted(&format!("{word}:13337")),
                Quoted(&format!("{word}:1")),
            ));
        }
        _ if is_full => return Err(format!("a host may have at most {} DPUs", DpuList::MAX_DPUS)),
        _ => dpus.push(Dpu { endpoint: word.parse()?, device: None }),
    }
    Ok(())
}

fn canonical(host: &str) -> String {
    host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase()
}

/// Whether `long` is the name `short` with a domain added.
fn qualifies(long: &str, short: &str) -> bool {
    long.strip_prefix(short).is_some_and(|domain| domain.starts_with('.'))
        && long.parse::<IpAddr>().is_err()
}
