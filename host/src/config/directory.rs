//! A directory as a source: one component for each `.wasm` file in it.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
};

use davit_core::text;

use super::{ComponentConfig, ConfigError, Configured, Source};

/// The `.wasm` files of a directory in order of name, or `None` for a path that is not a directory.
pub(super) type Listing = io::Result<Option<Vec<PathBuf>>>;

/// The components, with each directory replaced by its files.
pub(crate) struct Expansion {
    pub(crate) configured: Configured,
    /// Files that are left out, and why.
    pub(crate) skipped: Vec<(PathBuf, String)>,
}

pub(super) fn list(path: &Path) -> Listing {
    if !path.is_dir() {
        return Ok(None);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        let (file, hidden) = (
            entry.path(),
            entry.file_name().as_encoded_bytes().starts_with(b"."),
        );
        // `is_file` follows symlinks, and every file in a Kubernetes volume is one.
        if !hidden
            && file
                .extension()
                .is_some_and(|extension| extension == "wasm")
            && file.is_file()
        {
            files.push(file);
        }
    }
    files.sort();
    Ok(Some(files))
}

/// A bad entry is an error. A file with a bad name is only skipped, since dropping a file into a
/// directory must not stop the other components.
pub(super) fn expand(
    entries: &Configured,
    mut list: impl FnMut(&Path) -> Listing,
) -> Result<Expansion, ConfigError> {
    let mut names = HashSet::new();
    let mut listed = Vec::new();
    for entry in &entries.components {
        let invalid = |problem| ConfigError::Component {
            name: entry.name.clone(),
            problem,
        };
        let files = match &entry.source {
            Source::Path(path) => list(path).map_err(|error| {
                invalid(format!(
                    "cannot list {}: {error}; let the host's user read it",
                    path.display()
                ))
            })?,
            Source::Oci(_) => None,
        };
        if files.is_none() || entry.has_own_name {
            text::check_plain_name(&entry.name).map_err(|problem| {
                invalid(format!("{problem}; set `name`, or write NAME=SOURCE"))
            })?;
        }
        entry.validate().map_err(invalid)?;
        if files.is_none() && !names.insert(entry.name.clone()) {
            return Err(invalid(
                "the name is used twice; give one another, with `name` or as in NAME=SOURCE".into(),
            ));
        }
        listed.push((entry, files));
    }

    let (mut components, mut skipped) = (Vec::new(), Vec::new());
    for (entry, files) in listed {
        let named = ComponentConfig {
            has_own_name: true,
            ..entry.clone()
        };
        let Some(files) = files else {
            components.push(named);
            continue;
        };
        for file in files {
            let stem = file.file_stem().unwrap_or_default().to_string_lossy();
            let name = if entry.has_own_name {
                format!("{}-{stem}", entry.name)
            } else {
                stem.into()
            };
            if let Err(problem) = text::check_plain_name(&name) {
                skipped.push((file, problem));
            } else if !names.insert(name.clone()) {
                skipped.push((
                    file,
                    format!("another component has the name {}", text::quoted(&name)),
                ));
            } else {
                components.push(ComponentConfig {
                    name,
                    source: Source::Path(file),
                    ..named.clone()
                });
            }
        }
    }
    Ok(Expansion {
        configured: Configured {
            components,
            tenants: entries.tenants.clone(),
        },
        skipped,
    })
}
