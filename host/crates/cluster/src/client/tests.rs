//! The client's timing, on a paused clock against a scripted server.

use std::{convert::Infallible, future::pending};

use davit_core::{
    ResourceType,
    cache::Target,
    gate::{Gate, Interruption},
    task::after,
};
use futures::{FutureExt, stream};
use http::Response;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use kube::client::Body;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;

struct Scripted {
    client: Client,
    /// The seconds at which requests arrived.
    arrivals: Arc<Mutex<Vec<u64>>>,
}

fn scripted<F>(options: ClientOptions, answer: impl Fn() -> F + Send + 'static) -> Scripted
where
    F: Future<Output = Answer> + Send + 'static,
{
    let (arrivals, started) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let log = arrivals.clone();
    let service = tower::service_fn(move |_: Request<Body>| {
        log.lock().push(started.elapsed().as_secs());
        answer().map(Ok::<_, Infallible>)
    });
    let client = Client::scripted(kube::Client::new(service, "default"), options);
    Scripted { client, arrivals }
}

impl Scripted {
    async fn post(&self, permit: Option<&Permit>) -> Result<Bytes, ApiError> {
        self.client
            .send(Request::post("/").body(Bytes::new()).unwrap(), permit)
            .await
    }
}

async fn status(code: u16, retry_after: &str) -> Answer {
    let head = Response::builder()
        .status(code)
        .header(header::RETRY_AFTER, retry_after);
    head.body(Full::default().boxed_unsync()).unwrap()
}

/// A body that never ends, with `chunk` after each `pause`.
async fn endless(chunk: Bytes, pause: Duration) -> Answer {
    let frames = stream::unfold(chunk, move |chunk| async move {
        sleep(pause).await;
        Some((Full::new(chunk.clone()).frame().await?, chunk))
    });
    Response::new(StreamBody::new(frames).boxed_unsync())
}

fn permit_for(time: Duration) -> Permit {
    Permit::new(Gate::always_open().term().unwrap(), after(time))
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_obeyed_ten_times_and_capped() {
    for (code, header, gap, attempts) in [
        (429, "2", 2, 11),
        (503, "9999999", 10, 11),
        (503, "soon", 0, 1),
        (409, "2", 0, 1),
    ] {
        let server = scripted(ClientOptions::default(), move || status(code, header));
        assert_eq!(server.post(None).await.unwrap_err().code, code);
        assert_eq!(
            *server.arrivals.lock(),
            (0..attempts).map(|n| n * gap).collect::<Vec<_>>()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_ends_at_its_deadline_even_within_the_body() {
    let slow = scripted(ClientOptions::default(), || {
        sleep(29 * SECOND).then(|()| status(200, ""))
    });
    assert!(slow.post(None).await.is_ok());

    let silent = scripted(ClientOptions::default(), pending);
    let trickling = scripted(ClientOptions::default(), || endless(" ".into(), SECOND));
    for server in [silent, trickling] {
        let started = Instant::now();
        let error = server.post(None).await.unwrap_err();
        assert!(
            error.reason == ApiError::UNREACHABLE && error.message.contains("https://api:1"),
            "{error}"
        );
        assert_eq!(
            (started.elapsed(), server.arrivals.lock().len()),
            (30 * SECOND, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_may_take_longer_only_while_it_keeps_arriving() {
    let target = Target::new(ResourceType::namespaced("v1", "Pod", "pods"));
    for (pause, ends_after) in [(31, 30), (29, 300)] {
        let server = scripted(ClientOptions::default(), move || {
            endless(" ".into(), pause * SECOND)
        });
        let started = Instant::now();
        assert_eq!(
            server.client.list_live(&target).await.unwrap_err().reason,
            ApiError::UNREACHABLE
        );
        assert_eq!(started.elapsed(), ends_after * SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn an_oversized_answer_is_refused() {
    let chunk = Bytes::from(vec![0; call::MAX_BODY_BYTES / 4]);
    let server = scripted(ClientOptions::default(), move || {
        endless(chunk.clone(), SECOND)
    });
    assert_eq!(
        server.post(None).await.unwrap_err().reason,
        ApiError::LIMIT_EXCEEDED
    );
}

#[tokio::test(start_paused = true)]
async fn no_retry_starts_after_the_permit_ends() {
    let server = scripted(ClientOptions::default(), || status(429, "2"));
    assert_eq!(
        server.post(Some(&permit_for(4 * SECOND))).await,
        Err(Interruption::Deadline.into())
    );
    sleep(60 * SECOND).await;
    assert_eq!(*server.arrivals.lock(), [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_is_not_retried() {
    let server = scripted(ClientOptions::default(), || status(429, "2"));
    assert!(
        tokio::time::timeout(SECOND, server.post(None))
            .await
            .is_err()
    );
    sleep(60 * SECOND).await;
    assert_eq!(*server.arrivals.lock(), [0]);
}

#[tokio::test(start_paused = true)]
async fn writes_that_lose_their_permit_in_the_throttle_are_not_sent_and_hold_up_nobody() {
    let server = scripted(
        ClientOptions {
            qps: Some(0.1),
            burst: 2,
            ..ClientOptions::default()
        },
        || status(200, ""),
    );
    let permit = permit_for(15 * SECOND);
    let outcomes = futures::future::join_all((0..100).map(|_| server.post(Some(&permit)))).await;
    assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 3);
    server.post(None).await.unwrap();
    assert_eq!(*server.arrivals.lock(), [0, 0, 10, 20]);
}

#[tokio::test(start_paused = true)]
async fn callers_that_ask_at_once_share_one_discovery_call_even_if_the_first_gives_up() {
    let server = scripted(ClientOptions::default(), || async {
        sleep(2 * SECOND).await;
        let served = r#"{"resources": [{"name": "pods", "kind": "Pod", "namespaced": true}]}"#;
        Response::new(Full::new(Bytes::from(served)).boxed_unsync())
    });
    let kinds = [("Pod", "pods"), ("Absent", "absents")]
        .map(|(kind, plural)| ResourceType::namespaced("v1", kind, plural));
    let impatient = tokio::time::timeout(SECOND, server.client.serves(&kinds[0]));
    let others = (0..640).map(|n| server.client.serves(&kinds[n % 2]));
    let (gave_up, answers) =
        futures::future::join(impatient, futures::future::join_all(others)).await;
    assert!(gave_up.is_err());
    assert!(answers.chunks(2).all(|pair| pair == [Ok(true), Ok(false)]));
    assert_eq!(*server.arrivals.lock(), [0]);

    assert_eq!(server.client.serves(&kinds[1]).await, Ok(false));
    assert_eq!(*server.arrivals.lock(), [0, 2]);
}

#[tokio::test]
async fn unusable_options_and_addresses_are_refused() {
    let refusal = |url: &str, options| {
        Client::new(
            kube::Config::new(url.parse().unwrap()),
            options,
            &Metrics::default(),
        )
        .err()
        .unwrap()
        .to_string()
    };
    assert!(refusal("127.0.0.1:1", ClientOptions::default()).contains("must start with https://"));
    let throttled = |qps, burst| ClientOptions {
        qps: Some(qps),
        burst,
        ..ClientOptions::default()
    };
    for options in [
        throttled(0.0, 1),
        throttled(-1.0, 1),
        throttled(f64::NAN, 1),
        throttled(1.0, 0),
    ] {
        assert!(refusal("http://127.0.0.1:1", options).contains("make both positive"));
    }
    let options = ClientOptions {
        user_agent: "a\r\nb: c".into(),
        ..ClientOptions::default()
    };
    assert!(refusal("http://127.0.0.1:1", options).contains("user agent"));
}
