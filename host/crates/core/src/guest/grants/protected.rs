//! Objects that the host relies on, and that no guest may write, whatever its grants.

use std::fmt;

use serde_json::Value;

use super::GrantRefusal;
use crate::{
    Key,
    guest::imports::{Operation, Request},
    text::quoted,
};

/// The API server makes a name from at most this much of `generateName` and a random suffix.
const MAX_GENERATED_PREFIX_BYTES: usize = 58;
const GENERATED_SUFFIX_BYTES: usize = 5;
const GENERATED_SUFFIX_ALPHABET: &str = "bcdfghjklmnpqrstvwxz2456789";

/// An object that guests may read but never write, under any API version. It need not exist yet.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct ProtectedObject {
    /// The API group; empty for the core group.
    pub group: String,
    /// The resource's plural name, such as `leases`.
    pub plural: String,
    /// The object's namespace; empty for a cluster-scoped object.
    pub namespace: String,
    /// The object's name, or the start of the names of several objects and then `*`.
    pub name: String,
}

impl ProtectedObject {
    /// The object `name` of the resource `plural`.
    pub fn new(group: &str, plural: &str, namespace: &str, name: &str) -> Self {
        Self {
            group: group.into(),
            plural: plural.into(),
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    pub(super) fn check(&self, request: &Request) -> Result<(), GrantRefusal> {
        let remedy = if self.may_be_written_by(request) {
            "use another name or namespace"
        } else if self.may_lose_its_namespace_by(request) {
            "leave the host's namespace in place"
        } else {
            return Ok(());
        };
        Err(GrantRefusal {
            what: format!(
                "this {} of {} could change the host's own {self}, which no grant allows",
                request.operation().verb().name(),
                request.resource(),
            ),
            remedy: remedy.into(),
        })
    }

    /// Leaves this object out of a `deletecollection` of its namespace, so that the call still
    /// deletes all others.
    pub(super) fn exclude_from(&self, request: &mut Request) {
        if matches!(request.operation(), Operation::DeleteCollection)
            && request.namespace() == self.namespace
            && self.is_in_reach_of(request)
            && self.prefix().is_none()
        {
            request.prepend_field_selector(&self.exclusion());
        }
    }

    fn prefix(&self) -> Option<&str> {
        self.name.strip_suffix('*')
    }

    fn exclusion(&self) -> String {
        format!("metadata.name!={}", self.name)
    }

    fn is_in_reach_of(&self, request: &Request) -> bool {
        let resource = request.resource();
        // A request without a namespace could reach all of them.
        let reaches_namespace =
            request.namespace().is_empty() || request.namespace() == self.namespace;
        resource.group == self.group && resource.plural == self.plural && reaches_namespace
    }

    fn may_be_written_by(&self, request: &Request) -> bool {
        if !self.is_in_reach_of(request) {
            return false;
        }
        match request.operation() {
            Operation::Get | Operation::List => false,
            // No field selector can leave out a prefix.
            Operation::DeleteCollection if self.prefix().is_some() => true,
            Operation::DeleteCollection => {
                let selector = request.options().get("fieldSelector").unwrap_or_default();
                // After a backslash, a comma no longer separates terms.
                let mut terms = selector.split(',').take_while(|term| !term.contains('\\'));
                !terms.any(|term| term == self.exclusion())
            }
            Operation::Create(body) if request.object_name().is_empty() => {
                self.name_may_be_generated_for(body)
            }
            Operation::Create(_)
            | Operation::Update(_)
            | Operation::Patch(..)
            | Operation::Delete => match self.prefix() {
                Some(prefix) => request.object_name().starts_with(prefix),
                None => request.object_name() == self.name,
            },
        }
    }

    fn name_may_be_generated_for(&self, body: &[u8]) -> bool {
        let Ok(object) = serde_json::from_slice::<Value>(body) else {
            return true;
        };
        let prefix = object["metadata"]["generateName"].as_str();
        if let Some(protected) = self.prefix() {
            return prefix.is_some_and(|prefix| prefix.starts_with(protected));
        }
        let suffix = prefix.and_then(|prefix| {
            let prefix = prefix.get(..MAX_GENERATED_PREFIX_BYTES).unwrap_or(prefix);
            self.name.strip_prefix(prefix)
        });
        suffix.is_some_and(|suffix| {
            suffix.len() == GENERATED_SUFFIX_BYTES
                && suffix
                    .chars()
                    .all(|c| GENERATED_SUFFIX_ALPHABET.contains(c))
        })
    }

    /// Deleting a namespace deletes everything in it.
    fn may_lose_its_namespace_by(&self, request: &Request) -> bool {
        let resource = request.resource();
        let is_on_namespaces = resource.group.is_empty() && resource.plural == "namespaces";
        is_on_namespaces
            && match request.operation() {
                Operation::Delete => request.name() == self.namespace,
                Operation::DeleteCollection => !self.namespace.is_empty(),
                _ => false,
            }
    }
}

impl fmt::Display for ProtectedObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = Key::new(&self.namespace, &self.name).to_string();
        write!(f, "object {} of {}", quoted(&key), self.plural)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        ResourceType,
        guest::{declaration::Declaration, grants::Grants, imports::PatchType},
    };

