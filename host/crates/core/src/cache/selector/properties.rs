//! Selectors against the grammars of apimachinery's `labels` and `fields` packages.

use std::collections::{BTreeMap, BTreeSet};

use davit_properties::{LABEL_VALUES, LABELS, check_parser, label_selectors, matching, near};
use proptest::{
    collection::{btree_map, vec},
    sample::select,
};
use serde_json::json;

use super::{FieldSelector, LabelSelector};
use crate::cache::fixtures::object_with;

/// A label, an operator in one spelling, and its operands.
type Requirement = (String, &'static str, BTreeSet<String>);

fn tokens(mut text: &str) -> Vec<&str> {
    const BLANK: [char; 4] = [' ', '\t', '\r', '\n'];
    let mut tokens = Vec::new();
    loop {
        text = text.trim_start_matches(BLANK);
        let length = match text.find(|c| BLANK.contains(&c) || "=!(),<>".contains(c)) {
            None if text.is_empty() => return tokens,
            None => text.len(),
            Some(0) if text.starts_with("==") || text.starts_with("!=") => 2,
            Some(length) => length.max(1),
        };
        tokens.push(&text[..length]);
        text = &text[length..];
    }
}

fn is_word(text: &str, outer: fn(&u8) -> bool, inner: &[u8]) -> bool {
    let last = text.len().saturating_sub(1);
    !text.is_empty()
        && text
            .bytes()
            .enumerate()
            .all(|(at, c)| outer(&c) || (0 < at && at < last && inner.contains(&c)))
}

fn is_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, u8::is_ascii_alphanumeric, b"-_.")
}

fn is_label(text: &str) -> bool {
    let is_dns_part = |part| is_word(part, |c| matches!(c, b'a'..=b'z' | b'0'..=b'9'), b"-");
    match *text.split('/').collect::<Vec<_>>() {
        [name] => is_name(name),
        [prefix, name] => {
            prefix.len() <= 253 && prefix.split('.').all(is_dns_part) && is_name(name)
        }
        _ => false,
    }
}

fn requirement(tokens: &[&str]) -> Option<Requirement> {
    let value = |tokens: &[&str]| match *tokens {
        [] => Some(String::new()),
        [word] => is_name(word).then(|| word.into()),
        _ => None,
    };
    let set = |tokens: &[&str]| {
        tokens
            .split(|token| *token == ",")
            .map(value)
            .collect::<Option<BTreeSet<_>>>()
    };
    let number = |tokens: &[&str]| {
        Some(BTreeSet::from([value(tokens)?
            .parse::<i64>()
            .ok()?
            .to_string()]))
    };
    let (label, operator, operands) = match tokens {
        ["!", label] => (label, "absent", BTreeSet::new()),
        [label] => (label, "exists", BTreeSet::new()),
        [label, "=" | "==", rest @ ..] => (label, "in", [value(rest)?].into()),
        [label, "!=", rest @ ..] => (label, "notin", [value(rest)?].into()),
        [label, "in", "(", rest @ .., ")"] => (label, "in", set(rest)?),
        [label, "notin", "(", rest @ .., ")"] => (label, "notin", set(rest)?),
        [label, ">", rest @ ..] => (label, ">", number(rest)?),
        [label, "<", rest @ ..] => (label, "<", number(rest)?),
        _ => return None,
    };
    is_label(label).then(|| ((*label).into(), operator, operands))
}

fn requirements(text: &str) -> Option<BTreeSet<Requirement>> {
    let (tokens, mut depth) = (tokens(text), 0);
    let terms = tokens.split(|token| {
        depth += i32::from(*token == "(") - i32::from(*token == ")");
        *token == "," && depth == 0
    });
    terms
        .filter(|_| !tokens.is_empty())
        .map(requirement)
        .collect()
}

fn holds((label, operator, operands): &Requirement, labels: &BTreeMap<&str, &str>) -> bool {
    let Some(value) = labels.get(&**label) else {
        return matches!(*operator, "absent" | "notin");
    };
    let order = || {
        Some(
            value
                .parse::<i64>()
                .ok()?
                .cmp(&operands.first()?.parse().ok()?),
        )
    };
    match *operator {
        "in" => operands.contains(*value),
        "notin" => !operands.contains(*value),
        ">" => order().is_some_and(|order| order.is_gt()),
        "<" => order().is_some_and(|order| order.is_lt()),
        other => other == "exists",
    }
}

