//! Label and field selectors, in the API server's syntax.

use std::{fmt, str::FromStr};

use serde_json::{Value, json};

use super::Object;
use crate::{InvalidInput, text::quoted};

const MAX_SELECTOR_BYTES: usize = 4096;
/// The white space that the API server skips in a label selector.
const BLANK: [char; 4] = [' ', '\t', '\r', '\n'];

/// A label selector such as `app=web,tier in (a,b),!legacy`. The default selects everything.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct LabelSelector {
    /// Sorted, so that two spellings of one selector share an informer.
    requirements: Vec<(String, Test)>,
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
enum Test {
    Exists,
    Absent,
    In(Vec<String>),
    NotIn(Vec<String>),
    Above(i64),
    Below(i64),
}

impl LabelSelector {
    /// Whether it selects everything.
    pub fn is_empty(&self) -> bool {
        self.requirements.is_empty()
    }

    /// How many labels and values it names.
    pub(crate) fn words(&self) -> usize {
        let values = |test: &Test| {
            if let Test::In(values) | Test::NotIn(values) = test {
                values.len()
            } else {
                0
            }
        };
        self.requirements
            .iter()
            .map(|(_, test)| 1 + values(test))
            .sum()
    }

    /// The labels that a selected object must have, each with its allowed values if it names any.
    pub(crate) fn required_labels(&self) -> impl Iterator<Item = (&str, &[String])> {
        self.requirements
            .iter()
            .filter_map(|(label, test)| match test {
                Test::In(values) => Some((label.as_str(), values.as_slice())),
                Test::Exists | Test::Above(_) | Test::Below(_) => Some((label.as_str(), &[][..])),
                Test::Absent | Test::NotIn(_) => None,
            })
    }

    /// Whether it selects `object`.
    pub fn matches(&self, object: &Object) -> bool {
        self.matches_labels(|label| object.label(label))
    }

    /// The `matchExpressions` of Kubernetes's structured selector, which has no `<` or `>`.
    #[doc(hidden)]
    pub fn expressions(&self) -> Option<Vec<Value>> {
        let expression = |(key, test): &(String, Test)| match test {
            Test::Exists => Some(json!({"key": key, "operator": "Exists"})),
            Test::Absent => Some(json!({"key": key, "operator": "DoesNotExist"})),
            Test::In(values) => Some(json!({"key": key, "operator": "In", "values": values})),
            Test::NotIn(values) => Some(json!({"key": key, "operator": "NotIn", "values": values})),
            Test::Above(_) | Test::Below(_) => None,
        };
        self.requirements.iter().map(expression).collect()
    }

    pub(crate) fn matches_labels<'a>(&self, value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.requirements.iter().all(|(label, test)| {
            let value = value_of(label);
            let among = |values: &[String]| {
                value.is_some_and(|value| values.iter().any(|listed| listed == value))
            };
            let number = || value?.parse::<i64>().ok();
            match test {
                Test::Exists => value.is_some(),
                Test::Absent => value.is_none(),
                Test::In(values) => among(values),
                Test::NotIn(values) => !among(values),
                Test::Above(bound) => number().is_some_and(|number| number > *bound),
                Test::Below(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }
}

impl FromStr for LabelSelector {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        if text.len() > MAX_SELECTOR_BYTES {
            return Err(format!("a label selector has at most {MAX_SELECTOR_BYTES} bytes").into());
        }
        if text.trim_matches(BLANK).is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        let parse = |term: &str| {
            requirement(term.trim_matches(BLANK)).ok_or_else(|| {
                format!(
                    "label selector: {} is not like `a`, `!a`, `a=b`, `a!=b`, `a in (b,c)` or `a \
                     notin (b,c)`",
                    quoted(term.trim_matches(BLANK))
                )
            })
        };
        let mut requirements = terms.map(parse).collect::<Result<Vec<_>, _>>()?;
        requirements.sort();
        requirements.dedup();
        Ok(Self { requirements })
    }
}

fn requirement(term: &str) -> Option<(String, Test)> {
    if let Some(label) = term.strip_prefix('!') {
        return Some((label_name(label.trim_start_matches(BLANK))?, Test::Absent));
    }
    let (label, rest) = term.split_at(
        term.find(|c| BLANK.contains(&c) || "=!<>".contains(c))
            .unwrap_or(term.len()),
    );
    let rest = rest.trim_start_matches(BLANK);
    let set = |text: &str| {
        let members = text
            .trim_matches(BLANK)
            .strip_prefix('(')?
            .strip_suffix(')')?
            .split(',');
        let mut values = members.map(label_value).collect::<Option<Vec<_>>>()?;
        values.sort();
        // The API server cannot read a set that ends with two empty values.
        values.dedup();
        Some(values)
    };
    let test = if rest.is_empty() {
        Test::Exists
    } else if let Some(value) = rest.strip_prefix("==").or(rest.strip_prefix('=')) {
        Test::In(vec![label_value(value)?])
    } else if let Some(value) = rest.strip_prefix("!=") {
        Test::NotIn(vec![label_value(value)?])
    } else if let Some(bound) = rest.strip_prefix('>') {
        Test::Above(label_value(bound)?.parse().ok()?)
    } else if let Some(bound) = rest.strip_prefix('<') {
        Test::Below(label_value(bound)?.parse().ok()?)
    } else if let Some(values) = rest.strip_prefix("notin") {
        Test::NotIn(set(values)?)
    } else {
        Test::In(set(rest.strip_prefix("in")?)?)
    };
    Some((label_name(label)?, test))
}

