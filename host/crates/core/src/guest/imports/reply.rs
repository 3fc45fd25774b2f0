//! Everything that the host can answer to a guest's call, as data.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use super::{ApiError, LogStatus, encoding};
use crate::cache::Object;

/// The answer to a call that succeeded. Cached objects are shared with the cache, not copied.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub enum Reply {
    Done,
    Bool(bool),
    Number(u64),
    Text(String),
    Bytes(#[serde(with = "encoding::bytes")] Bytes),
    Object(#[serde(with = "encoding::optional_object")] Option<Arc<Object>>),
    Objects(#[serde(with = "encoding::objects")] Vec<Arc<Object>>),
    Http(HttpResponse),
    LogLevel(#[serde(with = "encoding::text")] LevelFilter),
    LogStatus(LogStatus),
}

/// The response to outbound HTTP, with its whole body.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct HttpResponse {
    #[serde(with = "encoding::status")]
    pub status: StatusCode,
    #[serde(with = "encoding::headers")]
    pub headers: HeaderMap,
    #[serde(with = "encoding::bytes")]
    pub body: Bytes,
}

/// Lets a caller take the value out of the variant that its call should get.
macro_rules! unwrap_replies {
    ($($variant:ident $(($value:ident))? => $type:ty,)*) => {$(
        impl TryFrom<Reply> for $type {
            type Error = ApiError;

            fn try_from(reply: Reply) -> Result<Self, ApiError> {
                match reply {
                    Reply::$variant $(($value))? => Ok(($($value)?)),
                    _ => Err(ApiError::host(
                        ApiError::UNAVAILABLE,
                        concat!("the host's reply is not of the type ", stringify!($variant)),
                    )),
                }
            }
        }
    )*};
}

unwrap_replies! {
    Done => (),
    Bool(value) => bool,
    Number(value) => u64,
    Text(value) => String,
    Bytes(value) => Bytes,
    Object(value) => Option<Arc<Object>>,
    Objects(value) => Vec<Arc<Object>>,
    Http(value) => HttpResponse,
    LogLevel(value) => LevelFilter,
    LogStatus(value) => LogStatus,
}
