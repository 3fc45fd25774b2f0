//! The keys under a component's `limits`, which come from the table of limits.

use davit_core::guest::limits::{Limit, Unit};
use schemars::{Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value, json};

/// A key that names a limit.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct LimitKey(pub(super) Limit);

impl<'de> Deserialize<'de> for LimitKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Limit::named(&name)
            .map(Self)
            .ok_or_else(|| de::Error::unknown_field(&name, Limit::NAMES))
    }
}

pub(super) fn schema(_: &mut SchemaGenerator) -> Schema {
    let property = |limit: &Limit| {
        let types = match limit.unit() {
            Unit::Bytes => json!(["string", "integer", "null"]),
            Unit::Milliseconds => json!(["string", "null"]),
            Unit::Count => json!(["integer", "null"]),
        };
        let default = limit
            .default_value()
            .map_or("its syncTimeout".into(), |value| limit.unit().format(value));
        let description = format!(
            "{}. By default the host's, else {default}.",
            limit.description()
        );
        (
            limit.name().to_owned(),
            json!({"description": description, "type": types}),
        )
    };
    let properties: Map<String, Value> = Limit::ALL
        .iter()
        .filter(|limit| !limit.is_host_wide())
        .map(property)
        .collect();
    json_schema!({
        "type": ["object", "null"],
        "properties": properties,
        "additionalProperties": false,
    })
}

/// Refuses a limit that a component cannot have for itself.
pub(super) fn check_own(limit: Limit) -> Result<(), String> {
    if limit.is_host_wide() {
        return Err(format!(
            "all components share the {0} limit; set it with --limit {0}=VALUE",
            limit.name()
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::parse_limit;

    #[test]
    fn the_documented_table_has_every_limit_with_its_default() {
        let page = include_str!("../../../docs/limits.md");
        let rows = page
            .lines()
            .skip_while(|line| !line.starts_with("| Limit |"))
            .skip(2);
        let documented = rows.take_while(|line| line.starts_with('|')).map(|row| {
            let cells: Vec<&str> = row.split('|').map(str::trim).collect();
            let limit = Limit::named(cells[1].trim_matches('`')).expect(row);
            let default = cells[2].trim_matches('`');
            (
                limit,
                (default != "syncTimeout").then(|| parse_limit(limit, default).unwrap()),
                cells[3],
            )
        });
        let real = Limit::ALL
            .iter()
            .map(|limit| (*limit, limit.default_value(), limit.description()));
        assert_eq!(documented.collect::<Vec<_>>(), real.collect::<Vec<_>>());
    }
}
