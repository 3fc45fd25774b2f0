use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::*;
use crate::{
    ResourceType,
    guest::{
        declaration::{
            AdmissionOperation, ConversionDeclaration, Declaration, WebhookDeclaration,
            WebhookRule, WebhookType,
        },
        grants::{Grant, Grants, Namespaces, Rule, WebhookGrants},
    },
};

fn object() -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "a", "name": "m", "labels": {"x": "1"}}})
}

fn review(changes: Value) -> Bytes {
    let mut request = json!({
        "uid": "7",
        "resource": {"group": "", "version": "v1", "resource": "configmaps"},
        "namespace": "a",
        "name": "m",
        "operation": "CREATE",
        "object": object(),
    });
    json_patch::merge(&mut request, &changes);
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        .to_string()
        .into()
}

fn request(changes: Value) -> AdmissionRequest {
    AdmissionRequest::of_review(&review(changes)).unwrap()
}

fn response(
    decision: Decision,
    type_: WebhookType,
    request: &AdmissionRequest,
) -> Result<Value, String> {
    let outcome = Verdict {
        decision,
        warnings: Vec::new(),
    }
    .check(request, type_)
    .map_err(|error| error.to_string())?;
    let mut review: Value = serde_json::from_slice(&outcome.to_review(request).unwrap()).unwrap();
    Ok(review["response"].take())
}

fn bytes(value: Value) -> Vec<u8> {
    value.to_string().into()
}

fn config_maps() -> WebhookRule {
    WebhookRule::new(
        ResourceType::namespaced("v1", "ConfigMap", "configmaps"),
        &[AdmissionOperation::Create],
    )
}

#[test]
fn a_malformed_review_gets_a_short_error() {
    let changes = [
        json!({"uid": ""}),
        json!({"operation": "x".repeat(100_000)}),
        json!({"object": null}),
        json!({"object": [1]}),
        json!({"operation": "UPDATE"}),
        json!({"operation": "DELETE"}),
    ];
    let texts = [
        "",
        "null",
        "{",
        r#"{"apiVersion":"v1","kind":"AdmissionReview","request":{}}"#,
    ];
    let nested = Bytes::from("[".repeat(100_000));
    for body in changes
        .map(review)
        .into_iter()
        .chain(texts.map(Bytes::from))
        .chain([nested])
    {
        assert!(AdmissionRequest::of_review(&body).unwrap_err().len() < 400);
        assert!(ConversionRequest::of_review(&body).unwrap_err().len() < 400);
    }
}

#[test]
fn a_replaced_object_and_a_patch_give_the_same_answer() {
    let (request, mut changed) = (request(json!({})), object());
    changed["data"] = json!({"k": "v"});
    let patch = json!([{"op": "add", "path": "/data", "value": {"k": "v"}}]);
    for decision in [
        Decision::Replace(bytes(changed)),
        Decision::Patch(bytes(patch.clone())),
    ] {
        let response = response(decision, WebhookType::Mutating, &request).unwrap();
        let sent = BASE64_STANDARD
            .decode(response["patch"].as_str().unwrap())
            .unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&sent).unwrap(), patch);
        assert_eq!(
            [&response["uid"], &response["patchType"]],
            ["7", "JSONPatch"]
        );
    }
    let unchanged = response(
        Decision::Replace(bytes(object())),
        WebhookType::Mutating,
        &request,
    );
    assert_eq!(unchanged, Ok(json!({"uid": "7", "allowed": true})));
}

