//! Shortening and escaping untrusted text for messages.

use std::{any::Any, borrow::Cow, error::Error};

/// The longest start of `text` that has at most `max_bytes` and ends between two characters.
pub fn truncate(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

/// `text` in quotes, escaped and cut short, for an error message.
pub fn quoted(text: &str) -> String {
    let short = truncate(text, 100);
    format!(
        "{short:?}{}",
        if short.len() < text.len() { "…" } else { "" }
    )
}

/// `text` with escapes for whatever a terminal would act on: control characters, line breaks among
/// them, and the marks that change the direction of writing.
pub fn printable(text: &str) -> Cow<'_, str> {
    let acts = |c: char| {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(acts) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    text.chars().for_each(|c| {
        if acts(c) {
            escaped.extend(c.escape_default())
        } else {
            escaped.push(c)
        }
    });
    escaped.into()
}

/// `text` without the query of any URL in it, since a query may hold a signature or a token.
pub fn without_queries(text: &str) -> String {
    let ends_query = |c: char| c.is_whitespace() || matches!(c, '"' | '<' | '>');
    let (mut kept, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('?') {
        kept.push_str(before);
        rest = &after[after.find(ends_query).unwrap_or(after.len())..];
        // A question mark at the end of a sentence.
        if rest.len() == after.len() {
            kept.push('?');
        }
    }
    kept + rest
}

/// An error and its sources on one line. A source that its parent already quotes is left out.
pub fn chain(error: &(dyn Error + 'static)) -> String {
    let mut line = error.to_string();
    for source in std::iter::successors(error.source(), |&error| error.source()) {
        let source = source.to_string();
        if !line.contains(&source) {
            line = format!("{line}: {source}");
        }
    }
    line
}

pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> String {
    let literal = payload.downcast_ref::<&str>().copied();
    literal
        .or(payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("no message")
        .to_owned()
}

/// Checks a name that will appear in metrics, logs and URLs.
pub fn check_plain_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if name.len() <= 253
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(allowed)
    {
        Ok(())
    } else {
        Err(format!(
            "the name {} must be 1 to 253 letters, digits, '-', '_' or '.', and start with a \
             letter or digit",
            quoted(name)
        ))
    }
}

/// Checks the name of a namespace.
pub fn check_namespace(name: &str) -> Result<(), String> {
    if name.len() > 63 || name.contains('.') || crate::resource::check_dns_name("", name).is_err() {
        return Err(format!(
            "the namespace {} must be 1 to 63 lower-case letters, digits or '-', with a letter or \
             digit at each end",
            quoted(name)
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn printable_text_cannot_steer_a_terminal() {
        assert_eq!(super::printable("naïve \"x\""), "naïve \"x\"");
        assert_eq!(
            super::printable("a\x1b[2J\r\n\u{9b}\u{202e}b"),
            r"a\u{1b}[2J\r\n\u{9b}\u{202e}b"
        );
    }
}
