//! Commands that a user is to paste or source.

use std::path::Path;

/// Quotes a path as one POSIX shell word, in a form that cannot be mistaken for a flag.
pub(super) fn word(path: &Path) -> String {
    let text = path.to_string_lossy();
    let text = if text.starts_with('-') {
        format!("./{text}")
    } else {
        text.into()
    };
    let is_plain = text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
