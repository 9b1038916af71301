//! `outrigger admin`: sets, shows and clears the lane policies stored on this node.

use std::path::PathBuf;
use std::process::ExitCode;

use outrigger_fabric::Result;
use outrigger_fabric::settings::{PolicyStore, StoredPolicy};

use crate::output::{counted, print};

#[derive(clap::Subcommand)]
pub enum Arguments {
    /// The node-wide source ports, which override every other setting
    #[command(subcommand)]
    MultiQp(MultiQp),
    /// A load balancer's per-pair plan, which overrides the port file
    #[command(subcommand)]
    Nslb(Nslb),
}

#[derive(clap::Subcommand)]
pub enum MultiQp {
    /// Give every pair one QP for each port
    Set {
        /// The source ports, such as 61100,61101
        ports: String,
    },
    /// Print the ports
    Show,
    /// Remove the ports
    Clear,
}

#[derive(clap::Subcommand)]
pub enum Nslb {
    /// Install a plan in place of the present one
    Set {
        /// The plan: lines of srcIP,dstIP=port,...
        file: PathBuf,
    },
    /// Print the plan
    Show,
    /// Remove the plan
    Clear,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let store = PolicyStore::from_env()?;
    print(match arguments {
        Arguments::MultiQp(MultiQp::Set { ports }) => {
            format!("multi-qp is set to {}", store.set_multi_qp(&ports)?)
        }
        Arguments::MultiQp(MultiQp::Show) => match store.multi_qp()? {
            Some(ports) => ports.to_string(),
            None => unset(StoredPolicy::MultiQp),
        },
        Arguments::MultiQp(MultiQp::Clear) => clear(&store, StoredPolicy::MultiQp)?,
        Arguments::Nslb(Nslb::Set { file }) => {
            format!("nslb is set to {}", counted(store.set_nslb(&file)?.rules().len(), "pair"))
        }
        Arguments::Nslb(Nslb::Show) => match store.nslb_text()? {
            Some(plan) => plan.trim_end().to_owned(),
            None => unset(StoredPolicy::Nslb),
        },
        Arguments::Nslb(Nslb::Clear) => clear(&store, StoredPolicy::Nslb)?,
    })?;
    Ok(ExitCode::SUCCESS)
}

fn clear(store: &PolicyStore, policy: StoredPolicy) -> Result<String> {
    Ok(if store.clear(policy)? { format!("{} is cleared", policy.name()) } else { unset(policy) })
}

fn unset(policy: StoredPolicy) -> String {
    format!("{} is not set", policy.name())
}
