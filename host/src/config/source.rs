//! Where a component's code comes from.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

/// A place that holds a component, and is followed for changes.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Source {
    /// A local file.
    Path(PathBuf),
}

impl Source {
    pub(super) fn path(&self) -> Option<&Path> {
        let Self::Path(path) = self;
        Some(path)
    }

    /// The file's stem.
    pub(super) fn default_name(&self) -> String {
        let Self::Path(path) = self;
        path.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    pub(super) fn relative_to(self, base: &Path) -> Self {
        let Self::Path(path) = self;
        Self::Path(base.join(path))
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.contains("://") {
            return Err(format!("{text:?} is not a source; give the path of a .wasm file"));
        }
        Ok(Self::Path(text.into()))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Path(path) = self;
        path.display().fmt(f)
    }
}
