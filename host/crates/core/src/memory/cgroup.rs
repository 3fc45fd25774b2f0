//! Finds the memory limit of this process's control group, in version 1 or 2.

use std::{
    fs::read_to_string,
    path::{Path, PathBuf},
};

/// Version 1 writes "no limit" as a number near `i64::MAX`.
const NO_LIMIT: u64 = 1 << 60;

/// The lowest memory limit of this process's cgroup and of its visible ancestors, if any has one.
pub fn cgroup_limit() -> Option<u64> {
    lowest_limit(
        &read_to_string("/proc/self/cgroup").ok()?,
        &read_to_string("/proc/self/mountinfo").ok()?,
    )
}

fn lowest_limit(memberships: &str, mounts: &str) -> Option<u64> {
    let limits_in = |mount: Mount| {
        let (own, file) = (mount.own_folder(memberships)?, mount.limit_file());
        let folders = own
            .ancestors()
            .take_while(|folder| folder.starts_with(mount.point));
        let texts = folders.filter_map(|folder| read_to_string(folder.join(file)).ok());
        texts.filter_map(|text| text.trim().parse().ok()).min()
    };
    let limits = mounts
        .lines()
        .filter_map(Mount::parse)
        .filter_map(limits_in);
    limits.min().filter(|limit| *limit < NO_LIMIT)
}

/// A mounted hierarchy that may control memory.
struct Mount<'a> {
    /// The cgroup that appears at `point`. In a container, this is often the container's own.
    root: &'a str,
    point: &'a Path,
    is_version_1: bool,
}

fn names_memory(controllers: &str) -> bool {
    controllers.split(',').any(|name| name == "memory")
}

impl<'a> Mount<'a> {
    /// Reads one line of `mountinfo`.
    fn parse(line: &'a str) -> Option<Self> {
        let (place, file_system) = line.split_once(" - ")?;
        let (mut place, mut file_system) = (place.split(' '), file_system.split(' '));
        let is_version_1 = match file_system.next()? {
            "cgroup" if names_memory(file_system.nth(1)?) => true,
            "cgroup2" => false,
            _ => return None,
        };
        Some(Self {
            root: place.nth(3)?,
            point: Path::new(place.next()?),
            is_version_1,
        })
    }

    fn limit_file(&self) -> &'static str {
        if self.is_version_1 {
            "memory.limit_in_bytes"
        } else {
            "memory.max"
        }
    }

    fn own_folder(&self, memberships: &str) -> Option<PathBuf> {
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_here = if self.is_version_1 {
                names_memory(controllers)
            } else {
                controllers.is_empty()
            };
            is_here.then_some(Path::new(path))
        })?;
        Some(self.point.join(own.strip_prefix(self.root).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit of a process with `memberships`, when `root` is mounted and holds `files`.
    fn limit(memberships: &str, root: &str, kind: &str, files: &[(&str, &str)]) -> Option<u64> {
        let point = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = point.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        let point = point.path().display();
        let mounts =
            format!("1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {root} {point} ro shared:4 - {kind}");
        lowest_limit(memberships, &mounts)
    }

    #[test]
    fn the_lowest_limit_above_the_process_counts_in_version_2() {
        let in_version_2 = |own, files: &[_]| limit(own, "/", "cgroup2 cgroup2 rw", files);
        assert_eq!(in_version_2("0::/", &[("memory.max", "700")]), Some(700));
        assert_eq!(in_version_2("0::/", &[("memory.max", "max")]), None);
        let nested = [
            ("pod/memory.max", "500"),
            ("pod/host/memory.max", "max"),
            ("other/memory.max", "100"),
        ];
        assert_eq!(in_version_2("0::/pod/host", &nested), Some(500));
    }

    #[test]
    fn a_container_finds_its_limit_at_the_mount_point_in_version_1() {
        let (own, file) = (
            "5:cpu:/else\n4:memory:/pods/a\n0::/",
            "memory.limit_in_bytes",
        );
        let in_container = |kind, text| limit(own, "/pods/a", kind, &[(file, text)]);
        assert_eq!(in_container("cgroup cgroup rw,memory", "900"), Some(900));
        assert_eq!(in_container("cgroup cgroup rw,cpu", "900"), None);
        let unlimited = "9223372036854771712";
        assert_eq!(in_container("cgroup cgroup rw,memory", unlimited), None);
    }
}
