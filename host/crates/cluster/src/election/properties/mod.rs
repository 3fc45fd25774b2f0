//! Whole electors, each with its real client, on a paused clock and a bad network.

mod server;

use std::{future::poll_fn, pin::pin};

use davit_core::{event::LogRecorder, task};
use davit_properties::check_paused;
use parking_lot::Mutex;
use proptest::{collection::vec, prelude::*, sample::select};
use tokio::sync::Notify;

use self::server::{CallPlan, Link, NetworkFault, Server};
use super::*;

const LONGEST_LEASE: Duration = Duration::from_secs(3);
const LONGEST_DELAY: Duration = Duration::from_secs(5);

fn any_delay() -> impl Strategy<Value = Duration> {
    prop_oneof![3 => 0..30_u64, 3 => 30..1200_u64, 1 => 1200..LONGEST_DELAY.as_millis() as u64]
        .prop_map(Duration::from_millis)
}

fn any_call_plan() -> impl Strategy<Value = CallPlan> {
    let fault = select(
        &[
            NetworkFault::RequestLost,
            NetworkFault::ReplyLost,
            NetworkFault::Busy,
            NetworkFault::TimedOut,
            NetworkFault::Reset,
        ][..],
    );
    (
        any_delay(),
        any_delay(),
        proptest::option::weighted(0.3, fault),
    )
        .prop_map(|(request_delay, reply_delay, fault)| CallPlan {
            request_delay,
            reply_delay,
            fault,
        })
}

/// Each candidate has its own, and the margin between its term and its claim can be 1 ms.
fn any_timings() -> impl Strategy<Value = ElectionOptions> {
    let timings = (
        2..=LONGEST_LEASE.as_secs(),
        prop_oneof![1..20_u64, 20..800_u64],
        25..80_u32,
    );
    timings.prop_map(|(lease, margin, percent)| {
        let lease_duration = Duration::from_secs(lease);
        let renew_deadline = lease_duration - Duration::from_millis(margin);
        let retry_period = renew_deadline * percent / 100;
        ElectionOptions {
            lease_duration,
            renew_deadline,
            retry_period,
            ..ElectionOptions::new("lock", "ns", "")
        }
    })
}

#[derive(Clone, Debug)]
enum Disruption {
    /// What the network does to the candidate's next calls.
    Network(Vec<CallPlan>),
    /// As by SIGSTOP and SIGCONT.
    Freeze(Duration),
    Restart {
        killed: bool,
        same_identity: bool,
    },
}

fn any_disruption() -> impl Strategy<Value = Disruption> {
    prop_oneof![
        4 => vec(any_call_plan(), 1..8).prop_map(Disruption::Network),
        2 => any_delay().prop_map(Disruption::Freeze),
        1 => any::<(bool, bool)>()
            .prop_map(|(killed, same_identity)| Disruption::Restart { killed, same_identity }),
    ]
}

/// One replica, which runs one process after another.
struct Candidate {
    options: ElectionOptions,
    link: Arc<Mutex<Link>>,
    process: Process,
}

struct Process {
    thaws: Arc<Mutex<Instant>>,
    stop: Arc<Notify>,
    task: task::Task,
}

impl Process {
    fn start(server: &Arc<Server>, options: &ElectionOptions, link: &Arc<Mutex<Link>>) -> Self {
        let (client, gate) = (server.client(link.clone()), Gate::closed());
        server
            .gates
            .lock()
            .push((options.identity.clone(), gate.clone()));
        let elector = Elector::new(
            client,
            options.clone(),
            gate,
            Arc::new(LogRecorder),
            &Metrics::default(),
        )
        .unwrap();
        let (thaws, stop) = (
            Arc::new(Mutex::new(Instant::now())),
            Arc::new(Notify::new()),
        );
        let (server, frozen_until, stopped) = (server.clone(), thaws.clone(), stop.clone());
        let task = task::spawn(async move {
            let (mut run, mut thaw) = (
                pin!(elector.run(stopped.notified())),
                pin!(sleep(Duration::ZERO)),
            );
            poll_fn(|cx| {
                if Instant::now() < *frozen_until.lock() {
                    thaw.as_mut().reset(*frozen_until.lock());
                    std::task::ready!(thaw.as_mut().poll(cx));
                }
                // A gate opens only during a poll, so a check after each poll misses nothing.
                let progress = run.as_mut().poll(cx);
                server.leaders();
                progress
            })
            .await;
        });
        Self { thaws, stop, task }
    }
}

