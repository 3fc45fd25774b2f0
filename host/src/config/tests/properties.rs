//! Sources against the grammar of image references, and the file against JSON.

use std::path::Path;

use davit_properties::{check, check_parser, json_object, matching, near, spell};
use proptest::{collection::vec, prelude::*};
use serde_json::json;

use crate::{
    ComponentConfig, Source,
    config::{file, yaml},
};

fn is_host(text: &str) -> bool {
    let (name, port) = text.split_once(':').unwrap_or((text, "0"));
    let is_label = |label: &str| {
        label
            .split('-')
            .all(|part| part.bytes().all(|c| c.is_ascii_alphanumeric()))
    };
    name.split('.')
        .all(|label| !label.is_empty() && label.trim_matches('-') == label && is_label(label))
        && !port.is_empty()
        && port.bytes().all(|c| c.is_ascii_digit())
}

fn is_path_part(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let joins = |separator: &str| {
        matches!(separator, "." | "_" | "__") || separator.bytes().all(|c| c == b'-')
    };
    text.starts_with(plain) && text.ends_with(plain) && text.split(plain).all(joins)
}

fn is_tag(text: &str) -> bool {
    let allowed = |c: u8| c.is_ascii_alphanumeric() || b"_.-".contains(&c);
    (1..=128).contains(&text.len()) && !text.starts_with(['.', '-']) && text.bytes().all(allowed)
}

/// The default name of the component, and the reference in full.
fn reference(text: &str) -> Option<(&str, String)> {
    let (registry, rest) = text.strip_prefix("oci://")?.split_once('/')?;
    let (rest, digest) = rest
        .split_once("@sha256:")
        .map_or((rest, None), |(rest, digest)| (rest, Some(digest)));
    let (repository, tag) = rest
        .split_once(':')
        .map_or((rest, None), |(repository, tag)| (repository, Some(tag)));
    let well_formed = (is_host(registry) || is_path_part(registry))
        && (registry == "localhost" || registry.contains(['.', ':']))
        && repository.split('/').all(is_path_part)
        && tag.is_none_or(is_tag)
        && digest.is_none_or(|hex| hex.len() == 64 && hex.bytes().all(|c| c.is_ascii_hexdigit()));
    let default_tag = if tag.or(digest).is_none() {
        ":latest"
    } else {
        ""
    };
    well_formed.then_some((
        repository.rsplit('/').next()?,
        format!("{text}{default_tag}"),
    ))
}

#[test]
fn a_source_is_a_path_or_a_reference_that_names_its_registry() {
    const PIECES: &[&str] = &[
        "a",
        "A",
        "1",
        ".",
        "_",
        "-",
        "/",
        ":",
        "@",
        " ",
        "é",
        "://",
        "oci://",
        "localhost",
    ];
    let sources = matching(concat!(
        r"oci://(localhost|[a-b]\.[aB]|a-b:5000)(/[a-b]((\.|_|__|--)[0-1])?){1,2}(:[v_][1.-]{0,2})?",
        r"(@sha256:[0-9a-f]{64})?|(\./)?a/b\.wasm"
    ));
    check_parser(5000, near(sources, PIECES), |text| {
        let parsed = text.parse::<Source>().ok();
        if text.is_empty() || text.contains("://") {
            assert_eq!(
                parsed
                    .as_ref()
                    .map(|source| (source.default_name(), source.to_string())),
                reference(&text).map(|(name, full)| (name.into(), full))
            );
        } else {
            assert_eq!(parsed, Some(Source::Path(text.into())));
        }
        parsed.is_some()
    });
}

#[test]
fn a_name_before_a_source_ends_at_the_first_equals_sign_unless_it_is_part_of_a_path() {
    check(
        500,
        (
            matching("[a-b.-]{1,3}"),
            matching(r"(\./|/|a/)[a=]{1,3}\.wasm"),
        ),
        |(name, path)| {
            let [named, unnamed] = [format!("{name}={path}"), path.clone()]
                .map(|text| text.parse::<ComponentConfig>().unwrap());
            assert_eq!(
                (named.name, named.source),
                (name, Source::Path(path.clone().into()))
            );
            assert!(
                path.ends_with(&format!("/{}.wasm", unnamed.name))
                    && unnamed.source == Source::Path(path.into())
            );
        },
    );
}

#[test]
fn a_password_in_a_source_is_refused_and_never_repeated() {
    let sources = matching(
        "(a=)?(oci|https)://me:[a/=:@.]{0,3}hunter2[a/=:@.]{0,3}@a\\.example(/web(:v1)?)?",
    );
    check(1000, sources, |text| {
        let error = text.parse::<ComponentConfig>().unwrap_err().to_string();
        assert!(!error.contains("hunter2"), "{error}");
    });
}

#[test]
fn any_text_comes_back_from_each_encoding_that_marks_its_byte_order() {
    check(
        500,
        vec(any::<char>(), 0..20).prop_map(String::from_iter),
        |text| {
            let marked = format!("\u{feff}{text}");
            let utf16 = |bytes: fn(u16) -> [u8; 2]| {
                marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>()
            };
            for encoded in [
                marked.clone().into_bytes(),
                utf16(u16::to_le_bytes),
                utf16(u16::to_be_bytes),
            ] {
                assert_eq!(yaml::decode(&encoded).as_ref(), Ok(&text));
                assert!(yaml::decode(&[&encoded[..], &[0xff]].concat()).is_err());
            }
        },
    );
}

#[test]
fn a_configuration_in_json_reaches_the_guest_unchanged() {
    check(500, (json_object(), any::<u64>()), |(config, style)| {
        let text = spell(
            &json!({"components": [{"source": "a.wasm", "config": config}]}),
            style,
        );
        assert_eq!(
            file::parse(&text, Path::new("/")).unwrap().components[0].config,
            config
        );
    });
}

#[test]
fn a_damaged_file_is_read_or_refused_but_never_panics() {
    const PIECES: &[&str] = &[
        "\n", "  ", "\t", "- ", ": ", "#", "&a ", "*a", "!!", "<<: ", "[", "]", "{", "}", "\"",
        "'", "|", "\n---", "é", "\u{a0}", "1.10", "~", ".inf",
    ];
    let text = "x-base: &a {é: 1.5}\ncomponents:\n- source: a.wasm # é\n  workers: 2\n  limits: \
        {memory: 1Mi, syncTimeout: 1s}\n  config: {b: *a, c: [1e3]}\n";
    check_parser(
        2000,
        near(Just(text.to_owned()).boxed(), PIECES),
        |text| match file::parse(&text, Path::new("/")).map(|configured| configured.components) {
            Ok(components) => {
                assert!(
                    components
                        .iter()
                        .all(|component| component.validate().is_ok())
                );
                true
            }
            Err(problem) => {
                assert!(!problem.is_empty());
                false
            }
        },
    );
}
