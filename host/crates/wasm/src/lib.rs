//! Runs WebAssembly components as controllers.
//!
//! An [`Engine`] turns a file's bytes into [`Code`]. With its [`Settings`] and a trial `setup` that
//! becomes a [`Guest`], whose exports serve as a syncer, filters, indexers and a watchdog's checker.
//! A guest reaches the world only through the [`Effects`](davit_core::guest::imports::Effects) that it is given.

mod bindings;
mod cache_dir;
mod code;
mod compile;
mod engine;
mod exports;
mod guest;
mod imports;
mod instance;
mod limiter;
mod output;
mod pool;
mod ticker;
mod turns;
mod usage;

pub use cache_dir::CacheDir;
pub use code::{Code, LoadError, MAX_COMPONENT_BYTES, digest};
pub use compile::{CompileOptions, compile_as_child};
pub use engine::Engine;
pub use exports::GuestController;
pub use guest::{Guest, Settings};
pub use output::OWN_LEVEL_TARGET;
pub use usage::Usage;
