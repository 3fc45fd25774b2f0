//! A compiled component that fits this host, and the reasons why a file may not be one.

use std::{fmt::Write, sync::Arc, time::Duration};

use davit_core::{guest::declaration::DeclarationError, guest::limits::Limit};
use sha2::{Digest, Sha256};
use wasmtime::component::{Component, InstancePre, Linker};

use crate::{Engine, bindings::exported, instance::State};

/// The largest value that the `componentSize` limit can have.
pub const MAX_COMPONENT_BYTES: u64 = Limit::ComponentSize.maximum();

const HOW_TO_BUILD: &str = "build the guest with `cargo build --release --target wasm32-wasip2`";

/// Why a file cannot serve as a controller.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// Wasmtime or its threads could not be set up.
    #[error("cannot start the Wasm engine: {0}")]
    Engine(String),
    /// The file has no bytes.
    #[error("the file is empty; {HOW_TO_BUILD}")]
    Empty,
    /// The file lacks Wasm's magic number.
    #[error("the file is not WebAssembly; {HOW_TO_BUILD} and name the .wasm file that this makes")]
    NotWasm,
    /// The file is a core module, not a component.
    #[error(
        "the file is a core module, as wasm32-wasip1 and wasm32-unknown-unknown give, \
         and not a component; {HOW_TO_BUILD}"
    )]
    CoreModule,
    /// The component does not validate.
    #[error("the component is damaged or incomplete ({0}); copy or build it again")]
    Invalid(String),
    /// The compiler could not be run, or died.
    #[error("the compiler failed: {0}")]
    Compiler(String),
    /// The compiler did not get the memory that it needs.
    #[error("the compiler ran out of memory: {0}, or build a smaller component")]
    CompileMemory(davit_core::memory::Shortage),
    /// The compiler took too long.
    #[error(
        "compiling took more than {0:?}; give the host more CPU, or a longer --compile-timeout"
    )]
    CompileTimeout(Duration),
    /// The component was built for another WIT world.
    #[error(
        "the component is not a Davit controller: it exports {exports}, and {problem}; \
         build a library (cdylib) against the world davit:controller/controller, \
         as `davit_guest::export!` does"
    )]
    OtherWorld {
        /// What the component exports.
        exports: String,
        /// What is missing or different.
        problem: String,
    },
    /// The component imports something that this host lacks.
    #[error(
        "the component needs an import that this host lacks ({0}); \
         upgrade the host, or build against this host's WIT"
    )]
    Imports(String),
    /// The guest's start-up code or `setup` trapped, ran too long, or returned an error.
    #[error("the guest's `setup` failed: {0}")]
    Setup(String),
    /// The guest's declaration is invalid.
    #[error(transparent)]
    Declaration(#[from] DeclarationError),
    /// The declaration needs an optional export that the component lacks.
    #[error(
        "the declaration uses {feature}, but the component does not export \
         davit:controller/{export}; export it, or declare less"
    )]
    MissingExport {
        /// What the declaration uses.
        feature: &'static str,
        /// The interface that the feature needs.
        export: &'static str,
    },
}

/// `sha256:` and the hexadecimal SHA-256 of `bytes`.
pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex(&Sha256::digest(bytes)))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

/// Recognises the common mistakes without starting a compiler.
pub(crate) fn check_header(wasm: &[u8]) -> Result<(), LoadError> {
    match wasm {
        [] => Err(LoadError::Empty),
        [0, b'a', b's', b'm', _, _, 0, 0, ..] => Err(LoadError::CoreModule),
        [0, b'a', b's', b'm', ..] => Ok(()),
        _ => Err(LoadError::NotWasm),
    }
}

/// Machine code, linked and ready to be instantiated. Clones share it.
#[derive(Clone)]
pub struct Code(pub(crate) Arc<Linked>);

pub(crate) struct Linked {
    pub(crate) engine: Engine,
    pub(crate) digest: String,
    wit_version: String,
    pub(crate) pre: InstancePre<State>,
    pub(crate) setup: exported::setup::GuestIndices,
    pub(crate) reconciler: Option<exported::reconciler::GuestIndices>,
    pub(crate) admission: Option<exported::admission::GuestIndices>,
    pub(crate) conversion: Option<exported::conversion::GuestIndices>,
    pub(crate) filter: Option<exported::filter::GuestIndices>,
    pub(crate) indexer: Option<exported::indexer::GuestIndices>,
    pub(crate) checker: Option<exported::checker::GuestIndices>,
}

impl Code {
    pub(crate) fn link(
        engine: Engine,
        linker: &Linker<State>,
        component: &Component,
        digest: &str,
    ) -> Result<Self, LoadError> {
        let kind = component.component_type();
        let names: Vec<&str> = kind
            .exports(linker.engine())
            .map(|(name, _)| name)
            .collect();
        let other_world = |problem: String| {
            let exports = if names.is_empty() {
                "nothing".into()
            } else {
                names[..names.len().min(8)].join(", ")
            };
            LoadError::OtherWorld {
                exports: davit_core::text::truncate(&exports, 512).into(),
                problem,
            }
        };
        // Check this before linking. A component of another world usually has other imports too,
        // and a link error would hide the real cause.
        let Some(wit_version) = names
            .iter()
            .find_map(|name| name.strip_prefix("davit:controller/setup@"))
        else {
            return Err(other_world("lacks davit:controller/setup".into()));
        };
        let pre = linker
            .instantiate_pre(component)
            .map_err(|error| LoadError::Imports(format!("{error:#}")))?;
        let admission = exported::admission::GuestIndices::new(&pre).ok();
        let conversion = exported::conversion::GuestIndices::new(&pre).ok();
        Ok(Self(Arc::new(Linked {
            engine,
            digest: digest.into(),
            wit_version: wit_version.into(),
            setup: exported::setup::GuestIndices::new(&pre)
                .map_err(|error| other_world(format!("there is {error}")))?,
            reconciler: match exported::reconciler::GuestIndices::new(&pre) {
                Ok(reconciler) => Some(reconciler),
                Err(_) if admission.is_some() || conversion.is_some() => None,
                Err(error) => return Err(other_world(format!("there is {error}"))),
            },
            admission,
            conversion,
            filter: exported::filter::GuestIndices::new(&pre).ok(),
            indexer: exported::indexer::GuestIndices::new(&pre).ok(),
            checker: exported::checker::GuestIndices::new(&pre).ok(),
            pre,
        })))
    }

    /// The [`digest`] of the file that the code was compiled from.
    pub fn digest(&self) -> &str {
        &self.0.digest
    }

    /// The version of `davit:controller` that the guest was built against.
    pub fn wit_version(&self) -> &str {
        &self.0.wit_version
    }
}
