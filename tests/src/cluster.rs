//! A cluster on the loopback interface.

use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};

use bpb_engine::remote::fetch_manifest;
use bpb_net::Peers;
use bpb_net::cluster::Cluster;

use crate::{Process, run_bpb};

/// A cluster's configuration and its store processes, which are killed on drop.
pub struct TestCluster {
    directory: PathBuf,
    name: String,
    /// The `HOST:PORT` of each store.
    pub addresses: Vec<String>,
    /// The running stores, ordered by store id.
    pub processes: Vec<Process>,
}

/// Returns `count` free addresses on an unused loopback host, so that no other test takes them.
pub fn find_free_addresses(count: usize) -> Vec<String> {
    static NEXT_HOST: AtomicU8 = AtomicU8::new(1);
    let host =
        format!("127.1.{}.{}", std::process::id() % 256, NEXT_HOST.fetch_add(1, Ordering::Relaxed));
    let is_free = |address: &String| UdpSocket::bind(address).is_ok();
    (17000..18000).map(|port| format!("{host}:{port}")).filter(is_free).take(count).collect()
}

impl TestCluster {
    /// Runs `bpb cluster init` for the cluster `name` and the dataset `dataset/`, in `directory`.
    pub fn init(directory: impl AsRef<Path>, name: &str, store_count: usize) -> Self {
        Self::init_with(directory, name, store_count, "")
    }

    /// Like [`Self::init`], with additional `options` for `bpb cluster init`.
    pub fn init_with(
        directory: impl AsRef<Path>,
        name: &str,
        store_count: usize,
        options: &str,
    ) -> Self {
        let addresses = find_free_addresses(store_count);
        run_bpb(
            &directory,
            &format!(
                "cluster init {name} --dataset dataset --stores {} {options}",
                addresses.join(",")
            ),
        )
        .assert_success();
        Self {
            directory: directory.as_ref().to_owned(),
            name: name.into(),
            addresses,
            processes: Vec::new(),
        }
    }

    /// Initializes the cluster `name` and starts all of its stores with default options.
    pub fn start(directory: impl AsRef<Path>, name: &str, store_count: usize) -> Self {
        Self::init(directory, name, store_count).start_stores("")
    }

    /// Starts all stores with `options`, replacing running ones, and waits until they are ready.
    pub fn start_stores(mut self, options: &str) -> Self {
        self.processes.clear();
        self.processes =
            (0..self.addresses.len()).map(|id| self.launch_with(id, options)).collect();
        for process in self.processes.iter_mut() {
            process.wait_for_output("in DRAM");
        }
        self
    }

    /// Kills store `id`, starts it again, and waits until it can build batches.
    pub fn restart_store(&mut self, id: usize) {
        self.processes.remove(id);
        self.processes.insert(id, self.launch(id));
        self.processes[id].wait_for_output("in DRAM");
    }

    /// Connects to all stores.
    pub fn connect_peers(&self, runtime: &tokio::runtime::Runtime) -> Peers {
        let peers =
            Peers::new(Cluster::open(&self.config_path()).unwrap(), None, runtime.handle().clone())
                .unwrap();
        fetch_manifest(&peers).unwrap();
        peers
    }

    /// Starts store `id`, without waiting for it.
    pub fn launch(&self, id: usize) -> Process {
        self.launch_with(id, "")
    }

    /// Like [`Self::launch`], with additional `options` for `bpb-store`.
    pub fn launch_with(&self, id: usize, options: &str) -> Process {
        let name = &self.name;
        Process::start(
            "bpb-store",
            &self.directory,
            &format!("{name}/cluster.toml --id {id} --data {name}/data{id} {options}"),
        )
    }

    /// Returns the path of `cluster.toml`.
    pub fn config_path(&self) -> PathBuf {
        self.directory.join(&self.name).join("cluster.toml")
    }
}
