//! Prometheus's text format, in which both a daemon and a job are described.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use itertools::Itertools;

/// The lines of each family, which the format wants together.
#[derive(Default)]
pub struct MetricsPage(BTreeMap<String, String>);

impl MetricsPage {
    /// Adds a sample of `outrigger_{name}`. The `labels` are joined by commas, and may be none.
    pub fn add(&mut self, name: &str, help: &str, labels: &str, value: impl Display) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("outrigger_{name}");
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        let sample = format!("\n{name}{labels} {value}");
        let head = |name: &String| format!("# HELP {name} {help}\n# TYPE {name} {kind}");
        *self.0.entry(name).or_insert_with_key(head) += &sample;
    }

    /// A user's text, as the value of a label.
    pub fn escape(text: &str) -> String {
        text.replace('\\', r"\\").replace('"', "\\\"").replace(char::is_control, "?")
    }
}

/// It does not end the last line.
impl Display for MetricsPage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.values().format("\n").fmt(f)
    }
}
