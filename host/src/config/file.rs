//! The file of `--config`: its keys and what they mean.
//!
//! The comments on the fields are the descriptions in `docs/config.schema.json`.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    path::Path,
};

use davit_core::text;
use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Visitor},
};
use serde_saphyr::Spanned;
use tracing::level_filters::LevelFilter;

use super::{
    ComponentConfig, Configured, ControllerConfig, Shadow, Source, check_shards, check_workers,
    entry::{EntryContext, Scalar, VerifyEntry},
    grants::{GrantLine, narrowing},
    limits::{self, LimitKey},
    shadow,
    tenant::TenantEntry,
    yaml::{self, Node},
};
use crate::{sources::is_digest, units};

/// The components that a Davit host runs.
#[derive(JsonSchema)]
#[schemars(title = "Davit configuration", deny_unknown_fields)]
#[schemars(extend("patternProperties" = {"^(x-|\\$schema$)": true}, "anyOf" = [{"required": ["components"]}, {"required": ["tenants"]}]))]
pub(super) struct File {
    /// One entry for each component, or for each directory of components.
    #[schemars(default)]
    components: Vec<Entry>,
    /// Where Component resources are accepted, and the most that they may do.
    #[schemars(default)]
    tenants: Vec<TenantEntry>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Entry {
    /// The name in logs, metrics and probes. By default the file's stem, or the repository's last part.
    #[schemars(with = "Option<String>", pattern("^[A-Za-z0-9][A-Za-z0-9_.-]{0,252}$"))]
    name: Option<Scalar>,
    /// A .wasm file, a directory of them, or oci://REGISTRY/REPOSITORY with :TAG or @sha256:DIGEST.
    #[schemars(with = "String")]
    source: Scalar,
    /// The SHA-256 of the .wasm bytes. Any other content is refused.
    #[schemars(with = "Option<String>", pattern("^(sha256:)?[0-9A-Fa-f]{64}$"))]
    digest: Option<Scalar>,
    /// Handed to the guest as JSON.
    #[schemars(with = "Option<serde_json::Value>")]
    config: Option<Spanned<Node>>,
    /// The guest's command-line arguments.
    #[schemars(with = "Option<Vec<String>>")]
    args: Option<Vec<Scalar>>,
    /// The guest's environment variables. Those of the host are never passed on.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    env: Option<BTreeMap<String, Scalar>>,
    /// The text of read-only files, by their absolute paths in the guest.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    files: Option<BTreeMap<String, Scalar>>,
    /// Folders of the host that the guest can read, by their absolute paths in the guest.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    folders: Option<BTreeMap<String, Scalar>>,
    /// The only namespaces whose objects the component sees and touches. By default all.
    #[serde(default, deserialize_with = "narrowing")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    namespaces: Option<Vec<Scalar>>,
    /// The most that the component may declare; [] for nothing. By default anything.
    #[serde(default, deserialize_with = "written")]
    #[schemars(with = "Vec<GrantLine>")]
    grants: Option<Vec<Spanned<GrantLine>>>,
    /// Replaces the number of workers that each of its controllers declares.
    #[schemars(with = "Option<u32>", range(min = 1, max = 256))]
    workers: Option<Scalar>,
    /// With --sharding, into how many shards its keys are hashed. By default as --shards says.
    #[schemars(with = "Option<u32>", range(min = 1, max = 1024))]
    shards: Option<Scalar>,
    /// Settings of single controllers, by their declared names.
    controllers: Option<BTreeMap<String, Option<ControllerEntry>>>,
    /// Whether the host applies the CRDs that the component carries. By default as --apply-crds says, but not with `grants` or `namespaces`.
    #[schemars(with = "Option<bool>")]
    apply_crds: Option<Scalar>,
    /// Replaces the host's limits.
    #[serde(default)]
    #[schemars(schema_with = "limits::schema")]
    limits: Option<BTreeMap<LimitKey, Option<Scalar>>>,
    /// Files that the guest can read as secrets, by name.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    secrets: Option<BTreeMap<String, Scalar>>,
    /// While true, the component follows its source and its watches but syncs nothing.
    #[schemars(with = "Option<bool>")]
    paused: Option<Scalar>,
    /// The most detailed level of the guest's own log lines. By default the host's.
    #[schemars(with = "Option<String>", extend("enum" = ["off", "error", "warn", "info", "debug", "trace", null]))]
    log_level: Option<Scalar>,
    /// How long a new revision must sync before it is good, such as 10m; 0s for no probation. By default the host's.
    #[schemars(with = "Option<String>")]
    probation: Option<Scalar>,
    /// Whether a new revision must first pass a shadow run: true, false, or its limits. By default as --shadow says.
    #[serde(default, deserialize_with = "present")]
    #[schemars(schema_with = "shadow::schema")]
    shadow: Option<Spanned<Node>>,
    /// Replaces the keys of --verify-key.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "VerifyEntry")]
    verify: Option<VerifyEntry>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ControllerEntry {
    /// Replaces the component's `workers`, and the number that the controller declares.
    #[schemars(with = "Option<u32>", range(min = 1, max = 256))]
    workers: Option<Scalar>,
    /// While true, the controller follows its watches but syncs nothing.
    #[schemars(with = "Option<bool>")]
    paused: Option<Scalar>,
}

/// Keeps a key with no value apart from a missing key.
pub(super) fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Refuses a key with no value, since falling back on the default would allow everything.
fn written<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let missing = || de::Error::custom("the list is missing; to grant nothing, write `grants: []`");
    Option::deserialize(deserializer)?
        .ok_or_else(missing)
        .map(Some)
}

/// Not derived, because a derived impl cannot accept `x-` keys and refuse other unknown keys.
impl<'de> Deserialize<'de> for File {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Keys;

