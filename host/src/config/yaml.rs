//! YAML as people save it, with errors that give the line and the key.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    path::Path,
};

use davit_core::text;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_path_to_error::{Segment, Track};
use serde_saphyr::{Error, Location, Spanned, UserMessageFormatter};

/// The most that a ConfigMap can hold.
const MAX_BYTES: u64 = 1 << 20;

/// The file's text, without a byte-order mark. Does blocking I/O.
pub(crate) fn read(path: &Path) -> Result<String, String> {
    let unreadable = |error: io::Error| format!("cannot read it: {error}");
    // Opening a pipe would wait for ever, and it could not be read again.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err("it is not a regular file; name a YAML or JSON file".into());
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!(
            "it has more than {} MiB; move large data out of `config`",
            MAX_BYTES >> 20
        ));
    }
    decode(&bytes)
}

/// Also decodes UTF-16, which Windows PowerShell writes.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let text =
            char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok()
            .filter(|_| odd.is_empty())
            .ok_or_else(|| "it is not valid UTF-16; save it as UTF-8".to_owned())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            str::from_utf8(rest).map(Into::into).map_err(|error| {
                let line = rest[..error.valid_up_to()]
                    .split(|byte| *byte == b'\n')
                    .count();
                format!("line {line}: this is not UTF-8; save the file as UTF-8")
            })
        }
    }
}

/// `None` if the text holds no value.
pub(super) fn parse<T: DeserializeOwned>(text: &str) -> Result<Option<T>, String> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        reject_unsupported_tags: true,
        emit_comments: false,
        with_snippet: false,
        // Many entries that share one anchor are the usual case; the totals stay bounded.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let mut track = Track::new();
    let parsed = serde_saphyr::with_deserializer_from_str_with_options(
        without_empty_end(text),
        options,
        |deserializer| {
            Option::<T>::deserialize(serde_path_to_error::Deserializer::new(
                deserializer,
                &mut track,
            ))
        },
    );
    parsed.map_err(|error| describe(&error, &key_of(track)) + hint(&error, text))
}

/// A hint about a common typo on the error's line, where the parser's own message is misleading.
fn hint(error: &Error, text: &str) -> &'static str {
    let line = error
        .location()
        .and_then(|location| text.lines().nth(location.line().checked_sub(1)? as usize));
    match line.unwrap_or_default() {
        line if line.contains('\u{a0}') => {
            "; the line has a no-break space, so type its spaces again"
        }
        line if line.trim_start().starts_with("//") => "; a comment starts with #, not //",
        _ => "",
    }
}

/// Templates often end with `---`, which starts a second, empty document.
fn without_empty_end(text: &str) -> &str {
    let is_empty = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let marker = text
        .rfind("\n---")
        .filter(|at| text[at + 4..].lines().all(is_empty));
    marker.map_or(text, |at| &text[..=at])
}

pub(super) fn error_at(location: Location, key: &str, problem: &str) -> String {
    let line = if location.line() == 0 {
        String::new()
    } else {
        format!("line {}: ", location.line())
    };
    format!(
        "{line}{key}{}{problem}",
        if key.is_empty() { "" } else { ": " }
    )
}

fn key_of(track: Track) -> String {
    let mut key = String::new();
    for segment in &track.path() {
        match segment {
            Segment::Seq { index } => key += &format!("[{index}]"),
            // `Spanned` adds a path segment with this name.
            Segment::Map { key: name } if name != "value" => {
                key += &format!(".{}", text::truncate(name, 100))
            }
            _ => {}
        }
    }
    key.trim_start_matches('.').into()
}

fn describe(error: &Error, key: &str) -> String {
    let problem = match error {
        Error::AliasError { error: cause, .. } if cause.location().is_some() => {
            return describe(cause, key);
        }
        Error::SerdeUnknownField {
            field, expected, ..
        } => {
            format!(
                "unknown key {}; {}",
                text::quoted(field),
                suggest(field, expected)
            )
        }
        Error::SerdeMissingField { field, .. } => format!("the key `{field}` is missing"),
        Error::DuplicateMappingKey { key, .. } => {
            format!(
                "the key {} is there twice; remove one",
                text::quoted(key.as_deref().unwrap_or_default())
            )
        }
        Error::NullIntoString { .. } => "the value is missing".into(),
        Error::MultipleDocuments { .. } => {
            "a second document starts here; list all components in one".into()
        }
        Error::Unexpected { expected, .. } if expected.contains("sequence") => {
            "write a list, such as [a, b]".into()
        }
        Error::Unexpected { expected, .. } if expected.contains("mapping") => {
            "write `key: value` pairs".into()
        }
        Error::Unexpected { expected, .. } if expected.contains("scalar") => {
            "write a single value".into()
        }
        _ => {
            let message = error.render_with_formatter(&UserMessageFormatter);
            message
                .rsplit_once(" at line ")
                .map_or(&*message, |(problem, _)| problem)
                .into()
        }
    };
    error_at(error.location().unwrap_or(Location::UNKNOWN), key, &problem)
}

fn suggest(unknown: &str, known: &[&str]) -> String {
    let unknown = text::truncate(unknown, 100)
        .to_lowercase()
        .replace(['-', '_'], "");
    let likeness = |key: &str| {
        let key = key.to_lowercase();
        let is_part = unknown.len() >= 4 && (key.contains(&unknown) || unknown.contains(&key));
        strsim::normalized_damerau_levenshtein(&unknown, &key).max(if is_part { 0.6 } else { 0.0 })
    };
    match known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
    {
        Some(key) if likeness(key) >= 0.6 => format!("did you mean `{key}`?"),
        _ => format!("the keys here are `{}`", known.join("`, `")),
    }
}

/// Any value, with the location of each part.
pub(super) enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Mapping(Vec<(String, Spanned<Node>)>),
}

/// Refuses a number that would lose digits, such as the version `1.10`.
pub(super) fn to_json(node: Spanned<Node>, key: &str, text: &str) -> Result<Value, String> {
    match node.value {
        Node::Scalar(value) if value.is_f64() => {
            let span = node.defined.span();
            let range = span
                .byte_offset()
                .zip(span.byte_len())
                .map(|(at, len)| at as usize..(at + len) as usize);
            let written = range.and_then(|range| text.get(range)).unwrap_or_default();
            let is_digits =
                |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
            let loses_digits = match written.split_once('.') {
                Some((_, fraction)) => {
                    is_digits(fraction) && fraction.len() > 1 && fraction.ends_with('0')
                }
                None => is_digits(written),
            };
            if loses_digits {
                let problem = format!(
                    "{written} would reach the guest as {value}; write \"{written}\" or {value}"
                );
                return Err(error_at(node.defined, key, &problem));
            }
            Ok(value)
        }
        Node::Scalar(value) => Ok(value),
        Node::List(items) => items
            .into_iter()
            .enumerate()
            .map(|(index, item)| to_json(item, &format!("{key}[{index}]"), text))
            .collect(),
        Node::Mapping(pairs) => {
            let convert = |(name, value): (String, _)| {
                to_json(
                    value,
                    &format!("{key}.{}", text::truncate(&name, 100)),
                    text,
                )
                .map(|value| (name, value))
            };
            pairs.into_iter().map(convert).collect()
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyNode)
    }
}

struct AnyNode;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for AnyNode {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| pairs.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Node::Mapping)
    }
}
