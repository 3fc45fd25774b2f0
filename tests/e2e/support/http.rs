//! Plain HTTP, for probes and metrics.

use std::net::SocketAddr;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use super::PATIENCE;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub body: String,
}

/// One GET, on a connection of its own.
pub async fn http_get(address: SocketAddr, path: &str) -> anyhow::Result<Reply> {
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let exchange = async {
        let (head, body) = client
            .get(format!("http://{address}{path}").parse()?)
            .await?
            .into_parts();
        let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
        Ok(Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
        })
    };
    tokio::time::timeout(PATIENCE, exchange).await?
}
