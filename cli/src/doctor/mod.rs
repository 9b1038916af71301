//! `outrigger doctor`: what this machine offers, and how to fix what it lacks.

mod job;
mod machine;
mod network;

use std::fmt::{self, Display};
use std::process::ExitCode;

use outrigger_fabric::Result;
use outrigger_fabric::settings::{Settings, host_name};
use serde::{Deserialize, Serialize};

use crate::output::{one_line, print};

const JOB_CHECK: &str = "\
With --job:
  Above 8 ranks, each meets about four others. A lost rank ends the check. A pair is slow if it has
  under a quarter of the upper quartile of similar pairs' rates. The worst eight pairs of each kind
  are listed.";

#[derive(clap::Args)]
#[command(after_help = JOB_CHECK)]
pub struct Arguments {
    /// Also move checked data over a job's rails and through its daemons. Start it with a launcher
    #[arg(long)]
    job: bool,
    #[command(flatten)]
    options: job::Options,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    if arguments.job { job::main(arguments.options) } else { conclude(&check_machine()) }
}

fn check_machine() -> Vec<Check> {
    let (settings, about_settings) = match Settings::from_env() {
        Ok(settings) => {
            let checks = vec![offload(&settings), in_force(&settings)];
            (settings, checks)
        }
        Err(error) => {
            let fix = "correct it or unset it; the other lines assume the default settings";
            (Settings::default(), vec![Check::new("settings", error).fails(fix)])
        }
    };
    let mut checks = vec![
        machine::versions(),
        machine::simd(),
        machine::locked_memory(),
        machine::huge_pages(),
        machine::descriptors(),
        network::io_uring(&settings),
        network::addresses(&settings),
    ];
    checks.extend(network::interfaces(&settings));
    checks.extend(network::rdma(&settings));
    checks.extend(about_settings);
    let weaknesses = settings.secret.iter().flat_map(|secret| &secret.weaknesses);
    checks.extend(weaknesses.map(|(fault, fix)| Check::new("secret", fault).warns(fix)));
    checks
}

/// Prints the report.
fn conclude(checks: &[Check]) -> Result<ExitCode> {
    checks.iter().try_for_each(print)?;
    let failed = checks.iter().any(|check| matches!(check.severity, Severity::Fails(_)));
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn offload(settings: &Settings) -> Check {
    if !settings.offload.enabled {
        return Check::new("offload", "off");
    }
    match settings.offload.daemons_of(&host_name()) {
        Ok(daemons) => {
            let daemons: Vec<_> = daemons.iter().map(ToString::to_string).collect();
            Check::new("offload", format_args!("to {} (only --job tries it)", daemons.join(", ")))
        }
        Err(error) => Check::new("offload", error)
            .fails("name this host's DPU, or set XCCL_TEAM_DPU_ENABLE=0"),
    }
}

fn in_force(settings: &Settings) -> Check {
    let secret = if settings.secret.is_some() { "set" } else { "none" };
    let variables = settings.in_force().into_iter().map(|(name, value)| format!("{name}={value}"));
    Check::new("settings", "valid")
        .details(variables)
        .details([format!("lanes: {}", settings.lanes), format!("secret: {secret}")])
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Check {
    topic: String,
    summary: String,
    details: Vec<String>,
    severity: Severity,
}

/// A problem always comes with its fix.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Severity {
    Fine,
    /// It costs speed, scale or safety.
    Warns(String),
    /// It would stop a job.
    Fails(String),
}

impl Check {
    fn new(topic: &str, summary: impl Display) -> Self {
        Self {
            topic: topic.into(),
            summary: one_line(summary),
            details: Vec::new(),
            severity: Severity::Fine,
        }
    }

    fn details(mut self, details: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(details.into_iter().map(one_line));
        self
    }

    fn warns(self, fix: impl Display) -> Self {
        Self { severity: Severity::Warns(one_line(fix)), ..self }
    }

    fn fails(self, fix: impl Display) -> Self {
        Self { severity: Severity::Fails(one_line(fix)), ..self }
    }
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mark, fix) = match &self.severity {
            Severity::Fine => ("ok", None),
            Severity::Warns(fix) => ("warn", Some(fix)),
            Severity::Fails(fix) => ("FAIL", Some(fix)),
        };
        write!(f, "{mark:5} {:12} {}", self.topic, self.summary)?;
        self.details.iter().try_for_each(|detail| write!(f, "\n{:18} {detail}", ""))?;
        fix.iter().try_for_each(|fix| write!(f, "\n{:18} fix: {fix}", ""))
    }
}
