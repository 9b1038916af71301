//! How a task hands something to whoever waits for it.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::Instant;

use super::{lock, readable};
use crate::{Bell, Result};

/// A bounded queue with one reader at a time.
#[derive(Debug)]
pub struct Mailbox<T> {
    letters: Mutex<VecDeque<T>>,
    room: usize,
    bell: Bell,
}

impl<T> Mailbox<T> {
    /// An empty one with `room` for so many letters.
    pub fn new(room: usize) -> Result<Self> {
        Ok(Self { letters: Mutex::default(), room, bell: Bell::new()? })
    }

    /// Adds `letter`, or drops it if there is no room.
    pub fn post(&self, letter: T) {
        let mut letters = lock(&self.letters);
        if letters.len() < self.room {
            letters.push_back(letter);
            self.bell.ring();
        }
    }

    /// The oldest letter, if there is one.
    pub fn take(&self) -> Option<T> {
        lock(&self.letters).pop_front()
    }

    /// Drops every letter.
    pub fn clear(&self) {
        lock(&self.letters).clear();
    }

    /// Waits for a letter, at most until the given time.
    pub async fn next(&self, until: Instant) -> Option<T> {
        loop {
            self.bell.arm();
            if let Some(letter) = self.take() {
                return Some(letter);
            }
            readable(&[self.bell.as_fd()], Some(until)).await?;
        }
    }
}
