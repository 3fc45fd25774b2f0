//! The command line, and its translation into the library's options.

mod cluster;
mod guests;
mod manager;
pub(crate) mod registries;
mod webhooks;

use std::{io::IsTerminal, path::PathBuf};

use clap::{ArgAction, Args, builder::BoolishValueParser};
use davit_host::{Builder, ComponentConfig, Error, Options};

use self::manager::{ElectionFlags, LifecycleFlags, ServerFlags};
pub(crate) use self::{
    cluster::ClusterFlags,
    guests::{GuestFlags, default_cache_dir, own_program},
    registries::RegistryFlags,
    webhooks::WebhookFlags,
};
use crate::logging::{LogFormat, parse_level};

/// The argument with which the host runs itself as its compiler.
pub(crate) const COMPILE_COMMAND: &str = "__compile";

// The flags of a run, which some subcommands take too. This is not a doc comment, because clap
// would show that as the summary of those subcommands.
#[derive(Args)]
#[command(mut_args = switches_take_a_value)]
pub(crate) struct Flags {
    /// A component to run: a .wasm file, a directory of them, or oci://REGISTRY/REPOSITORY:TAG.
    /// Repeatable
    #[arg(
        long,
        env = "DAVIT_COMPONENT",
        value_name = "[NAME=]SOURCE",
        value_delimiter = ','
    )]
    pub(crate) component: Vec<ComponentConfig>,
    /// A YAML file that lists components and their settings; it is reloaded when it changes
    #[arg(long, env = "DAVIT_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// How log lines are written
    #[arg(
        long,
        env = "DAVIT_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub(crate) log_format: LogFormat,
    /// The most detailed level that is logged, optionally by target: info,guest=debug
    #[arg(
        long,
        env = "DAVIT_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info",
        value_parser = parse_level
    )]
    pub(crate) log_level: String,
    #[command(flatten)]
    pub(crate) cluster: ClusterFlags,
    #[command(flatten)]
    pub(crate) guests: GuestFlags,
    #[command(flatten)]
    registries: RegistryFlags,
    #[command(flatten)]
    servers: ServerFlags,
    #[command(flatten)]
    pub(crate) webhooks: WebhookFlags,
    #[command(flatten)]
    election: ElectionFlags,
    #[command(flatten)]
    lifecycle: LifecycleFlags,
}

/// As in Go programs, a switch can be turned off too: `--leader-elect=false`.
fn switches_take_a_value(argument: clap::Arg) -> clap::Arg {
    if !matches!(argument.get_action(), ArgAction::SetTrue) {
        return argument;
    }
    let argument = if argument.get_default_values().is_empty() {
        argument.default_value("false")
    } else {
        argument
    };
    argument
        .action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_name("BOOL")
        .value_parser(BoolishValueParser::new())
        .hide_possible_values(true)
}

impl Flags {
    pub(crate) fn has_components(&self) -> bool {
        !self.component.is_empty() || self.config.is_some()
    }

    pub(crate) fn into_builder(self) -> Result<Builder, Error> {
        let mut options = Options::default();
        self.cluster.apply(&mut options)?;
        self.guests.apply(&mut options)?;
        self.registries.apply(&mut options)?;
        options.oci.show_progress =
            matches!(self.log_format, LogFormat::Text) && std::io::stderr().is_terminal();
        self.servers.apply(&mut options)?;
        self.webhooks
            .apply(&mut options, &self.election.leader_election_id)?;
        self.election.apply(&mut options)?;
        self.lifecycle.apply(&mut options);
        let builder = self
            .component
            .into_iter()
            .fold(Builder::new(options), Builder::component);
        Ok(self.config.into_iter().fold(builder, Builder::config_file))
    }
}