impl Candidate {
    fn start(
        server: &Arc<Server>,
        number: usize,
        (options, link): (ElectionOptions, Link),
    ) -> Self {
        let (options, link) = (
            ElectionOptions {
                identity: number.to_string(),
                ..options
            },
            Arc::new(Mutex::new(link)),
        );
        Self {
            process: Process::start(server, &options, &link),
            options,
            link,
        }
    }

    async fn suffer(&mut self, disruption: Disruption, server: &Arc<Server>) {
        match disruption {
            Disruption::Network(call_plans) => self.link.lock().call_plans = call_plans.into(),
            Disruption::Freeze(time) => *self.process.thaws.lock() = task::after(time),
            Disruption::Restart {
                killed,
                same_identity,
            } => {
                if killed {
                    self.process.task.abort();
                } else {
                    self.process.stop.notify_one();
                }
                assert!(
                    !(&mut self.process.task)
                        .await
                        .is_err_and(|error| error.is_panic())
                );
                self.options
                    .identity
                    .extend((!same_identity).then_some('+'));
                self.process = Process::start(server, &self.options, &self.link);
            }
        }
    }
}

#[test]
fn only_the_holder_ever_has_an_open_gate_and_one_leads_once_the_trouble_is_over() {
    let candidates = vec(
        (any_timings(), any::<bool>(), vec(any_call_plan(), 0..4)),
        2..4,
    );
    let disruptions = vec(
        (any_delay(), any::<prop::sample::Index>(), any_disruption()),
        0..16,
    );
    check_paused(
        200,
        (candidates, disruptions),
        async |(candidates, disruptions)| {
            let server = Arc::new(Server::default());
            let setups = candidates
                .into_iter()
                .map(|(options, may_watch, call_plans)| {
                    (
                        options,
                        Link {
                            call_plans: call_plans.into(),
                            may_watch,
                        },
                    )
                });
            let mut candidates: Vec<_> = setups
                .enumerate()
                .map(|(number, settings)| Candidate::start(&server, number, settings))
                .collect();
            for (pause, victim, disruption) in disruptions {
                sleep(pause).await;
                victim
                    .get_mut(&mut candidates)
                    .suffer(disruption, &server)
                    .await;
            }
            sleep(LONGEST_LEASE).await;

            // Long enough for calls in flight to arrive, for the last claim to be seen and to
            // expire, and for one more poll.
            candidates
                .iter()
                .for_each(|candidate| candidate.link.lock().call_plans.clear());
            sleep(LONGEST_DELAY + 3 * LONGEST_LEASE).await;
            assert_eq!(*server.violations.lock(), [""; 0]);
            let leader = server.leaders().pop().expect("nobody leads");
            let term = server
                .gates
                .lock()
                .iter()
                .find_map(|(_, gate)| gate.term())
                .unwrap();
            sleep(LONGEST_LEASE).await;
            assert!(term.is_current(), "the term of {leader} ended for no cause");

            let leader = candidates
                .iter_mut()
                .find(|candidate| candidate.options.identity == leader)
                .unwrap();
            leader.process.stop.notify_one();
            (&mut leader.process.task).await.unwrap();
            assert_ne!(
                server.holder(),
                leader.options.identity,
                "a clean stop releases the Lease"
            );
            sleep(LONGEST_LEASE).await;
            assert_eq!(
                (server.leaders().len(), &**server.violations.lock()),
                (1, &[][..])
            );
        },
    );
}
