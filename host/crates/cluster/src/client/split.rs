//! Cuts a list or a watch into JSON objects as its chunks arrive, holding one object at most.
//!
//! It only counts brackets outside strings. Whoever parses the pieces finds any other fault.

use serde::Deserialize;

/// Well above etcd's limit for one object, which grows when it is written as JSON.
const MAX_ITEM_BYTES: usize = 32 << 20;
const MAX_ENVELOPE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum SplitError {
    #[error("one object is larger than {} MiB", MAX_ITEM_BYTES >> 20)]
    ItemTooLarge,
    #[error("it is not a series of JSON objects")]
    Malformed,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

/// The `metadata` of a list.
#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ListMeta {
    pub(crate) resource_version: String,
    #[serde(rename = "continue")]
    pub(crate) next_page: String,
}

/// Follows strings and nesting through JSON text.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Reads up to and including the next bracket outside a string, and returns its place.
    fn next_bracket(&mut self, text: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < text.len() {
            if self.escaped {
                self.escaped = false;
            } else if self.in_string {
                at += text[at..]
                    .iter()
                    .position(|byte| matches!(byte, b'"' | b'\\'))?;
                self.escaped = text[at] == b'\\';
                self.in_string = self.escaped;
            } else {
                match text[at] {
                    b'"' => self.in_string = true,
                    b'{' | b'[' => {
                        self.depth += 1;
                        return Some(at);
                    }
                    b'}' | b']' => {
                        self.depth = self.depth.saturating_sub(1);
                        return Some(at);
                    }
                    _ => {}
                }
            }
            at += 1;
        }
        None
    }
}

/// Splits objects that are set apart by commas or white space: a watch, or the inside of an array.
#[derive(Default)]
pub(crate) struct Objects {
    nesting: Nesting,
    /// The start of an object that began in an earlier chunk.
    partial: Vec<u8>,
}

impl Objects {
    /// Takes the next whole object off the front of `chunk` and hands it to `read`. `None` means
    /// that `chunk` is used up, or stands at the end of the array.
    pub(crate) fn next<T>(
        &mut self,
        chunk: &mut &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, SplitError> {
        if self.partial.is_empty() {
            let gap = chunk
                .iter()
                .take_while(|byte| byte.is_ascii_whitespace() || **byte == b',')
                .count();
            *chunk = &chunk[gap..];
            match chunk.first() {
                None | Some(b']') => return Ok(None),
                Some(b'{') => {}
                Some(_) => return Err(SplitError::Malformed),
            }
        }
        let mut end = 0;
        let complete = loop {
            let Some(bracket) = self.nesting.next_bracket(&chunk[end..]) else {
                break false;
            };
            end += bracket + 1;
            if self.nesting.depth == 0 {
                break true;
            }
        };
        let (piece, rest) = chunk.split_at(if complete { end } else { chunk.len() });
        *chunk = rest;
        if self.partial.len() + piece.len() > MAX_ITEM_BYTES {
            return Err(SplitError::ItemTooLarge);
        }
        if complete && self.partial.is_empty() {
            return Ok(Some(read(piece)));
        }
        self.partial.extend_from_slice(piece);
        Ok(complete.then(|| read(&std::mem::take(&mut self.partial))))
    }
}

/// Splits a list into its items and the rest, which may come before or after them.
#[derive(Default)]
pub(crate) struct List {
    /// The list so far, with `items` left empty.
    envelope: Vec<u8>,
    nesting: Nesting,
    items: Option<Objects>,
}

impl List {
    /// Hands each item that ends within `chunk` to `read`.
    pub(crate) fn push(
        &mut self,
        mut chunk: &[u8],
        mut read: impl FnMut(&[u8]) -> serde_json::Result<()>,
    ) -> Result<(), SplitError> {
        while !chunk.is_empty() {
            if let Some(items) = &mut self.items {
                match items.next(&mut chunk, &mut read)? {
                    Some(outcome) => outcome?,
                    None if chunk.is_empty() => {}
                    None => self.items = None,
                }
                continue;
            }
            let bracket = self.nesting.next_bracket(chunk);
            let (piece, rest) = chunk.split_at(bracket.map_or(chunk.len(), |at| at + 1));
            chunk = rest;
            if self.envelope.len() + piece.len() > MAX_ENVELOPE_BYTES {
                return Err(SplitError::Malformed);
            }
            self.envelope.extend_from_slice(piece);
            if bracket.is_some() && self.nesting.depth == 2 && opens_items(&self.envelope) {
                self.items = Some(Objects::default());
            }
        }
        Ok(())
    }

