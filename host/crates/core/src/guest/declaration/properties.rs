//! A declaration is a guest's output, so it may be anything.

use davit_properties::{check, check_parser, near, spell};
use proptest::prelude::*;

use super::{Declaration, tests::full};

#[test]
fn a_declaration_means_the_same_however_it_is_written() {
    let read = |json: String| format!("{:?}", Declaration::parse(json.as_bytes()).unwrap());
    check(200, any::<u64>(), |style| {
        assert_eq!(read(spell(&full(), style)), read(full().to_string()))
    });
}

#[test]
fn a_damaged_declaration_is_taken_only_if_it_is_json_and_refused_with_a_place() {
    const PIECES: &[&str] = &[
        "{", "}", "[", "]", "\"", ",", ":", "null", "-1", "0", "1e999", "é", "*", "/", "\\u0000",
    ];
    let written = any::<u64>().prop_map(|style| spell(&full(), style));
    check_parser(
        1500,
        near(written.boxed(), PIECES),
        |text| match Declaration::parse(text.as_bytes()) {
            Ok(declaration) => {
                let tree: serde_json::Value = serde_json::from_str(&text).unwrap();
                assert_eq!(
                    tree["controllers"][0]["name"],
                    *declaration.controllers[0].name
                );
                true
            }
            Err(error) => {
                assert!(
                    !error.path.is_empty() && !error.problem.is_empty(),
                    "{error:?}"
                );
                false
            }
        },
    );
}
