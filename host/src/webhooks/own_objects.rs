//! The objects that a host needs in order to start. They never pass through its webhooks, which
//! are down at that time.

use davit_core::{ResourceType, guest::declaration::WebhookDeclaration};
use serde_json::{Value, json};

use super::options::Endpoint;
use crate::{Options, components::store::config_map::config_map_name};

/// Whatever makes, runs or replaces the host's pods.
const WORKLOAD_KINDS: [(&str, &str); 6] = [
    ("", "pods"),
    ("", "serviceaccounts"),
    ("apps", "replicasets"),
    ("apps", "deployments"),
    ("apps", "statefulsets"),
    ("apps", "daemonsets"),
];

/// What all replicas of one host have in common, and what they name their objects by.
#[derive(Clone)]
pub(crate) struct HostId {
    pub(crate) namespace: String,
    pub(crate) id: String,
}

impl HostId {
    pub(crate) fn of(options: &Options, namespace: &str) -> Self {
        let own = options
            .webhooks
            .as_ref()
            .and_then(|webhooks| webhooks.id.as_deref());
        let id = own.or(options
            .election
            .as_ref()
            .map(|election| election.id.as_str()));
        Self {
            namespace: namespace.into(),
            id: id.unwrap_or("davit").into(),
        }
    }

    pub(crate) fn secret_name(&self) -> String {
        format!("{}-webhook-tls", self.id)
    }

    /// Of both the mutating and the validating configuration.
    pub(crate) fn configuration_name(&self) -> String {
        format!("davit.{}.{}", self.namespace, self.id)
    }

    /// What a CRD's annotation says before the name of the component that manages it.
    pub(crate) fn owner_prefix(&self) -> String {
        format!("{}/{}/", self.namespace, self.id)
    }
}

pub(crate) struct OwnObjects {
    namespace: String,
    /// A group, a plural, and a name or `None` for all.
    objects: Vec<(&'static str, &'static str, Option<String>)>,
}

impl OwnObjects {
    pub(crate) fn of(options: &Options, namespace: &str) -> Self {
        let mut objects = vec![(
            "",
            "secrets",
            Some(HostId::of(options, namespace).secret_name()),
        )];
        if let Some(election) = &options.election {
            objects.push(("", "configmaps", Some(config_map_name(&election.id))));
        }
        let webhooks = options.webhooks.clone().unwrap_or_default();
        if !webhooks.admits_own_pods {
            objects.extend(WORKLOAD_KINDS.map(|(group, plural)| (group, plural, None)));
        }
        if let Some(Endpoint::Service { name, .. }) = webhooks.endpoint {
            objects.extend([
                ("", "services", Some(name.clone())),
                ("", "endpoints", Some(name)),
                ("discovery.k8s.io", "endpointslices", None),
            ]);
        }
        Self {
            namespace: namespace.into(),
            objects,
        }
    }

    pub(crate) fn contain(
        &self,
        (group, plural): (&str, &str),
        namespace: &str,
        name: &str,
    ) -> bool {
        namespace == self.namespace
            && self
                .objects
                .iter()
                .any(|(own_group, own_plural, own_name)| {
                    (*own_group, *own_plural) == (group, plural)
                        && own_name.as_deref().is_none_or(|own| own == name)
                })
    }

    /// The match condition that keeps these objects from `webhook`, if its rules cover any.
    pub(super) fn match_condition(&self, webhook: &WebhookDeclaration) -> Option<Value> {
        let is_covered = |group: &str, plural: &str| {
            let is_it = |kind: &ResourceType| kind.group == group && kind.plural == plural;
            webhook.rules.iter().any(|rule| is_it(&rule.resource))
        };
        let covered = self
            .objects
            .iter()
            .filter(|(group, plural, _)| is_covered(group, plural));
        // All of these names are DNS names, so they need no escaping.
        let tests = covered.map(|(group, plural, name)| {
            let name = name.as_ref().map(|name| format!(" && has(request.name) && request.name == '{name}'"));
            format!("(request.resource.group == '{group}' && request.resource.resource == '{plural}'{})", name.unwrap_or_default())
        });
        let (tests, namespace) = (Vec::from_iter(tests).join(" || "), &self.namespace);
        (!tests.is_empty()).then(|| {
            json!({
                "name": "davit.example/not-the-host",
                "expression": format!("!(has(request.namespace) && request.namespace == '{namespace}' && ({tests}))"),
            })
        })
    }
}
