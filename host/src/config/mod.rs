//! Which components a host runs, and with what.

mod file;
mod source;

use std::{
    collections::{BTreeMap, HashSet},
    path::PathBuf,
    time::Duration,
};

use davit_core::text;
pub use source::Source;

/// One component, as the operator wants it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ComponentConfig {
    /// Its name in logs, metrics and probes.
    pub name: String,
    /// Where its code comes from.
    pub source: Source,
    /// `sha256:` and the digest that its file must have; any other is refused.
    pub digest: Option<String>,
    /// While set, it follows its source and its watches but syncs nothing.
    pub paused: bool,
    /// The most detailed level of the guest's own log lines, in place of the host's.
    pub log_level: Option<tracing::level_filters::LevelFilter>,
    /// Handed to the guest as JSON; an empty object by default.
    pub config: serde_json::Value,
    /// The only namespaces whose objects it sees and touches. Empty, the default, means all.
    pub namespaces: Vec<String>,
    /// Replaces the number of workers that each of its controllers declares.
    pub workers: Option<u32>,
    /// Replaces the host's limits.
    pub limits: Limits,
    /// Files that the guest can read as secrets, by name.
    pub secrets: BTreeMap<String, PathBuf>,
}

/// A component's own limits; each is the host's by default.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// The bytes of one instance.
    pub memory: Option<usize>,
    /// The deadline of each call into the guest.
    pub sync_timeout: Option<Duration>,
}

/// What is wrong with the components' configuration.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The configuration file cannot be read or understood.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong, and where.
        problem: String,
    },
    /// A component's settings make no sense.
    #[error("component {}: {problem}", text::quoted(name))]
    Component {
        /// The component.
        name: String,
        /// What is wrong.
        problem: String,
    },
}

impl ComponentConfig {
    /// A component with no configuration.
    pub fn new(name: impl Into<String>, source: Source) -> Self {
        Self {
            name: name.into(),
            source,
            digest: None,
            paused: false,
            log_level: None,
            config: serde_json::Value::Object(serde_json::Map::new()),
            namespaces: Vec::new(),
            workers: None,
            limits: Limits::default(),
            secrets: BTreeMap::new(),
        }
    }

    fn validate(&self) -> Result<(), String> {
        text::check_plain_name(&self.name).map_err(|problem| format!("{problem}; name it with NAME=SOURCE"))?;
        self.namespaces.iter().try_for_each(|namespace| text::check_namespace(namespace))?;
        if self.workers.is_some_and(|workers| !(1..=256).contains(&workers)) {
            return Err("`workers` is 1 to 256".into());
        }
        Ok(())
    }
}

/// `[NAME=]SOURCE`, as `--component` takes it.
impl std::str::FromStr for ComponentConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A path may have a `=` in it, but a name has no `/`.
        let (name, source) = match text.split_once('=').filter(|(name, _)| !name.contains('/')) {
            Some((name, source)) => (Some(name), source.parse::<Source>()?),
            None => (None, text.parse()?),
        };
        Ok(Self::new(name.map_or_else(|| source.default_name(), Into::into), source))
    }
}

/// Where the list of components comes from.
#[derive(Clone, Debug, Default)]
pub(crate) struct Desired {
    pub(crate) fixed: Vec<ComponentConfig>,
    pub(crate) file: Option<PathBuf>,
}

/// The components that `desired` stands for now.
pub(crate) async fn resolve(desired: &Desired) -> Result<Vec<ComponentConfig>, ConfigError> {
    let mut components = desired.fixed.clone();
    if let Some(path) = &desired.file {
        components.extend(file::read(path).await.map_err(|problem| ConfigError::File { path: path.clone(), problem })?);
    }
    let mut names = HashSet::new();
    for component in &components {
        let unique = names
            .insert(&component.name)
            .then_some(())
            .ok_or("the name is used twice; give one another, as in NAME=SOURCE".to_owned());
        component
            .validate()
            .and(unique)
            .map_err(|problem| ConfigError::Component { name: component.name.clone(), problem })?;
    }
    Ok(components)
}
