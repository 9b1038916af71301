//! Running the binary in a directory and an environment of its own.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use tempfile::TempDir;

pub use crate::waiting::eventually;

/// The binary under test.
pub const OUTRIGGER: &str = env!("CARGO_BIN_EXE_outrigger");

/// A working directory, whose `etc` holds the stored policies.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// `outrigger` with the space-separated `arguments`, and none of the caller's settings.
    pub fn outrigger(&self, arguments: &str) -> Command {
        let mut command = self.command(OUTRIGGER);
        command.args(arguments.split_whitespace());
        command
    }

    /// Any program, in the same surroundings.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.0.path())
            .stdin(Stdio::null())
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH"))
            .env("OUTRIGGER_ETC", self.path("etc"));
        command
    }
}

/// How a command ended, and what it printed.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Ways to run a command to its end.
pub trait Finish {
    fn outcome(&mut self) -> Outcome;

    /// Its standard output, after checking that it succeeded.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let outcome = self.outcome();
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        outcome.stdout
    }

    /// Checks that it failed with one line of error, which holds every one of `parts`.
    #[track_caller]
    fn fails_with(&mut self, parts: &[&str]) {
        let outcome = self.outcome();
        assert!(matches!(outcome.code, Some(1 | 2 | 126 | 127)), "{outcome:?}");
        assert_eq!(
            (outcome.stdout.as_str(), outcome.stderr.lines().count()),
            ("", 1),
            "{outcome:?}"
        );
        for part in parts {
            assert!(outcome.stderr.contains(part), "no {part:?} in {outcome:?}");
        }
    }
}

impl Finish for Command {
    fn outcome(&mut self) -> Outcome {
        let output = self.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}
