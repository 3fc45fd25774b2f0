//! Wasmtime, and the threads on which guests run.
//!
//! Guests have a Tokio runtime of their own. So the lease, the probes and API traffic never wait
//! for a thread, however many guests are in a busy loop.

use std::{cell::Cell, sync::Arc};

use bytes::Bytes;
use davit_core::{
    guest::limits::{Limit, Limits},
    memory::Budget,
    metrics::Metrics,
    task,
};
use tokio::runtime::{Handle, Runtime};
use tracing::Instrument;
use wasmtime::component::Linker;

use crate::{
    Code, CompileOptions, LoadError, code::check_header, compile::Compiler, instance::State,
    scheduler::FairScheduler, ticker::Ticker,
};

/// The stack space that is left for imports when the guest has used all of its own.
const HOST_STACK_BYTES: usize = 1 << 20;

thread_local! {
    static RUNS_GUESTS: Cell<bool> = const { Cell::new(false) };
}

/// Makes guests that are called from this thread run on it, and not on the guest threads. The
/// webhook server's threads do this, so that no request waits for a thread that syncs.
pub fn run_guests_on_this_thread() {
    RUNS_GUESTS.set(true);
}

/// Compiles and runs guests. Clones share everything.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    linker: Linker<State>,
    compiler: Compiler,
    ticker: Ticker,
    scheduler: Arc<FairScheduler>,
    /// For the threads of [`run_guests_on_this_thread`].
    other_scheduler: Arc<FairScheduler>,
    threads: Handle,
    runtime: Option<Runtime>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A plain drop would block, which is a panic inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// The compiler process must configure Wasmtime as the host does, or the host refuses the code.
pub(crate) fn wasmtime_engine() -> wasmtime::Result<wasmtime::Engine> {
    with_stack(Limits::default().count(Limit::Stack))
}

/// The stack size does not affect the compiled code.
fn with_stack(bytes: usize) -> wasmtime::Result<wasmtime::Engine> {
    let mut config = wasmtime::Config::new();
    config
        .epoch_interruption(true)
        .max_wasm_stack(bytes)
        .async_stack_size(bytes + HOST_STACK_BYTES);
    wasmtime::Engine::new(&config)
}

impl Engine {
    /// Starts the guest threads, one for each core. Only the host-wide `limits` are used here.
    pub fn new(
        options: CompileOptions,
        limits: &Limits,
        metrics: &Metrics,
    ) -> Result<Self, LoadError> {
        Self::within(&Budget::default(), options, limits, metrics)
    }

    /// As [`Self::new`], with the compilers counted against `budget`.
    pub fn within(
        budget: &Budget,
        options: CompileOptions,
        limits: &Limits,
        metrics: &Metrics,
    ) -> Result<Self, LoadError> {
        let start = || -> wasmtime::Result<Shared> {
            let engine = with_stack(limits.count(Limit::Stack))?;
            let mut linker = Linker::new(&engine);
            crate::imports::add_to_linker(&mut linker)?;
            let ticker = Ticker::start(engine.clone())?;
            // One poll of a busy guest takes 10 ms. By default, Tokio checks timers and new tasks
            // only every few dozen polls.
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .thread_name("davit-guest")
                .event_interval(1)
                .global_queue_interval(1)
                .enable_time()
                .build()?;
            let compiler = Compiler::new(engine, options, budget.clone(), metrics);
            let scheduler = FairScheduler::new(runtime.metrics().num_workers());
            Ok(Shared {
                linker,
                compiler,
                ticker,
                scheduler,
                other_scheduler: FairScheduler::new(runtime.metrics().num_workers()),
                threads: runtime.handle().clone(),
                runtime: Some(runtime),
            })
        };
        start()
            .map(|shared| Self(Arc::new(shared)))
            .map_err(|error| LoadError::Engine(format!("{error:#}")))
    }

    /// Compiles a component, or finds it in the cache, and checks its imports and exports.
    /// `digest` is the [`digest`](crate::digest) of `wasm`.
    pub async fn load(&self, wasm: Bytes, digest: &str) -> Result<Code, LoadError> {
        check_header(&wasm)?;
        let component = self.0.compiler.compile(wasm, digest).await?;
        Code::link(self.clone(), &self.0.linker, &component, digest)
    }

    /// Whether the cache folder holds the machine code of the file with this digest.
    pub async fn is_cached(&self, digest: &str) -> bool {
        self.0.compiler.cached(digest).await.is_some()
    }

    /// The runtime of the guests. A controller that runs there calls its guest without changing
    /// threads.
    pub fn threads(&self) -> &Handle {
        &self.0.threads
    }

    /// Runs `future` on the guest threads, within the component's fair share, from whichever
    /// runtime the caller is on. Returns `None` if the future panicked.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        component: &str,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let runs_here = RUNS_GUESTS.get();
        let scheduler = if runs_here {
            &self.0.other_scheduler
        } else {
            &self.0.scheduler
        };
        let future = scheduler.clone().share(component.into(), future);
        if runs_here || Handle::current().id() == self.0.threads.id() {
            return Some(self.0.ticker.during(future).await);
        }
        let engine = self.clone();
        task::spawn_on(
            &self.0.threads,
            async move { engine.0.ticker.during(future).await }.in_current_span(),
        )
        .await
        .ok()
    }
}
