//! `host new`. A project is created completely or not at all, and never overwrites anything.

mod files;
mod names;

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use davit_core::text::printable;
use davit_host::Error;

use self::{
    files::{File, Template},
    names::Resource,
};
use super::{output, shell};

/// Make a controller project, with a test, a sample object and a README
///
/// A Rust or Python project holds a copy of the SDK, so it builds anywhere. Run it with `host dev`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  host new greeter
  host new backups --kind Backup --group ops.example.com
  host new greeter --language python")]
pub(crate) struct New {
    /// The folder to make. Its last part names the controller: lower-case letters, digits and '-'
    #[arg(value_name = "NAME", value_hint = clap::ValueHint::DirPath)]
    folder: PathBuf,
    /// What the controller is written in
    #[arg(long, default_value = "rust")]
    language: Language,
    /// Define a custom resource of this kind, with its CRD, and control that instead of ConfigMaps.
    /// Rust only
    #[arg(long, value_parser = names::parse_kind)]
    kind: Option<String>,
    /// The API group of --kind: a domain of yours
    #[arg(
        long,
        requires = "kind",
        default_value = "example.com",
        value_parser = names::parse_group
    )]
    group: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    Rust,
    Python,
    Go,
}

impl New {
    pub(super) fn run(self) -> anyhow::Result<ExitCode> {
        let Self {
            folder,
            language,
            kind,
            group,
        } = self;
        let name = names::project(&folder).map_err(Error::Options)?;
        let template = match (language, kind) {
            (Language::Rust, None) => Template::Rust,
            (Language::Rust, Some(kind)) => {
                Template::Resource(Resource::new(kind, group).map_err(Error::Options)?)
            }
            (Language::Python, None) => Template::Python,
            (Language::Go, None) => Template::Go,
            (Language::Go, Some(_)) => {
                return Err(Error::Options(
                    "--kind makes Rust types; for a custom resource in Go, use kubebuilder".into(),
                )
                .into());
            }
            (Language::Python, Some(_)) => {
                return Err(Error::Options(
                    "--kind makes Rust types; leave it out, or --language python".into(),
                )
                .into());
            }
        };
        create(&folder, &template.files(name)?)?;

        let word = shell::word(&folder);
        let word = printable(&word);
        output::print(&format!(
            "Made {word}. Next:\n  cd {word}\n  host dev --local-cluster\n"
        ))?;
        if let Some(manifest) =
            outer_workspace(&folder).filter(|_| matches!(language, Language::Rust))
        {
            output::print(&format!(
                "It is a workspace of its own. If a pattern in the `members` of {} matches it, \
                 add it to `exclude` there.\n",
                printable(&manifest.to_string_lossy())
            ))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn create(folder: &Path, files: &[File]) -> anyhow::Result<()> {
    // Create the folder first, so that the rename below can replace only this empty folder.
    fs::create_dir(folder).map_err(|error| {
        Error::Options(match error.kind() {
            io::ErrorKind::AlreadyExists => {
                format!("{} exists already; choose another name", folder.display())
            }
            _ => format!(
                "cannot make {}: {error}; check the folder that is to hold it",
                folder.display()
            ),
        })
    })?;
    let fill = || {
        let parent = folder.parent().unwrap_or(folder);
        let staging = tempfile::Builder::new()
            .prefix(".davit-new-")
            .tempdir_in(parent)?;
        // Use a subfolder, because only its owner may enter the temporary folder.
        let project = staging.path().join("project");
        files
            .iter()
            .try_for_each(|file| write(&project.join(&file.path), &file.text))?;
        fs::rename(project, folder)
    };
    fill()
        .inspect_err(|_| drop(fs::remove_dir(folder)))
        .with_context(|| format!("cannot write {}", folder.display()))
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mode = if text.starts_with("#!/") {
        0o777
    } else {
        0o666
    };
    fs::OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path)?
        .write_all(text.as_bytes())
}

fn outer_workspace(folder: &Path) -> Option<PathBuf> {
    let is_workspace = |manifest: &PathBuf| {
        fs::read_to_string(manifest).is_ok_and(|text| text.contains("[workspace]"))
    };
    folder
        .canonicalize()
        .ok()?
        .ancestors()
        .skip(1)
        .map(|ancestor| ancestor.join("Cargo.toml"))
        .find(is_workspace)
}
