//! The `spec` of a Component, and the settings that it comes to within its tenant's.
//!
//! A spec is not an entry of the configuration file. There, a missing key allows everything, and
//! `source` and `secrets` are paths on the host.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use davit_core::{
    check_dns_name,
    event::ObjectReference,
    guest::{
        grants::Grant,
        limits::{Limit, Limits},
    },
    text::{self, quoted},
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    ComponentConfig, ControllerConfig, Shadow, Source,
    file::{parse_digest, parse_level},
    grants::GrantLine,
    limits,
    tenant::{ALL_NAMESPACES, Tenant},
};
use crate::units;

/// A rollout record holds three revisions' settings, and a namespace's records share one ConfigMap.
const MAX_SPEC_BYTES: usize = 96 << 10;
/// All components share one table of shards.
const MAX_SHARDS: u32 = 64;

/// What sets a tenant's component apart.
#[derive(Debug, PartialEq)]
pub(crate) struct Tenancy {
    pub(crate) resource: ObjectReference,
    /// By the guest's name for each, as `SECRET/KEY`. They are compared as the paths of secret files are.
    pub(crate) secrets: BTreeMap<String, PathBuf>,
    pub(crate) pull_secrets: Vec<String>,
    /// The most that any revision may have.
    pub(crate) limits: Limits,
    /// The CRDs that the host may apply for it.
    pub(crate) crds: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Spec {
    source: String,
    digest: Option<String>,
    config: Option<Value>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
    namespaces: Vec<String>,
    grants: Option<Vec<GrantLine>>,
    workers: Option<u32>,
    shards: Option<u32>,
    controllers: BTreeMap<String, ControllerSpec>,
    apply_crds: bool,
    limits: BTreeMap<String, Value>,
    secrets: BTreeMap<String, SecretKey>,
    pull_secrets: Vec<String>,
    paused: bool,
    log_level: Option<String>,
    probation: Option<String>,
    shadow: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ControllerSpec {
    workers: Option<u32>,
    paused: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretKey {
    name: String,
    key: String,
}

/// A Component's name in logs, metrics and `/status`. A namespace has no dot, so no two are equal.
pub(crate) fn component_name(namespace: &str, name: &str) -> String {
    format!("{namespace}.{name}")
}

fn at<T>(key: &str, result: Result<T, impl Into<String>>) -> Result<T, String> {
    result.map_err(|problem| format!("spec.{key}: {}", problem.into()))
}

impl Tenant {
    /// The settings of the Component `resource`, or why its `spec` is refused.
    pub(crate) fn admit(
        &self,
        resource: &ObjectReference,
        spec: &Value,
        host_limits: &Limits,
    ) -> Result<ComponentConfig, String> {
        if spec.to_string().len() > MAX_SPEC_BYTES {
            return Err(format!(
                "spec has more than {} KiB; keep large settings in a ConfigMap",
                MAX_SPEC_BYTES >> 10
            ));
        }
        let spec: Spec =
            serde_path_to_error::deserialize(spec).map_err(|error| format!("spec: {error}"))?;
        let name = component_name(&resource.namespace, &resource.name);
        text::check_plain_name(&name)?;
        let mut config = ComponentConfig::new(name, at("source", self.source(spec.source.trim()))?);
        let ceiling = self.limits.or(host_limits);

        config.namespaces = at(
            "namespaces",
            self.namespaces_for(&resource.namespace, spec.namespaces),
        )?;
        config.grants = Some(at(
            "grants",
            self.grants_for(&config.namespaces, spec.grants),
        )?);
        config.limits = own_limits(spec.limits, &ceiling)?.or(&self.limits);
        config.verify.clone_from(&self.verify);
        if spec.apply_crds && self.crds.is_empty() {
            return at(
                "applyCrds",
                Err(
                    "this namespace may install no CRDs; ask the platform to add them to the tenant's `crds`",
                ),
            );
        }
        config.apply_crds = Some(spec.apply_crds);
        if spec.shards.is_some_and(|shards| shards > MAX_SHARDS) {
            return at(
                "shards",
                Err(format!("a Component has at most {MAX_SHARDS}")),
            );
        }

        config.digest = at(
            "digest",
            spec.digest.as_deref().map(parse_digest).transpose(),
        )?;
        config.log_level = at(
            "logLevel",
            spec.log_level.as_deref().map(parse_level).transpose(),
        )?;
        config.probation = at(
            "probation",
            spec.probation
                .as_deref()
                .map(units::parse_duration)
                .transpose(),
        )?;
        config.shadow = at(
            "shadow",
            spec.shadow.as_ref().map(Shadow::parse).transpose(),
        )?
        .unwrap_or_default();
        config.config = spec.config.unwrap_or(config.config);
        (
            config.process.args,
            config.process.env,
            config.process.files,
        ) = (spec.args, spec.env, spec.files);
        (config.workers, config.shards, config.paused) = (spec.workers, spec.shards, spec.paused);
        let controller = |(name, ControllerSpec { workers, paused })| {
            (name, ControllerConfig { workers, paused })
        };
        config.controllers = spec.controllers.into_iter().map(controller).collect();

        for name in &spec.pull_secrets {
            at("pullSecrets", check_dns_name("a Secret's name", name))?;
        }
        let secret = |(name, SecretKey { name: secret, key }): (String, _)| {
            at(
                &format!("secrets.{name}"),
                check_dns_name("a Secret's name", &secret),
            )?;
            Ok::<_, String>((name, format!("{secret}/{key}").into()))
        };
        config.tenancy = Some(Arc::new(Tenancy {
            resource: resource.clone(),
            secrets: spec
                .secrets
                .into_iter()
                .map(secret)
                .collect::<Result<_, _>>()?,
            pull_secrets: spec.pull_secrets,
            limits: ceiling,
            crds: self.crds.clone(),
        }));
        config
            .validate()
            .map_err(|problem| format!("spec: {problem}"))?;
        Ok(config)
    }

    fn source(&self, text: &str) -> Result<Source, String> {
        let source = text.parse::<Source>()?;
        if self.sources.iter().any(|pattern| pattern.matches(&source)) {
            return Ok(source);
        }
        let allowed = Vec::from_iter(self.sources.iter().map(|pattern| pattern.text.as_str()));
        Err(format!(
            "{} is not among this namespace's sources: {}",
            quoted(text),
            allowed.join(", ")
        ))
    }

    /// Empty for all.
    fn namespaces_for(&self, own: &str, asked: Vec<String>) -> Result<Vec<String>, String> {
        let is_allowed = |namespace: &&String| {
            *namespace == own || self.acts_everywhere() || self.acts_in.contains(namespace)
        };
        if let Some(other) = asked.iter().find(|namespace| !is_allowed(namespace)) {
            return Err(format!(
                "a Component of {own} may not act in {}; ask the platform to add that to the tenant's `actsIn`",
                quoted(other)
            ));
        }
        Ok(match asked {
            _ if asked.is_empty() => vec![own.into()],
            _ if asked.iter().any(|namespace| namespace == ALL_NAMESPACES) => Vec::new(),
            _ => asked,
        })
    }

    fn grants_for(
        &self,
        namespaces: &[String],
        asked: Option<Vec<GrantLine>>,
    ) -> Result<Vec<Grant>, String> {
        // A component's `namespaces` does not restrict cluster-scoped kinds, so a wildcard would reach those.
        let confined = |line: &Grant| {
            if namespaces.is_empty() {
                Some(line.clone())
            } else {
                line.confined_to(namespaces)
            }
        };
        let mut ceiling: Vec<_> = self
            .grants
            .iter()
            .filter_map(confined)
            .chain(self.cluster_grants.clone())
            .collect();
        // Harmless, since a Component's checks are not part of the pod's probes.
        ceiling.push(Grant::Liveness);
        let Some(asked) = asked else {
            return Ok(ceiling);
        };
        let narrow = |line: GrantLine| {
            let line = line.convert()?;
            let mut forms = [Some(line.clone()), confined(&line)].into_iter().flatten();
            forms
                .find(|form| form.is_within(&ceiling))
                .ok_or_else(|| format!("{line} is more than the tenant's `grants`"))
        };
        asked.into_iter().map(narrow).collect()
    }
}

fn own_limits(asked: BTreeMap<String, Value>, ceiling: &Limits) -> Result<Limits, String> {
    let mut own = Limits::default();
    for (name, value) in asked {
        let mut set = || {
            let limit = Limit::named(&name).ok_or_else(|| {
                format!(
                    "there is no such limit; they are {}",
                    Limit::NAMES.join(", ")
                )
            })?;
            limits::check_own(limit)?;
            let value =
                units::parse_limit(limit, &value.as_str().map_or(value.to_string(), Into::into))?;
            if value > ceiling.get(limit) {
                return Err(format!(
                    "this namespace may have at most {}",
                    limit.unit().format(ceiling.get(limit))
                ));
            }
            Ok(own.set(limit, value)?)
        };
        at(&format!("limits.{name}"), set())?;
    }
    Ok(own)
}
