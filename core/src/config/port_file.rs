//! `MultiQpSrcPort.cfg`: the source ports of the lanes between pairs of addresses.

use alloc::format;
use alloc::vec::Vec;
use core::fmt;
use core::net::{IpAddr, Ipv4Addr};

use hashbrown::HashMap;
use itertools::Itertools;

use super::endpoint::{not_a_port, parse_port};
use super::text::{Diagnostic, Line, Quoted};

/// Every wildcard, of either family, as [`canonical`] gives it.
const ANY: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

type Ports = heapless::Vec<u16, { PortList::MAX_PORTS }>;

/// A parsed port file, whose lines are `srcIP,dstIP=port,...`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortFile {
    rules: Vec<PortRule>,
    /// The index in `rules` for each source and destination.
    by_pair: HashMap<(IpAddr, IpAddr), usize>,
    /// What is allowed but unwise: the first case of each kind, with a count of the others.
    pub warnings: Vec<Diagnostic>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortRule {
    /// Its number, counted from 1.
    pub line: u32,
    /// Its source ports, one for each lane.
    pub ports: Ports,
}

impl PortFile {
    /// The most pairs in a file. Blank lines and comments do not count.
    pub const MAX_RULES: usize = 131_072;

    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        let most_rules = text.bytes().filter(|&byte| byte == b'=').count().min(Self::MAX_RULES);
        let (rules, by_pair) = (Vec::with_capacity(most_rules), HashMap::with_capacity(most_rules));
        let mut file = Self { rules, by_pair, warnings: Vec::new() };
        let mut reader = PortReader::default();
        for line in Line::all(text) {
            let line = line?;
            let content = line.text.trim_start();
            if file.rules.len() == Self::MAX_RULES {
                let cause = format_args!("a file may list at most {} pairs", Self::MAX_RULES);
                return Err(line.fault(content, cause));
            }
            let Some((pair, ports)) = content.split_once('=') else {
                return Err(line.fault(line.end(), "no `=`: a line is srcIP,dstIP=port,..."));
            };
            let Some((src, dst)) = pair.split_once(',') else {
                return Err(line.fault(pair, "two addresses must come before `=`: srcIP,dstIP"));
            };
            let (src, dst) = (parse_address(&line, src)?, parse_address(&line, dst)?);
            let ports = reader.read(&line, ports)?;
            if let Some(first) = file.by_pair.insert((src, dst), file.rules.len()) {
                let (first, again) = (file.rules[first].line, line.number);
                let cause = format!("duplicate pair {src},{dst}: on line {first} and line {again}");
                return Err(line.fault(content, cause));
            }
            file.rules.push(PortRule { line: line.number, ports });
        }
        file.warnings = reader.warnings();
        if file.rules.is_empty() {
            file.warnings.push(Diagnostic::new(1, 1, "the file lists no pair, so it pins nothing"));
        }
        Ok(file)
    }

    /// The line that governs lanes from `src` to `dst`: the exact pair, else a wildcard source,
    /// else a wildcard destination, else both.
    pub fn lookup(&self, src: IpAddr, dst: IpAddr) -> Option<&PortRule> {
        let (src, dst) = (canonical(src), canonical(dst));
        let pairs = [(src, dst), (ANY, dst), (src, ANY), (ANY, ANY)];
        pairs.iter().find_map(|pair| Some(&self.rules[*self.by_pair.get(pair)?]))
    }

    /// Every line, in order.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = &PortRule> {
        self.rules.iter()
    }

    /// The same rules, numbered as if the first `count` lines of their file were not there.
    pub fn without_leading_lines(mut self, count: u32) -> Self {
        self.rules.iter_mut().for_each(|rule| rule.line = rule.line.saturating_sub(count));
        self
    }
}

fn parse_address(line: &Line<'_>, field: &str) -> Result<IpAddr, Diagnostic> {
    let field = field.trim();
    field.parse().map(canonical).map_err(|_| match field {
        "" => line.fault(field, "an address is missing"),
        _ => line.fault(field, format!("{} is not an IPv4 or IPv6 address", Quoted(field))),
    })
}

/// One form for all the spellings of an address.
fn canonical(address: IpAddr) -> IpAddr {
    if address.is_unspecified() { ANY } else { address.to_canonical() }
}

