//! Seeded fault injection on a cluster of real processes, while clients start and exit. Each client
//! reports the reference digest, or an error that names the failed store or file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use bpb_tests::{
    FaultProxy, Process, ProcessOutput, TestCluster, TestDirectory, find_free_addresses,
    get_seed_range, list_files, run_bpb, run_trainer,
};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

const STORE_COUNT: usize = 3;
const BATCH_OPTIONS: &str = "--fanouts 5,5 --batch-size 64";
const BENCH_OPTIONS: &str = "--batches 40 --threads 2 --digest --json";
const TRAINING_OPTIONS: &str =
    "--hidden 16 --max-steps 60 --threads 1 --no-eval --device cpu --json";
/// The guaranteed 30 s to detect a failure, plus 30 s for the job itself on a busy machine.
const JOB_TIMEOUT: Duration = Duration::from_secs(30 + 30);

type Rng = Xoshiro256PlusPlus;
type EventCounts = Mutex<BTreeMap<String, usize>>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    PacketLoss,
    NetworkPartition,
    Pause,
    Kill,
    Terminate,
    FullDisk,
    FlippedBits,
}

impl Fault {
    const ALL: [Self; 7] = [
        Self::PacketLoss,
        Self::NetworkPartition,
        Self::Pause,
        Self::Kill,
        Self::Terminate,
        Self::FullDisk,
        Self::FlippedBits,
    ];
}

fn count_event(counts: &EventCounts, event: impl Into<String>) {
    *counts.lock().unwrap().entry(event.into()).or_default() += 1;
}

/// The dataset, and the digests that its jobs report with an embedded engine.
struct ReferenceResults {
    directory: TestDirectory,
    batch_digest: String,
    weights_digest: String,
}

impl ReferenceResults {
    fn new() -> Self {
        let directory = TestDirectory::default();
        run_bpb(&directory, "generate dataset --nodes 90000 --pieces 12").assert_success();
        let batch_digest =
            run_bpb(&directory, &format!("bench dataset {BATCH_OPTIONS} {BENCH_OPTIONS}"))
                .into_bench_report()
                .batch_digest;
        let weights_digest =
            run_trainer(&directory, &format!("dataset {BATCH_OPTIONS} {TRAINING_OPTIONS}"))
                .into_training_report()
                .weights_digest;
        Self { directory, batch_digest, weights_digest }
    }

    /// Runs one job, or kills it midway. `must_succeed` is false only if data has been corrupted.
    fn run_client(&self, rng: &mut Rng, must_succeed: bool, counts: &EventCounts) {
        let is_training = rng.random_ratio(1, 8);
        let store = ["none", "0", "1", "2"].choose(rng).unwrap();
        let (binary, job) = if is_training {
            ("bpb-train", format!("cluster {TRAINING_OPTIONS}"))
        } else {
            ("bpb", format!("bench cluster {BENCH_OPTIONS}"))
        };
        let job = format!("{job} {BATCH_OPTIONS} --store {store}");
        let start_time = Instant::now();
        let client = Process::start(binary, self.directory.as_ref(), &job);
        if rng.random_ratio(1, 5) {
            sleep(Duration::from_millis(rng.random_range(0..150)));
            return count_event(counts, "clients killed");
        }
        let output = client.wait_for_exit();
        let ProcessOutput { status, stderr, .. } = &output;
        assert!(
            start_time.elapsed() < JOB_TIMEOUT && !stderr.contains("panicked"),
            "{job} took {:?}:\n{stderr}",
            start_time.elapsed()
        );
        if status.success() {
            if is_training {
                assert_eq!(
                    output.into_training_report().weights_digest,
                    self.weights_digest,
                    "{job}"
                );
            } else {
                assert_eq!(output.into_bench_report().batch_digest, self.batch_digest, "{job}");
            }
            return count_event(counts, "clients with the reference digest");
        }
        assert!(!must_succeed, "{job}:\n{stderr}");
        assert!(stderr.split("error: ").last().unwrap().contains("store "), "{job}:\n{stderr}");
        output.assert_error_contains(&["error: "]);
        count_event(counts, "clients with a named error");
    }

    /// Runs jobs in two concurrent clients until `work` returns.
    fn run_with_clients(
        &self,
        seed: u64,
        must_succeed: bool,
        counts: &EventCounts,
        work: impl FnOnce(),
    ) {
        struct StopOnDrop<'a>(&'a AtomicBool);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let is_stopped = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _stop_on_drop = StopOnDrop(is_stopped);
            for client in 1..=2 {
                let mut rng = Rng::seed_from_u64(client << 32 | seed);
                scope.spawn(move || {
                    while !is_stopped.load(Ordering::Relaxed) {
                        self.run_client(&mut rng, must_succeed, counts);
                        sleep(Duration::from_millis(100));
                    }
                });
            }
            work();
        });
    }
}

