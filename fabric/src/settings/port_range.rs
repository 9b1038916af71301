//! The ports at which a process may listen, for a firewall or a container's port mapping.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::{fmt, io};

use itertools::Itertools;
use outrigger_core::config::Quoted;

use super::variables::Variables;
use crate::Result;

/// The first that is set counts.
const VARIABLES: [&str; 2] = ["OUTRIGGER_PORT_RANGE", "HCCL_HOST_SOCKET_PORT_RANGE"];

/// Ports and ranges of them. By default there are none, and the kernel picks.
#[derive(Clone, Debug, Default)]
pub struct PortRange {
    variable: &'static str,
    /// The one with the highest outer port is last, and no two overlap on either side.
    parts: Vec<Part>,
    /// A port that the job names for its rendezvous, and that no other listener may take.
    pub(crate) excluded: Option<u16>,
}

/// Other machines connect to the `outer` ports, which lead to as many `inner` ones that are bound here.
#[derive(Clone, Debug)]
struct Part {
    outer: RangeInclusive<u16>,
    inner: RangeInclusive<u16>,
}

impl PortRange {
    pub(super) fn read(variables: Variables<'_>) -> Result<Self> {
        let Some(variable) = VARIABLES.into_iter().find(|name| variables.text(name).is_some())
        else {
            return Ok(Self::default());
        };
        let parts = variables.parse_or_auto(variable, parse)?.unwrap_or_default();
        Ok(Self { variable, parts, excluded: None })
    }

    /// How many ports it has, or 0 if the kernel picks.
    pub(crate) fn count(&self) -> usize {
        self.parts.iter().map(|part| part.inner.len()).sum()
    }

    /// The port at which other machines reach a listener that has bound `port`.
    pub(crate) fn outer(&self, port: u16) -> u16 {
        self.parts.iter().find_map(|it| translate(port, &it.inner, &it.outer)).unwrap_or(port)
    }

    /// The port to bind in order to be reached at `port`.
    pub(crate) fn inner(&self, port: u16) -> u16 {
        self.parts.iter().find_map(|it| translate(port, &it.outer, &it.inner)).unwrap_or(port)
    }

    /// Forgets the outer ports, for a peer on this side of the mapping.
    pub(crate) fn unmap(&mut self) {
        self.excluded = self.excluded.map(|port| self.inner(port));
        self.parts.iter_mut().for_each(|part| part.outer = part.inner.clone());
    }

    /// The outer port that is kept for rendezvous, which every rank must know in advance. It is the
    /// highest, since other programs that are given the range tend to start at the lowest.
    pub(crate) fn rendezvous_port(&self) -> Option<u16> {
        self.parts.last().map(|part| *part.outer.end())
    }

    /// Has `open` listen at `address`, with a free port of the range in place of a port of 0. If none
    /// is free, the error's kind is [`io::ErrorKind::AddrInUse`].
    pub(crate) fn listen<T>(
        &self,
        mut address: SocketAddr,
        open: impl Fn(SocketAddr) -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(kept) = self.rendezvous_port().filter(|_| address.port() == 0) else {
            return open(address);
        };
        // A random start keeps a host's processes from all trying the same ports.
        let start = RandomState::new().hash_one(()) as usize % self.count();
        let ports = self.parts.iter().flat_map(|part| part.inner.clone());
        let ports = ports.cycle().skip(start).take(self.count());
        let reserved = [Some(kept), self.excluded].map(|port| port.map(|it| self.inner(it)));
        let mut hint = "";
        for port in ports.filter(|&port| !reserved.contains(&Some(port))) {
            address.set_port(port);
            match open(address) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    hint = ", and ports below 1024 need CAP_NET_BIND_SERVICE";
                }
                opened => return opened,
            }
        }
        let message = format!(
            "no port of {} ({self}) is free; it needs one for each process on this host, one for \
             the rendezvous and at least one for opening lanes{hint}",
            self.variable
        );
        Err(io::Error::new(io::ErrorKind::AddrInUse, message))
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.parts[..] {
            [] => f.write_str("auto"),
            parts => {
                let both =
                    |it: &Part| [&it.outer, &it.inner].into_iter().dedup().map(show).join(":");
                parts.iter().map(both).format(",").fmt(f)
            }
        }
    }
}

