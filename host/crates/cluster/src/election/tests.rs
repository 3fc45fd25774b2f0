use serde_json::{Value, json};

use super::*;

const MS: Duration = Duration::from_millis(1);

/// A campaign with the default timings, and a clock in milliseconds.
struct Rig {
    campaign: Campaign,
    start: Instant,
}

impl Rig {
    fn new() -> Self {
        let start = Instant::now();
        Self {
            campaign: Campaign::new(ElectionOptions::new("lock", "ns", "us"), start),
            start,
        }
    }

    fn step(&mut self, at: u32, outcome: ActionResult) -> Action {
        self.campaign.step(
            outcome,
            self.start + at * MS,
            Timestamp::from_millisecond(at.into()).unwrap(),
        )
    }

    fn poll(&mut self, at: u32, lease: Option<Lease>) -> Action {
        assert_eq!(self.step(at, ActionResult::Waited), Action::Read);
        self.step(at, ActionResult::Read(lease))
    }

    /// Leads by a write that was sent at 0 and answered at 300.
    fn leading() -> Self {
        let mut rig = Self::new();
        assert!(matches!(rig.poll(0, None), Action::Write(_)));
        assert_eq!(rig.term_end(), None);
        let action = rig.step(300, ActionResult::Written(held("us", "first")));
        assert_eq!(rig.waits_until(action), 2000);
        rig
    }

    fn waits_until(&self, action: Action) -> u128 {
        let Action::Wait(until) = action else {
            panic!("expected a wait, not {action:?}")
        };
        (until - self.start).as_millis()
    }

    fn term_end(&self) -> Option<u128> {
        self.campaign
            .leading()
            .map(|(_, end)| (*end - self.start).as_millis())
    }
}

fn held(holder: &str, renew_time: &str) -> Lease {
    let spec = json!({
        "holderIdentity": holder,
        "leaseDurationSeconds": 20,
        "acquireTime": "long ago",
        "renewTime": renew_time,
        "leaseTransitions": 4,
        "strategy": "OldestEmulationVersion",
    });
    serde_json::from_value(
        json!({ "metadata": { "resourceVersion": "7", "labels": { "a": "b" } }, "spec": spec }),
    )
    .unwrap()
}

fn written(action: Action) -> Value {
    let Action::Write(lease) = action else {
        panic!("expected a write, not {action:?}")
    };
    serde_json::to_value(lease).unwrap()
}

#[test]
fn a_missing_lease_is_created_as_client_go_would() {
    let time = "1970-01-01T00:00:01.500000Z";
    let spec = json!({
        "holderIdentity": "us", "leaseDurationSeconds": 15, "acquireTime": time,
        "renewTime": time, "leaseTransitions": 0,
    });
    assert_eq!(written(Rig::new().poll(1500, None))["spec"], spec);
}

#[test]
fn a_forgotten_term_is_not_renewed_blindly_and_only_a_new_write_gives_another() {
    let mut rig = Rig::leading();
    rig.campaign.forget_term();
    assert_eq!(rig.term_end(), None);
    // The Lease may still name us, so it must be released at a stop.
    assert!(rig.campaign.may_hold());
    written(rig.poll(2000, Some(held("us", "first"))));
    assert_eq!(rig.term_end(), None);
    rig.step(2300, ActionResult::Written(held("us", "second")));
    assert_eq!(rig.term_end(), Some(12_000));

    rig.campaign.forget_term();
    let action = rig.poll(4000, Some(held("them", "first")));
    assert!(matches!(action, Action::Wait(_)));
    assert_eq!(
        (rig.term_end(), rig.campaign.other_holder()),
        (None, Some("them"))
    );
}

#[test]
fn a_released_lease_is_taken_at_once_and_keeps_its_other_fields() {
    let released = held("them", "").released(Timestamp::UNIX_EPOCH);
    assert_eq!(
        (released.spec.holder(), released.spec.duration()),
        ("", 1000 * MS)
    );
    let lease = written(Rig::new().poll(1000, Some(released)));
    assert_eq!(
        lease["metadata"],
        json!({ "resourceVersion": "7", "labels": { "a": "b" } })
    );
    assert_eq!(lease["spec"]["strategy"], "OldestEmulationVersion");
    assert_eq!(lease["spec"]["leaseTransitions"], 5);
    assert_eq!(lease["spec"]["acquireTime"], "1970-01-01T00:00:01.000000Z");
}

#[test]
fn a_claim_runs_for_its_own_duration_from_when_it_was_seen_to_change() {
    let mut rig = Rig::new();
    let action = rig.poll(0, Some(held("them", "first")));
    assert!((2000..=2400).contains(&rig.waits_until(action)));
    rig.poll(5000, Some(held("them", "second")));
    let action = rig.poll(24_999, Some(held("them", "second")));
    assert_eq!(rig.waits_until(action), 25_000);
    assert!(!rig.campaign.may_hold());
    assert_eq!(
        written(rig.poll(25_000, Some(held("them", "second"))))["spec"]["holderIdentity"],
        "us"
    );
}

