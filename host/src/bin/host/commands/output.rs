//! What subcommands write to stdout.

use std::io::{ErrorKind, Write};

use anyhow::Context;

/// A reader that has seen enough, as `head` has, is no error.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

// The `--output` flag of a subcommand that has data.
#[derive(clap::Args)]
#[allow(dead_code)]
pub(crate) struct Output {
    /// How the answer is written
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[allow(dead_code)]
impl Output {
    /// Prints `data` as JSON, or else what `text` makes of it.
    pub(crate) fn print<T: serde::Serialize>(&self, data: &T, text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        match self.output {
            Format::Text => print(&text(data)),
            Format::Json => print(&(serde_json::to_string_pretty(data)? + "\n")),
        }
    }
}
