//! The store, its subscribers and its indexes under any sequence of events and relists.

use std::{collections::BTreeMap, sync::Arc};

use davit_properties::{check, check_paused};
use futures::FutureExt;
use parking_lot::Mutex;
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::json;

use super::{
    fixtures::{never_syncing, object_with},
    mailbox::{Mail, Mailbox},
    *,
};
use crate::{BoxError, Key, test_support::pass};

/// One is the start of the other, which a range over keys must not confuse.
pub(crate) const NAMESPACES: [&str; 2] = ["n", "ns"];
pub(crate) const APPS: [&str; 3] = ["web", "db", "web.db"];

pub(crate) fn any_key() -> impl Strategy<Value = Key> {
    (select(&NAMESPACES[..]), select(&["a", "b", "c"][..]))
        .prop_map(|(namespace, name)| Key::new(namespace, name))
}

/// An object, as far as these tests tell objects apart.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct State {
    uid: String,
    version: u64,
    pub(crate) app: String,
}

pub(crate) type Contents = BTreeMap<Key, State>;

impl State {
    fn of(object: &Object) -> Self {
        let version = object.resource_version().parse().unwrap();
        Self {
            uid: object.uid().into(),
            version,
            app: object.label("app").unwrap().into(),
        }
    }

    fn object(&self, key: &Key) -> Object {
        let metadata =
            json!({"namespace": key.namespace(), "uid": self.uid, "labels": {"app": self.app}});
        object_with(key.name(), self.version, metadata)
    }
}

/// Also checks that they come in key order, each once.
pub(crate) fn contents(objects: &[Arc<Object>]) -> Contents {
    assert!(objects.is_sorted_by(|a, b| a.key() < b.key()));
    objects
        .iter()
        .map(|object| (object.key().clone(), State::of(object)))
        .collect()
}

#[derive(Clone, Debug)]
pub(crate) enum Edit {
    /// A different `life` gives the object a different UID.
    Put {
        key: Key,
        life: u8,
        app: &'static str,
    },
    /// The last state may bear another label than the one before it.
    Delete { key: Key, app: Option<&'static str> },
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    Watched(Edit),
    /// A list, after edits that the watch missed.
    Relist(Vec<Edit>),
    Bookmark,
    NotServed,
}

pub(crate) fn any_event() -> impl Strategy<Value = Event> {
    let edit = || {
        let life = prop_oneof![4 => Just(0), 1 => Just(1)];
        prop_oneof![
            3 => (any_key(), life, select(&APPS[..]))
                .prop_map(|(key, life, app)| Edit::Put { key, life, app }),
            1 => (any_key(), proptest::option::of(select(&APPS[..])))
                .prop_map(|(key, app)| Edit::Delete { key, app }),
        ]
    };
    prop_oneof![
        16 => edit().prop_map(Event::Watched),
        4 => vec(edit(), 0..5).prop_map(Event::Relist),
        1 => Just(Event::Bookmark),
        1 => Just(Event::NotServed),
    ]
}

/// What the API server holds, and so what a store that follows it should.
#[derive(Default)]
pub(crate) struct World {
    pub(crate) objects: Contents,
    version: u64,
}

impl World {
    /// Returns the object that a watch would bring.
    fn edit(&mut self, edit: &Edit) -> Object {
        self.version += 1;
        let state = |life: u8, app: &str| State {
            uid: format!("uid-{life}"),
            version: self.version,
            app: app.into(),
        };
        match edit {
            Edit::Put { key, life, app } => {
                self.objects.insert(key.clone(), state(*life, app));
                self.objects[key].object(key)
            }
            Edit::Delete { key, app } => {
                let last = self
                    .objects
                    .remove(key)
                    .unwrap_or_else(|| state(0, APPS[0]));
                State {
                    version: self.version,
                    app: app.map_or(last.app, String::from),
                    uid: last.uid,
                }
                .object(key)
            }
        }
    }

