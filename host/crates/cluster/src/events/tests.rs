use davit_core::event::ObjectReference;
use tokio::time::advance;

use super::{backlog::CAPACITY, correlator::Series, *};
use crate::names::is_dns_subdomain;

const TICK: Duration = Duration::from_millis(1);

fn events(options: EventOptions) -> Events {
    Events(Arc::new(Shared::new(options, &Metrics::default())))
}

fn drain(events: &Events) -> Vec<Series> {
    std::iter::from_fn(|| events.0.state.lock().backlog.pop()).collect()
}

/// Records one event, and returns what would be written for it.
fn write(events: &Events, event: Event) -> Option<Series> {
    events.recorder("a").record(event);
    drain(events).pop()
}

fn about(namespace: &str, name: impl ToString) -> Event {
    let subject = ObjectReference {
        namespace: namespace.into(),
        name: name.to_string(),
        ..Default::default()
    };
    Event::normal("Reason", "note").about(subject)
}

#[test]
fn repeats_that_wait_cost_one_write() {
    let events = events(EventOptions::default());
    (0..1000).for_each(|_| events.recorder("a").record(about("ns", "x")));
    assert_eq!(
        drain(&events)
            .iter()
            .map(|series| series.count)
            .collect::<Vec<_>>(),
        [1000]
    );
    assert_eq!(events.0.dropped.spam.get(), 0);
}

#[tokio::test(start_paused = true)]
async fn after_a_burst_one_write_is_earned_each_interval() {
    for (options, burst, seconds) in [
        (EventOptions::default(), 25, 300),
        (EventOptions::singleton(), 60, 1),
    ] {
        let events = events(options);
        assert_eq!(
            (0..100)
                .filter_map(|_| write(&events, about("ns", "x")))
                .count(),
            burst
        );
        assert_eq!(events.0.dropped.spam.get(), 100 - burst as u64);
        advance(Duration::from_secs(seconds) - TICK).await;
        assert!(write(&events, about("ns", "x")).is_none());
        advance(TICK).await;
        assert_eq!(write(&events, about("ns", "x")).unwrap().count, 102);
    }
}

#[test]
fn each_source_subject_and_type_has_its_own_budget() {
    let events = events(EventOptions {
        burst: 1,
        ..EventOptions::default()
    });
    assert!(write(&events, Event::normal("First", "")).is_some());
    assert!(write(&events, Event::normal("Second", "")).is_none());
    assert!(write(&events, Event::warning("Second", "")).is_some());
    assert!(write(&events, about("ns", "x")).is_some());
    events.recorder("b").record(Event::normal("Second", ""));
    assert_eq!(drain(&events).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn similar_events_combine_from_the_tenth_until_a_long_silence() {
    let events = events(EventOptions::default());
    let note = |n: u32| {
        write(&events, Event::normal("Reason", n.to_string()))
            .map(|series| (series.event.message, series.count))
    };
    (1..10).for_each(|n| assert_eq!(note(n), Some((n.to_string(), 1))));
    assert_eq!(
        note(10),
        Some(("(combined from similar events): 10".into(), 1))
    );
    advance(Duration::from_secs(600)).await;
    assert_eq!(
        note(11),
        Some(("(combined from similar events): 11".into(), 2))
    );
    advance(Duration::from_secs(600) + TICK).await;
    assert_eq!(note(12), Some(("12".into(), 1)));
}

#[test]
fn the_singleton_options_combine_nothing() {
    let events = events(EventOptions::singleton());
    (0..30).for_each(|n| {
        events
            .recorder("a")
            .record(Event::normal("Reason", n.to_string()))
    });
    assert_eq!(drain(&events).len(), 30);
}

#[test]
fn a_flood_neither_displaces_nor_delays_another_source() {
    let events = events(EventOptions::default());
    let flood = |range: std::ops::Range<usize>| {
        range.for_each(|n| events.recorder("noisy").record(about("ns", n)))
    };
    flood(0..CAPACITY);
    events
        .recorder("host")
        .record(Event::warning("OperatorRestart", ""));
    flood(CAPACITY..2 * CAPACITY);
    let written = drain(&events);
    assert_eq!((written.len(), &*written[1].source), (CAPACITY, "host"));
    assert_eq!(events.0.dropped.overflow.get(), CAPACITY as u64 + 1);
}

#[test]
fn a_namespace_that_cannot_exist_never_reaches_a_url() {
    let events = events(EventOptions::default());
    assert!(write(&events, about("a/b", "x")).is_none());
    assert_eq!(events.0.dropped.invalid.get(), 1);
}

#[test]
fn any_subject_gives_a_valid_name() {
    assert_eq!(fit::name("web.example", 0xab), "web.example.ab");
    assert_eq!(fit::name("system:Node", 0xab), "system-node.ab");
    for subject in [
        "",
        "…",
        "-a-.-b..",
        &"a".repeat(253),
        &"a.".repeat(200),
        &"ab-".repeat(100),
    ] {
        assert!(
            is_dns_subdomain(&fit::name(subject, u64::MAX)),
            "{subject:?}"
        );
    }
}
