//! Gives memory back that the process no longer uses. It acts on the whole process, so the library leaves it out.

use std::{
    ffi::{c_int, c_void},
    ptr, slice,
    time::Duration,
};

use davit_host::Manager;
use tokio::{task::spawn_blocking, time::sleep};

const READINESS_INTERVAL: Duration = Duration::from_millis(500);
const TRIM_INTERVAL: Duration = Duration::from_secs(10);

/// Runs for ever.
pub(crate) async fn give_back(manager: Manager) {
    let once = async {
        while !manager.is_ready() {
            sleep(READINESS_INTERVAL).await;
        }
        // A debugger's breakpoints would go too.
        let status = tokio::fs::read_to_string("/proc/self/status")
            .await
            .unwrap_or_default();
        if status.contains("\nTracerPid:\t0\n") {
            let _ = spawn_blocking(unmap_start_up_code).await;
        }
    };
    let regularly = async {
        loop {
            sleep(TRIM_INTERVAL).await;
            let _ = spawn_blocking(trim_heap).await;
        }
    };
    tokio::join!(once, regularly);
}

/// glibc keeps what is freed below the top of its heap, such as the old objects after a relist.
fn trim_heap() {
    // SAFETY: it has no precondition, and takes the allocator's own locks.
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Most of the program that is resident after the start has run once, or only lies near what has.
/// Pages that are used again come back from the page cache.
#[allow(unsafe_code)]
fn unmap_start_up_code() {
    /// Is called for the program itself first, and ends the iteration there.
    unsafe extern "C" fn unmap(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, with that many headers.
        let (base, segments) = unsafe {
            (
                (*object).dlpi_addr,
                slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into()),
            )
        };
        let page = rustix::param::page_size();
        for segment in segments
            .iter()
            .filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0)
        {
            let start = (base + segment.p_vaddr) as usize;
            let pages =
                start.next_multiple_of(page)..(start + segment.p_filesz as usize) / page * page;
            // SAFETY: these whole pages were never writable, so they equal the file and no read can tell that they went.
            unsafe { libc::madvise(pages.start as *mut c_void, pages.len(), libc::MADV_DONTNEED) };
        }
        1
    }
    // SAFETY: the callback has the right type, and ignores its data.
    unsafe { libc::dl_iterate_phdr(Some(unmap), ptr::null_mut()) };
}
