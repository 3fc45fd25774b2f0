//! Keeps the values of Secrets out of diffs and recordings, also where a guest has copied them.

use std::collections::BTreeSet;

use aho_corasick::{AhoCorasick, MatchKind};
use base64::prelude::{BASE64_STANDARD, Engine};
use davit_core::{Key, ResourceType, guest::imports::Request};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::Value;

/// A shorter value, such as `true` or a port, is hidden only within its Secret. Elsewhere it is
/// more likely to be a coincidence than a copy.
const SHORTEST_SOUGHT_VALUE: usize = 6;

/// kubectl and other tools keep a whole Secret in one of its annotations, as JSON.
pub(crate) fn may_hold_secret(annotation: &str) -> bool {
    annotation.trim_start().starts_with('{')
}

pub(crate) fn is_secret(resource: &ResourceType) -> bool {
    resource.group.is_empty() && resource.plural == "secrets"
}

/// Whether the request's body, or its answer, holds secret values.
pub(crate) fn carries_secrets(request: &Request) -> bool {
    is_secret(request.resource())
        || request.subresource() == "token"
        || request.resource().plural == "tokenreviews"
}

#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Plain,
    Base64,
}

impl Encoding {
    pub(crate) fn decode(self, text: &str) -> Vec<u8> {
        match self {
            Self::Plain => text.into(),
            Self::Base64 => BASE64_STANDARD.decode(text).unwrap_or_else(|_| text.into()),
        }
    }

    pub(crate) fn encode(self, text: &str) -> String {
        match self {
            Self::Plain => text.into(),
            Self::Base64 => BASE64_STANDARD.encode(text),
        }
    }
}

/// Visits the secret values in a Secret, a list or a patch of Secrets, or a token's request.
pub(crate) fn visit_secret_values(body: &mut Value, visit: &mut impl FnMut(&mut String, Encoding)) {
    if let Value::Array(operations) = body {
        for operation in operations {
            let path = operation["path"].as_str().unwrap_or_default().to_owned();
            let Some(value) = operation.get_mut("value") else {
                continue;
            };
            if path.starts_with("/data") {
                visit_strings(value, &mut |text| visit(text, Encoding::Base64));
            } else if !path.starts_with("/metadata/") || path.starts_with("/metadata/annotations") {
                visit_strings(value, &mut |text| visit(text, Encoding::Plain));
            }
        }
        return;
    }
    if let Some(annotations) = body.pointer_mut("/metadata/annotations") {
        visit_strings(annotations, &mut |text| {
            if may_hold_secret(text) {
                visit(text, Encoding::Plain);
            }
        });
    }
    for (pointer, encoding) in [
        ("/data", Encoding::Base64),
        ("/stringData", Encoding::Plain),
        ("/spec/token", Encoding::Plain),
        ("/status/token", Encoding::Plain),
    ] {
        if let Some(value) = body.pointer_mut(pointer) {
            visit_strings(value, &mut |text| visit(text, encoding));
        }
    }
    if let Some(Value::Array(items)) = body.get_mut("items") {
        for item in items {
            visit_secret_values(item, visit);
        }
    }
}

fn visit_strings(value: &mut Value, visit: &mut dyn FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| visit_strings(item, visit)),
        Value::Object(fields) => {
            (fields.values_mut()).for_each(|field| visit_strings(field, visit))
        }
        _ => {}
    }
}

/// The secret values that one sync has seen.
#[derive(Default)]
pub(crate) struct SecretValues {
    values: BTreeSet<Vec<u8>>,
    /// Names are shown anyway, so hiding a value that equals one would only give it away.
    names: BTreeSet<Vec<u8>>,
}

impl SecretValues {
    pub(crate) fn add(&mut self, value: &[u8]) {
        self.values.insert(value.into());
    }

    pub(crate) fn add_names_of(&mut self, key: &Key) {
        self.names
            .extend([key.namespace(), key.name()].map(Vec::from));
    }

    /// Adds the values that [`visit_secret_values`] finds in `json`.
    pub(crate) fn add_from(&mut self, json: &[u8]) {
        let mut body: Value = serde_json::from_slice(json).unwrap_or_default();
        let names = ["namespace", "name"].map(|field| body["metadata"][field].as_str());
        self.names
            .extend(names.into_iter().flatten().map(Vec::from));
        visit_secret_values(&mut body, &mut |text, encoding| {
            self.values.insert(encoding.decode(text));
        });
    }

    pub(crate) fn with(mut self, mut others: Self) -> Self {
        self.values.append(&mut others.values);
        self.names.append(&mut others.names);
        self
    }

    /// For diffs: each value becomes `***`.
    pub(crate) fn masked(self) -> Redactor {
        Redactor::new(self, |_, _, _| "***".into())
    }

    /// For recordings: each value gets a placeholder of its own length, so that a guest which
    /// compares or copies values does the same in a replay.
    pub(crate) fn with_placeholders(self) -> Redactor {
        Redactor::new(self, |number, length, encoding| {
            encoding.encode(&placeholder(number, length))
        })
    }
}

fn placeholder(number: usize, length: usize) -> String {
    let number = number.to_string();
    let digits = &number[number.len().saturating_sub(length)..];
    let filling = "redacted".chars().cycle().take(length - digits.len());
    filling.chain(digits.chars()).collect()
}

