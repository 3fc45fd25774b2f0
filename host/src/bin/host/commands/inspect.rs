//! `host inspect`.

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::bail;
use clap::ArgGroup;
use davit_core::{
    ResourceType,
    guest::declaration::{ControllerDeclaration, TriggerDeclaration, WatchDeclaration},
    guest::imports::Grant,
    text::printable,
};
use davit_host::{
    Builder, ComponentConfig, Options,
    preflight::{GroupResource, Loaded, Survey},
};
use serde_json::{Value, json};
use tabwriter::TabWriter;

use super::output::Output;
use crate::flags::{GuestFlags, RegistryFlags};

/// Show what a component is and what it asks for, without a cluster
///
/// It runs the component's `setup` in the sandbox. What that declares can depend on the component's configuration.
#[derive(clap::Args)]
#[command(group = ArgGroup::new("components").args(["source", "config"]).required(true), mut_args = hide_unless_it_loads)]
#[command(after_help = r#"Examples:
  host inspect target/wasm32-wasip2/release/replicator.wasm
  host inspect rotator.wasm --guest-config '{"name": "session-key", "period": "24h"}'
  host inspect oci://registry.example/team/webapp:main --output json"#)]
pub(crate) struct Inspect {
    /// A .wasm file, a directory of them, or oci://REGISTRY/REPOSITORY:TAG
    source: Option<ComponentConfig>,
    /// What the component gets as its `config` [default: {}]
    #[arg(long, value_name = "JSON", conflicts_with = "config", value_parser = parse_json)]
    guest_config: Option<Value>,
    /// Instead of a source, all components of this configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// What the component is told is the host's namespace
    #[arg(
        long,
        env = "DAVIT_NAMESPACE",
        value_name = "NAME",
        default_value = "default"
    )]
    namespace: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    guests: GuestFlags,
    #[command(flatten)]
    registries: RegistryFlags,
}

/// Most flags about guests matter only once they sync.
fn hide_unless_it_loads(argument: clap::Arg) -> clap::Arg {
    let bears_on_loading = match argument.get_help_heading() {
        Some("Guests") => [
            "sync_timeout",
            "memory_limit",
            "cache_dir",
            "compile_timeout",
        ]
        .contains(&argument.get_id().as_str()),
        _ => argument.get_id() != "oci_poll_interval",
    };
    argument.hide(!bears_on_loading)
}

fn parse_json(text: &str) -> Result<Value, String> {
    serde_json::from_str(text)
        .map_err(|error| format!("{error}; write JSON, as in '{{\"name\": \"value\"}}'"))
}

impl Inspect {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let mut options = Options::default();
        options.namespace = Some(self.namespace);
        self.guests.apply(&mut options)?;
        self.registries.apply(&mut options)?;
        let mut builder = self
            .config
            .into_iter()
            .fold(Builder::new(options), Builder::config_file);
        let mut nothing = "the configuration file names no component".into();
        if let Some(mut component) = self.source {
            nothing = format!("there is no .wasm file in {}", component.source);
            component.config = self.guest_config.unwrap_or(component.config);
            builder = builder.component(component);
        }
        let survey = Survey::of(&builder).await?;
        survey
            .skipped
            .iter()
            .for_each(|warning| eprintln!("warning: {}", printable(warning)));
        if !survey.loaded.is_empty() {
            let components: Vec<_> = survey.loaded.iter().map(summary).collect();
            let text = |_: &Value| {
                components
                    .iter()
                    .map(describe)
                    .collect::<Vec<_>>()
                    .join("\n")
            };
            self.output
                .print(&json!({"components": components}), text)?;
        }
        match (survey.failed.is_empty(), survey.loaded.is_empty()) {
            (false, _) => bail!(failures(&survey)),
            (true, true) => bail!(nothing),
            (true, false) => Ok(ExitCode::SUCCESS),
        }
    }
}

/// Why components did not load. Each error names its source.
pub(super) fn failures(survey: &Survey) -> String {
    survey
        .failed
        .iter()
        .map(|(name, error)| format!("component {name}: {error}"))
        .collect::<Vec<_>>()
        .join("; ")
}

/// The name of an enum's plain case, as in a declaration.
fn word(case: impl std::fmt::Debug) -> String {
    let name = format!("{case:?}");
    name[..1].to_lowercase() + &name[1..]
}

fn summary(component: &Loaded) -> Value {
    let Loaded {
        config,
        digest,
        wit_version,
        declaration,
    } = component;
    let permissions = declaration.permissions.iter().map(|it| {
        json!({
            "group": it.group,
            "resource": it.resource,
            "subresource": it.subresource,
            "verbs": it.verbs.iter().map(|verb| verb.name()).collect::<Value>(),
            "names": it.names,
            "namespaces": it.namespaces,
        })
    });
    let checks = declaration.checks.iter();
    let checks = checks.map(
        |it| json!({"name": it.name, "probe": word(it.probe), "awaitReport": it.await_report}),
    );
    let metrics = declaration.metrics.iter().map(
        |it| json!({"name": it.name, "kind": word(it.kind), "help": it.help, "labels": it.labels, "buckets": it.buckets}),
    );
    json!({
        "name": config.name,
        "source": config.source.to_string(),
        "digest": digest,
        "witVersion": wit_version,
        "controllers": declaration.controllers.iter().map(controller).collect::<Value>(),
        "permissions": permissions.collect::<Value>(),
        "hosts": declaration.hosts,
        "checks": checks.collect::<Value>(),
        "metrics": metrics.collect::<Value>(),
        "grants": Grant::needed_by(declaration),
    })
}

