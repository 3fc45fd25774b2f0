//! A real informer and client against a model of the API server, on a paused clock.

mod memory;
mod server;

use std::{sync::Arc, time::Duration};

use davit_core::{
    ResourceType,
    cache::{Informer, Started, Target},
    metrics::Metrics,
};
use davit_properties::check_paused;
use proptest::{collection::vec, prelude::*, sample::select};
use tokio::time::{Instant, sleep};

use self::server::{Objects, Outage, Server, State};
use super::Informers;

const SECOND: Duration = Duration::from_secs(1);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// The informer may count a watch as contact one second after it has opened.
const CONTACT_SLACK: Duration = Duration::from_secs(2);
const NAMES: u8 = 8;
const OUTAGES: &[Outage] = &[
    Outage::Refused,
    Outage::Closed,
    Outage::Unavailable,
    Outage::Held,
    Outage::Lost,
];

#[derive(Clone, Debug)]
enum Incident {
    Write(u8),
    Delete(u8),
    Wait {
        ms: u64,
    },
    Compact,
    CloseWatches,
    FreezeWatches,
    Restart,
    BackUp,
    /// A restore that no call fails for.
    QuickRestore,
    Down(Downtime),
}

#[derive(Clone, Debug)]
struct Downtime {
    outage: Outage,
    ms: u64,
    restores: bool,
    /// These come before the informer is back, and may take the server past the cache's version.
    writes: Vec<u8>,
}

fn downtimes() -> impl Strategy<Value = Downtime> {
    let length = prop_oneof![4_000..12_000u64, 12_000..100_000u64];
    (select(OUTAGES), length, any::<bool>(), vec(0..NAMES, 0..12)).prop_map(
        |(outage, ms, restores, writes)| Downtime {
            outage,
            ms,
            restores,
            writes,
        },
    )
}

fn incidents() -> impl Strategy<Value = Incident> {
    prop_oneof![
        6 => (0..NAMES).prop_map(Incident::Write),
        3 => (0..NAMES).prop_map(Incident::Delete),
        4 => prop_oneof![0..500u64, 0..20_000u64].prop_map(|ms| Incident::Wait { ms }),
        4 => select(vec![
            Incident::Compact,
            Incident::CloseWatches,
            Incident::FreezeWatches,
            Incident::Restart,
        ]),
        1 => Just(Incident::BackUp),
        1 => Just(Incident::QuickRestore),
        2 => downtimes().prop_map(Incident::Down),
    ]
}

struct Rig {
    server: Server,
    informer: Arc<Informer>,
    /// When the cache was last seen to equal the server.
    last_right: Instant,
    _started: Started,
}

impl Rig {
    /// Returns once the informer follows a server that has an object of each name.
    async fn start(configure: impl FnOnce(&mut State)) -> Self {
        let server = Server::new();
        server.edit(configure);
        server.edit(|state| {
            (0..NAMES).for_each(|name| state.write(&name.to_string()));
            state.back_up();
        });
        let nodes = Target::new(ResourceType::cluster_scoped("v1", "Node", "nodes"));
        let informer = Informers::new(server.client(), &Metrics::default()).informer(nodes);
        let mut rig = Self {
            server,
            _started: informer.start(),
            informer,
            last_right: Instant::now(),
        };
        rig.becomes_right_within(SECOND).await;
        rig.pass(2 * SECOND).await;
        rig
    }

    /// Also asserts that a wrong cache shows as a problem, or in the time since the last contact.
    fn is_right(&mut self) -> bool {
        let store = self.informer.store();
        let cached = store.list(None).into_iter();
        let cached: Objects = cached
            .map(|object| (object.key().name().into(), object.decode().unwrap()))
            .collect();
        let is_right = cached == *self.server.state().objects();
        if is_right {
            self.last_right = Instant::now();
        }
        let claims_more = store.last_contact() > Some(self.last_right + CONTACT_SLACK);
        assert!(
            !claims_more || store.state().problem.is_some(),
            "the cache has been wrong for {:?}, and does not say so",
            self.last_right.elapsed()
        );
        is_right
    }

    async fn pass(&mut self, time: Duration) {
        let end = Instant::now() + time;
        self.is_right();
        while Instant::now() < end {
            sleep(SAMPLE_INTERVAL.min(end - Instant::now())).await;
            self.is_right();
        }
    }

    async fn becomes_right_within(&mut self, limit: Duration) {
        let began = Instant::now();
        while !self.is_right() {
            let state = self.informer.store().state();
            assert!(began.elapsed() < limit, "wrong after {limit:?}: {state:?}");
            sleep(SAMPLE_INTERVAL).await;
        }
    }

