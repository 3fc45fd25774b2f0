//! Lets the API server decide who may call one of the host's own endpoints.

use std::{collections::BTreeMap, num::NonZeroUsize, sync::Arc, time::Duration};

use davit_core::{clock::Expiry, guest::imports::ApiError};
use http::Method;
use lru::LruCache;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::{
    Client,
    client::tls::callers,
    client_ca::ClientCa,
    deadline::{is_transient, within},
};

const TOKEN_LIFETIME: Duration = Duration::from_secs(60);
const ALLOW_LIFETIME: Duration = Duration::from_secs(300);
const DENY_LIFETIME: Duration = Duration::from_secs(30);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const REVIEW_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(500);
const ATTEMPTS: u32 = 5;
const CONCURRENT_REVIEWS: usize = 16;
const MAX_TOKEN_BYTES: usize = 64 * 1024;

/// Which reviews a request must pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AuthOptions {
    /// Whether a client certificate or a bearer token is required. If not, every caller is `system:anonymous`.
    /// On by default.
    pub authenticate: bool,
    /// Whether the caller needs RBAC access to the path. If not, every authenticated caller passes.
    /// On by default.
    pub authorize: bool,
    /// Users who may `GET /metrics`, and nothing else, without RBAC access. None by default.
    pub always_allowed_users: Vec<String>,
}

impl Default for AuthOptions {
    fn default() -> Self {
        Self {
            authenticate: true,
            authorize: true,
            always_allowed_users: Vec::new(),
        }
    }
}

/// The HTTP answer to a request that may not pass.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// 401, 403, or 500 if a review failed.
    pub status: u16,
    /// The body, without a final newline.
    pub message: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct User {
    username: String,
    uid: String,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
struct Review {
    status: ReviewStatus,
}

/// The answer to either kind of review.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ReviewStatus {
    authenticated: bool,
    user: User,
    allowed: bool,
}

/// Reviews requests. It needs `create` on tokenreviews and subjectaccessreviews.
///
/// A token's review is reused for 1 min, an approval for 5 min and a denial for 30 s.
pub struct Reviewer {
    client: Client,
    client_ca: ClientCa,
    options: AuthOptions,
    // Refusals have caches of their own, so that a stream of bad tokens evicts no good one.
    users: Expiring<Arc<User>>,
    rejected: Expiring<()>,
    allowed: Expiring<()>,
    denied: Expiring<()>,
    reviews: Semaphore,
}

impl Reviewer {
    /// A reviewer with empty caches.
    pub fn new(client: Client, options: AuthOptions) -> Self {
        Self {
            client,
            options,
            client_ca: ClientCa::default(),
            users: Expiring::new(TOKEN_LIFETIME),
            rejected: Expiring::new(TOKEN_LIFETIME),
            allowed: Expiring::new(ALLOW_LIFETIME),
            denied: Expiring::new(DENY_LIFETIME),
            reviews: Semaphore::new(CONCURRENT_REVIEWS),
        }
    }