    /// Makes `event` happen, and tells `store` as an informer would.
    pub(crate) fn play(&mut self, event: &Event, store: &Store) {
        match event {
            // No watch is open before a list.
            Event::Watched(_) | Event::Bookmark if !store.state().synced => {
                self.play(&Event::Relist(Vec::new()), store);
                self.play(event, store);
            }
            Event::Watched(edit @ Edit::Put { .. }) => store.apply(self.edit(edit)),
            Event::Watched(edit) => store.remove(self.edit(edit)),
            Event::Relist(missed) => {
                missed.iter().for_each(|edit| drop(self.edit(edit)));
                let listed = self
                    .objects
                    .iter()
                    .rev()
                    .map(|(key, state)| store.share(state.object(key), None));
                store.replace(listed.collect(), &self.version.to_string());
            }
            Event::Bookmark => {
                self.version += 1;
                store.bookmark(&self.version.to_string());
            }
            Event::NotServed => {
                self.objects.clear();
                store.mark_not_served();
            }
        }
    }
}

/// The objects as a subscriber knows them from changes alone, each of which must follow from the
/// last.
#[derive(Default)]
struct Mirror {
    objects: Contents,
    deletions: BTreeMap<Key, usize>,
}

impl Mirror {
    fn hear(&mut self, change: &Change) {
        let (key, state) = (change.object().key().clone(), State::of(change.object()));
        match change {
            Change::Added(_) => assert_eq!(self.objects.insert(key, state), None),
            Change::Updated { old, new } => {
                assert_eq!(old.uid(), new.uid());
                assert_eq!(self.objects.insert(key, state), Some(State::of(old)));
            }
            Change::Deleted(_) => {
                assert_eq!(
                    self.objects
                        .remove(&key)
                        .map(|state| (state.uid, state.app)),
                    Some((state.uid, state.app))
                );
                *self.deletions.entry(key).or_default() += 1;
            }
        }
    }
}

#[derive(Default)]
struct Inbox(Mutex<Vec<(Change, bool)>>);

impl Handler for Inbox {
    fn changed(&self, change: &Change, routine: bool) {
        self.0.lock().push((change.clone(), routine));
    }
}

#[test]
fn the_store_holds_what_the_server_does_and_a_handler_hears_every_difference() {
    check(
        500,
        (vec(any_event(), 0..5), vec(any_event(), 0..30)),
        |(earlier, events)| {
            let (store, inbox) = (Arc::new(Store::default()), Arc::new(Inbox::default()));
            let (mut world, mut mirror) = (World::default(), Mirror::default());
            earlier
                .iter()
                .for_each(|event| world.play(event, &Store::default()));
            let _subscription = store.subscribe(inbox.clone());
            for (number, event) in [Event::Relist(Vec::new())]
                .iter()
                .chain(&events)
                .enumerate()
            {
                let before = world.objects.clone();
                world.play(event, &store);
                for (change, routine) in inbox.0.lock().drain(..) {
                    let key = change.object().key();
                    assert_eq!(
                        routine,
                        number == 0 || before.get(key) == world.objects.get(key),
                        "{change:?}"
                    );
                    mirror.hear(&change);
                }
                assert_eq!(mirror.objects, world.objects);
                assert_eq!(contents(&store.list(None)), world.objects);
                let by_namespace = NAMESPACES
                    .map(|namespace| store.list(Some(namespace)))
                    .concat();
                assert_eq!(contents(&by_namespace), world.objects);
                let served = !matches!(event, Event::NotServed);
                assert_eq!(
                    (
                        store.state().synced,
                        store.has_reached(world.version.max(1))
                    ),
                    (served, served && world.version > 0)
                );
                assert!(!store.has_reached(world.version + 1));
            }
        },
    );
}

#[test]
fn a_slow_subscriber_gets_the_oldest_old_and_the_newest_new_state_and_every_deletion() {
    let takes = prop_oneof![3 => Just(0), 1 => 1..4_usize];
    check(500, vec((any_event(), takes), 0..40), |mut steps| {
        let (store, inbox) = (Arc::new(Store::default()), Arc::new(Inbox::default()));
        let mailbox = Arc::new(Mailbox::default());
        let _subscriptions = [
            store.subscribe(inbox.clone()),
            store.subscribe(mailbox.clone()),
        ];
        let (mut world, mut quick, mut slow) =
            (World::default(), Mirror::default(), Mirror::default());
        steps.push((Event::Bookmark, usize::MAX));
        for (event, takes) in steps {
            world.play(&event, &store);
            inbox
                .0
                .lock()
                .drain(..)
                .for_each(|(change, _)| quick.hear(&change));
            for mail in std::iter::from_fn(|| mailbox.next().now_or_never()).take(takes) {
                let Mail::Change {
                    change, routine, ..
                } = mail
                else {
                    panic!("nothing asked for a replay")
                };
                assert!(
                    !mailbox.is_caught_up(),
                    "its reader has not dealt with this mail yet"
                );
                assert!(
                    !routine || change.is_repeat() || matches!(change, Change::Added(_)),
                    "a real change was marked as routine"
                );
                slow.hear(&change);
                let key = change.object().key();
                if !matches!(change, Change::Deleted(_))
                    && slow.deletions.get(key) == quick.deletions.get(key)
                {
                    assert_eq!(
                        slow.objects.get(key),
                        world.objects.get(key),
                        "a later update was not merged"
                    );
                }
            }
        }
        assert!(mailbox.is_caught_up());
        assert_eq!(
            (slow.objects, slow.deletions),
            (world.objects, quick.deletions)
        );
    });
}

/// Indexes by each part of the label `app` after this many ms, and fails on objects called `c`.
struct SlowIndexer(u64);

#[async_trait::async_trait]
impl Indexer for SlowIndexer {
    async fn values(&self, object: &Arc<Object>) -> Result<Vec<String>, BoxError> {
        pass(self.0).await;
        match object.key().name() {
            "c" => Err("no".into()),
            _ => Ok(State::of(object).app.split('.').map(String::from).collect()),
        }
    }
}

#[derive(Clone, Debug)]
enum IndexStep {
    Event(Event),
    /// The informer stops, and forgets its objects.
    Stop,
    Pass(u64),
    Look(Option<&'static str>),
}

#[test]
fn an_index_answers_as_a_search_of_the_store_would_however_far_it_lags() {
    let step = prop_oneof![
        10 => any_event().prop_map(IndexStep::Event),
        2 => Just(IndexStep::Stop),
        3 => (1..6_u64).prop_map(IndexStep::Pass),
        2 => proptest::option::of(select(&NAMESPACES[..])).prop_map(IndexStep::Look),
    ];
    check_paused(
        500,
        (vec(any_event(), 0..6), 0..4_u64, vec(step, 0..30)),
        async |(earlier, pace, steps)| {
            let (informer, mut world) = (never_syncing("things"), World::default());
            let store = informer.store();
            earlier.iter().for_each(|event| world.play(event, store));
            let cache = Cache::from(informer.clone()).with_index("app", SlowIndexer(pace));
            for step in steps.into_iter().chain([IndexStep::Look(None)]) {
                match step {
                    IndexStep::Event(event) => world.play(&event, store),
                    IndexStep::Stop => store.reset(),
                    IndexStep::Pass(time) => pass(time).await,
                    IndexStep::Look(namespace) => {
                        for value in ["web", "db"] {
                            let index = Some(("app".into(), value.into()));
                            let query = Query {
                                namespace: namespace.map(String::from),
                                index,
                                ..Query::default()
                            };
                            let mut expected = contents(&store.list(namespace));
                            expected.retain(|key, state| {
                                key.name() != "c" && state.app.contains(value)
                            });
                            assert_eq!(contents(&cache.list(&query).await.unwrap()), expected);
                        }
                    }
                }
            }
        },
    );
}
