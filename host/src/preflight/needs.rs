//! Every call that a host may make to the API server, in RBAC's terms.
//!
//! Discovery is left out, since it is open to every authenticated user.

use std::collections::{BTreeMap, BTreeSet};

use davit_core::{
    ResourceType,
    guest::declaration::{Permission, Verb},
    guest::grants::Namespaces,
};

use super::{GroupResource, Loaded, scope::Scopes};
use crate::{Options, components::store::config_map::config_map_name};

/// A guest chooses its names, namespaces and verbs, and each combination is one access.
const MAX_ACCESSES: usize = 50_000;

/// One verb on some objects.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Access {
    pub(super) resource: GroupResource,
    pub(super) subresource: String,
    /// `None` for all, and for a cluster-scoped kind.
    pub(super) namespace: Option<String>,
    /// `None` for all.
    pub(super) name: Option<String>,
    pub(super) verb: &'static str,
}

impl Access {
    /// Such as `secrets "login" in team-a`.
    pub(super) fn objects(&self) -> String {
        let slash = if self.subresource.is_empty() { "" } else { "/" };
        let name = self
            .name
            .as_ref()
            .map(|name| format!(" {name:?}"))
            .unwrap_or_default();
        let place = self
            .namespace
            .as_ref()
            .map_or("across the cluster".into(), |namespace| {
                format!("in {namespace}")
            });
        format!("{}{slash}{}{name} {place}", self.resource, self.subresource)
    }

    /// This access, and every wider access that includes it under RBAC.
    fn widenings(&self) -> Vec<Self> {
        let steps: [fn(&mut Self); 5] = [
            |access| access.namespace = None,
            |access| access.name = None,
            |access| access.resource.group = "*".into(),
            |access| access.resource.plural = "*".into(),
            |access| (access.resource.plural, access.subresource) = ("*".into(), String::new()),
        ];
        let mut all = vec![self.clone()];
        for step in steps {
            let mut wider = all.clone();
            wider.iter_mut().for_each(step);
            all.extend(wider);
        }
        all
    }
}

/// Why an access is needed.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Purpose {
    Component(String),
    Host(&'static str),
    /// Optional: a host works without this access.
    FindingWorkload,
    /// Optional too, since 0.1 ran without it.
    RolloutRecord,
    /// Optional for the same reason.
    ClientCertificates,
}

#[derive(Default)]
pub(super) struct Needs {
    pub(super) purposes: BTreeMap<Access, BTreeSet<Purpose>>,
    /// With the component's name.
    pub(super) warnings: BTreeSet<(String, String)>,
}

/// Verbs on one resource. Empty lists stand for all.
#[derive(Clone, Copy, Default)]
pub(super) struct Rule<'a> {
    pub(super) group: &'a str,
    pub(super) plural: &'a str,
    pub(super) subresource: &'a str,
    pub(super) verbs: &'a [&'static str],
    pub(super) namespaces: &'a [String],
    pub(super) names: &'a [String],
}

impl<'a> Rule<'a> {
    pub(super) fn new(
        group: &'a str,
        plural: &'a str,
        verbs: &'a [&'static str],
        namespaces: &'a [String],
    ) -> Self {
        Self {
            group,
            plural,
            verbs,
            namespaces,
            ..Self::default()
        }
    }

    pub(super) fn events(namespaces: &'a [String]) -> Self {
        Self::new("", "events", &["create", "patch"], namespaces)
    }
}

