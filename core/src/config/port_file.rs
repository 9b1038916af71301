//! `MultiQpSrcPort.cfg`: the source ports of the lanes between pairs of addresses.

use alloc::format;
use alloc::vec::Vec;
use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::ops::Range;

use itertools::Itertools;

use super::endpoint::{not_a_port, parse_port};
use super::text::{Diagnostic, Line, Quoted};

/// A parsed port file, whose lines are `srcIP,dstIP=port,...`.
#[derive(Clone, Debug)]
pub struct PortFile {
    /// Sorted by pair.
    entries: Vec<PairEntry>,
    ports: Vec<u16>,
    /// What is allowed but unwise: the first case of each kind, with a count of the others.
    pub warnings: Vec<Diagnostic>,
}

#[derive(Clone, Debug)]
struct PairEntry {
    pair: (Address, Address),
    line: u32,
    column: u32,
    ports: Range<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRule<'a> {
    /// Its number, counted from 1.
    pub line: u32,
    /// Its source ports, one for each lane.
    pub ports: &'a [u16],
}

impl PortFile {
    /// The most pairs in a file. Blank lines and comments do not count.
    pub const MAX_RULES: usize = 131_072;

    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        let mut entries = Vec::new();
        let mut reader = PortReader::default();
        for line in Line::all(text) {
            let line = line?;
            let content = line.text.trim_start();
            if entries.len() == Self::MAX_RULES {
                let cause = format_args!("a file may list at most {} pairs", Self::MAX_RULES);
                return Err(line.fault(content, cause));
            }
            let Some((pair, ports)) = content.split_once('=') else {
                return Err(line.fault(line.end(), "no `=`: a line is srcIP,dstIP=port,..."));
            };
            let Some((src, dst)) = pair.split_once(',') else {
                return Err(line.fault(pair, "two addresses must come before `=`: srcIP,dstIP"));
            };
            entries.push(PairEntry {
                pair: (Address::parse(&line, src)?, Address::parse(&line, dst)?),
                line: line.number,
                column: line.column(content),
                ports: reader.read(&line, ports)?,
            });
        }
        entries.sort_unstable_by_key(|entry| (entry.pair, entry.line));
        refuse_duplicates(&entries)?;
        let mut warnings = reader.warnings();
        if entries.is_empty() {
            warnings.push(Diagnostic::new(1, 1, "the file lists no pair, so it pins nothing"));
        }
        Ok(Self { entries, ports: reader.ports, warnings })
    }

    /// The line that governs lanes from `src` to `dst`: the exact pair, else a wildcard source,
    /// else a wildcard destination, else both.
    pub fn lookup(&self, src: IpAddr, dst: IpAddr) -> Option<PortRule<'_>> {
        let (src, dst, any) = (Address::from(src), Address::from(dst), Address::ANY);
        [(src, dst), (any, dst), (src, any), (any, any)].iter().find_map(|pair| {
            let index = self.entries.binary_search_by_key(pair, |entry| entry.pair).ok()?;
            Some(self.rule(&self.entries[index]))
        })
    }

    /// Every line, in the order of their addresses.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = PortRule<'_>> {
        self.entries.iter().map(|entry| self.rule(entry))
    }

    /// The same rules, numbered as if the first `count` lines of their file were not there.
    pub fn without_leading_lines(mut self, count: u32) -> Self {
        self.entries.iter_mut().for_each(|entry| entry.line = entry.line.saturating_sub(count));
        self
    }

    fn rule(&self, entry: &PairEntry) -> PortRule<'_> {
        let ports = &self.ports[entry.ports.start as usize..entry.ports.end as usize];
        PortRule { line: entry.line, ports }
    }
}

fn refuse_duplicates(sorted: &[PairEntry]) -> Result<(), Diagnostic> {
    let duplicates = sorted.array_windows().filter(|[first, again]| first.pair == again.pair);
    let Some([first, again]) = duplicates.min_by_key(|[_, again]| again.line) else {
        return Ok(());
    };
    let (src, dst) = first.pair;
    let cause =
        format!("duplicate pair {src},{dst}: on line {} and line {}", first.line, again.line);
    Err(Diagnostic::new(again.line, again.column, cause))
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
        reader.read(&line, line.text)?;
        match lines.next().transpose()? {
            Some(extra) => Err(extra.fault(extra.text, "the ports must be on one line")),
            None => Ok(Self { warnings: reader.warnings(), ports: reader.ports }),
        }
    }
}

/// An address by value. IPv4 takes its mapped form, and every wildcard is [`Address::ANY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Address(u128);

impl Address {
    const ANY: Self = Self(0);

    fn parse(line: &Line<'_>, field: &str) -> Result<Self, Diagnostic> {
        let field = field.trim();
        field.parse::<IpAddr>().map(Self::from).map_err(|_| match field {
            "" => line.fault(field, "an address is missing"),
            _ => line.fault(field, format!("{} is not an IPv4 or IPv6 address", Quoted(field))),
        })
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Self::ANY,
            IpAddr::V4(v4) => Self(v4.to_ipv6_mapped().to_bits()),
            IpAddr::V6(v6) => Self(v6.to_bits()),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ANY => Ipv4Addr::UNSPECIFIED.fmt(f),
            Self(bits) => Ipv6Addr::from_bits(bits).to_canonical().fmt(f),
        }
    }
}

/// Gathers the ports of many lines, and what is unwise about them.
#[derive(Default)]
struct PortReader {
    ports: Vec<u16>,
    crowded: RepeatedWarning,
    repeated: RepeatedWarning,
}

impl PortReader {
    /// Appends the ports of `list`, a part of `line`, and returns where they are.
    fn read(&mut self, line: &Line<'_>, list: &str) -> Result<Range<u32>, Diagnostic> {
        let start = self.ports.len();
        let mut repeat = None;
        let mut offset = 0;
        // One bit for each port modulo 256, so that the line is seldom searched for a repeat.
        let mut seen = [0u64; 4];
        while offset <= list.len() {
            let (len, port) = next_port(list, offset);
            let range = offset..offset + len;
            let field = || list[range.clone()].trim();
            let port = port.ok_or_else(|| line.fault(field(), not_a_port(field())))?;
            if self.ports.len() - start == PortList::MAX_PORTS {
                let cause = format_args!("a line may list at most {} ports", PortList::MAX_PORTS);
                return Err(line.fault(field(), cause));
            }
            let (word, bit) = (usize::from(port) % 4, 1 << (port / 4 % 64));
            if seen[word] & bit != 0 && self.ports[start..].contains(&port) {
                repeat.get_or_insert(field());
            }
            seen[word] |= bit;
            self.ports.push(port);
            offset += len + 1;
        }
        if let Some(port) = repeat {
            let cause = format_args!("port {port} is repeated, so its lanes share one path");
            self.repeated.note(line, port, cause);
        }
        let (count, advised) = (self.ports.len() - start, PortList::ADVISED_PORTS);
        if count > advised {
            let cause = format_args!("{count} ports: more than {advised} lanes use much memory");
            self.crowded.note(line, list.trim(), cause);
        }
        Ok(start as u32..self.ports.len() as u32)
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
