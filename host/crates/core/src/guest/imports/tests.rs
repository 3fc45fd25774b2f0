use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use serde_json::json;

use super::*;
use crate::{
    ResourceType,
    cache::{
        Query,
        fixtures::{config_maps, key},
    },
    controller::{Action, Controller, ControllerSpec, SyncContext, testing::sync_once},
    event::{Event, ObjectReference},
    guest::{declaration::Declaration, grants::Grants},
    metrics::Metrics,
    test_support::metric,
};

/// `path` is `namespace|name|subresource`; parts that are left out are empty.
fn request(resource: ResourceType, path: &str, operation: Operation) -> Result<Request, ApiError> {
    let mut parts = path.split('|');
    let mut part = || parts.next().unwrap_or_default().to_owned();
    let applies = matches!(operation, Operation::Patch(PatchType::Apply, _));
    let options = Vec::from_iter(applies.then(|| ("fieldManager".into(), "me".into())));
    Request::new(resource, part(), part(), part(), operation, options)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, ApiError>, reason: &str, text: &str) {
    let error = result.unwrap_err();
    assert!(
        error.reason == reason && error.message.contains(text),
        "{error}"
    );
}

#[track_caller]
fn assert_invalid(result: Result<Request, ApiError>, text: &str) {
    assert_refused(result, ApiError::INVALID_ARGUMENT, text);
}

#[test]
fn a_name_is_freer_than_a_namespace_or_a_subresource() {
    for odd in ["a?watch=1", "a#b", "é b", &"a".repeat(254)] {
        let get = |path: &str| request(config_maps(), &path.replace('@', odd), Operation::Get);
        assert!(get("ns|@").is_ok(), "{odd}");
        assert_invalid(get("@|a"), "namespace");
        assert_invalid(get("ns|a|@"), "subresource");
    }
}

#[test]
fn no_part_of_a_call_stands_for_more_than_one_segment() {
    for bad in [
        "a/b",
        "..",
        ".",
        "../secrets/a",
        "a%2Fb",
        "a\n",
        &"a".repeat(1025),
    ] {
        for (part, path) in [
            ("name", "ns|@"),
            ("namespace", "@|a"),
            ("subresource", "ns|a|@"),
        ] {
            assert_invalid(
                request(config_maps(), &path.replace('@', bad), Operation::Get),
                part,
            );
        }
        let resources = [
            ResourceType {
                group: bad.into(),
                ..config_maps()
            },
            ResourceType {
                version: bad.into(),
                ..config_maps()
            },
            ResourceType {
                plural: bad.into(),
                ..config_maps()
            },
        ];
        resources.into_iter().for_each(|resource| {
            assert_invalid(request(resource, "ns|a", Operation::Get), "must be")
        });
    }
    assert_eq!(
        request(config_maps(), "ns|system:node|status", Operation::Get)
            .unwrap()
            .name(),
        "system:node"
    );
}

#[test]
fn a_call_on_one_object_cannot_reach_a_collection() {
    assert_invalid(request(config_maps(), "ns", Operation::Delete), "name");
    assert_invalid(
        request(config_maps(), "", Operation::DeleteCollection),
        "need a namespace",
    );
    assert_invalid(
        request(config_maps(), "ns|a", Operation::List),
        "on a collection",
    );
    for api_version in ["v1", "apps/v1"] {
        let kind = |plural| ResourceType::cluster_scoped(api_version, "Any", plural);
        assert_invalid(
            request(kind("namespaces"), "|other|deployments", Operation::Get),
            "only the subresources",
        );
        assert_invalid(
            request(kind("watch"), "|deployments", Operation::Get),
            "reserved",
        );
        assert_invalid(
            request(kind("nodes"), "ns|a", Operation::Get),
            "cluster-scoped",
        );
    }
}

