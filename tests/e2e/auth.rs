//! Delegated authentication and authorization against a real API server.

use davit_cluster::{AuthOptions, Client, ClientOptions, Refusal, Reviewer};
use davit_core::metrics::Metrics;
use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::support::{Cluster, Fault, Proxy, User, config_from, rule};

async fn reviewer(cluster: Cluster, configure: impl FnOnce(&mut AuthOptions)) -> (Reviewer, Proxy) {
    let rules = [
        rule("authentication.k8s.io", "tokenreviews", "create"),
        rule("authorization.k8s.io", "subjectaccessreviews", "create"),
    ];
    let proxy = Proxy::start(cluster.user(&rules).await.kubeconfig()).await;
    let client = Client::new(
        config_from(proxy.kubeconfig()),
        ClientOptions::default(),
        &Metrics::default(),
    )
    .unwrap();
    let mut options = AuthOptions::default();
    configure(&mut options);
    (Reviewer::new(client, options), proxy)
}

async fn scraper(cluster: Cluster) -> User {
    let (non_resource_urls, verbs) = (Some(vec!["/metrics".into()]), vec!["get".into()]);
    cluster
        .user(&[PolicyRule {
            non_resource_urls,
            verbs,
            ..PolicyRule::default()
        }])
        .await
}

async fn ask(reviewer: &Reviewer, token: &str, method: &str, path: &str) -> Result<(), Refusal> {
    reviewer
        .review(&[], Some(&format!("Bearer {token}")), method, path)
        .await
}

fn refusal(status: u16, message: &str) -> Result<(), Refusal> {
    Err(Refusal {
        status,
        message: message.into(),
    })
}

fn denial(user: &str) -> Result<(), Refusal> {
    refusal(403, &format!("Authorization denied for user {user}"))
}

#[tokio::test]
async fn only_a_valid_token_with_access_to_the_path_passes_and_each_review_is_reused() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let (scraper, stranger) = (scraper(cluster).await, cluster.user(&[]).await);
    let (reviewer, proxy) = reviewer(cluster, |_| {}).await;
    for _ in 0..2 {
        assert_eq!(
            reviewer.review(&[], None, "GET", "/metrics").await,
            refusal(401, "Unauthorized")
        );
        assert_eq!(
            ask(&reviewer, "nonsense", "GET", "/metrics").await,
            refusal(401, "Unauthorized")
        );
        assert_eq!(
            ask(&reviewer, scraper.token(), "GET", "/metrics").await,
            Ok(())
        );
        assert_eq!(
            ask(&reviewer, scraper.token(), "POST", "/metrics").await,
            denial(&scraper.username())
        );
        assert_eq!(
            ask(&reviewer, scraper.token(), "GET", "/status").await,
            denial(&scraper.username())
        );
        assert_eq!(
            ask(&reviewer, stranger.token(), "GET", "/metrics").await,
            denial(&stranger.username())
        );
        let reviews = ["tokenreviews", "subjectaccessreviews"]
            .map(|kind| proxy.requests(|request| request.is("create", kind)).len());
        assert_eq!(reviews, [3, 4]);
    }
}

#[tokio::test]
async fn a_review_that_fails_refuses_the_request_and_is_not_remembered() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let (scraper, (reviewer, proxy)) = (scraper(cluster).await, reviewer(cluster, |_| {}).await);
    let _refusals = ["tokenreviews", "subjectaccessreviews"].map(|kind| {
        proxy.once(
            move |request| request.is("create", kind),
            Fault::status(403, "Forbidden"),
        )
    });
    let scrape = || ask(&reviewer, scraper.token(), "GET", "/metrics");
    assert_eq!(scrape().await, refusal(500, "Authentication failed"));
    assert_eq!(
        scrape().await,
        refusal(
            500,
            &format!("Authorization for user {} failed", scraper.username())
        )
    );
    let blip = proxy.once(|_| true, Fault::status(503, "ServiceUnavailable"));
    assert_eq!((scrape().await, blip.hits()), (Ok(()), 1));
}

#[tokio::test]
async fn an_always_allowed_user_may_get_metrics_and_nothing_else() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let (listed, other) = (cluster.user(&[]).await, cluster.user(&[]).await);
    let (reviewer, _proxy) = reviewer(cluster, |options| {
        options.always_allowed_users.push(listed.username())
    })
    .await;
    assert_eq!(
        ask(&reviewer, listed.token(), "GET", "/metrics").await,
        Ok(())
    );
    for (user, method, path) in [
        (&listed, "PUT", "/metrics"),
        (&listed, "GET", "/metrics/"),
        (&other, "GET", "/metrics"),
    ] {
        assert_eq!(
            ask(&reviewer, user.token(), method, path).await,
            denial(&user.username())
        );
    }
}

#[tokio::test]
async fn each_review_can_be_turned_off() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let (scraper, stranger) = (scraper(cluster).await, cluster.user(&[]).await);

    let (any_user, _proxy) = reviewer(cluster, |options| options.authorize = false).await;
    assert_eq!(
        ask(&any_user, stranger.token(), "GET", "/metrics").await,
        Ok(())
    );
    assert_eq!(
        ask(&any_user, "nonsense", "GET", "/metrics").await,
        refusal(401, "Unauthorized")
    );

    let (anonymous, _proxy) = reviewer(cluster, |options| options.authenticate = false).await;
    assert_eq!(
        ask(&anonymous, scraper.token(), "GET", "/metrics").await,
        denial("system:anonymous")
    );
    // Every cluster lets unauthenticated users get this path.
    assert_eq!(anonymous.review(&[], None, "GET", "/healthz").await, Ok(()));

    let (open, proxy) = reviewer(cluster, |options| {
        (options.authenticate, options.authorize) = (false, false)
    })
    .await;
    assert_eq!(
        (
            open.review(&[], None, "GET", "/metrics").await,
            proxy.requests(|_| true).len()
        ),
        (Ok(()), 0)
    );
}
