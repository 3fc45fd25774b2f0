//! What a CRD's `spec` should become, and in which steps. Nothing here does I/O.
//!
//! No step removes a version, or a field of a stored one, so none can lose what is stored.

use std::collections::BTreeSet;

use davit_core::guest::declaration::Crd;
use serde_json::{Value, json};

/// How far the revision that carries a CRD has come.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Stage {
    /// It needs a shadow run. A missing CRD is created.
    Gated,
    /// It waits for its caches. New versions are served too.
    Next,
    /// It serves. Schemas, subresources and names follow it too.
    Serving,
    /// It has passed probation. The storage version follows it too.
    Good,
}

/// A CRD as one revision carries it.
pub(crate) struct Carried<'a> {
    pub(crate) crd: &'a Crd,
    pub(crate) stage: Stage,
    /// If the kind needs conversion: the versions that every replica converts.
    pub(crate) converted: Option<BTreeSet<String>>,
}

pub(crate) fn versions(spec: &Value) -> &[Value] {
    spec["versions"].as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn name_of(version: &Value) -> &str {
    version["name"].as_str().unwrap_or_default()
}

pub(super) fn serves(spec: &Value, name: &str) -> bool {
    versions(spec)
        .iter()
        .any(|live| name_of(live) == name && live["served"] == true)
}

pub(crate) fn stored_versions(crd: &Value) -> BTreeSet<String> {
    let stored = crd["status"]["storedVersions"]
        .as_array()
        .into_iter()
        .flatten();
    stored.filter_map(Value::as_str).map(Into::into).collect()
}

pub(crate) fn webhook_conversion(client_config: Value) -> Value {
    json!({"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": client_config}})
}

impl Carried<'_> {
    fn may_serve(&self, version: &Value) -> bool {
        self.converted
            .as_ref()
            .is_none_or(|converted| converted.contains(name_of(version)))
    }

    /// The versions that `spec` does not serve yet, for want of their conversion on some replica.
    pub(super) fn awaited(&self, spec: &Value) -> Vec<&str> {
        let wanted = self
            .crd
            .versions()
            .iter()
            .filter(|version| version["served"] == true && !self.may_serve(version));
        wanted
            .map(name_of)
            .filter(|name| !serves(spec, name))
            .collect()
    }

    /// The `spec` of a CRD that does not exist yet.
    pub(super) fn first_spec(&self) -> Value {
        let mut spec = self.crd.spec().clone();
        let versions = self
            .crd
            .versions()
            .iter()
            .filter(|version| version["storage"] == true || self.may_serve(version));
        spec["versions"] = versions.cloned().collect();
        spec["conversion"] = json!({"strategy": "None"});
        spec
    }

    /// Takes `spec` as far towards this CRD as the stage allows.
    pub(super) fn apply_to(&self, spec: &mut Value) {
        if self.stage == Stage::Gated {
            return;
        }
        let mut all = versions(spec).to_vec();
        for wanted in self.crd.versions() {
            let mut added = wanted.clone();
            added["storage"] = false.into();
            let Some(live) = all.iter_mut().find(|live| name_of(live) == name_of(wanted)) else {
                all.extend(self.may_serve(wanted).then_some(added));
                continue;
            };
            if *live == placeholder(name_of(wanted)) {
                if self.may_serve(wanted) {
                    *live = added;
                }
                continue;
            }
            let is_served = match wanted["served"] == true {
                true => live["served"] == true || self.may_serve(wanted),
                false => live["served"] == true && self.stage < Stage::Good,
            };
            if self.stage >= Stage::Serving {
                let old = std::mem::replace(live, wanted.clone());
                live["storage"] = old["storage"].clone();
                if let Some(schema) = live.pointer_mut("/schema/openAPIV3Schema") {
                    keep_fields(&old["schema"]["openAPIV3Schema"], schema);
                }
                if let (Some(status), Value::Null | Value::Object(_)) =
                    (old.pointer("/subresources/status"), &live["subresources"])
                {
                    live["subresources"]["status"] = status.clone();
                }
            }
            live["served"] = is_served.into();
        }

        let storage = self
            .crd
            .versions()
            .iter()
            .find(|version| version["storage"] == true);
        if let Some(storage) =
            storage.filter(|storage| self.stage == Stage::Good && self.may_serve(storage))
        {
            for version in &mut all {
                version["storage"] = (name_of(version) == name_of(storage)).into();
            }
        }
        spec["versions"] = all.into();
        if self.stage >= Stage::Serving {
            for field in ["shortNames", "categories"] {
                spec["names"][field] = self.crd.spec()["names"][field].clone();
            }
        }
    }
}

