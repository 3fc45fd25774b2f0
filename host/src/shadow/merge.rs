//! Strategic merge patches and server-side apply, as far as they can be done without a schema.

use serde_json::{Map, Value};

/// The field by which the items of a built-in list are merged.
fn merge_key(list: &str, item: &Value) -> Option<&'static str> {
    let candidates: &[&str] = match list {
        "containers"
        | "initContainers"
        | "ephemeralContainers"
        | "env"
        | "volumes"
        | "secrets"
        | "imagePullSecrets"
        | "resourceClaims"
        | "schedulingGates"
        | "webhooks" => &["name"],
        "volumeMounts" => &["mountPath"],
        "volumeDevices" => &["devicePath"],
        "ports" => &["containerPort", "port"],
        "conditions" | "addresses" => &["type"],
        "ownerReferences" => &["uid"],
        "hostAliases" | "podIPs" | "hostIPs" => &["ip"],
        "topologySpreadConstraints" => &["topologyKey"],
        _ => &[],
    };
    candidates
        .iter()
        .copied()
        .find(|key| item.get(key).is_some())
}

pub(super) fn strategic(target: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else {
        return target.clone_from(patch);
    };
    if !target.is_object() || patch.get("$patch").is_some_and(|how| how == "replace") {
        *target = Value::Object(Map::new());
    }
    let Value::Object(fields) = target else {
        return;
    };
    if let Some(Value::Array(kept)) = patch.get("$retainKeys") {
        fields.retain(|name, _| kept.iter().any(|kept| kept == name));
    }
    for (name, value) in patch {
        if let Some(list) = name.strip_prefix("$deleteFromPrimitiveList/") {
            if let (Some(Value::Array(items)), Value::Array(gone)) = (fields.get_mut(list), value) {
                items.retain(|item| !gone.contains(item));
            }
        } else if value.is_null() || value["$patch"] == "delete" {
            fields.remove(name);
        } else if !name.starts_with('$') {
            match (fields.entry(name).or_insert(Value::Null), value) {
                (Value::Array(items), Value::Array(patch)) => strategic_list(name, items, patch),
                (field, _) => strategic(field, value),
            }
        }
    }
}

fn strategic_list(name: &str, items: &mut Vec<Value>, patch: &[Value]) {
    if name == "finalizers" {
        return add_missing(items, patch);
    }
    let replaces = |item: &Value| item["$patch"] == "replace";
    if patch
        .iter()
        .any(|item| replaces(item) || merge_key(name, item).is_none())
    {
        *items = patch
            .iter()
            .filter(|item| !replaces(item))
            .cloned()
            .collect();
        return;
    }
    for item in patch {
        let key = merge_key(name, item).unwrap_or_default();
        let position = items.iter().position(|known| known[key] == item[key]);
        match (position, item["$patch"] == "delete") {
            (Some(position), true) => drop(items.remove(position)),
            (Some(position), false) => strategic(&mut items[position], item),
            (None, true) => {}
            (None, false) => items.push(item.clone()),
        }
    }
}

fn add_missing(items: &mut Vec<Value>, wanted: &[Value]) {
    for item in wanted {
        if !items.contains(item) {
            items.push(item.clone());
        }
    }
}

/// Applies `config` as `manager`. The object's `managedFields` tell which fields that manager gives
/// up, and how lists are merged. Conflicts with other managers are not noticed.
pub(super) fn apply(object: &mut Value, config: &Value, manager: &str, subresource: &str) {
    let entries = object["metadata"]["managedFields"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    let (own, others): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| {
        entry["manager"] == manager
            && entry["operation"] == "Apply"
            && entry["subresource"].as_str().unwrap_or_default() == subresource
    });
    let others: Vec<_> = others.iter().map(|entry| &entry["fieldsV1"]).collect();
    for entry in own {
        prune(object, &entry["fieldsV1"], &others, config);
    }
    let all: Vec<_> = entries.iter().map(|entry| &entry["fieldsV1"]).collect();
    merge_applied("", object, config, &all);
}

/// One step in a set of managed fields.
enum Step<'a> {
    Field(&'a str),
    /// The item of a list that has these keys.
    Keyed(Map<String, Value>),
    /// The item of a set.
    Item(Value),
}