/// A value as it is, as JSON and URLs escape it, and line by line.
fn forms_of(value: &[u8]) -> BTreeSet<Vec<u8>> {
    let json = Value::from(String::from_utf8_lossy(value)).to_string();
    let mut forms = BTreeSet::from([
        value.into(),
        json.as_bytes()[1..json.len() - 1].into(),
        percent_encode(value, NON_ALPHANUMERIC).to_string().into(),
        form_urlencoded::byte_serialize(value)
            .collect::<String>()
            .into(),
    ]);
    forms.extend(
        value
            .split(|byte| *byte == b'\n')
            .map(|line| line.trim_ascii().into()),
    );
    forms
}

/// Replaces known secret values, as they are or as a guest may have encoded them.
pub(crate) struct Redactor {
    /// Sorted.
    values: Vec<Vec<u8>>,
    /// `None` if the values are too many to search for.
    finder: Option<AhoCorasick>,
    replacements: Vec<String>,
}

impl Redactor {
    fn new(secrets: SecretValues, replace: fn(usize, usize, Encoding) -> String) -> Self {
        let (SecretValues { values, names }, mut patterns, mut replacements) =
            (secrets, Vec::new(), Vec::new());
        let is_sought = |form: &[u8]| form.len() >= SHORTEST_SOUGHT_VALUE && !names.contains(form);
        for (number, value) in values.iter().enumerate() {
            // A file's last line break is seldom copied with its value.
            let trimmed = value.trim_ascii();
            if !is_sought(trimmed) {
                continue;
            }
            for form in forms_of(trimmed).into_iter().filter(|form| is_sought(form)) {
                replacements.push(replace(
                    number,
                    form.len().min(trimmed.len()),
                    Encoding::Plain,
                ));
                patterns.push(form);
            }
            patterns.push(BASE64_STANDARD.encode(value).into());
            replacements.push(replace(number, value.len(), Encoding::Base64));
        }
        let mut finder = AhoCorasick::builder();
        Self {
            values: values.into_iter().collect(),
            finder: finder
                .match_kind(MatchKind::LeftmostLongest)
                .build(patterns)
                .ok(),
            replacements,
        }
    }

    /// What stands in for one whole value, however short.
    pub(crate) fn placeholder_for(&self, value: &[u8]) -> String {
        let number = self.values.binary_search_by(|known| known[..].cmp(value));
        placeholder(number.unwrap_or(self.values.len()), value.len())
    }

    pub(crate) fn bytes(&self, bytes: &[u8]) -> Vec<u8> {
        match &self.finder {
            Some(finder) => finder.replace_all_bytes(bytes, &self.replacements),
            None => b"***".into(),
        }
    }

    pub(crate) fn text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.bytes(text.as_bytes())).into_owned()
    }

    /// Redacts every string in an object but those that identify it.
    pub(crate) fn object(&self, value: &mut Value) {
        const IDENTITY: [&str; 6] = [
            "apiVersion",
            "kind",
            "name",
            "namespace",
            "uid",
            "resourceVersion",
        ];
        let redact = &mut |text: &mut String| *text = self.text(text);
        let Value::Object(fields) = value else {
            return visit_strings(value, redact);
        };
        for (name, field) in fields {
            match (name.as_str(), field) {
                ("metadata", metadata) => self.object(metadata),
                ("items", Value::Array(items)) => {
                    items.iter_mut().for_each(|item| self.object(item))
                }
                (name, _) if IDENTITY.contains(&name) => {}
                (_, field) => visit_strings(field, redact),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn values_of(body: Value) -> SecretValues {
        let mut values = SecretValues::default();
        values.add_from(body.to_string().as_bytes());
        values
    }

    #[test]
    fn values_are_found_in_secrets_lists_and_patches_and_hidden_in_both_encodings() {
        let encoded = BASE64_STANDARD.encode("hunter22\n");
        for body in [
            json!({"data": {"password": encoded}}),
            json!({"stringData": {"password": "hunter22\n"}}),
            json!({"items": [{"data": {"password": encoded}}]}),
            json!([{"op": "add", "path": "/data/password", "value": encoded}]),
            json!([{"op": "add", "path": "/stringData", "value": {"password": "hunter22\n"}}]),
        ] {
            let text = format!("db://me:hunter22@db or {encoded}");
            assert_eq!(
                values_of(body).masked().text(&text),
                "db://me:***@db or ***"
            );
        }
    }

    #[test]
    fn escaped_values_are_hidden_and_a_value_that_is_a_name_is_left_alone() {
        let values =
            json!({"pem": "line one\nline two\n", "quoted": "pa\"ss w0rd", "database": "payments"});
        let redactor =
            values_of(json!({"metadata": {"name": "payments"}, "stringData": values})).masked();
        let text = format!("{values} pa%22ss%20w0rd line two");
        assert_eq!(
            redactor.text(&text),
            r#"{"database":"payments","pem":"***\n","quoted":"***"} *** ***"#
        );
    }

    #[test]
    fn placeholders_keep_lengths_differences_and_names() {
        let secret = json!({"stringData": {"a": "postgres", "b": "swordfis", "c": "1"}});
        let redactor = values_of(secret).with_placeholders();
        let mut object =
            json!({"metadata": {"name": "postgres"}, "spec": ["postgres", "swordfis", "1"]});
        redactor.object(&mut object);
        let spec = [b"postgres", b"swordfis"].map(|value| redactor.placeholder_for(value));
        assert_eq!(spec, ["redacte1", "redacte2"]);
        assert_eq!(
            object,
            json!({"metadata": {"name": "postgres"}, "spec": [spec[0], spec[1], "1"]})
        );
    }
}
