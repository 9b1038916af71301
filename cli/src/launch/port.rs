//! A port for a job's rendezvous that no other launch can also choose.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::{io, process};

use outrigger_fabric::{Context, Error, ErrorKind, Result};

/// Below the ports that Linux hands out by itself, so no connection takes one by chance.
const PORTS: Range<u16> = 20_000..32_768;

/// A free port whose successor is free too: beside PyTorch's store, the rendezvous uses that one.
///
/// The ports themselves stay unbound for the job to use. What keeps other launches away is a name
/// in the abstract socket namespace, which is as wide as the ports are and dies with this process.
pub struct ReservedPort {
    number: u16,
    _claim: UnixDatagram,
}

impl ReservedPort {
    pub fn find() -> Result<Self> {
        let candidates = PORTS.step_by(2);
        let count = candidates.len();
        for number in candidates.cycle().skip(process::id() as usize % count).take(count) {
            match Self::claim(number) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                claimed => return claimed.context(ErrorKind::System, "cannot reserve a port"),
            }
        }
        let (first, last) = (PORTS.start, PORTS.end - 1);
        Err(Error::new(ErrorKind::System, format_args!("no port from {first} to {last} is free")))
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    fn claim(number: u16) -> io::Result<Self> {
        let name = SocketAddr::from_abstract_name(format!("outrigger-run-port-{number}"))?;
        let claim = UnixDatagram::bind_addr(&name)?;
        for port in [number, number + 1] {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?;
        }
        Ok(Self { number, _claim: claim })
    }
}
