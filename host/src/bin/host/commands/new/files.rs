//! The files of a new project.

use anyhow::Context;

use super::names::Resource;
use crate::commands::embedded::{Folder, GO, PYTHON, RESOURCE, RUST, SDK, WIT, embedded};

pub(super) struct File {
    pub(super) path: String,
    pub(super) text: String,
}

pub(super) enum Template {
    Rust,
    Resource(Resource),
    Python,
    Go,
}

impl Template {
    pub(super) fn files(&self, name: &str) -> anyhow::Result<Vec<File>> {
        let file = |path: &str, text: &str| File {
            path: path.into(),
            text: text.into(),
        };
        let within = |prefix: &str, folder: Folder| -> Vec<File> {
            folder
                .iter()
                .map(|(path, text)| file(&format!("{prefix}{path}"), text))
                .collect()
        };
        let (sources, readme) = match self {
            Self::Rust => (RUST, embedded!("rust/README.md.in")),
            Self::Resource(_) => (
                RESOURCE,
                concat!(
                    embedded!("rust/README.md.in"),
                    embedded!("resource/README.md.in")
                ),
            ),
            Self::Python => (PYTHON, embedded!("python/README.md.in")),
            Self::Go => (GO, embedded!("go/README.md.in")),
        };
        let mut own = within("", sources);
        own.push(file(
            "README.md",
            &[embedded!("README.md.in"), readme].concat(),
        ));
        own.push(file(".gitignore", embedded!("gitignore")));
        let mut copied = within("sdk/wit/", WIT);
        copied.push(file("sdk/LICENSE", embedded!("../LICENSE")));

        if let Self::Python | Self::Go = self {
            own.push(file(
                "samples/hello.yaml",
                embedded!("rust/samples/hello.yaml"),
            ));
        }
        if let Self::Go = self {
            // `host build` brings the SDK.
            copied.clear();
        } else if let Self::Python = self {
            copied.push(file(
                "requirements.txt",
                embedded!("linked/requirements.txt"),
            ));
            copied.push(file("sdk/davit.py", embedded!("linked/davit.py")));
            copied.push(file(
                "sdk/davit_webhooks.py",
                embedded!("linked/davit_webhooks.py"),
            ));
        } else {
            own.push(file(
                "Cargo.toml",
                &standalone(embedded!("rust/Cargo.toml.in"))?,
            ));
            // The versions that this host was tested with. Cargo removes unused ones at the first
            // build.
            copied.push(file("Cargo.lock", embedded!("linked/workspace.lock")));
            copied.push(file(
                "sdk/Cargo.toml",
                &standalone(embedded!("linked/sdk.toml"))?,
            ));
            copied.push(file(
                "sdk/guide.md",
                &without_outside_links(embedded!("linked/guide.md")),
            ));
            copied.push(file(
                "sdk/webhooks.md",
                &without_outside_links(embedded!("linked/webhooks.md")),
            ));
            copied.extend(within("sdk/src/", SDK));
        }
        let filled = own.into_iter().map(|file| File {
            text: self.fill_in(file.text, name),
            ..file
        });
        Ok(filled.chain(copied).collect())
    }

    fn fill_in(&self, text: String, name: &str) -> String {
        let text = text
            .replace("@name@", name)
            .replace("example.com/greeter", &format!("example.com/{name}"))
            .replace("@crate@", &name.replace('-', "_"));
        let text = text.replace("@version@", env!("CARGO_PKG_VERSION"));
        match self {
            Self::Resource(Resource {
                kind,
                group,
                singular,
                plural,
            }) => text
                .replace("@subject@", &format!("{kind}'s status"))
                .replace("@Kind@", kind)
                .replace("@group@", group)
                .replace("@singular@", singular)
                .replace("@plural@", plural),
            _ => text.replace(
                "@subject@",
                &format!("ConfigMap\nlabelled `davit.example/controller={name}`"),
            ),
        }
    }
}

/// Replaces what `manifest` inherits from our workspace with the values themselves. This relies on
/// both manifests keeping each value on one line.
fn standalone(manifest: &str) -> anyhow::Result<String> {
    let inherited = |key: &str| {
        let value = |line: &'static str| line.strip_prefix(key)?.strip_prefix(" = ");
        let mut lines = embedded!("linked/workspace.toml").lines();
        lines
            .find_map(value)
            .with_context(|| format!("the embedded workspace lacks {key}"))
    };
    let mut text = String::new();
    for line in manifest
        .replace("[lints]\nworkspace = true\n\n", "")
        .lines()
    {
        if line.starts_with("readme") {
            continue;
        } else if let Some(key) = line.strip_suffix(".workspace = true") {
            text += &format!("{key} = {}", inherited(key)?);
        } else if let Some((key, rest)) = line.split_once(" = { workspace = true") {
            let value = inherited(key)?;
            let fields = value
                .strip_prefix("{ ")
                .and_then(|rest| rest.strip_suffix(" }"));
            let fields = fields.map_or_else(|| format!("version = {value}"), Into::into);
            // TOML allows `features` only once, so join the two lists.
            text += &match (
                fields.strip_suffix(']'),
                rest.strip_prefix(", features = ["),
            ) {
                (Some(fields), Some(rest)) => format!("{key} = {{ {fields}, {rest}"),
                _ => format!("{key} = {{ {fields}{rest}"),
            };
        } else {
            text += line;
        }
        text.push('\n');
    }
    Ok(text)
}

/// Turns the guide's links to other files into plain text, since a new project lacks those files.
fn without_outside_links(guide: &str) -> String {
    let (mut text, mut rest) = (String::new(), guide);
    while let Some((before, after)) = rest.split_once("](")
        && let Some((before, words)) = before.rsplit_once('[')
        && let Some((target, after)) = after.split_once(')')
    {
        let page = target.split('#').next().unwrap_or_default();
        text += &match page.strip_prefix("../") {
            _ if page.is_empty() || page.contains(':') => format!("{before}[{words}]({target})"),
            Some(path) => format!("{before}{words} (Davit's `{path}`)"),
            None => format!("{before}{words} (Davit's `docs/{page}`)"),
        };
        rest = after;
    }
    text + rest
}

#[cfg(test)]
mod tests {
    #[test]
    fn inherited_features_and_a_manifests_own_form_one_list() {
        let manifest = r#"jiff = { workspace = true, features = ["own"] }"#;
        let line = super::standalone(manifest).unwrap();
        assert!(
            line.ends_with("features = [\"std\", \"own\"] }\n"),
            "{line}"
        );
    }

    #[test]
    fn the_guide_keeps_only_the_links_that_work_in_a_project() {
        assert_eq!(
            super::without_outside_links("x[0] [a](a.md#b), [c](../guests/c), [d](#d)."),
            "x[0] a (Davit's `docs/a.md`), c (Davit's `guests/c`), [d](#d)."
        );
    }
}