    /// Decides on one request. `path` is without the query.
    pub async fn review(
        &self,
        certificates: &[CertificateDer<'_>],
        authorization_header: Option<&str>,
        method: &str,
        path: &str,
    ) -> Result<(), Refusal> {
        let refusal = |status, message| Refusal { status, message };
        let user = match self.authenticate(certificates, authorization_header).await {
            Ok(Some(user)) => user,
            Ok(None) => return Err(refusal(401, "Unauthorized".into())),
            Err(error) => {
                tracing::warn!(%error, "a TokenReview failed");
                return Err(refusal(500, "Authentication failed".into()));
            }
        };
        match self
            .authorize(&user, &method.to_ascii_lowercase(), path)
            .await
        {
            Ok(true) => Ok(()),
            Ok(false) => Err(refusal(
                403,
                format!("Authorization denied for user {}", user.username),
            )),
            Err(error) => {
                tracing::warn!(%error, user = user.username, "a SubjectAccessReview failed");
                Err(refusal(
                    500,
                    format!("Authorization for user {} failed", user.username),
                ))
            }
        }
    }

    async fn authenticate(
        &self,
        certificates: &[CertificateDer<'_>],
        header: Option<&str>,
    ) -> Result<Option<Arc<User>>, ApiError> {
        if !self.options.authenticate {
            let (username, groups) = (
                "system:anonymous".into(),
                vec!["system:unauthenticated".into()],
            );
            return Ok(Some(Arc::new(User {
                username,
                groups,
                ..User::default()
            })));
        }
        if !certificates.is_empty() {
            match callers::identify(&self.client_ca.anchors(&self.client).await, certificates) {
                Ok((username, mut groups)) => {
                    groups.push("system:authenticated".into());
                    return Ok(Some(Arc::new(User {
                        username,
                        groups,
                        ..User::default()
                    })));
                }
                // A token may still do.
                Err(error) => tracing::debug!(%error, "a client certificate was not accepted"),
            }
        }
        let Some(token) = header.and_then(bearer_token) else {
            return Ok(None);
        };
        let key = Sha256::digest(token).into();
        let known = self.users.get(&key);
        if known.is_some() || self.rejected.get(&key).is_some() {
            return Ok(known);
        }
        let status = self
            .ask(
                "authentication.k8s.io/v1",
                "TokenReview",
                json!({ "token": token }),
            )
            .await?;
        let user = status.authenticated.then(|| Arc::new(status.user));
        match &user {
            Some(user) => self.users.put(key, user.clone()),
            None => self.rejected.put(key, ()),
        }
        Ok(user)
    }

    async fn authorize(&self, user: &User, verb: &str, path: &str) -> Result<bool, ApiError> {
        let listed = self.options.always_allowed_users.contains(&user.username);
        if !self.options.authorize || (listed && verb == "get" && path == "/metrics") {
            return Ok(true);
        }
        let spec = json!({
            "user": user.username,
            "uid": user.uid,
            "groups": user.groups,
            "extra": user.extra,
            "nonResourceAttributes": { "verb": verb, "path": path },
        });
        let key = Sha256::digest(spec.to_string()).into();
        let known_allowed = self.allowed.get(&key).is_some();
        if known_allowed || self.denied.get(&key).is_some() {
            return Ok(known_allowed);
        }
        let ReviewStatus { allowed, .. } = self
            .ask("authorization.k8s.io/v1", "SubjectAccessReview", spec)
            .await?;
        if allowed { &self.allowed } else { &self.denied }.put(key, ());
        Ok(allowed)
    }

    async fn ask(
        &self,
        api_version: &str,
        kind: &str,
        spec: Value,
    ) -> Result<ReviewStatus, ApiError> {
        let path = format!("/apis/{api_version}/{}s", kind.to_ascii_lowercase());
        let review = json!({ "apiVersion": api_version, "kind": kind, "spec": spec });
        let attempt = || {
            self.client
                .json::<Review>(Method::POST, &path, Some(&review))
        };
        let answer = within(REVIEW_TIMEOUT, async {
            let _turn = self.reviews.acquire().await;
            with_retries(attempt).await
        });
        Ok(answer.await?.status)
    }
}

async fn with_retries<T, F: Future<Output = Result<T, ApiError>>>(
    attempt: impl Fn() -> F,
) -> Result<T, ApiError> {
    let mut pause = FIRST_RETRY_PAUSE;
    for _ in 1..ATTEMPTS {
        match attempt().await {
            Err(error) if is_transient(&error) || error.code == 500 => {}
            settled => return settled,
        }
        tokio::time::sleep(pause).await;
        pause = pause * 3 / 2;
    }
    attempt().await
}

fn bearer_token(header: &str) -> Option<&str> {
    let (scheme, token) = header.trim().split_once(' ')?;
    (scheme.eq_ignore_ascii_case("bearer") && token.len() <= MAX_TOKEN_BYTES)
        .then(|| token.trim_start())
}

/// A bounded cache, keyed by SHA-256. A hit does not extend an entry's life.
struct Expiring<T> {
    lifetime: Duration,
    entries: Mutex<LruCache<[u8; 32], (T, Expiry)>>,
}

impl<T: Clone> Expiring<T> {
    fn new(lifetime: Duration) -> Self {
        Self {
            lifetime,
            entries: Mutex::new(LruCache::sparse(REMEMBERED)),
        }
    }

    fn get(&self, key: &[u8; 32]) -> Option<T> {
        let (value, expires) = self.entries.lock().get(key)?.clone();
        (!expires.has_passed()).then_some(value)
    }

    fn put(&self, key: [u8; 32], value: T) {
        let expires = Expiry::after(self.lifetime);
        self.entries.lock().put(key, (value, expires));
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn reviews_are_reused_for_their_lifetimes_and_no_longer() {
        // Nothing is sent: the address only has to parse.
        let config = kube::Config::new("http://127.0.0.1:0".parse().unwrap());
        let client = Client::new(config, Default::default(), &Default::default()).unwrap();
        let Reviewer {
            users,
            rejected,
            allowed,
            denied,
            ..
        } = Reviewer::new(client, AuthOptions::default());
        assert_lasts(users, Arc::default(), 60).await;
        assert_lasts(rejected, (), 60).await;
        assert_lasts(allowed, (), 300).await;
        assert_lasts(denied, (), 30).await;
    }

    async fn assert_lasts<T: Clone>(cache: Expiring<T>, value: T, seconds: u64) {
        cache.put([0; 32], value);
        tokio::time::advance(Duration::from_millis(seconds * 1000 - 1)).await;
        assert!(cache.get(&[0; 32]).is_some());
        tokio::time::advance(Duration::from_millis(1)).await;
        assert!(cache.get(&[0; 32]).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_tried_five_times_and_a_refusal_once() {
        for (code, times) in [(503, &[0, 500, 1250, 2375, 4063][..]), (403, &[0])] {
            let (start, attempts) = (Instant::now(), Mutex::new(Vec::new()));
            let attempt = || async {
                attempts.lock().push(start.elapsed().as_millis());
                Err::<(), _>(ApiError::from_response(code, "".into()))
            };
            assert_eq!(with_retries(attempt).await.unwrap_err().code, code);
            assert_eq!(*attempts.lock(), times);
        }
    }

    #[test]
    fn only_a_bearer_token_is_a_token() {
        assert_eq!(bearer_token(" bEaReR  abc "), Some("abc"));
        for header in [
            "",
            "abc",
            "Bearer",
            "Bearer  ",
            "Basic abc",
            &format!("Bearer {}", "a".repeat(70_000)),
        ] {
            assert_eq!(bearer_token(header), None);
        }
    }
}
