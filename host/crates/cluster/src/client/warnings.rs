//! The API server's `Warning` headers, such as that a version is deprecated or a field is unknown.

use std::num::NonZeroUsize;

use davit_core::text::truncate;
use http::{HeaderMap, header::WARNING};
use lru::LruCache;
use parking_lot::Mutex;

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MAX_PER_ANSWER: usize = 8;
const MAX_BYTES: usize = 512;

/// The warnings that were seen lately.
pub(super) struct Warnings(Mutex<LruCache<String, ()>>);

impl Default for Warnings {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(REMEMBERED)))
    }
}

impl Warnings {
    /// Logs the warnings of an answer that were not seen lately.
    pub(super) fn log(&self, headers: &HeaderMap) {
        for warning in self.news(headers) {
            tracing::warn!(warning, "the API server warns");
        }
    }

    fn news(&self, headers: &HeaderMap) -> Vec<String> {
        let texts = headers
            .get_all(WARNING)
            .iter()
            .take(MAX_PER_ANSWER)
            .filter_map(|header| text_of(header.as_bytes()));
        texts
            .filter(|text| self.0.lock().put(text.clone(), ()).is_none())
            .collect()
    }
}

/// The API server writes `299 AGENT "TEXT"`. Other codes come from caches on the way.
fn text_of(header: &[u8]) -> Option<String> {
    let header = String::from_utf8_lossy(header);
    let (_agent, rest) = header.strip_prefix("299 ")?.split_once(" \"")?;
    let (mut rest, mut text) = (truncate(rest, MAX_BYTES).chars(), String::new());
    while let Some(next) = rest.next().filter(|character| *character != '"') {
        text.extend(if next == '\\' {
            rest.next()
        } else {
            Some(next)
        });
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_warning_is_news_once_and_is_unquoted_and_cut() {
        let long = format!("299 - \"{}\"", "é".repeat(5000));
        let mut headers = HeaderMap::new();
        for header in [
            r#"299 - "unknown field \"a\"""#,
            r#"110 cache "stale""#,
            "299 nonsense",
            &long,
        ] {
            headers.append(WARNING, header.as_bytes().try_into().unwrap());
        }
        let warnings = Warnings::default();
        assert_eq!(
            warnings.news(&headers),
            [r#"unknown field "a""#, &"é".repeat(MAX_BYTES / 2)]
        );
        assert_eq!(warnings.news(&headers), [""; 0]);
    }
}
