//! The rules of a declaration that its types cannot express.

use std::collections::HashSet;

use super::{
    ControllerDeclaration, ConversionDeclaration, Declaration, DeclarationError, MetricDeclaration,
    MetricKind, Permission, TriggerDeclaration, WatchDeclaration, WebhookDeclaration,
};
use crate::{
    Key,
    guest::grants::HostPattern,
    resource::{check_dns_name, check_rule_name},
    text::{check_namespace, quoted},
};

const MAX_ITEMS: usize = 256;
const RESERVED_METRIC_PREFIXES: [&str; 7] = [
    "controller_runtime_",
    "davit_",
    "leader_election_",
    "process_",
    "rest_client_",
    "workqueue_",
    "__",
];

pub(super) type Validation = Result<(), DeclarationError>;

pub(super) fn at(path: &str, result: Result<(), String>) -> Validation {
    result.map_err(|problem| DeclarationError {
        path: path.into(),
        problem,
    })
}

pub(super) fn require(path: &str, holds: bool, problem: &str) -> Validation {
    at(path, if holds { Ok(()) } else { Err(problem.into()) })
}

/// Checks each item of a bounded list, and puts its position into the path of an error.
pub(super) fn each<T>(path: &str, items: &[T], check: impl Fn(&T) -> Validation) -> Validation {
    require(
        path,
        items.len() <= MAX_ITEMS,
        &format!("the list has more than {MAX_ITEMS} items"),
    )?;
    items.iter().enumerate().try_for_each(|(position, item)| {
        check(item).map_err(|error| {
            let dot = if error.path.is_empty() { "" } else { "." };
            DeclarationError {
                path: format!("{path}[{position}]{dot}{}", error.path),
                ..error
            }
        })
    })
}

pub(super) fn unique<'a>(path: &str, mut names: impl Iterator<Item = &'a String>) -> Validation {
    let mut seen = HashSet::new();
    at(
        path,
        names
            .find(|name| !seen.insert(*name))
            .map_or(Ok(()), |name| {
                Err(format!("the name {} is used twice", quoted(name)))
            }),
    )
}

/// For names that appear in metrics, logs and URLs.
fn plain_name(path: &str, name: &str) -> Validation {
    at(path, crate::text::check_plain_name(name))
}

impl Declaration {
    pub(super) fn validate(&self) -> Validation {
        require(
            "controllers",
            !self.controllers.is_empty() || self.has_webhooks(),
            "a component needs at least one controller, webhook or conversion",
        )?;
        each("controllers", &self.controllers, controller)?;
        unique(
            "controllers",
            self.controllers.iter().map(|controller| &controller.name),
        )?;
        each("webhooks", &self.webhooks, WebhookDeclaration::validate)?;
        each(
            "conversions",
            &self.conversions,
            ConversionDeclaration::validate,
        )?;
        // `call.controller` tells all of these apart.
        let conversions: Vec<_> = self
            .conversions
            .iter()
            .map(ConversionDeclaration::name)
            .collect();
        let names = self.controllers.iter().map(|controller| &controller.name);
        let names = names.chain(self.webhooks.iter().map(|webhook| &webhook.name));
        unique("webhooks", names.clone())?;
        unique("conversions", names.chain(&conversions))?;
        each("crds", &self.crds, |crd| crd.validate(&self.conversions))?;
        let crds: Vec<_> = self.crds.iter().map(|crd| crd.name().to_owned()).collect();
        unique("crds", crds.iter())?;
        each("permissions", &self.permissions, permission)?;
        each("hosts", &self.hosts, |host| {
            at(
                "",
                host.parse::<HostPattern>().map(drop).map_err(String::from),
            )
        })?;
        each("checks", &self.checks, |check| {
            plain_name("name", &check.name)
        })?;
        unique("checks", self.checks.iter().map(|check| &check.name))?;
        each("metrics", &self.metrics, metric)?;
        unique("metrics", self.metrics.iter().map(|metric| &metric.name))
    }
}

