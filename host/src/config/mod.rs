//! Which components a host runs, and with what.

mod component_spec;
mod directory;
mod entry;
mod file;
mod follower;
mod grants;
mod limits;
mod shadow;
mod source;
mod tenant;
#[cfg(test)]
mod tests;
mod yaml;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

pub(crate) use self::{
    component_spec::{Tenancy, component_name},
    tenant::Tenant,
};
use davit_cluster::sharding::MAX_SHARDS;
use davit_core::{
    InvalidInput,
    guest::declaration::{ControllerDeclaration, Declaration, InstanceSharing},
    guest::grants::{Grant, Grants, WebhookGrants},
    guest::limits::{Limit, Limits},
    text,
};
pub use davit_wasm::ProcessConfig;
pub(crate) use follower::DesiredFollower;
pub use shadow::{Allowance, Shadow, ShadowLimits};
pub use source::{OciReference, Source};
pub(crate) use yaml::{decode as decode_text, read as read_text};

use crate::{Options, VerifyKey, webhook::Endpoint};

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
    /// While set, the component follows its source and its watches but syncs nothing.
    pub paused: bool,
    /// The most detailed level of the guest's own log lines, in place of the host's.
    pub log_level: Option<tracing::level_filters::LevelFilter>,
    /// Handed to the guest as JSON; an empty object by default.
    pub config: serde_json::Value,
    /// The guest's arguments, environment variables and files.
    pub process: ProcessConfig,
    /// Folders of the host that the guest can read, by their paths in the guest.
    pub folders: BTreeMap<String, PathBuf>,
    /// The only namespaces whose objects the component sees and touches. Empty, the default, means
    /// all.
    pub namespaces: Vec<String>,
    /// The most that the component may declare. `None`, the default, allows anything.
    pub grants: Option<Vec<Grant>>,
    /// Replaces the number of workers that each of its controllers declares.
    pub workers: Option<u32>,
    /// Replaces the host's number of [`shards`](crate::Election::shards). Without sharding it has no effect.
    pub shards: Option<u32>,
    /// Settings of single controllers, by their declared names.
    pub controllers: BTreeMap<String, ControllerConfig>,
    /// Whether the host applies the CRDs that the component carries. By default as
    /// [`apply_crds`](crate::Options::apply_crds) says.
    pub apply_crds: Option<bool>,
    /// Replaces the host's limits.
    pub limits: Limits,
    /// Files that the guest can read as secrets, by name.
    pub secrets: BTreeMap<String, PathBuf>,
    /// Replaces the host's [`probation`](crate::Options::probation).
    pub probation: Option<Duration>,
    /// Whether a candidate must pass a shadow run before it takes over.
    pub shadow: Shadow,
    /// Replaces the host's [`verify_keys`](crate::OciOptions::verify_keys), unless it is empty.
    pub verify: Vec<VerifyKey>,
    /// Set if it comes from a Component resource.
    pub(crate) tenancy: Option<Arc<Tenancy>>,
    /// Whether the operator chose the name, which then prefixes the names of a directory's files.
    pub(crate) has_own_name: bool,
}

/// The settings of one of a component's controllers.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ControllerConfig {
    /// Replaces the component's `workers`, and the number that the controller declares.
    pub workers: Option<u32>,
    /// While set, the controller follows its watches but syncs nothing.
    pub paused: bool,
}