#[test]
fn label_selectors_are_read_and_matched_as_by_the_api_server() {
    let labels = btree_map(select(LABELS), select(LABEL_VALUES), 0..4);
    check_parser(
        5000,
        (label_selectors(), vec(labels, 3)),
        |(text, label_sets)| {
            let (parsed, expected) = (text.parse::<LabelSelector>(), requirements(&text));
            assert_eq!(parsed.is_ok(), expected.is_some(), "{parsed:?}");
            let (Ok(selector), Some(expected)) = (parsed, expected) else {
                return false;
            };
            for labels in label_sets {
                let object = object_with("a", 1, json!({"labels": labels}));
                assert_eq!(
                    selector.matches(&object),
                    expected
                        .iter()
                        .all(|requirement| holds(requirement, &labels)),
                    "{labels:?}"
                );
            }
            let sent = selector.to_string();
            assert_eq!(requirements(&sent).as_ref(), Some(&expected), "{sent}");
            // The API server cannot read a set that ends with two empty values.
            assert!(!sent.contains(",,)"), "{sent}");
            if !text.trim().is_empty() {
                assert_eq!(
                    format!("{sent},{text}").parse(),
                    Ok(selector),
                    "two spellings must share an informer"
                );
            }
            true
        },
    );
}

/// Each term's field, whether it asks for equality, and its value. Unlike Go's, this drops the
/// space around a field and refuses one that cannot be a path, as the API server then would.
fn field_terms(text: &str) -> Option<BTreeSet<(String, bool, String)>> {
    // Each character, and whether it was escaped.
    let (mut chars, mut symbols) = (text.chars(), Vec::new());
    while let Some(c) = chars.next() {
        symbols.push(if c == '\\' {
            (
                chars.next().filter(|c| matches!(c, '\\' | ',' | '='))?,
                true,
            )
        } else {
            (c, false)
        });
    }
    let text_of =
        |symbols: &[(char, bool)]| symbols.iter().map(|symbol| symbol.0).collect::<String>();
    let term = |symbols: &[(char, bool)]| {
        let parts: Vec<_> = symbols.split(|symbol| *symbol == ('=', false)).collect();
        let (field, equal, value) = match *parts {
            [[field @ .., ('!', _)], value] => (field, false, value),
            [field, value] | [field, [], value] => (field, true, value),
            _ => return None,
        };
        let field = text_of(field).trim().to_owned();
        let is_path = !field.is_empty()
            && field
                .bytes()
                .all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c));
        is_path.then(|| (field, equal, text_of(value)))
    };
    symbols
        .split(|symbol| *symbol == (',', false))
        .filter(|term| !text_of(term).trim().is_empty())
        .map(term)
        .collect()
}

#[test]
fn field_selectors_are_read_and_matched_as_by_the_api_server() {
    const PIECES: &[&str] = &[
        "a", "7", ".", "=", "==", "!=", "!", ",", "\\", "\\,", "\\=", "\\\\", " ", "é",
    ];
    let term = r"metadata\.(name|generation|flag|unset)(=|==|!=)(|a|7| 7|true|a\\,|\\=|\\\\)";
    let name = select(&["a", "7", "a,", "=", "\\"][..]);
    check_parser(
        5000,
        (
            near(matching(&format!("{term}(,{term}){{0,2}}")), PIECES),
            name,
        ),
        |(text, name)| {
            let (parsed, expected) = (text.parse::<FieldSelector>(), field_terms(&text));
            assert_eq!(parsed.is_ok(), expected.is_some(), "{parsed:?}");
            let (Ok(selector), Some(expected)) = (parsed, expected) else {
                return false;
            };
            assert_eq!(field_terms(&selector.to_string()).as_ref(), Some(&expected));
            // The API server compares each field's text.
            let fields = [
                ("name", name),
                ("generation", "7"),
                ("flag", "true"),
                ("unset", ""),
            ];
            let matches = expected.iter().map(|(path, equal, value)| {
                let (_, text) = fields
                    .iter()
                    .find(|(field, _)| path.strip_prefix("metadata.") == Some(field))?;
                Some(*equal == (text == value))
            });
            if let Some(matches) = matches.collect::<Option<Vec<_>>>() {
                let object = object_with(name, 1, json!({"generation": 7, "flag": true}));
                assert_eq!(selector.matches(&object), !matches.contains(&false));
            }
            true
        },
    );
}
