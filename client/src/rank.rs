//! The rank of this process, from the environment variables of torchrun, Lightning or Slurm.

use std::ops::Range;

use crate::{Error, Result};

/// Maximum world size.
pub const MAX_RANKS: usize = 1024;
/// Slurm reserves the step ids from this one on, for batch scripts and interactive shells.
const FIRST_RESERVED_SLURM_STEP: usize = 0xffff_fff0;

/// A process's position in a group of training processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// The zero-based rank.
    pub index: usize,
    /// The number of ranks in the group.
    pub count: usize,
}

/// Parses the environment variable `name` as an integer. Returns `None` if it is unset or empty.
fn read_integer_variable(name: &str) -> Result<Option<usize>> {
    let parse = |text: std::ffi::OsString| {
        let number = text.to_str().and_then(|text| text.trim().parse().ok());
        number.ok_or_else(|| {
            Error::BadRequest(format!("{name} is {text:?}, expected a non-negative integer"))
        })
    };
    std::env::var_os(name).filter(|text| !text.is_empty()).map(parse).transpose()
}

/// Returns this task's rank in a job step of `srun`, or `None` outside one.
fn read_slurm_rank() -> Result<Option<Rank>> {
    let is_in_step = match read_integer_variable("SLURM_STEP_ID") {
        Ok(Some(step)) => step < FIRST_RESERVED_SLURM_STEP,
        // Some versions print a reserved id as a negative number.
        Err(_) => false,
        // A batch script is one process, although it has SLURM_PROCID=0 and the job's SLURM_NTASKS.
        Ok(None) => {
            std::env::var_os("SLURM_JOB_ID").is_none()
                || read_integer_variable("SLURM_PROCID")?.is_some_and(|index| index > 0)
        }
    };
    if !is_in_step {
        return Ok(None);
    }
    let count =
        read_integer_variable("SLURM_STEP_NUM_TASKS")?.or(read_integer_variable("SLURM_NTASKS")?);
    Ok(read_integer_variable("SLURM_PROCID")?
        .zip(count)
        .map(|(index, count)| Rank { index, count }))
}

/// Returns the number of Slurm tasks on this host, from a list such as `4(x2),3`.
fn read_slurm_local_count() -> Option<usize> {
    let list = std::env::var("SLURM_STEP_TASKS_PER_NODE")
        .or_else(|_| std::env::var("SLURM_TASKS_PER_NODE"))
        .ok()?;
    let mut host_index = read_integer_variable("SLURM_NODEID").ok()?.unwrap_or(0);
    for entry in list.split(',') {
        let (task_count, host_count) =
            entry.trim_end_matches(')').split_once("(x").unwrap_or((entry, "1"));
        match host_index.checked_sub(host_count.parse().ok()?) {
            Some(remainder) => host_index = remainder,
            None => return task_count.parse().ok(),
        }
    }
    None
}

/// The variables of Lightning's launcher, which sets neither `RANK` nor `LOCAL_WORLD_SIZE`.
struct LightningVariables {
    world_size: usize,
    node_rank: usize,
    local_rank: usize,
}

impl LightningVariables {
    fn read() -> Option<Self> {
        let read = |name| read_integer_variable(name).ok().flatten();
        if read("RANK").is_some() {
            return None;
        }
        Some(Self {
            world_size: read("WORLD_SIZE").filter(|&count| count <= MAX_RANKS)?,
            node_rank: read("NODE_RANK").unwrap_or(0),
            local_rank: read("LOCAL_RANK")?,
        })
    }

    /// Returns each number of ranks per host that is consistent with the variables, ascending.
    fn list_local_counts(&self) -> Vec<usize> {
        let local_world_size = read_integer_variable("LOCAL_WORLD_SIZE").ok().flatten();
        let is_consistent = |&count: &usize| {
            self.world_size.is_multiple_of(count)
                && self.local_rank < count
                && self.node_rank < self.world_size / count
                && local_world_size.is_none_or(|local_world_size| local_world_size == count)
        };
        (1..=self.world_size).filter(is_consistent).collect()
    }

    /// Returns the global rank, unless it depends on the unknown number of ranks per host.
    fn infer_global_rank(&self) -> Option<usize> {
        let counts = self.list_local_counts();
        let count = counts.first().filter(|_| counts.len() == 1 || self.node_rank == 0)?;
        Some(self.node_rank * count + self.local_rank)
    }

    /// Returns the number of ranks on this host, or a lower bound if there may be several hosts.
    fn infer_local_count(&self) -> Option<usize> {
        let counts = self.list_local_counts();
        let is_single_host = std::env::var("MASTER_ADDR")
            .ok()
            .is_none_or(|host| host == "127.0.0.1" || host == "localhost");
        if is_single_host { counts.last().copied() } else { counts.first().copied() }
    }
}

impl Rank {
    /// The rank of a process that trains without other ranks.
    pub const SINGLE_PROCESS: Self = Self { index: 0, count: 1 };

    /// Reads `RANK` and `WORLD_SIZE`, or else the equivalent variables of Slurm or Lightning.
    ///
    /// It fails if the variables are malformed, or name several ranks without identifying this one.
    pub fn from_environment() -> Result<Self> {
        let slurm_rank = read_slurm_rank()?;
        let count =
            read_integer_variable("WORLD_SIZE")?.or(slurm_rank.map(|rank| rank.count)).unwrap_or(1);
        let index = read_integer_variable("RANK")?
            .or(slurm_rank.filter(|rank| rank.count == count).map(|rank| rank.index))
            .or_else(|| LightningVariables::read()?.infer_global_rank())
            .or((count == 1).then_some(0));
        match index {
            Some(index) if index < count && count <= MAX_RANKS => Ok(Self { index, count }),
            _ => Err(Error::BadRequest(format!(
                "RANK and WORLD_SIZE must both be set, with RANK below WORLD_SIZE and WORLD_SIZE at most {MAX_RANKS}"
            ))),
        }
    }

    /// Returns the rank among this host's processes, from `LOCAL_RANK` and `LOCAL_WORLD_SIZE` or
    /// the equivalents of Slurm or Lightning. It only divides the host's cores, memory and devices.
    pub fn read_local_rank() -> Self {
        let read = |name| read_integer_variable(name).ok().flatten();
        let is_slurm_task = matches!(read_slurm_rank(), Ok(Some(_)));
        let index = read("LOCAL_RANK").or(read("SLURM_LOCALID").filter(|_| is_slurm_task));
        let count = read("LOCAL_WORLD_SIZE").or_else(|| {
            let slurm_count = read_slurm_local_count().filter(|_| is_slurm_task);
            let lightning_count =
                LightningVariables::read().and_then(|variables| variables.infer_local_count());
            slurm_count.max(lightning_count)
        });
        Self { index: index.unwrap_or(0), count: count.unwrap_or(1).max(1) }
    }

    /// Returns the range of store indices, out of `store_count`, whose seeds this rank takes first.
    pub fn get_preferred_stores(self, store_count: usize) -> Range<usize> {
        let [start, end] =
            [self.index, self.index + 1].map(|index| index * store_count / self.count);
        start..end.max(start + 1)
    }
}
