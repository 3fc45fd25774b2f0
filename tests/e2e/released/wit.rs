//! A released WIT item never changes. Only imports and optional exports are added.

use std::{collections::BTreeSet, fs, path::Path};

use super::{RELEASES, of_release, released};
use crate::support::{files_in, repository};

/// The interfaces that a guest must export. Nothing may be added to them.
const CLOSED: [&str; 12] = [
    "interface setup",
    "interface reconciler",
    "interface filter",
    "interface indexer",
    "interface checker",
    "interface admission",
    "interface conversion",
    "world controller",
    "world full-controller",
    "world webhooks",
    "world operator",
    "world full-operator",
];

fn read(folder: &Path) -> String {
    files_in(folder, "wit")
        .iter()
        .map(|file| fs::read_to_string(file).unwrap())
        .collect()
}

fn without_gate(code: &str, opening: &str) -> String {
    let mut parts = code.split(opening);
    parts
        .next()
        .into_iter()
        .chain(parts.map(|part| part.split_once(')').unwrap().1))
        .collect()
}

/// Each function, type and line of a world, after the names of what holds it. A record, variant or
/// enum is one item.
fn items(wit: &str) -> BTreeSet<String> {
    let code = wit
        .lines()
        .map(|line| line.split("//").next().unwrap().trim())
        .collect::<Vec<_>>();
    // `@unstable` stays, since it hides an item.
    let code = without_gate(&without_gate(&code.join(" "), "@since("), "@deprecated(");
    let (mut items, mut holders, mut item, mut depth) =
        (BTreeSet::new(), Vec::new(), String::new(), 0);
    for piece in code.split_inclusive(['{', '}', ';']) {
        let words: Vec<_> = piece.split_whitespace().collect();
        match words[..] {
            [kind @ ("interface" | "world" | "resource"), name, "{"] => {
                holders.push(format!("{kind} {name}"))
            }
            ["}"] if depth == 0 => drop(holders.pop()),
            _ => {
                item += &words.join(" ");
                depth += i32::from(piece.ends_with('{')) - i32::from(piece.ends_with('}'));
                if depth == 0
                    && (item.ends_with(';') || item.ends_with('}') && !item.starts_with("use "))
                {
                    // The patch number is what grows.
                    let item = std::mem::take(&mut item);
                    let item = item
                        .rsplit_once('.')
                        .filter(|_| item.starts_with("package "))
                        .map_or(&*item, |parts| parts.0);
                    items.insert(format!("{}: {item}", holders.join(", ")));
                }
            }
        }
    }
    items
}

fn breaks(released: &str, current: &str) -> Vec<String> {
    let (released, current) = (items(released), items(current));
    // An interface that came after the release is all new.
    let existed = |closed: &&&str| {
        released
            .iter()
            .any(|item| item.starts_with(&format!("{closed}:")))
    };
    let is_closed = |item: &&String| {
        let is_in_imports = item
            .strip_prefix("world imports: ")
            .is_some_and(|rest| !rest.starts_with("import "));
        is_in_imports
            || CLOSED
                .iter()
                .filter(existed)
                .any(|closed| item.starts_with(&format!("{closed}:")))
    };
    released
        .difference(&current)
        .chain(current.difference(&released).filter(is_closed))
        .cloned()
        .collect()
}

#[test]
fn no_released_wit_item_has_changed() {
    for release in RELEASES {
        assert_eq!(
            breaks(
                &read(&of_release(release, "wit")),
                &read(&repository("wit"))
            ),
            [""; 0]
        );
    }
}

#[test]
fn the_comparison_tells_a_break_from_growth() {
    let released = read(&released("wit"));
    for (old, new, is_break) in [
        (
            "panicking: func(message: string);",
            "panicking: func(message: string); flush: func();",
            false,
        ),
        (
            "cause: func() -> string;",
            "cause: func() -> string; attempt: func() -> u32;",
            false,
        ),
        (
            "import metrics;",
            "import metrics; @since(version = 0.1.1) import traces;",
            false,
        ),
        ("import metrics;", "import metrics; export admission;", true),
        (
            "-> outcome;",
            "-> outcome;\n@since(version = 0.1.1) finalize: func();",
            true,
        ),
        (
            "panicking: func",
            "@unstable(feature = x)\npanicking: func",
            true,
        ),
        ("export checker;", "export checker; export admission;", true),
        (
            "world controller {",
            "world admitting { export admission; } world controller {",
            false,
        ),
        ("controller@0.1.0;", "controller@0.1.1;", false),
        ("/// UTF-8 JSON.", "/// Text; in JSON {}.", false),
        ("controller@0.1.0;", "controller@0.2.0;", true),
        ("plural: string,", "plural: string, short: string,", true),
        ("terminal(string),", "terminal(string), later,", true),
        (
            "        warn,\n        info,",
            "        info,\n        warn,",
            true,
        ),
        (
            "panicking: func(message: string);",
            "panicking: func(message: string, line: u32);",
            true,
        ),
        ("remaining: func() -> u64;", "", true),
        ("-> outcome;", "-> outcome; finalize: func();", true),
        (
            "export reconciler;",
            "export reconciler; export admission;",
            true,
        ),
    ] {
        assert!(released.contains(old), "{old}");
        assert_eq!(
            !breaks(&released, &released.replace(old, new)).is_empty(),
            is_break,
            "{new}"
        );
    }
}
