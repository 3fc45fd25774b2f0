//! The manual's reference pages say what the host does.

use std::{collections::BTreeSet, fs, path::PathBuf};

use serde_json::{Value, json};

use crate::support::{Scenario, args, binary, eventually, files_in, repository, rule};

const FAMILIES: [&str; 5] = [
    "controller_runtime_",
    "davit_",
    "leader_election_",
    "rest_client_",
    "workqueue_",
];

fn page(name: &str) -> String {
    fs::read_to_string(repository("docs").join(name)).unwrap()
}

/// The cells of each table row that starts with a name in backticks, without backticks.
fn rows(markdown: &str) -> Vec<Vec<String>> {
    let rows = markdown.lines().filter(|line| line.starts_with("| `"));
    rows.map(|row| {
        row.split('|')
            .skip(1)
            .map(|cell| cell.trim().replace('`', ""))
            .collect()
    })
    .collect()
}

fn help(arguments: &[&str]) -> String {
    let mut command = std::process::Command::new(binary("host"));
    let output = command
        .args(arguments)
        .arg("--help")
        .env_clear()
        .env("COLUMNS", "120")
        .output()
        .unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect()
}

#[test]
fn the_page_of_flags_is_the_hosts_help() {
    let top = help(&[]);
    let manual = page("commands.md");
    let (written, _) = manual.split_once("\n## Flags\n").unwrap();
    let mut expected = format!(
        "{written}\n## Flags\n\nThis is what `--help` prints. Groups of flags that a command shares with a \
         run are listed once.\n\n\
         ### host --help\n\n```text\n{top}```\n"
    );
    let commands = top
        .split_once("Commands:\n")
        .unwrap()
        .1
        .lines()
        .take_while(|line| !line.is_empty());
    for command in commands.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()) {
        if !["", "help"].contains(&command) {
            expected += &format!(
                "\n### host {command} --help\n\n```text\n{}```\n",
                without_groups_of(&top, &help(&[command]))
            );
        }
    }
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        fs::write(repository("docs/commands.md"), &expected).unwrap();
    }
    assert!(
        page("commands.md") == expected,
        "the flags in docs/commands.md are stale; run this test with UPDATE_GENERATED=1"
    );
}

/// A group starts at a line that is not indented.
fn without_groups_of(top: &str, help: &str) -> String {
    let mut groups: Vec<String> = Vec::new();
    for line in help.split_inclusive('\n') {
        match groups.last_mut() {
            Some(group) if line.starts_with([' ', '\n']) => *group += line,
            _ => groups.push(line.into()),
        }
    }
    let shorten = |group: &String| match group.split_once(":\n") {
        Some((heading, _)) if top.contains(group.trim_end()) => {
            format!("{heading}: as for a run\n\n")
        }
        _ => group.clone(),
    };
    format!(
        "{}\n",
        groups.iter().map(shorten).collect::<String>().trim_end()
    )
}

#[test]
fn the_tables_of_configuration_keys_are_the_schemas() {
    let schema: Value = serde_json::from_str(&page("config.schema.json")).unwrap();
    for (name, heading, definition) in [
        ("configuration.md", "\n## The file\n", "Entry"),
        ("security.md", "\n## Grants\n", "GrantLine"),
        ("components.md", "\n## Tenants\n", "TenantEntry"),
    ] {
        let page = page(name);
        let section = page
            .split_once(heading)
            .unwrap()
            .1
            .split("\n#")
            .next()
            .unwrap();
        let listed: BTreeSet<_> = rows(section)
            .into_iter()
            .map(|row| row[0].clone())
            .collect();
        assert_eq!(
            listed,
            schema["$defs"][definition]["properties"]
                .as_object()
                .unwrap()
                .keys()
                .cloned()
                .collect()
        );
    }
}

