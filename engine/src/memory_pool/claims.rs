//! Sharing a host's memory with other processes that have a budget.
//!
//! A budget becomes resident only over time, so free memory overstates what a new process may take.
//! Each engine therefore publishes the memory that it expects to use, as the name of an abstract
//! Unix socket. Such a name needs no file, is listed in `/proc/net/unix`, and ends with its
//! process.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;

use super::limits::{MemoryLimit, parse_field, read_limits};
use crate::config::Settings;
use crate::config::fingerprint::{format_list, format_option};

const NAME_PREFIX: &str = "bpb-memory:";
/// Bound while a process turns the available memory into its claim.
const LOCK_NAME: &str = "bpb-memory-lock";
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// Processes that start within this interval get equal budgets.
const START_INTERVAL: Duration = Duration::from_millis(250);
/// A process waits for [`START_INTERVAL`] only if it needs more than its default budget divided by
/// this.
const CONTENTION_DIVISOR: u64 = 8;
/// Claims are estimates, so they leave at least the free memory divided by this.
const UNCLAIMED_DIVISOR: u64 = 32;

/// The environment variables that distinguish one job's ranks from another's.
const JOB_VARIABLES: [&str; 4] = ["MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE", "SLURM_JOB_ID"];

/// The fields of a socket's name.
#[derive(Clone)]
struct ClaimRecord {
    pid: u32,
    nonce: u32,
    group: String,
    /// The process's anonymous resident memory when it made the claim.
    baseline_bytes: u64,
    /// `None` while the process waits for others to start.
    claimed_bytes: Option<u64>,
}

impl ClaimRecord {
    /// Returns the socket that keeps this record listed. If binding fails, others miss the claim.
    fn publish(&self) -> Option<UnixDatagram> {
        let Self { pid, nonce, group, baseline_bytes, claimed_bytes } = self;
        let claimed = claimed_bytes.map_or("pending".into(), |bytes| bytes.to_string());
        let prefix = get_name_prefix();
        bind_name(&format!("{prefix}{pid}:{nonce}:{group}:{baseline_bytes}:{claimed}")).ok()
    }

    fn parse(fields: &str) -> Option<Self> {
        let mut fields = fields.split(':');
        Some(Self {
            pid: fields.next()?.parse().ok()?,
            nonce: fields.next()?.parse().ok()?,
            group: fields.next()?.into(),
            baseline_bytes: fields.next()?.parse().ok()?,
            claimed_bytes: fields.next()?.parse().ok(),
        })
    }
}

/// A PID means nothing in another PID namespace, so names start with the namespace's inode.
fn get_name_prefix() -> String {
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |metadata| metadata.ino());
    format!("{NAME_PREFIX}{namespace}:")
}

fn bind_name(name: &str) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

fn list_records() -> Vec<ClaimRecord> {
    let prefix = format!(" @{}", get_name_prefix());
    let sockets = fs::read("/proc/net/unix").unwrap_or_default();
    let sockets = String::from_utf8_lossy(&sockets);
    sockets.lines().filter_map(|line| ClaimRecord::parse(line.split_once(&prefix)?.1)).collect()
}

/// Returns `None` after [`LOCK_TIMEOUT`], as when the lock's holder is stopped.
fn acquire_lock() -> Option<UnixDatagram> {
    let started = Instant::now();
    loop {
        match bind_name(LOCK_NAME) {
            Err(error)
                if error.kind() == io::ErrorKind::AddrInUse && started.elapsed() < LOCK_TIMEOUT =>
            {
                std::thread::sleep(Duration::from_millis(1));
            }
            socket => return socket.ok(),
        }
    }
}

fn read_anonymous_bytes(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(parse_field(&status, "RssAnon:")? << 10)
}

/// Returns the free memory of `limit`, minus the part of each claim on it that is not resident yet.
fn subtract_claims(limit: &MemoryLimit, records: &[ClaimRecord]) -> u64 {
    let mut records_by_pid = HashMap::<u32, Vec<&ClaimRecord>>::new();
    for record in records {
        records_by_pid.entry(record.pid).or_default().push(record);
    }
    let mut unclaimed_bytes = limit.free_bytes;
    for (pid, records) in records_by_pid {
        // A forked child may keep the socket of a process that has ended.
        if let Some(anonymous_bytes) = read_anonymous_bytes(pid).filter(|_| limit.applies_to(pid)) {
            let baseline_bytes = records.iter().map(|record| record.baseline_bytes).min();
            let resident_bytes = anonymous_bytes.saturating_sub(baseline_bytes.unwrap_or(0));
            let claims = records.iter().filter_map(|record| record.claimed_bytes);
            let outstanding_bytes =
                claims.fold(0, u64::saturating_add).saturating_sub(resident_bytes);
            unclaimed_bytes = unclaimed_bytes.saturating_sub(outstanding_bytes);
        }
    }
    unclaimed_bytes.max(limit.free_bytes / UNCLAIMED_DIVISOR)
}

/// Returns the text whose hash names a job. It must be equal in all processes of the job.
fn format_job_key(values: &[Option<OsString>]) -> String {
    let quoted = values.iter().map(|value| value.as_ref().map(|value| format!("{value:?}")));
    format_list(quoted.map(format_option))
}

/// Returns a name that all ranks of this process's job share, or `None` if it is not a rank.
fn get_job_name() -> Option<String> {
    let values = JOB_VARIABLES.map(std::env::var_os);
    let hash = blake3::hash(format_job_key(&values).as_bytes());
    values.iter().any(Option::is_some).then(|| hash.to_hex()[..16].to_owned())
}

