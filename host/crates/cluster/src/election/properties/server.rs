//! An API server of one Lease, behind a network that delays, loses and refuses as it is told.

use std::{collections::VecDeque, future::pending, io, sync::Arc, time::Duration};

use bytes::Bytes;
use davit_core::gate::Gate;
use futures::{StreamExt, stream};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};

use crate::{Client, ClientOptions};

type Answer = Response<UnsyncBoxBody<Bytes, std::convert::Infallible>>;

/// The delays and the fault that the network applies to one call.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallPlan {
    /// The request arrives after this, even if its sender has given up or died.
    pub(super) request_delay: Duration,
    pub(super) reply_delay: Duration,
    pub(super) fault: Option<NetworkFault>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum NetworkFault {
    RequestLost,
    ReplyLost,
    /// Not applied, and answered with 429 and `Retry-After`.
    Busy,
    /// Applied, but answered with a 504 that asks for a retry.
    TimedOut,
    /// Applied, but the connection breaks.
    Reset,
}

/// One candidate's connection to the server. Once the plans are used up, calls are answered at
/// once.
#[derive(Default)]
pub(super) struct Link {
    pub(super) call_plans: VecDeque<CallPlan>,
    pub(super) may_watch: bool,
}

#[derive(Default)]
pub(super) struct Server {
    /// Null until it is created.
    lease: watch::Sender<Value>,
    /// The gate of every process so far, with its identity.
    pub(super) gates: Mutex<Vec<(String, Gate)>>,
    /// Collected, because a panic would only end the task that it happens in.
    pub(super) violations: Mutex<Vec<String>>,
}

impl Server {
    pub(super) fn holder(&self) -> String {
        self.lease.borrow()["spec"]["holderIdentity"]
            .as_str()
            .unwrap_or_default()
            .into()
    }

    /// The identities whose gates are open. Notes a violation unless that is the holder alone, or
    /// nobody.
    pub(super) fn leaders(&self) -> Vec<String> {
        let gates = self.gates.lock();
        let open: Vec<_> = gates
            .iter()
            .filter(|(_, gate)| gate.term().is_some())
            .map(|gate| gate.0.clone())
            .collect();
        if !open.is_empty() && open != [self.holder()] {
            self.violations.lock().push(format!(
                "the gates of {open:?} are open, and {:?} holds the Lease",
                self.holder()
            ));
        }
        open
    }

    pub(super) fn client(self: &Arc<Self>, link: Arc<Mutex<Link>>) -> Client {
        let server = self.clone();
        let service = tower::service_fn(move |request| server.clone().serve(link.clone(), request));
        Client::scripted(kube::Client::new(service, "ns"), ClientOptions::default())
    }

    async fn serve(
        self: Arc<Self>,
        link: Arc<Mutex<Link>>,
        request: Request<Body>,
    ) -> io::Result<Answer> {
        let (head, body) = request.into_parts();
        if head.method == Method::GET && !head.uri.path().ends_with("/leases/lock") {
            return Ok(if link.lock().may_watch {
                self.inform(&head.uri)
            } else {
                answer(403, &Value::Null)
            });
        }
        let sent = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
        let plan = link.lock().call_plans.pop_front().unwrap_or_default();
        let arrival = tokio::spawn(async move {
            sleep(plan.request_delay).await;
            match plan.fault {
                Some(NetworkFault::RequestLost | NetworkFault::Busy) => answer(429, &Value::Null),
                _ => self.apply(&head.method, sent),
            }
        });
        let reply = arrival.await?;
        sleep(plan.reply_delay).await;
        match plan.fault {
            Some(NetworkFault::RequestLost | NetworkFault::ReplyLost) => pending().await,
            Some(NetworkFault::TimedOut) => Ok(answer(504, &Value::Null)),
            Some(NetworkFault::Reset) => Err(io::ErrorKind::ConnectionReset.into()),
            Some(NetworkFault::Busy) | None => Ok(reply),
        }
    }

    fn apply(&self, method: &Method, mut sent: Value) -> Answer {
        let (stored, version) = (self.lease.borrow().clone(), |lease: &Value| {
            lease["metadata"]["resourceVersion"].clone()
        });
        if method == Method::GET {
            return answer(if stored.is_null() { 404 } else { 200 }, &stored);
        } else if version(&sent) != version(&stored) {
            return answer(409, &Value::Null);
        }
        let (old, new) = (&stored["spec"], &sent["spec"]);
        let taken_over =
            new["holderIdentity"] != old["holderIdentity"] && new["holderIdentity"] != "";
        let transitions = old["leaseTransitions"]
            .as_u64()
            .map_or(0, |transitions| transitions + u64::from(taken_over));
        let renewed = new["holderIdentity"] == old["holderIdentity"];
        if new["leaseTransitions"] != transitions
            || (renewed && new["acquireTime"] != old["acquireTime"])
        {
            self.violations
                .lock()
                .push(format!("client-go would not write {new} over {old}"));
        }
        let number = version(&stored)
            .as_str()
            .map_or(0, |version| version.parse::<u64>().unwrap());
        sent["metadata"]["resourceVersion"] = (number + 1).to_string().into();
        self.lease.send_replace(sent.clone());
        self.leaders();
        answer(200, &sent)
    }

    /// Discovery, the list and the watch of a standby's informer.
    fn inform(&self, uri: &http::Uri) -> Answer {
        let lease = self.lease.borrow().clone();
        match uri.query() {
            None => answer(
                200,
                &json!({"resources": [{"name": "leases", "kind": "Lease", "namespaced": true}]}),
            ),
            Some(query) if query.contains("watch=true") => {
                let events = stream::unfold(self.lease.subscribe(), |mut changes| async move {
                    changes.changed().await.ok()?;
                    let event = json!({"type": "MODIFIED", "object": *changes.borrow_and_update()})
                        .to_string();
                    Some((Full::new(Bytes::from(event)).frame().await?, changes))
                });
                Response::new(StreamBody::new(events.fuse()).boxed_unsync())
            }
            Some(_) => answer(
                200,
                &json!({"metadata": lease["metadata"], "items": [lease]}),
            ),
        }
    }
}

fn answer(code: u16, body: &Value) -> Answer {
    let head = Response::builder()
        .status(code)
        .header(http::header::RETRY_AFTER, "1");
    head.body(Full::new(Bytes::from(body.to_string())).boxed_unsync())
        .unwrap()
}
