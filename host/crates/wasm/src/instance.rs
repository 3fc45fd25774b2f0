//! One instance of a guest, and the state behind its imports.

use std::sync::Arc;

use davit_core::{
    controller::SyncContext,
    gate::Interruption,
    guest::imports::{ApiError, Effects},
    guest::limits::{Limit, Quota},
    watchdog::Watchdogs,
};
use parking_lot::Mutex;
use tokio::time::Instant;
use wasmtime::{
    Store, Trap, UpdateDeadline, WasmBacktrace,
    component::{Resource, ResourceTable, ResourceTableError},
};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use crate::{
    Code, Settings,
    bindings::{exported, wit},
    imports::{Guards, Listings, Outbound},
    limiter::Limiter,
    output::{Channel, Output, Stream},
};

/// Each handle can hold this much of HTTP headers.
const MAX_HEADER_BYTES: usize = 64 << 10;

/// What a call may reach. An import that needs a part which is absent fails.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    pub(crate) controller: Option<Arc<str>>,
    pub(crate) effects: Option<Arc<dyn Effects>>,
    pub(crate) watchdogs: Option<Watchdogs>,
    pub(crate) sync: Option<SyncContext>,
}

impl Scope {
    pub(crate) fn effects(&self) -> Result<&Arc<dyn Effects>, ApiError> {
        self.effects.as_ref().ok_or_else(|| {
            ApiError::host(
                ApiError::UNAVAILABLE,
                "`setup` and indexers cannot reach outside the guest",
            )
        })
    }

    pub(crate) fn sync(&self) -> Result<&SyncContext, ApiError> {
        self.sync
            .as_ref()
            .ok_or_else(|| ApiError::host(ApiError::INTERRUPTED, "this is possible only in a sync"))
    }
}

pub(crate) struct State {
    pub(crate) settings: Arc<Settings>,
    pub(crate) revision: String,
    pub(crate) scope: Scope,
    pub(crate) deadline: Instant,
    pub(crate) output: Arc<Mutex<Output>>,
    pub(crate) panic_message: Option<String>,
    pub(crate) listings: Listings,
    pub(crate) guards: Guards,
    outbound: Outbound,
    limiter: Limiter,
    wasi: WasiCtx,
    http: WasiHttpCtx,
    table: ResourceTable,
}

impl State {
    fn interruption(&self) -> Option<Interruption> {
        let revoked = self
            .scope
            .sync
            .as_ref()
            .and_then(|sync| sync.permit().check().err());
        revoked.or((Instant::now() >= self.deadline).then_some(Interruption::Deadline))
    }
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
        self.outbound.scope = self.scope.clone();
        WasiHttpCtxView {
            hooks: &mut self.outbound,
            table: &mut self.table,
            ctx: &mut self.http,
        }
    }
}

/// Why a call did not return. Its instance is gone.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    #[error("it ran past its deadline")]
    Deadline,
    #[error(transparent)]
    Interrupted(Interruption),
    /// The first line is the cause, and the rest a backtrace.
    #[error("{0}")]
    Trapped(String),
}

impl CallError {
    /// Puts a missed deadline down to `limit`.
    pub(crate) fn blame(self, limit: Limit, quota: &Quota) -> Self {
        match self {
            Self::Deadline => Self::Trapped(format!("{self}: {}", quota.hit(limit))),
            other => other,
        }
    }
}

pub(crate) struct Exports {
    pub(crate) reconciler: exported::reconciler::Guest,
    pub(crate) filter: Option<exported::filter::Guest>,
    pub(crate) indexer: Option<exported::indexer::Guest>,
    pub(crate) checker: Option<exported::checker::Guest>,
}

pub(crate) struct Instance {
    pub(crate) store: Store<State>,
    pub(crate) exports: Exports,
}

/// The `call` that exports borrow. Its methods read the store, so it needs no identity.
pub(crate) fn call_handle() -> Resource<wit::context::Call> {
    Resource::new_borrow(0)
}

