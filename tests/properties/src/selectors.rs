//! Label selectors, which are tried against both a reference and a real API server.

use proptest::strategy::BoxedStrategy;

use crate::{matching, near};

/// The labels that [`label_selectors`] mostly use.
pub const LABELS: &[&str] = &["a", "b", "in", "x.io/a"];
/// The values that [`label_selectors`] mostly use.
pub const LABEL_VALUES: &[&str] = &["", "a", "b", "7", "07"];

/// Label selectors, and texts that are almost valid selectors.
pub fn label_selectors() -> BoxedStrategy<String> {
    const PIECES: &[&str] = &[
        "a",
        "in",
        "notin",
        "A",
        "7",
        "=",
        "==",
        "!=",
        "!",
        "<",
        ">",
        "(",
        ")",
        ",",
        " ",
        "\t",
        "\n",
        "\u{a0}",
        "/",
        ".",
        "-",
        "_",
        "+",
        "é",
        "99999999999999999999",
    ];
    let (label, value) = (
        r"(a|a|a|b|b|in|x\.io/a|x[.a-]{2}io/a|k{62,64})",
        "(|a|a|b|in|7|07|v{62,64})",
    );
    let test = format!(
        "|(=|==|!=) ?{value}|[<>] ?(6|7|8)| (in|notin) ?\\({value}( ?, ?{value}){{0,2}}\\)"
    );
    let term = format!("(! ?{label}|{label} ?({test})|{label} ?({test}))");
    near(matching(&format!("{term}( ?, ?{term}){{0,2}}")), PIECES)
}
