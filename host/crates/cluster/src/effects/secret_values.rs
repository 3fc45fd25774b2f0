//! Keeps the values of Secrets out of error messages, which go on to logs, events and `/status`.

use davit_core::{ResourceType, guest::imports::ApiError};

const WITHHELD: &str = "(withheld)";
/// What comes before a value, and how the value begins.
const GO_VALUES: [(&str, &str); 3] = [
    (", got ", "&"),
    (" ", "map["),
    ("cannot unmarshal ", "number "),
];

/// The API server answers a patch that it cannot decode by quoting the whole patched object, stored
/// values included. The raw `Status` is left unchanged, since only the guest sees it.
pub(super) fn withhold(resource: &ResourceType, mut error: ApiError) -> ApiError {
    if resource.group.is_empty() && resource.plural == "secrets" {
        error.message = without_values(&error.message);
    }
    error
}

fn without_values(message: &str) -> String {
    let mut kept = String::new();
    let mut rest = message;
    while let Some((before, value)) = rest.split_once("Invalid value: ") {
        kept += &format!("{before}Invalid value: {WITHHELD}");
        // The end of an unquoted value cannot be found, so drop the rest of the message.
        rest = after_quoted(value).unwrap_or_default();
    }
    kept += rest;
    // Errors of applies and strategic patches print values in Go's syntax, with no clear end. Drop
    // everything from the first such value.
    let starts = GO_VALUES
        .iter()
        .filter_map(|(lead, value)| Some(kept.find(&format!("{lead}{value}"))? + lead.len()));
    starts.min().map_or_else(
        || kept.clone(),
        |start| format!("{}{WITHHELD}", &kept[..start]),
    )
}

fn after_quoted(text: &str) -> Option<&str> {
    let mut chars = text.strip_prefix('"')?.chars();
    loop {
        match chars.next()? {
            '"' => return Some(chars.as_str()),
            '\\' => drop(chars.next()),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_go_and_the_field_and_the_cause_stay() {
        for (message, kept) in [
            (
                r#"patch: Invalid value: "{\"k\":\"dg==\\\"}": bad base64"#,
                "patch: Invalid value: (withheld): bad base64",
            ),
            (
                r#"[a: Invalid value: "v": x, b: Invalid value: "w": y]"#,
                "[a: Invalid value: (withheld): x, b: Invalid value: (withheld): y]",
            ),
            (
                r#"data: Invalid value: {"k":"v"}: x"#,
                "data: Invalid value: (withheld)",
            ),
            (
                r#"data: Invalid value: "never closed"#,
                "data: Invalid value: (withheld)",
            ),
            (
                ".data.k: expected string, got &value.valueUnstructured{Value:1234}",
                ".data.k: expected string, got (withheld)",
            ),
            (
                "unknown patch type: x in map: map[stringData:map[k:v]]",
                "unknown patch type: x in map: (withheld)",
            ),
            (
                "json: cannot unmarshal number 1234 into Go struct",
                "json: cannot unmarshal (withheld)",
            ),
            (r#"secrets "a" not found"#, r#"secrets "a" not found"#),
        ] {
            assert_eq!(super::without_values(message), kept);
        }
    }
}
