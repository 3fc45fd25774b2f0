//! Checks a declaration against what the operator granted.
//!
//! If a permission lists no names or no namespaces, the operator's lines narrow it. Everything that
//! the guest does list must be granted in full, or the guest would load and then fail later.

use std::collections::BTreeSet;

use super::{
    Grant, Grants, HostPattern, Namespaces, Rule, WebhookGrants, among,
    grant::{liveness_need, owner_check_need},
};
use crate::{
    guest::declaration::{Declaration, Permission},
    text::quoted,
};

/// How many lines a refusal quotes.
const MAX_LINES_SHOWN: usize = 8;

impl Grants {
    /// What `declaration` may do within the operator's `namespaces` (empty for all) and `grants`
    /// (`None` for whatever it declares).
    ///
    /// # Errors
    /// If the declaration asks for more, the error has the lines that the operator would have to
    /// add.
    pub fn admit(
        declaration: &Declaration,
        namespaces: &[String],
        grants: Option<&[Grant]>,
    ) -> Result<Self, String> {
        let mut this = Self {
            rules: Rule::of_operator(grants),
            has_operator_grants: grants.is_some(),
            namespaces: Namespaces::listed(namespaces),
            declared: declaration.permissions.clone(),
            permissions: Vec::new(),
            owner_records: Vec::new(),
            protected: Vec::new(),
            watches: declaration.watches().cloned().collect(),
            hosts: declaration
                .hosts
                .iter()
                .filter_map(|host| host.parse().ok())
                .collect(),
        };
        if declaration.granted_hosts {
            this.hosts.extend(
                grants
                    .into_iter()
                    .flatten()
                    .filter_map(|grant| match grant {
                        Grant::Host(host) => Some(host.clone()),
                        _ => None,
                    }),
            );
        }
        this.check_named_namespaces()?;

        let mut missing = Vec::new();
        this.permissions = this.narrow(&declaration.permissions, &mut missing);
        this.owner_records = this.narrow(owner_check_need(declaration).as_slice(), &mut missing);
        let unwatchable = this
            .watches
            .iter()
            .filter(|watch| this.watch_namespaces(watch) == Namespaces::NONE);
        missing.extend(unwatchable.map(Rule::for_watch));
        missing.extend(WebhookGrants::new(namespaces, grants).missing_for(declaration)?);
        let is_granted = |host: &&HostPattern| {
            grants.is_none_or(|grants| {
                grants
                    .iter()
                    .any(|grant| matches!(grant, Grant::Host(given) if given.covers(host)))
            })
        };
        let hosts = this
            .hosts
            .iter()
            .filter(|host| !is_granted(host))
            .cloned()
            .map(Grant::Host);
        let liveness = liveness_need(declaration)
            .filter(|line| grants.is_some_and(|grants| !grants.contains(line)));
        let missing: Vec<_> = Rule::merged(missing.into_iter())
            .map(Grant::Rule)
            .chain(hosts)
            .chain(liveness)
            .collect();
        if missing.is_empty() {
            Ok(this)
        } else {
            Err(asks_for_more(&missing))
        }
    }

    fn check_named_namespaces(&self) -> Result<(), String> {
        for watch in &self.watches {
            let checked = watch
                .namespace
                .iter()
                .try_for_each(|namespace| self.check_namespace(namespace));
            checked.map_err(|refusal| format!("watch {}: {refusal}", watch.name))?;
        }
        for permission in &self.declared {
            let checked = permission
                .namespaces
                .iter()
                .try_for_each(|namespace| self.check_namespace(namespace));
            checked.map_err(|refusal| {
                format!(
                    "the permission on {}: {refusal}",
                    quoted(&permission.resource)
                )
            })?;
        }
        Ok(())
    }

    fn narrow(&self, declared: &[Permission], missing: &mut Vec<Rule>) -> Vec<Permission> {
        let mut narrowed: Vec<Permission> = Vec::new();
        for permission in declared {
            let wanted = Rule::from(permission);
            let first_of_these = narrowed.len();
            for (position, &verb) in permission.verbs.iter().enumerate() {
                if permission.verbs[..position].contains(&verb) {
                    continue;
                }
                let covering = self
                    .rules
                    .iter()
                    .filter(|rule| rule.covers(&wanted, verb.name()));
                let parts: Vec<_> = covering
                    .filter_map(|rule| self.common_part(permission, rule))
                    .collect();
                if !is_covered_by(permission, &parts) {
                    missing.push(wanted.with_verb(verb.name()));
                }
                for (names, namespaces) in parts {
                    let same = |other: &&mut Permission| {
                        other.names == names && other.namespaces == namespaces
                    };
                    match narrowed[first_of_these..].iter_mut().find(same) {
                        Some(found) if found.verbs.contains(&verb) => {}
                        Some(found) => found.verbs.push(verb),
                        None => narrowed.push(Permission {
                            verbs: vec![verb],
                            names,
                            namespaces,
                            ..permission.clone()
                        }),
                    }
                }
            }
        }
        narrowed
    }

    /// The names and the namespaces that both allow; `None` if that leaves nothing.
    fn common_part(
        &self,
        permission: &Permission,
        rule: &Rule,
    ) -> Option<(Vec<String>, Vec<String>)> {
        let mut namespaces = in_both(&permission.namespaces, &rule.namespaces)?;
        if !namespaces.is_empty() {
            namespaces.retain(|namespace| self.namespaces.contains(namespace));
            namespaces.first()?;
        }
        Some((in_both(&permission.names, &rule.names)?, namespaces))
    }
}

/// An empty list stands for all, so `None` stands for nothing.
fn in_both(ours: &[String], theirs: &[String]) -> Option<Vec<String>> {
    let candidates = if ours.is_empty() { theirs } else { ours };
    let common: BTreeSet<&String> = candidates
        .iter()
        .filter(|name| among(theirs, name))
        .collect();
    (candidates.is_empty() || !common.is_empty()).then(|| common.into_iter().cloned().collect())
}

/// Whether `parts` together cover every name that `permission` lists, in every namespace it lists.
fn is_covered_by(permission: &Permission, parts: &[(Vec<String>, Vec<String>)]) -> bool {
    let holds_names = |namespace: Option<&String>| {
        let there: Vec<_> = parts
            .iter()
            .filter(|(_, list)| namespace.is_none_or(|namespace| among(list, namespace)))
            .collect();
        let held: BTreeSet<&String> = there.iter().flat_map(|(names, _)| names).collect();
        !there.is_empty() && permission.names.iter().all(|name| held.contains(name))
    };
    let distinct = BTreeSet::from_iter(&permission.namespaces);
    let is_whole = |(names, namespaces): &(Vec<String>, Vec<String>)| {
        names.len() >= permission.names.len() && namespaces.len() >= distinct.len()
    };
    // The usual case comes first, since a declaration may list 65,536 pairs.
    parts.iter().any(is_whole)
        || if distinct.is_empty() {
            holds_names(None)
        } else {
            distinct.into_iter().map(Some).all(holds_names)
        }
}

fn asks_for_more(missing: &[Grant]) -> String {
    let shown = missing
        .iter()
        .take(MAX_LINES_SHOWN)
        .map(|line| crate::text::truncate(&line.to_string(), 512).to_owned());
    let rest = match missing.len().saturating_sub(MAX_LINES_SHOWN) {
        0 => String::new(),
        more => format!(" and {more} more, which `host inspect` lists"),
    };
    format!(
        "the component asks for more than its `grants`; to allow that, add {}{rest}",
        shown.collect::<Vec<_>>().join(", ")
    )
}
