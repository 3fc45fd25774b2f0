//! The alerts, and the health check for Argo CD.

use std::{collections::BTreeSet, process::Command};

use super::{items, text};
use crate::{
    controllers::read,
    support::{Answer, documents, program, repository},
};

/// Each metric that an alert selects, except Prometheus's own.
pub(super) fn alerted_metrics() -> BTreeSet<String> {
    let rules = read("examples/deploy/chart/alerts.yaml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && !"_{".contains(c));
    words
        .filter_map(|word| word.split_once('{'))
        .map(|(name, _)| name.into())
        .filter(|name: &String| name.contains('_'))
        .collect()
}

#[test]
fn each_alert_fires_and_keeps_quiet_as_its_test_says() {
    let Some(promtool) = program("promtool") else {
        return;
    };
    let mut command = Command::new(promtool);
    command
        .current_dir(repository("examples/deploy"))
        .args(["test", "rules", "alerts.test.yaml"]);
    Answer::of_command(&mut command).success();
    let tests = read("examples/deploy/alerts.test.yaml");
    for rule in
        items(&documents(&read("examples/deploy/chart/alerts.yaml"))[0]["groups"][0]["rules"])
    {
        assert!(
            tests.contains(&format!("alertname: {}\n", text(&rule["alert"]))),
            "{} has no test",
            rule["alert"]
        );
    }
}
