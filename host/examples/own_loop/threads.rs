//! What the kernel knows of this process's other threads.

use std::{fs, io, process};

/// If it is the same at two moments, the thread slept from the one to the other.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Thread {
    pub name: String,
    id: u32,
    /// Its state, and how often it has left a core.
    activity: Vec<String>,
}

impl Thread {
    /// Whether it is one that lasts as long as the communicator, and is asleep.
    pub fn is_on_call(&self) -> bool {
        // The kernel cuts names short.
        matches!(&*self.name, "outrigger-liste" | "outrigger-watch" | "outrigger-dpu")
            && self.activity.first().is_some_and(|state| state.starts_with('S'))
    }
}

/// Every thread but the main one.
pub fn others() -> io::Result<Vec<Thread>> {
    let mut threads = Vec::new();
    for entry in fs::read_dir("/proc/self/task")? {
        let entry = entry?;
        let id = entry.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
        // It may have ended since it was listed.
        let status = fs::read_to_string(entry.path().join("status")).unwrap_or_default();
        let fields = || status.lines().filter_map(|line| line.split_once(":\t"));
        let name = fields().filter(|&(key, _)| key == "Name").map(|(_, name)| name).collect();
        let activity =
            fields().filter(|(key, _)| *key == "State" || key.ends_with("ctxt_switches"));
        if id != process::id() {
            threads.push(Thread { name, id, activity: activity.map(|it| it.1.into()).collect() });
        }
    }
    threads.sort();
    Ok(threads)
}