        impl<'de> Visitor<'de> for Keys {
            type Value = File;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a mapping with the key `components`")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<File, A::Error> {
                let (mut components, mut tenants) = (None, None);
                while let Some(key) = map.next_key::<String>()? {
                    if key == "components" {
                        // A template that rendered nothing must not remove every component.
                        let missing = || {
                            de::Error::custom(
                                "the list is missing; to run nothing, write `components: []`",
                            )
                        };
                        components = Some(map.next_value::<Option<_>>()?.ok_or_else(missing)?);
                    } else if key == "tenants" {
                        let missing = || {
                            de::Error::custom(
                                "the list is missing; to accept no Components, write `tenants: []`",
                            )
                        };
                        tenants = Some(map.next_value::<Option<_>>()?.ok_or_else(missing)?);
                    } else if key.starts_with("x-") || key == "$schema" {
                        map.next_value::<IgnoredAny>()?;
                    } else {
                        return Err(de::Error::unknown_field(&key, &["components", "tenants"]));
                    }
                }
                if components.is_none() && tenants.is_none() {
                    return Err(de::Error::missing_field("components"));
                }
                Ok(File {
                    components: components.unwrap_or_default(),
                    tenants: tenants.unwrap_or_default(),
                })
            }
        }

        deserializer.deserialize_map(Keys)
    }
}

/// Does blocking I/O. Relative paths start at the folder of `path`, without resolving symlinks:
/// each update of a Kubernetes volume replaces the real folder.
pub(super) fn read(path: &Path) -> Result<Configured, String> {
    parse(&yaml::read(path)?, path.parent().unwrap_or(Path::new("")))
}

pub(super) fn parse(text: &str, base: &Path) -> Result<Configured, String> {
    let file: File =
        yaml::parse(text)?.ok_or("it is empty; to run nothing, write `components: []`")?;
    let context = |list, index| EntryContext {
        list,
        index,
        text,
        base,
    };
    let (mut names, mut namespaces) = (HashSet::new(), Vec::new());
    let components = (0..)
        .zip(file.components)
        .map(|(index, entry)| entry.convert(&context("components", index), &mut names));
    let tenants = (0..)
        .zip(file.tenants)
        .map(|(index, entry)| entry.convert(&context("tenants", index), &mut namespaces));
    Ok(Configured {
        components: components.collect::<Result<_, _>>()?,
        tenants: tenants.collect::<Result<_, _>>()?,
    })
}

