//! `host inspect`.

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::bail;
use clap::ArgGroup;
use davit_core::{
    ResourceType,
    guest::declaration::{
        ControllerDeclaration, TriggerDeclaration, WatchDeclaration, WebhookDeclaration,
    },
    guest::grants::Grant,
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
/// It runs the component's `setup` in the sandbox. What that declares can depend on the component's
/// configuration.
#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("components").args(["source", "config"]).required(true),
    mut_args = hide_sync_flags
)]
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

/// Hides the guest flags that affect only syncs, since `inspect` only loads a component.
fn hide_sync_flags(argument: clap::Arg) -> clap::Arg {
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

/// The name of a unit variant, spelled as in a declaration.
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
    let permissions = declaration.permissions.iter().map(|permission| {
        json!({
            "group": permission.group,
            "resource": permission.resource,
            "subresource": permission.subresource,
            "verbs": permission.verbs.iter().map(|verb| verb.name()).collect::<Value>(),
            "names": permission.names,
            "namespaces": permission.namespaces,
        })
    });
    let conversions = declaration.conversions.iter();
    let conversions = conversions.map(|conversion| json!({"resource": kind(&conversion.resource), "versions": conversion.versions}));
    let crds = declaration.crds.iter().map(|crd| {
        json!({"name": crd.name(), "versions": crd.versions().iter().map(|version| version["name"].clone()).collect::<Value>()})
    });
    let checks = declaration.checks.iter();
    let checks = checks.map(|check| {
        json!({
            "name": check.name,
            "probe": word(check.probe),
            "awaitReport": check.await_report,
        })
    });
    let metrics = declaration.metrics.iter().map(|metric| {
        json!({
            "name": metric.name,
            "kind": word(metric.kind),
            "help": metric.help,
            "labels": metric.labels,
            "buckets": metric.buckets,
        })
    });
    json!({
        "name": config.name,
        "source": config.source.to_string(),
        "digest": digest,
        "witVersion": wit_version,
        "controllers": declaration.controllers.iter().map(controller).collect::<Value>(),
        "webhooks": declaration.webhooks.iter().map(webhook).collect::<Value>(),
        "conversions": conversions.collect::<Value>(),
        "crds": crds.collect::<Value>(),
        "permissions": permissions.collect::<Value>(),
        "hosts": declaration.hosts, "grantedHosts": declaration.granted_hosts, "instances": declaration.instances,
        "checks": checks.collect::<Value>(),
        "metrics": metrics.collect::<Value>(),
        "grants": Grant::needed_by(declaration),
    })
}

fn controller(declared: &ControllerDeclaration) -> Value {
    let keys = declared
        .initial_keys
        .iter()
        .map(|key| json!({"namespace": key.namespace, "name": key.name}));
    json!({
        "name": declared.name,
        "workers": declared.workers,
        "watches": declared.watches.iter().map(watch).collect::<Value>(),
        "initialKeys": keys.collect::<Value>(),
        "maxRetries": declared.max_retries,
        "resyncMs": declared.resync_ms,
        "backoff": declared.backoff.map(|backoff| json!({
            "baseMs": backoff.base_ms,
            "maxMs": backoff.max_ms,
        })),
        "watchdog": declared.watchdog.map(|watchdog| json!({
            "checker": word(watchdog.checker),
            "intervalMs": watchdog.interval_ms,
            "timeoutMs": watchdog.timeout_ms,
            "idleTimeoutMs": watchdog.idle_timeout_ms,
        })),
    })
}

fn webhook(declared: &WebhookDeclaration) -> Value {
    let rules = declared.rules.iter().map(|rule| {
        json!({"resource": kind(&rule.resource), "subresource": rule.subresource, "operations": rule.operations})
    });
    json!({
        "name": declared.name,
        "type": declared.type_,
        "rules": rules.collect::<Value>(),
        "objectSelector": declared.object_selector.to_string(),
        "namespaceSelector": declared.namespace_selector.to_string(),
        "matchConditions": declared.match_conditions,
        "failurePolicy": declared.failure_policy,
        "timeoutSeconds": declared.timeout_seconds,
        "reinvoke": declared.reinvoke,
        "workers": declared.workers,
        "watches": declared.watches.iter().map(watch).collect::<Value>(),
    })
}

fn kind(resource: &ResourceType) -> Value {
    json!({
        "group": resource.group,
        "version": resource.version,
        "kind": resource.kind,
        "plural": resource.plural,
        "namespaced": resource.namespaced,
    })
}