fn label_name(text: &str) -> Option<String> {
    let name = match text.split_once('/') {
        Some((prefix, name)) => crate::resource::check_dns_name("prefix", prefix)
            .ok()
            .map(|()| name)?,
        None => text,
    };
    (!name.is_empty() && label_value(name)? == name).then(|| text.to_owned())
}

fn label_value(text: &str) -> Option<String> {
    let text = text.trim_matches(BLANK);
    let plain = |c: char| c.is_ascii_alphanumeric();
    let well_formed = text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || "-_.".contains(c));
    (text.is_empty() || (well_formed && text.len() <= 63)).then(|| text.to_owned())
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.requirements.iter().map(|(label, test)| match test {
            Test::Exists => label.clone(),
            Test::Absent => format!("!{label}"),
            Test::In(values) if values.len() == 1 => format!("{label}={}", values[0]),
            Test::NotIn(values) if values.len() == 1 => format!("{label}!={}", values[0]),
            Test::In(values) => format!("{label} in ({})", values.join(",")),
            Test::NotIn(values) => format!("{label} notin ({})", values.join(",")),
            Test::Above(bound) => format!("{label}>{bound}"),
            Test::Below(bound) => format!("{label}<{bound}"),
        });
        f.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

/// A field selector such as `metadata.name=a,type!=Opaque`. The default selects everything.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct FieldSelector {
    terms: Vec<FieldTerm>,
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct FieldTerm {
    path: String,
    equal: bool,
    value: String,
}

impl FieldSelector {
    /// Whether it selects everything.
    pub fn is_empty(&self) -> bool {
        self.terms.is_empty()
    }

    /// Narrows the selector to the object called `name`.
    #[must_use]
    pub fn and_name(mut self, name: &str) -> Self {
        self.terms.push(FieldTerm {
            path: "metadata.name".into(),
            equal: true,
            value: name.into(),
        });
        self
    }

    /// The one name that it selects, if it says so.
    pub fn only_name(&self) -> Option<&str> {
        self.terms
            .iter()
            .find(|term| term.equal && term.path == "metadata.name")
            .map(|term| term.value.as_str())
    }

    /// Whether the API server would select `object`, taking each field's name for its JSON path.
    pub(crate) fn matches(&self, object: &Object) -> bool {
        if self.is_empty() {
            return true;
        }
        let tree: Value = serde_json::from_slice(&object.to_json()).unwrap_or_default();
        self.terms.iter().all(|term| {
            let same = match term.path.split('.').fold(&tree, |node, field| &node[field]) {
                Value::String(text) => *text == term.value,
                Value::Null => matches!(term.value.as_str(), "" | "false" | "0"),
                other => serde_json::to_string(other).is_ok_and(|text| text == term.value),
            };
            same == term.equal
        })
    }
}

impl FromStr for FieldSelector {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        if text.len() > MAX_SELECTOR_BYTES {
            return Err(format!("a field selector has at most {MAX_SELECTOR_BYTES} bytes").into());
        }
        let mut escaped = false;
        let terms = text.split(|c| {
            let separates = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            separates
        });
        let parse = |term: &str| {
            field_term(term).ok_or_else(|| {
                format!(
                    "field selector: {} is not like `a.b=c` or `a.b!=c`",
                    quoted(term)
                )
            })
        };
        let mut terms = terms
            .filter(|term| !term.trim().is_empty())
            .map(parse)
            .collect::<Result<Vec<_>, _>>()?;
        terms.sort();
        Ok(Self { terms })
    }
}

fn field_term(term: &str) -> Option<FieldTerm> {
    let (left, right) = term.split_once('=')?;
    let (path, equal, right) = match left.strip_suffix('!') {
        Some(path) => (path.trim(), false, right),
        None => (left.trim(), true, right.strip_prefix('=').unwrap_or(right)),
    };
    let mut value = String::new();
    let mut chars = right.chars();
    while let Some(c) = chars.next() {
        value.push(match c {
            '\\' => chars.next().filter(|c| r"\,=".contains(*c))?,
            '=' => return None,
            plain => plain,
        });
    }
    let well_formed = !path.is_empty()
        && path
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    well_formed.then(|| FieldTerm {
        path: path.into(),
        equal,
        value,
    })
}

impl fmt::Display for FieldSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.terms.iter().map(|term| {
            let value = term
                .value
                .replace('\\', r"\\")
                .replace(',', r"\,")
                .replace('=', r"\=");
            format!(
                "{}{}{value}",
                term.path,
                if term.equal { "=" } else { "!=" }
            )
        });
        f.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod properties;
