use davit_guest::testing::Harness;

use super::*;

#[test]
fn the_sample_is_greeted_once() -> Result<()> {
    let key = Key::new("default", "hello");
    let mut sample: ConfigMap = serde_saphyr::from_str(include_str!("../samples/hello.yaml"))?;
    sample.metadata.namespace = Some("default".into());
    let mut cluster = Harness::new(setup)?;
    cluster.put(&sample);

    cluster.sync(NAME, &key).outcome?;
    let data = cluster.get::<ConfigMap>(&key).unwrap().data.unwrap();
    assert_eq!(data["greeting"], "Hello, world!");
    assert_eq!(cluster.sync(NAME, &key).writes, []);
    Ok(())
}
