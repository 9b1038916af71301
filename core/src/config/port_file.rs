//! `MultiQpSrcPort.cfg`: the source ports of the lanes between pairs of addresses.

use alloc::format;
use alloc::vec::Vec;
use core::fmt;
use core::hash::BuildHasher;
use core::net::{IpAddr, Ipv4Addr};
use core::ops::Range;

use hashbrown::hash_table::Entry::{Occupied, Vacant};
use hashbrown::{DefaultHashBuilder, HashTable};
use itertools::Itertools;

use super::host_port::{not_a_port, parse_port};
use super::text::{Diagnostic, Line, Quoted, split_once};

/// Every wildcard, of either family, as [`canonical`] gives it.
const ANY: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

const SHORTEST_RULE: &str = "::,::=1";

/// A source and a destination, as [`pair_of`] gives them.
type Pair = [u128; 2];

/// A parsed port file, whose lines are `srcIP,dstIP=port,...`.
#[derive(Clone, Debug, Default)]
pub struct PortFile {
    entries: Vec<Entry>,
    /// The ports of all entries, one after another.
    ports: Vec<u16>,
    /// Indices in `entries`, by their pair. Reading a full file takes as long as its memory takes to
    /// fault in, so the pairs are not stored twice.
    by_pair: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// What is allowed but unwise: the first case of each kind, with a count of the others.
    pub warnings: Vec<Diagnostic>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    pair: Pair,
    line: u32,
    ports: Range<u32>,
}

/// One line of a port file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRule<'a> {
    /// Its number, counted from 1.
    pub line: u32,
    /// Its source ports, one for each lane.
    pub ports: &'a [u16],
}

impl PartialEq for PortFile {
    fn eq(&self, other: &Self) -> bool {
        self.entries == other.entries && self.ports == other.ports
    }
}

impl PortFile {
    /// The most pairs in a file. Blank lines and comments do not count.
    pub const MAX_RULES: usize = 131_072;

    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        let most_rules = (text.len() / SHORTEST_RULE.len()).min(Self::MAX_RULES);
        let (entries, by_pair) =
            (Vec::with_capacity(most_rules), HashTable::with_capacity(most_rules));
        let mut file = Self { entries, by_pair, ..Self::default() };
        let mut reader = PortReader::default();
        for line in Line::all(text) {
            let line = line?;
            let content = line.text.trim_start();
            if file.entries.len() == Self::MAX_RULES {
                let cause = format_args!("a file may list at most {} pairs", Self::MAX_RULES);
                return Err(line.fault(content, cause));
            }
            let Some((pair, ports)) = split_once(content, b'=') else {
                return Err(line.fault(line.end(), "no `=`: a line is srcIP,dstIP=port,..."));
            };
            let Some((src, dst)) = split_once(pair, b',') else {
                return Err(line.fault(pair, "two addresses must come before `=`: srcIP,dstIP"));
            };
            let (src, dst) = (parse_address(&line, src)?, parse_address(&line, dst)?);
            let start = file.ports.len() as u32;
            reader.read(&line, ports, &mut file.ports)?;
            let ports = start..file.ports.len() as u32;
            if let Err(first) =
                file.insert(Entry { pair: pair_of(src, dst), line: line.number, ports })
            {
                let again = line.number;
                let cause = format!("duplicate pair {src},{dst}: on line {first} and line {again}");
                return Err(line.fault(content, cause));
            }
        }
        file.warnings = reader.warnings();
        if file.entries.is_empty() {
            file.warnings.push(Diagnostic::new(1, 1, "the file lists no pair, so it pins nothing"));
        }
        Ok(file)
    }

    /// Fails with the number of the line that already has the pair.
    fn insert(&mut self, entry: Entry) -> Result<(), u32> {
        let Self { entries, by_pair, hasher, .. } = self;
        let pair = |&index: &u32| entries[index as usize].pair;
        let is_same = |index: &u32| pair(index) == entry.pair;
        match by_pair.entry(hasher.hash_one(entry.pair), is_same, |it| hasher.hash_one(pair(it))) {
            Occupied(first) => return Err(entries[*first.get() as usize].line),
            Vacant(vacant) => vacant.insert(entries.len() as u32),
        };
        entries.push(entry);
        Ok(())
    }

    fn find(&self, pair: Pair) -> Option<&Entry> {
        let entry = |&index: &u32| &self.entries[index as usize];
        self.by_pair.find(self.hasher.hash_one(pair), |index| entry(index).pair == pair).map(entry)
    }

    fn rule(&self, Entry { line, ports, .. }: &Entry) -> PortRule<'_> {
        PortRule { line: *line, ports: &self.ports[ports.start as usize..ports.end as usize] }
    }

    /// The line that governs lanes from `src` to `dst`: the exact pair, else a wildcard source,
    /// else a wildcard destination, else both.
    pub fn lookup(&self, src: IpAddr, dst: IpAddr) -> Option<PortRule<'_>> {
        let (src, dst) = (canonical(src), canonical(dst));
        let pairs = [(src, dst), (ANY, dst), (src, ANY), (ANY, ANY)];
        pairs
            .into_iter()
            .find_map(|(src, dst)| self.find(pair_of(src, dst)))
            .map(|entry| self.rule(entry))
    }

    /// Every line, in order.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = PortRule<'_>> {
        self.entries.iter().map(|entry| self.rule(entry))
    }

    /// The same rules, numbered as if the first `count` lines of their file were not there.
    pub fn without_leading_lines(mut self, count: u32) -> Self {
        self.entries.iter_mut().for_each(|entry| entry.line = entry.line.saturating_sub(count));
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

fn pair_of(src: IpAddr, dst: IpAddr) -> Pair {
    [src, dst].map(|address| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    })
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
        let (mut reader, mut ports) = (PortReader::default(), Vec::new());
        reader.read(&line, line.text, &mut ports)?;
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
    /// Appends the ports of `list`, a part of `line`.
    fn read(
        &mut self,
        line: &Line<'_>,
        list: &str,
        ports: &mut Vec<u16>,
    ) -> Result<(), Diagnostic> {
        let (start, mut repeat, mut offset) = (ports.len(), None, 0);
        // One bit for each port modulo 256, so that the line is seldom searched for a repeat.
        let mut seen = [0u64; 4];
        while offset <= list.len() {
            let (len, port) = next_port(list, offset);
            let field = || list[offset..offset + len].trim();
            let port = port.ok_or_else(|| line.fault(field(), not_a_port(field())))?;
            let (word, bit) = (usize::from(port) % 4, 1 << (port / 4 % 64));
            if seen[word] & bit != 0 && ports[start..].contains(&port) {
                repeat.get_or_insert(field());
            }
            seen[word] |= bit;
            if ports.len() - start == PortList::MAX_PORTS {
                let cause = format_args!("a line may list at most {} ports", PortList::MAX_PORTS);
                return Err(line.fault(field(), cause));
            }
            ports.push(port);
            offset += len + 1;
        }
        if let Some(port) = repeat {
            let cause = format_args!("port {port} is repeated, so its lanes share one path");
            self.repeated.note(line, port, cause);
        }
        let (count, advised) = (ports.len() - start, PortList::ADVISED_PORTS);
        if count > advised {
            let cause = format_args!("{count} ports: more than {advised} lanes use much memory");
            self.crowded.note(line, list.trim(), cause);
        }
        Ok(())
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
