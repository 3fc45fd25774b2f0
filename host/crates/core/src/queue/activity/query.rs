//! Which of a controller's failing keys to list.

use std::collections::HashMap;

use crate::{Key, text::quoted};

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 500;
const MAX_FILTER_BYTES: usize = 1024;
/// A set of words is the bits of a `u32`.
const MAX_WORDS: usize = 32;

/// A filter for failing keys, and one page of its matches.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct KeyQuery {
    filter: String,
    pub(super) skip: usize,
    pub(super) limit: usize,
    /// The key whose history is wanted.
    pub key: Option<Key>,
}

impl Default for KeyQuery {
    fn default() -> Self {
        Self {
            filter: String::new(),
            skip: 0,
            limit: DEFAULT_LIMIT,
            key: None,
        }
    }
}

impl KeyQuery {
    /// Counts the keys, and lists none.
    pub fn counts() -> Self {
        Self {
            limit: 0,
            ..Self::default()
        }
    }

    /// Reads `filter`, `skip`, `limit` and `key` from a URL's query, and ignores other parameters.
    pub fn from_parameters(
        parameters: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self, String> {
        let mut query = Self::default();
        for (name, value) in parameters {
            let (name, value) = (name.as_ref(), value.as_ref());
            let number = || {
                let number = value.parse::<usize>();
                number.map_err(|_| format!("{name} is {}; give a whole number", quoted(value)))
            };
            match name {
                "filter" => query.filter = value.trim().into(),
                "key" => query.key = Some(Key::from_text(value)?),
                "skip" => query.skip = number()?,
                "limit" => query.limit = number()?,
                _ => {}
            }
        }
        if query.limit > MAX_LIMIT {
            return Err(format!(
                "limit may be {MAX_LIMIT} at most; use skip for further keys"
            ));
        }
        let words = query.filter.split_whitespace().count();
        if query.filter.len() > MAX_FILTER_BYTES || words > MAX_WORDS {
            return Err(format!(
                "a filter may have {MAX_WORDS} words and {MAX_FILTER_BYTES} bytes at most"
            ));
        }
        Ok(query)
    }

    #[cfg(test)]
    pub(crate) fn parse(query: &str) -> Result<Self, String> {
        let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        Self::from_parameters(pairs.map(|(name, value)| (name, value.replace('+', " "))))
    }

    pub(super) fn only_counts(&self) -> bool {
        self.limit == 0 && self.filter.is_empty()
    }

    /// Whether the filter is exactly this key.
    pub(super) fn names(&self, key: &Key) -> bool {
        // The first test spares most keys an allocation.
        self.filter.ends_with(key.name()) && self.filter == key.to_string()
    }
}

/// A key matches if each word is in its controller's name, in the key, in the kind of its failure,
/// or in its error. Case is ignored.
pub(super) struct KeyMatcher {
    /// The words that the controller's name lacks.
    words: Vec<String>,
    /// The words that each error holds, by the error's address, since many keys share one text.
    /// So a matcher must not outlive the lock on the errors.
    words_in_errors: HashMap<*const str, u32>,
}

impl KeyMatcher {
    pub(super) fn new(query: &KeyQuery, controller: &str) -> Self {
        let controller = controller.to_lowercase();
        let words = query.filter.split_whitespace().map(str::to_lowercase);
        Self {
            words: words
                .filter(|word| !controller.contains(word.as_str()))
                .collect(),
            words_in_errors: HashMap::new(),
        }
    }

    pub(super) fn matches(&mut self, key: &Key, kind: &str, error: Option<&str>) -> bool {
        let words = &self.words;
        if words.is_empty() {
            return true;
        }
        let words_in = |text: &str| {
            let text = text.to_lowercase();
            let found = words
                .iter()
                .map(|word| u32::from(text.contains(word.as_str())));
            found.fold(0, |set, bit| (set << 1) | bit)
        };
        let mut found = words_in(&format!("{key} {kind}"));
        if let Some(error) = error {
            let known = self.words_in_errors.entry(std::ptr::from_ref(error));
            found |= *known.or_insert_with(|| words_in(error));
        }
        found.count_ones() as usize == words.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_query_is_refused_with_its_cause() {
        for (query, cause) in [
            ("skip=-1".to_owned(), "skip is \"-1\""),
            ("limit=501".into(), "500 at most"),
            (format!("filter={}", "a+".repeat(33)), "32 words"),
            (format!("filter={}", "a".repeat(1025)), "1024 bytes"),
        ] {
            let error = KeyQuery::parse(&query).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(KeyQuery::parse("newer=1").is_ok());
    }
}
