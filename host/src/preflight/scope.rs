//! Whether a resource's objects live in namespaces, as far as that is known without a cluster.

use std::{collections::BTreeMap, fmt, str::FromStr};

use davit_core::{
    ResourceType,
    guest::declaration::{Declaration, TriggerDeclaration},
    text,
};

/// Kubernetes's own API groups, each with its resources that are not namespaced.
const BUILT_IN: &[(&str, &str)] = &[
    (
        "",
        "componentstatuses groups namespaces nodes persistentvolumes users",
    ),
    (
        "admissionregistration.k8s.io",
        "mutatingadmissionpolicies mutatingadmissionpolicybindings mutatingwebhookconfigurations \
         validatingadmissionpolicies validatingadmissionpolicybindings \
         validatingwebhookconfigurations",
    ),
    ("apiextensions.k8s.io", "customresourcedefinitions"),
    ("apiregistration.k8s.io", "apiservices"),
    ("apps", ""),
    (
        "authentication.k8s.io",
        "selfsubjectreviews tokenreviews uids userextras",
    ),
    (
        "authorization.k8s.io",
        "selfsubjectaccessreviews selfsubjectrulesreviews subjectaccessreviews",
    ),
    ("autoscaling", ""),
    ("batch", ""),
    (
        "certificates.k8s.io",
        "certificatesigningrequests clustertrustbundles signers",
    ),
    ("coordination.k8s.io", ""),
    ("discovery.k8s.io", ""),
    ("events.k8s.io", ""),
    (
        "flowcontrol.apiserver.k8s.io",
        "flowschemas prioritylevelconfigurations",
    ),
    ("internal.apiserver.k8s.io", "storageversions"),
    (
        "networking.k8s.io",
        "ingressclasses ipaddresses servicecidrs",
    ),
    ("node.k8s.io", "runtimeclasses"),
    ("policy", ""),
    (
        "rbac.authorization.k8s.io",
        "clusterrolebindings clusterroles",
    ),
    (
        "resource.k8s.io",
        "deviceclasses devicetaintrules resourceslices",
    ),
    ("scheduling.k8s.io", "priorityclasses"),
    (
        "storage.k8s.io",
        "csidrivers csinodes storageclasses volumeattachments volumeattributesclasses",
    ),
    ("storagemigration.k8s.io", "storageversionmigrations"),
];

/// A resource in any version, written as kubectl does: `nodes`, `deployments.apps`.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct GroupResource {
    pub(super) group: String,
    pub(super) plural: String,
}

impl GroupResource {
    /// The resource `plural` of `group`, which is empty for the core group.
    pub fn new(group: &str, plural: &str) -> Self {
        Self {
            group: group.into(),
            plural: plural.into(),
        }
    }

    pub(super) fn is_wildcard(&self) -> bool {
        self.group == "*" || self.plural == "*"
    }
}

impl From<&ResourceType> for GroupResource {
    fn from(resource: &ResourceType) -> Self {
        Self::new(&resource.group, &resource.plural)
    }
}

impl FromStr for GroupResource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = text
            .split('.')
            .all(|label| text::check_namespace(label).is_ok());
        let parts = text.split_once('.').filter(|_| is_name);
        let (plural, group) =
            parts.ok_or("write the plural and the group, as in clusterissuers.cert-manager.io")?;
        Ok(Self::new(group, plural))
    }
}

impl fmt::Display for GroupResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}{}",
            self.plural,
            if self.group.is_empty() { "" } else { "." },
            self.group
        )
    }
}

/// Which resources are namespaced, according to the operator or the cluster.
#[derive(Default)]
pub(super) struct Scopes(pub(super) BTreeMap<GroupResource, bool>);

impl Scopes {
    /// The guest's declaration is consulted last. Otherwise a guest could get Secrets into a
    /// ClusterRole by declaring them cluster-scoped.
    pub(super) fn is_namespaced(
        &self,
        resource: &GroupResource,
        declaration: &Declaration,
    ) -> Option<bool> {
        let built_in = || {
            let (_, cluster_scoped) = BUILT_IN
                .iter()
                .find(|(group, _)| *group == resource.group)?;
            Some(
                !cluster_scoped
                    .split_whitespace()
                    .any(|plural| plural == resource.plural),
            )
        };
        let declared = || {
            let watches = declaration.watches();
            let owners = watches
                .clone()
                .flat_map(|watch| &watch.triggers)
                .filter_map(|trigger| match trigger {
                    TriggerDeclaration::Owner(owner) => Some(owner),
                    _ => None,
                });
            let rules = declaration
                .webhooks
                .iter()
                .flat_map(|webhook| &webhook.rules);
            let mut kinds = watches
                .map(|watch| &watch.resource)
                .chain(owners)
                .chain(rules.map(|rule| &rule.resource));
            kinds
                .find(|kind| kind.group == resource.group && kind.plural == resource.plural)
                .map(|kind| kind.namespaced)
        };
        if resource.is_wildcard() {
            return None;
        } else if resource.group == "extensions.gardener.cloud" && resource.plural == "dnsrecords" {
            // The DNS owner check reads these.
            return Some(true);
        }
        self.0
            .get(resource)
            .copied()
            .or_else(built_in)
            .or_else(declared)
    }
}
