//! Pins a QP's UDP source port.
//!
//! Verbs has no field for the port. A RoCEv2 driver hashes the QP's 20-bit flow label into 14 bits
//! and sets the two bits above them, so choosing the label chooses the port.

use crate::inventory::Protocol;
use crate::{Error, Result, kernel};

/// The lowest source port that RoCEv2 can use.
pub const LOWEST_PORT: u16 = 0xc000;

pub fn label_for(port: u16) -> Result<u32> {
    match port.checked_sub(LOWEST_PORT) {
        // Label 0 asks the driver to choose. This one also hashes to 0.
        Some(0) => Ok(0x4001),
        Some(label) => Ok(label.into()),
        None => Err(Error::Config(format!(
            "RoCEv2 cannot send from port {port}; use source ports from {LOWEST_PORT} to 65535"
        ))),
    }
}

/// Why pinning may do nothing on a port with this protocol and kernel driver, if that is so.
pub fn doubt(protocol: Protocol, driver: Option<&str>) -> Option<String> {
    doubt_under(*kernel::VERSION, protocol, driver)
}

fn doubt_under(kernel: [u32; 2], protocol: Protocol, driver: Option<&str>) -> Option<String> {
    // Soft-RoCE has no driver of its own in sysfs.
    let (major, minor) = match driver.unwrap_or("rxe") {
        _ if protocol != Protocol::RoceV2 => return Some(format!("{protocol} has no UDP ports")),
        "mlx5_core" | "mlx5_core.sf" => (5, 8),
        "hns3" | "ice" | "idpf" | "irdma" | "rxe" => (5, 17),
        other => {
            return Some(format!(
                "the {other} driver is not known to take the port from the flow label"
            ));
        }
    };
    (kernel < [major, minor]).then(|| {
        format!(
            "before Linux {major}.{minor}, its driver may not take the port from the flow label"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_port_is_reached_or_refused() {
        let port_of = |label: u32| ((label & 0x3fff) ^ (label >> 14)) as u16 | 0xc000;
        for port in 0..=u16::MAX {
            match label_for(port) {
                Ok(label) => assert!((1..1 << 20).contains(&label) && port_of(label) == port),
                Err(error) => {
                    assert!(port < 49152 && error.to_string().contains(&port.to_string()))
                }
            }
        }
    }

    #[test]
    fn pinning_is_doubted_where_it_may_do_nothing() {
        let under = |kernel, driver| doubt_under(kernel, Protocol::RoceV2, driver);
        assert_eq!(under([5, 15], Some("mlx5_core.sf")), None);
        assert_eq!(under([6, 1], None), None);
        assert!(under([5, 4], Some("mlx5_core")).unwrap().contains("Linux 5.8"));
        assert!(under([5, 15], Some("ice")).unwrap().contains("Linux 5.17"));
        assert!(doubt(Protocol::RoceV2, Some("bnxt_en")).unwrap().contains("bnxt_en"));
        assert!(doubt(Protocol::InfiniBand, Some("mlx5_core")).unwrap().contains("InfiniBand"));
    }
}