impl<'a> Step<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        match text.split_once(':')? {
            ("f", name) => Some(Self::Field(name)),
            ("k", keys) => serde_json::from_str(keys).ok().map(Self::Keyed),
            ("v", value) => serde_json::from_str(value).ok().map(Self::Item),
            _ => None,
        }
    }

    /// A key that an item lacks matches, since the server gives it a default.
    fn selects(&self, item: &Value) -> bool {
        match self {
            Self::Field(_) => false,
            Self::Keyed(keys) => {
                (keys.iter()).all(|(key, value)| item.get(key).is_none_or(|own| own == value))
            }
            Self::Item(value) => item == value,
        }
    }

    fn find<'v>(&self, parent: &'v Value) -> Option<&'v Value> {
        match self {
            Self::Field(name) => parent.get(name).filter(|value| !value.is_null()),
            _ => parent.as_array()?.iter().find(|item| self.selects(item)),
        }
    }

    fn find_mut<'v>(&self, parent: &'v mut Value) -> Option<&'v mut Value> {
        match self {
            Self::Field(name) => parent.get_mut(name),
            _ => parent
                .as_array_mut()?
                .iter_mut()
                .find(|item| self.selects(item)),
        }
    }

    fn remove_from(&self, parent: &mut Value) {
        match (self, parent) {
            (Self::Field(name), Value::Object(fields)) => drop(fields.remove(*name)),
            (_, Value::Array(items)) => items.retain(|item| !self.selects(item)),
            _ => {}
        }
    }
}

fn steps(set: &Value) -> impl Iterator<Item = (&String, Step<'_>, &Value)> {
    let entries = set.as_object().into_iter().flatten();
    entries.filter_map(|(text, below)| Some((text, Step::parse(text)?, below)))
}

/// Removes the `owned` fields that are neither in `config` nor managed by `others`.
fn prune(value: &mut Value, owned: &Value, others: &[&Value], config: &Value) {
    for (text, step, below) in steps(owned) {
        let others: Vec<_> = others.iter().filter_map(|set| set.get(text)).collect();
        let (wanted, is_whole) = (
            step.find(config),
            is_empty(below) || below.get(".").is_some(),
        );
        let is_given_up = wanted.is_none() && others.is_empty();
        let Some(child) = step.find_mut(value) else {
            continue;
        };
        prune(child, below, &others, wanted.unwrap_or(&Value::Null));
        if is_given_up && (is_whole || is_empty(child)) {
            step.remove_from(value);
        }
    }
}

fn is_empty(value: &Value) -> bool {
    value.as_object().is_some_and(Map::is_empty) || value.as_array().is_some_and(Vec::is_empty)
}

/// `sets` are all managers' fields below `value`.
fn merge_applied(name: &str, value: &mut Value, config: &Value, sets: &[&Value]) {
    match (value, config) {
        (Value::Object(fields), Value::Object(config)) => {
            for (name, wanted) in config {
                // The server leaves out most empty fields.
                if wanted.is_null() || (is_empty(wanted) && !fields.contains_key(name)) {
                    continue;
                }
                let step = format!("f:{name}");
                let sets: Vec<_> = sets.iter().filter_map(|set| set.get(&step)).collect();
                merge_applied(
                    name,
                    fields.entry(name).or_insert(Value::Null),
                    wanted,
                    &sets,
                );
            }
        }
        (Value::Array(items), Value::Array(config)) => {
            merge_applied_list(name, items, config, sets)
        }
        (value, config) => value.clone_from(config),
    }
}

fn merge_applied_list(name: &str, items: &mut Vec<Value>, config: &[Value], sets: &[&Value]) {
    let known: Vec<_> = sets.iter().flat_map(|set| steps(set)).collect();
    let keys: Vec<&str> = match known.first() {
        Some((_, Step::Keyed(keys), _)) => keys.keys().map(String::as_str).collect(),
        Some((_, Step::Item(_), _)) => return add_missing(items, config),
        // A managed list without items of its own is replaced whole.
        _ if !sets.is_empty() => Vec::new(),
        _ if name == "finalizers" => return add_missing(items, config),
        _ => Vec::from_iter(config.first().and_then(|item| merge_key(name, item))),
    };
    if keys.is_empty() {
        *items = config.to_vec();
        return;
    }
    for wanted in config {
        let is_same = |item: &&mut Value| {
            (keys.iter()).all(|key| wanted.get(key).is_none_or(|value| *value == item[key]))
        };
        match items.iter_mut().find(is_same) {
            Some(item) => {
                let own = known.iter().filter(|(_, step, _)| step.selects(item));
                let sets: Vec<_> = own.map(|(.., below)| *below).collect();
                merge_applied("", item, wanted, &sets);
            }
            None => items.push(wanted.clone()),
        }
    }
}
