//! Splitting at any chunk boundary, against serde_json on the whole text.

use davit_core::{ResourceType, cache::Target};
use davit_properties::{check, check_parser, json_object, json_string, matching, near, spell};
use proptest::{collection::vec, prelude::*};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    list::parse,
    resource_path,
    split::{List, ListMeta, Objects},
};

const PIECES: &[&str] = &[
    "{",
    "}",
    "[",
    "]",
    "\"",
    "\\",
    ",",
    ":",
    " ",
    "1",
    "null",
    "\"items\":[",
    "\"metadata\":{}",
];

/// The sizes of chunks, which repeat until the text is used up.
fn any_sizes() -> impl Strategy<Value = Vec<usize>> {
    (
        vec(prop_oneof![3 => 0..4_usize, 1 => 4..200_usize], 0..8),
        1..20_usize,
    )
        .prop_map(|(sizes, last)| [sizes, vec![last]].concat())
}

fn chunks<'a>(mut text: &'a [u8], sizes: &'a [usize]) -> impl Iterator<Item = &'a [u8]> {
    sizes.iter().cycle().map_while(move |size| {
        (!text.is_empty()).then(|| text.split_off(..text.len().min(*size)).unwrap())
    })
}

fn any_list() -> BoxedStrategy<String> {
    let items =
        prop_oneof![1 => Just(Value::Null), 9 => vec(json_object(), 0..4).prop_map(Value::from)];
    let write = |(mut list, mut metadata, version, token, items, style): (
        Value,
        Value,
        String,
        String,
        Value,
        u64,
    )| {
        (metadata["resourceVersion"], metadata["continue"]) = (version.into(), token.into());
        list["metadata"] = metadata;
        list["items"] = items;
        spell(&list, style)
    };
    (
        json_object(),
        json_object(),
        json_string(),
        json_string(),
        items,
        any::<u64>(),
    )
        .prop_map(write)
        .boxed()
}

type Items = Vec<Map<String, Value>>;

fn split_list(text: &[u8], sizes: &[usize]) -> Option<(Items, ListMeta)> {
    let (mut list, mut items) = (List::default(), Vec::new());
    for chunk in chunks(text, sizes) {
        list.push(chunk, |item| {
            serde_json::from_slice(item).map(|item| items.push(item))
        })
        .ok()?;
    }
    Some((items, list.finish().ok()?))
}

fn whole_list(text: &str) -> Option<(Items, ListMeta)> {
    #[derive(Deserialize)]
    struct Whole {
        metadata: ListMeta,
        #[serde(deserialize_with = "Option::deserialize")]
        items: Option<Items>,
    }
    serde_json::from_str(text)
        .ok()
        .map(|Whole { metadata, items }| (items.unwrap_or_default(), metadata))
}

#[test]
fn a_list_in_any_chunks_gives_the_items_of_the_whole_and_a_part_of_one_gives_nothing() {
    check(
        1500,
        (any_list(), any_sizes(), any::<prop::sample::Index>()),
        |(text, sizes, cut)| {
            assert_eq!(
                split_list(text.as_bytes(), &sizes),
                Some(whole_list(&text).unwrap())
            );
            assert_eq!(
                split_list(&text.as_bytes()[..cut.index(text.trim_end().len())], &sizes),
                None
            );
        },
    );
}

#[test]
fn a_damaged_list_is_judged_alike_in_any_chunks_and_never_loses_an_item() {
    check_parser(
        2500,
        (near(any_list(), PIECES), any_sizes()),
        |(text, sizes)| {
            let split = split_list(text.as_bytes(), &sizes);
            assert_eq!(split, split_list(text.as_bytes(), &[usize::MAX]));
            match (&split, whole_list(&text)) {
                (_, Some(whole)) => assert_eq!(split, Some(whole)),
                // The commas between items are the one thing that the splitter does not check.
                (Some(_), None) => {
                    let error = serde_json::from_str::<Value>(&text)
                        .unwrap_err()
                        .to_string();
                    assert!(
                        ["expected `,` or `]`", "expected value", "trailing comma"]
                            .iter()
                            .any(|start| error.starts_with(start)),
                        "{error}"
                    );
                }
                (None, None) => {}
            }
            split.is_some()
        },
    );
}

/// The events up to the first that is broken or unfinished.
fn split_watch(text: &[u8], sizes: &[usize]) -> Items {
    let (mut objects, mut events) = (Objects::default(), Vec::new());
    for mut chunk in chunks(text, sizes) {
        while !chunk.is_empty() {
            match objects.next(&mut chunk, |event| serde_json::from_slice(event)) {
                Ok(Some(Ok(event))) => events.push(event),
                Ok(None) if chunk.is_empty() => {}
                _ => return events,
            }
        }
    }
    events
}

#[test]
fn a_watch_in_any_chunks_gives_the_events_that_a_streaming_decoder_does() {
    let write = |events: Vec<(Value, u64)>| {
        events
            .iter()
            .map(|(event, style)| spell(event, *style))
            .collect()
    };
    let watch = vec((json_object(), any::<u64>()), 1..5)
        .prop_map(write)
        .boxed();
    check_parser(2500, (near(watch, PIECES), any_sizes()), |(text, sizes)| {
        let mut decoder = serde_json::Deserializer::from_str(&text).into_iter();
        let expected: Items = decoder.by_ref().map_while(Result::ok).collect();
        let (events, rest) = (
            split_watch(text.as_bytes(), &sizes),
            text[decoder.byte_offset()..].trim_start(),
        );
        // The splitter also reads on past a comma, as it must within a list.
        let compared = if rest.starts_with(',') {
            expected.len()
        } else {
            events.len()
        };
        assert_eq!(events[..compared], expected);
        rest.is_empty()
    });
}

#[test]
fn a_metadata_only_object_keeps_its_metadata_and_gains_its_real_kind() {
    let mut target = Target::new(ResourceType::namespaced(
        "apps/v1",
        "Deployment",
        "deployments",
    ));
    (target.metadata_only, target.managed_fields) = (true, true);
    check(
        500,
        (json_object(), json_object(), json_string(), any::<u64>()),
        |(mut object, mut metadata, name, style)| {
            metadata["name"] = name.into();
            object["metadata"] = metadata.clone();
            let cached = parse(&target, spell(&object, style).as_bytes()).unwrap();
            let expected =
                json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata});
            assert_eq!(cached.decode::<Value>().unwrap(), expected);
        },
    );
}

#[test]
fn a_path_decodes_to_the_parts_that_it_was_made_of() {
    let part = || matching(r"([a./%?# é\n]|%2F|\.\.){1,3}");
    check(
        1000,
        [part(), part(), part()],
        |[namespace, name, subresource]| {
            let path = resource_path(
                &ResourceType::namespaced("v1", "Pod", "pods"),
                &namespace,
                &name,
                &subresource,
            );
            assert_eq!(path.parse::<http::Uri>().unwrap().path(), path);
            assert!(
                path.split('/')
                    .all(|segment| segment != "." && segment != "..")
            );
            let decoded = path.split('/').map(|segment| {
                percent_encoding::percent_decode_str(segment)
                    .decode_utf8()
                    .unwrap()
            });
            assert_eq!(
                decoded.collect::<Vec<_>>(),
                [
                    "",
                    "api",
                    "v1",
                    "namespaces",
                    &namespace,
                    "pods",
                    &name,
                    &subresource
                ]
            );
        },
    );
}
