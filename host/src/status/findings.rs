//! Finds all that is wrong in a host's status.

use std::time::Duration;

use super::{
    checks::FailingCheck,
    component::{ComponentStatus, Phase},
    controllers::ControllerStatus,
    informers::InformerStatus,
    registry::HostStatus,
    verdict::{Finding, FindingKind, Verdict, count},
};

const SLOW_SYNC: Duration = Duration::from_secs(10);
const MAX_NAMED_KEYS: usize = 10;

pub(super) fn judge(status: &HostStatus, is_stopping: bool) -> Verdict {
    let stopping = is_stopping.then(|| "it starts no more syncs".to_owned());
    let shortage = "the host is near its memory budget, so syncs may have to wait";
    let shortage = status.memory.is_tight.then(|| shortage.to_owned());
    let of_host = [
        (FindingKind::Cluster, "API server", &status.cluster_error),
        (
            FindingKind::Election,
            "Leader election",
            &status.election_error,
        ),
        (FindingKind::Config, "Configuration", &status.config_error),
        (FindingKind::Stopping, "Host", &stopping),
        (FindingKind::Memory, "Memory", &shortage),
    ];
    let mut findings: Vec<_> = (of_host.into_iter())
        .filter_map(|(kind, subject, error)| Some(Finding::new(kind, subject, error.as_ref()?)))
        .collect();
    let checks = status.failing_checks.iter();
    findings.extend(checks.filter_map(|check| of_check(check, &status.components)));
    findings.extend(status.components.iter().flat_map(of_component));
    findings.extend(status.controllers.iter().flat_map(of_controller));
    findings.extend(status.informers.iter().filter_map(of_informer));
    Verdict::new(findings, states(&status.components))
}

fn of_check(check: &FailingCheck, components: &[ComponentStatus]) -> Option<Finding> {
    let first_part = check.name.split('/').next().unwrap_or_default();
    let owner = components.iter().find(|owner| owner.name == first_part);
    // A component's own readiness check only repeats its state, which has a finding.
    let repeats_state = |owner: &ComponentStatus| {
        owner.name == check.name && matches!(owner.state, Phase::Waiting | Phase::Failed)
    };
    if check.probe == "readiness" && owner.is_some_and(repeats_state) {
        return None;
    }
    let message = format!("the {} check fails: {}", check.probe, check.reason);
    let finding = Finding::new(FindingKind::Check, &check.name, &message);
    Some(finding.of(owner.map(|owner| owner.name.as_str())))
}

fn of_component(component: &ComponentStatus) -> impl Iterator<Item = Finding> {
    let state = match (component.error.as_deref(), component.state) {
        (Some(error), _) => Some((FindingKind::Component, error)),
        (None, Phase::Failed) => Some((FindingKind::Component, "no revision serves")),
        (None, Phase::Waiting) => Some((FindingKind::Waiting, "it is starting, and is not ready")),
        (None, Phase::Running | Phase::Standby) => None,
    };
    let record = component.rollout.error.as_deref();
    let record = record.map(|error| (FindingKind::Record, error));
    let name = component.name.as_str();
    let unowned = Finding::counted(
        FindingKind::Shards,
        name,
        component.shards.unowned.unwrap_or(0) as usize,
    );
    (state.into_iter().chain(record))
        .map(move |(kind, message)| Finding::new(kind, name, message))
        .chain(unowned)
        .map(move |finding| finding.of(Some(name)))
}

fn of_controller(controller: &ControllerStatus) -> impl Iterator<Item = Finding> {
    let activity = &controller.activity;
    let counted = |kind, amount| Finding::counted(kind, activity.name(), amount);
    let slow = activity.keys_in_flight_for(SLOW_SYNC);
    let oldest = slow[..slow.len().min(MAX_NAMED_KEYS)].join(", ");
    let findings = [
        counted(FindingKind::Keys, activity.keys_with_errors()),
        counted(FindingKind::Requeued, activity.requeued_keys()),
        counted(FindingKind::Slow, slow.len()).map(|finding| finding.with_detail(&oldest)),
    ];
    let component = controller.component.as_deref();
    (findings.into_iter().flatten()).map(move |finding| finding.of(component))
}

fn of_informer(informer: &InformerStatus) -> Option<Finding> {
    let (kind, message) = match informer.problem.as_deref() {
        // The kind may be optional. A component that needs it has an error of its own.
        Some(problem) if informer.is_not_served => (FindingKind::Unsynced, problem),
        Some(problem) => (FindingKind::Informer, problem),
        None if informer.synced => return None,
        None => (FindingKind::Unsynced, "its first list has not ended"),
    };
    Some(Finding::new(kind, &informer.name, message))
}

/// What the components of a healthy host are doing.
fn states(components: &[ComponentStatus]) -> Vec<String> {
    let state_of = |component: &ComponentStatus| match component.state {
        _ if component.paused => "paused",
        Phase::Standby => "on standby",
        _ => "running",
    };
    let phrase = |state: &str| {
        let in_state = components.iter().map(state_of).filter(|own| *own == state);
        let amount = in_state.count();
        (amount > 0).then(|| count(amount, "component", state))
    };
    let states = ["running", "on standby", "paused"];
    states.into_iter().filter_map(phrase).collect()
}
