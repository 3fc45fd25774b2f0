//! An HTTP server on loopback, for guests to call.

use std::{future::pending, net::SocketAddr, sync::Arc};

use axum::{Router, response::Response};
use bytes::Bytes;
use davit_core::task::{self, Task};
use http::{HeaderMap, Method, Uri};
use parking_lot::Mutex;
use tokio::net::TcpListener;

#[derive(Clone, Debug)]
pub struct Received {
    pub method: Method,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct WebServer {
    pub address: SocketAddr,
    received: Arc<Mutex<Vec<Received>>>,
    _task: Task,
}

impl WebServer {
    /// A request for which `answer` gives `None` is never answered.
    pub async fn start(
        answer: impl Fn(&Received) -> Option<Response> + Send + Sync + 'static,
    ) -> Self {
        let (answer, received) = (Arc::new(answer), Arc::<Mutex<Vec<_>>>::default());
        let record = received.clone();
        let router = Router::new().fallback(
            move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
                let request = Received {
                    method,
                    path: uri.path().into(),
                    headers,
                    body,
                };
                let response = answer(&request);
                record.lock().push(request);
                match response {
                    Some(response) => response,
                    None => pending().await,
                }
            },
        );
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        Self {
            address,
            received,
            _task: task::spawn(async { axum::serve(listener, router).await.unwrap() }),
        }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// How many requests with this method have come.
    pub fn count(&self, method: Method) -> usize {
        self.received
            .lock()
            .iter()
            .filter(|request| request.method == method)
            .count()
    }
}
