//! Tiny guests, and files that are almost guests. They compile in milliseconds.

use serde_json::{Value, json};

/// A guest with a fixed declaration, whose syncs succeed and do nothing.
pub struct WatGuest {
    declaration: Value,
    imports: String,
    items: String,
    helper: Option<String>,
    on_setup: String,
    on_sync: String,
}

impl WatGuest {
    /// One controller, `main`, with the initial key `name`. It needs no cluster.
    pub fn with_key(name: &str) -> Self {
        Self::declaring(json!({"controllers": [{"name": "main", "initialKeys": [{"name": name}]}]}))
    }

    /// One controller, `main`, that syncs each object of a namespaced kind at version `v1`.
    pub fn watching(group: &str, kind: &str, plural: &str) -> Self {
        let resource = json!({
            "group": group,
            "version": "v1",
            "kind": kind,
            "plural": plural,
            "namespaced": true,
        });
        let watch = json!({"name": plural, "resource": resource, "triggers": ["ownKey"]});
        Self::declaring(json!({"controllers": [{"name": "main", "watches": [watch]}]}))
    }

    pub fn declaring(declaration: Value) -> Self {
        Self {
            declaration,
            imports: String::new(),
            items: String::new(),
            helper: None,
            on_setup: String::new(),
            on_sync: String::new(),
        }
    }

    /// Instructions that `setup` runs first, such as `unreachable` or `(loop br 0)`.
    pub fn on_setup(self, instructions: &str) -> Self {
        Self {
            on_setup: instructions.into(),
            ..self
        }
    }

    /// More of the core module, such as a second memory or a start function.
    pub fn with_items(self, items: &str) -> Self {
        Self {
            items: items.into(),
            ..self
        }
    }

    /// Lets the code call `$helper`, a core function of this `signature` that `definitions` give to
    /// the component.
    pub fn with_helper(self, definitions: &str, signature: &str) -> Self {
        Self {
            imports: definitions.into(),
            helper: Some(signature.into()),
            ..self
        }
    }

    /// Instructions that each sync runs first.
    pub fn on_sync(self, instructions: &str) -> Self {
        Self {
            on_sync: instructions.into(),
            ..self
        }
    }

    pub fn build(&self) -> Vec<u8> {
        let Self {
            declaration,
            imports,
            items,
            helper,
            on_setup,
            on_sync,
        } = self;
        let (import_helper, pass_helper) =
            helper.as_ref().map_or_else(Default::default, |signature| {
                (
                    format!(r#"(import "host" "helper" (func $helper {signature}))"#),
                    r#"(export "helper" (func $helper))"#,
                )
            });
        let declaration = declaration.to_string();
        let (length, escaped) = (
            declaration.len(),
            declaration.bytes().map(|byte| format!("\\{byte:02x}")),
        );
        let escaped: String = escaped.collect();
        // In memory: the outcome `done` at 0, setup's result at 16, a key's parts at 1024, the
        // declaration at 2048.
        let text = format!(
            r#"(component
                (import "davit:controller/context@0.1.0" (instance $context (export "call" (type (sub resource)))))
                {imports}
                (alias export $context "call" (type $call))
                (core func $drop (canon resource.drop $call))
                (core module $code
                    (import "host" "drop" (func $drop (param i32)))
                    {import_helper}
                    (memory (export "memory") 1)
                    {items}
                    (global $slot (mut i32) (i32.const 1024))
                    (data (i32.const 2048) "{escaped}")
                    (func (export "realloc") (param i32 i32 i32 i32) (result i32)
                        (global.set $slot (i32.xor (global.get $slot) (i32.const 512)))
                        (global.get $slot))
                    (func (export "setup") (param $call i32) (result i32)
                        {on_setup}
                        (call $drop (local.get $call))
                        (i32.store (i32.const 20) (i32.const 2048))
                        (i32.store (i32.const 24) (i32.const {length}))
                        (i32.const 16))
                    (func (export "sync") (param $call i32) (param i32 i32 i32 i32) (result i32)
                        {on_sync}
                        (call $drop (local.get $call))
                        (i32.const 0)))
                (core instance $guest
                    (instantiate $code (with "host" (instance (export "drop" (func $drop)) {pass_helper}))))
                (alias core export $guest "memory" (core memory $memory))
                (alias core export $guest "realloc" (core func $realloc))
                (type $key (record (field "namespace" string) (field "name" string)))
                (type $outcome (variant (case "done") (case "again-after" u64) (case "requeue" string)
                    (case "failed" string) (case "terminal" string)))
                (func $setup (param "call" (borrow $call)) (result (result (list u8) (error string)))
                    (canon lift (core func $guest "setup") (memory $memory)))
                (func $sync (param "call" (borrow $call)) (param "key" $key) (result $outcome)
                    (canon lift (core func $guest "sync") (memory $memory) (realloc $realloc)))
                (instance $setup (export "setup" (func $setup)))
                (instance $reconciler
                    (export "key" (type $key)) (export "outcome" (type $outcome)) (export "sync" (func $sync)))
                (export "davit:controller/setup@0.1.0" (instance $setup))
                (export "davit:controller/reconciler@0.1.0" (instance $reconciler)))"#
        );
        wat::parse_str(text).unwrap()
    }
}

/// What the target wasm32-wasip1 gives.
pub fn core_module() -> Vec<u8> {
    wat::parse_str(r#"(module (memory (export "memory") 1) (func (export "_start")))"#).unwrap()
}

/// What a crate with a `main` gives.
pub fn cli_command() -> Vec<u8> {
    let text = r#"(component
        (core module $code (func (export "run") (result i32) (i32.const 0)))
        (core instance $command (instantiate $code))
        (func $run (result (result)) (canon lift (core func $command "run")))
        (instance $run (export "run" (func $run)))
        (export "wasi:cli/run@0.2.0" (instance $run)))"#;
    wat::parse_str(text).unwrap()
}

/// A guest that imports `davit:controller/teleport`, as if from a later release.
pub fn needing_a_newer_host() -> Vec<u8> {
    let imports =
        r#"(import "davit:controller/teleport@0.1.99" (instance (export "beam" (func))))"#.into();
    WatGuest {
        imports,
        ..WatGuest::with_key("one")
    }
    .build()
}

/// A guest that declares no workers.
pub fn with_an_invalid_declaration() -> Vec<u8> {
    WatGuest::declaring(json!({"controllers": [{"name": "main", "workers": 0}]})).build()
}

/// Files that must not load, each with the cause and the remedy that the refusal names.
pub fn unloadable() -> Vec<(Vec<u8>, [&'static str; 2])> {
    const BUILD: &str = "--target wasm32-wasip2";
    let mut half = WatGuest::with_key("one").build();
    half.truncate(half.len() / 2);
    vec![
        (half, ["damaged or incomplete", "copy or build it again"]),
        (vec![], ["the file is empty", BUILD]),
        (b"#!/bin/sh\n".into(), ["not WebAssembly", BUILD]),
        (core_module(), ["a core module", BUILD]),
        (
            cli_command(),
            ["it exports wasi:cli/run", "davit_guest::export!"],
        ),
        (
            needing_a_newer_host(),
            ["davit:controller/teleport", "upgrade the host"],
        ),
        (
            with_an_invalid_declaration(),
            ["controllers[0].workers", "1 to 256"],
        ),
    ]
}
