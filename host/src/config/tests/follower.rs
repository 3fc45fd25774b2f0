use std::{fs, os::unix::fs::symlink, path::PathBuf, time::Duration};

use crate::{
    ComponentConfig,
    config::{Desired, DesiredFollower, expand, resolve},
};

struct Folder(tempfile::TempDir);

impl Folder {
    fn with(files: &[&str]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.path("guests")).unwrap();
        files.iter().for_each(|file| folder.write(file, ""));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes by renaming, since file timestamps do not advance with the paused clock.
    fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(".next"), content).unwrap();
        fs::rename(self.path(".next"), self.path(name)).unwrap();
    }

    fn configure(&self, entries: &str) -> Desired {
        self.write("config.yaml", &format!("components: [{entries}]"));
        Desired {
            fixed: Vec::new(),
            file: Some(self.path("config.yaml")),
        }
    }

    fn guests(&self) -> Desired {
        Desired {
            fixed: vec![self.path("guests").to_str().unwrap().parse().unwrap()],
            file: None,
        }
    }
}

fn names(components: &[ComponentConfig]) -> String {
    components
        .iter()
        .map(|component| &*component.name)
        .collect::<Vec<_>>()
        .join(" ")
}

async fn follow(desired: Desired) -> DesiredFollower {
    DesiredFollower::new(desired.clone(), expand(&desired).await.unwrap().configured)
}

/// The names, or the error, that the follower gives within `millis`.
async fn within(millis: u64, follower: &mut DesiredFollower) -> Option<String> {
    crate::file_events::flush();
    let answer = tokio::time::timeout(Duration::from_millis(millis), follower.next())
        .await
        .ok()?;
    Some(answer.map_or_else(
        |error| error.to_string(),
        |configured| names(&configured.components),
    ))
}

#[tokio::test]
async fn a_directory_is_its_visible_wasm_files() {
    let folder = Folder::with(&[
        "guests/b.wasm",
        "guests/.c.wasm",
        "guests/b.d",
        "guests/..data/a.wasm",
    ]);
    symlink("..data/a.wasm", folder.path("guests/a.wasm")).unwrap();
    symlink("..data/gone.wasm", folder.path("guests/gone.wasm")).unwrap();
    fs::create_dir(folder.path("guests/folder.wasm")).unwrap();
    assert_eq!(names(&resolve(&folder.guests()).await.unwrap()), "a b");

    let pin = format!("sha256:{}", "0".repeat(64));
    let named = folder.configure(&format!(
        "{{name: team, source: guests, workers: 3, digest: '{pin}'}}"
    ));
    let components = resolve(&named).await.unwrap();
    assert_eq!(names(&components), "team-a team-b");
    assert_eq!(
        components[0].source.path(),
        Some(&*folder.path("guests/a.wasm"))
    );
    assert_eq!(
        (components[1].workers, &components[1].digest),
        (Some(3), &Some(pin))
    );
    assert_eq!(resolve(&Folder::with(&[]).guests()).await, Ok(vec![]));
}

#[tokio::test]
async fn a_badly_named_or_clashing_file_does_not_block_the_others() {
    let folder = Folder::with(&["guests/a (copy).wasm", "guests/b.wasm", "guests/c.wasm"]);
    let components = resolve(&folder.configure("{source: guests}, {source: b.wasm}"))
        .await
        .unwrap();
    assert_eq!(names(&components), "c b");
    assert_eq!(components[1].source.path(), Some(&*folder.path("b.wasm")));
}

#[tokio::test(start_paused = true)]
async fn edits_errors_and_repairs_are_each_reported_once_within_a_second() {
    let folder = Folder::with(&[]);
    let mut follower = follow(folder.configure("{source: a.wasm}")).await;
    folder.configure("{ source: 'a.wasm' }");
    assert_eq!(within(5000, &mut follower).await, None);
    for (entries, expected) in [
        ("{source: b.wasm}", "b"),
        ("{sauce: b.wasm}", "unknown key"),
        ("{source: b.wasm}", "b"),
    ] {
        folder.configure(entries);
        assert!(
            within(1000, &mut follower)
                .await
                .unwrap()
                .contains(expected),
            "{entries}"
        );
        assert_eq!(within(5000, &mut follower).await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_half_written_configuration_is_never_reported() {
    let folder = Folder::with(&[]);
    let mut follower = follow(folder.configure("{source: a.wasm}, {source: b.wasm}")).await;
    assert_eq!(within(1000, &mut follower).await, None);
    fs::remove_file(folder.path("config.yaml")).unwrap();
    for part in [
        "",
        "components:\n",
        "components:\n- source: a.wasm\n",
        "components:\n- source: a.wasm\n- source: c.wasm",
    ] {
        assert_eq!(within(450, &mut follower).await, None);
        folder.write("config.yaml", part);
    }
    assert_eq!(within(1000, &mut follower).await.unwrap(), "a c");
}

#[tokio::test(start_paused = true)]
async fn a_new_file_counts_once_it_has_stopped_growing() {
    let folder = Folder::with(&[]);
    let mut follower = follow(folder.guests()).await;
    for length in 1..5 {
        folder.write("guests/a.wasm", &"a".repeat(length));
        assert_eq!(within(450, &mut follower).await, None);
    }
    assert_eq!(within(550, &mut follower).await.unwrap(), "a");
}

#[tokio::test(start_paused = true)]
async fn a_file_or_directory_may_be_away_for_a_moment() {
    let folder = Folder::with(&["guests/a.wasm", "guests/b.wasm"]);
    let mut follower = follow(folder.guests()).await;
    for name in ["guests/a.wasm", "guests"] {
        fs::rename(folder.path(name), folder.path("away")).unwrap();
        assert_eq!(within(1500, &mut follower).await, None);
        fs::rename(folder.path("away"), folder.path(name)).unwrap();
        assert_eq!(within(5000, &mut follower).await, None);
    }
    fs::remove_file(folder.path("guests/a.wasm")).unwrap();
    assert_eq!(within(2300, &mut follower).await.unwrap(), "b");
}

#[tokio::test(start_paused = true)]
async fn moving_an_entry_to_another_directory_removes_nothing_in_between() {
    let folder = Folder::with(&["guests/a.wasm", "next/a.wasm"]);
    let mut follower = follow(folder.configure("{source: guests}")).await;
    assert_eq!(within(1000, &mut follower).await, None);
    folder.configure("{source: next}");
    assert_eq!(within(1000, &mut follower).await.unwrap(), "a");
}

#[tokio::test(start_paused = true)]
async fn plain_files_alone_are_not_polled() {
    let folder = Folder::with(&["a.wasm"]);
    let fixed = vec![folder.path("a.wasm").to_str().unwrap().parse().unwrap()];
    let mut follower = follow(Desired { fixed, file: None }).await;
    assert_eq!(within(5000, &mut follower).await, None);
    assert_eq!(
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks(),
        0
    );
}
