//! The API server parses an apply as YAML 1.1, of which JSON is not quite a subset.
//!
//! YAML takes some raw characters for line breaks, and refuses others. It also refuses an escaped
//! surrogate pair, a key that is long, and some white space.

use std::fmt::Write;

use bytes::Bytes;
use serde::de::IgnoredAny;

pub(super) const MEDIA_TYPE: &str = "application/apply-patch+yaml";
/// YAML looks this many characters ahead for the colon after a key, unless `?` announces the key.
const LONGEST_PLAIN_KEY: usize = 1000;

/// YAML that means what the JSON `body` means. A body that is not JSON is left as it is.
pub(super) fn json_as_yaml(body: &Bytes) -> Bytes {
    let json = str::from_utf8(body).ok();
    json.filter(|json| serde_json::from_str::<IgnoredAny>(json).is_ok())
        .and_then(rewrite)
        .map_or_else(|| body.clone(), Bytes::from)
}

fn rewrite(mut json: &str) -> Option<String> {
    let mut yaml = String::with_capacity(json.len());
    loop {
        let (punctuation, rest) = json.split_at(json.find('"').unwrap_or(json.len()));
        yaml.extend(punctuation.split_ascii_whitespace());
        if rest.is_empty() {
            return Some(yaml);
        }
        let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        let text = strings.next()?.ok()?;
        json = rest.get(strings.byte_offset()..)?;
        let start = yaml.len();
        quote(&text, &mut yaml);
        if yaml.len() - start > LONGEST_PLAIN_KEY && json.trim_ascii_start().starts_with(':') {
            yaml.insert_str(start, "? ");
        }
    }
}

fn quote(text: &str, yaml: &mut String) {
    yaml.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => yaml.extend(['\\', character]),
            '\n' => yaml.push_str("\\n"),
            '\r' => yaml.push_str("\\r"),
            '\t' => yaml.push_str("\\t"),
            '\0'..='\u{1f}'
            | '\u{7f}'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                _ = write!(yaml, "\\u{:04x}", u32::from(character));
            }
            _ => yaml.push(character),
        }
    }
    yaml.push('"');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_yaml_would_misread_is_rewritten() {
        for (json, yaml) in [
            ("{\"a\":\"\u{85}\u{7f} é\"}", r#"{"a":"\u0085\u007f é"}"#),
            (r#"["\ud83d\ude00\/\"\\",1e3]"#, r#"["😀/\"\\",1e3]"#),
            ("\t{\"a b\"\n: [ true ]}", r#"{"a b":[true]}"#),
            ("a: \"real  YAML\"\n", "a: \"real  YAML\"\n"),
        ] {
            assert_eq!(json_as_yaml(&json.into()), yaml);
        }
    }
}
