//! From Wasm to machine code.
//!
//! Cranelift keeps tens of megabytes after a compile, and a bug in Cranelift would crash the
//! process. So the host compiles in a child process if [`CompileOptions::command`] is set.

mod cache;
mod child;

use std::{ffi::OsString, path::PathBuf, sync::Arc, time::Duration};

use bytes::Bytes;
pub use child::compile_as_child;
use davit_core::{
    memory::{Budget, Group},
    metrics::Metrics,
    task,
};
use prometheus::IntCounter;
use tokio::sync::Semaphore;
use wasmtime::component::Component;

use self::cache::CodeCache;
use crate::LoadError;

/// Two, so that one large component does not hold up every small one.
const CONCURRENT_COMPILES: usize = 2;
/// Each thread of a compiler holds the function that it works on, so threads cost memory.
const MAX_THREADS: usize = 8;
const ROOM_PER_THREAD: u64 = 128 << 20;
/// The memory of a compile in this process cannot be measured, and is estimated from the input.
const BYTES_PER_INPUT_BYTE: u64 = 16;

/// How components are compiled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompileOptions {
    /// A program and its arguments that run [`compile_as_child`]. Without one, the default,
    /// components are compiled in this process.
    pub command: Option<(PathBuf, Vec<OsString>)>,
    /// Where machine code is kept between runs. By default no code is kept.
    pub cache_dir: Option<PathBuf>,
    /// Past this size the least recently used code is removed from the cache; 512 MiB by default.
    pub cache_bytes: u64,
    /// How long one compile may take; 5 min by default.
    pub timeout: Duration,
}

impl Default for CompileOptions {
    fn default() -> Self {
        Self {
            command: None,
            cache_dir: None,
            cache_bytes: 512 << 20,
            timeout: Duration::from_secs(300),
        }
    }
}

pub(crate) struct Compiler {
    engine: wasmtime::Engine,
    cache: Option<Arc<CodeCache>>,
    options: CompileOptions,
    budget: Budget,
    slots: Arc<Semaphore>,
    compiles: IntCounter,
}

impl Compiler {
    pub(crate) fn new(
        engine: wasmtime::Engine,
        options: CompileOptions,
        budget: Budget,
        metrics: &Metrics,
    ) -> Self {
        let cache = options.cache_dir.as_deref().and_then(|dir| {
            let opened = CodeCache::open(dir, &engine, options.cache_bytes);
            if let Err(error) = &opened {
                let dir = dir.display();
                tracing::warn!(%dir, %error, "compiled code is not cached; see --cache-dir");
            }
            opened.ok()
        });
        let compiles = metrics.counters(
            "davit_compiles_total",
            "Components that were compiled rather than found in the cache.",
            &[],
        );
        Self {
            engine,
            cache: cache.map(Arc::new),
            options,
            budget,
            slots: Arc::new(Semaphore::new(CONCURRENT_COMPILES)),
            compiles: compiles.with_label_values::<&str>(&[]),
        }
    }

