//! The subcommands. Each has a module with its arguments, whose `run` gives the exit status.

mod build;
mod changes;
mod check;
mod compile;
mod completions;
mod crds;
mod dev;
mod diff;
mod embedded;
mod inspect;
mod new;
pub(crate) mod output;
mod overrule;
mod project;
mod push;
mod rbac;
mod replay;
mod setup;
mod shell;
mod signals;
mod status;
mod unregister;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Setup(setup::Setup),
    New(new::New),
    Dev(Box<dev::Dev>),
    Build(build::Build),
    Push(push::Push),
    Compile(Box<compile::Compile>),
    Inspect(Box<inspect::Inspect>),
    Rbac(Box<rbac::Rbac>),
    Crds(Box<crds::Crds>),
    Check(Box<check::Check>),
    Diff(Box<diff::Diff>),
    Replay(Box<replay::Replay>),
    Status(Box<status::Status>),
    Rollback(overrule::RollbackCommand),
    Approve(overrule::ApproveCommand),
    Unregister(unregister::Unregister),
    Completions(completions::Completions),
}

impl Command {
    /// An error is printed as one message, and ends the program with a status other than 0.
    pub(crate) async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Setup(command) => command.run().await,
            Self::New(command) => command.run(),
            Self::Dev(command) => command.run().await,
            Self::Build(command) => command.run().await,
            Self::Push(command) => command.run().await,
            Self::Compile(command) => command.run().await,
            Self::Inspect(command) => command.run().await,
            Self::Rbac(command) => command.run().await,
            Self::Crds(command) => command.run().await,
            Self::Check(command) => command.run().await,
            Self::Diff(command) => command.run().await,
            Self::Replay(command) => command.run().await,
            Self::Status(command) => command.run().await,
            Self::Rollback(command) => command.run().await,
            Self::Approve(command) => command.run().await,
            Self::Unregister(command) => command.run().await,
            Self::Completions(command) => command.run(),
        }
    }
}
