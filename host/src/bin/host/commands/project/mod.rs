//! What a folder holds, and how to build it.

mod go;

use std::{
    fs,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::Context;
use davit_core::text::check_plain_name;
use davit_host::Error;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use tokio::process::Command;

pub(super) use self::go::GoFlags;
use self::go::GoProject;

const TARGET: &str = "wasm32-wasip2";
/// rustup may first have to fetch the toolchain that a project names.
const TOOL_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Project {
    pub(super) name: String,
    pub(super) folder: PathBuf,
    /// The folders that hold the project's source files.
    pub(super) sources: Vec<PathBuf>,
    /// The component file that a build writes.
    pub(super) output: PathBuf,
    recipe: Recipe,
}

enum Recipe {
    Command(&'static [&'static str]),
    Go(GoProject),
}

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
    target_directory: PathBuf,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    manifest_path: PathBuf,
    targets: Vec<Target>,
    dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    crate_types: Vec<String>,
}

#[derive(Deserialize)]
struct Dependency {
    path: Option<PathBuf>,
}

impl Project {
    pub(super) async fn open(folder: &Path, go: &GoFlags) -> Result<Self, Error> {
        let project = match folder.canonicalize() {
            Err(error) => Err(format!("{error}; name a project's folder")),
            Ok(path) if !path.is_dir() => {
                Err("it is not a folder; to run a built file, use `host --component`".into())
            }
            Ok(path) if path.join("Cargo.toml").is_file() => Self::rust(path).await,
            Ok(path) if path.join("go.mod").is_file() => Self::go(path, go).await,
Ok(path) if path.join("pyproject.toml").is_file() => Self::python(path),
            Ok(_) => Err(
                "it has no Cargo.toml, go.mod or pyproject.toml; make a project with `host new NAME`"
                    .into(),
            ),
        };
        project
            .and_then(|project| check_plain_name(&project.name).map(|()| project))
            .map_err(|problem| {
                let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
                Error::Options(format!("cannot build {}: {problem}", folder.display()))
            })
    }

    async fn rust(folder: PathBuf) -> Result<Self, String> {
        let metadata = tool_output(
            &folder,
            "cargo",
            &["metadata", "--no-deps", "--format-version", "1"],
        )
        .await?;
        let metadata: Metadata = serde_json::from_str(&metadata)
            .map_err(|error| format!("cannot read cargo's metadata: {error}"))?;
        let package = metadata
            .packages
            .into_iter()
            .find(|package| package.manifest_path.parent() == Some(&folder));
        let package =
            package.ok_or("its Cargo.toml is a workspace's; name the folder of one guest")?;
        let library = package
            .targets
            .iter()
            .find(|target| target.crate_types.iter().any(|kind| kind == "cdylib"));
        let library = library
            .ok_or(r#"it is no guest, since its Cargo.toml lacks crate-type = ["cdylib"]"#)?;

        let standard_library = tool_output(
            &folder,
            "rustc",
            &["--print", "target-libdir", "--target", TARGET],
        )
        .await?;
        if !Path::new(standard_library.trim_end()).is_dir() {
            return Err(format!(
                "Rust's Wasm target is missing; run `rustup target add {TARGET}`"
            ));
        }
        let file = format!("{TARGET}/release/{}.wasm", library.name.replace('-', "_"));
        let elsewhere = package
            .dependencies
            .into_iter()
            .filter_map(|dependency| dependency.path)
            .filter(|path| !path.starts_with(&folder));
        Ok(Self {
            name: package.name,
            sources: elsewhere.chain([folder.clone()]).collect(),
            output: metadata.target_directory.join(file),
            recipe: Recipe::Command(&["cargo", "build", "--release", "--lib", "--target", TARGET]),
            folder,
        })
    }

    fn python(folder: PathBuf) -> Result<Self, String> {
        let text = fs::read_to_string(folder.join("pyproject.toml"))
            .map_err(|error| format!("cannot read its pyproject.toml: {error}"))?;
        let table = text
            .lines()
            .skip_while(|line| line.trim() != "[project]")
            .skip(1);
        let mut fields = table
            .take_while(|line| !line.starts_with('['))
            .filter_map(|line| line.split_once('='));
        let name = fields
            .find(|(key, _)| key.trim() == "name")
            .and_then(|(_, value)| value.split(['"', '\'']).nth(1));
        let name = name.filter(|_| folder.join("build.sh").is_file()).ok_or(
            "a Python project needs a build.sh, and a name in its pyproject.toml; \
             see `host new NAME --language python`",
        )?;
        Ok(Self {
            name: name.into(),
            sources: vec![folder.clone()],
            output: folder.join(format!("target/{name}.wasm")),
            recipe: Recipe::Command(&["bash", "build.sh"]),
            folder,
        })
    }

    /// Builds straight into `file`, if the language's tools have no place of their own.
    pub(super) fn prefer_output(&mut self, file: &Path) {
        if let Recipe::Go(_) = self.recipe {
            self.output = file.into();
        }
    }

    /// Says whether the build succeeded. Dropping the future kills the build and its child
    /// processes.
    pub(super) async fn build(&self) -> anyhow::Result<bool> {
        match &self.recipe {
            Recipe::Command(words) => {
                succeeds(
                    Command::new(words[0])
                        .args(&words[1..])
                        .current_dir(&self.folder),
                )
                .await
            }
            Recipe::Go(go) => go.build(&self.folder, &self.output).await,
        }
    }
}

async fn succeeds(command: &mut Command) -> anyhow::Result<bool> {
    let child = command.stdin(Stdio::null()).process_group(0).spawn();
    let mut child = child
        .with_context(|| format!("cannot run {}", command.as_std().get_program().display()))?;
    let mut group = ProcessGroup(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    let status = child.wait().await?;
    // The build has exited and its process id may be reused, so do not kill the group.
    group.0 = None;
    Ok(status.success())
}

/// A host that follows `path` never sees half of the file.
pub(super) fn replace_file(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let replace = || {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        file.write_all(content)?;
        anyhow::Ok(file.persist(path).map(drop)?)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Runs a tool such as cargo or go, and returns its output.
async fn tool_output(folder: &Path, program: &str, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .current_dir(folder)
        .env("CARGO_TERM_COLOR", "never")
        .stdin(Stdio::null());
    let output = tokio::time::timeout(TOOL_TIMEOUT, command.kill_on_drop(true).output())
        .await
        .map_err(|_| format!("{program} did not answer within {TOOL_TIMEOUT:?}"))?
        .map_err(|error| {
            let source = if program == "go" {
                "Go from https://go.dev/dl"
            } else {
                "Rust from https://rustup.rs"
            };
            format!("cannot run {program}: {error}; install {source}")
        })?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        // Drop the error's source excerpt, which is unreadable on one line.
        let is_margin = |c: char| c == ' ' || c.is_ascii_digit();
        let prose = stderr
            .lines()
            .filter(|line| !line.trim_start_matches(is_margin).starts_with('|'));
        let words: Vec<_> = prose
            .flat_map(str::split_whitespace)
            .filter(|word| *word != "error:")
            .collect();
        return Err(format!("{program} says: {}", words.join(" ")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
