//! Shortens and cleans text to fit what the API server accepts in an event.

use davit_core::{event::Event, text::truncate};

use crate::names::MAX_NAME_BYTES;

pub(super) const MAX_MESSAGE_BYTES: usize = 1024;
pub(super) const MAX_WORD_BYTES: usize = 128;

pub(super) fn event(mut event: Event) -> Event {
    event.reason = truncate(&event.reason, MAX_WORD_BYTES).into();
    event.message = message(&event.message);
    if let Some(subject) = &mut event.subject {
        for field in [
            &mut subject.api_version,
            &mut subject.kind,
            &mut subject.name,
            &mut subject.uid,
        ] {
            // The longest name of a group, and a version.
            *field = truncate(field, MAX_NAME_BYTES + 64).into();
        }
    }
    event
}

pub(super) fn message(text: &str) -> String {
    const CUT: &str = "…";
    match text.len() {
        ..=MAX_MESSAGE_BYTES => text.into(),
        _ => format!("{}{CUT}", truncate(text, MAX_MESSAGE_BYTES - CUT.len())),
    }
}

/// `SUBJECT.HEXNANOS`, as a valid DNS name, even if the subject's name is not valid or has the
/// greatest length.
pub(super) fn name(subject: &str, nanos: u64) -> String {
    let suffix = format!(".{nanos:x}");
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() || c == '.' {
            c.to_ascii_lowercase()
        } else {
            '-'
        }
    };
    let stem: String = subject
        .chars()
        .map(plain)
        .take(MAX_NAME_BYTES - suffix.len())
        .collect();
    let labels: Vec<_> = stem
        .split('.')
        .map(|label| label.trim_matches('-'))
        .filter(|part| !part.is_empty())
        .collect();
    if labels.is_empty() {
        format!("event{suffix}")
    } else {
        labels.join(".") + &suffix
    }
}
