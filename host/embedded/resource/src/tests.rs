use davit_guest::{serde_json::Value, testing::Harness};
use kube::CustomResourceExt;

use super::*;

#[test]
fn the_sample_is_greeted_once() -> Result<()> {
    let key = Key::new("default", "hello");
    let mut sample: Object = serde_saphyr::from_str(include_str!("../samples/hello.yaml"))?;
    sample.metadata.namespace = Some("default".into());
    let mut cluster = Harness::new(setup)?;
    cluster.put(&sample);

    cluster.sync(NAME, &key).outcome?;
    let status = cluster.get::<Object>(&key).unwrap().status.unwrap();
    assert_eq!(status.greeting, "Hello, world!");
    assert!(status.conditions.is_true("Ready"));
    assert_eq!(cluster.sync(NAME, &key).writes, []);
    Ok(())
}

#[test]
fn the_crd_matches_the_types() -> Result<()> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/crd.yaml");
    if std::env::var_os("UPDATE_CRD").is_some() {
        std::fs::write(path, serde_saphyr::to_string(&Object::crd())?)?;
    }
    let written: Value = serde_saphyr::from_str(&std::fs::read_to_string(path)?)?;
    assert_eq!(written, json!(Object::crd()), "run with UPDATE_CRD=1");
    Ok(())
}
