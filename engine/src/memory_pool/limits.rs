//! The limits on this process's memory: the host's, and those of its cgroups and their ancestors.

use std::fs;
use std::path::{Path, PathBuf};

use procfs_core::process::{MountInfo, MountInfos};
use procfs_core::{FromRead, ProcessCGroup, ProcessCGroups};

/// The files of one cgroup version's memory controller.
struct Controller {
    limit_files: &'static [&'static str],
    /// The keys of `memory.stat` that the kernel cannot reclaim without swap. Shared memory and
    /// tmpfs count as cache elsewhere in that file.
    unreclaimable_keys: &'static [&'static str],
}

const CONTROLLER_V1: Controller = Controller {
    limit_files: &["memory.limit_in_bytes"],
    unreclaimable_keys: &["total_rss", "total_shmem"],
};
const CONTROLLER_V2: Controller = Controller {
    limit_files: &["memory.max", "memory.high"],
    unreclaimable_keys: &[
        "anon",
        "shmem",
        "slab_unreclaimable",
        "kernel_stack",
        "pagetables",
        "sock",
    ],
};

/// The memory limit of the host or of one cgroup.
pub(super) struct MemoryLimit {
    /// The size of the limit.
    pub total_bytes: u64,
    /// The part of `total_bytes` that is unused or reclaimable.
    pub free_bytes: u64,
    /// The hierarchy's id and the cgroup's path in it, or `None` for the host.
    cgroup: Option<(u32, PathBuf)>,
}

impl MemoryLimit {
    /// Returns whether the memory of process `pid` counts against this limit.
    pub fn applies_to(&self, pid: u32) -> bool {
        self.cgroup.as_ref().is_none_or(|(hierarchy, path)| {
            read_cgroups(pid).iter().any(|cgroup| {
                cgroup.hierarchy == *hierarchy && Path::new(&cgroup.pathname).starts_with(path)
            })
        })
    }
}

/// Returns the host's limit, and then each limit of a cgroup that contains this process.
pub(super) fn read_limits() -> Vec<MemoryLimit> {
    // `MemAvailable` already excludes shared memory and tmpfs.
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let mut limits = vec![MemoryLimit {
        total_bytes: parse_field(&meminfo, "MemTotal:").unwrap_or(0) << 10,
        free_bytes: parse_field(&meminfo, "MemAvailable:").unwrap_or(0) << 10,
        cgroup: None,
    }];
    let mounts =
        MountInfos::from_file("/proc/self/mountinfo").map_or(Vec::new(), |mounts| mounts.0);
    for cgroup in read_cgroups(std::process::id()) {
        limits.extend(read_cgroup_limits(&cgroup, &mounts).into_iter().flatten());
    }
    limits
}

/// Returns the number that follows `key` at the start of a line of `text`.
pub(super) fn parse_field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == key).and(words.next())?.parse().ok()
    })
}

fn read_cgroups(pid: u32) -> Vec<ProcessCGroup> {
    // `/proc` may belong to another PID namespace, where only `self` names this process.
    let name = if pid == std::process::id() { "self".into() } else { pid.to_string() };
    ProcessCGroups::from_file(format!("/proc/{name}/cgroup"))
        .map_or(Vec::new(), |cgroups| cgroups.0)
}

/// Returns the limits of `cgroup` and of its ancestors, or `None` if no mount has its memory
/// controller.
fn read_cgroup_limits(cgroup: &ProcessCGroup, mounts: &[MountInfo]) -> Option<Vec<MemoryLimit>> {
    let is_v2 = cgroup.hierarchy == 0;
    if !is_v2 && !cgroup.controllers.iter().any(|name| name == "memory") {
        return None;
    }
    let controller = if is_v2 { CONTROLLER_V2 } else { CONTROLLER_V1 };
    let path = Path::new(&cgroup.pathname);
    let mount = mounts.iter().rfind(|mount| {
        let has_controller = match &mount.fs_type[..] {
            "cgroup2" => is_v2,
            "cgroup" => !is_v2 && mount.super_options.contains_key("memory"),
            _ => false,
        };
        has_controller && path.starts_with(&mount.root)
    })?;
    let read_limit = |ancestor: &Path| {
        let directory = mount.mount_point.join(ancestor.strip_prefix(&mount.root).ok()?);
        let read_file = |name: &str| fs::read_to_string(directory.join(name)).ok();
        // An unlimited cgroup has the value `max`, which does not parse as a number.
        let limits = controller.limit_files.iter();
        let total_bytes: u64 =
            limits.filter_map(|name| read_file(name)?.trim().parse().ok()).min()?;
        let stat = read_file("memory.stat").unwrap_or_default();
        let used_bytes =
            controller.unreclaimable_keys.iter().filter_map(|key| parse_field(&stat, key)).sum();
        Some(MemoryLimit {
            total_bytes,
            free_bytes: total_bytes.saturating_sub(used_bytes),
            cgroup: Some((cgroup.hierarchy, ancestor.to_owned())),
        })
    };
    Some(path.ancestors().filter_map(read_limit).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_ancestor_counts_its_own_limit_and_unreclaimable_memory() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("job/step/task")).unwrap();
        for (name, text) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.high", "900\n"),
            ("job/memory.stat", "anon 300\nfile 550\nanon_thp 7\nshmem 200\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.high", "max\n"),
            ("job/step/task/memory.max", "800\n"),
            ("job/step/task/memory.stat", "anon 10\n"),
        ] {
            fs::write(root.path().join(name), text).unwrap();
        }
        let line = format!("30 20 0:26 /pod {} rw - cgroup2 cgroup2 rw", root.path().display());
        let mounts = [MountInfo::from_line(&line).unwrap()];
        let cgroups = ProcessCGroups::from_read(&b"0::/pod/job/step/task\n"[..]).unwrap();
        let limits = read_cgroup_limits(&cgroups.0[0], &mounts).unwrap();
        let sizes =
            Vec::from_iter(limits.iter().map(|limit| (limit.total_bytes, limit.free_bytes)));
        assert_eq!(sizes, [(800, 790), (900, 400)]);
    }
}
