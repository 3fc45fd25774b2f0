//! Text that is well formed, or nearly so.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};

/// Texts that match a regular expression.
pub fn matching(pattern: &str) -> BoxedStrategy<String> {
    proptest::string::string_regex(pattern)
        .expect("a regular expression")
        .boxed()
}

/// A `well_formed` text in which one or two places have lost characters or gained one of `pieces`.
fn damaged(
    well_formed: BoxedStrategy<String>,
    pieces: &'static [&'static str],
) -> BoxedStrategy<String> {
    let insertion = prop_oneof![1 => Just(""), 3 => select(pieces)];
    let edit = |(text, edits): (String, Vec<(Index, usize, &str)>)| {
        let mut chars: Vec<char> = text.chars().collect();
        for (place, lost, gained) in edits {
            let start = place.index(chars.len() + 1);
            chars.splice(start..(start + lost).min(chars.len()), gained.chars());
        }
        String::from_iter(chars)
    };
    (
        well_formed,
        vec((any::<Index>(), 0..3_usize, insertion), 1..3),
    )
        .prop_map(edit)
        .boxed()
}

/// A mix of `well_formed` texts, damaged ones, jumbles of `pieces`, and any text at all.
pub fn near(
    well_formed: BoxedStrategy<String>,
    pieces: &'static [&'static str],
) -> BoxedStrategy<String> {
    prop_oneof![
        3 => well_formed.clone(),
        5 => damaged(well_formed, pieces),
        2 => vec(select(pieces), 0..8).prop_map(|pieces| pieces.concat()),
        1 => vec(any::<char>(), 0..12).prop_map(String::from_iter),
    ]
    .boxed()
}
