//! Label selectors, compared with how a real API server evaluates them.

use davit_core::{
    ResourceType,
    cache::{LabelSelector, Target},
};
use davit_properties::{LABEL_VALUES, LABELS, check_parser, label_selectors};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt, api::ListParams};
use serde_json::{Map, json};

use crate::support::Cluster;

#[test]
fn the_host_and_the_api_server_take_the_same_selectors_and_select_the_same_objects() {
    let Some(cluster) = Cluster::shared() else {
        return;
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (maps, objects) = runtime.block_on(async {
        let namespace = cluster.namespace().await;
        // Each label takes each value once, and is absent once.
        let choices = LABEL_VALUES.len() + 1;
        for number in 0..choices {
            let value = |place: usize| {
                LABEL_VALUES
                    .get((number + place) % choices)
                    .map(|value| json!(value))
            };
            let labels: Map<_, _> = LABELS
                .iter()
                .zip(0..)
                .filter_map(|(label, place)| Some(((*label).into(), value(place)?)))
                .collect();
            let object = json!({"metadata": {"name": format!("map-{number}"), "labels": labels}});
            cluster
                .create(
                    &format!("/api/v1/namespaces/{namespace}/configmaps"),
                    object,
                )
                .await;
        }
        let all = Target::new(ResourceType::namespaced("v1", "ConfigMap", "configmaps"))
            .in_namespace(&namespace);
        (
            Api::<ConfigMap>::namespaced(cluster.client(), &namespace),
            cluster.admin().list_live(&all).await.unwrap(),
        )
    });
    let served = |selector: &str| match runtime
        .block_on(maps.list(&ListParams::default().labels(selector)))
    {
        Ok(list) => Some(list.iter().map(ResourceExt::name_any).collect::<Vec<_>>()),
        Err(kube::Error::Api(status)) if status.code == 400 => None,
        Err(error) => panic!("{error}"),
    };

    check_parser(300, label_selectors(), |text| {
        let selector = text.parse::<LabelSelector>().ok();
        let selected = selector.as_ref().map(|selector| {
            objects
                .iter()
                .filter(|object| selector.matches(object))
                .map(|object| object.key().name().to_owned())
                .collect::<Vec<_>>()
        });
        // The server stops reading at a NUL, and trips over two empty values at the end of a set.
        if !text.contains('\0') && !text.replace(char::is_whitespace, "").contains(",,)") {
            assert_eq!(selected, served(&text));
        }
        selector
            .inspect(|selector| {
                assert_eq!(
                    selected,
                    served(&selector.to_string()),
                    "sent as {selector}"
                )
            })
            .is_some()
    });
}