    pub(crate) async fn compile(&self, wasm: Bytes, digest: &str) -> Result<Component, LoadError> {
        if let Some(component) = self.cached(digest).await {
            return Ok(component);
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = threads_for(self.budget.room(), cores);
        let compile = |slots, threads| self.compile_in_slots(wasm.clone(), digest, slots, threads);
        retry_in_less_memory(threads, compile).await
    }

    async fn compile_in_slots(
        &self,
        wasm: Bytes,
        digest: &str,
        slots: usize,
        threads: usize,
    ) -> Result<Component, LoadError> {
        let slots = Arc::new(self.slots.clone().acquire_many_owned(slots as u32).await);
        // The same file may have been compiled under another name meanwhile.
        if let Some(component) = self.cached(digest).await {
            return Ok(component);
        }
        self.compiles.inc();
        let compiled = tokio::time::timeout_at(
            task::after(self.options.timeout),
            self.precompile(wasm, &self.budget.compiler(), threads, slots.clone()),
        )
        .await;
        let machine_code =
            compiled.map_err(|_| LoadError::CompileTimeout(self.options.timeout))??;

        let (engine, cache, digest) = (self.engine.clone(), self.cache.clone(), digest.to_owned());
        let (loaded, not_stored) = blocking(move || {
            let not_stored = cache
                .as_ref()
                .and_then(|cache| cache.store(&digest, &machine_code).err());
            // Prefer to map the cached file, so that only the pages that run become resident.
            let loaded = cache
                .and_then(|cache| cache.load(&digest))
                .map_or_else(|| deserialize(&engine, &machine_code), Ok);
            (loaded, not_stored)
        })
        .await?;
        if let Some(error) = not_stored {
            tracing::warn!(%error, "compiled code was not cached; see --cache-dir");
        }
        loaded.map_err(|error| LoadError::Compiler(format!("its output does not load: {error:#}")))
    }

    pub(crate) async fn cached(&self, digest: &str) -> Option<Component> {
        let (cache, digest) = (self.cache.clone()?, digest.to_owned());
        blocking(move || cache.load(&digest)).await.ok()?
    }

    /// A compile in this process cannot be stopped, so it keeps `slots` and its memory past its
    /// deadline.
    async fn precompile(
        &self,
        wasm: Bytes,
        group: &Group,
        threads: usize,
        slots: impl Send + 'static,
    ) -> Result<Vec<u8>, LoadError> {
        let lease = group.lease().await;
        if let Some((program, arguments)) = &self.options.command {
            let room = group.budget().room();
            return child::run(program, arguments, wasm, threads, room, &lease).await;
        }
        let estimate = wasm.len() as u64 * BYTES_PER_INPUT_BYTE;
        (lease.grow(estimate).await).map_err(LoadError::CompileMemory)?;
        let engine = self.engine.clone();
        blocking(move || {
            let _held = (slots, lease);
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
            pool.map_err(|error| LoadError::Compiler(error.to_string()))?
                .install(|| engine.precompile_component(&wasm))
                .map_err(|error| LoadError::Invalid(describe(&error)))
        })
        .await?
    }
}

/// `compile` takes the number of slots to occupy and the number of threads.
async fn retry_in_less_memory<T, F: Future<Output = Result<T, LoadError>>>(
    threads: usize,
    compile: impl Fn(usize, usize) -> F,
) -> Result<T, LoadError> {
    match compile(1, threads).await {
        // The least memory is needed with one thread, and with no other compiler running.
        Err(LoadError::CompileMemory(shortage)) if threads > 1 || !shortage.is_too_large => {
            compile(CONCURRENT_COMPILES, 1).await
        }
        result => result,
    }
}

/// How many threads a compiler gets when the budget has `room` bytes for it.
fn threads_for(room: u64, cores: usize) -> usize {
    let affordable = (room / ROOM_PER_THREAD).clamp(1, MAX_THREADS as u64);
    cores.min(affordable as usize)
}

fn describe(error: &wasmtime::Error) -> String {
    davit_core::text::truncate(&error.root_cause().to_string(), 512).into()
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, LoadError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| LoadError::Compiler(error.to_string()))
}

#[allow(unsafe_code)]
fn deserialize(engine: &wasmtime::Engine, machine_code: &[u8]) -> wasmtime::Result<Component> {
    // SAFETY: these bytes are Wasmtime's own output: straight from our compiler, or from a file
    // that only this user can write and whose checksum matches.
    unsafe { Component::deserialize(engine, machine_code) }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, future::ready};

    use davit_core::memory::Marks;

    use super::*;

    #[tokio::test]
    async fn a_compile_without_room_is_tried_once_more_alone_unless_that_cannot_help() {
        let budget = Budget::new(Marks::of_size(100 << 20), &Default::default());
        let alone = (CONCURRENT_COMPILES, 1);
        for (threads, is_too_large, expected) in [
            (4, true, vec![(1, 4), alone]),
            (1, false, vec![(1, 1), alone]),
            (1, true, vec![(1, 1)]),
        ] {
            let attempts = RefCell::new(Vec::new());
            let compile = |slots, threads| {
                attempts.borrow_mut().push((slots, threads));
                let mut shortage = budget.compiler().waited_too_long();
                shortage.is_too_large = is_too_large;
                ready(Err::<(), _>(LoadError::CompileMemory(shortage)))
            };
            let result = retry_in_less_memory(threads, compile).await;
            assert!(matches!(result, Err(LoadError::CompileMemory(_))));
            assert_eq!(attempts.into_inner(), expected);
        }
    }

    #[test]
    fn a_compiler_has_no_more_threads_than_cores_or_memory_allow() {
        for (mebibytes, cores, threads) in [
            (0, 64, 1),
            (255, 64, 1),
            (256, 64, 2),
            (1 << 20, 64, 8),
            (1 << 20, 3, 3),
        ] {
            let granted = threads_for(mebibytes << 20, cores);
            assert_eq!(granted, threads, "{mebibytes} MiB and {cores} cores");
        }
    }
}