/// Source ports for every pair, one for each lane, written `port,...`.
#[derive(Clone, Debug, derive_more::Display)]
#[display("{}", ports.iter().format(","))]
pub struct PortList {
    pub ports: Vec<u16>,
    pub warnings: Vec<Diagnostic>,
}

impl PortList {
    /// The most ports in a list, or on a line of a port file.
    pub const MAX_PORTS: usize = 32;
    /// More lanes than this cost memory and seldom add speed.
    pub const ADVISED_PORTS: usize = 8;

    /// Parses text that has one line of ports.
    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        let mut lines = Line::all(text);
        let line = lines.next().unwrap_or_else(|| Err(Diagnostic::new(1, 1, not_a_port(""))))?;
        let mut reader = PortReader::default();
        let ports = reader.read(&line, line.text)?.to_vec();
        match lines.next().transpose()? {
            Some(extra) => Err(extra.fault(extra.text, "the ports must be on one line")),
            None => Ok(Self { ports, warnings: reader.warnings() }),
        }
    }
}

/// Reads lines of ports, and gathers what is unwise about them.
#[derive(Default)]
struct PortReader {
    crowded: RepeatedWarning,
    repeated: RepeatedWarning,
}

impl PortReader {
    /// The ports of `list`, a part of `line`.
    fn read(&mut self, line: &Line<'_>, list: &str) -> Result<Ports, Diagnostic> {
        let (mut ports, mut repeat, mut offset) = (Ports::new(), None, 0);
        // One bit for each port modulo 256, so that the line is seldom searched for a repeat.
        let mut seen = [0u64; 4];
        while offset <= list.len() {
            let (len, port) = next_port(list, offset);
            let field = || list[offset..offset + len].trim();
            let port = port.ok_or_else(|| line.fault(field(), not_a_port(field())))?;
            let (word, bit) = (usize::from(port) % 4, 1 << (port / 4 % 64));
            if seen[word] & bit != 0 && ports.contains(&port) {
                repeat.get_or_insert(field());
            }
            seen[word] |= bit;
            if ports.push(port).is_err() {
                let cause = format_args!("a line may list at most {} ports", PortList::MAX_PORTS);
                return Err(line.fault(field(), cause));
            }
            offset += len + 1;
        }
        if let Some(port) = repeat {
            let cause = format_args!("port {port} is repeated, so its lanes share one path");
            self.repeated.note(line, port, cause);
        }
        let (count, advised) = (ports.len(), PortList::ADVISED_PORTS);
        if count > advised {
            let cause = format_args!("{count} ports: more than {advised} lanes use much memory");
            self.crowded.note(line, list.trim(), cause);
        }
        Ok(ports)
    }

    fn warnings(&self) -> Vec<Diagnostic> {
        [&self.crowded, &self.repeated].into_iter().filter_map(RepeatedWarning::summary).collect()
    }
}

/// The length of the field at `offset` in a list of ports, and its value if it is a port.
fn next_port(list: &str, offset: usize) -> (usize, Option<u16>) {
    let rest = &list.as_bytes()[offset..];
    // A full file has four million ports, and every one that RoCEv2 can use has five digits.
    if let [a, b, c, d, e, b',', ..] = *rest {
        let digits = [a, b, c, d, e].map(|byte| u32::from(byte.wrapping_sub(b'0')));
        if digits.iter().all(|&digit| digit < 10) {
            let port = digits.iter().fold(0, |port, digit| port * 10 + digit);
            return (5, u16::try_from(port).ok().filter(|&port| port != 0));
        }
    }
    let len = rest.iter().position(|&byte| byte == b',').unwrap_or(rest.len());
    (len, parse_port(list[offset..offset + len].trim()))
}

/// One kind of warning, which a generated file may earn on every line.
#[derive(Default)]
struct RepeatedWarning {
    first: Option<Diagnostic>,
    others: u32,
}

impl RepeatedWarning {
    fn note(&mut self, line: &Line<'_>, part: &str, cause: fmt::Arguments<'_>) {
        match self.first {
            None => self.first = Some(line.fault(part, cause)),
            Some(_) => self.others += 1,
        }
    }

    fn summary(&self) -> Option<Diagnostic> {
        let mut first = self.first.clone()?;
        match self.others {
            0 => {}
            1 => first.cause += " (1 later line is alike)",
            others => first.cause += &format!(" ({others} later lines are alike)"),
        }
        Some(first)
    }
}
