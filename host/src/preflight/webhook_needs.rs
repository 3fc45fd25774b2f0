//! The calls that a host makes for webhooks and CRDs.

use davit_core::{ResourceType, guest::grants::Namespaces};

use super::{
    Loaded,
    needs::{Needs, Purpose},
};
use crate::{
    Options,
    webhooks::{
        own_objects::HostId,
        registration::{configurations, crds},
    },
};

impl Needs {
    pub(super) fn add_webhook_server(&mut self, options: &Options, namespace: &str) {
        let (host, purpose) = (
            HostId::of(options, namespace),
            Purpose::Host("its webhooks"),
        );
        if options
            .webhooks
            .as_ref()
            .is_some_and(|webhooks| webhooks.uses_secret())
        {
            self.add_own_object(
                ("", "secrets"),
                (Some(namespace), host.secret_name()),
                &["create", "get", "patch", "update"],
                &purpose,
            );
        }
        if options.registers_webhooks() {
            self.add_list(&crds::resource(), Namespaces::All, &purpose);
        }
        for kind in configurations::TYPES
            .map(configurations::resource)
            .iter()
            .filter(|_| options.registers_webhooks())
        {
            let verbs = ["create", "delete", "get", "patch", "update"];
            self.add_own_object(
                (&kind.group, &kind.plural),
                (None, host.configuration_name()),
                &verbs,
                &purpose,
            );
        }
    }

    /// What the host does for one component's webhooks and CRDs.
    pub(super) fn add_webhooks(
        &mut self,
        Loaded {
            config,
            declaration,
            ..
        }: &Loaded,
        options: &Options,
    ) {
        let (kind, purpose) = (crds::resource(), Purpose::Component(config.name.clone()));
        let mut add_crd = |name, verbs| {
            self.add_own_object((&kind.group, &kind.plural), (None, name), verbs, &purpose)
        };
        for conversion in declaration
            .conversions
            .iter()
            .filter(|_| options.registers_webhooks())
        {
            add_crd(conversion.name(), &["get", "update"][..]);
        }
        for crd in declaration
            .crds
            .iter()
            .filter(|_| config.applies_crds(options))
        {
            add_crd(crd.name().into(), &["create", "get", "patch", "update"]);
        }

        if config.shadow.limits(options.shadow).is_none() {
            return;
        }
        // A shadow run lists the objects that it shows to webhooks.
        let grants = config.webhook_grants();
        for webhook in &declaration.webhooks {
            for rule in webhook
                .rules
                .iter()
                .filter(|rule| rule.covers_stored_objects())
            {
                self.add_list(&rule.resource, grants.reach(webhook.type_, rule), &purpose);
            }
            if !webhook.namespace_selector.is_empty() {
                self.add_list(
                    &ResourceType::cluster_scoped("v1", "Namespace", "namespaces"),
                    Namespaces::All,
                    &purpose,
                );
            }
        }
        for conversion in &declaration.conversions {
            self.add_list(&conversion.resource, Namespaces::All, &purpose);
        }
    }
}
