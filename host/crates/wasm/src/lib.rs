//! Runs WebAssembly components as controllers.