#[test]
fn deleting_the_lease_does_not_cut_a_claim_short() {
    let mut rig = Rig::new();
    rig.poll(0, Some(held("them", "first")));
    let action = rig.poll(19_999, None);
    assert_eq!(rig.waits_until(action), 20_000);
    assert_eq!(written(rig.poll(20_000, None))["kind"], "Lease");
}

#[test]
fn a_term_runs_from_when_the_renewal_was_sent() {
    let mut rig = Rig::leading();
    assert_eq!(rig.term_end(), Some(10_000));
    let spec = &written(rig.step(2000, ActionResult::Waited))["spec"];
    assert_eq!(
        (&spec["acquireTime"], &spec["leaseTransitions"]),
        (&json!("long ago"), &json!(4))
    );
    rig.step(3900, ActionResult::Written(held("us", "second")));
    assert_eq!(rig.term_end(), Some(12_000));
}

#[test]
fn failing_renewals_end_the_term_at_the_deadline_and_the_campaign_goes_on() {
    let mut rig = Rig::leading();
    written(rig.step(8000, ActionResult::Waited));
    assert_eq!(rig.step(8001, ActionResult::Failed), Action::Read);
    let action = rig.step(9999, ActionResult::Failed);
    assert_eq!(
        (rig.waits_until(action), rig.term_end()),
        (10_000, Some(10_000))
    );
    assert_eq!(rig.step(10_000, ActionResult::Waited), Action::Read);
    assert_eq!(rig.term_end(), None);
}

#[test]
fn standbys_whose_calls_fail_do_not_retry_in_step() {
    let retry = |_| {
        let mut rig = Rig::new();
        rig.step(0, ActionResult::Waited);
        let action = rig.step(100, ActionResult::Failed);
        rig.waits_until(action)
    };
    let times: Vec<_> = (0..20).map(retry).collect();
    assert!(
        times.iter().all(|time| (2000..=2400).contains(time))
            && times.iter().any(|time| *time != times[0]),
        "{times:?}"
    );
}

#[test]
fn an_answer_that_comes_after_the_deadline_earns_no_term() {
    for (answered, term_end) in [(9999, Some(10_000)), (10_000, None)] {
        let mut rig = Rig::new();
        rig.poll(0, None);
        rig.step(answered, ActionResult::Written(held("us", "first")));
        assert_eq!(rig.term_end(), term_end);
    }
}

#[test]
fn a_conflict_ends_the_term_only_if_the_lease_is_no_longer_ours() {
    for (holder, term_end) in [("us", Some(10_000)), ("them", None), ("", None)] {
        let mut rig = Rig::leading();
        rig.step(2000, ActionResult::Waited);
        assert_eq!(rig.step(2001, ActionResult::Conflict), Action::Read);
        rig.step(2002, ActionResult::Read(Some(held(holder, "second"))));
        assert_eq!(rig.term_end(), term_end);
    }
}

#[test]
fn timings_that_could_allow_two_leaders_are_refused() {
    let check = |lease: u32, renew: u32, retry: u32| {
        let (lease_duration, renew_deadline, retry_period) = (lease * MS, renew * MS, retry * MS);
        ElectionOptions {
            lease_duration,
            renew_deadline,
            retry_period,
            ..ElectionOptions::new("a", "b", "c")
        }
        .validate()
    };
    assert_eq!(check(2000, 1999, 500), Ok(()));
    assert!(matches!(
        check(2000, 2000, 500),
        Err(ElectionError::LeaseTooShort { .. })
    ));
    assert!(matches!(
        check(2900, 2100, 500),
        Err(ElectionError::LeaseTooShort { .. })
    ));
    assert_eq!(check(2000, 1201, 1000), Ok(()));
    assert!(matches!(
        check(2000, 1200, 1000),
        Err(ElectionError::RenewDeadlineTooShort { .. })
    ));
    assert_eq!(check(2000, 1000, 0), Err(ElectionError::ZeroRetryPeriod));
    let endless = ElectionOptions {
        lease_duration: Duration::MAX,
        ..ElectionOptions::new("a", "b", "c")
    };
    assert_eq!(
        endless.validate(),
        Err(ElectionError::LeaseTooLong(Duration::MAX))
    );
}

#[test]
fn names_are_checked() {
    let check =
        |name, namespace, identity| ElectionOptions::new(name, namespace, identity).validate();
    assert_eq!(check("a1.example.com", "b", "c"), Ok(()));
    assert!(matches!(
        check("a/b", "b", "c"),
        Err(ElectionError::Name(_))
    ));
    assert!(matches!(
        check("a", "", "c"),
        Err(ElectionError::Namespace(_))
    ));
    assert_eq!(check("a", "b", ""), Err(ElectionError::EmptyIdentity));
    assert_ne!(default_identity(), default_identity());
}
