//! A model of an API server for one kind, with the rules that a real one has for versions.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    future::pending,
    io,
    time::Duration,
};

use bytes::Bytes;
use futures::stream;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use kube::client::Body;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use crate::{Client, ClientOptions};

const PAGE_SIZE: usize = 3;
const LIST_LATENCY: Duration = Duration::from_millis(100);
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);
/// How long a list waits for a version that the server has not reached.
const WAIT_FOR_VERSION: Duration = Duration::from_secs(3);

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;
type Query = HashMap<String, String>;
pub(super) type Objects = BTreeMap<String, Value>;

/// What becomes of a call while the server is down.
#[derive(Clone, Copy, Debug)]
pub(super) enum Outage {
    Refused,
    /// A load balancer accepts the connection, and closes it.
    Closed,
    /// A load balancer answers 503.
    Unavailable,
    /// A load balancer holds the call, and passes it on when the server is back.
    Held,
    /// The call is never answered.
    Lost,
}

#[derive(Default)]
pub(super) struct State {
    /// The objects at each version.
    history: Vec<Objects>,
    backup: Vec<Objects>,
    /// Older versions cannot be listed.
    compacted: usize,
    /// Older versions cannot be watched.
    watchable: usize,
    pub(super) pages: bool,
    /// How many bytes are added to each object that is written.
    pub(super) padding: usize,
    /// As metrics-server: no watches, UIDs or versions.
    pub(super) only_lists: bool,
    pub(super) outage: Option<Outage>,
    /// Watches are numbered as they open. Those below these numbers are closed, and silent.
    closed_below: u64,
    frozen_below: u64,
    watches: u64,
    restores: u64,
    writes: u64,
    pub(super) calls: usize,
}

impl State {
    fn version(&self) -> usize {
        self.history.len() - 1
    }

    pub(super) fn objects(&self) -> &Objects {
        &self.history[self.version()]
    }

    /// Creates or edits an object. No two writes have the same content.
    pub(super) fn write(&mut self, name: &str) {
        self.writes += 1;
        let mut objects = self.objects().clone();
        let known = objects.get(name).map(|old| old["metadata"]["uid"].clone());
        let metadata = match self.only_lists {
            true => json!({"name": name}),
            false => json!({
                "name": name,
                "uid": known.unwrap_or(self.writes.to_string().into()),
                "resourceVersion": self.history.len().to_string(),
            }),
        };
        let mut object =
            json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "write": self.writes});
        object["padding"] = "x".repeat(self.padding).into();
        objects.insert(name.into(), object);
        self.history.push(objects);
    }

    /// Takes a version even if there is no such object, as a write to another kind does.
    pub(super) fn delete(&mut self, name: &str) {
        let mut objects = self.objects().clone();
        objects.remove(name);
        self.history.push(objects);
    }

    pub(super) fn compact(&mut self) {
        (self.compacted, self.watchable) = (self.version(), self.version());
    }

    pub(super) fn close_watches(&mut self) {
        self.closed_below = self.watches;
    }

    pub(super) fn freeze_watches(&mut self) {
        self.frozen_below = self.watches;
    }

    /// The server's cache starts anew, while etcd keeps its history.
    pub(super) fn restart(&mut self) {
        self.watchable = self.version();
        self.close_watches();
    }

    pub(super) fn back_up(&mut self) {
        self.backup = self.history.clone();
    }

    pub(super) fn restore(&mut self) {
        self.history = self.backup.clone();
        self.compacted = self.compacted.min(self.version());
        self.restores += 1;
        self.restart();
    }

    fn list(&self, query: &Query) -> Answer {
        let number = |text: &str| text.parse::<usize>().unwrap();
        let asked = query.get("resourceVersion").map_or(0, |text| number(text));
        let limit = query.get("limit").map(|text| number(text));
        let has_match = query.contains_key("resourceVersionMatch");
        let (version, skipped) = match query.get("continue") {
            Some(_) if has_match || asked > 0 => return status(422, "a version beside a token"),
            Some(token) => match token.split('-').map(number).collect::<Vec<_>>()[..] {
                [restores, version, skipped] if restores as u64 == self.restores => {
                    (version, skipped)
                }
                _ => return status(410, "the token has expired"),
            },
            None if asked > self.version() => return status(504, "Too large resource version"),
            None if asked > 0 && limit.is_some() && !has_match => (asked, 0),
            None => (self.version(), 0),
        };
        if version < self.compacted {
            return status(410, "the version is compacted");
        }
        let most = if self.pages { PAGE_SIZE } else { usize::MAX };
        let size = limit.map_or(usize::MAX, |limit| limit.min(most));
        let objects = &self.history[version];
        let items: Vec<_> = objects.values().skip(skipped).take(size).collect();
        let mut metadata = json!({});
        if !self.only_lists {
            metadata["resourceVersion"] = version.to_string().into();
        }
        let sent = skipped + items.len();
        if sent < objects.len() {
            metadata["continue"] = format!("{}-{version}-{sent}", self.restores).into();
        }
        answer(200, json!({"metadata": metadata, "items": items}))
    }

    /// The event of the write that made `version`, unless that write changed no object.
    fn event(&self, version: usize) -> Option<Value> {
        let (before, after) = (&self.history[version - 1], &self.history[version]);
        let written = after
            .iter()
            .find(|(name, new)| before.get(*name) != Some(*new));
        if let Some((name, object)) = written {
            let kind = if before.contains_key(name) {
                "MODIFIED"
            } else {
                "ADDED"
            };
            return Some(json!({"type": kind, "object": object}));
        }
        let (_, deleted) = before.iter().find(|(name, _)| !after.contains_key(*name))?;
        let mut deleted = deleted.clone();
        deleted["metadata"]["resourceVersion"] = version.to_string().into();
        Some(json!({"type": "DELETED", "object": deleted}))
    }
}

