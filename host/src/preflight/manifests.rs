//! What a host needs, as a ServiceAccount, roles and bindings.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    GroupResource, Survey,
    load::offline_namespace,
    needs::{Access, Needs},
    scope::Scopes,
};
use crate::Builder;

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// The least RBAC of a host.
pub struct Rbac {
    /// The ServiceAccount, then a role and its binding for the cluster and for each namespace in
    /// order of name.
    pub objects: Vec<Value>,
    /// Where the RBAC may allow less than a component declared.
    pub warnings: Vec<String>,
}

/// The RBAC that the host of `builder` needs as `service_account`, for the components that `survey`
/// has loaded.
pub fn rbac(
    builder: &Builder,
    survey: &Survey,
    service_account: &str,
    cluster_scoped: &[GroupResource],
) -> Result<Rbac, String> {
    let namespace = offline_namespace(&builder.options);
    let scopes = Scopes(
        cluster_scoped
            .iter()
            .map(|resource| (resource.clone(), false))
            .collect(),
    );
    let mut needs = Needs::of_host(&builder.options, namespace);
    needs.add_tenants(&survey.tenants, &builder.options, namespace);
    for component in &survey.loaded {
        let name = &component.config.name;
        needs
            .add_component(component, &scopes)
            .map_err(|problem| format!("{name}: {problem}"))?;
        needs.add_webhooks(component, &builder.options);
    }
    let warnings = needs
        .warnings
        .iter()
        .map(|(component, warning)| format!("{component}: {warning}"))
        .collect();
    Ok(Rbac {
        objects: objects(needs.least(), namespace, service_account),
        warnings,
    })
}

fn objects<'a>(needs: impl Iterator<Item = &'a Access>, home: &str, account: &str) -> Vec<Value> {
    let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
    needs.for_each(|access| {
        by_namespace
            .entry(access.namespace.as_deref())
            .or_default()
            .push(access)
    });
    // The name includes the account's namespace, so that two hosts never overwrite each other's
    // roles.
    let name = format!("davit:{home}:{account}");
    let mut objects = vec![json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": account, "namespace": home},
    })];
    for (namespace, needs) in by_namespace {
        let (kind, metadata) = match namespace {
            Some(namespace) => ("Role", json!({"name": name, "namespace": namespace})),
            None => ("ClusterRole", json!({"name": name})),
        };
        let api_version = format!("{RBAC_GROUP}/v1");
        objects.push(json!({
            "apiVersion": api_version,
            "kind": kind,
            "metadata": metadata,
            "rules": rules(&needs),
        }));
        objects.push(json!({
            "apiVersion": api_version,
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC_GROUP, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": home}],
        }));
    }
    objects
}

/// For each resource, a rule for all its objects and one for each set of names that share their
/// verbs.
fn rules(needs: &[&Access]) -> Vec<Value> {
    let mut verbs = BTreeMap::<_, BTreeSet<_>>::new();
    for access in needs {
        verbs
            .entry((&access.resource, &access.subresource, &access.name))
            .or_default()
            .insert(access.verb);
    }
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for ((resource, subresource, name), verbs) in verbs {
        names
            .entry((resource, subresource, name.is_some(), verbs))
            .or_default()
            .extend(name);
    }
    let rule =
        |((resource, subresource, _, verbs), names): ((&GroupResource, &String, _, _), Vec<_>)| {
            let slash = if subresource.is_empty() { "" } else { "/" };
            let path = format!("{}{slash}{subresource}", resource.plural);
            let mut rule =
                json!({"apiGroups": [resource.group], "resources": [path], "verbs": verbs});
            if !names.is_empty() {
                rule["resourceNames"] = json!(names);
            }
            rule
        };
    names.into_iter().map(rule).collect()
}