    /// The list's metadata. A list that was cut short is an error.
    pub(crate) fn finish(self) -> Result<ListMeta, SplitError> {
        #[derive(Deserialize)]
        struct Envelope {
            metadata: ListMeta,
            /// Must be there, even if null: otherwise any object would be read as an empty list.
            #[serde(rename = "items", deserialize_with = "Option::deserialize")]
            _items: Option<[(); 0]>,
        }
        Ok(serde_json::from_slice::<Envelope>(&self.envelope)?.metadata)
    }
}

fn opens_items(envelope: &[u8]) -> bool {
    let tokens: [&[u8]; 3] = [b"[", b":", br#""items""#];
    let before = tokens.into_iter().try_fold(envelope, |text, token| {
        Some(text.strip_suffix(token)?.trim_ascii_end())
    });
    matches!(before, Some([.., b'{' | b',']))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ITEMS: [&str; 3] = [
        r#"{"a":"}]\"\\","items":[{"b":[]}]}"#,
        "{}",
        r#"{"é":"\\\"{[", "n": [1, {}]}"#,
    ];

    fn split<'a>(
        chunks: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<(Vec<String>, ListMeta), SplitError> {
        let (mut list, mut items) = (List::default(), Vec::new());
        for chunk in chunks {
            list.push(chunk, |item| {
                items.push(String::from_utf8(item.into()).unwrap());
                Ok(())
            })?;
        }
        Ok((items, list.finish()?))
    }

    fn lists() -> [String; 3] {
        let metadata =
            r#""metadata":{"resourceVersion":"7","continue":"\"items\":[","items":[{}]}"#;
        [
            format!(
                r#"{{"kind":"List",{metadata},"items":[{}]}}"#,
                ITEMS.join(",")
            ),
            format!(
                r#"{{"items":[{}],"x\"items":[{{}}],{metadata}}}"#,
                ITEMS.join(",")
            ),
            format!(
                "{{\n \"items\" : [\n {}\n ] ,\n {metadata}\n}}",
                ITEMS.join(" ,\n ")
            ),
        ]
    }

    #[test]
    fn a_list_splits_alike_wherever_its_chunks_end() {
        let meta = ListMeta {
            resource_version: "7".into(),
            next_page: r#""items":["#.into(),
        };
        let expected = (ITEMS.map(String::from).to_vec(), meta);
        for list in lists().map(String::into_bytes) {
            assert_eq!(split(list.chunks(1)).unwrap(), expected);
            for first in 0..=list.len() {
                for second in first..=list.len() {
                    assert_eq!(
                        split([&list[..first], &list[first..second], &list[second..]]).unwrap(),
                        expected
                    );
                }
            }
        }
    }

    #[test]
    fn a_list_that_is_cut_anywhere_is_refused() {
        for list in lists().map(String::into_bytes) {
            assert!((0..list.len()).all(|end| split([&list[..end]]).is_err()));
        }
    }

    #[test]
    fn only_a_list_passes_for_an_empty_one() {
        for empty in [
            r#"{"metadata":{},"items":[]}"#,
            r#"{"metadata":{},"items":null}"#,
        ] {
            assert_eq!(split([empty.as_bytes()]).unwrap().0, [""; 0]);
        }
        for other in [
            r#"{"kind":"Status","metadata":{}}"#,
            r#"{"metadata":{},"items":[1]}"#,
            "<html>",
            "]]}",
        ] {
            assert!(split([other.as_bytes()]).is_err(), "{other}");
        }
    }

    #[test]
    fn a_watch_splits_alike_whatever_the_size_of_its_chunks() {
        let stream = ITEMS.join("\n") + "\n";
        for size in 1..=stream.len() {
            let (mut objects, mut seen) = (Objects::default(), Vec::new());
            for mut chunk in stream.as_bytes().chunks(size) {
                while let Some(object) = objects.next(&mut chunk, <[u8]>::to_vec).unwrap() {
                    seen.push(String::from_utf8(object).unwrap());
                }
            }
            assert_eq!(seen, ITEMS);
        }
    }

    #[test]
    fn an_endless_item_or_envelope_is_refused() {
        let filler = vec![b'x'; 1 << 20];
        let endless = |start: &'static str| {
            split(
                [start.as_bytes()]
                    .into_iter()
                    .chain(std::iter::repeat(&*filler)),
            )
        };
        assert!(matches!(
            endless(r#"{"items":[{"a":""#),
            Err(SplitError::ItemTooLarge)
        ));
        assert!(matches!(
            endless(r#"{"kind":""#),
            Err(SplitError::Malformed)
        ));
    }
}