#[test]
fn a_body_cannot_name_another_object() {
    let update =
        |path, body: &'static str| request(config_maps(), path, Operation::Update(body.into()));
    for (body, text) in [
        (r#"{"kind":"Secret"}"#, "kind"),
        (r#"{"apiVersion":"apps/v1"}"#, "apiVersion"),
        (r#"{"metadata":{"namespace":"other"}}"#, "namespace"),
        (r#"{"metadata":{"name":"b"}}"#, "name"),
        (r#"{"metadata":{"name":"a","name":"b"}}"#, "duplicate"),
        ("[]", "not a JSON object"),
        ("kind: Secret", "not a JSON object"),
    ] {
        assert_invalid(update("ns|a", body), text);
    }
    assert!(
        update(
            "ns|a",
            r#" {"kind":"ConfigMap","metadata":{"namespace":"ns","name":"a"}}"#
        )
        .is_ok()
    );
    assert!(update("ns|a|scale", r#"{"kind":"Scale"}"#).is_ok());
}

#[test]
fn unknown_options_and_oversized_arguments_are_errors() {
    let with = |operation, options: &[(&str, &str)]| {
        let options = options
            .iter()
            .map(|&(name, value)| (name.into(), value.into()))
            .collect();
        Request::new(
            config_maps(),
            "ns".into(),
            "a".into(),
            String::new(),
            operation,
            options,
        )
    };
    assert_invalid(
        with(Operation::Get, &[("watch", "1")]),
        "this call takes resourceVersion",
    );
    assert_invalid(
        with(Operation::Delete, &[("uid", "a"), ("uid", "b")]),
        "twice",
    );
    assert_invalid(
        with(Operation::Delete, &[("gracePeriodSeconds", "-1")]),
        "not a number",
    );
    assert_invalid(
        with(Operation::Patch(PatchType::Apply, "{}".into()), &[]),
        "fieldManager",
    );
    assert_refused(
        with(Operation::Delete, &[("uid", &"a".repeat(20_000))]),
        ApiError::LIMIT_EXCEEDED,
        "uid",
    );
    let patch = |bytes| {
        with(
            Operation::Patch(PatchType::Json, vec![b' '; bytes].into()),
            &[],
        )
    };
    assert!(patch(MAX_BODY_BYTES).is_ok());
    assert_refused(patch(MAX_BODY_BYTES + 1), ApiError::LIMIT_EXCEEDED, "body");
}

#[test]
fn an_error_keeps_the_servers_status_and_knows_when_a_write_is_in_doubt() {
    let status = Bytes::from(r#"{"reason":"Conflict","message":"changed"}"#);
    let conflict = ApiError::from_response(409, status.clone());
    assert_eq!(
        (conflict.to_string(), conflict.status.clone()),
        ("changed (Conflict)".into(), Some(status))
    );
    let gateway = ApiError::from_response(502, "bad gateway\n".into());
    assert_eq!(gateway.to_string(), "HTTP 502: bad gateway (Unknown)");
    let errors = [
        conflict,
        ApiError::invalid(""),
        gateway,
        ApiError::host(ApiError::UNREACHABLE, ""),
    ];
    assert_eq!(
        errors.map(|error| error.outcome_is_unknown()),
        [false, false, true, true]
    );
}

/// Lets every call succeed, so that any error is a refusal.
struct Open;

impl Imports for Open {
    fn call(&self, _: &Invocation, _: Call) -> Result<Reply, ApiError> {
        Ok(Reply::Done)
    }

    fn call_async<'a>(&'a self, _: &'a Invocation, _: AsyncCall) -> PendingReply<'a> {
        async { Ok(Reply::Done) }.boxed()
    }
}

fn granted(export: Export, metrics: &Metrics) -> Invocation {
    let maps =
        json!({"version": "v1", "kind": "ConfigMap", "plural": "configmaps", "namespaced": true});
    let declaration = json!({
        "controllers": [{"name": "c", "watches": [{"name": "maps", "resource": maps}]}],
        "hosts": ["api.example", "*.cdn.example", "db.example:8443"],
        "permissions": [
            {"resource": "configmaps", "verbs": ["get", "list", "patch"]},
            {"resource": "secrets", "verbs": ["get", "list", "create"],
             "names": ["a"], "namespaces": ["ns"]},
        ],
    });
    let declaration = Declaration::parse(declaration.to_string().as_bytes()).unwrap();
    let grants = Grants::admit(&declaration, &["ns".into(), "second".into()], None).unwrap();
    let imports = Granted::new(
        Open,
        Arc::new(grants),
        &declaration.controllers[0].watches,
        "guest",
        metrics,
    );
    let deadline = crate::task::after(Duration::from_secs(60));
    Invocation::new(Arc::new(imports), "c".into(), export, deadline)
}

#[tokio::test]
async fn a_call_needs_its_verb_resource_name_and_namespace_granted() {
    use Operation::{Create, Delete, Get, List, Patch};
    let metrics = Metrics::default();
    let invocation = granted(Export::Filter, &metrics);
    let (maps, secrets) = (config_maps, || {
        ResourceType::namespaced("v1", "Secret", "secrets")
    });
    let calls = [
        (maps(), "second|b", Get, ""),
        (maps(), "ns|a", Patch(PatchType::Merge, "{}".into()), ""),
        (
            secrets(),
            "ns",
            Create(r#"{"metadata":{"name":"a"}}"#.into()),
            "",
        ),
        (maps(), "ns|a", Delete, r#""verbs":["delete"]"#),
        (
            maps(),
            "ns|a",
            Patch(PatchType::Apply, "{}".into()),
            "may not create",
        ),
        (maps(), "ns|a|status", Get, r#""subresource":"status""#),
        (
            maps(),
            "other|a",
            Get,
            "outside the component's `namespaces`",
        ),
        (maps(), "", List, "all namespaces"),
        (
            ResourceType {
                group: "x.example".into(),
                ..maps()
            },
            "ns|a",
            Get,
            "may not get",
        ),
        (secrets(), "ns|b", Get, "may not get"),
        (secrets(), "second|a", Get, "may not get"),
        (secrets(), "ns", List, "may not list"),
        (
            secrets(),
            "ns",
            Create(r#"{"metadata":{"generateName":"a"}}"#.into()),
            "may not create",
        ),
    ];
    for (resource, path, operation, refusal) in calls {
        let result = invocation
            .call_async::<()>(AsyncCall::Api(request(resource, path, operation).unwrap()))
            .await;
        match refusal {
            "" => result.unwrap(),
            _ => assert_refused(result, ApiError::NOT_GRANTED, refusal),
        }
    }
    assert_eq!(metric(&metrics, "davit_grant_refusals_total"), 10.0);
}

#[tokio::test]
async fn only_declared_watches_can_be_read() {
    let invocation = granted(Export::Filter, &Metrics::default());
    let get = |watch: &str| {
        invocation.call_async::<()>(AsyncCall::CacheGet {
            watch: watch.into(),
            key: key("a"),
            subscribe: true,
        })
    };
    assert_eq!(get("maps").await, Ok(()));
    assert_refused(get("secrets").await, ApiError::NOT_GRANTED, "are [maps]");
    let list = AsyncCall::CacheList {
        watch: "secrets".into(),
        query: Query::default(),
        subscribe: true,
    };
    assert_refused(
        invocation.call_async::<()>(list).await,
        ApiError::NOT_GRANTED,
        "secrets",
    );
}

#[tokio::test]
async fn setup_and_indexers_read_the_clock_but_reach_nothing_outside() {
    for export in [Export::Setup, Export::Indexer] {
        let invocation = granted(export, &Metrics::default());
        assert_eq!(invocation.call(Call::Now(Clock::Wall)), Ok(()));
        let report = Call::ReportHealth {
            check: "a".into(),
            failure: None,
            lifetime: None,
        };
        for result in [
            invocation.call::<()>(report),
            invocation.call(Call::Emit(Event::normal("Seen", ""))),
            invocation.call_async(AsyncCall::Secret("a".into())).await,
            invocation
                .call_async(AsyncCall::Serves(config_maps()))
                .await,
        ] {
            assert_refused(result, ApiError::UNAVAILABLE, "cannot reach outside");
        }
    }
}

#[tokio::test]
async fn a_reply_of_the_wrong_type_is_an_error() {
    let invocation = granted(Export::Filter, &Metrics::default());
    let result = invocation.call::<u64>(Call::Now(Clock::Wall));
    assert_refused(result, ApiError::UNAVAILABLE, "not of the type Number");
}

#[tokio::test]
async fn http_goes_only_to_declared_hosts_and_ports() {
    let invocation = granted(Export::Filter, &Metrics::default());
    for (uri, allowed) in [
        ("https://API.example/x", true),
        ("http://api.example:80", true),
        ("https://a.b.cdn.example", true),
        ("https://db.example:8443", true),
        ("https://db.example", false),
        ("https://api.example:8443", false),
        ("https://a.api.example", false),
        ("https://cdn.example", false),
        ("https://notcdn.example", false),
        ("https://api.example@other.example", false),
        ("/no-host", false),
    ] {
        let request = HttpRequest {
            method: http::Method::GET,
            uri: uri.parse().unwrap(),
            headers: Default::default(),
            body: Bytes::new(),
            timeouts: Default::default(),
        };
        let result = invocation.call_async::<()>(AsyncCall::Http(request)).await;
        assert_eq!(result.is_ok(), allowed, "{uri}");
    }
}

#[tokio::test]
async fn an_event_stays_within_the_components_namespaces() {
    let syncer = |cx: SyncContext| async move {
        let invocation = granted(Export::Sync(cx, None), &Metrics::default());
        let record = |namespace: &str, name: &str| {
            let subject = ObjectReference {
                kind: "ConfigMap".into(),
                namespace: namespace.into(),
                name: name.into(),
                ..Default::default()
            };
            invocation.call::<()>(Call::Emit(Event::normal("Seen", "").about(subject)))
        };
        assert_refused(record("other", "a"), ApiError::NOT_GRANTED, "other");
        assert_refused(
            record("ns/..", "a"),
            ApiError::INVALID_ARGUMENT,
            "namespace",
        );
        assert_refused(record("ns", ""), ApiError::INVALID_ARGUMENT, "name");
        record("ns", "a")?;
        Ok(Action::Done)
    };
    let controller =
        Controller::new("c", ControllerSpec::new(syncer), &Metrics::default()).unwrap();
    sync_once(&controller, key("a")).await.unwrap();
}
