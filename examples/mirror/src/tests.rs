use std::cell::RefCell;

use davit_guest::{
    http::Response,
    serde_json::{self, Value},
    testing::{Harness, Synced},
};

use super::*;

struct Remote {
    owner: &'static str,
    broken: bool,
    record: Option<Value>,
}

fn key() -> Key {
    Key::new("ns", "flags")
}

fn cluster() -> (Harness, Rc<RefCell<Remote>>) {
    let mut cluster = Harness::with_config(
        setup,
        json!({"url": "http://api.test:8080/v1/", "owner": "blue"}),
    )
    .unwrap();
    let remote = Rc::new(RefCell::new(Remote {
        owner: "blue\n",
        broken: false,
        record: None,
    }));
    let served = remote.clone();
    cluster.set_secret("token", "s3cret\n");
    cluster.serve_http(move |request| {
        assert!(
            request
                .headers
                .contains(&("authorization".into(), "Bearer s3cret".into()))
        );
        let mut remote = served.borrow_mut();
        let status = match (
            request.method.as_str(),
            request.url.strip_prefix("http://api.test:8080/v1").unwrap(),
        ) {
            ("GET", "/owners/ns") => return Ok(Response::new(200, remote.owner)),
            _ if remote.broken => 503,
            ("PUT", "/configmaps/ns/flags") => remote
                .record
                .replace(serde_json::from_slice(&request.body)?)
                .map_or(201, |_| 204),
            ("DELETE", "/configmaps/ns/flags") => remote.record.take().map_or(404, |_| 204),
            other => panic!("unexpected: {other:?}"),
        };
        Ok(Response::new(status, ""))
    });
    let metadata = ObjectMeta {
        labels: Some([(MIRROR.into(), "true".into())].into()),
        ..key().metadata()
    };
    cluster.put(&ConfigMap {
        metadata,
        data: Some([("k".into(), "v".into())].into()),
        ..Default::default()
    });
    (cluster, remote)
}

fn sync(cluster: &mut Harness) -> Synced {
    cluster.sync("mirror", &key())
}

#[test]
fn a_record_is_made_and_goes_before_its_object() {
    let (mut cluster, remote) = cluster();
    sync(&mut cluster).outcome.unwrap();
    assert_eq!(
        remote.borrow().record.as_ref().unwrap()["data"],
        json!({"k": "v"})
    );

    cluster.delete::<ConfigMap>(&key());
    remote.borrow_mut().broken = true;
    assert!(
        sync(&mut cluster)
            .outcome
            .unwrap_err()
            .to_string()
            .contains("HTTP 503")
    );
    assert!(cluster.get::<ConfigMap>(&key()).is_some());
    remote.borrow_mut().broken = false;
    sync(&mut cluster).outcome.unwrap();
    assert_eq!(
        (cluster.get::<ConfigMap>(&key()), &remote.borrow().record),
        (None, &None)
    );
}

#[test]
fn losing_the_label_releases_the_object_even_if_its_record_is_gone() {
    let (mut cluster, remote) = cluster();
    sync(&mut cluster).outcome.unwrap();
    remote.borrow_mut().record = None;
    cluster.edit(&key(), |config_map: &mut ConfigMap| {
        config_map.labels_mut().clear()
    });
    sync(&mut cluster).outcome.unwrap();
    assert!(
        cluster
            .get::<ConfigMap>(&key())
            .unwrap()
            .finalizers()
            .is_empty()
    );
    cluster.serve_http(|_| panic!("an unlabelled object needs no request"));
    assert_eq!(sync(&mut cluster).writes, []);
}

#[test]
fn nothing_is_written_while_another_cluster_owns_the_namespace() {
    let (mut cluster, remote) = cluster();
    remote.borrow_mut().owner = "green";
    let synced = sync(&mut cluster);
    assert_eq!(
        synced.outcome.unwrap(),
        Action::RequeueAfter(Duration::from_secs(30))
    );
    assert_eq!((synced.writes, &remote.borrow().record), (vec![], &None));
    assert_eq!(synced.events[0].reason, "NotOwner");
}

#[test]
fn only_a_plain_http_url_is_accepted() {
    for url in [
        "",
        "api.test",
        "ftp://api.test",
        "http://user:password@api.test",
    ] {
        let error = Harness::with_config(setup, json!({"url": url, "owner": "blue"}))
            .err()
            .unwrap();
        assert!(error.to_string().starts_with("`url`"), "{error}");
    }
}

#[test]
fn a_failed_request_is_reported_on_the_config_map() {
    let (mut cluster, remote) = cluster();
    remote.borrow_mut().broken = true;
    let event = sync(&mut cluster).events.remove(0);
    assert!(event.reason == "MirrorFailed" && event.message.contains("HTTP 503"));
}

#[test]
fn a_blank_owner_or_token_is_refused() {
    let config = json!({"url": "http://api.test", "owner": ""});
    let error = Harness::with_config(setup, config).err().unwrap();
    assert!(error.to_string().contains("`owner`"), "{error}");

    let (mut cluster, _) = cluster();
    cluster.set_secret("token", "\n");
    assert!(
        sync(&mut cluster).events[0]
            .message
            .contains("`token` is empty")
    );
}
