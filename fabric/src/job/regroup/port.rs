//! Where new processes wait until a running job takes them in.
//!
//! One of the job's ranks listens at the port, and admits callers by the job id and the secret, as
//! the rendezvous does. When the ranks [grow](super), it brings those that are waiting.
//!
//! ```text
//! newcomer                          the rank with the port
//!    ── handshake, with its RankInfo ──▶
//!                                        ... until the ranks grow
//!    ◀── the job's id, and the table ──   or an error
//! ```

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures::future::join_all;
use outrigger_core::MAX_RANKS;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::connect::Key;
use crate::connect::acceptor::{Acceptor, ListenSocket};
use crate::connect::handshake::{Incoming, encode};
use crate::job::bootstrap::address_table::AddressTable;
use crate::job::bootstrap::rank_info::RankInfo;
use crate::job::{Bootstrap, Group, Launch, clip, table_transfer};
use crate::settings::Settings;
use crate::task::{Tasks, block_on};
use crate::timeouts::REGROUP_MESSAGE;
use crate::{ControlConnection, Error, ErrorKind, Result, lock};

/// The most processes that may wait at a port.
pub const MOST_WAITING: usize = 256;

type Newcomer = (RankInfo, ControlConnection);

#[derive(Default)]
struct Queue {
    waiting: Mutex<Vec<Newcomer>>,
    changed: Condvar,
}

/// A listener for processes that want to join. Dropping it turns away those that are waiting.
#[derive(derive_more::Debug)]
#[debug("Port {{ {}, .. }}", socket.address())]
pub struct Port {
    socket: ListenSocket,
    tasks: Tasks,
    queue: Arc<Queue>,
}

impl Port {
    /// Listens at the root of `launch`, with a thread of its own.
    pub fn open(launch: &Launch, settings: &Settings) -> Result<Self> {
        launch.check_identity()?;
        let (id, key) = (listener_id(launch), launch.key(settings));
        let taken = || Error::new(ErrorKind::Connect, "this job already has a port there");
        let claim = launch.root.claim(id, &settings.port_range, Instant::now() + REGROUP_MESSAGE);
        let socket = block_on(claim)?.ok_or_else(taken)?;
        let mut acceptor = Acceptor::new(socket.clone(), id)?;
        let (tasks, queue) = (Tasks::new(true)?, Arc::new(Queue::default()));
        let shared = Arc::clone(&queue);
        tasks.spawn(async move {
            loop {
                if let Err(error) = acceptor.next().await.and_then(|it| shared.add(it, &key)) {
                    tracing::debug!("refused a newcomer: {error}");
                }
            }
        });
        Ok(Self { socket, tasks, queue })
    }

    /// Waits until `count` processes are waiting, or for `timeout`. Returns how many are.
    pub fn wait(&self, count: usize, timeout: Duration) -> usize {
        let Queue { waiting, changed } = &*self.queue;
        let waited = changed.wait_timeout_while(lock(waiting), timeout, |it| prune(it) < count);
        waited.unwrap_or_else(PoisonError::into_inner).0.len()
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if !self.tasks.is_inherited() {
            self.tasks.cancel();
            self.socket.close();
        }
    }
}

impl Queue {
    fn add(&self, incoming: Incoming, key: &Key) -> Result<()> {
        let info: Result<RankInfo> = incoming.purpose()?;
        let refusal = "OUTRIGGER_SECRET_FILE differs from the job's, or is set on only one side";
        let mut connection = incoming.admit(key, refusal)?;
        let mut waiting = lock(&self.waiting);
        let full = || format!("{MOST_WAITING} processes are waiting to join already");
        let info = info.and_then(|info| match prune(&mut waiting) {
            ..MOST_WAITING => Ok(info),
            _ => Err(Error::new(ErrorKind::Connect, full())),
        });
        waiting.push((info.inspect_err(|error| connection.refuse(error))?, connection));
        self.changed.notify_all();
        Ok(())
    }
}

/// Forgets the processes that have given up, and returns how many are left.
fn prune(waiting: &mut Vec<Newcomer>) -> usize {
    waiting.retain(|(_, connection)| !connection.has_hung_up());
    waiting.len()
}

/// The processes that one rank brings when the ranks grow.
#[derive(Default)]
pub struct Newcomers(Vec<Newcomer>);

impl Newcomers {
    /// Takes those that are waiting at `port`.
    pub fn at(port: &Port) -> Self {
        let mut waiting = lock(&port.queue.waiting);
        prune(&mut waiting);
        Self(std::mem::take(&mut waiting))
    }

    /// Refuses those that could not have started a job with this rank. Returns the others.
    pub(crate) fn check(&mut self, own: &Result<RankInfo>, settings: &Settings) -> Vec<RankInfo> {
        self.0.retain_mut(|(info, connection)| {
            own.iter().for_each(|own| info.address.borrow_ips(&own.address));
            let checked = AddressTable::compile(vec![own.clone(), Ok(info.clone())], settings);
            let refuse = |error: Error| {
                let error = error.during("with the job as rank 0 and the newcomer as rank 1");
                tracing::warn!("refused a newcomer: {error}");
                connection.deadline = Instant::now() + REGROUP_MESSAGE;
                connection.refuse(&clip(error.blaming([])));
            };
            checked.map_err(refuse).is_ok()
        });
        self.0.iter().map(|(info, _)| info.clone()).collect()
    }

    /// Gives the table to those that are in its `group`.
    pub(crate) async fn admit(self, table: &[u8], group: &Group) {
        let admit = async |(info, mut connection): Newcomer| {
            connection.deadline = Instant::now() + REGROUP_MESSAGE;
            if group.members().iter().any(|it| it.address.endpoint == info.address.endpoint) {
                // One that has gone is named when its neighbours connect to it.
                _ = connection.send(&group.control.job());
                _ = table_transfer::send(&mut connection, table).await;
            } else {
                let why = "the ranks regrouped without this process";
                connection.refuse(&Error::new(ErrorKind::Aborted, why));
            }
        };
        join_all(self.0.into_iter().map(admit)).await;
    }
}

impl<T: Serialize + DeserializeOwned> Bootstrap<T> {
    /// Waits at the port that is the root of `launch`, until the job takes this process in.
    pub fn join_running(self, launch: &Launch) -> Result<(Group, Vec<T>)> {
        launch.check_identity()?;
        // This process's own error needs no telling, since nobody is waiting for it.
        self.info_at(Some(launch), None)?;
        let timeout = self.settings.connect_timeout;
        let table = self.run(launch, async {
            let (id, deadline) = (listener_id(launch), Instant::now() + timeout);
            let mut connection = self.call_root(launch, id, deadline, |it| encode(&it)).await?;
            self.reservation(None)?.control.inherit_job(connection.receive().await?);
            table_transfer::receive(&mut connection, MAX_RANKS, timeout).await
        });
        let table =
            table.map_err(|it| it.during(format!("cannot join the job at {}", launch.root)))?;
        self.enter_decided(&table).map(|new| (new.group, new.extras))
    }
}

/// It is not the rendezvous' id, so neither takes the other's callers.
fn listener_id(launch: &Launch) -> u64 {
    !launch.root.id(&launch.job_id)
}
