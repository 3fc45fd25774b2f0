//! A `ConversionReview`, and the rules for the converted objects.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use tokio::time::Instant;

use super::{Converter, MAX_REVIEW_BYTES, WebhookError, parse, request_of};
use crate::guest::declaration::ConversionDeclaration;

const API_VERSION: &str = "apiextensions.k8s.io/v1";
const KIND: &str = "ConversionReview";

/// Objects that the API server needs in another version. Clones share it.
#[derive(Clone, Debug)]
pub struct ConversionRequest(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    uid: String,
    api_version: String,
    objects: Vec<(Head, Bytes)>,
}

#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct Head {
    api_version: String,
    kind: String,
    #[serde(default)]
    metadata: Identity,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Identity {
    namespace: String,
    name: String,
    uid: String,
}

impl ConversionRequest {
    /// Reads the body of a `ConversionReview`.
    pub fn of_review(body: &Bytes) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Fields<'a> {
            uid: String,
            #[serde(rename = "desiredAPIVersion")]
            api_version: String,
            #[serde(borrow)]
            objects: Vec<&'a RawValue>,
        }

        let request = request_of(body, API_VERSION, KIND)?;
        let fields: Fields = parse(request.as_bytes())
            .map_err(|error| format!("the request is malformed: {error}"))?;
        let objects = fields
            .objects
            .iter()
            .map(|object| body.slice_ref(object.get().as_bytes()));
        Self::new(fields.uid, fields.api_version, objects)
    }

    /// A request to convert `objects` to `api_version`.
    pub fn new(
        uid: String,
        api_version: String,
        objects: impl IntoIterator<Item = Bytes>,
    ) -> Result<Self, String> {
        let with_head = |json: Bytes| {
            Ok((
                parse(&json).map_err(|error| format!("an object is malformed: {error}"))?,
                json,
            ))
        };
        let objects = objects
            .into_iter()
            .map(with_head)
            .collect::<Result<_, String>>()?;
        Ok(Self(Arc::new(Parts {
            uid,
            api_version,
            objects,
        })))
    }

    /// Whether `conversion` has the kind and every version of this request.
    pub fn is_for(&self, conversion: &ConversionDeclaration) -> bool {
        let is_known = |api_version: &str| {
            api_version.split_once('/').is_some_and(|(group, version)| {
                group == conversion.resource.group
                    && conversion.versions.iter().any(|known| known == version)
            })
        };
        let mut heads = self.0.objects.iter().map(|(head, _)| head);
        is_known(&self.0.api_version)
            && heads
                .all(|head| head.kind == conversion.resource.kind && is_known(&head.api_version))
    }

    /// Converts each object, and checks that it is still the same object.
    pub async fn convert(
        &self,
        converter: &dyn Converter,
        deadline: Instant,
    ) -> Result<Vec<Box<RawValue>>, WebhookError> {
        let (wanted, mut converted, mut bytes) = (&self.0.api_version, Vec::new(), 0);
        for (head, json) in &self.0.objects {
            let json = match head.api_version == *wanted {
                true => json.to_vec(),
                false => converter.convert(json.clone(), wanted, deadline).await?,
            };
            bytes += json.len();
            if bytes > MAX_REVIEW_BYTES {
                return Err(WebhookError::Failed(format!(
                    "the converted objects have more than {MAX_REVIEW_BYTES} bytes"
                )));
            }
            let malformed =
                |error| WebhookError::Failed(format!("the converted object is malformed: {error}"));
            let after: Head = parse(&json).map_err(malformed)?;
            if (&after.api_version, &after.kind, &after.metadata)
                != (wanted, &head.kind, &head.metadata)
            {
                return Err(WebhookError::Failed(format!(
                    "the converted object must be of {wanted}, and keep its kind, namespace, name and UID"
                )));
            }
            converted.push(parse(&json).map_err(malformed)?);
        }
        Ok(converted)
    }

    /// The body of the answer.
    pub fn to_review(
        &self,
        result: Result<Vec<Box<RawValue>>, String>,
    ) -> serde_json::Result<Vec<u8>> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Review<'a> {
            api_version: &'a str,
            kind: &'a str,
            response: Response<'a>,
        }
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Response<'a> {
            uid: &'a str,
            result: Value,
            converted_objects: Vec<Box<RawValue>>,
        }

        let (result, converted_objects) = match result {
            Ok(objects) => (json!({"status": "Success"}), objects),
            Err(message) => (json!({"status": "Failure", "message": message}), Vec::new()),
        };
        let response = Response {
            uid: &self.0.uid,
            result,
            converted_objects,
        };
        serde_json::to_vec(&Review {
            api_version: API_VERSION,
            kind: KIND,
            response,
        })
    }
}
