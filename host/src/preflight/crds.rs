//! The CRDs that components carry: as manifests, and compared with a cluster's.

use std::collections::BTreeMap;

use davit_core::guest::declaration::{Crd, Declaration};
use serde_json::{Value, json};

use super::{Severity, Survey, load::offline_namespace};
use crate::{
    Builder,
    webhooks::{
        options::Address,
        path::WebhookPath,
        registration::crd_plan::{name_of, stored_versions, versions, webhook_conversion},
    },
};

const MAX_FIELDS_SHOWN: usize = 8;

/// The CRDs of a run.
pub struct Crds {
    /// In order of name.
    pub objects: Vec<Value>,
    /// Where a CRD lacks its conversion.
    pub warnings: Vec<String>,
}

/// The CRDs that the components of `survey` carry. A conversion points at the host of `builder`,
/// which adds its CA when it runs.
pub fn crds(builder: &Builder, survey: &Survey) -> Result<Crds, String> {
    let endpoint = builder
        .options
        .webhooks
        .as_ref()
        .and_then(|webhooks| webhooks.endpoint.clone());
    let address = endpoint.map(|endpoint| Address {
        endpoint,
        namespace: offline_namespace(&builder.options).into(),
        port: 443,
    });
    let (mut by_name, mut warnings) = (BTreeMap::new(), Vec::new());
    for loaded in &survey.loaded {
        let component = &loaded.config.name;
        for crd in &loaded.declaration.crds {
            let (name, mut spec) = (crd.name(), crd.spec().clone());
            spec.as_object_mut().map(|spec| spec.remove("conversion"));
            match (is_converted(&loaded.declaration, name), &address) {
                (false, _) => {}
                (true, Some(address)) => {
                    let path = WebhookPath { type_: None, component, name };
                    spec["conversion"] = webhook_conversion(address.client_config(&path.to_string()));
                }
                (true, None) => warnings.push(format!(
                    "{component}: {name} is printed without its conversion, so its versions would be taken for one another; pass --webhook-service or --webhook-url"
                )),
            }
            if let Some((other, _)) = by_name
                .insert(name, (component, spec.clone()))
                .filter(|(_, other)| *other != spec)
            {
                return Err(format!(
                    "{other} and {component} carry different definitions of {name}; run only one of them"
                ));
            }
        }
    }
    let object = |(name, (_, spec))| json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": name}, "spec": spec});
    let mut objects: Vec<_> = by_name.into_iter().map(object).collect();
    objects.extend(survey.has_tenants().then(crate::tenants::crd));
    objects.sort_by(|a, b| {
        a["metadata"]["name"]
            .as_str()
            .cmp(&b["metadata"]["name"].as_str())
    });
    Ok(Crds { objects, warnings })
}

fn is_converted(declaration: &Declaration, crd: &str) -> bool {
    declaration
        .conversions
        .iter()
        .any(|conversion| conversion.name() == crd)
}

/// The versions of `live` that the component must convert, and cannot.
pub(super) fn unconverted(declaration: &Declaration, name: &str, live: &Value) -> Vec<String> {
    let conversion = declaration
        .conversions
        .iter()
        .find(|conversion| conversion.name() == name);
    let stored = stored_versions(live).into_iter();
    stored
        .filter(|version| {
            conversion.is_some_and(|conversion| !conversion.versions.contains(version))
        })
        .collect()
}

/// How the cluster's CRD falls short of the one that a component carries.
pub(super) fn differences(carried: &Crd, live: &Value) -> Vec<(Severity, String)> {
    let mut found = Vec::new();
    for wanted in carried
        .versions()
        .iter()
        .filter(|version| version["served"] == true)
    {
        let name = name_of(wanted);
        let served = versions(&live["spec"])
            .iter()
            .find(|version| name_of(version) == name && version["served"] == true);
        let Some(served) = served else {
            found.push((Severity::Error, format!("does not serve {name}")));
            continue;
        };
        if wanted["storage"] == true && served["storage"] != true {
            found.push((Severity::Warning, format!("does not store {name}")));
        }
        for subresource in ["status", "scale"] {
            if !wanted["subresources"][subresource].is_null()
                && served["subresources"][subresource].is_null()
            {
                found.push((
                    Severity::Error,
                    format!("lacks the subresource {subresource} in {name}"),
                ));
            }
        }
        let mut fields = Vec::new();
        pruned_fields(
            &wanted["schema"]["openAPIV3Schema"],
            &served["schema"]["openAPIV3Schema"],
            "",
            &mut fields,
        );
        if !fields.is_empty() {
            let rest = fields.len().saturating_sub(MAX_FIELDS_SHOWN);
            let rest = if rest > 0 {
                format!(" and {rest} more")
            } else {
                String::new()
            };
            fields.truncate(MAX_FIELDS_SHOWN);
            found.push((
                Severity::Error,
                format!("would prune {}{rest} in {name}", fields.join(", ")),
            ));
        }
    }
    found
}

/// The fields of `wanted` that the API server would drop under the schema `live`.
fn pruned_fields(wanted: &Value, live: &Value, path: &str, found: &mut Vec<String>) {
    let keeps_unknown = live["x-kubernetes-preserve-unknown-fields"] == true
        || live["additionalProperties"] == true;
    for (name, wanted) in wanted["properties"].as_object().into_iter().flatten() {
        let is_built_in =
            path.is_empty() && ["apiVersion", "kind", "metadata"].contains(&name.as_str());
        let field = format!("{path}.{name}");
        match [&live["properties"][name], &live["additionalProperties"]]
            .into_iter()
            .find(|schema| schema.is_object())
        {
            _ if is_built_in => {}
            Some(live) => pruned_fields(wanted, live, &field, found),
            None if keeps_unknown => {}
            None => found.push(field),
        }
    }
    for (key, step) in [("items", "[]"), ("additionalProperties", ".*")] {
        if live[key].is_object() {
            pruned_fields(&wanted[key], &live[key], &format!("{path}{step}"), found);
        } else if wanted[key].is_object() && !keeps_unknown {
            found.push(format!("{path}{step}"));
        }
    }
}