/// What is wrong with the components' configuration.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The configuration file cannot be read or understood.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong, and where.
        problem: String,
    },
    /// A component's settings make no sense.
    #[error("component {}: {problem}", text::quoted(name))]
    #[non_exhaustive]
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
            process: ProcessConfig::default(),
            folders: BTreeMap::new(),
            namespaces: Vec::new(),
            grants: None,
            workers: None,
            shards: None,
            controllers: BTreeMap::new(),
            apply_crds: None,
            limits: Limits::default(),
            secrets: BTreeMap::new(),
            probation: None,
            shadow: Shadow::AsHost,
            verify: Vec::new(),
            tenancy: None,
            has_own_name: true,
        }
    }

    /// What a guest with `declaration` may do under these settings.
    /// The error lists the grants that the operator would have to add.
    pub(crate) fn admit(&self, declaration: &Declaration) -> Result<Grants, String> {
        if let Some(tenancy) = self
            .tenancy
            .as_ref()
            .filter(|_| self.apply_crds == Some(true))
            && let Some(crd) = declaration
                .crds
                .iter()
                .find(|crd| !tenancy.crds.iter().any(|allowed| allowed == crd.name()))
        {
            return Err(format!(
                "the component carries the CRD {}, which is not among the tenant's `crds`",
                crd.name()
            ));
        }
        Grants::admit(declaration, &self.namespaces, self.grants.as_deref())
    }

    pub(crate) fn verify_keys<'a>(&'a self, options: &'a Options) -> &'a [VerifyKey] {
        if self.verify.is_empty() {
            &options.oci.verify_keys
        } else {
            &self.verify
        }
    }

    /// The secrets and the folders, which give the guest the host's own files or a tenant's Secrets.
    pub(crate) fn host_paths(&self) -> impl Iterator<Item = (&String, &PathBuf)> {
        let of_tenant = self.tenancy.iter().flat_map(|tenancy| &tenancy.secrets);
        self.secrets.iter().chain(&self.folders).chain(of_tenant)
    }

    pub(crate) fn webhook_grants(&self) -> WebhookGrants {
        WebhookGrants::new(&self.namespaces, self.grants.as_deref())
    }

    /// A CRD affects the whole cluster, so a narrowed component needs the key `applyCrds`. A
    /// throwaway cluster needs no permission.
    pub(crate) fn applies_crds(&self, options: &Options) -> bool {
        let is_narrowed = self.grants.is_some() || !self.namespaces.is_empty();
        let is_local = options
            .webhooks
            .as_ref()
            .is_some_and(|webhooks| webhooks.endpoint == Some(Endpoint::Local));
        self.apply_crds
            .unwrap_or(is_local || (options.apply_crds && !is_narrowed))
    }

    /// `None` without sharding.
    pub(crate) fn shard_count(&self, options: &Options) -> Option<u32> {
        options
            .sharding()
            .map(|election| self.shards.unwrap_or(election.shards))
    }

    pub(crate) fn workers_of(&self, declared: &ControllerDeclaration) -> u32 {
        let own = self
            .controllers
            .get(&declared.name)
            .and_then(|settings| settings.workers);
        own.or(self.workers).unwrap_or(declared.workers)
    }

    /// What the host cannot do for `declaration` under these settings, although it runs.
    pub(crate) fn warnings(&self, declaration: &Declaration, serves_webhooks: bool) -> Vec<String> {
        let declared = Vec::from_iter(
            declaration
                .controllers
                .iter()
                .map(|controller| controller.name.as_str()),
        );
        let unknown = self
            .controllers
            .keys()
            .filter(|name| !declared.contains(&name.as_str()));
        let describe = |name: &String| {
            format!(
                "`controllers` names {}, but it declares [{}]",
                text::quoted(name),
                declared.join(", ")
            )
        };
        let unserved = "its webhooks are not served; pass --webhook-service or --webhook-url";
        let unserved = (declaration.has_webhooks() && !serves_webhooks).then(|| unserved.into());
        let asks_for_workers =
            self.workers.is_some() || self.controllers.values().any(|own| own.workers.is_some());
        let in_turns = (asks_for_workers && declaration.instances == InstanceSharing::Single).then(|| "its syncs take turns in one instance, whatever `workers` says; a Go operator takes `config: {parallel: true}`".into());
        unknown
            .map(describe)
            .chain(unserved)
            .chain(in_turns)
            .collect()
    }

    fn with_optional_name(name: Option<String>, source: Source) -> Self {
        Self {
            has_own_name: name.is_some(),
            ..Self::new(name.unwrap_or_else(|| source.default_name()), source)
        }
    }

    fn validate(&self) -> Result<(), String> {
        self.namespaces
            .iter()
            .try_for_each(|namespace| text::check_namespace(namespace))?;
        self.process.validate()?;
        self.shards.into_iter().try_for_each(check_shards)?;
        self.folders
            .keys()
            .try_for_each(|path| davit_wasm::check_guest_path(path))?;
        for grant in self.grants.iter().flatten() {
            if let Grant::Rule(rule) = grant {
                rule.validate()?;
            }
        }
        if self
            .digest
            .as_deref()
            .is_some_and(|digest| !crate::sources::is_digest(digest))
        {
            return Err("`digest` is sha256: and 64 hexadecimal digits in lower case".into());
        }
        Limit::ALL
            .iter()
            .filter(|limit| self.limits.is_set(**limit))
            .try_for_each(|limit| limits::check_own(*limit))?;
        let of_controllers = self
            .controllers
            .values()
            .filter_map(|settings| settings.workers);
        of_controllers
            .chain(self.workers)
            .try_for_each(check_workers)
    }
}

pub(crate) fn check_workers(workers: u32) -> Result<(), String> {
    (1..=256)
        .contains(&workers)
        .then_some(())
        .ok_or_else(|| "`workers` is a whole number from 1 to 256".into())
}

pub(crate) fn check_shards(shards: u32) -> Result<(), String> {
    (1..=MAX_SHARDS)
        .contains(&shards)
        .then_some(())
        .ok_or_else(|| format!("`shards` is a whole number from 1 to {MAX_SHARDS}"))
}

/// `[NAME=]SOURCE`, as `--component` takes it.
impl std::str::FromStr for ComponentConfig {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        // A path may have a `=` in it, but a name has no `/`.
        let (name, source) = match text.split_once('=').filter(|(name, _)| !name.contains('/')) {
            Some((name, source)) => (Some(name), source.parse::<Source>()?),
            None => (None, text.parse()?),
        };
        Ok(Self::with_optional_name(name.map(Into::into), source))
    }
}

/// What the flags and the configuration file list.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Configured {
    pub(crate) components: Vec<ComponentConfig>,
    pub(crate) tenants: Vec<Tenant>,
}

/// Where the list of components comes from.
#[derive(Clone, Debug, Default)]
pub(crate) struct Desired {
    pub(crate) fixed: Vec<ComponentConfig>,
    pub(crate) file: Option<PathBuf>,
}

impl Desired {
    /// The entries as written, with directories not yet expanded. Does blocking I/O.
    fn entries(&self) -> Result<Configured, ConfigError> {
        let read = |path: &PathBuf| {
            file::read(path).map_err(|problem| ConfigError::File {
                path: path.clone(),
                problem,
            })
        };
        let mut entries = self
            .file
            .as_ref()
            .map(read)
            .transpose()?
            .unwrap_or_default();
        entries.components.splice(..0, self.fixed.clone());
        Ok(entries)
    }
}

/// Reads the configuration file and the directories, and returns the components that they list.
pub(crate) async fn resolve(desired: &Desired) -> Result<Vec<ComponentConfig>, ConfigError> {
    Ok(expand(desired).await?.configured.components)
}

/// Like [`resolve`], but also returns the tenants, and the files that were skipped.
pub(crate) async fn expand(desired: &Desired) -> Result<directory::Expansion, ConfigError> {
    let desired = desired.clone();
    let expand = move || directory::expand(&desired.entries()?, directory::list);
    tokio::task::spawn_blocking(expand)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
