//! The three messages that open every TCP connection.
//!
//! ```text
//! client                  listener
//!    ◀──── Greeting ────   its id, and a challenge
//!    ───── Hello ──────▶   the client's purpose, a challenge, and its proof of the key
//!    ◀──── Reply ───────   the listener's own proof, or "not yet", or a refusal
//! ```
//!
//! The listener speaks first, so a client sends nothing to another program, and no proof to a
//! listener with the wrong id. A listener proves nothing to a client that has not authenticated.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::Key;
use crate::link::secure_random;
use crate::{Context, ControlConnection, Error, ErrorKind, Result};

/// The longest message that is taken from a side that has not authenticated.
pub const LIMIT_BYTES: usize = 20 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub id: u64,
    pub challenge: u128,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    purpose: Box<RawValue>,
    challenge: u128,
    proof: u128,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Welcome { proof: u128 },
    NotYet,
}

/// What both proofs cover, so that neither is of use on another connection.
fn transcript(greeting: &Greeting, challenge: u128, purpose: &RawValue) -> Vec<u8> {
    let numbers = [u128::from(greeting.id), greeting.challenge, challenge].map(u128::to_le_bytes);
    [numbers.as_flattened(), purpose.get().as_bytes()].concat()
}

/// Runs the client's side. Returns false if the listener is not ready for this purpose yet.
pub async fn introduce(
    connection: &mut ControlConnection,
    greeting: &Greeting,
    key: &Key,
    purpose: &RawValue,
) -> Result<bool> {
    let challenge = secure_random()?;
    let transcript = transcript(greeting, challenge, purpose);
    let proof = key.sign(&[b"client", &transcript]);
    connection.send(&Hello { purpose: purpose.to_owned(), challenge, proof })?;
    match connection.receive().await? {
        Reply::NotYet => Ok(false),
        Reply::Welcome { proof } if key.verify(&[b"listener", &transcript], proof) => Ok(true),
        Reply::Welcome { .. } => {
            let peer = connection.peer;
            let cause = format!("{peer} could not prove that it has the same secret or key");
            Err(Error::new(ErrorKind::Connect, cause))
        }
    }
}

/// The most that a listener sends to admit a client.
pub fn listener_bytes() -> Result<usize> {
    let greeting = ControlConnection::encode(&Greeting { id: u64::MAX, challenge: u128::MAX })?;
    Ok(greeting.len() + ControlConnection::encode(&Reply::Welcome { proof: u128::MAX })?.len())
}

pub fn encode(value: &impl Serialize) -> Result<Box<RawValue>> {
    to_raw_value(value).context(ErrorKind::InvalidArgument, "cannot encode a message")
}

/// A connection that has said hello and has not been answered.
#[derive(Debug)]
pub struct Incoming {
    pub connection: ControlConnection,
    pub greeting: Greeting,
    pub hello: Hello,
}

impl Incoming {
    pub fn purpose<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.hello.purpose.get())
            .context(ErrorKind::Protocol, "the client's purpose is malformed")
    }

    /// Exchanges proofs of `key`. If the client's is wrong, both sides get the `refusal`.
    pub fn admit(mut self, key: &Key, refusal: &str) -> Result<ControlConnection> {
        let transcript = transcript(&self.greeting, self.hello.challenge, &self.hello.purpose);
        if !key.verify(&[b"client", &transcript], self.hello.proof) {
            return Err(self.refuse(Error::new(ErrorKind::Connect, refusal)));
        }
        self.connection.send(&Reply::Welcome { proof: key.sign(&[b"listener", &transcript]) })?;
        self.connection.limit_bytes = ControlConnection::DEFAULT_LIMIT_BYTES;
        Ok(self.connection)
    }

    /// Sends the client `error`, and returns it with the client's address added.
    pub fn refuse(mut self, error: Error) -> Error {
        self.connection.refuse(&error);
        error.during(self.connection.peer)
    }

    /// Tells the client to connect again later, so that nothing is held while it cannot be checked.
    pub fn defer(mut self) -> Result<()> {
        self.connection.send(&Reply::NotYet)
    }
}