impl Instance {
    /// Instantiates and runs `setup`, whose answer is returned too.
    pub(crate) async fn start(
        code: &Code,
        settings: Arc<Settings>,
        deadline: Instant,
    ) -> Result<(Self, Result<Vec<u8>, String>), CallError> {
        let code = &*code.0;
        let quota = settings.quota.clone();
        let output = Arc::new(Mutex::new(Output::new(settings.log_level, quota.clone())));
        let mut wasi = WasiCtx::builder();
        wasi.stdout(Stream(output.clone(), Channel::Stdout))
            .stderr(Stream(output.clone(), Channel::Stderr));
        wasi.allow_tcp(false)
            .allow_udp(false)
            .allow_ip_name_lookup(false)
            .max_random_size(1 << 20);
        let mut table = ResourceTable::new();
        table.set_max_capacity(quota.limits().count(Limit::Handles));
        let mut http = WasiHttpCtx::new();
        http.set_field_size_limit(MAX_HEADER_BYTES);
        let state = State {
            limiter: Limiter::new(quota.clone(), settings.usage.clone()),
            settings,
            revision: code.digest.clone(),
            scope: Scope::default(),
            deadline,
            output,
            panic_message: None,
            listings: Listings::default(),
            guards: Guards::default(),
            outbound: Outbound::new(quota.clone()),
            wasi: wasi.build(),
            http,
            table,
        };
        let mut store = Store::new(code.pre.engine(), state);
        store.limiter(|state| &mut state.limiter);
        store.set_hostcall_fuel(quota.limits().count(Limit::ValueSize));
        store.set_max_component_handles(quota.limits().count(Limit::Handles));
        store.epoch_deadline_callback(|store| match store.data().interruption() {
            Some(cause) => Err(cause.into()),
            None => {
                crate::turns::slice_is_used_up();
                Ok(UpdateDeadline::Yield(1))
            }
        });
        store.set_epoch_deadline(1);

        let started = async {
            let instance = code.pre.instantiate_async(&mut store).await?;
            let exports = Exports {
                reconciler: code.reconciler.load(&mut store, &instance)?,
                filter: code
                    .filter
                    .as_ref()
                    .map(|it| it.load(&mut store, &instance))
                    .transpose()?,
                indexer: code
                    .indexer
                    .as_ref()
                    .map(|it| it.load(&mut store, &instance))
                    .transpose()?,
                checker: code
                    .checker
                    .as_ref()
                    .map(|it| it.load(&mut store, &instance))
                    .transpose()?,
            };
            let declaration = code
                .setup
                .load(&mut store, &instance)?
                .call_setup(&mut store, call_handle())
                .await?;
            Ok((exports, declaration))
        };
        let result = started.await;
        let (exports, declaration) = end_call(store.data_mut(), result)?;
        Ok((Self { store, exports }, declaration))
    }

    pub(crate) fn begin_call(&mut self, scope: Scope, deadline: Instant) {
        let state = self.store.data_mut();
        (state.scope, state.deadline) = (scope, deadline);
        self.store.set_epoch_deadline(1);
    }
}

/// Lets go of all that belonged to the call, and explains a trap.
pub(crate) fn end_call<T>(state: &mut State, result: wasmtime::Result<T>) -> Result<T, CallError> {
    let dropped_stderr = state.output.lock().end_call();
    state.listings.end_call();
    state.guards.clear();
    state.scope = Scope::default();
    state.outbound.scope = Scope::default();
    let panic_message = state.panic_message.take();
    result.map_err(|error| match error.downcast_ref::<Interruption>() {
        Some(Interruption::Deadline) => CallError::Deadline,
        Some(cause) => CallError::Interrupted(cause.clone()),
        None => {
            let cause = match (limit_behind(&error), panic_message) {
                (Some(limit), _) => state.settings.quota.hit(limit).to_string(),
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
                .map(describe_backtrace)
                .unwrap_or_default();
            CallError::Trapped(format!(
                "{cause}{}",
                davit_core::text::truncate(&backtrace, 8 << 10)
            ))
        }
    })
}

/// The limit that Wasmtime enforced. Two of its errors have no public type, and are known by their words.
fn limit_behind(error: &wasmtime::Error) -> Option<Limit> {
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
    const PANIC_MACHINERY: [&str; 6] = [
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
        .skip_while(|frame| PANIC_MACHINERY.iter().any(|name| frame.contains(name)));
    frames.fold("\nbacktrace:".into(), |text, frame| {
        format!("{text}\n{}", frame.trim())
    })
}
