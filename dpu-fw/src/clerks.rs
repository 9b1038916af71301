//! Short-lived threads for callers that only ask something.
//!
//! There are few of them. When all are busy the oldest caller is cut off, so slow ones can neither
//! pile up nor keep a prompt one out.

use std::collections::VecDeque;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use outrigger_fabric::task::lock;

const MAX_CLERKS: usize = 16;

/// How long a caller has to ask, and to take its answer.
pub const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Clerks(Mutex<VecDeque<Clerk>>);

struct Clerk {
    caller: Weak<TcpStream>,
    thread: Option<JoinHandle<()>>,
}

impl Clerks {
    /// Runs `work` on a thread. It may wait for nothing but the `caller`.
    pub fn serve(&self, caller: TcpStream, work: impl FnOnce(&TcpStream) + Send + 'static) {
        let mut clerks = lock(&self.0);
        clerks.retain(|clerk| clerk.caller.strong_count() > 0);
        if clerks.len() == MAX_CLERKS {
            clerks.pop_front();
        }
        let stream = Arc::new(caller);
        let caller = Arc::downgrade(&stream);
        match thread::Builder::new().name("clerk".into()).spawn(move || work(&stream)) {
            Ok(thread) => clerks.push_back(Clerk { caller, thread: Some(thread) }),
            Err(error) => tracing::debug!(%error, "cannot start a thread for a caller"),
        }
    }
}

impl Drop for Clerk {
    fn drop(&mut self) {
        if let Some(caller) = self.caller.upgrade() {
            // Fails only if the caller has gone already.
            let _ = caller.shutdown(Shutdown::Both);
        }
        self.thread.take().map(JoinHandle::join);
    }
}
