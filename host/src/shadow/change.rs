//! Compares what two syncs of a key have written, and shows a difference as a diff.

use std::{collections::BTreeSet, fmt, time::Duration};

use davit_core::Key;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use similar::TextDiff;

use super::overlay::{ObjectId, Overlay, Written, version_of};
use crate::redaction::{SecretValues, is_secret, may_hold_secret, visit_secret_values};

/// After this time, a diff is still right but may not be the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_millis(200);

/// What would happen to an object.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ChangeVerb {
    Delete,
    Create,
    Update,
    /// The candidate leaves out a create or a delete that the serving revision would make.
    Skip,
}

impl fmt::Display for ChangeVerb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One object that would be different.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Change {
    pub verb: ChangeVerb,
    pub api_version: String,
    pub kind: String,
    /// Empty for a cluster-scoped kind.
    pub namespace: String,
    pub name: String,
    /// As `COMPONENT/NAME`.
    pub controller: String,
    /// The key whose sync makes the change.
    pub key: String,
    /// Whether the host worked the result out, and not the API server.
    pub estimated: bool,
    /// The hunks of a unified diff of the object's YAML.
    pub diff: String,
}

/// Such as `delete Job team/backup`.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {} {}",
            self.verb,
            self.kind,
            Key::new(&self.namespace, &self.name)
        )
    }
}

/// A change whose diff has not been written yet.
pub(super) struct Difference<'a> {
    pub(super) verb: ChangeVerb,
    pub(super) id: &'a ObjectId,
    pub(super) is_status_only: bool,
    written: &'a Written,
    old: Option<Value>,
    new: Option<Value>,
}

/// The object without the fields that the server changes at every write, or invents in a dry run.
pub(super) fn comparable(object: &Value) -> Value {
    let mut object = object.clone();
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        for name in [
            "managedFields",
            "resourceVersion",
            "generation",
            "uid",
            "creationTimestamp",
        ] {
            metadata.remove(name);
        }
    }
    object
}

/// Whether the two syncs began from different states of an object, and so cannot be compared.
pub(super) fn began_apart(serving: &Overlay, candidate: &Overlay) -> bool {
    fn start(written: &Written) -> Option<&str> {
        written.before.as_deref().and_then(version_of)
    }
    let mut both = candidate
        .iter()
        .filter_map(|(id, written)| Some((serving.get(id)?, written)));
    both.any(|(old, new)| start(old) != start(new))
}

/// How the objects after the candidate's sync differ from those after the serving revision's.
pub(super) fn differences<'a>(serving: &'a Overlay, candidate: &'a Overlay) -> Vec<Difference<'a>> {
    let ids: BTreeSet<_> = serving
        .iter()
        .chain(candidate.iter())
        .map(|(id, _)| id)
        .collect();
    let mut found = Vec::new();
    for id in ids {
        let (old, new) = (serving.get(id), candidate.get(id));
        let Some(written) = new.or(old) else { continue };
        let before = written.before.as_deref();
        let deletes = |side: Option<&Written>| side.is_some_and(|written| written.is_deleted);
        let after = |side: Option<&'a Written>| side.map_or(before, Written::after).map(comparable);
        let mut add = |verb, old: Option<Value>, new: Option<Value>| {
            let is_status_only = without_status(&old) == without_status(&new);
            found.push(Difference {
                verb,
                id,
                is_status_only,
                written,
                old,
                new,
            });
        };
        let mut old_state = after(old);
        if deletes(new) && !deletes(old) {
            add(
                ChangeVerb::Delete,
                old_state.take().or(before.map(comparable)),
                None,
            );
        }
        let is_event = ["events", "events.events.k8s.io"].contains(&id.resource.as_str());
        let verb = match (&old_state, &after(new)) {
            (old, new) if old == new || is_event => continue,
            (None, _) if deletes(old) && !deletes(new) => ChangeVerb::Skip,
            (None, _) => ChangeVerb::Create,
            (_, None) if before.is_none() || deletes(old) => ChangeVerb::Skip,
            // Removing the last finalizer only completes a deletion that somebody else began.
            _ => ChangeVerb::Update,
        };
        add(verb, old_state, after(new));
    }
    found
}

