//! What WASI shows a guest as its arguments, environment and files.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Component, Path, PathBuf},
};

use davit_core::text::quoted;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use wasmtime::error::Context;
use wasmtime_wasi::{FsPerms, WasiCtxBuilder};

/// A rollout record holds several revisions' settings, and must fit in a ConfigMap.
const MAX_BYTES: usize = 64 << 10;

/// A component's arguments, environment and files. None of it names a path on the host.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ProcessConfig {
    /// The arguments after the first, which is the component's name.
    pub args: Vec<String>,
    /// Environment variables. Those of the host are never passed on.
    pub env: BTreeMap<String, String>,
    /// The text of read-only files, by their absolute paths in the guest.
    pub files: BTreeMap<String, String>,
}

impl ProcessConfig {
    /// Whether nothing is set.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Refuses what a process cannot have, and more than 64 KiB in all.
    pub fn validate(&self) -> Result<(), String> {
        if let Some(name) = self
            .env
            .keys()
            .find(|name| name.is_empty() || name.contains(['=', '\0']))
        {
            return Err(format!(
                "{} cannot be the name of an environment variable",
                quoted(name)
            ));
        }
        if self
            .args
            .iter()
            .chain(self.env.values())
            .any(|text| text.contains('\0'))
        {
            return Err("an argument or a variable cannot hold a NUL character".into());
        }
        let pairs = self
            .env
            .iter()
            .chain(&self.files)
            .flat_map(|(name, value)| [name, value]);
        if pairs
            .chain(&self.args)
            .map(|text| text.len() + 1)
            .sum::<usize>()
            > MAX_BYTES
        {
            return Err(format!(
                "`args`, `env` and `files` have more than {} KiB together; put large files in `folders`",
                MAX_BYTES >> 10
            ));
        }
        for path in self.files.keys() {
            check_guest_path(path)?;
            if self
                .files
                .keys()
                .any(|other| other != path && Path::new(other).starts_with(path))
            {
                return Err(format!("{} is both a file and a folder", quoted(path)));
            }
        }
        Ok(())
    }
}

/// Refuses a path that is relative, or that could leave the guest's root.
pub fn check_guest_path(path: &str) -> Result<(), String> {
    let below_root = path
        .strip_prefix('/')
        .map(|rest| Path::new(rest).components());
    let is_plain =
        below_root.is_some_and(|mut parts| parts.all(|part| matches!(part, Component::Normal(_))));
    match is_plain && !path.ends_with('/') && !path.contains('\0') {
        true => Ok(()),
        false => Err(format!(
            "{} is not an absolute path such as /etc/config, without `..` or a slash at its end",
            quoted(path)
        )),
    }
}

/// A [`ProcessConfig`] with its files written out, and the host's folders that the guest may read.
#[derive(Default)]
pub struct Process {
    config: ProcessConfig,
    root: Option<TempDir>,
    folders: BTreeMap<String, PathBuf>,
}

impl Process {
    /// Writes the files into a temporary folder in `scratch`. `folders` are by their guest paths.
    pub fn new(
        config: ProcessConfig,
        folders: BTreeMap<String, PathBuf>,
        scratch: &Path,
    ) -> Result<Self, String> {
        config.validate()?;
        let write = || {
            fs::create_dir_all(scratch)?;
            let root = tempfile::Builder::new()
                .prefix("davit-files-")
                .tempdir_in(scratch)?;
            for (path, text) in &config.files {
                let path = root.path().join(&path[1..]);
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::write(path, text)?;
            }
            io::Result::Ok(root)
        };
        let root = (!config.files.is_empty()).then(write).transpose();
        let root = root.map_err(|error| {
            format!(
                "cannot write its `files` to {}: {error}; see --cache-dir",
                scratch.display()
            )
        })?;
        Ok(Self {
            config,
            root,
            folders,
        })
    }

    /// What it was made from.
    pub fn config(&self) -> &ProcessConfig {
        &self.config
    }

    pub(crate) fn apply_to(
        &self,
        wasi: &mut WasiCtxBuilder,
        component: &str,
    ) -> wasmtime::Result<()> {
        wasi.arg(component)
            .args(&self.config.args)
            .envs(&Vec::from_iter(&self.config.env));
        let root = self.root.iter().map(|root| ("/", root.path()));
        for (inside, outside) in root.chain(
            self.folders
                .iter()
                .map(|(inside, outside)| (&**inside, &**outside)),
        ) {
            wasi.preopened_dir(outside, inside, FsPerms::ReadOnly)
                .with_context(|| format!("cannot open the folder {}", outside.display()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_file_is_written_outside_its_root() {
        let scratch = tempfile::tempdir().unwrap();
        let with_file = |path: &str| {
            let config = ProcessConfig {
                files: [(path.into(), "text".into())].into(),
                ..Default::default()
            };
            Process::new(config, BTreeMap::new(), scratch.path())
        };
        for path in ["", "/", "a", "//etc/a", "/../a", "/a/../../b", "/a/"] {
            assert!(with_file(path).is_err(), "{path}");
        }
        let process = with_file("/etc/a").unwrap();
        assert_eq!(
            fs::read(process.root.as_ref().unwrap().path().join("etc/a")).unwrap(),
            b"text"
        );
        drop(process);
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
    }
}
