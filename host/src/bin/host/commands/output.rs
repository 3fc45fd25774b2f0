//! What subcommands write to stdout.

use std::io::{ErrorKind, Write};

use anyhow::Context;
use davit_core::text::printable;

/// A closed pipe, as with `| head`, is not an error.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

// The `--output` flag of subcommands that can print JSON.
#[derive(clap::Args)]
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

impl Output {
    /// Prints `data` as JSON, or formatted by `text`.
    pub(crate) fn print<T: serde::Serialize>(
        &self,
        data: &T,
        text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        match self.output {
            Format::Text => print(&text(data)),
            Format::Json => print(&printable_json(&serde_json::to_string_pretty(data)?)),
        }
    }
}

/// JSON escapes only the control characters below U+0020. This also escapes the other characters
/// that a terminal would act on.
fn printable_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        if c > '~' && printable(c.encode_utf8(&mut [0; 4])).starts_with('\\') {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped + "\n"
}