fn without_status(object: &Option<Value>) -> Option<Vec<(&String, &Value)>> {
    let fields = object.as_ref()?.as_object()?.iter();
    Some(fields.filter(|(name, _)| *name != "status").collect())
}

impl<'a> Difference<'a> {
    /// The change of an existing object from `written.before` to `written.current`.
    pub(super) fn update(id: &'a ObjectId, written: &'a Written) -> Self {
        let [old, new] =
            [written.before.as_deref(), written.after()].map(|state| state.map(comparable));
        let is_status_only = without_status(&old) == without_status(&new);
        Self {
            verb: ChangeVerb::Update,
            id,
            is_status_only,
            written,
            old,
            new,
        }
    }

    /// Adds the values of the object, if it is a Secret.
    pub(super) fn add_secrets_to(&self, values: &mut SecretValues) {
        for state in self
            .old
            .iter()
            .chain(&self.new)
            .filter(|_| is_secret(&self.written.resource))
        {
            values.add_from(state.to_string().as_bytes());
        }
    }

    /// The change, with an empty diff.
    pub(super) fn describe(&self, controller: &str, key: &Key) -> Change {
        Change {
            verb: self.verb,
            api_version: self.written.resource.api_version(),
            kind: self.written.resource.kind.clone(),
            namespace: self.id.namespace.clone(),
            name: self.id.name.clone(),
            controller: controller.into(),
            key: key.to_string(),
            estimated: self.written.is_estimate,
            diff: String::new(),
        }
    }

    /// `redact` hides secret values that were copied into the object.
    pub(super) fn diff(mut self, redact: impl Fn(&mut Value)) -> String {
        if is_secret(&self.written.resource) {
            mask_secret(&mut self.old, &mut self.new);
        }
        let [old, new] = [self.old, self.new].map(|state| {
            let Some(mut object) = state else {
                return String::new();
            };
            redact(&mut object);
            serde_saphyr::to_string(&object).unwrap_or_else(|_| format!("{object:#}\n"))
        });
        if old == new {
            return "@@ only secret values differ @@\n".into();
        }
        let diff = TextDiff::configure()
            .timeout(DIFF_TIMEOUT)
            .diff_lines(&old, &new);
        diff.unified_diff().to_string()
    }
}

/// Leaves of a Secret's values only whether each has changed.
fn mask_secret(old: &mut Option<Value>, new: &mut Option<Value>) {
    let originals = [old.clone(), new.clone()];
    let mut values = Vec::new();
    for secret in originals.clone().iter_mut().flatten() {
        visit_secret_values(secret, &mut |text, encoding| {
            values.push(encoding.decode(text))
        });
    }
    // Longer values are hidden everywhere. In its own Secret, a short one is no coincidence.
    let is_revealing = |annotation: &str| {
        let mut words = annotation.split(|c: char| !c.is_alphanumeric());
        may_hold_secret(annotation)
            || words
                .any(|word| !word.is_empty() && values.iter().any(|value| value == word.as_bytes()))
    };
    for (state, other, label) in [
        (old, &originals[1], "before"),
        (new, &originals[0], "after"),
    ] {
        let Some(secret) = state else { continue };
        for parent in ["/data", "/stringData", "/metadata/annotations"] {
            let others = other.as_ref().and_then(|other| other.pointer(parent));
            let Some(holder) = secret.pointer_mut(parent) else {
                continue;
            };
            let Value::Object(fields) = holder else {
                *holder = "***".into();
                continue;
            };
            for (name, value) in fields {
                if parent.starts_with("/metadata") && !value.as_str().is_none_or(is_revealing) {
                    continue;
                }
                *value = match others.and_then(|others| others.get(name)) {
                    Some(other) if other != value => format!("*** ({label})").into(),
                    _ => "***".into(),
                };
            }
        }
    }
}
