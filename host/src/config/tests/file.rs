use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{
    ComponentConfig, Limit,
    config::file::{File, parse, read},
};

const CLEAN: &str = "\
components:
  - name: blue
    source: web.wasm
    namespaces: [a, b]
    workers: 2
    limits: {memory: 128Mi, syncTimeout: 90s}
    secrets: {token: /run/token}
    paused: true
    logLevel: debug
    config:
      motto: |
        café
        two
";

fn parsed(text: &str) -> Result<Vec<ComponentConfig>, String> {
    Ok(parse(text, Path::new("/etc/davit"))?.components)
}

fn config_of(yaml: &str) -> Result<Value, String> {
    Ok(parsed(&format!(
        "# é\ncomponents:\n- source: a.wasm\n  config: {yaml}\n"
    ))?
    .remove(0)
    .config)
}

#[test]
fn every_key_is_read() {
    let mut expected = ComponentConfig::new("blue", "/etc/davit/web.wasm".parse().unwrap());
    expected.namespaces = vec!["a".into(), "b".into()];
    expected.workers = Some(2);
    expected.limits.set(Limit::Memory, 128 << 20).unwrap();
    expected.limits.set(Limit::SyncTimeout, 90_000).unwrap();
    expected.secrets.insert("token".into(), "/run/token".into());
    expected.paused = true;
    expected.log_level = Some(tracing::level_filters::LevelFilter::DEBUG);
    expected.config = json!({"motto": "café\ntwo\n"});
    expected.digest = Some(format!("sha256:{}", "a".repeat(64)));
    assert_eq!(
        parsed(&format!("{CLEAN}    digest: {}\n", "A".repeat(64))),
        Ok(vec![expected])
    );
}

