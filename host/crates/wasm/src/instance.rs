//! One instance of a guest, and the state behind its imports.

use std::sync::Arc;

use davit_core::{
    gate::Interruption,
    guest::{
        imports::{Export, Imports, Invocation, StdStream},
        limits::{Limit, Quota},
    },
    memory::{Lease, Shortage},
};
use parking_lot::Mutex;
use tokio::{sync::OwnedSemaphorePermit, time::Instant};
use wasmtime::{
    Store, Trap, UpdateDeadline, WasmBacktrace,
    component::{Resource, ResourceTable, ResourceTableError},
};
use wasmtime_wasi::{I32Exit, WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use crate::{
    Code, Settings,
    bindings::{exported, wit},
    imports::{CurrentInvocation, HttpHooks, LineWriter, Listings, StdioHandle},
    limiter::Limiter,
};

/// The most HTTP header data that one handle can hold.
pub(crate) const MAX_HEADER_BYTES: usize = 64 << 10;

pub(crate) struct State {
    pub(crate) invocation: CurrentInvocation,
    /// The current invocation while the instance is idle, so that no finished sync is kept alive.
    setup: Arc<Invocation>,
    pub(crate) quota: Arc<Quota>,
    pub(crate) lines: Arc<Mutex<LineWriter>>,
    pub(crate) panic_message: Option<String>,
    pub(crate) listings: Listings,
    /// Drawn on first use, and then fixed for the instance.
    pub(crate) insecure_seed: Option<(u64, u64)>,
    pub(crate) table: ResourceTable,
    http_hooks: HttpHooks,
    limiter: Limiter,
    wasi: WasiCtx,
    http: WasiHttpCtx,
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView {
            ctx: &mut self.wasi,
            table: &mut self.table,
        }
    }
}

impl WasiHttpView for State {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView {
            hooks: &mut self.http_hooks,
            table: &mut self.table,
            ctx: &mut self.http,
        }
    }
}

/// Why an export did not return. The instance is dropped after any of these.
#[derive(Debug, thiserror::Error)]
pub(crate) enum InvocationError {
    #[error("the guest ran past its deadline")]
    Deadline,
    #[error(transparent)]
    Interrupted(Interruption),
    /// The first line is the cause, and the rest a backtrace.
    #[error("{0}")]
    Trapped(String),
}

impl InvocationError {
    /// Counts a missed deadline as a hit of `limit`, and names that limit in the error.
    pub(crate) fn attribute_to(self, limit: Limit, quota: &Quota) -> Self {
        match self {
            Self::Deadline => Self::Trapped(format!("{self}: {}", quota.hit(limit))),
            other => other,
        }
    }
}

impl From<&Shortage> for InvocationError {
    /// A call that gave way to others is interrupted, which is no evidence against its revision.
    fn from(shortage: &Shortage) -> Self {
        if shortage.is_own_fault {
            Self::Trapped(shortage.to_string())
        } else {
            Self::Interrupted(Interruption::Memory(shortage.to_string()))
        }
    }
}

pub(crate) struct Exports {
    pub(crate) reconciler: Option<exported::reconciler::Guest>,
    pub(crate) admission: Option<exported::admission::Guest>,
    pub(crate) conversion: Option<exported::conversion::Guest>,
    pub(crate) filter: Option<exported::filter::Guest>,
    pub(crate) indexer: Option<exported::indexer::Guest>,
    pub(crate) checker: Option<exported::checker::Guest>,
}

pub(crate) struct Instance {
    pub(crate) store: Store<State>,
    pub(crate) exports: Exports,
    /// After `store`, so that the memory counts until it has been freed.
    pub(crate) lease: Arc<Lease>,
    /// Held during a call, in a lane whose calls take turns.
    pub(crate) turn: Option<OwnedSemaphorePermit>,
}

/// The `call` resource that exports borrow. Its methods use the current invocation, so the handle's
/// value does not matter.
pub(crate) fn call_handle() -> Resource<wit::context::Call> {
    Resource::new_borrow(0)
}

