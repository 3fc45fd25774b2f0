//! Runs WebAssembly components as controllers.
//!
//! An [`Engine`] turns a file's bytes into [`Code`]. Code whose `setup` passes with its
//! [`Settings`] becomes a [`Guest`]. The guest's exports serve as a syncer, filters, indexers, a
//! watchdog's checker and webhooks. A guest reaches the world only through the stack of
//! [`Imports`](davit_core::guest::imports::Imports) that it is given.

mod bindings;
mod cache_dir;
mod code;
mod compile;
mod engine;
mod exports;
mod guest;
mod imports;
mod instance;
mod lanes;
mod limiter;
mod pool;
mod process;
mod scheduler;
mod ticker;
mod usage;
mod webhooks;

pub use cache_dir::CacheDir;
pub use code::{Code, LoadError, MAX_COMPONENT_BYTES, digest};
pub use compile::{CompileOptions, compile_as_child};
pub use davit_core::guest::imports::OWN_LEVEL_TARGET;
pub use engine::{Engine, run_guests_on_this_thread};
pub use exports::GuestController;
pub use guest::{Guest, Settings};
pub use process::{Process, ProcessConfig, check_guest_path};
pub use usage::Usage;