/// Adds the fields that `new` lacks. The API server would otherwise prune them from every object,
/// as after a rollback to code with an older schema.
fn keep_fields(old: &Value, new: &mut Value) {
    const PRESERVES: &str = "x-kubernetes-preserve-unknown-fields";
    if !new.is_object() {
        return;
    }
    let changes_type = old["type"] != new["type"];
    let is_map = |schema: &Value| !schema["additionalProperties"].is_null();
    let had_parts = old["type"] == "object" || old["type"] == "array";
    if old[PRESERVES] == true || (changes_type && had_parts) || (is_map(old) && !is_map(new)) {
        new[PRESERVES] = true.into();
    }
    if changes_type {
        return;
    }
    if let Some(values) = new.get_mut("additionalProperties") {
        let fields = old["properties"].as_object().into_iter().flatten();
        fields.for_each(|(_, field)| keep_fields(field, values));
    }
    for key in ["items", "additionalProperties"] {
        if let Some(new) = new.get_mut(key) {
            keep_fields(&old[key], new);
        }
    }
    // A schema cannot have both `properties` and `additionalProperties`.
    let can_have_fields = new["additionalProperties"].is_null()
        && matches!(new["properties"], Value::Null | Value::Object(_));
    for (name, old) in old["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|_| can_have_fields)
    {
        match &mut new["properties"][name] {
            absent @ Value::Null => *absent = old.clone(),
            new => keep_fields(old, new),
        }
    }
}

/// An unserved version that any object fits. Server-side apply converts an object to each version
/// in its `managedFields`, and fails if that version is gone or has no place for a field.
fn placeholder(name: &str) -> Value {
    let schema = json!({
        "description": "Not served, since nothing converts this version.",
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": true,
    });
    json!({"name": name, "served": false, "storage": false, "schema": {"openAPIV3Schema": schema}})
}

/// Stops serving the versions that nothing converts, unless objects are stored in them.
pub(super) fn unserve_all_but(
    spec: &mut Value,
    converted: &BTreeSet<String>,
    stored: &BTreeSet<String>,
) {
    for version in spec["versions"].as_array_mut().into_iter().flatten() {
        let name = name_of(version);
        if version["storage"] != true && !converted.contains(name) && !stored.contains(name) {
            *version = placeholder(name);
        }
    }
}

/// Makes a CRD work with no conversion webhook, by serving only its stored version. That is
/// impossible if it has several.
pub(crate) fn end_conversion(crd: &mut Value) -> Result<(), String> {
    let stored = stored_versions(crd);
    if stored.len() > 1 {
        return Err(format!(
            "its objects may be stored in {}, so it still needs its conversion; run the component again, or delete the CRD",
            Vec::from_iter(stored).join(" and ")
        ));
    }
    unserve_all_but(&mut crd["spec"], &BTreeSet::new(), &stored);
    crd["spec"]["conversion"] = json!({"strategy": "None"});
    Ok(())
}

#[cfg(test)]
mod tests {
    use davit_properties::check;
    use proptest::{collection::vec, prelude::*, sample::subsequence};

    use super::*;

    const ALL: [&str; 3] = ["v1", "v2", "v3"];

    fn crd(names: &[&str], storage: usize, field: &str) -> Crd {
        let version = |(position, name)| {
            let schema = json!({"type": "object", "properties": {"spec": {"type": "object", "properties": {field: {"type": "string"}}}}});
            json!({"name": name, "served": true, "storage": position == storage % names.len(), "schema": {"openAPIV3Schema": schema}})
        };
        let versions: Value = names.iter().enumerate().map(version).collect();
        serde_json::from_value(json!({"spec": {"names": {}, "versions": versions}})).unwrap()
    }

    fn fields(version: &Value) -> BTreeSet<&String> {
        version["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
            .as_object()
            .unwrap()
            .keys()
            .collect()
    }

    #[test]
    fn a_change_of_shape_prunes_nothing() {
        let text = json!({"type": "string"});
        let record = json!({"type": "object", "properties": {"a": text}});
        let map = json!({"type": "object", "additionalProperties": text});
        let anything = json!({"x-kubernetes-preserve-unknown-fields": true});
        for (old, mut new) in [
            (&map, record.clone()),
            (&anything, record.clone()),
            (&record, text),
        ] {
            keep_fields(old, &mut new);
            assert_eq!(new["x-kubernetes-preserve-unknown-fields"], true, "{old}");
        }
    }

    #[test]
    fn a_version_that_is_converted_again_gets_its_own_schema_back() {
        let crd = crd(&["v1", "v2"], 0, "a");
        let mut spec = crd.spec().clone();
        unserve_all_but(&mut spec, &BTreeSet::new(), &BTreeSet::new());
        assert!(serves(&spec, "v1") && !serves(&spec, "v2"));
        let carried = Carried {
            crd: &crd,
            stage: Stage::Next,
            converted: None,
        };
        carried.apply_to(&mut spec);
        assert_eq!(&spec, crd.spec());
    }

    #[test]
    fn no_sequence_of_revisions_loses_anything_or_runs_ahead() {
        let stage =
            prop::sample::select(vec![Stage::Gated, Stage::Next, Stage::Serving, Stage::Good]);
        let field = prop::sample::select(vec!["a", "b", "c"]);
        let revision = (
            subsequence(ALL.to_vec(), 1..=3),
            0..3_usize,
            field,
            stage,
            subsequence(ALL.to_vec(), 0..=3),
        );
        check(300, vec(revision, 1..8), |revisions| {
            let mut spec = crd(&["v1"], 0, "a").spec().clone();
            for (names, storage, field, stage, converted) in revisions {
                let (crd, before) = (crd(&names, storage, field), spec.clone());
                let carried = Carried {
                    crd: &crd,
                    stage,
                    converted: Some(converted.iter().map(|name| name.to_string()).collect()),
                };
                carried.apply_to(&mut spec);

                assert!(stage > Stage::Gated || spec == before);
                assert_eq!(
                    versions(&spec)
                        .iter()
                        .filter(|version| version["storage"] == true)
                        .count(),
                    1
                );
                assert!(versions(&spec).len() >= versions(&before).len());
                for (position, new) in versions(&spec).iter().enumerate() {
                    let old = versions(&before).get(position);
                    assert!(old.is_some() || converted.contains(&name_of(new)));
                    assert!(
                        old.is_none_or(|old| name_of(old) == name_of(new)
                            && fields(old).is_subset(&fields(new)))
                    );
                    if new["storage"] == true && old.is_none_or(|old| old["storage"] == false) {
                        assert!(stage == Stage::Good && converted.contains(&name_of(new)));
                    }
                }
                if stage == Stage::Good && converted.len() == ALL.len() {
                    for wanted in crd.versions() {
                        let live = versions(&spec)
                            .iter()
                            .find(|live| name_of(live) == name_of(wanted))
                            .unwrap();
                        assert!(
                            live["storage"] == wanted["storage"]
                                && fields(wanted).is_subset(&fields(live))
                        );
                    }
                }
                let settled = spec.clone();
                carried.apply_to(&mut spec);
                assert_eq!(spec, settled);
            }
        });
    }
}
