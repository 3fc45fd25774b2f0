//! A call to the API server that is known to be well formed.
//!
//! The grant check sees exactly what is sent. No part of a [`Request`] can expand to more than one
//! segment of the URL, and the body cannot name another object.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{ApiError, encoding};
use crate::{
    ResourceType,
    guest::declaration::Verb,
    resource::{check_dns_name, check_object_name},
    text::{check_namespace, quoted, truncate},
};

/// The API server's own limit on a request.
pub const MAX_BODY_BYTES: usize = 3 << 20;
const MAX_OPTION_BYTES: usize = 16 << 10;

/// How the body of a patch is read.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum PatchType {
    /// RFC 7386.
    Merge,
    /// RFC 6902.
    Json,
    /// Kubernetes's strategic merge.
    Strategic,
    /// Server-side apply.
    Apply,
}

/// What a request does, with its JSON body.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub enum Operation {
    Get,
    List,
    Create(#[serde(with = "encoding::bytes")] Bytes),
    Update(#[serde(with = "encoding::bytes")] Bytes),
    Patch(PatchType, #[serde(with = "encoding::bytes")] Bytes),
    Delete,
    DeleteCollection,
}

impl Operation {
    /// The operation's RBAC verb.
    pub fn verb(&self) -> Verb {
        match self {
            Self::Get => Verb::Get,
            Self::List => Verb::List,
            Self::Create(_) => Verb::Create,
            Self::Update(_) => Verb::Update,
            Self::Patch(..) => Verb::Patch,
            Self::Delete => Verb::Delete,
            Self::DeleteCollection => Verb::DeleteCollection,
        }
    }

    /// The operation's body, if it has one.
    pub fn body(&self) -> Option<&Bytes> {
        match self {
            Self::Create(body) | Self::Update(body) | Self::Patch(_, body) => Some(body),
            Self::Get | Self::List | Self::Delete | Self::DeleteCollection => None,
        }
    }

    /// Whether the operation can change anything.
    pub fn is_write(&self) -> bool {
        !matches!(self, Self::Get | Self::List)
    }

    fn known_options(&self) -> &'static [&'static str] {
        match self {
            Self::Get => &["resourceVersion"],
            Self::List => &[
                "labelSelector",
                "fieldSelector",
                "limit",
                "continue",
                "resourceVersion",
                "resourceVersionMatch",
            ],
            Self::Patch(PatchType::Apply, _) => {
                &["fieldManager", "fieldValidation", "dryRun", "force"]
            }
            Self::Create(_) | Self::Update(_) | Self::Patch(..) => {
                &["fieldManager", "fieldValidation", "dryRun"]
            }
            Self::Delete => &[
                "uid",
                "resourceVersion",
                "propagationPolicy",
                "gracePeriodSeconds",
                "dryRun",
            ],
            Self::DeleteCollection => &[
                "labelSelector",
                "fieldSelector",
                "propagationPolicy",
                "gracePeriodSeconds",
                "dryRun",
            ],
        }
    }
}

/// A call's options. Each name is known, and given only once.
#[derive(Clone, Debug, Default, Eq, PartialEq, Serialize)]
pub struct Options(Vec<(String, String)>);

impl Options {
    /// Refuses a name that is not among `known` or is repeated, and an oversized value.
    pub fn new(pairs: Vec<(String, String)>, known: &[&str]) -> Result<Self, ApiError> {
        for (position, (name, value)) in pairs.iter().enumerate() {
            if !known.contains(&name.as_str()) {
                return Err(ApiError::invalid(format!(
                    "unknown option {}; this call takes {}",
                    quoted(name),
                    known.join(", ")
                )));
            } else if pairs[..position].iter().any(|(earlier, _)| earlier == name) {
                return Err(ApiError::invalid(format!(
                    "the option {name} is given twice"
                )));
            } else if value.len() > MAX_OPTION_BYTES {
                return Err(ApiError::limit(format!(
                    "the option {name} has more than {MAX_OPTION_BYTES} bytes"
                )));
            }
        }
        Ok(Self(pairs))
    }

    /// The value of one option.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter()
            .find(|(known, _)| *known == name)
            .map(|(_, value)| value)
    }

    /// Every name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

/// One call. A part that does not apply is empty.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "UncheckedRequest")]
pub struct Request {
    #[serde(with = "encoding::ResourceFields")]
    resource: ResourceType,
    namespace: String,
    name: String,
    subresource: String,
    operation: Operation,
    options: Options,
    #[serde(skip)]
    name_in_body: String,
}

/// A deserialised request passes the same checks as a guest's.
#[derive(Deserialize)]
struct UncheckedRequest {
    resource: ResourceType,
    namespace: String,
    name: String,
    subresource: String,
    operation: Operation,
    options: Vec<(String, String)>,
}

impl TryFrom<UncheckedRequest> for Request {
    type Error = ApiError;

    fn try_from(parts: UncheckedRequest) -> Result<Self, ApiError> {
        Self::new(
            parts.resource,
            parts.namespace,
            parts.name,
            parts.subresource,
            parts.operation,
            parts.options,
        )
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BodyHead {
    api_version: Option<String>,
    kind: Option<String>,
    metadata: Option<BodyMetadata>,
}

#[derive(Default, Deserialize)]
struct BodyMetadata {
    namespace: Option<String>,
    name: Option<String>,
}

impl Request {
    /// Checks the parts of a call against each other.
    pub fn new(
        resource: ResourceType,
        namespace: String,
        name: String,
        subresource: String,
        operation: Operation,
        options: Vec<(String, String)>,
    ) -> Result<Self, ApiError> {
        let options = Options::new(options, operation.known_options())?;
        let mut request = Self {
            resource,
            namespace,
            name,
            subresource,
            operation,
            options,
            name_in_body: String::new(),
        };
        request.check_target().map_err(ApiError::invalid)?;
        request.name_in_body = request.check_body()?;
        Ok(request)
    }

    fn check_target(&self) -> Result<(), String> {
        self.resource.validate()?;
        match (self.resource.namespaced, self.namespace.as_str()) {
            (true, "") if self.operation != Operation::List => {
                return Err(format!("{} need a namespace", self.resource));
            }
            (_, "") => {}
            (true, namespace) => check_namespace(namespace)?,
            (false, _) => {
                return Err(format!(
                    "{} are cluster-scoped, so the namespace must be empty",
                    self.resource
                ));
            }
        }
        if !self.subresource.is_empty() {
            check_dns_name("subresource", &self.subresource)?;
            // Under a namespace, any other word is the path of a whole collection, such as its
            // Secrets. That holds in every API group.
            if self.resource.plural == "namespaces"
                && !["status", "finalize"].contains(&&*self.subresource)
            {
                return Err("a namespace has only the subresources status and finalize".into());
            }
        }
        let on_collection = match self.operation {
            Operation::List | Operation::DeleteCollection => true,
            Operation::Create(_) => self.subresource.is_empty(),
            _ => false,
        };
        if !on_collection {
            check_object_name(&self.name)?;
        } else if !self.name.is_empty() || !self.subresource.is_empty() {
            return Err(
                "this call is on a collection, so the name and the subresource must be empty"
                    .into(),
            );
        }
        if matches!(self.operation, Operation::Patch(PatchType::Apply, _))
            && self.options.get("fieldManager").is_none_or(str::is_empty)
        {
            return Err("an apply needs the option fieldManager".into());
        }
        match self.options.get("gracePeriodSeconds") {
            Some(seconds) if seconds.parse::<u32>().is_err() => Err(format!(
                "gracePeriodSeconds is {}, not a number",
                quoted(seconds)
            )),
            _ => Ok(()),
        }
    }

    fn check_body(&self) -> Result<String, ApiError> {
        let Some(body) = self.operation.body() else {
            return Ok(String::new());
        };
        if body.len() > MAX_BODY_BYTES {
            return Err(ApiError::limit(format!(
                "the body has {} bytes; the limit is {MAX_BODY_BYTES}",
                body.len()
            )));
        }
        if matches!(self.operation, Operation::Patch(PatchType::Json, _)) {
            return Ok(String::new());
        }
        // Serde would also read the fields from an array.
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(ApiError::invalid("the body is not a JSON object"));
        }
        let head: BodyHead = serde_json::from_slice(body).map_err(|error| {
            ApiError::invalid(format!(
                "the body is not a JSON object: {}",
                truncate(&error.to_string(), 512)
            ))
        })?;
        let metadata = head.metadata.unwrap_or_default();
        // Other subresources have kinds of their own, such as Scale.
        let of_own_kind = self.subresource.is_empty() || self.subresource == "status";
        let claims = [
            (
                "apiVersion",
                &head.api_version,
                of_own_kind.then(|| self.resource.api_version()),
            ),
            (
                "kind",
                &head.kind,
                of_own_kind.then(|| self.resource.kind.clone()),
            ),
            (
                "namespace",
                &metadata.namespace,
                Some(self.namespace.clone()),
            ),
            (
                "name",
                &metadata.name,
                Some(self.name.clone()).filter(|name| !name.is_empty()),
            ),
        ];
        for (field, in_body, in_call) in claims {
            if let (Some(in_body), Some(in_call)) = (in_body, in_call)
                && !in_body.is_empty()
                && *in_body != in_call
            {
                return Err(ApiError::invalid(format!(
                    "the body's {field} is {}, but the call's is {}",
                    quoted(in_body),
                    quoted(&in_call)
                )));
            }
        }
        Ok(metadata.name.unwrap_or_default())
    }

    /// The kind.
    pub fn resource(&self) -> &ResourceType {
        &self.resource
    }

    /// The namespace; empty for a cluster-scoped kind, and for a list of all namespaces.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The name in the URL.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name of the object that is touched, if it is known. A create has the name in its body.
    pub fn object_name(&self) -> &str {
        if self.name.is_empty() {
            &self.name_in_body
        } else {
            &self.name
        }
    }

    /// The resource with its subresource, as RBAC names them: `deployments.apps/scale`.
    pub fn resource_name(&self) -> String {
        match self.subresource.as_str() {
            "" => self.resource.to_string(),
            subresource => format!("{}/{subresource}", self.resource),
        }
    }

    /// The subresource.
    pub fn subresource(&self) -> &str {
        &self.subresource
    }

    /// What the call does.
    pub fn operation(&self) -> &Operation {
        &self.operation
    }

    /// The call's options.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The same call as a dry run, if it is a write.
    #[must_use]
    pub fn into_dry_run(mut self) -> Self {
        if self.operation.is_write() {
            self.options.0.retain(|(name, _)| name != "dryRun");
            self.options.0.push(("dryRun".into(), "All".into()));
        }
        self
    }

    /// The term goes first, where nothing in the guest's own selector can change its meaning.
    pub(crate) fn prepend_field_selector(&mut self, term: &str) {
        let options = &mut self.options.0;
        match options.iter_mut().find(|(name, _)| name == "fieldSelector") {
            Some((_, selector)) => selector.insert_str(0, &format!("{term},")),
            None => options.push(("fieldSelector".into(), term.into())),
        }
    }
}