impl Needs {
    /// What a host in `namespace` needs for itself.
    pub(super) fn of_host(options: &Options, namespace: &str) -> Self {
        let (mut needs, own) = (Self::default(), [namespace.to_owned()]);
        needs.add(Rule::events(&own), &Purpose::Host("its own events"));
        needs.add(
            Rule::new("", "pods", &["get"], &own),
            &Purpose::FindingWorkload,
        );
        needs.add(
            Rule::new("apps", "replicasets", &["get"], &own),
            &Purpose::FindingWorkload,
        );
        if let Some(election) = &options.election {
            let place = [election
                .namespace
                .as_deref()
                .unwrap_or(namespace)
                .to_owned()];
            // A standby follows the Lease with a selector on its name, which RBAC honours.
            let mut verbs = &["create", "get", "list", "update", "watch"][..];
            let (mut names, mut purpose) = (
                std::slice::from_ref(&election.id),
                Purpose::Host("leader election"),
            );
            let mut record_purpose = Purpose::RolloutRecord;
            if election.sharding {
                // Each replica's Lease has a name of its own.
                verbs = &["create", "delete", "get", "list", "update", "watch"];
                (names, purpose) = (&[], Purpose::Host("--sharding"));
                record_purpose = purpose.clone();
            }
            needs.add(
                Rule {
                    names,
                    ..Rule::new("coordination.k8s.io", "leases", verbs, &place)
                },
                &purpose,
            );
            needs.add(Rule::events(&place), &purpose);
            let record = (Some(namespace), config_map_name(&election.id));
            needs.add_own_object(
                ("", "configmaps"),
                record,
                &["create", "get", "patch"],
                &record_purpose,
            );
        }
        needs.add_webhook_server(options, namespace);
        if options.metrics_auth.authenticate && options.reviews_callers() {
            let (namespace, name) = davit_cluster::CLIENT_CA_CONFIG_MAP;
            needs.add_own_object(
                ("", "configmaps"),
                (Some(namespace), name.into()),
                &["get"],
                &Purpose::ClientCertificates,
            );
        }
        for (wanted, group, plural) in [
            (
                options.metrics_auth.authenticate,
                "authentication.k8s.io",
                "tokenreviews",
            ),
            (
                options.metrics_auth.authorize,
                "authorization.k8s.io",
                "subjectaccessreviews",
            ),
        ] {
            if wanted && options.reviews_callers() {
                needs.add(
                    Rule::new(group, plural, &["create"], &[]),
                    &Purpose::Host("--metrics-secure"),
                );
            }
        }
        needs
    }

    /// Adds what a component may do within its grants. Fails if a run would refuse the component.
    pub(super) fn add_component(
        &mut self,
        component: &Loaded,
        scopes: &Scopes,
    ) -> Result<(), String> {
        let Loaded {
            config,
            declaration,
            ..
        } = component;
        let grants = config.admit(declaration)?;
        let size = |permission: &Permission| {
            let namespaces = if permission.namespaces.is_empty() {
                &config.namespaces
            } else {
                &permission.namespaces
            };
            permission.verbs.len() * permission.names.len().max(1) * namespaces.len().max(1)
        };
        if grants.permissions().map(size).sum::<usize>() > MAX_ACCESSES {
            return Err(format!(
                "its permissions come to more than {MAX_ACCESSES} verbs on objects; declare fewer"
            ));
        }
        let purpose = Purpose::Component(config.name.clone());
        for watch in declaration.watches() {
            let resource = GroupResource::from(&watch.resource);
            if scopes.is_namespaced(&resource, declaration) != Some(watch.resource.namespaced) {
                return Err(format!(
                    "the watch {} has the wrong scope for {resource}; \
                     declare it with namespaced: {}",
                    watch.name, !watch.resource.namespaced
                ));
            }
            let names = Vec::from_iter(watch.field_selector.only_name().map(String::from));
            if let Some(namespaces) = listed(grants.watch_namespaces(watch)) {
                let rule = Rule::new(
                    &resource.group,
                    &resource.plural,
                    &["list", "watch"],
                    &namespaces,
                );
                self.add(
                    Rule {
                        names: &names,
                        ..rule
                    },
                    &purpose,
                );
            }
        }
        // The DNS owner check's call is among these.
        grants
            .permissions()
            .for_each(|permission| self.add_permission(permission, component, scopes));
        if let Some(namespaces) = listed(grants.event_namespaces()) {
            self.add(Rule::events(&namespaces), &purpose);
        }
        Ok(())
    }

