//! JSON that could mislead a scanner: brackets and quotes within strings, and familiar keys in
//! other places.

use fastrand::Rng;
use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::select,
};
use serde_json::{Map, Value};

const KEYS: &[&str] = &[
    "a",
    "é",
    "",
    "items",
    "metadata",
    "managedFields",
    "kind",
    "name",
    "x\"items",
    "}",
];
const PIECES: &[&str] = &[
    "a",
    "\"",
    "\\",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    " ",
    "\n",
    "é",
    "🦀",
    "\"items\":[",
];

/// The contents of a string.
pub fn json_string() -> BoxedStrategy<String> {
    vec(select(PIECES), 0..5)
        .prop_map(|pieces| pieces.concat())
        .boxed()
}

/// An object of a few levels.
pub fn json_object() -> BoxedStrategy<Value> {
    let scalar = prop_oneof![
        1 => Just(Value::Null),
        1 => any::<bool>().prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        4 => json_string().prop_map(Value::from),
    ];
    object_of(scalar.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            object_of(inner)
        ]
    }))
}

fn object_of(values: impl Strategy<Value = Value> + 'static) -> BoxedStrategy<Value> {
    let members = btree_map(select(KEYS).prop_map(String::from), values, 0..4);
    members
        .prop_map(|members| Map::from_iter(members).into())
        .boxed()
}

/// Writes `value` with the white space, the order of members and the escapes that `style` picks.
pub fn spell(value: &Value, style: u64) -> String {
    spell_with(value, &mut Rng::with_seed(style))
}

fn spell_with(value: &Value, rng: &mut Rng) -> String {
    let gap = |rng: &mut Rng| ["", "", "", "", " ", "\n  ", "\t", "\r\n"][rng.usize(..8)];
    let text = match value {
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| spell_with(item, rng)).collect();
            format!("[{}{}]", gap(rng), items.join(","))
        }
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| {
                format!(
                    "{}{}{}:{}",
                    gap(rng),
                    Value::from(&**key),
                    gap(rng),
                    spell_with(value, rng)
                )
            };
            let mut members: Vec<_> = members.iter().map(member).collect();
            rng.shuffle(&mut members);
            format!("{{{}{}}}", gap(rng), members.join(","))
        }
        Value::String(text) if rng.u8(..4) == 0 => {
            format!(
                "\"{}\"",
                text.encode_utf16()
                    .map(|unit| format!("\\u{unit:04x}"))
                    .collect::<Vec<_>>()
                    .concat()
            )
        }
        scalar => scalar.to_string(),
    };
    format!("{}{text}{}", gap(rng), gap(rng))
}
