//! `outrigger perf`: times a collective through the public API, and checks every result.
//!
//! Its `--help` states the method. `benches/peers/peer_perf.c` must keep to the same one.

mod arguments;
mod buffers;
mod case;
mod counters;
mod launcher;
mod layout;
mod measure;
mod pattern;
mod report;
mod team;

use std::process::ExitCode;

use outrigger::{Error, ErrorKind, Result};
use outrigger_core::call::Collective;

pub use self::arguments::Arguments;
use self::arguments::name_of;
use self::case::Case;
use self::report::Row;
use self::team::Team;
use crate::launch::cores;
use crate::output::{counted, print, print_json};

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    arguments.check()?;
    match (&arguments.complain_to, arguments.ranks) {
        (None, Some(ranks)) => return launcher::launch(&arguments, ranks),
        (None, None) => run_rank(&arguments)?,
        (Some(launcher), _) => {
            run_rank(&arguments).or_else(|error| launcher::hand_over(launcher, error))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn run_rank(arguments: &Arguments) -> Result<()> {
    let team = Team::join(arguments)?;
    if arguments.complain_to.is_some() {
        cores::pin(team.world.rank() as u32, team.world.size() as u32);
    }
    for &collective in &arguments.collectives {
        let wrong = run_sizes(arguments, collective, &team).map_err(|error| team.give_up(error))?;
        if wrong > 0 {
            let cause = format!("the results had {}", counted(wrong as usize, "wrong element"));
            return Err(Error::new(ErrorKind::Mismatch, cause).during(name_of(collective)));
        }
    }
    Ok(())
}

/// Returns the number of wrong elements.
fn run_sizes(arguments: &Arguments, collective: Collective, team: &Team) -> Result<u64> {
    let mut wrong = 0;
    let world = &team.world;
    for (index, &size) in arguments.sizes(collective).iter().enumerate() {
        let mut case = Case::new(arguments, collective, size, world.rank(), world.size())?;
        let measured = measure::measure(&mut case, team, arguments)?;
        wrong += measured.wrong;
        if world.rank() == 0 {
            let row = Row::new(arguments, team, &case, measured);
            match index {
                _ if arguments.json => print_json(&row)?,
                0 => print(format_args!("{}\n{row}", row.heading(collective, world)))?,
                _ => print(row)?,
            }
        }
    }
    // Nobody leaves, and so ends the job, before rank 0 has printed.
    team.barrier()?;
    Ok(wrong)
}
