//! Splits a component's configuration into what rolls back with a revision and what never does.

use davit_core::guest::limits::{Limit, Limits};

use crate::{
    ComponentConfig, Options,
    components::rollout::{messages::RolloutConfig, record::RevisionSettings, shadow::Reach},
    config::check_workers,
};

pub(crate) fn rollout_config(config: &ComponentConfig, options: &Options) -> RolloutConfig {
    // Paths are compared as JSON text, which is the same in every version of the host.
    let secrets = config.host_paths();
    let secrets = secrets.map(|(name, path)| (name, path.to_string_lossy()));
    let secrets = serde_json::json!(secrets.collect::<Vec<_>>()).to_string();
    let access = (
        &config.namespaces,
        &config.grants,
        &secrets,
        config.log_level,
    );
    let mut access = format!("{access:?}");
    access.extend(config.verify_keys(options).iter().map(ToString::to_string));
    let limits = Limit::ALL
        .iter()
        .filter(|limit| config.limits.is_set(**limit));
    let limits = limits.map(|limit| (limit.name().into(), config.limits.get(*limit)));
    RolloutConfig {
        source: config.source.to_string(),
        pin: config.digest.clone(),
        pull_secrets: config
            .tenancy
            .iter()
            .flat_map(|tenancy| tenancy.pull_secrets.clone())
            .collect(),
        starts_from_record: config.tenancy.is_some() || !config.verify_keys(options).is_empty(),
        settings: RevisionSettings {
            config: config.config.to_string(),
            limits: limits.collect(),
            workers: config.workers,
            process: config.process.clone(),
            controller_workers: (config.controllers.iter())
                .filter_map(|(name, settings)| Some((name.clone(), settings.workers?)))
                .collect(),
        },
        access: davit_wasm::digest(access.as_bytes()),
        secrets: davit_wasm::digest(secrets.as_bytes()),
        has_probation: !config.probation.unwrap_or(options.probation).is_zero(),
        shadow: config.shadow.limits(options.shadow).map(|limits| {
            let (changed, deleted, failed) =
                (limits.max_changed, limits.max_deleted, limits.max_failed);
            format!(
                "{changed} {deleted} {failed} {}ms",
                limits.timeout.as_millis()
            )
        }),
        reach: config.shadow.limits(options.shadow).map(|_| reach(config)),
        paused: config.paused,
    }
}

fn reach(config: &ComponentConfig) -> Reach {
    let digest = |line: &dyn std::fmt::Debug| davit_wasm::digest(format!("{line:?}").as_bytes());
    Reach {
        namespaces: (!config.namespaces.is_empty())
            .then(|| config.namespaces.iter().cloned().collect()),
        grants: (config.grants.as_ref())
            .map(|lines| lines.iter().map(|line| digest(line)).collect()),
        secrets: config.host_paths().map(|secret| digest(&secret)).collect(),
    }
}

impl RevisionSettings {
    /// The current configuration with these settings in place of its own.
    pub(crate) fn applied_to(&self, current: &ComponentConfig) -> Result<ComponentConfig, String> {
        let (config, mut limits) = self.parse()?;
        // The record gives no rights, and the platform may have lowered the tenant's limits since.
        if let Some(tenancy) = &current.tenancy {
            for &limit in Limit::ALL.iter().filter(|limit| !limit.is_host_wide()) {
                let most = tenancy.limits.get(limit);
                if limits.is_set(limit) && limits.get(limit) > most {
                    limits.set(limit, most)?;
                }
            }
        }
        let mut controllers = current.controllers.clone();
        controllers
            .values_mut()
            .for_each(|settings| settings.workers = None);
        for (name, workers) in &self.controller_workers {
            controllers.entry(name.clone()).or_default().workers = Some(*workers);
        }
        Ok(ComponentConfig {
            config,
            limits,
            workers: self.workers,
            process: self.process.clone(),
            controllers,
            ..current.clone()
        })
    }

    /// Checks the settings as the configuration file would, since a record can be edited by hand.
    pub(crate) fn parse(&self) -> Result<(serde_json::Value, Limits), String> {
        self.controller_workers
            .values()
            .copied()
            .chain(self.workers)
            .try_for_each(check_workers)?;
        self.process.validate()?;
        let config = serde_json::from_str(&self.config);
        let config = config.map_err(|error| format!("`config` is not JSON: {error}"))?;
        let mut limits = Limits::default();
        for (name, value) in &self.limits {
            let limit = Limit::named(name).filter(|limit| !limit.is_host_wide());
            let unknown = || format!("{} is not a limit", davit_core::text::quoted(name));
            limits.set(limit.ok_or_else(unknown)?, *value)?;
        }
        Ok((config, limits))
    }
}
