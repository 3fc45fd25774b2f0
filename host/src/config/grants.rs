//! One line of `grants` in the configuration file.
//!
//! The comments on the fields are the descriptions in `docs/config.schema.json`.

use davit_core::guest::grants::{Grant, Rule};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

/// Either `resource` and `verbs`, with what narrows them, or `host`, or `probe`.
#[derive(Default, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub(super) struct GrantLine {
    /// The API group, or * for all. By default the core group.
    group: Option<String>,
    /// The plural name, or * for all.
    resource: Option<String>,
    /// Such as status, or * for the object and all its subresources. By default the object itself.
    subresource: Option<String>,
    /// RBAC's verbs, or *. A watch needs list and watch. A webhook needs validate, mutate or convert, which * leaves out.
    verbs: Option<Vec<String>>,
    /// Only objects with these names. By default all.
    #[serde(default, deserialize_with = "narrowing")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    names: Option<Vec<String>>,
    /// Only in these namespaces. By default all.
    #[serde(default, deserialize_with = "narrowing")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    namespaces: Option<Vec<String>>,
    /// Where outbound HTTP may go: host, host:port or *.domain.
    host: Option<String>,
    /// Lets the component declare liveness checks, whose failure restarts the whole host.
    #[schemars(extend("enum" = ["liveness", null]))]
    probe: Option<String>,
}

/// Refuses an empty list. Otherwise, removing the last item would allow everything.
pub(super) fn narrowing<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    list: D,
) -> Result<Option<Vec<T>>, D::Error> {
    let empty = || {
        de::Error::custom("the list is empty; name at least one, or remove the key to allow all")
    };
    Option::<Vec<T>>::deserialize(list)?
        .filter(|items| !items.is_empty())
        .ok_or_else(empty)
        .map(Some)
}

impl GrantLine {
    pub(super) fn convert(mut self) -> Result<Grant, String> {
        let (host, probe) = (self.host.take(), self.probe.take());
        match (
            host,
            probe.as_deref().map(str::trim),
            self == Self::default(),
        ) {
            (None, None, _) => {}
            (Some(host), None, true) => return Ok(Grant::Host(host.trim().parse()?)),
            (None, Some("liveness"), true) => return Ok(Grant::Liveness),
            (None, Some(_), true) => {
                return Err("write `probe: liveness`; readiness needs no grant".into());
            }
            _ => return Err("`host` or `probe` stands alone; give it a line of its own".into()),
        }
        let word = |text: Option<String>| text.unwrap_or_default().trim().to_owned();
        let words =
            |list: Option<Vec<String>>| list.into_iter().flatten().map(Some).map(word).collect();
        let resource = self
            .resource
            .ok_or("a grant needs `resource` and `verbs`, or `host`")?;
        let mut rule = Rule::new(&word(self.group), resource.trim(), &[]);
        (rule.subresource, rule.verbs) = (word(self.subresource), words(self.verbs));
        (rule.names, rule.namespaces) = (words(self.names), words(self.namespaces));
        rule.validate().map(|()| Grant::Rule(rule))
    }
}