#[test]
fn the_page_of_metrics_lists_those_in_the_source() {
    let mut named = BTreeSet::new();
    let is_test = |path: &PathBuf| {
        path.iter()
            .any(|part| part == "tests" || part == "tests.rs" || part == "embedded")
    };
    for path in files_in(&repository("host"), "rs") {
        if !is_test(&path.strip_prefix(repository("host")).unwrap().into()) {
            let source = fs::read_to_string(path).unwrap();
            let texts = source
                .split("#[cfg(test)]\nmod tests {")
                .next()
                .unwrap()
                .split('"');
            let is_name = |text: &&str| {
                text.bytes().all(|c| c.is_ascii_lowercase() || c == b'_') && !text.ends_with('_')
            };
            named.extend(
                texts
                    .filter(is_name)
                    .filter(|name| is_ours(name) && *name != "davit_version")
                    .map(String::from),
            );
        }
    }
    assert_eq!(
        rows(&page("metrics.md"))
            .into_iter()
            .map(|row| row[0].clone())
            .collect::<BTreeSet<_>>(),
        named
    );
}

fn is_ours(metric: &str) -> bool {
    FAMILIES.iter().any(|family| metric.starts_with(family))
}

#[tokio::test]
async fn a_running_hosts_metrics_have_the_types_and_labels_on_the_page() {
    let leases = rule(
        "coordination.k8s.io",
        "leases",
        "get list watch create update",
    );
    let Some(scenario) = Scenario::new(&[rule("", "configmaps", "list watch patch"), leases]).await
    else {
        return;
    };
    let mut component = scenario.component("misbehave");
    component["config"] = json!({"admission": true});
    let host = scenario.host(
        &[component],
        args!["--leader-elect", "--webhook-bind-address=127.0.0.1:0"],
    );
    host.ready().await;
    scenario.tell("a", json!({"do": "alloc"})).await;
    scenario.tell("b", json!({"do": "ok"})).await;
    eventually("a write", async || {
        host.metric("davit_writes_total", &[]).await
    })
    .await;
    scenario.put("misbehave.wasm", "broken");
    host.wait_for_trouble("misbehave", "running", &[]).await;

    let (listed, metrics) = (rows(&page("metrics.md")), host.metrics().await);
    let families = metrics
        .split("# TYPE ")
        .skip(1)
        .filter(|family| is_ours(family));
    let served: Vec<_> = families
        .map(|family| family.lines().take(2).collect::<Vec<_>>())
        .collect();
    assert!(served.len() > listed.len() - 7, "{metrics}");
    for lines in served {
        let (name, kind) = lines[0].split_once(' ').unwrap();
        let pairs = lines[1]
            .split_once('{')
            .map_or("", |(_, rest)| rest)
            .split("\",");
        let labels: BTreeSet<_> = pairs
            .filter_map(|pair| Some(pair.split_once("=\"")?.0))
            .filter(|label| *label != "le")
            .collect();
        let row = listed.iter().find(|row| row[0] == name).expect(name);
        assert_eq!(
            row[1..3],
            [kind.to_owned(), Vec::from_iter(labels).join(", ")],
            "{name}"
        );
    }
}

#[test]
fn every_link_between_pages_leads_somewhere() {
    let pages = ["docs", "examples", "guests"]
        .into_iter()
        .flat_map(|folder| files_in(&repository(folder), "md"));
    let mut broken = Vec::new();
    for path in pages
        .chain([repository("README.md")])
        .filter(|path| !path.is_symlink())
    {
        let text = fs::read_to_string(&path).unwrap();
        let prose: String = text.split("```").step_by(2).collect();
        for link in prose
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name("").join(file)
            };
            let has_anchor = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .filter_map(anchor_of)
                    .any(|heading| heading == anchor)
            };
            if !(link.contains("://") || target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

fn anchor_of(line: &str) -> Option<String> {
    let heading = line
        .strip_prefix('#')?
        .trim_start_matches('#')
        .trim()
        .to_lowercase()
        .replace(' ', "-");
    Some(
        heading
            .chars()
            .filter(|c| c.is_alphanumeric() || "-_".contains(*c))
            .collect(),
    )
}
