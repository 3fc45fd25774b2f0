use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures::FutureExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    fixtures::*,
    mailbox::{CAPACITY, Mail, Mailbox},
    *,
};
use crate::{
    BoxError,
    guest::imports::ApiError,
    test_support::{Log, pass, settle},
};

fn parsed(json: &str, keep_managed_fields: bool) -> String {
    let object = Object::parse(json.as_bytes(), &config_maps(), keep_managed_fields).unwrap();
    String::from_utf8(object.json().into()).unwrap()
}

#[test]
fn managed_fields_are_cut_wherever_they_stand() {
    let whole = |metadata: &str| {
        format!(
            r#"{{"apiVersion":"v1","kind":"K","metadata":{{{metadata}}},"data":{{"managedFields":"stays"}}}}"#
        )
    };
    for (before, after) in [
        (r#"@,"name":"a""#, r#""name":"a""#),
        (r#""name":"a",@,"uid":"u""#, r#""name":"a","uid":"u""#),
        (r#""name":"a",@"#, r#""name":"a""#),
        ("@", ""),
    ] {
        let before = whole(&before.replace('@', r#""managedFields":[{"f":"],\"}"}]"#));
        assert_eq!(parsed(&before, false), whole(after));
        assert_eq!(parsed(&before, true), before);

        let tree = |json: &str| serde_json::from_str::<Value>(json).unwrap();
        let spaced = format!(" \n{:#}\n", tree(&before))
            .replace("\": ", "\" : ")
            .replace(",\n", " ,\n");
        assert_eq!(tree(&parsed(&spaced, false)), tree(&whole(after)));
    }
}

#[test]
fn an_object_gains_only_the_type_fields_that_it_lacks() {
    for (given, expected) in [
        (
            r#"{"metadata":{}}"#,
            r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":{}}"#,
        ),
        (
            r#"{"apiVersion":"v1","metadata":{}}"#,
            r#"{"kind":"ConfigMap","apiVersion":"v1","metadata":{}}"#,
        ),
        (
            r#"{"kind":"K","metadata":{}}"#,
            r#"{"apiVersion":"v1","kind":"K","metadata":{}}"#,
        ),
    ] {
        assert_eq!(parsed(given, false), expected);
    }
}

#[test]
fn what_is_not_an_object_is_an_error() {
    for json in [
        "",
        "null",
        "{}",
        r#"["v1","K",{}]"#,
        r#"{"metadata":{"name":1}}"#,
        r#"{"metadata":{}"#,
    ] {
        assert!(
            Object::parse(json.as_bytes(), &config_maps(), false).is_err(),
            "{json}"
        );
    }
}

#[test]
fn metadata_is_read_and_a_misfit_is_named() {
    let owners = json!([
        {"apiVersion": "v1", "kind": "Pod", "name": "other"},
        {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "controller": true},
    ]);
    let object = object_with("a", 7, json!({"generation": 3, "ownerReferences": owners}));
    assert_eq!(
        (object.key(), object.uid(), object.resource_version()),
        (&key("a"), "uid-a", "7")
    );
    assert_eq!(object.generation(), Some(3));
    assert_eq!(
        object.owner(),
        Some(&Owner {
            group: "apps".into(),
            kind: "Deployment".into(),
            name: "web".into()
        })
    );
    let error = object
        .decode::<std::collections::HashMap<String, String>>()
        .unwrap_err();
    assert!(
        error.to_string().starts_with("metadata: invalid type"),
        "{error}"
    );
}

#[test]
fn label_selectors_select_as_the_api_server_does() {
    let object = object_with(
        "a",
        1,
        json!({"labels": {"app": "web", "x.io/n": "5", "empty": ""}}),
    );
    let matches = |text: &str| {
        let selector: LabelSelector = text.parse().unwrap();
        assert_eq!(selector.to_string().parse(), Ok(selector.clone()));
        selector.matches(&object)
    };
    for text in [
        "",
        "app",
        "!b",
        "app == web",
        "b!=c",
        "empty=",
        "app in (db, web),x.io/n>4",
        "b notin (c)",
        "x.io/n<6",
    ] {
        assert!(matches(text), "{text}");
    }
    for text in [
        "b",
        "!app",
        "b=",
        "app!=web",
        "app in (db)",
        "app notin (db,web)",
        "app,b",
        "x.io/n>5",
        "app<1",
    ] {
        assert!(!matches(text), "{text}");
    }
    assert_eq!(
        "a=1,b in (2,3)".parse::<LabelSelector>(),
        "b in (3, 2), a==1".parse()
    );
}

#[test]
fn malformed_selectors_are_refused() {
    let long = "a,".repeat(3000) + "a";
    for text in [
        ",", "a,", "=b", "!", "!a=b", "a in b", "a in (b", "a b", "a=b&c", "a>x", "é=1", "a/b/c",
        &long,
    ] {
        assert!(text.parse::<LabelSelector>().is_err(), "{text}");
    }
    for text in ["a", "=b", "a=b=c", r"a=b\", r"a=\b", "a&b=c"] {
        assert!(text.parse::<FieldSelector>().is_err(), "{text}");
    }
}

#[test]
fn field_selectors_compare_fields_and_keep_their_escapes() {
    let object = object_with("a,b=c", 1, json!({"generation": 2}));
    for (text, expected) in [
        (r"metadata.name=a\,b\=c", true),
        ("metadata.namespace==ns,metadata.generation=2", true),
        ("spec.nodeName=", true),
        ("metadata.namespace!=ns", false),
        ("metadata.name.deeper=a", false),
    ] {
        let selector: FieldSelector = text.parse().unwrap();
        assert_eq!(selector.matches(&object), expected, "{text}");
        assert_eq!(selector.to_string().parse(), Ok(selector));
    }
}

fn show(change: &Change) -> String {
    let state = |object: &Object| format!("{}{}", object.key().name(), object.resource_version());
    match change {
        Change::Added(object) => format!("+{}", state(object)),
        Change::Updated { old, new } => format!("{}>{}", state(old), state(new)),
        Change::Deleted(object) => format!("-{}", state(object)),
    }
}

/// Routine changes are in brackets.
#[derive(Default)]
struct Heard(Mutex<Vec<String>>);

impl Handler for Heard {
    fn changed(&self, change: &Change, routine: bool) {
        self.0.lock().push(if routine {
            format!("({})", show(change))
        } else {
            show(change)
        });
    }
}

fn list<const N: usize>(objects: [Object; N]) -> Vec<Arc<Object>> {
    objects.map(Arc::new).into()
}

#[test]
fn a_relist_reports_what_changed_vanished_or_was_replaced() {
    let (store, heard) = (Arc::new(Store::default()), Arc::new(Heard::default()));
    let subscription = store.subscribe(heard.clone());
    store.replace(list(["a", "b", "c", "d"].map(|name| object(name, 1))), "1");
    assert_eq!(
        std::mem::take(&mut *heard.0.lock()).join(" "),
        "(+a1) (+b1) (+c1) (+d1)"
    );
    assert!(Arc::ptr_eq(
        &store.share(object("a", 1), None),
        &store.get(&key("a")).unwrap()
    ));

    store.replace(
        list([
            object("a", 1),
            object("b", 2),
            object_with("d", 3, json!({"uid": "new"})),
        ]),
        "3",
    );
    drop(subscription);
    store.apply(object("e", 4));
    assert_eq!(heard.0.lock().join(" "), "(a1>a1) b1>b2 -d1 +d3 -c1");
}

#[test]
fn a_kind_that_is_no_longer_served_loses_its_objects() {
    let (store, heard) = (Arc::new(Store::default()), Arc::new(Heard::default()));
    store.replace(list([object("a", 1)]), "1");
    let _subscription = store.subscribe(heard.clone());
    store.mark_not_served();
    assert_eq!(heard.0.lock().join(" "), "-a1");
    assert_eq!(
        store.state(),
        SyncState {
            forbidden: false,
            incomplete: false,
            synced: false,
            problem: Some(Problem::NotServed)
        }
    );
}

#[tokio::test(start_paused = true)]
async fn an_informer_runs_once_for_all_its_users_and_can_start_again() {
    let lists = Arc::new(AtomicUsize::new(0));
    let counted = lists.clone();
    let informer = Informer::new(
        Target::new(config_maps()),
        tokio::runtime::Handle::current(),
        move |store| {
            counted.fetch_add(1, SeqCst);
            async move { store.replace(list([object("a", 1)]), "1") }
        },
    );
    let state = || {
        (
            informer.is_running(),
            informer.store().state().synced,
            informer.store().list(None).len(),
        )
    };
    let (first, second) = (informer.start(), informer.start());
    drop(first);
    settle().await;
    assert_eq!((state(), lists.load(SeqCst)), ((true, true, 1), 1));

    drop(second);
    let third = informer.start();
    assert_eq!(state(), (true, false, 0));
    settle().await;
    assert_eq!((state(), lists.load(SeqCst)), ((true, true, 1), 2));
    drop(third);
    settle().await;
    assert_eq!(state(), (false, false, 0));
}

#[tokio::test(start_paused = true)]
async fn a_feed_that_is_slow_to_stop_does_not_empty_a_store_that_has_synced_since() {
    let informer = never_syncing("things");
    let first = informer.start();
    settle().await;
    drop(first);
    let _second = informer.start();
    informer.store().replace(list([object("a", 1)]), "1");
    settle().await;
    assert!(informer.store().get(&key("a")).is_some());
}

#[tokio::test(start_paused = true)]
async fn a_feed_that_panics_leaves_its_objects_and_says_so() {
    let informer = Informer::new(
        Target::new(config_maps()),
        tokio::runtime::Handle::current(),
        |store| async move {
            store.replace(list([object("a", 1)]), "1");
            panic!("boom");
        },
    );
    let _started = informer.start();
    settle().await;
    assert!(informer.store().get(&key("a")).is_some());
    assert_eq!(
        informer.store().state().problem,
        Some(Problem::Failing("the informer panicked: boom".into()))
    );
}

fn drain(mailbox: &Mailbox) -> String {
    let mail = std::iter::from_fn(|| mailbox.next().now_or_never()).map(|mail| match mail {
        Mail::Change { change, .. } => show(&change),
        Mail::Replay { as_updates } => if as_updates { "resync" } else { "replay" }.into(),
        Mail::Overflow => "overflow".into(),
    });
    mail.collect::<Vec<_>>().join(" ")
}

#[test]
fn mail_keeps_the_oldest_old_and_the_newest_new_and_deletions_apart() {
    let (store, mailbox) = (Arc::new(Store::default()), Arc::new(Mailbox::default()));
    store.apply(object("a", 1));
    let _subscription = store.subscribe(mailbox.clone());
    for (name, version) in [("a", 2), ("b", 3), ("a", 4), ("b", 5)] {
        store.apply(object(name, version));
    }
    store.remove(object("a", 6));
    store.apply(object("a", 7));
    assert!(!mailbox.is_caught_up());
    assert_eq!(drain(&mailbox), "a1>a4 +b5 -a6 +a7");
    assert!(mailbox.is_caught_up());
    store.apply(object("b", 8));
    assert_eq!(drain(&mailbox), "b5>b8");
}

#[test]
fn replays_merge_only_with_their_own_kind() {
    let mailbox = Mailbox::default();
    [true, false, true, false]
        .into_iter()
        .for_each(|as_updates| mailbox.request_replay(as_updates));
    assert_eq!(drain(&mailbox), "resync replay");
}

#[test]
fn a_full_mailbox_overflows_and_goes_on_working() {
    let (mailbox, deletion) = (
        Mailbox::default(),
        Change::Deleted(Arc::new(object("a", 1))),
    );
    (0..CAPACITY).for_each(|_| mailbox.changed(&deletion, false));
    mailbox.request_replay(false);
    assert_eq!(drain(&mailbox), "overflow");
    mailbox.request_replay(false);
    mailbox.changed(&deletion, false);
    assert_eq!(drain(&mailbox), "replay -a1");
}

async fn names(cache: &Cache, query: Query) -> String {
    cache
        .list(&query)
        .await
        .unwrap()
        .iter()
        .map(|object| object.key().name())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_cache_lists_its_informers_in_key_order_by_namespace_and_label() {
    let elsewhere = object_with("z", 1, json!({"namespace": "first"}));
    let informers = vec![
        informer(vec![labelled("b", 1, "web"), object("a", 1)]),
        informer(vec![elsewhere]),
    ];
    let _started: Vec<_> = informers.iter().map(|informer| informer.start()).collect();
    let cache = Cache::new("c", informers);
    cache.synced().await;
    assert_eq!(names(&cache, Query::default()).await, "zab");
    assert_eq!(
        names(
            &cache,
            Query {
                namespace: Some("first".into()),
                ..Query::default()
            }
        )
        .await,
        "z"
    );
    assert_eq!(
        names(
            &cache,
            Query {
                labels: "app".parse().unwrap(),
                ..Query::default()
            }
        )
        .await,
        "b"
    );
    assert_eq!(
        cache.list(&with_app("web")).await.unwrap_err().reason,
        ApiError::INVALID_ARGUMENT
    );
}

#[tokio::test(start_paused = true)]
async fn only_an_optional_cache_answers_for_a_kind_that_is_not_served() {
    let cache = Cache::from(never_syncing("things"));
    assert!(!cache.clone().optional().is_synced());
    cache.informers()[0].store().mark_not_served();
    assert!(!cache.is_synced());
    assert!(cache.optional().is_synced());
}

#[tokio::test(start_paused = true)]
async fn an_index_catches_up_before_it_answers() {
    struct Slow;
    #[async_trait::async_trait]
    impl Indexer for Slow {
        async fn values(&self, object: &Arc<Object>) -> Result<Vec<String>, BoxError> {
            pass(1000).await;
            by_app(object)
        }
    }
    let informer = never_syncing("things");
    let store = informer.store();
    store.replace(
        list([
            labelled("a", 1, "web"),
            labelled("b", 1, "web"),
            labelled("c", 1, "web"),
        ]),
        "1",
    );
    let cache = Cache::from(informer.clone()).with_index("app", Slow);
    assert_eq!(names(&cache, with_app("web")).await, "abc");
    store.apply(labelled("a", 2, "db"));
    store.remove(labelled("b", 3, "web"));
    assert_eq!(names(&cache, with_app("web")).await, "c");
    assert_eq!(names(&cache, with_app("db")).await, "a");

    let live = cache
        .select(
            &with_app("db"),
            list([labelled("x", 4, "db"), labelled("y", 4, "web")]),
        )
        .await
        .unwrap();
    assert_eq!(
        Vec::from_iter(live.iter().map(|object| object.key().name())),
        ["x"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_object_that_fails_the_indexer_is_left_out_and_reported_once() {
    let log = Log::default();
    let _logger = tracing::dispatcher::set_default(&log.dispatch());
    let informer = informer(
        ["fails", "good", "panics"]
            .map(|name| labelled(name, 1, "web"))
            .into(),
    );
    let cache = Cache::from(informer.clone()).with_index("app", |object: &Object| {
        match object.key().name() {
            "fails" => Err("no".into()),
            "panics" => panic!("boom"),
            _ => by_app(object),
        }
    });
    let _started = informer.start();
    cache.synced().await;
    assert_eq!(names(&cache, with_app("web")).await, "good");
    assert_eq!(
        (
            log.count("ERROR", "ns/fails"),
            log.count("ERROR", "ns/panics")
        ),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn an_index_forgets_what_vanished_while_its_informer_was_stopped() {
    let informer = informer(vec![labelled("a", 1, "web")]);
    let cache = Cache::from(informer.clone()).with_index("app", by_app);
    let started = informer.start();
    cache.synced().await;
    informer.store().apply(labelled("b", 2, "web"));
    assert_eq!(names(&cache, with_app("web")).await, "ab");
    drop(started);
    let _started = informer.start();
    cache.synced().await;
    assert_eq!(names(&cache, with_app("web")).await, "a");
}

#[test]
fn objects_with_the_same_version_or_none_are_compared_by_content() {
    let parse = |json: &str| Object::parse(json.as_bytes(), &config_maps(), false).unwrap();
    for metadata in [
        r#"{"name":"a"}"#,
        r#"{"name":"a","uid":"u","resourceVersion":"7"}"#,
    ] {
        let listed = |cpu: u32| parse(&format!(r#"{{"metadata":{metadata},"cpu":{cpu}}}"#));
        let watched =
            format!(r#"{{"kind":"ConfigMap","apiVersion":"v1","metadata":{metadata},"cpu":1}}"#);
        let store = Store::default();
        store.apply(parse(&watched));
        let old = store.list(None).remove(0);
        assert!(Arc::ptr_eq(&old, &store.share(listed(1), None)));
        let new = store.share(listed(2), None);
        assert_eq!(new.decode::<Value>().unwrap()["cpu"], 2);
        assert!(!Change::Updated { old, new }.is_repeat());
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_indexer_call_is_retried_with_backoff_while_its_object_stays() {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let (informer, seen) = (never_syncing("things"), calls.clone());
    let cache = Cache::from(informer.clone()).with_index("app", move |object: &Object| {
        let (name, mut seen) = (object.key().name().to_owned(), seen.lock());
        let is_retry = seen.contains(&name);
        seen.push(name.clone());
        match name == "once" && is_retry {
            true => by_app(object),
            false => Err("too slow".into()),
        }
    });
    let count = |name: &str| calls.lock().iter().filter(|call| *call == name).count();
    let objects = ["always", "deleted", "once"].map(|name| labelled(name, 1, "web"));
    informer.store().replace(list(objects), "1");
    assert_eq!(names(&cache, with_app("web")).await, "");
    informer.store().remove(labelled("deleted", 2, "web"));

    pass(2000).await;
    assert_eq!(names(&cache, with_app("web")).await, "once");
    pass(600_000).await;
    assert_eq!(["always", "deleted", "once"].map(count), [10, 1, 2]);
}
