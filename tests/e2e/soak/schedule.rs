//! Which faults come in which order. A round has every kind once, so a short run meets them all.

use std::time::Duration;

use fastrand::Rng;

/// The components that are swapped, each named after its guest.
pub const SWAPPED: [&str; 5] = ["replicator", "webapp", "reloader", "rotator", "misbehave"];
/// Few, so that most swaps find their code compiled.
const GOOD_BUILDS: u8 = 3;

/// These come one at a time.
#[derive(Clone, Debug, PartialEq)]
pub enum Outage {
    /// SIGSTOP until its rival leads.
    FreezeLeader,
    /// SIGSTOP for less than a term.
    FreezeLeaderFor {
        ms: u64,
    },
    /// Only its Lease calls stall, until its rival leads.
    BlockLease,
    /// SIGKILL for the victim, once it leads.
    KillLeader,
    /// SIGKILL for the victim, whatever it does.
    KillVictim,
    /// Nobody reads the leader's log, until it has dropped lines and then synced an edit.
    UnreadLog,
    RestartApiServer,
    /// The last seconds of writes are lost, and versions go back.
    RestoreEtcd,
}

/// These come one at a time too, but during the outages.
#[derive(Clone, Debug, PartialEq)]
pub enum Disturbance {
    GoodSwap {
        component: &'static str,
        build: u8,
    },
    /// A file that cannot load, for a while.
    BrokenFile {
        component: &'static str,
        flaw: usize,
    },
    /// A replicator that panics, for a while.
    PanickingRevision,
    /// Replies to writes are held back, and then all open requests are cut.
    CutConnections,
}

/// Each fault follows a pause.
#[derive(Debug, PartialEq)]
pub struct Round {
    pub outages: Vec<(Duration, Outage)>,
    pub disturbances: Vec<(Duration, Disturbance)>,
}

impl Round {
    pub fn draw(rng: &mut Rng) -> Self {
        let outages = vec![
            Outage::FreezeLeader,
            Outage::FreezeLeaderFor {
                ms: rng.u64(200..2000),
            },
            Outage::BlockLease,
            Outage::KillLeader,
            Outage::KillVictim,
            Outage::UnreadLog,
            Outage::RestartApiServer,
            Outage::RestoreEtcd,
        ];
        let mut disturbances = vec![
            Disturbance::PanickingRevision,
            Disturbance::CutConnections,
            Disturbance::CutConnections,
        ];
        disturbances.push(Disturbance::BrokenFile {
            component: SWAPPED[rng.usize(..SWAPPED.len())],
            flaw: rng.usize(..1000),
        });
        disturbances.extend(SWAPPED.map(|component| Disturbance::GoodSwap {
            component,
            build: rng.u8(..GOOD_BUILDS),
        }));
        Self {
            outages: spread(rng, outages),
            disturbances: spread(rng, disturbances),
        }
    }
}

fn spread<T>(rng: &mut Rng, mut faults: Vec<T>) -> Vec<(Duration, T)> {
    rng.shuffle(&mut faults);
    faults
        .into_iter()
        .map(|fault| (Duration::from_millis(rng.u64(500..4000)), fault))
        .collect()
}

#[test]
fn a_seed_decides_the_schedule() {
    let draw = |seed| Round::draw(&mut Rng::with_seed(seed));
    assert_eq!(draw(1), draw(1));
    assert_ne!(draw(1), draw(2));
}
