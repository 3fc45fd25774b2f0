//! Where a component's code comes from.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use davit_core::{InvalidInput, text};

/// A place that holds a component, and is followed for changes.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Source {
    /// A local file, or a directory with one component in each `.wasm` file.
    Path(PathBuf),
    /// An artifact in a registry.
    Oci(OciReference),
}

/// A repository with a tag or a manifest's digest. Parse a [`Source`] to make one.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct OciReference(pub(crate) oci_spec::distribution::Reference);

impl Source {
    pub(super) fn path(&self) -> Option<&Path> {
        match self {
            Self::Path(path) => Some(path),
            Self::Oci(_) => None,
        }
    }

    /// The file's stem, or the repository's last part.
    pub(super) fn default_name(&self) -> String {
        match self {
            Self::Path(path) => {
                let stem = path.file_stem().unwrap_or_default().to_string_lossy();
                let is_packed = path.extension().is_some_and(|extension| extension == "gz");
                stem.strip_suffix(".wasm")
                    .filter(|_| is_packed)
                    .unwrap_or(&stem)
                    .into()
            }
            Self::Oci(reference) => reference
                .0
                .repository()
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .into(),
        }
    }

    pub(super) fn relative_to(self, base: &Path) -> Self {
        self.path()
            .map(|path| Self::Path(base.join(path)))
            .unwrap_or(self)
    }
}

impl FromStr for Source {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        // Check for a password first, because the other errors would print it.
        if text
            .split_once("://")
            .is_some_and(|(_, rest)| holds_credentials(rest))
        {
            return Err(
                "a source holds no credentials; put them in Docker's config.json"
                    .to_owned()
                    .into(),
            );
        }
        if let Some(reference) = text.strip_prefix("oci://") {
            return Ok(Self::Oci(parse_reference(reference)?));
        }
        if text.is_empty() || text.contains("://") {
            return Err(format!(
                "{} is not a source; give a .wasm file, a directory, \
                 or oci://REGISTRY/REPOSITORY:TAG",
                text::quoted(&text::without_queries(text))
            )
            .into());
        }
        Ok(Self::Path(text.into()))
    }
}

/// Whether `reference` starts with `USER@` or `USER:PASSWORD@`, where the password may hold a `/`.
fn holds_credentials(reference: &str) -> bool {
    let Some((before, after)) = reference.split_once('@') else {
        return false;
    };
    let is_digest = after.starts_with("sha") && !after.contains(['/', '@', '.']);
    let has_password = before
        .split('/')
        .next()
        .is_some_and(|start| start.contains(':'));
    !before.contains('/') || (has_password && !is_digest)
}

fn parse_reference(text: &str) -> Result<OciReference, String> {
    let registry = text.split_once('/').map_or("", |(registry, _)| registry);
    // Docker would take a reference without a registry to Docker Hub, where anyone may own the
    // name.
    let names_registry = registry.contains(['.', ':']) || registry == "localhost";
    text.parse()
        .ok()
        .filter(|_| names_registry && text.is_ascii())
        .map(OciReference)
        .ok_or_else(|| {
            format!(
                "{} is not a reference; write oci://REGISTRY/REPOSITORY in lower case, \
             then :TAG or @sha256:DIGEST",
                text::quoted(&format!("oci://{}", text::without_queries(text)))
            )
        })
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Oci(reference) => write!(f, "oci://{}", reference.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::ComponentConfig;

    #[test]
    fn a_reference_is_named_by_the_last_part_of_its_repository() {
        let by_digest = format!("oci://localhost/web@sha256:{}", "a".repeat(64));
        for (text, name, source) in [
            (
                "oci://registry.example:5000/team/web:v1",
                "web",
                "oci://registry.example:5000/team/web:v1",
            ),
            (
                "blue=oci://registry.example/web",
                "blue",
                "oci://registry.example/web:latest",
            ),
            (&by_digest, "web", &by_digest),
        ] {
            let component: ComponentConfig = text.parse().unwrap();
            assert_eq!(
                (&*component.name, &*component.source.to_string()),
                (name, source)
            );
        }
    }

    #[test]
    fn a_reference_names_its_registry_and_holds_no_password() {
        for text in [
            "oci://",
            "oci://web:v1",
            "oci://team/web",
            "oci://a.example/Web",
            "https://a.example/web",
        ] {
            assert!(
                text.parse::<ComponentConfig>()
                    .unwrap_err()
                    .to_string()
                    .contains("oci://REGISTRY/REPOSITORY"),
                "{text}"
            );
        }
        let error = "oci://me:hunter2@a.example/web"
            .parse::<ComponentConfig>()
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("config.json") && !error.contains("hunter2"),
            "{error}"
        );
    }
}
