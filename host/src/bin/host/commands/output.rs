//! What subcommands write to stdout and to files.

use std::{
    fmt,
    fs::OpenOptions,
    io::{ErrorKind, IsTerminal, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::Context;
use davit_core::text::printable;
use tabwriter::TabWriter;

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

// The `--output` flag of subcommands that print Kubernetes objects.
#[derive(clap::Args)]
pub(super) struct Manifests {
    /// How the objects are written
    #[arg(long, short, value_name = "FORMAT", default_value = "yaml")]
    output: ManifestFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ManifestFormat {
    Yaml,
    Json,
}

impl Manifests {
    pub(super) fn print(&self, objects: &[serde_json::Value]) -> anyhow::Result<()> {
        let list = || serde_json::json!({"apiVersion": "v1", "kind": "List", "items": objects});
        print(&match self.output {
            ManifestFormat::Yaml => serde_saphyr::to_string_multiple(objects)?,
            ManifestFormat::Json => format!("{:#}\n", list()),
        })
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

/// Whether stdout gets colours.
pub(super) fn has_colours() -> bool {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    !is_set("NO_COLOR") && (is_set("CLICOLOR_FORCE") || std::io::stdout().is_terminal())
}

/// Writes a file that only this user can read, since it holds objects.
pub(super) fn write_private(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let mut options = OpenOptions::new();
    let file = options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path);
    file.and_then(|mut file| file.write_all(content))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// For a command whose exit status 1 is an answer: any error then has the status 2.
pub(super) fn with_status_2(error: anyhow::Error) -> anyhow::Error {
    davit_host::Error::Options(davit_core::text::chain(&*error)).into()
}

/// Writes nothing if there are no rows. Every cell is made printable here.
pub(super) fn table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> fmt::Result {
    let rows: Vec<_> = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell).into_owned()).join("\t"))
        .collect();
    if rows.is_empty() {
        return Ok(());
    }
    let mut table = TabWriter::new(Vec::new());
    writeln!(table, "\n{}\n{}", headings.join("\t"), rows.join("\n")).map_err(|_| fmt::Error)?;
    f.write_str(&String::from_utf8_lossy(
        &table.into_inner().map_err(|_| fmt::Error)?,
    ))
}