#[derive(Clone)]
pub(super) struct Server(watch::Sender<State>);

impl Server {
    pub(super) fn new() -> Self {
        let history = vec![Objects::new(); 2];
        Self(watch::Sender::new(State {
            backup: history.clone(),
            history,
            ..State::default()
        }))
    }

    pub(super) fn edit(&self, change: impl FnOnce(&mut State)) {
        self.0.send_modify(change);
    }

    pub(super) fn state(&self) -> watch::Ref<'_, State> {
        self.0.borrow()
    }

    pub(super) fn client(&self) -> Client {
        let server = self.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let query = request.uri().query().unwrap_or_default().as_bytes();
            let query = form_urlencoded::parse(query).into_owned().collect();
            server.clone().serve(request.uri().path().to_owned(), query)
        });
        Client::scripted(kube::Client::new(service, ""), ClientOptions::default())
    }

    async fn serve(self, path: String, query: Query) -> io::Result<Answer> {
        self.edit(|state| state.calls += 1);
        let is_list = path == "/api/v1/nodes" && !query.contains_key("watch");
        if is_list {
            let asked = query
                .get("resourceVersion")
                .map(|text| text.parse().unwrap());
            let is_ahead = asked > Some(self.state().version());
            sleep(if is_ahead {
                WAIT_FOR_VERSION
            } else {
                LIST_LATENCY
            })
            .await;
        }
        let outage = self.state().outage;
        match outage {
            None => {}
            Some(Outage::Refused) => return Err(io::ErrorKind::ConnectionRefused.into()),
            Some(Outage::Closed) => return Err(io::ErrorKind::ConnectionReset.into()),
            Some(Outage::Unavailable) => return Ok(status(503, "no backend")),
            Some(Outage::Lost) => pending().await,
            Some(Outage::Held) => {
                let mut changes = self.0.subscribe();
                let _ = changes.wait_for(|state| state.outage.is_none()).await;
            }
        }
        Ok(match path.as_str() {
            "/api/v1/nodes" if is_list => self.state().list(&query),
            "/api/v1/nodes" => self.watch(&query),
            "/api/v1" => {
                let nodes = json!({"name": "nodes", "kind": "Node", "namespaced": false});
                answer(200, json!({"resources": [nodes]}))
            }
            _ => answer(200, json!({})),
        })
    }

    fn watch(&self, query: &Query) -> Answer {
        if self.state().only_lists {
            return status(405, "watch is not supported");
        }
        let version: usize = query["resourceVersion"].parse().unwrap();
        if version < self.state().watchable {
            let expired = json!({"code": 410, "message": "too old resource version"});
            return answer(200, json!({"type": "ERROR", "object": expired}));
        }
        let watch = Watch {
            number: self.state().watches,
            changes: self.0.subscribe(),
            version,
            bookmark_at: Instant::now() + BOOKMARK_INTERVAL,
            ends_at: Instant::now() + Duration::from_secs(query["timeoutSeconds"].parse().unwrap()),
        };
        self.edit(|state| state.watches += 1);
        let frames = stream::unfold(watch, |mut watch| async move {
            let event = Bytes::from(watch.next().await?.to_string());
            Some((Full::new(event).frame().await?, watch))
        });
        Response::new(StreamBody::new(frames).boxed_unsync())
    }
}

struct Watch {
    number: u64,
    changes: watch::Receiver<State>,
    version: usize,
    bookmark_at: Instant,
    ends_at: Instant,
}

impl Watch {
    async fn next(&mut self) -> Option<Value> {
        loop {
            let wants_bookmark = Instant::now() >= self.bookmark_at;
            if wants_bookmark {
                self.bookmark_at += BOOKMARK_INTERVAL;
            }
            {
                let state = self.changes.borrow_and_update();
                if self.number < state.closed_below || Instant::now() >= self.ends_at {
                    return None;
                }
                // A watch from a version that the server has not reached is silent too.
                if self.number >= state.frozen_below && self.version <= state.version() {
                    while self.version < state.version() {
                        self.version += 1;
                        if let Some(event) = state.event(self.version) {
                            return Some(event);
                        }
                    }
                    if wants_bookmark {
                        let metadata = json!({"resourceVersion": self.version.to_string()});
                        return Some(json!({"type": "BOOKMARK", "object": {"metadata": metadata}}));
                    }
                }
            }
            tokio::select! {
                biased;
                changed = self.changes.changed() => changed.ok()?,
                () = sleep_until(self.bookmark_at.min(self.ends_at)) => {}
            }
        }
    }
}

fn answer(code: u16, body: Value) -> Answer {
    let body = Full::new(Bytes::from(body.to_string())).boxed_unsync();
    Response::builder().status(code).body(body).unwrap()
}

fn status(code: u16, message: &str) -> Answer {
    answer(code, json!({"code": code, "message": message}))
}
