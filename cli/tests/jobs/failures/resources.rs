//! A running job meets a limit of the system's.

use outrigger::{ErrorKind, Transport};

use super::assert_error;
use super::cast::{Cast, kinds};
use super::puppet::Order;

#[test]
fn both_ends_hear_that_one_has_no_descriptor_for_a_new_link() {
    for kind in kinds() {
        let cast = Cast::new(kind, 2);
        cast.ranks[0].ask::<()>(Order::UseUpDescriptors);
        cast.tell_all(&Order::Transfer);
        for error in cast.errors() {
            assert_error(&error, ErrorKind::System, &["200 file descriptors", "`ulimit -n`"]);
        }
    }
}

#[test]
fn a_limit_on_shared_memory_is_an_error_and_not_a_signal() {
    for kind in kinds().into_iter().filter(|kind| kind.transport == Transport::Shm) {
        let cast = Cast::new(kind, 2);
        cast.all(&Order::LimitFileSize(4096));
        cast.tell_all(&Order::Transfer);
        for error in cast.errors() {
            assert_error(&error, ErrorKind::System, &["4096 bytes", "`ulimit -f`"]);
        }
    }
}
