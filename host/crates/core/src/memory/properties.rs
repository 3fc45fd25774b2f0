//! The ledger's promises, over random sequences of requests.

use std::collections::BTreeMap;

use davit_properties::check;
use proptest::prelude::*;

use super::{
    Marks,
    ledger::{Growth, Holder, Id, Ledger, Phase, User},
};

const LIMIT: u64 = 1024;

#[derive(Clone, Debug)]
enum Request {
    Admit {
        group: Id,
        expected: u64,
    },
    Grow {
        holder: usize,
        extra: u64,
    },
    SetPhase {
        holder: usize,
        phase: Phase,
    },
    Release {
        holder: usize,
    },
    ResizeCache {
        id: Id,
        bytes: u64,
        is_listing: bool,
    },
    GrowMailbox {
        extra: u64,
    },
    EmptyMailbox,
    SetOther {
        bytes: u64,
    },
}

fn requests() -> impl Strategy<Value = Request> {
    let (holder, phase) = (
        0..64_usize,
        prop_oneof![Just(Phase::Idle), Just(Phase::Busy)],
    );
    prop_oneof![
        4 => (0..6_u64, 0..99_u64).prop_map(|(group, expected)| Request::Admit { group, expected }),
        9 => (holder.clone(), 0..250_u64)
            .prop_map(|(holder, extra)| Request::Grow { holder, extra }),
        2 => (holder.clone(), phase)
            .prop_map(|(holder, phase)| Request::SetPhase { holder, phase }),
        2 => holder.prop_map(|holder| Request::Release { holder }),
        1 => (0..3_u64, 0..600_u64, any::<bool>())
            .prop_map(|(id, bytes, is_listing)| Request::ResizeCache { id, bytes, is_listing }),
        1 => (0..80_u64).prop_map(|extra| Request::GrowMailbox { extra }),
        1 => Just(Request::EmptyMailbox),
        1 => (0..100_u64).prop_map(|bytes| Request::SetOther { bytes }),
    ]
}

fn ids_in(ledger: &Ledger, phase: Phase) -> Vec<Id> {
    let holders = ledger.holders.iter();
    let holders = holders.filter(|(_, holder)| holder.phase == phase);
    holders.map(|(id, _)| *id).collect()
}

/// Checks the holders that one request stopped. `before` includes the growth that was asked for.
fn check_stops(ledger: &Ledger, mut before: BTreeMap<Id, Holder>, stops: &[Id]) {
    for id in stops {
        if before[id].phase == Phase::Busy {
            assert_eq!(ids_in(ledger, Phase::Idle), [0; 0], "idle ones go first");
            let mut users = BTreeMap::<&User, u64>::new();
            for holder in before.values().filter(|holder| holder.phase == Phase::Busy) {
                *users.entry(&holder.user).or_default() += holder.bytes;
            }
            assert_eq!(users.get(&before[id].user), users.values().max());
            let (wanted, room) = (users.values().sum::<u64>(), ledger.room());
            assert!(wanted > room - room / 8, "stopped without need");
        }
        before.remove(id);
    }
}

#[test]
fn nothing_grows_past_the_budget_and_the_right_holder_gives_way() {
    let marks = prop_oneof![
        Just(Marks::of_size(LIMIT)),
        Just(Marks::within_cgroup(LIMIT))
    ];
    let inputs = (marks, proptest::collection::vec(requests(), 0..120));
    check(300, inputs, |(marks, requests)| {
        let (mut ledger, mut mail) = (Ledger::new(marks), 0);
        for (new_id, request) in (0..).zip(requests) {
            let (mut before, totals) = (ledger.holders.clone(), ledger.totals());
            let ids: Vec<Id> = before.keys().copied().collect();
            let pick = |index: usize| ids.get(index % ids.len().max(1)).copied();
            let mut waiting = None;
            match request {
                Request::Admit { group, expected } => {
                    let user = User::Component((group / 2).to_string().into());
                    if !ledger.admit(new_id, &user, group, expected) {
                        let busy = ids_in(&ledger, Phase::Busy);
                        assert!(busy.iter().any(|id| before[id].group == group));
                        assert_eq!(ids_in(&ledger, Phase::Idle), [0; 0]);
                        let size = |id: &Id| before[id].bytes.max(before[id].expected);
                        let wanted = expected + busy.iter().map(size).sum::<u64>();
                        assert!(wanted >= ledger.room() / 2, "waits without need");
                    }
                }
                Request::Grow { holder, extra } => {
                    let Some(id) = pick(holder) else { continue };
                    before.get_mut(&id).unwrap().bytes += extra;
                    match ledger.grow(id, extra) {
                        Growth::Granted => assert!(ledger.totals().used() <= marks.limit),
                        Growth::Wait => waiting = Some((id, extra)),
                        Growth::GiveWay => assert_ne!(ledger.holders[&id].phase, Phase::Busy),
                        Growth::TooLarge => {
                            assert!(before[&id].bytes > ledger.room());
                            assert_eq!(ledger.take_stops(), [id], "nobody else pays");
                        }
                    }
                }
                Request::SetPhase { holder, phase } => {
                    let Some(id) = pick(holder) else { continue };
                    let may_stay = before[&id].phase != Phase::Stopping;
                    assert_eq!(ledger.set_phase(id, phase), may_stay);
                }
                Request::Release { holder } => pick(holder).into_iter().for_each(|id| {
                    ledger.release(id);
                }),
                Request::ResizeCache {
                    id,
                    bytes,
                    is_listing,
                } => {
                    if !ledger.resize_cache(id, bytes, is_listing) {
                        assert_eq!(ledger.totals(), totals);
                        assert!(ledger.fixed() + bytes > marks.limit - marks.reserve);
                    } else if ledger.totals().caches > totals.caches {
                        assert!(ledger.room() >= marks.reserve / 2, "calls can still run");
                    }
                }
                Request::GrowMailbox { extra } => {
                    mail += extra * u64::from(ledger.grow_mailbox(mail, extra));
                    assert!(mail <= marks.limit / 4);
                }
                Request::EmptyMailbox => ledger.shrink_mailbox(std::mem::take(&mut mail)),
                Request::SetOther { bytes } => ledger.set_other(bytes),
            }
            let stops = ledger.take_stops();
            check_stops(&ledger, before, &stops);
            if let Some((id, extra)) = waiting {
                for stopping in ids_in(&ledger, Phase::Stopping) {
                    ledger.release(stopping);
                }
                assert_eq!(ledger.grow(id, extra), Growth::Granted, "a wait ends");
            }
            let bytes_in = |phase| -> u64 {
                let ids = ids_in(&ledger, phase);
                ids.iter().map(|id| ledger.holders[id].bytes).sum()
            };
            let kept = bytes_in(Phase::Busy) + bytes_in(Phase::Idle);
            assert!(kept <= ledger.room());
            assert_eq!(ledger.totals().instances, kept + bytes_in(Phase::Stopping));
            assert_eq!(ledger.totals().mailboxes, mail);
        }
    });
}