    /// The host creates its own objects by an apply, so even `create` can be limited to the name.
    pub(super) fn add_own_object(
        &mut self,
        (group, plural): (&str, &str),
        (namespace, name): (Option<&str>, String),
        verbs: &[&'static str],
        purpose: &Purpose,
    ) {
        for &verb in verbs {
            let access = Access {
                resource: GroupResource::new(group, plural),
                subresource: String::new(),
                namespace: namespace.map(Into::into),
                name: Some(name.clone()),
                verb,
            };
            self.purposes
                .entry(access)
                .or_default()
                .insert(purpose.clone());
        }
    }

    /// `list` on a kind, wherever `namespaces` allows.
    pub(super) fn add_list(
        &mut self,
        kind: &ResourceType,
        namespaces: Namespaces,
        purpose: &Purpose,
    ) {
        if let Some(namespaces) = listed(namespaces) {
            self.add(
                Rule::new(&kind.group, &kind.plural, &["list"], &namespaces),
                purpose,
            );
        }
    }

    fn add_permission(&mut self, permission: &Permission, component: &Loaded, scopes: &Scopes) {
        let Loaded {
            config,
            declaration,
            ..
        } = component;
        let resource = GroupResource::new(&permission.group, &permission.resource);
        let mut warn = |warning| self.warnings.insert((config.name.clone(), warning));
        let scope = scopes.is_namespaced(&resource, declaration);
        let namespaces = match (scope, &*permission.namespaces) {
            (Some(false), []) => Vec::new(),
            (scope, []) => {
                if scope.is_none() && !config.namespaces.is_empty() {
                    warn(if resource.is_wildcard() {
                        format!(
                            "{resource} is allowed in its namespaces alone; \
                             declare cluster-scoped kinds by name"
                        )
                    } else {
                        format!(
                            "{resource} is taken to be namespaced; if it is not, \
                             pass --cluster-scoped {resource}"
                        )
                    });
                }
                config.namespaces.clone()
            }
            (_, own) => own.to_vec(),
        };
        let subresource = match &*permission.subresource {
            "*" if resource.plural != "*" => {
                warn(format!(
                    "RBAC has no wildcard for the subresources of {resource}; declare each by name"
                ));
                ""
            }
            "*" => "",
            subresource => subresource,
        };
        // A permission limited to names or a subresource allows no call on a collection.
        let has_collections = permission.names.is_empty() && subresource.is_empty();
        let usable =
            |verb: &&Verb| has_collections || !matches!(verb, Verb::List | Verb::DeleteCollection);
        // The host refuses a namespaced call on a cluster-scoped kind, so that needs no rule. But
        // a ClusterRole is bound, and a policy is used, in the namespace of the object written.
        let is_misplaced = scope == Some(false) && !namespaces.is_empty();
        let verbs: Vec<_> = permission
            .verbs
            .iter()
            .filter(usable)
            .filter(|verb| !is_misplaced || matches!(verb, Verb::Bind | Verb::Use))
            .map(|verb| verb.name())
            .collect();
        let rule = Rule::new(&resource.group, &resource.plural, &verbs, &namespaces);
        self.add(
            Rule {
                subresource,
                names: &permission.names,
                ..rule
            },
            &Purpose::Component(config.name.clone()),
        );
    }

    pub(super) fn add(&mut self, rule: Rule<'_>, purpose: &Purpose) {
        fn each(list: &[String]) -> impl Iterator<Item = Option<String>> {
            list.iter()
                .cloned()
                .map(Some)
                .chain(list.is_empty().then_some(None))
        }
        for &verb in rule.verbs {
            // A new object's name is in the body, which RBAC does not read.
            let names = if verb == "create" && rule.subresource.is_empty() {
                &[]
            } else {
                rule.names
            };
            for (namespace, name) in each(rule.namespaces)
                .flat_map(|namespace| each(names).map(move |name| (namespace.clone(), name)))
            {
                let resource = GroupResource::new(rule.group, rule.plural);
                let access = Access {
                    resource,
                    subresource: rule.subresource.into(),
                    namespace,
                    name,
                    verb,
                };
                self.purposes
                    .entry(access)
                    .or_default()
                    .insert(purpose.clone());
            }
        }
    }

    /// The accesses that are not included in a wider one.
    pub(super) fn least(&self) -> impl Iterator<Item = &Access> {
        let is_included = |access: &Access| {
            access
                .widenings()
                .iter()
                .any(|wide| wide != access && self.purposes.contains_key(wide))
        };
        self.purposes
            .keys()
            .filter(move |access| !is_included(access))
    }
}

/// The namespaces as a [`Rule`] lists them, or `None` if no namespace is allowed.
fn listed(namespaces: Namespaces) -> Option<Vec<String>> {
    match namespaces {
        Namespaces::All => Some(Vec::new()),
        Namespaces::Only(names) => (!names.is_empty()).then(|| names.into_iter().collect()),
    }
}