#[test]
fn an_answer_that_the_api_server_would_choke_on_is_a_failure() {
    let (create, delete) = (
        request(json!({})),
        request(json!({"operation": "DELETE", "oldObject": object(), "object": null})),
    );
    let patch = |operation: Value| Decision::Patch(bytes(json!([operation])));
    let add = || patch(json!({"op": "add", "path": "/data", "value": {}}));
    for (decision, type_, request, cause) in [
        (add(), WebhookType::Validating, &create, "cannot change"),
        (add(), WebhookType::Mutating, &delete, "no object"),
        (
            patch(json!({"op": "remove", "path": "/none"})),
            WebhookType::Mutating,
            &create,
            "does not apply",
        ),
        (
            patch(json!({"op": "copy", "from": "/metadata", "path": "/a"})),
            WebhookType::Mutating,
            &create,
            "`copy`",
        ),
        (
            patch(json!({"op": "replace", "path": "/metadata/namespace", "value": "b"})),
            WebhookType::Mutating,
            &create,
            "changed /metadata/namespace",
        ),
        (
            Decision::Replace(b"[]".into()),
            WebhookType::Mutating,
            &create,
            "changed /apiVersion",
        ),
        (
            Decision::Deny(b"{".into()),
            WebhookType::Validating,
            &create,
            "not JSON",
        ),
    ] {
        let error = response(decision, type_, request).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_denial_keeps_only_what_a_status_can_hold() {
    let status = json!({"message": "no", "code": 200, "reason": 1, "details": {"causes": [{"field": "a", "message": []}]}});
    let response = response(
        Decision::Deny(bytes(status)),
        WebhookType::Validating,
        &request(json!({})),
    );
    let status = json!({"message": "no", "code": 403, "details": {"causes": [{"field": "a"}]}});
    assert_eq!(
        response,
        Ok(json!({"uid": "7", "allowed": false, "status": status}))
    );
}

#[test]
fn a_request_is_for_a_webhook_only_within_its_rules_and_selector() {
    let mut webhook = WebhookDeclaration::new("w", WebhookType::Validating, vec![config_maps()]);
    webhook.object_selector = "x=1".parse().unwrap();
    assert!(request(json!({})).is_for(&webhook));
    for changes in [
        json!({"resource": {"resource": "secrets"}}),
        json!({"namespace": ""}),
        json!({"subResource": "status"}),
        json!({"operation": "UPDATE", "oldObject": object()}),
        json!({"object": {"metadata": {"labels": {"x": "2"}}}}),
    ] {
        assert!(!request(changes.clone()).is_for(&webhook), "{changes}");
    }
}

#[test]
fn grants_narrow_what_a_webhook_sees() {
    let line = |verbs: &[&str]| Rule::new("", "configmaps", verbs);
    let grants = |namespaces: &[&str], rule: Option<Rule>| {
        let namespaces: Vec<_> = namespaces.iter().map(|name| name.to_string()).collect();
        WebhookGrants::new(
            &namespaces,
            rule.map(|rule| vec![Grant::Rule(rule)]).as_deref(),
        )
    };
    let mut named = line(&["validate"]);
    named.names = vec!["other".into()];
    let namespace = request(json!({"resource": {"resource": "namespaces"}, "name": "a"}));
    let map = request(json!({}));
    for (grants, request, is_allowed) in [
        (grants(&[], None), &map, true),
        (grants(&["a"], None), &map, true),
        (grants(&["b"], None), &map, false),
        (grants(&[], Some(line(&["validate"]))), &map, true),
        (grants(&[], Some(line(&["*", "mutate"]))), &map, false),
        (grants(&[], Some(named)), &map, false),
        (grants(&[], None), &namespace, true),
        (grants(&["a"], None), &namespace, false),
        (
            grants(&["a"], Some(Rule::new("", "namespaces", &["validate"]))),
            &namespace,
            true,
        ),
    ] {
        assert_eq!(
            grants.allow(WebhookType::Validating, request, request.name()),
            is_allowed,
            "{grants:?}"
        );
    }
    assert_eq!(
        grants(&["a"], None).reach(WebhookType::Mutating, &config_maps()),
        Namespaces::listed(&["a".into()])
    );
}

#[test]
fn a_declaration_needs_the_verbs_of_its_webhooks() {
    let kind = json!({"group": "a.example", "version": "v1", "kind": "A", "plural": "as", "namespaced": true});
    let declaration = Declaration::parse(&bytes(json!({
        "webhooks": [{"name": "w", "type": "mutating", "rules": [{"resource": kind, "operations": ["CREATE"]}]}],
        "conversions": [{"resource": kind, "versions": ["v1", "v2"]}],
    })))
    .unwrap();
    let needed = Grant::needed_by(&declaration);
    assert_eq!(
        needed,
        [Grant::Rule(Rule::new(
            "a.example",
            "as",
            &["mutate", "convert"]
        ))]
    );
    Grants::admit(&declaration, &[], Some(&needed)).unwrap();
    let wildcard = [Grant::Rule(Rule::new("*", "*", &["*"]))];
    assert!(
        Grants::admit(&declaration, &[], Some(&wildcard))
            .unwrap_err()
            .contains(&needed[0].to_string())
    );
    assert!(
        Grants::admit(&declaration, &["a".into()], None)
            .unwrap_err()
            .contains("all namespaces")
    );
}

#[tokio::test]
async fn a_converted_object_must_be_the_same_object_in_the_wanted_version() {
    struct Merges(Value);
    #[async_trait]
    impl Converter for Merges {
        async fn convert(
            &self,
            object: Bytes,
            _: &str,
            _: Instant,
        ) -> Result<Vec<u8>, WebhookError> {
            let mut object = serde_json::from_slice(&object).unwrap();
            json_patch::merge(&mut object, &self.0);
            Ok(bytes(object))
        }
    }

    let object = json!({"apiVersion": "a.example/v1", "kind": "A", "metadata": {"name": "n"}});
    let request =
        ConversionRequest::new("7".into(), "a.example/v2".into(), [bytes(object).into()]).unwrap();
    let kind = ResourceType::namespaced("a.example/v1", "A", "as");
    assert!(request.is_for(&ConversionDeclaration::new(kind.clone(), &["v1", "v2"])));
    assert!(!request.is_for(&ConversionDeclaration::new(kind, &["v1", "v3"])));
    for (change, is_valid) in [
        (json!({"apiVersion": "a.example/v2", "spec": 1}), true),
        (json!({"spec": 1}), false),
        (
            json!({"apiVersion": "a.example/v2", "metadata": {"name": "other"}}),
            false,
        ),
    ] {
        assert_eq!(
            request
                .convert(&Merges(change), Instant::now())
                .await
                .is_ok(),
            is_valid
        );
    }
}