/// A cluster in which each store is behind a fault proxy.
struct ProxiedCluster<'a> {
    directory: &'a TestDirectory,
    stores: TestCluster,
    proxies: Vec<FaultProxy>,
    arguments: Vec<String>,
}

impl<'a> ProxiedCluster<'a> {
    /// Starts a new cluster. With `is_tiered`, most rows are read from disk.
    fn start(directory: &'a TestDirectory, replication_factor: usize, is_tiered: bool) -> Self {
        let _ = fs::remove_dir_all(directory.path("cluster"));
        let stores = TestCluster::init_with(
            directory,
            "cluster",
            STORE_COUNT,
            &format!("--copies {replication_factor} --replicas 0.1"),
        );
        let listen_addresses = find_free_addresses(STORE_COUNT);
        let dram = if is_tiered { "24MiB" } else { "256MiB" };
        let proxies = stores
            .addresses
            .iter()
            .zip(&listen_addresses)
            .map(|(proxy_address, store_address)| FaultProxy::new(proxy_address, store_address))
            .collect();
        let format_arguments = |id: usize| {
            format!(
                "cluster/cluster.toml --id {id} --data cluster/data{id} --listen {} --dram {dram} {BATCH_OPTIONS}",
                listen_addresses[id]
            )
        };
        let mut cluster = Self {
            directory,
            stores,
            proxies,
            arguments: (0..STORE_COUNT).map(format_arguments).collect(),
        };
        cluster.stores.processes = (0..STORE_COUNT).map(|id| cluster.launch(id)).collect();
        for store in cluster.stores.processes.iter_mut() {
            store.wait_for_output("DRAM");
        }
        cluster
    }

    fn launch(&self, id: usize) -> Process {
        Process::start("bpb-store", self.directory.as_ref(), &self.arguments[id])
    }

    /// Stops store `id` with `signal`, calls `while_stopped`, and starts the store again.
    fn restart(&mut self, id: usize, signal: Signal, while_stopped: impl FnOnce(&Self)) {
        let mut store = self.stores.processes.remove(id);
        assert!(!store.has_exited(), "{}", store.read_output());
        store.send_signal(signal);
        let ProcessOutput { status, stderr, .. } = store.wait_for_exit();
        assert!(
            !stderr.contains("panicked") && (signal == Signal::KILL || status.success()),
            "{status}:\n{stderr}"
        );
        while_stopped(self);
        self.stores.processes.insert(id, self.launch(id));
        self.stores.processes[id].wait_for_output("DRAM");
    }

    /// Returns once the store has recovered. The longest faults exceed its peers' idle timeout.
    fn inject_fault(&mut self, fault: Fault, id: usize, rng: &mut Rng) {
        let duration = Duration::from_millis(*[50, 300, 1000, 4000].choose(rng).unwrap());
        let data_directory = self.directory.path(&format!("cluster/data{id}"));
        match fault {
            Fault::PacketLoss | Fault::NetworkPartition => {
                self.proxies[id].set_loss_percent(if fault == Fault::PacketLoss {
                    rng.random_range(1..15)
                } else {
                    100
                });
                sleep(duration);
                self.proxies[id].set_loss_percent(0);
            }
            Fault::Pause => {
                self.stores.processes[id].send_signal(Signal::STOP);
                sleep(duration);
                self.stores.processes[id].send_signal(Signal::CONT);
            }
            Fault::Kill => self.restart(id, Signal::KILL, |_| sleep(duration)),
            Fault::Terminate => self.restart(id, Signal::TERM, |_| sleep(duration)),
            Fault::FullDisk => self.restart(id, Signal::KILL, |cluster| {
                fs::remove_dir_all(&data_directory).unwrap();
                let store = Process::start_on_full_disk(
                    rng.random_range(8..1000),
                    "bpb-store",
                    cluster.directory.as_ref(),
                    &cluster.arguments[id],
                );
                store.wait_for_exit().assert_error_contains(&["cluster/data", "File too large"]);
            }),
            Fault::FlippedBits => {
                for path in list_files(&data_directory).sample(rng, 12) {
                    let Ok(file) = File::options().read(true).write(true).open(path) else {
                        continue;
                    };
                    let offset = rng.random_range(0..file.metadata().unwrap().len().max(1));
                    let mut byte = [0];
                    if file.read_exact_at(&mut byte, offset).is_ok() {
                        file.write_all_at(&[byte[0] ^ 1 << rng.random_range(0..8)], offset)
                            .unwrap();
                    }
                }
                sleep(duration.min(Duration::from_secs(1)));
                self.restart(id, Signal::KILL, |_| {});
            }
        }
    }
}

