use davit_guest::testing::Harness;

use super::*;

#[test]
fn a_config_map_is_labelled_once() -> Result<()> {
    let key = Key::new("default", "colours");
    let data = Some([("sky".into(), "blue".into())].into());
    let mut cluster = Harness::new(setup)?;
    cluster.put(&ConfigMap {
        metadata: key.metadata(),
        data,
        ..Default::default()
    });

    cluster.sync("labeler", &key).outcome?;
    assert_eq!(
        cluster
            .get::<ConfigMap>(&key)
            .unwrap()
            .label("davit.example/keys"),
        Some("1")
    );
    assert_eq!(cluster.sync("labeler", &key).writes, []);
    Ok(())
}
