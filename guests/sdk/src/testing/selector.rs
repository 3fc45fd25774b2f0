//! Label and field selectors, matched against plain JSON.

use serde_json::Value;

use crate::{Error, Result};

pub(super) fn matches_labels(selector: &str, object: &Value) -> Result<bool> {
    matches(selector, |name| object["metadata"]["labels"][name].as_str())
}

pub(super) fn matches_fields(selector: &str, object: &Value) -> Result<bool> {
    matches(selector, |path| {
        Some(
            path.split('.')
                .fold(object, |value, field| &value[field])
                .as_str()
                .unwrap_or_default(),
        )
    })
}

fn matches<'a>(selector: &str, lookup: impl Fn(&str) -> Option<&'a str>) -> Result<bool> {
    let mut in_set = false;
    let terms = selector.split(|c| {
        in_set = (in_set || c == '(') && c != ')';
        c == ',' && !in_set
    });
    let mut all = true;
    for term in terms.map(str::trim).filter(|term| !term.is_empty()) {
        all &= if let Some((head, set)) =
            term.strip_suffix(')').and_then(|term| term.split_once('('))
        {
            let member = |name| set.split(',').any(|item| Some(item.trim()) == lookup(name));
            match head.split_whitespace().collect::<Vec<_>>()[..] {
                [name, "in"] => member(name),
                [name, "notin"] => !member(name),
                _ => {
                    return Err(Error::invalid_argument(format!(
                        "`{term}` is not a selector's term"
                    )));
                }
            }
        } else if let Some((name, value)) = term.split_once("!=") {
            lookup(name.trim()) != Some(value.trim())
        } else if let Some((name, value)) = term.split_once("==").or_else(|| term.split_once('=')) {
            lookup(name.trim()) == Some(value.trim())
        } else if term.contains(['<', '>', '(', ')']) {
            return Err(Error::invalid_argument(format!(
                "the harness cannot match `{term}`"
            )));
        } else if let Some(name) = term.strip_prefix('!') {
            lookup(name.trim()).is_none()
        } else {
            lookup(term).is_some()
        };
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_term_is_matched() {
        let object = serde_json::json!({"metadata": {"labels": {"a": "1", "b": "2"}}});
        for selector in [
            "",
            "a",
            "!c",
            "a=1,b==2",
            "a!=2",
            "c!=2",
            "a in (0, 1),b notin (3,4)",
        ] {
            assert!(matches_labels(selector, &object).unwrap(), "{selector}");
        }
        for selector in ["c", "!a", "a=1,b=1", "a!=1", "a in (2,3)", "b notin (1,2)"] {
            assert!(!matches_labels(selector, &object).unwrap(), "{selector}");
        }
        assert!(matches_labels("a among (1)", &object).is_err());
    }
}