#[test]
fn clients_get_the_reference_digest_or_a_named_error_under_injected_faults() {
    let reference = ReferenceResults::new();
    let counts = EventCounts::default();
    let run_seed = |seed: u64| {
        let rng = &mut Rng::seed_from_u64(seed);
        let replication_factor = 1 + seed as usize % 2;
        let is_tiered = seed % 4 < 2;
        // Fault kinds rotate, so that a short campaign covers all of them.
        let faults = [0, 1]
            .map(|index| Fault::ALL[(2 * seed as usize + index * (1 + seed as usize / 7)) % 7]);
        eprintln!(
            "seed {seed}: replication factor {replication_factor}, tiered: {is_tiered}, {faults:?}"
        );
        let mut cluster =
            ProxiedCluster::start(&reference.directory, replication_factor, is_tiered);
        let must_succeed = replication_factor == 2 && faults != [Fault::FlippedBits; 2]
            || !faults.contains(&Fault::FlippedBits);
        reference.run_with_clients(seed, must_succeed, &counts, || {
            for fault in faults {
                sleep(Duration::from_millis(rng.random_range(0..300)));
                cluster.inject_fault(fault, rng.random_range(0..STORE_COUNT), rng);
                count_event(&counts, format!("{fault:?}"));
            }
        });
        for _ in 0..2 {
            reference.run_client(rng, true, &counts);
        }
        for store in &mut cluster.stores.processes {
            assert!(
                !store.has_exited() && !store.read_output().contains("panicked"),
                "{}",
                store.read_output()
            );
        }
    };
    let failed_seeds = Vec::from_iter(
        get_seed_range(4)
            .filter(|&seed| catch_unwind(AssertUnwindSafe(|| run_seed(seed))).is_err()),
    );
    eprintln!("{:#?}", counts.into_inner().unwrap());
    assert!(failed_seeds.is_empty(), "failed seeds: {failed_seeds:?}");
}

#[test]
#[ignore = "takes 30 minutes"]
fn memory_does_not_grow_during_30_minutes_of_faults() {
    let reference = ReferenceResults::new();
    let counts = EventCounts::default();
    let rng = &mut Rng::seed_from_u64(0);
    let mut cluster = ProxiedCluster::start(&reference.directory, 2, true);
    let job = format!(
        "cluster {BATCH_OPTIONS} --hidden 16 --epochs 10000000 --threads 1 --no-eval --device cpu --store 0"
    );
    let mut trainer = Process::start("bpb-train", reference.directory.as_ref(), &job);
    let start_time = Instant::now();
    let mut samples = Vec::new();
    reference.run_with_clients(0, true, &counts, || {
        while start_time.elapsed() < Duration::from_secs(30 * 60) {
            // Only the last store is ever restarted.
            let fault = *Fault::ALL.choose(rng).unwrap();
            let id = rng.random_range(0..STORE_COUNT);
            cluster.inject_fault(
                fault,
                if matches!(fault, Fault::PacketLoss | Fault::NetworkPartition | Fault::Pause) {
                    id
                } else {
                    STORE_COUNT - 1
                },
                rng,
            );
            count_event(&counts, format!("{fault:?}"));
            sleep(Duration::from_secs(3));
            assert!(!trainer.has_exited(), "{}", trainer.read_output());
            let [first, second] = [0, 1].map(|id| &cluster.stores.processes[id]);
            samples.push(
                [first, second, &trainer].map(|process| process.read_memory_mib("VmRSS").unwrap()),
            );
        }
    });
    eprintln!("{:#?}", counts.into_inner().unwrap());
    let growths = [0, 1, 2].map(|index| {
        let means = Vec::from_iter(samples.chunks_exact(samples.len() / 6).map(|chunk| {
            chunk.iter().map(|sample| sample[index]).sum::<f64>() / chunk.len() as f64
        }));
        eprintln!(
            "{}, MiB in each sixth: {means:.1?}",
            ["store 0", "store 1", "the trainer"][index]
        );
        means[5] / means[2]
    });
    assert!(growths.iter().all(|&growth| growth < 1.05), "{growths:?}");
}