    fn leases(version: &str) -> ResourceType {
        ResourceType::namespaced(&format!("coordination.k8s.io/{version}"), "Lease", "leases")
    }

    /// Checks a call of a guest that is granted everything. `path` is `namespace/name/subresource`.
    fn check(resource: ResourceType, path: &str, operation: Operation) -> Result<(), String> {
        let verbs = [
            "get",
            "list",
            "create",
            "update",
            "patch",
            "delete",
            "deletecollection",
        ];
        let everything = json!({"group": "*", "resource": "*", "subresource": "*", "verbs": verbs});
        let declaration = json!({"controllers": [{"name": "c"}], "permissions": [everything]});
        let declaration = Declaration::parse(declaration.to_string().as_bytes()).unwrap();
        let protected = ["lock", "lock-x7k2b"]
            .map(|name| ProtectedObject::new("coordination.k8s.io", "leases", "host", name));
        let grants = Grants::admit(&declaration, &[], None).unwrap();
        let grants = grants.protecting(protected.into());

        let mut parts = path.split('/');
        let mut part = || parts.next().unwrap_or_default().to_owned();
        let is_apply = matches!(operation, Operation::Patch(PatchType::Apply, _));
        let options = Vec::from_iter(is_apply.then(|| ("fieldManager".into(), "me".into())));
        let request = Request::new(resource, part(), part(), part(), operation, options);
        let mut request = request.unwrap();
        grants.exclude_protected(&mut request);
        grants
            .check_request(&request)
            .map_err(|refusal| refusal.to_string())
    }

    fn create(metadata: Value) -> Operation {
        Operation::Create(json!({"metadata": metadata}).to_string().into())
    }

    /// Every way to write the object `name` in `namespace`.
    fn writes(namespace: &str, name: &str) -> Vec<(String, Operation)> {
        let operations = [
            Operation::Update("{}".into()),
            Operation::Patch(PatchType::Merge, "{}".into()),
            Operation::Patch(PatchType::Json, "[]".into()),
            Operation::Patch(PatchType::Strategic, "{}".into()),
            Operation::Patch(PatchType::Apply, "{}".into()),
            Operation::Delete,
        ];
        let mut writes = vec![
            (namespace.into(), create(json!({"name": name}))),
            (format!("{namespace}/{name}/status"), create(json!({}))),
        ];
        for operation in operations {
            writes.push((format!("{namespace}/{name}"), operation.clone()));
            writes.push((format!("{namespace}/{name}/status"), operation));
        }
        writes
    }

    #[test]
    fn no_grant_allows_a_write_of_a_protected_object_in_any_version() {
        for version in ["v1", "v1beta1"] {
            for (path, operation) in writes("host", "lock") {
                let refusal = check(leases(version), &path, operation).unwrap_err();
                let cause = r#"the host's own object "host/lock" of leases, which no grant allows"#;
                assert!(refusal.contains(cause), "{refusal}");
            }
        }
    }

    #[test]
    fn reads_and_writes_of_other_objects_are_still_allowed() {
        assert_eq!(check(leases("v1"), "host/lock", Operation::Get), Ok(()));
        assert_eq!(check(leases("v1"), "host", Operation::List), Ok(()));
        let of_other_group = ResourceType::namespaced("x.example/v1", "Lease", "leases");
        let of_other_plural = ResourceType::namespaced("coordination.k8s.io/v1", "Pact", "pacts");
        for (resource, namespace, name) in [
            (leases("v1"), "host", "lock2"),
            (leases("v1"), "other", "lock"),
            (of_other_group, "host", "lock"),
            (of_other_plural, "host", "lock"),
        ] {
            for (path, operation) in writes(namespace, name) {
                assert_eq!(check(resource.clone(), &path, operation), Ok(()));
            }
        }
    }

    #[test]
    fn a_collection_or_a_namespace_that_holds_a_protected_object_cannot_be_deleted() {
        let without_namespace = ResourceType {
            namespaced: false,
            ..leases("v1")
        };
        let namespaces = || ResourceType::cluster_scoped("v1", "Namespace", "namespaces");
        for (resource, path, operation, is_allowed) in [
            (leases("v1"), "host", Operation::DeleteCollection, true),
            (leases("v1"), "other", Operation::DeleteCollection, true),
            (without_namespace, "", Operation::DeleteCollection, false),
            (namespaces(), "/host", Operation::Delete, false),
            (namespaces(), "/other", Operation::Delete, true),
            (namespaces(), "", Operation::DeleteCollection, false),
            (namespaces(), "/host", Operation::Update("{}".into()), true),
        ] {
            let result = check(resource, path, operation);
            assert_eq!(result.is_ok(), is_allowed, "{path}: {result:?}");
        }
    }

    #[test]
    fn a_generated_name_is_refused_only_if_it_could_be_a_protected_one() {
        for (prefix, is_allowed) in [("lock-", false), ("lock", true), ("job-", true)] {
            let result = check(
                leases("v1"),
                "host",
                create(json!({"generateName": prefix})),
            );
            assert_eq!(result.is_ok(), is_allowed, "{prefix}");
        }
    }
}
