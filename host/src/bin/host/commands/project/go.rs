//! Builds a Go operator. The SDK's own build command compiles a core module, in a temporary Go
//! workspace so that the project stays as it is, and this makes a component of that.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use serde_json::Value;
use tokio::process::Command;
use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
};
use wit_component::{ComponentEncoder, StringEncoding, embed_component_metadata};
use wit_parser::{Resolve, SourceMap};

use super::{Project, Recipe, replace_file, succeeds, tool_output};
use crate::{
    commands::embedded::{GO_SDK, WIT},
    flags::default_cache_dir,
};

/// It requires nothing, so that the project alone decides the versions of all modules.
const SDK_MODULE: &str = "module davit.example/sdk\n\ngo 1.25.0\n";
const WORLD: &str = "world go { include operator; export filter; export indexer; }";

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Go")]
pub(crate) struct GoFlags {
    /// The folder of the main package, if the project has several
    #[arg(long = "main", value_name = "DIR")]
    main_package: Option<String>,
    /// Do without a part that cannot work in a component: cgo, exec, sockets, or what a refusal names
    #[arg(long, value_name = "PART")]
    leave_out: Vec<String>,
}

pub(super) struct GoProject {
    flags: GoFlags,
    /// The project's module, and the others of its own workspace.
    modules: Vec<PathBuf>,
    /// The `replace` lines of that workspace, as flags of `go work edit`.
    replacements: Vec<String>,
    /// The user's `GOFLAGS`.
    go_flags: String,
}

impl Project {
    pub(super) async fn go(folder: PathBuf, flags: &GoFlags) -> Result<Self, String> {
        let go = async |arguments: &[&str]| tool_output(&folder, "go", arguments).await;
        let module = go(&["mod", "edit", "-json"]).await?;
        let module: Value = serde_json::from_str(&module).map_err(|error| error.to_string())?;
        let mut required = module["Require"].as_array().into_iter().flatten();
        if !required.any(|module| module["Path"] == "sigs.k8s.io/controller-runtime") {
            return Err("its go.mod does not require sigs.k8s.io/controller-runtime".into());
        }
        let is_version = |part: &str| {
            part.strip_prefix('v')
                .is_some_and(|rest| rest.parse::<u32>().is_ok())
        };
        let mut parts = module["Module"]["Path"]
            .as_str()
            .unwrap_or_default()
            .rsplit('/');
        let name = parts.find(|part| !is_version(part)).unwrap_or_default();
        let modules = go(&["list", "-m", "-mod=readonly", "-f", "{{.Dir}}"]).await?;
        let modules = Vec::from_iter(modules.lines().map(PathBuf::from));
        let go_flags = go(&["env", "GOFLAGS"]).await?;
        let replacements = match go(&["env", "GOWORK"]).await?.trim() {
            "" | "off" => Vec::new(),
            file => replacements(Path::new(file), &go(&["work", "edit", "-json"]).await?)?,
        };

        // Nothing is written into the project.
        let id = &davit_wasm::digest(folder.as_os_str().as_encoded_bytes())[7..23];
        let builds = default_cache_dir()
            .unwrap_or_else(std::env::temp_dir)
            .join("go-builds");
        Ok(Self {
            name: name.into(),
            output: builds.join(format!("{id}/{name}.wasm")),
            sources: modules.clone(),
            recipe: Recipe::Go(GoProject {
                flags: flags.clone(),
                modules,
                replacements,
                go_flags: go_flags.trim().into(),
            }),
            folder,
        })
    }
}

fn replacements(go_work: &Path, json: &str) -> Result<Vec<String>, String> {
    let workspace: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let flag = |line: &Value| {
        let (old, new) = (line["Old"]["Path"].as_str()?, line["New"]["Path"].as_str()?);
        let old = line["Old"]["Version"]
            .as_str()
            .map_or(old.into(), |version| format!("{old}@{version}"));
        Some(match line["New"]["Version"].as_str() {
            Some(version) => format!("-replace={old}={new}@{version}"),
            None => format!("-replace={old}={}", go_work.parent()?.join(new).display()),
        })
    };
    let lines = workspace["Replace"].as_array().into_iter().flatten();
    Ok(lines.filter_map(flag).collect())
}

impl GoProject {
    pub(super) async fn build(&self, folder: &Path, output: &Path) -> anyhow::Result<bool> {
        let workspace = tempfile::Builder::new().prefix("davit-build-").tempdir()?;
        let work = workspace.path().canonicalize()?;
        for (path, text) in GO_SDK.iter().chain(&[("go.mod", SDK_MODULE)]) {
            replace_file(&work.join("sdk").join(path), text.as_bytes())?;
        }
        let go = |folder: &Path| {
            let mut command = Command::new("go");
            command
                .current_dir(folder)
                .env("GOWORK", work.join("go.work"));
            // The build command itself runs on this machine.
            command
                .env("GOFLAGS", format!("{} -mod=readonly", self.go_flags))
                .env_remove("GOOS")
                .env_remove("GOARCH");
            command
        };
        let (mut init, mut build, module) = (go(&work), go(folder), work.join("module.wasm"));
        init.args(["work", "init", "./sdk"]).args(&self.modules);
        let mut edit = go(&work);
        edit.args(["work", "edit", "-fmt"]).args(&self.replacements);
        build
            .args([
                "run",
                "-trimpath",
                "-buildvcs=false",
                "davit.example/sdk/cmd/build",
                "-project",
            ])
            .arg(folder)
            .arg("-output")
            .arg(&module);
        build.args(
            self.flags
                .main_package
                .iter()
                .map(|main| format!("-main={main}")),
        );
        build.args(
            self.flags
                .leave_out
                .iter()
                .map(|part| format!("-leave-out={part}")),
        );
        if !(succeeds(&mut init).await?
            && succeeds(&mut edit).await?
            && succeeds(&mut build).await?)
        {
            return Ok(false);
        }
        let component =
            tokio::task::spawn_blocking(move || componentize(fs::read(module)?)).await?;
        replace_file(
            output,
            &component.context("cannot make a component of the Go module")?,
        )?;
        Ok(true)
    }
}

fn componentize(mut module: Vec<u8>) -> anyhow::Result<Vec<u8>> {
    let (mut sources, mut resolve) = (SourceMap::new(), Resolve::default());
    for (path, text) in WIT
        .iter()
        .filter(|(path, _)| path.ends_with(".wit"))
        .chain(&[("go.wit", WORLD)])
    {
        sources.push(Path::new(path), *text);
    }
    let package = resolve.push_group(sources.parse().map_err(|(_, error)| anyhow!("{error}"))?)?;
    let world = resolve.select_world(&[package], Some("go"))?;
    embed_component_metadata(&mut module, &resolve, world, StringEncoding::UTF8)?;
    ComponentEncoder::default()
        .module(&module)?
        .adapter(
            WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME,
            WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
        )?
        .encode()
}
