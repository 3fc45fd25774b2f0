//! Measures a process.

/// The resident memory that no file backs, of the process `pid` or else of this one. The kernel
/// can take back the other pages when memory runs short. `None` on systems without `/proc`.
pub fn resident_bytes(pid: Option<u32>) -> Option<u64> {
    let process = pid.map_or("self".into(), |pid| pid.to_string());
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let size = (status.lines()).find_map(|line| line.strip_prefix("RssAnon:"))?;
    let kibibytes: u64 = size.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}
