//! Returns freed memory to the system. This affects the whole process, so only the binary does it.

use std::time::Duration;

use tokio::{task::spawn_blocking, time::sleep};

const TRIM_INTERVAL: Duration = Duration::from_secs(10);

/// Never returns.
pub(crate) async fn trim_heap_regularly() {
    loop {
        sleep(TRIM_INTERVAL).await;
        let _ = spawn_blocking(trim_heap).await;
    }
}

/// Unless asked, glibc keeps memory that is freed below the top of its heap, such as the old
/// objects after a relist.
fn trim_heap() {
    // SAFETY: `malloc_trim` has no precondition, and takes the allocator's own locks.
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    unsafe {
        libc::malloc_trim(0);
    }
}
