//! The calls that a host may make for its tenants. Their Components are not known yet, so these are
//! all that the tenants' grants allow.

use davit_core::guest::grants::Grant;

use super::needs::{Needs, Purpose, Rule};
use crate::{
    Options, components::store::config_map::tenant_config_map_name, config::Tenant, tenants,
    webhooks::registration::crds,
};

const PURPOSE: Purpose = Purpose::Host("its tenants");

impl Needs {
    pub(super) fn add_tenants(&mut self, all: &[Tenant], options: &Options, home: &str) {
        let (kind, crd_kind) = (tenants::resource(), crds::resource());
        for tenant in all {
            let own = &tenant.namespaces;
            self.add(
                Rule::new(&kind.group, &kind.plural, &["list", "watch"], own),
                &PURPOSE,
            );
            self.add(
                Rule {
                    subresource: "status",
                    ..Rule::new(&kind.group, &kind.plural, &["update"], own)
                },
                &PURPOSE,
            );
            self.add(Rule::new("", "secrets", &["list", "watch"], own), &PURPOSE);
            for (election, namespace) in options
                .election
                .iter()
                .flat_map(|election| own.iter().map(move |namespace| (election, namespace)))
            {
                let record = (Some(home), tenant_config_map_name(&election.id, namespace));
                self.add_own_object(
                    ("", "configmaps"),
                    record,
                    &["create", "get", "patch"],
                    &PURPOSE,
                );
            }
            for name in &tenant.crds {
                self.add_own_object(
                    (&crd_kind.group, &crd_kind.plural),
                    (None, name.clone()),
                    &["create", "get", "patch", "update"],
                    &PURPOSE,
                );
            }

            let reach = if tenant.acts_everywhere() {
                Vec::new()
            } else {
                [&own[..], &tenant.acts_in].concat()
            };
            self.add(Rule::events(&reach), &PURPOSE);
            let confined = |line: &Grant| {
                if reach.is_empty() {
                    Some(line.clone())
                } else {
                    line.confined_to(&reach)
                }
            };
            for line in tenant
                .grants
                .iter()
                .filter_map(confined)
                .chain(tenant.cluster_grants.clone())
            {
                self.add_grant(&line);
            }
        }
    }

    fn add_grant(&mut self, line: &Grant) {
        let Grant::Rule(rule) = line else { return };
        let plain = Rule::new(&rule.group, &rule.resource, &[], &rule.namespaces);
        let verbs = rule.rbac_verbs();
        // A shadow run lists the objects that it shows to webhooks.
        if verbs.len() < rule.verbs.len() {
            self.add(
                Rule {
                    verbs: &["list"],
                    ..plain
                },
                &PURPOSE,
            );
        }
        let subresources = match (&*rule.resource, &*rule.subresource) {
            ("*", "*") => vec![""],
            // RBAC has no wildcard for the subresources of one resource.
            (_, "*") => vec!["", "finalizers", "scale", "status"],
            (_, subresource) => vec![subresource],
        };
        for subresource in subresources {
            self.add(
                Rule {
                    subresource,
                    verbs: &verbs,
                    names: &rule.names,
                    ..plain
                },
                &PURPOSE,
            );
        }
    }
}
