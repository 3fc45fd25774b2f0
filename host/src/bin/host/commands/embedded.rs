//! The files that the binary carries, from `host/embedded`.

macro_rules! embedded {
    ($($part:literal),+) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/embedded/", $($part),+))
    };
}

pub(super) use embedded;

/// Each path within a folder, and its text.
macro_rules! folder {
    ($folder:literal: $($path:literal),+ $(,)?) => {
        &[$(($path, embedded!($folder, "/", $path))),+]
    };
}

pub(super) type Folder = &'static [(&'static str, &'static str)];

pub(super) const RUST: Folder = folder!("rust": "src/lib.rs", "src/tests.rs", "samples/hello.yaml");
pub(super) const RESOURCE: Folder = folder!("resource":
    "src/lib.rs", "src/resource.rs", "src/tests.rs", "samples/hello.yaml", "crd.yaml",
);
pub(super) const PYTHON: Folder = folder!("python":
    "src/controller.py", "src/greetings.py", "src/test_greetings.py", "build.sh", "pyproject.toml",
);
pub(super) const WIT: Folder = folder!("linked/wit":
    "declaration.schema.json", "exports.wit", "imports.wit", "types.wit", "world.wit",
);
/// A test checks this list against the folder. A build script could make the list, but then every
/// edit of the SDK would rebuild the host library.
pub(super) const SDK: Folder = folder!("linked/sdk-src":
    "admission.rs", "declare/conversion.rs", "declare/crd.rs", "declare/webhook.rs",
    "testing/webhook_tests.rs", "testing/webhooks.rs",
    "api.rs", "cache.rs", "conditions.rs", "context.rs", "error.rs", "helpers.rs", "http.rs",
    "json.rs", "lib.rs", "object.rs", "owners.rs", "report.rs", "declare/controller.rs",
    "declare/mod.rs", "declare/permission.rs", "declare/watch.rs", "testing/harness_tests.rs",
    "testing/host.rs", "testing/logs.rs", "testing/mod.rs", "testing/recording.rs",
    "testing/selector.rs",
    "testing/store.rs", "testing/tests.rs", "testing/triggers.rs", "unknown_fields/mod.rs",
    "unknown_fields/pairing.rs", "unknown_fields/tests.rs", "wasm/host.rs", "wasm/http.rs",
    "wasm/logger.rs", "wasm/mod.rs",
);

pub(super) const GO: Folder = folder!("go":
    "main.go", "controller.go", "controller_test.go", "go.mod", "go.sum", "config/rbac/role.yaml",
);
pub(super) const GO_SDK: Folder = folder!("linked/go-sdk":
    "api.go", "cache.go", "call.go", "cmd/build/kustomize.go",
    "cmd/build/main.go", "cmd/build/manifests.go",
    "cmd/build/packages.go", "cmd/build/patch.go", "cmd/build/trim.go", "cmd/build/unsupported.go",
    "cmd/build/webhooks.go", "controller.go", "conversion.go", "declaration.go", "decoded.go",
    "discovery.go", "events.go", "events_current.go", "events_older.go", "fields.go",
    "internal/histogram/histogram.go", "internal/kinds/builtin.txt", "internal/kinds/kinds.go",
    "internal/project/project.go", "internal/wit/exports.go", "internal/wit/imports.go",
    "internal/wit/memory.go", "internal/wit/reports.go", "log.go", "manager.go", "mapper.go",
    "metrics.go", "reader.go", "run.go", "scopes.go", "series.go", "settings.go", "sources.go",
    "transport.go", "upkeep.go", "webhooks.go",
);