    async fn suffer(&mut self, incident: Incident) {
        match incident {
            Incident::Write(name) => self.server.edit(|state| state.write(&name.to_string())),
            Incident::Delete(name) => self.server.edit(|state| state.delete(&name.to_string())),
            Incident::Wait { ms } => self.pass(Duration::from_millis(ms)).await,
            Incident::Compact => self.server.edit(State::compact),
            Incident::CloseWatches => self.server.edit(State::close_watches),
            Incident::FreezeWatches => self.server.edit(State::freeze_watches),
            Incident::Restart => self.server.edit(State::restart),
            Incident::BackUp => self.server.edit(State::back_up),
            Incident::QuickRestore => {
                self.server.edit(State::restore);
                // Writes that took the server past the informer's version now would hide the
                // restore from any client.
                self.pass(5 * SECOND).await;
            }
            Incident::Down(downtime) => {
                self.server.edit(|state| {
                    state.outage = Some(downtime.outage);
                    state.close_watches();
                });
                self.pass(Duration::from_millis(downtime.ms)).await;
                self.server.edit(|state| {
                    if downtime.restores {
                        state.restore();
                    }
                    state.restart();
                    (downtime.writes.iter()).for_each(|name| state.write(&name.to_string()));
                    state.outage = None;
                });
            }
        }
    }
}

#[test]
fn a_cache_says_when_it_may_be_wrong_and_is_right_soon_after_the_last_fault() {
    let inputs = (any::<bool>(), vec(incidents(), 0..30));
    check_paused(48, inputs, async |(pages, incidents)| {
        let mut rig = Rig::start(|state| state.pages = pages).await;
        let freezes =
            (incidents.iter()).any(|incident| matches!(incident, Incident::FreezeWatches));
        for incident in incidents {
            rig.suffer(incident).await;
        }
        rig.server.edit(|state| state.write("last"));
        // The longest backoff is a minute, and a frozen watch is given up after 90 s.
        let limit = if freezes { 95 } else { 65 };
        rig.becomes_right_within(limit * SECOND).await;
        rig.pass(65 * SECOND).await;
        assert!(rig.is_right());
        assert_eq!(rig.informer.store().state().problem, None);
    });
}

#[test]
fn a_cache_is_right_within_5_s_of_the_end_of_any_outage() {
    let inputs = (any::<bool>(), vec(downtimes(), 1..4));
    check_paused(48, inputs, async |(pages, downtimes)| {
        let mut rig = Rig::start(|state| state.pages = pages).await;
        for downtime in downtimes {
            (0..NAMES).for_each(|name| rig.server.edit(|state| state.write(&name.to_string())));
            rig.pass(2 * SECOND).await;
            let (calls, seconds) = (rig.server.state().calls, downtime.ms as usize / 1000);
            rig.suffer(Incident::Down(downtime)).await;
            let calls = rig.server.state().calls - calls;
            assert!(calls <= 5 + 3 * seconds, "{calls} calls in {seconds} s");
            assert!(rig.informer.store().state().problem.is_some());
            rig.server.edit(|state| state.write("after"));
            rig.becomes_right_within(5 * SECOND).await;
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_paged_relist_gets_past_a_version_that_can_be_listed_but_not_watched() {
    let mut rig = Rig::start(|state| state.pages = true).await;
    rig.server.edit(|state| {
        state.close_watches();
        state.write("new");
        state.restart();
    });
    rig.becomes_right_within(3 * SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn a_restore_without_an_outage_is_found_by_the_silence_of_the_next_watch() {
    let mut rig = Rig::start(|_| {}).await;
    rig.server.edit(|state| state.write("lost"));
    rig.becomes_right_within(SECOND).await;
    rig.server.edit(State::restore);
    rig.becomes_right_within(2 * SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn a_restore_behind_a_frozen_watch_is_found_although_the_versions_have_caught_up() {
    let mut rig = Rig::start(|_| {}).await;
    rig.server.edit(|state| state.write("0"));
    rig.becomes_right_within(SECOND).await;
    rig.server.edit(State::freeze_watches);
    rig.pass(80 * SECOND).await;
    rig.server.edit(|state| {
        state.restore();
        // The same object gets the same version again, with other content.
        state.write("0");
    });
    rig.becomes_right_within(2 * SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn a_kind_that_only_lists_and_has_no_versions_is_polled_without_an_error() {
    let mut rig = Rig::start(|state| state.only_lists = true).await;
    for _ in 0..8 {
        rig.server.edit(|state| state.write("0"));
        rig.becomes_right_within(16 * SECOND).await;
        assert_eq!(rig.informer.store().state().problem, None);
    }
}
