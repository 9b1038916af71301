//! Finding a peer, authenticating to it, and opening links on demand.
//!
//! An endpoint or a daemon has one [`Listener`] for all its incoming TCP connections, and an
//! [`EndpointAddress`] says how to reach it. A [`Connector`] opens the link between two endpoints
//! when either first needs it. A connection goes through these modules in order:
//!
//! ```text
//! attempts   the client tries each of the server's IP addresses
//! fallback   if none leads there, it tries other networks and asks the server to connect
//! acceptor   the server holds the connection until the client's hello has come
//! handshake  each proves that it has the key
//! listener   the server hands the connection to the service that was asked for
//! connector  the two agree that this connection is the one to set up their link
//! transport  they choose shared memory, verbs or TCP, and set it up
//! ```

mod admission;
mod connector;
mod daemon;
mod endpoint_address;
mod fallback;
mod geometry;
mod identity;
mod key;
mod listener;
mod local;
mod transport;

pub(crate) mod acceptor;
pub(crate) mod attempts;
pub(crate) mod handshake;

pub use admission::SessionPolicy;
pub use connector::{Connector, Generation};
pub use daemon::{connect_to_daemon, reconnect_to_daemon};
pub use endpoint_address::{EndpointAddress, Node, PeerId};
pub use geometry::{choose_geometry, link_geometry, zero_copy_segment_bytes};
pub use identity::Identity;
pub use ipnet::IpNet;
pub use listener::{Listener, Visit};
pub use transport::establish;

pub(crate) use daemon::connect_for_status;
pub(crate) use fallback::Reverser;
pub(crate) use key::{Key, digest};
pub(crate) use listener::{Direction, HandlerGuard, Handlers, PeerRequest, Service};
pub(crate) use transport::{choose, choose_and_warn};