fn translate(port: u16, from: &RangeInclusive<u16>, to: &RangeInclusive<u16>) -> Option<u16> {
    from.contains(&port).then(|| port - from.start() + to.start())
}

fn show(part: &RangeInclusive<u16>) -> String {
    [part.start(), part.end()].iter().dedup().join("-")
}

/// Only commas separate: two numbers with a space between are a range to `sysctl`.
fn parse(list: &str) -> Result<Vec<Part>, String> {
    const FORM: &str = "write ports from 1 to 65535 as in 50000-50099 or 50000,50010-50019";
    let parse_range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        match [first, last].map(|port| port.trim().parse::<u16>()) {
            [Ok(first @ 1..), Ok(last)] if first <= last => Ok(first..=last),
            [Ok(1..), Ok(1..)] => Err(format!("{} ends before it begins", Quoted(item))),
            _ => Err(format!("{} is not a port or a range; {FORM}", Quoted(item))),
        }
    };
    let parse_part = |item: &str| {
        let (outer, inner) = item.split_once(':').unwrap_or((item, item));
        match (parse_range(outer)?, parse_range(inner)?) {
            (outer, inner) if outer.len() == inner.len() => Ok(Part { outer, inner }),
            _ => Err(format!("the two sides of {} differ in length", Quoted(item))),
        }
    };
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
    let mut parts: Vec<_> = items.map(parse_part).try_collect()?;
    let sides: [fn(&Part) -> &RangeInclusive<u16>; 2] = [|it| &it.inner, |it| &it.outer];
    for side in sides {
        parts.sort_by_key(|part| *side(part).start());
        let mut pairs = parts.iter().map(side).tuple_windows();
        if let Some((a, b)) = pairs.find(|(a, b)| a.end() >= b.start()) {
            return Err(format!("{} and {} overlap", show(a), show(b)));
        }
    }
    if parts.is_empty() { Err(format!("it has no port; {FORM}")) } else { Ok(parts) }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    fn read(values: [&str; 2]) -> Result<PortRange> {
        let lookup = |name: &str| Some(values[usize::from(name == VARIABLES[1])].into());
        PortRange::read(Variables(&lookup))
    }

    #[test]
    fn both_variables_take_ports_and_ranges_and_ours_comes_first() {
        for (values, shown) in [
            (["", "7100-7150,7000, 7200 - 7210,\r"], "7000,7100-7150,7200-7210"),
            (["", "auto"], "auto"),
            (["90:10,40-49:70-79,5:5", ""], "5,40-49:70-79,90:10"),
            (["1-65535", "nonsense"], "1-65535"),
            (["AUTO", "7000-7010"], "auto"),
        ] {
            assert_eq!(read(values).unwrap().to_string(), shown);
        }
    }

    #[test]
    fn a_bad_range_is_explained() {
        for (value, cause) in [
            ("7010-7000", "`7010-7000` ends before it begins"),
            ("7000-7010,7010", "7000-7010 and 7010 overlap"),
            ("7000 7010", "`7000 7010` is not a port or a range"),
            ("50,000-50,100", "`000-50` is not a port"),
            ("7000-65536", "is not a port"),
            ("7000-", "is not a port"),
            ("40-49:70-78", "the two sides of `40-49:70-78` differ in length"),
            ("40-49:70-79,50:75", "70-79 and 75 overlap"),
            ("1:2:3", "`2:3` is not a port"),
            (",", "it has no port"),
        ] {
            let error = read(["", value]).unwrap_err().to_string();
            assert!(error.starts_with(VARIABLES[1]) && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn every_port_is_tried_but_those_of_the_rendezvous() {
        let range = PortRange { excluded: Some(11), ..read(["10-12,20,30-31", ""]).unwrap() };
        let tried = RefCell::new(Vec::new());
        let refuse = |address: SocketAddr| {
            tried.borrow_mut().push(address.port());
            Err::<(), _>(io::ErrorKind::AddrInUse.into())
        };
        let error = range.listen(([127, 0, 0, 1], 0).into(), refuse).unwrap_err().to_string();
        assert!(error.contains("no port of OUTRIGGER_PORT_RANGE (10-12,20,30-31)"), "{error}");
        assert_eq!(Vec::from_iter(tried.take().into_iter().sorted()), [10, 12, 20, 30]);
        assert_eq!(range.listen(([127, 0, 0, 1], 7).into(), |at| Ok(at.port())).unwrap(), 7);
    }
}
