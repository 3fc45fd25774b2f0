//! The thread of the Lease, the probes and signals.
//!
//! Nothing whose cost grows with the cluster may run here, and nothing may wait here for a lock
//! that such work holds.

use std::io;

use tokio::{runtime::Handle, sync::oneshot};

/// A runtime on a thread of its own. Both end when this is dropped.
pub(crate) struct ControlThread {
    runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl ControlThread {
    pub(crate) async fn start() -> io::Result<Self> {
        let ((stop, stopped), (started, start)) = (oneshot::channel(), oneshot::channel());
        // The runtime is built on its thread, since dropping one in an async context panics.
        let run = move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .thread_name("davit-blocking")
                .enable_all()
                .build();
            match runtime {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(stopped);
                    runtime.shutdown_background();
                }
                Err(error) => drop(started.send(Err(error))),
            }
        };
        std::thread::Builder::new()
            .name("davit-control".into())
            .spawn(run)?;
        Ok(Self {
            runtime: start.await.map_err(io::Error::other)??,
            _stop: stop,
        })
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime
    }
}
