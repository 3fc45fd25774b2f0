//! Which requests a component's webhooks may see.

use super::{Grant, Namespaces, Rule, among};
use crate::{
    ResourceType,
    guest::declaration::{Declaration, WebhookRule, WebhookType},
    webhook::AdmissionRequest,
};

/// The operator's `namespaces` and `grants`, as they bear on webhooks. They do not depend on a
/// declaration, so an edit holds at once for whichever revision answers.
#[derive(Clone, Debug, PartialEq)]
pub struct WebhookGrants {
    rules: Vec<Rule>,
    has_operator_grants: bool,
    namespaces: Namespaces,
}

fn line(verb: &str, resource: &ResourceType, subresource: &str) -> Rule {
    Rule {
        subresource: subresource.into(),
        ..Rule::new(&resource.group, &resource.plural, &[verb])
    }
}

/// The lines that a declaration's webhooks and conversions need, each with its kind.
pub(super) fn needs(declaration: &Declaration) -> impl Iterator<Item = (Rule, &ResourceType)> {
    let rules = declaration.webhooks.iter().flat_map(|webhook| {
        let need = |rule| (line_of(webhook.type_, rule), &rule.resource);
        webhook.rules.iter().map(need)
    });
    let kinds = declaration
        .conversions
        .iter()
        .map(|conversion| &conversion.resource);
    rules.chain(kinds.map(|kind| (line("convert", kind, ""), kind)))
}

fn line_of(type_: WebhookType, rule: &WebhookRule) -> Rule {
    line(type_.verb(), &rule.resource, &rule.subresource)
}

impl WebhookGrants {
    /// `namespaces` is empty for all, and `grants` is `None` for anything.
    pub fn new(namespaces: &[String], grants: Option<&[Grant]>) -> Self {
        Self {
            rules: Rule::of_operator(grants),
            has_operator_grants: grants.is_some(),
            namespaces: Namespaces::listed(namespaces),
        }
    }

    /// The namespaces whose requests a rule may get. A granted cluster-scoped kind gives `All`.
    pub fn reach(&self, type_: WebhookType, rule: &WebhookRule) -> Namespaces {
        self.namespaces_of(&line_of(type_, rule), rule.resource.namespaced, |_| true)
    }

    /// Whether a webhook may see `request`, if its object is called `name`.
    pub fn allow(&self, type_: WebhookType, request: &AdmissionRequest, name: &str) -> bool {
        let wanted = Rule {
            subresource: request.subresource().into(),
            ..Rule::new(request.group(), request.plural(), &[type_.verb()])
        };
        // The scope is the request's, since a guest could declare it wrongly.
        let namespace = request.namespace();
        self.namespaces_of(&wanted, !namespace.is_empty(), |rule| {
            among(&rule.names, name)
        })
        .contains(namespace)
    }

    /// Whether the component may convert `resource`, which means seeing all its objects.
    pub fn allow_conversion(&self, resource: &ResourceType) -> bool {
        // Taken to be namespaced, since a guest could declare the scope wrongly.
        let whole = self.namespaces_of(&line("convert", resource, ""), true, |rule| {
            rule.names.is_empty()
        });
        whole == Namespaces::All
    }

    fn namespaces_of(
        &self,
        wanted: &Rule,
        is_namespaced: bool,
        counts: impl Fn(&Rule) -> bool,
    ) -> Namespaces {
        let covering = self
            .rules
            .iter()
            .filter(|rule| rule.covers(wanted, &wanted.verbs[0]) && counts(rule));
        let granted = covering
            .map(|rule| Namespaces::listed(&rule.namespaces))
            .fold(Namespaces::NONE, Namespaces::or);
        if is_namespaced {
            return granted.and(self.namespaces.clone());
        }
        // A component that is held to namespaces needs a line of its own for a cluster-scoped kind.
        let may_leave_namespaces = self.has_operator_grants || self.namespaces == Namespaces::All;
        match granted {
            Namespaces::All if may_leave_namespaces => Namespaces::All,
            _ => Namespaces::NONE,
        }
    }

    /// The lines that `declaration` lacks. Fails if no line would help.
    pub(super) fn missing_for(&self, declaration: &Declaration) -> Result<Vec<Rule>, String> {
        let mut missing = Vec::new();
        for (line, resource) in needs(declaration) {
            let is_conversion = line.verbs == ["convert"];
            let is_granted = match is_conversion {
                true => self.allow_conversion(resource),
                false => {
                    self.namespaces_of(&line, resource.namespaced, |_| true) != Namespaces::NONE
                }
            };
            if is_granted {
                continue;
            } else if is_conversion && self.namespaces != Namespaces::All {
                return Err(format!(
                    "the conversion of {resource} gets the objects of all namespaces, and the \
                     component's `namespaces` are {}; remove that key, or in a Component set it to \"*\"",
                    self.namespaces
                ));
            }
            missing.push(line);
        }
        Ok(missing)
    }
}
