//! The subcommands. Each has a module with its arguments, whose `run` gives the exit status.

mod completions;
pub(crate) mod output;
mod status;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Status(status::Status),
    Completions(completions::Completions),
}

impl Command {
    /// An error is printed as one message, and ends the program with a status other than 0.
    pub(crate) async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Status(command) => command.run().await,
            Self::Completions(command) => command.run(),
        }
    }
}