impl Entry {
    fn convert(
        self,
        context: &EntryContext<'_>,
        names: &mut HashSet<String>,
    ) -> Result<ComponentConfig, String> {
        let source = context
            .read("source", &self.source, |text| Ok(text.parse::<Source>()?))?
            .relative_to(context.base);
        let name = context.optional("name", self.name.as_ref(), |name| {
            text::check_plain_name(name).map(|()| name.into())
        })?;
        let mut component = ComponentConfig::with_optional_name(name, source);
        if !component.source.path().is_some_and(Path::is_dir)
            && !names.insert(component.name.clone())
        {
            let problem = format!(
                "the name {} is used twice; give one another",
                text::quoted(&component.name)
            );
            return Err(yaml::error_at(
                self.name.unwrap_or(self.source).referenced,
                &context.key("name"),
                &problem,
            ));
        }

        component.digest = context.optional("digest", self.digest.as_ref(), parse_digest)?;
        component.workers = context.optional("workers", self.workers.as_ref(), parse_workers)?;
        component.shards = context.optional("shards", self.shards.as_ref(), parse_shards)?;
        component.paused = context
            .optional("paused", self.paused.as_ref(), parse_switch)?
            .unwrap_or(false);
        component.apply_crds =
            context.optional("applyCrds", self.apply_crds.as_ref(), parse_switch)?;
        for (name, entry) in self.controllers.into_iter().flatten() {
            let (ControllerEntry { workers, paused }, key) =
                (entry.unwrap_or_default(), format!("controllers.{name}"));
            let settings = ControllerConfig {
                workers: context.optional(
                    &format!("{key}.workers"),
                    workers.as_ref(),
                    parse_workers,
                )?,
                paused: context
                    .optional(&format!("{key}.paused"), paused.as_ref(), parse_switch)?
                    .unwrap_or(false),
            };
            component.controllers.insert(name, settings);
        }
        component.log_level = context.optional("logLevel", self.log_level.as_ref(), parse_level)?;
        let probation = self.probation.as_ref();
        component.probation = context.optional("probation", probation, units::parse_duration)?;
        component.limits = context.limits(self.limits)?;
        component.verify = context.verify_keys(self.verify)?;
        if let Some(config) = self.config {
            component.config = yaml::to_json(config, &context.key("config"), context.text)?;
        }
        if let Some(shadow) = self.shadow {
            let (place, key) = (shadow.defined, context.key("shadow"));
            component.shadow = Shadow::parse(&yaml::to_json(shadow, &key, context.text)?)
                .map_err(|problem| yaml::error_at(place, &key, &problem))?;
        }
        for namespace in self.namespaces.iter().flatten() {
            let parse = |name: &str| text::check_namespace(name).map(|()| name.into());
            component
                .namespaces
                .push(context.read("namespaces", namespace, parse)?);
        }
        component.grants = self
            .grants
            .map(|lines| context.grants("grants", lines))
            .transpose()?;
        for (name, path) in self.secrets.into_iter().flatten() {
            let parse = |text: &str| {
                (!text.is_empty())
                    .then(|| context.base.join(text))
                    .ok_or("name a file".to_owned())
            };
            let path = context.read(&format!("secrets.{name}"), &path, parse)?;
            component.secrets.insert(name, path);
        }
        let texts = |map: Option<BTreeMap<String, Scalar>>| {
            map.into_iter()
                .flatten()
                .map(|(name, text)| (name, text.value))
                .collect()
        };
        component.process.args = self
            .args
            .into_iter()
            .flatten()
            .map(|arg| arg.value)
            .collect();
        (component.process.env, component.process.files) = (texts(self.env), texts(self.files));
        for (inside, outside) in self.folders.into_iter().flatten() {
            let parse = |text: &str| {
                davit_wasm::check_guest_path(&inside)?;
                (!text.is_empty())
                    .then(|| context.base.join(text))
                    .ok_or("name a folder".to_owned())
            };
            let outside = context.read(&format!("folders.{inside}"), &outside, parse)?;
            component.folders.insert(inside, outside);
        }
        Ok(component)
    }
}

/// Also accepts a digest as `sha256sum` and PowerShell print it.
pub(super) fn parse_digest(text: &str) -> Result<String, String> {
    let lower = text.to_ascii_lowercase();
    Some(format!(
        "sha256:{}",
        lower.strip_prefix("sha256:").unwrap_or(&lower)
    ))
    .filter(|digest| is_digest(digest))
    .ok_or_else(|| {
        "write sha256: and the 64 digits that `sha256sum` prints for the .wasm file".into()
    })
}

fn parse_workers(text: &str) -> Result<u32, String> {
    parse_count(text, check_workers)
}

fn parse_shards(text: &str) -> Result<u32, String> {
    parse_count(text, check_shards)
}

fn parse_count(text: &str, check: fn(u32) -> Result<(), String>) -> Result<u32, String> {
    let count = text.strip_suffix(".0").unwrap_or(text).parse().unwrap_or(0);
    check(count).map(|()| count)
}

pub(super) fn parse_switch(text: &str) -> Result<bool, String> {
    match &*text.to_ascii_lowercase() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

pub(super) fn parse_level(text: &str) -> Result<LevelFilter, String> {
    // `LevelFilter` alone would also accept a digit or an empty string.
    let level = text
        .parse()
        .ok()
        .filter(|_| text.starts_with(char::is_alphabetic));
    level.ok_or_else(|| "write off, error, warn, info, debug or trace".into())
}