impl Instance {
    /// Creates an instance and runs its `setup`. Returns the instance and the result of `setup`.
    pub(crate) async fn start(
        code: &Code,
        settings: &Settings,
        imports: Arc<dyn Imports>,
        lease: Arc<Lease>,
        deadline: Instant,
    ) -> Result<(Self, Result<Vec<u8>, String>), InvocationError> {
        let code = &*code.0;
        let quota = settings.quota.clone();
        let setup = Arc::new(Invocation::new(
            imports,
            Arc::default(),
            Export::Setup,
            deadline,
        ));
        let invocation = CurrentInvocation::new(setup.clone());
        let lines = Arc::new(Mutex::new(LineWriter::new(invocation.clone())));
        let mut wasi = WasiCtx::builder();
        wasi.stdout(StdioHandle(lines.clone(), StdStream::Stdout))
            .stderr(StdioHandle(lines.clone(), StdStream::Stderr));
        wasi.allow_tcp(false)
            .allow_udp(false)
            .allow_ip_name_lookup(false);
        settings
            .process
            .apply_to(&mut wasi, &settings.component)
            .map_err(|error| InvocationError::Trapped(format!("{error:#}")))?;
        let mut table = ResourceTable::new();
        table.set_max_capacity(quota.limits().count(Limit::Handles));
        let mut http = WasiHttpCtx::new();
        http.set_field_size_limit(MAX_HEADER_BYTES);
        let state = State {
            limiter: Limiter::new(quota.clone(), settings.usage.clone(), lease.clone()),
            http_hooks: HttpHooks::new(invocation.clone(), quota.clone()),
            invocation,
            setup,
            quota: quota.clone(),
            lines,
            panic_message: None,
            listings: Listings::default(),
            insecure_seed: None,
            wasi: wasi.build(),
            http,
            table,
        };
        let mut store = Store::new(code.pre.engine(), state);
        store.limiter_async(|state| &mut state.limiter);
        store.set_hostcall_fuel(quota.limits().count(Limit::ValueSize));
        store.set_max_component_handles(quota.limits().count(Limit::Handles));
        store.epoch_deadline_callback(|store| match store.data().invocation.get().interruption() {
            Some(cause) => Err(cause.into()),
            None => {
                crate::scheduler::slice_is_used_up();
                Ok(UpdateDeadline::Yield(1))
            }
        });
        store.set_epoch_deadline(1);

        let started = async {
            let instance = code.pre.instantiate_async(&mut store).await?;
            macro_rules! load {
                ($($export:ident),*) => {
                    Exports {
                        $($export: code.$export.as_ref().map(|at| at.load(&mut store, &instance)).transpose()?),*
                    }
                };
            }
            let exports = load!(reconciler, admission, conversion, filter, indexer, checker);
            let declaration = code
                .setup
                .load(&mut store, &instance)?
                .call_setup(&mut store, call_handle())
                .await?;
            Ok((exports, declaration))
        };
        let result = started.await;
        let (exports, declaration) = end_invocation(store.data_mut(), result)?;
        let instance = Self {
            store,
            exports,
            lease,
            turn: None,
        };
        Ok((instance, declaration))
    }

    /// Lets go of the imports that served `setup`. They may hold the guest that keeps this instance.
    pub(crate) fn idle_on(&mut self, imports: Arc<dyn Imports>) {
        let state = self.store.data_mut();
        state.setup = Arc::new(Invocation::new(
            imports,
            Arc::default(),
            Export::Setup,
            Instant::now(),
        ));
        state.invocation.replace(state.setup.clone());
    }

    pub(crate) fn begin_invocation(&mut self, invocation: Invocation) {
        self.store.data().invocation.replace(Arc::new(invocation));
        self.store.set_epoch_deadline(1);
    }
}

/// Releases everything that belonged to the invocation, and turns a trap into a readable error.
pub(crate) fn end_invocation<T>(
    state: &mut State,
    result: wasmtime::Result<T>,
) -> Result<T, InvocationError> {
    // Commands such as `host inspect` show only the error of a `setup`, and not its log.
    let is_setup = matches!(state.invocation.get().export(), Export::Setup);
    let dropped_stderr = state.lines.lock().end_invocation(is_setup);
    state.listings.end_invocation();
    state.invocation.replace(state.setup.clone()).end();
    let panic_message = state.panic_message.take();
    result.map_err(|error| match error.downcast_ref::<Interruption>() {
        Some(Interruption::Deadline) => InvocationError::Deadline,
        Some(cause) => InvocationError::Interrupted(cause.clone()),
        None => {
            if let Some(shortage) = error.downcast_ref::<Shortage>() {
                return shortage.into();
            }
            let cause = match (exceeded_limit(&error), panic_message) {
                (Some(limit), _) => state.quota.hit(limit).to_string(),
                (None, Some(message)) => message.replace('\n', " "),
                (None, None) => {
                    let cause = error
                        .downcast_ref::<Trap>()
                        .map_or_else(|| error.root_cause().to_string(), Trap::to_string);
                    // A guest without the SDK explains its trap on stderr.
                    dropped_stderr.into_iter().fold(cause, |cause, end| {
                        format!("{cause}\nthe end of its stderr: {end}")
                    })
                }
            };
            let backtrace = error
                .downcast_ref::<WasmBacktrace>()
                .filter(|_| !error.is::<I32Exit>())
                .map(describe_backtrace)
                .unwrap_or_default();
            InvocationError::Trapped(format!(
                "{cause}{}",
                davit_core::text::truncate(&backtrace, 8 << 10)
            ))
        }
    })
}

/// The limit that caused `error`, if any. Two of Wasmtime's errors have no public type, so they are
/// recognised by their text.
fn exceeded_limit(error: &wasmtime::Error) -> Option<Limit> {
    let cause = error.root_cause().to_string();
    if matches!(error.downcast_ref::<Trap>(), Some(Trap::StackOverflow)) {
        Some(Limit::Stack)
    } else if matches!(
        error.downcast_ref::<ResourceTableError>(),
        Some(ResourceTableError::Full)
    ) || cause.ends_with("store handle limit exceeded")
    {
        Some(Limit::Handles)
    } else {
        cause
            .contains("fuel allocated for hostcalls")
            .then_some(Limit::ValueSize)
    }
}

/// Leaves out the frames that every panic has.
fn describe_backtrace(backtrace: &WasmBacktrace) -> String {
    const PANIC_FRAMES: [&str; 6] = [
        "!abort",
        "::abort",
        "::panicking::",
        "rust_panic",
        "rust_begin_unwind",
        "__rust_",
    ];
    let text = backtrace.to_string();
    let frames = text
        .lines()
        .skip(1)
        .skip_while(|frame| PANIC_FRAMES.iter().any(|name| frame.contains(name)));
    frames.fold("\nbacktrace:".into(), |text, frame| {
        format!("{text}\n{}", frame.trim())
    })
}
