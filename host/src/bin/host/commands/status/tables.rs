//! `/status` as text. Fields that a newer host adds are ignored.

use std::fmt;

use davit_core::Key;
use davit_core::text::printable;
use davit_host::diff::Findings;
use jiff::Timestamp;
use serde::Deserialize;

use super::{
    key::KeyHistory,
    shards::{self, Sharding, Shards},
};
use crate::commands::{changes, output::table};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a host's status")]
pub(super) struct Report {
    leader: bool,
    sharding: Option<Sharding>,
    identity: String,
    time: String,
    election_error: Option<String>,
    config_error: Option<String>,
    components: Vec<Component>,
    controllers: Vec<Controller>,
    informers: Vec<Informer>,
    /// A host of 0.1 does not send this.
    pub(super) verdict: Option<Verdict>,
    /// What was asked for.
    #[serde(skip)]
    pub(super) filter: String,
    #[serde(skip)]
    pub(super) skip: usize,
}

#[derive(Deserialize)]
pub(super) struct Verdict {
    level: String,
    summary: String,
    findings: Vec<Finding>,
}

#[derive(Deserialize)]
struct Finding {
    kind: String,
    subject: String,
    message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Component {
    name: String,
    state: String,
    paused: bool,
    /// A host of 0.1 does not send this.
    #[serde(default)]
    webhooks: Vec<Webhook>,
    #[serde(default)]
    shards: Shards,
    probation: bool,
    /// A host of 0.1 does not send this.
    #[serde(default)]
    probation_waits_for: Option<Probation>,
    shadow_run: Option<ShadowRun>,
    held: Option<Held>,
    revision: Option<String>,
    serving_since: Option<String>,
    memory_bytes: u64,
    cpu_seconds: f64,
    history: Vec<Change>,
    error: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ShadowRun {
    revision: String,
    keys_done: Option<usize>,
    keys: Option<usize>,
}

#[derive(Deserialize)]
struct Held {
    revision: String,
    message: String,
    #[serde(flatten)]
    sample: Findings,
}

#[derive(Deserialize)]
struct Probation {
    summary: String,
}

#[derive(Deserialize)]
struct Change {
    time: String,
    outcome: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Controller {
    name: String,
    workers: u64,
    queue_depth: u64,
    delayed: u64,
    in_flight: Vec<InFlight>,
    failing_total: usize,
    /// A host of 0.1 does not send this.
    failing_matched: Option<usize>,
    failing: Vec<Failing>,
    syncs_per_second: f64,
    errors_per_second: f64,
    mean_sync_seconds: Option<f64>,
    longest_sync_seconds: Option<f64>,
    key_history: Option<KeyHistory>,
}

#[derive(Deserialize)]
struct Webhook {
    name: String,
    #[serde(rename = "type")]
    type_: String,
}

#[derive(Deserialize)]
struct InFlight {
    key: String,
    cause: String,
    seconds: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Failing {
    key: String,
    cause: String,
    attempts: u64,
    failing_seconds: f64,
    retry_in_seconds: Option<f64>,
    last_error: Option<String>,
    #[serde(default)]
    error_cut: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Informer {
    name: String,
    objects: u64,
    synced: bool,
    last_contact_seconds: Option<f64>,
    problem: Option<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {}",
            printable(&self.identity),
            match &self.sharding {
                Some(sharding) => sharding.role(self.leader),
                None => if self.leader { "leader" } else { "standby" }.into(),
            }
        )?;
        self.verdict(f)?;
        for (what, error) in [
            ("Leader election", &self.election_error),
            ("Configuration", &self.config_error),
        ] {
            if let Some(error) = error {
                writeln!(f, "{what}: {}", printable(error))?;
            }
        }
        self.components(f)?;
        self.controllers(f)?;
        self.keys(f)?;
        self.whole_errors(f)?;
        let row = |informer: &Informer| {
            let (name, synced) = (
                informer.name.clone(),
                if informer.synced { "yes" } else { "no" }.into(),
            );
            [
                name,
                synced,
                informer.objects.to_string(),
                duration(informer.last_contact_seconds),
                first_line(&informer.problem),
            ]
        };
        table(
            f,
            ["INFORMER", "SYNCED", "OBJECTS", "LAST CONTACT", "PROBLEM"],
            self.informers.iter().map(row),
        )?;
        self.holds(f)
    }
}

impl Report {
    fn verdict(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// The findings of these kinds have a line or a table of their own.
        const SHOWN_ELSEWHERE: [&str; 10] = [
            "election",
            "config",
            "component",
            "waiting",
            "informer",
            "unsynced",
            "keys",
            "requeued",
            "slow",
            "stopping",
        ];
        let Some(verdict) = &self.verdict else {
            return Ok(());
        };
        let level = verdict.level.to_uppercase();
        writeln!(f, "{}: {}", printable(&level), printable(&verdict.summary))?;
        for finding in &verdict.findings {
            if !SHOWN_ELSEWHERE.contains(&finding.kind.as_str()) {
                let (subject, message) = (printable(&finding.subject), printable(&finding.message));
                writeln!(f, "{subject}: {message}")?;
            }
        }
        Ok(())
    }

    /// The errors of the key that the filter names.
    fn whole_errors(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for controller in &self.controllers {
            let mut keys = controller.failing.iter();
            let Some(key) = keys.find(|key| key.key == self.filter.trim()) else {
                continue;
            };
            let (name, controller) = (printable(&key.key), printable(&controller.name));
            writeln!(f, "\nThe last error of {name} in {controller}:")?;
            for line in key.last_error.iter().flat_map(|error| error.lines()) {
                writeln!(f, "  {}", printable(line))?;
            }
            if key.error_cut {
                writeln!(
                    f,
                    "The host had no room for the rest. Search its log for the key."
                )?;
            }
        }
        Ok(())
    }

    fn components(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let age = |time: &str| {
            let (now, then) = (self.time.parse::<Timestamp>().ok()?, time.parse().ok()?);
            Some(now.duration_since(then).as_secs_f64().max(0.0))
        };
        let row = |component: &Component| {
            let state = if component.paused {
                "paused"
            } else {
                &component.state
            };
            [
                component.name.clone(),
                format!(
                    "{state}{}",
                    if component.probation {
                        " (probation)"
                    } else {
                        ""
                    }
                ),
                component
                    .revision
                    .as_deref()
                    .unwrap_or("-")
                    .chars()
                    .take("sha256:".len() + 12)
                    .collect(),
                duration(component.serving_since.as_deref().and_then(age)),
                component.history.first().map_or("-".into(), |last| {
                    format!("{} {} ago", last.outcome, duration(age(&last.time)))
                }),
                format!(
                    "{:.1}Mi",
                    component.memory_bytes as f64 / f64::from(1 << 20)
                ),
                duration(Some(component.cpu_seconds)),
                first_line(&component.error),
            ]
        };
        let headings = [
            "COMPONENT",
            "STATE",
            "REVISION",
            "AGE",
            "LAST CHANGE",
            "MEMORY",
            "CPU",
            "ERROR",
        ];
        table(f, headings, self.components.iter().map(row))?;
        let sharded = self.components.iter().filter(|_| self.sharding.is_some());
        shards::owners(
            f,
            sharded.map(|component| (component.name.as_str(), &component.shards)),
        )?;
        let webhooks = self.components.iter().flat_map(|component| {
            let row = |webhook: &Webhook| {
                [
                    format!("{}/{}", component.name, webhook.name),
                    webhook.type_.clone(),
                ]
            };
            component.webhooks.iter().map(row)
        });
        table(f, ["WEBHOOK", "TYPE"], webhooks)?;
        let probations = self.components.iter().filter_map(|component| {
            let waits_for = &component.probation_waits_for.as_ref()?.summary;
            Some([component.name.clone(), waits_for.clone()])
        });
        table(f, ["ON PROBATION", "WAITS FOR"], probations)?;
        let runs = self.components.iter().filter_map(|component| {
            let run = component.shadow_run.as_ref()?;
            let progress = match run.keys_done.zip(run.keys) {
                Some((done, keys)) => format!("{done} of {keys} keys"),
                None => "waits for the leader's verdict".into(),
            };
            Some([component.name.clone(), run.revision.clone(), progress])
        });
        table(f, ["IN A SHADOW RUN", "CANDIDATE", "PROGRESS"], runs)
    }

    fn holds(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for component in &self.components {
            let Some(held) = &component.held else {
                continue;
            };
            let (name, revision) = (printable(&component.name), printable(&held.revision));
            writeln!(
                f,
                "\n{name}: {revision} is held, because {}.",
                printable(&held.message)
            )?;
            writeln!(
                f,
                "{}. A sample follows; `host diff` shows all.",
                changes::totals(&held.sample)
            )?;
            changes::details(f, &held.sample)?;
        }
        Ok(())
    }

    /// The history of the key that was asked for, in each controller that knows it.
    pub(super) fn key_histories(&self, key: &str) -> String {
        let histories = self.controllers.iter().filter_map(|controller| {
            Some(controller.key_history.as_ref()?.describe(&controller.name))
        });
        let histories: Vec<_> = histories.collect();
        if !histories.is_empty() {
            return histories.join("\n");
        }
        let parsed = Key::from_text(key).unwrap_or_default();
        let elsewhere = self.components.iter().filter_map(|component| {
            let owner = component
                .shards
                .owner_of(&parsed)
                .filter(|owner| *owner != self.identity)?;
            Some(printable(&format!("for {}, ask {owner}", component.name)).to_string())
        });
        let elsewhere = Vec::from_iter(elsewhere).join("; ");
        let advice = match self.leader || self.sharding.is_some() {
            _ if !elsewhere.is_empty() => &elsewhere,
            true => "it has not been synced, or its history was dropped at the keyHistory limit",
            false => "this host is a standby, so ask the leader",
        };
        format!(
            "No controller has a history of {}: {advice}.\n",
            printable(key)
        )
    }

    fn controllers(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |controller: &Controller| {
            [
                controller.name.clone(),
                controller.queue_depth.to_string(),
                controller.delayed.to_string(),
                format!("{}/{}", controller.in_flight.len(), controller.workers),
                controller.failing_total.to_string(),
                format!("{:.2}", controller.syncs_per_second),
                format!("{:.2}", controller.errors_per_second),
                duration(controller.mean_sync_seconds),
                duration(controller.longest_sync_seconds),
            ]
        };
        let headings = [
            "CONTROLLER",
            "QUEUED",
            "DELAYED",
            "BUSY",
            "FAILING",
            "SYNCS/S",
            "ERRORS/S",
            "MEAN",
            "LONGEST",
        ];
        table(f, headings, self.controllers.iter().map(row))
    }

    fn keys(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut in_flight, mut failing) = (Vec::new(), Vec::new());
        for Controller {
            name,
            in_flight: syncs,
            failing: keys,
            ..
        } in &self.controllers
        {
            in_flight.extend(syncs.iter().map(|sync| {
                [
                    sync.key.clone(),
                    name.clone(),
                    duration(Some(sync.seconds)),
                    sync.cause.clone(),
                ]
            }));
            failing.extend(keys.iter().map(|key| {
                let retry = match key.retry_in_seconds {
                    None => "none".into(),
                    Some(0.0) => "due".into(),
                    seconds => format!("in {}", duration(seconds)),
                };
                let (since, attempts) = (
                    duration(Some(key.failing_seconds)),
                    key.attempts.to_string(),
                );
                [
                    key.key.clone(),
                    name.clone(),
                    since,
                    key.cause.clone(),
                    attempts,
                    retry,
                    first_line(&key.last_error),
                ]
            }));
        }
        table(f, ["IN FLIGHT", "CONTROLLER", "FOR", "CAUSE"], in_flight)?;
        table(
            f,
            [
                "FAILING KEY",
                "CONTROLLER",
                "FOR",
                "CAUSE",
                "ATTEMPTS",
                "RETRY",
                "LAST ERROR",
            ],
            failing,
        )?;
        for controller in &self.controllers {
            let listed = self.skip.saturating_add(controller.failing.len());
            let matched = controller
                .failing_matched
                .unwrap_or(controller.failing_total);
            if matched > listed {
                let advice = match controller.failing_matched {
                    Some(_) => format!("; see them with --skip {listed}, or use --filter"),
                    None => String::new(),
                };
                let name = printable(&controller.name);
                writeln!(f, "and {} more of {name}{advice}", matched - listed)?;
            }
        }
        Ok(())
    }
}

fn first_line(text: &Option<String>) -> String {
    let text = text.as_deref().unwrap_or("-").trim();
    text.split_once('\n')
        .map_or(text.into(), |(first, _)| format!("{first} …"))
}

pub(super) fn duration(seconds: Option<f64>) -> String {
    match seconds {
        None => "-".into(),
        Some(..=0.0) => "0s".into(),
        Some(seconds @ ..0.001) => format!("{:.0}µs", seconds * 1e6),
        Some(seconds @ ..1.0) => format!("{:.0}ms", seconds * 1e3),
        Some(seconds @ ..10.0) => format!("{seconds:.1}s"),
        Some(seconds @ ..120.0) => format!("{seconds:.0}s"),
        Some(seconds @ ..7200.0) => format!("{:.0}m", seconds / 60.0),
        Some(seconds @ ..172_800.0) => format!("{:.0}h", seconds / 3600.0),
        Some(seconds) => format!("{:.0}d", seconds / 86_400.0),
    }
}