fn watch(declared: &WatchDeclaration) -> Value {
    let triggers = declared.triggers.iter().map(|trigger| match trigger {
        TriggerDeclaration::Owner(owner) => json!({"owner": kind(owner)}),
        plain => word(plain).into(),
    });
    json!({
        "name": declared.name,
        "resource": kind(&declared.resource),
        "namespace": declared.namespace,
        "labelSelector": declared.label_selector.to_string(),
        "fieldSelector": declared.field_selector.to_string(),
        "metadataOnly": declared.metadata_only,
        "managedFields": declared.managed_fields,
        "optional": declared.optional,
        "skipSync": declared.skip_sync,
        "onlyGenerationChanges": declared.only_generation_changes,
        "triggers": triggers.collect::<Value>(),
        "indexes": declared.indexes,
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
            .filter(|text| !text.is_empty())
            .map(|value| format!("{field} {value}")),
    };
    fields
        .iter()
        .filter_map(setting)
        .collect::<Vec<_>>()
        .join("; ")
}

fn describe(component: &Value) -> String {
    let resource = |value: &Value, plural: &str| {
        GroupResource::new(&cell(&value["group"]), &cell(&value[plural])).to_string()
    };
    let rows = |field: &str, row: &dyn Fn(&Value) -> String| {
        items(&component[field]).map(row).collect::<Vec<_>>()
    };
    let granted_hosts =
        (component["grantedHosts"] == true).then(|| "any host in its `grants`".into());
    let watches = items(&component["controllers"])
        .chain(items(&component["webhooks"]))
        .flat_map(|controller| {
            items(&controller["watches"]).map(move |declared| {
                let (name, kind) = (
                    format!("{}/{}", cell(&controller["name"]), cell(&declared["name"])),
                    &declared["resource"],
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
                    settings(declared, &fields)
                )
            })
        });
    let controller = |declared: &Value| {
        let watchdog = declared["watchdog"]["checker"]
            .as_str()
            .map(|checker| format!("; watchdog {checker}"))
            .unwrap_or_default();
        format!(
            "{}\t{}{watchdog}",
            cell(&declared["name"]),
            settings(declared, &["workers", "maxRetries", "resyncMs"])
        )
    };
    let webhook = |declared: &Value| {
        let rules = items(&declared["rules"]).map(|rule| {
            let target = [
                resource(&rule["resource"], "plural"),
                cell(&rule["resource"]["version"]),
                cell(&rule["subresource"]),
            ];
            format!(
                "{} of {}",
                cell(&rule["operations"]),
                target.join("/").trim_end_matches('/')
            )
        });
        let fields = [
            "failurePolicy",
            "timeoutSeconds",
            "objectSelector",
            "namespaceSelector",
        ];
        format!(
            "{}\t{}\t{}\t{}",
            cell(&declared["name"]),
            cell(&declared["type"]),
            Vec::from_iter(rules).join("; "),
            settings(declared, &fields)
        )
    };
    let permission = |declared: &Value| {
        let bounds = settings(declared, &["subresource", "names", "namespaces"]);
        format!(
            "{}\t{}\t{bounds}",
            resource(declared, "resource"),
            cell(&declared["verbs"])
        )
    };
    let metric = |declared: &Value| {
        format!(
            "{}\t{}\t{}\t{}",
            cell(&declared["name"]),
            cell(&declared["kind"]),
            settings(declared, &["labels"]),
            cell(&declared["help"])
        )
    };
    let sections = [
        ("Controllers", rows("controllers", &controller)),
        ("Webhooks", rows("webhooks", &webhook)),
        (
            "Conversions",
            rows("conversions", &|declared| {
                format!(
                    "{}\t{}",
                    resource(&declared["resource"], "plural"),
                    cell(&declared["versions"])
                )
            }),
        ),
        (
            "CRDs",
            rows("crds", &|crd| {
                format!("{}\t{}", cell(&crd["name"]), cell(&crd["versions"]))
            }),
        ),
        ("Watches", watches.collect()),
        ("Permissions", rows("permissions", &permission)),
        (
            "Outbound HTTP",
            rows("hosts", &cell)
                .into_iter()
                .chain(granted_hosts)
                .collect(),
        ),
        (
            "Instances",
            Vec::from_iter(
                (component["instances"] != "separate").then(|| cell(&component["instances"])),
            ),
        ),
        (
            "Checks",
            rows("checks", &|check| {
                format!("{}\t{}", cell(&check["name"]), cell(&check["probe"]))
            }),
        ),
        ("Metrics", rows("metrics", &metric)),
        (
            "The `grants` that admit it",
            rows("grants", &|grant| {
                format!("- {}", printable(&grant.to_string()))
            }),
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