/// Returns the limit that leaves the least memory, and how many bytes that is.
fn find_tightest_limit() -> (MemoryLimit, u64) {
    let limits = read_limits();
    let total_bytes = limits[0].total_bytes;
    let job = get_job_name();
    let mut records = list_records();
    records
        .retain(|record| record.pid != std::process::id() && Some(&record.group) != job.as_ref());
    // cgroup v1 reports a huge number when there is no limit.
    let limits = limits.into_iter().filter(|limit| limit.total_bytes <= total_bytes);
    let available = limits.map(|limit| {
        let available_bytes = subtract_claims(&limit, &records);
        (limit, available_bytes)
    });
    available.min_by_key(|&(_, available_bytes)| available_bytes).expect("the host has a limit")
}

/// Returns the bytes that this process could take now, within the limits of its host and cgroups,
/// and without the memory that other jobs' engines are still going to take. The ranks of one job
/// divide the result among themselves.
pub fn read_available_memory() -> u64 {
    find_tightest_limit().1
}

/// Processes that are known to share a host, whether or not they run yet. They get equal budgets.
#[derive(Default)]
pub(crate) struct SiblingGroup {
    /// The group's name. It has at most 16 characters, and no colon.
    pub name: String,
    /// The number of processes. It is 0 for no group.
    pub size: usize,
}

/// A budget, whose expected use other processes leave free until this is dropped.
pub(crate) struct MemoryClaim {
    budget_bytes: u64,
    record: ClaimRecord,
    socket: Mutex<Option<UnixDatagram>>,
}

impl MemoryClaim {
    /// Decides the budget of `settings`, and claims up to `demand_bytes` of it.
    pub fn acquire(settings: &Settings, demand_bytes: u64, group: SiblingGroup) -> Self {
        let pid = std::process::id();
        let record = ClaimRecord {
            pid,
            nonce: rand::random(),
            // A rank's budget is already its fraction of the job's memory.
            group: match settings.storage.dram {
                Some(_) if group.size == 0 => get_job_name().unwrap_or_default(),
                _ => group.name,
            },
            baseline_bytes: read_anonymous_bytes(pid).unwrap_or(0),
            claimed_bytes: None,
        };
        let mut claim =
            Self { budget_bytes: settings.budget_bytes(), record, socket: Mutex::default() };
        let mut lock = None;
        if settings.storage.dram.is_none() && (demand_bytes > 0 || group.size > 1) {
            lock = claim.divide_default_budget(settings, demand_bytes, group.size);
        }
        claim.shrink_to(demand_bytes);
        drop(lock);
        claim
    }

    /// Lowers the budget to this process's fraction. Returns the lock to hold until it is
    /// published.
    fn divide_default_budget(
        &mut self,
        settings: &Settings,
        demand_bytes: u64,
        group_size: usize,
    ) -> Option<UnixDatagram> {
        let (limit, _) = find_tightest_limit();
        let list_pending = || {
            let is_pending = |record: &ClaimRecord| {
                record.claimed_bytes.is_none()
                    && record.nonce != self.record.nonce
                    && limit.applies_to(record.pid)
            };
            HashSet::<u32>::from_iter(
                list_records().into_iter().filter(is_pending).map(|record| record.nonce),
            )
        };
        let mut starters = HashSet::new();
        if demand_bytes > self.budget_bytes / CONTENTION_DIVISOR {
            *self.socket.lock() = self.record.publish();
            starters = list_pending();
            std::thread::sleep(START_INTERVAL);
        }
        let lock = acquire_lock();
        let pending = list_pending();
        starters.extend(&pending);
        let is_running_member = |record: &&ClaimRecord| {
            record.claimed_bytes.is_some() && record.group == self.record.group
        };
        let records = list_records();
        let running_count = records.iter().filter(is_running_member).count();
        let waiting_count = group_size.saturating_sub(running_count).max(1 + pending.len());
        let budget_fraction =
            settings.budget_bytes() as f64 / read_available_memory().max(1) as f64;
        // Unlike `read_available_memory`, this counts the other engines of this process too.
        let unclaimed_bytes_per_process = subtract_claims(&limit, &records) / waiting_count as u64;
        let per_process_bytes =
            unclaimed_bytes_per_process.min(limit.total_bytes / group_size.max(1) as u64);
        self.budget_bytes = (self.budget_bytes / (1 + starters.len() as u64))
            .min((budget_fraction * per_process_bytes as f64) as u64);
        lock
    }

    /// Returns the budget that [`Self::acquire`] decided.
    pub fn budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    /// Replaces the claim by one for `demand_bytes`, or for the budget if that is less.
    pub fn shrink_to(&self, demand_bytes: u64) {
        let claimed_bytes = Some(demand_bytes.min(self.budget_bytes));
        // A name that is already bound means that the claim has not changed.
        if let Some(socket) = (ClaimRecord { claimed_bytes, ..self.record.clone() }).publish() {
            *self.socket.lock() = Some(socket);
        }
    }
}

impl Settings {
    /// Returns `--dram`, or else 80% of the available memory that `reserve_bytes` leaves.
    pub fn budget_bytes(&self) -> u64 {
        let compute_default = || {
            let available_bytes = read_available_memory();
            (available_bytes - self.reserve_bytes.min(available_bytes / 2)) / 10 * 8
        };
        self.storage.dram.map_or_else(compute_default, |size| size.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_key_lists_quoted_and_missing_variables() {
        let values = [Some("host".into()), None, Some("2".into())];
        assert_eq!(format_job_key(&values), r#"[Some("host"), None, Some("2")]"#);
    }
}