fn controller(it: &ControllerDeclaration) -> Value {
    let keys = it
        .initial_keys
        .iter()
        .map(|key| json!({"namespace": key.namespace, "name": key.name}));
    json!({
        "name": it.name,
        "workers": it.workers,
        "watches": it.watches.iter().map(watch).collect::<Value>(),
        "initialKeys": keys.collect::<Value>(),
        "maxRetries": it.max_retries,
        "resyncMs": it.resync_ms,
        "backoff": it.backoff.map(|it| json!({"baseMs": it.base_ms, "maxMs": it.max_ms})),
        "watchdog": it.watchdog.map(|it| json!({
            "checker": word(it.checker),
            "intervalMs": it.interval_ms,
            "timeoutMs": it.timeout_ms,
            "idleTimeoutMs": it.idle_timeout_ms,
        })),
    })
}

fn watch(it: &WatchDeclaration) -> Value {
    let kind = |ResourceType {
                    group,
                    version,
                    kind,
                    plural,
                    namespaced,
                }: &ResourceType| json!({"group": group, "version": version, "kind": kind, "plural": plural, "namespaced": namespaced});
    let triggers = it.triggers.iter().map(|trigger| match trigger {
        TriggerDeclaration::Owner(owner) => json!({"owner": kind(owner)}),
        plain => word(plain).into(),
    });
    json!({
        "name": it.name,
        "resource": kind(&it.resource),
        "namespace": it.namespace,
        "labelSelector": it.label_selector.to_string(),
        "fieldSelector": it.field_selector.to_string(),
        "metadataOnly": it.metadata_only,
        "managedFields": it.managed_fields,
        "optional": it.optional,
        "skipSync": it.skip_sync,
        "onlyGenerationChanges": it.only_generation_changes,
        "triggers": triggers.collect::<Value>(),
        "indexes": it.indexes,
    })
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A value of the summary as a cell of a table.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => printable(text).into(),
        Value::Array(values) => values.iter().map(cell).collect::<Vec<_>>().join(", "),
        Value::Object(_) => format!("owner {}", cell(&value["owner"]["kind"])),
        other => other.to_string(),
    }
}

/// Those of `fields` that are set, each with its name.
fn settings(object: &Value, fields: &[&str]) -> String {
    let setting = |field: &&str| match &object[*field] {
        Value::Bool(set) => set.then(|| field.to_string()),
        value => Some(cell(value))
            .filter(|it| !it.is_empty())
            .map(|value| format!("{field} {value}")),
    };
    fields
        .iter()
        .filter_map(setting)
        .collect::<Vec<_>>()
        .join("; ")
}

fn describe(component: &Value) -> String {
    let resource = |it: &Value, plural: &str| {
        GroupResource::new(&cell(&it["group"]), &cell(&it[plural])).to_string()
    };
    let rows = |field: &str, row: &dyn Fn(&Value) -> String| {
        items(&component[field]).map(row).collect::<Vec<_>>()
    };
    let watches = items(&component["controllers"]).flat_map(|controller| {
        items(&controller["watches"]).map(move |it| {
            let (name, kind) = (
                format!("{}/{}", cell(&controller["name"]), cell(&it["name"])),
                &it["resource"],
            );
            let fields = [
                "triggers",
                "namespace",
                "labelSelector",
                "fieldSelector",
                "indexes",
                "metadataOnly",
                "optional",
            ];
            format!(
                "{name}\t{}/{}\t{}",
                resource(kind, "plural"),
                cell(&kind["version"]),
                settings(it, &fields)
            )
        })
    });
    let controller = |it: &Value| {
        let watchdog = it["watchdog"]["checker"]
            .as_str()
            .map(|it| format!("; watchdog {it}"))
            .unwrap_or_default();
        format!(
            "{}\t{}{watchdog}",
            cell(&it["name"]),
            settings(it, &["workers", "maxRetries", "resyncMs"])
        )
    };
    let permission = |it: &Value| {
        let bounds = settings(it, &["subresource", "names", "namespaces"]);
        format!(
            "{}\t{}\t{bounds}",
            resource(it, "resource"),
            cell(&it["verbs"])
        )
    };
    let metric = |it: &Value| {
        format!(
            "{}\t{}\t{}\t{}",
            cell(&it["name"]),
            cell(&it["kind"]),
            settings(it, &["labels"]),
            cell(&it["help"])
        )
    };
    let sections = [
        ("Controllers", rows("controllers", &controller)),
        ("Watches", watches.collect()),
        ("Permissions", rows("permissions", &permission)),
        ("Outbound HTTP", rows("hosts", &cell)),
        (
            "Checks",
            rows("checks", &|it| {
                format!("{}\t{}", cell(&it["name"]), cell(&it["probe"]))
            }),
        ),
        ("Metrics", rows("metrics", &metric)),
        (
            "The `grants` that admit it",
            rows("grants", &|it| format!("- {}", printable(&it.to_string()))),
        ),
    ];
    let [name, source, digest, wit] =
        ["name", "source", "digest", "witVersion"].map(|field| cell(&component[field]));
    let mut text = format!(
        "Name:\t{name}\nSource:\t{source}\nDigest:\t{digest}\nWIT:\tdavit:controller@{wit}\n"
    );
    for (title, rows) in sections {
        text += &format!("\n{title}:{}\n", if rows.is_empty() { " none" } else { "" });
        text.extend(rows.iter().map(|row| format!("  {row}\n")));
    }
    let mut table = TabWriter::new(Vec::new());
    // Writing into memory cannot fail.
    let _ = table.write_all(text.as_bytes());
    let aligned = table.into_inner().unwrap_or_default();
    String::from_utf8_lossy(&aligned)
        .lines()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect()
}
