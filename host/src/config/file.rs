//! The YAML file of `--config`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{ComponentConfig, Limits, Source};
use crate::units;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    components: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Option<String>,
    source: String,
    config: Option<serde_json::Value>,
    #[serde(default)]
    namespaces: Vec<String>,
    workers: Option<u32>,
    #[serde(default)]
    limits: LimitsEntry,
    #[serde(default)]
    secrets: BTreeMap<String, PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct LimitsEntry {
    memory: Option<String>,
    sync_timeout: Option<String>,
}

pub(super) fn read(path: &Path) -> Result<Vec<ComponentConfig>, String> {
    let text = std::fs::read_to_string(path).map_err(|error| format!("cannot read it: {error}"))?;
    let file: File = serde_saphyr::from_str(&text).map_err(|error| error.to_string())?;
    let base = path.parent().unwrap_or(Path::new(""));
    let convert = |entry: Entry| {
        let mut component =
            ComponentConfig::with_optional_name(entry.name, entry.source.parse::<Source>()?.relative_to(base));
        component.config = entry.config.unwrap_or(component.config);
        component.namespaces = entry.namespaces;
        component.workers = entry.workers;
        component.limits = Limits {
            memory: entry.limits.memory.as_deref().map(units::parse_memory_limit).transpose()?,
            sync_timeout: entry.limits.sync_timeout.as_deref().map(units::parse_positive_duration).transpose()?,
        };
        component.secrets = entry.secrets.into_iter().map(|(name, path)| (name, base.join(path))).collect();
        Ok(component)
    };
    file.components.into_iter().map(convert).collect()
}