fn controller(controller: &ControllerDeclaration) -> Validation {
    plain_name("name", &controller.name)?;
    require(
        "workers",
        (1..=256).contains(&controller.workers),
        "a controller has 1 to 256 workers",
    )?;
    require(
        "resyncMs",
        controller.resync_ms.is_none_or(|period| period >= 1000),
        "the period must be at least 1000; leave it out for no resync",
    )?;
    let ordered = controller
        .backoff
        .is_none_or(|backoff| 0 < backoff.base_ms && backoff.base_ms <= backoff.max_ms);
    require(
        "backoff",
        ordered,
        "`baseMs` is at least 1, and at most `maxMs`",
    )?;
    if let Some(watchdog) = controller.watchdog {
        let times = [
            watchdog.interval_ms,
            watchdog.timeout_ms,
            watchdog.idle_timeout_ms,
        ];
        require(
            "watchdog",
            times.into_iter().flatten().all(|time| time >= 100),
            "each time is at least 100 ms",
        )?;
    }
    each("initialKeys", &controller.initial_keys, |key| {
        at("", Key::checked(&key.namespace, &key.name).map(drop))
    })?;
    each("watches", &controller.watches, watch)?;
    unique(
        "watches",
        controller.watches.iter().map(|watch| &watch.name),
    )
}

pub(super) fn watch(watch: &WatchDeclaration) -> Validation {
    plain_name("name", &watch.name)?;
    at("resource", watch.resource.validate())?;
    if let Some(namespace) = &watch.namespace {
        require(
            "namespace",
            watch.resource.namespaced,
            "this kind is cluster-scoped",
        )?;
        at("namespace", check_namespace(namespace))?;
    }
    require(
        "skipSync",
        !(watch.skip_sync && watch.triggers.is_empty()),
        "a watch that is not awaited needs a trigger",
    )?;
    each("triggers", &watch.triggers, |trigger| match trigger {
        TriggerDeclaration::Owner(owner) => at("owner", owner.validate()),
        _ => Ok(()),
    })?;
    each("indexes", &watch.indexes, |index| plain_name("", index))?;
    unique("indexes", watch.indexes.iter())
}

fn permission(permission: &Permission) -> Validation {
    for (field, value, may_be_empty) in [
        ("group", &permission.group, true),
        ("resource", &permission.resource, false),
        ("subresource", &permission.subresource, true),
    ] {
        if !(value == "*" || (may_be_empty && value.is_empty())) {
            at(field, check_dns_name(field, value))?;
        }
    }
    require(
        "verbs",
        !permission.verbs.is_empty(),
        "a permission needs at least one verb",
    )?;
    let has_only_calls = permission.verbs.iter().all(|verb| verb.is_call());
    each("names", &permission.names, |name| {
        at("", check_rule_name(name, has_only_calls))
    })?;
    each("namespaces", &permission.namespaces, |namespace| {
        at("", check_namespace(namespace))
    })
}

fn metric(metric: &MetricDeclaration) -> Validation {
    let identifier = |path, text: &str| {
        let well_formed = (1..=128).contains(&text.len())
            && !text.starts_with(|c: char| c.is_ascii_digit())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        require(
            path,
            well_formed,
            "a name must be 1 to 128 letters, digits or '_', and not start with a digit",
        )
    };
    identifier("name", &metric.name)?;
    let reserved = RESERVED_METRIC_PREFIXES
        .iter()
        .find(|prefix| metric.name.starts_with(**prefix));
    at(
        "name",
        reserved.map_or(Ok(()), |prefix| {
            Err(format!("the host reserves the prefix `{prefix}`"))
        }),
    )?;
    require(
        "help",
        (1..=1024).contains(&metric.help.len()),
        "the help text must have 1 to 1024 bytes",
    )?;
    require(
        "labels",
        metric.labels.len() <= 16,
        "a metric has at most 16 labels",
    )?;
    each("labels", &metric.labels, |label| {
        identifier("", label)?;
        require(
            "",
            !(label == "component" || label == "le" || label.starts_with("__")),
            "the host reserves this label",
        )
    })?;
    unique("labels", metric.labels.iter())?;
    require(
        "buckets",
        metric.buckets.is_empty() || metric.kind == MetricKind::Histogram,
        "only a histogram has buckets",
    )?;
    require(
        "buckets",
        metric.buckets.len() <= 64 && metric.buckets.is_sorted_by(|a, b| a < b),
        "a histogram has at most 64 buckets, in ascending order",
    )
}