#[test]
fn the_file_means_the_same_however_it_is_saved() {
    let dir = tempfile::tempdir().unwrap();
    let saved = |bytes: &[u8]| {
        fs::write(dir.path().join("config"), bytes).unwrap();
        read(&dir.path().join("config")).map(|configured| configured.components)
    };
    let clean = saved(CLEAN.as_bytes()).unwrap();
    let json =
        serde_json::to_string_pretty(&serde_saphyr::from_str::<Value>(CLEAN).unwrap()).unwrap();
    let merged = CLEAN
        .replace("    workers: 2\n", "    <<: *shared\n")
        .replace("[a, b]", "*both");
    for text in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        format!(
            "# Ours.\n---\n{}...\n",
            CLEAN.replace("blue", "blue # the first")
        ),
        format!("{CLEAN}---\n"),
        format!("x-shared: &shared {{workers: 2, name: other}}\nx-both: &both [a, b]\n{merged}"),
        CLEAN
            .replace("90s", "1m30s")
            .replace("128Mi", "134217728")
            .replace("workers: 2", "workers: 2.0"),
        CLEAN
            .replace("true", "yes")
            .replace("workers: 2", "workers: '2'")
            .replace("debug", "DEBUG"),
        format!("{CLEAN}    digest:\n"),
        json.replace("  ", "\t"),
        json,
    ] {
        assert_eq!(saved(text.as_bytes()).as_ref(), Ok(&clean), "{text}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(saved(&utf16), Ok(clean));
    assert!(
        saved(b"components: []\n# caf\xe9\n")
            .unwrap_err()
            .starts_with("line 2: this is not UTF-8")
    );
    assert!(
        saved(&vec![b'#'; (1 << 20) + 1])
            .unwrap_err()
            .contains("more than 1 MiB")
    );
}

#[test]
fn an_empty_value_is_the_default() {
    let keys = [
        "name", "digest", "config", "workers", "limits", "secrets", "paused", "logLevel",
    ];
    let empty: String = keys.iter().map(|key| format!("  {key}:\n")).collect();
    let bare = "components:\n- source: a.wasm\n";
    assert_eq!(
        parsed(&format!("{bare}{empty}")).unwrap(),
        parsed(bare).unwrap()
    );
}

#[test]
fn an_empty_file_is_an_error_and_an_empty_list_is_not() {
    for text in ["", "\n", "# Nothing.\n", "---\n"] {
        assert!(
            parsed(text).unwrap_err().contains("`components: []`"),
            "{text:?}: {:?}",
            parsed(text)
        );
    }
    assert_eq!(parsed("components: []"), Ok(vec![]));
    assert!(
        parsed("components:\n# - source: a.wasm\n")
            .unwrap_err()
            .contains("`components: []`")
    );
}

fn grants_of(yaml: &str) -> Result<String, String> {
    let grants = parsed(&format!(
        "components:\n- source: a.wasm\n  grants: {yaml}\n"
    ))?
    .remove(0)
    .grants;
    Ok(serde_json::to_string(&grants).unwrap())
}

#[test]
fn grants_read_back_as_they_are_printed() {
    let printed = concat!(
        r#"[{"group":"apps","resource":"deployments","subresource":"scale","verbs":["*"],"names":["1.10"],"#,
        r#""namespaces":["no"]},{"host":"*.example:8443"},{"probe":"liveness"}]"#
    );
    assert_eq!(grants_of(printed).unwrap(), printed);
    assert_eq!(
        grants_of(
            &printed
                .replace(r#""1.10""#, "1.10")
                .replace(r#""no""#, "no")
        )
        .unwrap(),
        printed
    );
    assert_eq!(grants_of("[]").unwrap(), "[]");
}

#[test]
fn a_typo_in_grants_never_grants_more() {
    for (yaml, remedy) in [
        ("", "`grants: []`"),
        (
            "[{resource: secrets, verbs: [get], names: []}]",
            "the list is empty",
        ),
        (
            "[{resource: secrets, verbs: [get], namespaces: null}]",
            "the list is empty",
        ),
        ("[{resource: secrets}]", "needs `verbs`"),
        ("[{verbs: [get]}]", "needs `resource`"),
        (
            "[{resources: [secrets], verbs: [get]}]",
            "did you mean `resource`?",
        ),
        (
            "[{resource: secrets, verbs: [get], namespace: a}]",
            "did you mean `namespaces`?",
        ),
        ("[{resource: secrets, verbs: [read]}]", "not a verb"),
        (
            "[{resource: pods/status, verbs: [get]}]",
            "`subresource: \"status\"`",
        ),
        (
            "[{group: apps/v1, resource: deployments, verbs: [get]}]",
            "`group: \"apps\"`",
        ),
        ("[{resource: Secret, verbs: [get]}]", "lower-case"),
        ("[{host: a.example, verbs: [get]}]", "stands alone"),
        ("[{host: 'https://a.example'}]", "is not like"),
    ] {
        let error = grants_of(yaml).unwrap_err();
        assert!(
            error.starts_with("line ") && error.contains("grants") && error.contains(remedy),
            "{yaml}: {error}"
        );
    }
}

#[test]
fn errors_give_the_line_the_key_and_the_remedy() {
    let mut wrong = Vec::new();
    for (from, to, start, remedy) in [
        (
            "components",
            "component",
            "line 1: ",
            "did you mean `components`?",
        ),
        (
            "namespaces",
            "namespace",
            "line 4: components[0].namespace: ",
            "did you mean `namespaces`?",
        ),
        (
            "logLevel",
            "log_level",
            "line 9: components[0].log_level: ",
            "did you mean `logLevel`?",
        ),
        (
            "syncTimeout",
            "timeout",
            "line 6: components[0].limits.timeout: ",
            "did you mean `syncTimeout`?",
        ),
        (
            "paused",
            "colour",
            "line 8: components[0].colour: ",
            "the keys here are `name`, `source`",
        ),
        (
            "[a, b]",
            "a",
            "line 4: components[0].namespaces: ",
            "write a list",
        ),
        (
            "[a, b]",
            "[]",
            "line 4: components[0].namespaces: ",
            "the list is empty",
        ),
        (
            "[a, b]",
            "",
            "line 4: components[0].namespaces: ",
            "the list is empty",
        ),
        (
            "[a, b]",
            "[a, B]",
            "line 4: components[0].namespaces: ",
            "\"B\"",
        ),
        (
            "workers: 2",
            "workers: 0",
            "line 5: components[0].workers: ",
            "1 to 256",
        ),
        (
            "workers: 2",
            "workers: [2]",
            "line 5: components[0].workers: ",
            "single value",
        ),
        (
            "workers: 2",
            "digest: abc",
            "line 5: components[0].digest: ",
            "sha256sum",
        ),
        (
            "workers: 2",
            "name: red",
            "line 5: components[0]",
            "\"name\" is there twice",
        ),
        (
            "128Mi",
            "128MB",
            "line 6: components[0].limits.memory: ",
            "such as 128Mi",
        ),
        (
            "90s",
            "90",
            "line 6: components[0].limits.syncTimeout: ",
            "such as 30s",
        ),
        (
            "memory: 128Mi",
            "timers: 0",
            "line 6: components[0].limits.timers: ",
            "at least 1",
        ),
        (
            "memory: 128Mi",
            "timers: many",
            "line 6: components[0].limits.timers: ",
            "a whole number",
        ),
        (
            "memory",
            "stack",
            "line 6: components[0].limits.stack: ",
            "--limit stack=",
        ),
        (
            "true",
            "maybe",
            "line 8: components[0].paused: ",
            "true or false",
        ),
        (
            "debug",
            "3",
            "line 9: components[0].logLevel: ",
            "debug or trace",
        ),
        ("web.wasm", "", "line 3: components[0].source: ", "missing"),
        (
            "    source: web.wasm\n",
            "",
            "line ",
            "components[0]: the key `source` is missing",
        ),
        (
            "two\n",
            "two\n  - source: blue.wasm\n",
            "line 14: components[1].name: ",
            "used twice",
        ),
        (
            "two\n",
            "two\n---\ncomponents: []\n",
            "line 1",
            "second document",
        ),
        (
            "name: blue",
            "name:\u{a0}blue",
            "line 2: ",
            "no-break space",
        ),
        (
            "components:",
            "// Ours.\ncomponents:",
            "line 1: ",
            "starts with #",
        ),
        ("    workers", "\tworkers", "line 5: ", "tab"),
    ] {
        let error = parsed(&CLEAN.replace(from, to)).unwrap_err();
        if !(error.starts_with(start) && error.contains(remedy) && !error.contains('\n')) {
            wrong.push((to, error));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_typo_in_an_anchor_is_reported_where_it_is_written() {
    let error =
        parsed("x-a: &a\n  wrokers: 2\ncomponents:\n- <<: *a\n  source: a.wasm\n").unwrap_err();
    assert!(
        error.starts_with("line 2: ") && error.contains("did you mean `workers`?"),
        "{error}"
    );
}

#[test]
fn the_guest_gets_what_is_written() {
    assert_eq!(
        config_of(
            "{country: no, on: off, mode: 0755, at: 12:30, 1.10: a, b: true, c: 1.0, d: -1.5, e: \
             ~, f: '1.10'}"
        ),
        Ok(json!({
            "country": "no", "on": "off", "mode": "0755", "at": "12:30", "1.10": "a",
            "b": true, "c": 1.0, "d": -1.5, "e": null, "f": "1.10",
        }))
    );
    assert_eq!(
        config_of("{a: &a {b: 1}, c: {<<: *a, d: 2}}").unwrap()["c"],
        json!({"b": 1, "d": 2})
    );
    assert_eq!(
        config_of("{versions: [1.9, 1.10]}").unwrap_err(),
        "line 4: components[0].config.versions[1]: 1.10 would reach the guest as 1.1; \
         write \"1.10\" or 1.1"
    );
    for lossy in [
        "{id: 123456789012345678901234}",
        "{a: .inf}",
        "{a: !env HOME}",
    ] {
        assert!(
            config_of(lossy).unwrap_err().starts_with("line 4: "),
            "{lossy}"
        );
    }
}

#[test]
fn anchors_cannot_blow_the_file_up() {
    let level = |n: usize| format!("x-{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(10));
    let levels: String = (1..12).map(level).collect();
    assert!(
        parsed(&format!(
            "x-0: &a0 a\n{levels}components: [{{source: a.wasm, config: *a11}}]"
        ))
        .is_err()
    );
}

#[test]
fn relative_paths_start_at_the_file_without_resolving_symlinks() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("..data")).unwrap();
    fs::write(
        dir.path().join("..data/config"),
        "components: [{source: a.wasm, secrets: {key: b}}]",
    )
    .unwrap();
    std::os::unix::fs::symlink("..data/config", dir.path().join("config")).unwrap();
    let component = read(&dir.path().join("config"))
        .unwrap()
        .components
        .remove(0);
    assert_eq!(component.source.path(), Some(&*dir.path().join("a.wasm")));
    assert_eq!(component.secrets["key"], dir.path().join("b"));
}

#[test]
fn the_published_schema_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/config.schema.json");
    let schema = schemars::schema_for!(File);
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        fs::write(path, serde_json::to_string_pretty(&schema).unwrap() + "\n").unwrap();
    }
    let published: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert!(
        published == schema.to_value(),
        "run this test with UPDATE_GENERATED=1"
    );
}

#[test]
fn the_documented_grants_are_valid() {
    let page =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/security.md")).unwrap();
    let example = page
        .split("```yaml")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    assert_eq!(
        parsed(example).unwrap()[0].grants.as_ref().map(Vec::len),
        Some(4)
    );
}

#[test]
fn the_documented_example_is_valid() {
    let page = fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../docs/configuration.md"
    ))
    .unwrap();
    let example = page
        .split("```yaml")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    assert_eq!(parsed(example).unwrap().len(), 3);
}

#[test]
fn arguments_variables_and_files_are_kept_as_they_are_written() {
    let text = "components:\n- source: a.wasm\n  args: [--port, 080, ' x ']\n  env: {DEBUG: no, RATE: 1.10}\n  files:\n    /etc/a: |\n      line\n  folders: {/mnt: certs}\n";
    let component = super::super::file::parse(text, "/base".as_ref())
        .unwrap()
        .components
        .remove(0);
    let wanted = serde_json::json!({"args": ["--port", "080", " x "], "env": {"DEBUG": "no", "RATE": "1.10"}, "files": {"/etc/a": "line\n"}});
    assert_eq!(serde_json::json!(component.process), wanted);
    assert_eq!(component.folders["/mnt"].to_str(), Some("/base/certs"));
}
