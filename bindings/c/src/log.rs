//! Writes the log to standard error, since a C program cannot subscribe to it.
//!
//! `tracing-subscriber` formats in a thread-local buffer, and so panics in an `atexit` handler.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use std::sync::Once;

use outrigger_fabric::settings::log_level;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

pub(crate) fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let level = log_level();
        let most = level.clone().ok().flatten().unwrap_or(LevelFilter::WARN);
        // It fails if a Rust program around this library has a subscriber already.
        let _ = tracing::subscriber::set_global_default(Log(most));
        // Not an error: this rank would leave the others waiting in their allgather.
        if let Err(error) = level {
            tracing::warn!("{error}");
        }
    });
}

struct Log(LevelFilter);

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = format!("outrigger: {}", event.metadata().level());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        line.push('\n');
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
