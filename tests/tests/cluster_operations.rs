//! Creating, resizing and starting clusters without losing partitions, keys or reachability.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bpb_net::cluster::Cluster;
use bpb_tests::{
    Fixture, Process, ProcessOutput, TestCluster, TestDirectory, find_free_addresses, list_files,
    run_bpb,
};
use rustix::process::Signal;

fn get_digest(directory: impl AsRef<Path>, source: &str) -> String {
    let job = format!("bench {source} --batch-size 32 --batches 12 --threads 1 --digest --json");
    run_bpb(directory, &job).into_bench_report().batch_digest
}

fn read_files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    list_files(directory).into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn resize_cluster(fixture: &Fixture, addresses: &[String]) -> ProcessOutput {
    run_bpb(fixture, &format!("cluster resize cluster --stores {}", addresses.join(",")))
}

/// Starts `count` stores of the cluster `name`, all with `--data data`.
fn start_on_shared_data(fixture: &Fixture, name: &str, count: usize) -> Vec<Process> {
    let start = |id| {
        Process::start(
            "bpb-store",
            fixture.as_ref(),
            &format!("{name}/cluster.toml --id {id} --data data"),
        )
    };
    let mut processes = Vec::from_iter((0..count).map(start));
    for process in &mut processes {
        process.wait_for_output("in DRAM");
    }
    processes
}

/// Runs `script` in new user, network, mount and PID namespaces. `$0` is `bpb`.
fn run_in_namespaces(directory: impl AsRef<Path>, script: &str) -> ProcessOutput {
    let script = format!("set -e; export PATH=/usr/sbin:/usr/bin:/sbin:/bin; {script}");
    let wrapper =
        ["/usr/bin/unshare", "-Urnmpf", "--kill-child", "--mount-proc", "/bin/sh", "-c", &script];
    Process::start_with_wrapper(&wrapper, "bpb", directory.as_ref(), "").wait_for_exit()
}

#[test]
fn clusters_that_share_a_data_directory_keep_their_partitions() {
    let fixture = Fixture::small();
    let expected = get_digest(&fixture, "dataset");
    TestCluster::init(&fixture, "single", 1);
    TestCluster::init(&fixture, "triple", 3);
    drop(start_on_shared_data(&fixture, "single", 1));
    let files = read_files(&fixture.path("data"));
    let mut triple = start_on_shared_data(&fixture, "triple", 3);
    triple[0].wait_for_output("handed over");
    assert!(
        files.iter().all(|(path, bytes)| fs::read(path).is_ok_and(|current| current == *bytes))
    );

    fs::remove_dir_all(fixture.path("dataset")).unwrap();
    let _single = start_on_shared_data(&fixture, "single", 1);
    assert_eq!(get_digest(&fixture, "single"), expected);
    assert_eq!(get_digest(&fixture, "triple"), expected);
}

#[test]
fn second_store_on_a_locked_directory_fails_to_start() {
    let fixture = Fixture::small();
    let stores = TestCluster::start(&fixture, "cluster", 1);
    let second =
        stores.launch_with(0, &format!("--listen {}", find_free_addresses(1)[0])).wait_for_exit();
    assert_eq!(second.stdout, "");
    second.assert_error_contains(&["cluster/data0/store-0-", "locked by a running store 0"]);
    assert_eq!(get_digest(&fixture, "cluster"), get_digest(&fixture, "dataset"));
}

#[test]
fn directory_without_a_cluster_id_is_reused_unchanged() {
    let fixture = Fixture::small();
    let expected = get_digest(&fixture, "dataset");
    let stores = TestCluster::init(&fixture, "cluster", 1);
    let content_hash = Cluster::open(&stores.config_path()).unwrap().dataset_id;
    let old_directory = fixture.path(&format!("cluster/data0/store-0-{content_hash}"));
    fs::create_dir(fixture.path("cluster/data0")).unwrap();
    fs::rename(fixture.path("dataset"), &old_directory).unwrap();
    let files = read_files(&old_directory);
    let stores = stores.start_stores("");
    assert!(!stores.processes[0].read_output().contains("copied"));
    assert_eq!(read_files(&old_directory), files);

    fs::remove_dir_all(old_directory).unwrap();
    let _stores = stores.start_stores("");
    assert_eq!(get_digest(&fixture, "cluster"), expected);
}

#[test]
fn cluster_commands_change_nothing_on_a_full_disk() {
    let fixture = Fixture::small();
    run_bpb(&fixture, "generate many --nodes 2000 --pieces 256").assert_success();
    let addresses = find_free_addresses(3);
    let run_on_full_disk = |block_count: u64, arguments: &str| {
        Process::start_on_full_disk(block_count, "bpb", fixture.as_ref(), arguments).wait_for_exit()
    };
    // One block holds no key. Two hold a key, but not this cluster file.
    let init = format!("cluster init new/cluster --dataset many --stores {}", addresses[0]);
    for block_count in [1, 2] {
        run_on_full_disk(block_count, &init).assert_error_contains(&["File too large"]);
        assert!(!fixture.path("new").exists());
    }
    run_bpb(&fixture, &init).assert_success();
    let files = read_files(&fixture.path("new"));
    let resize = format!("cluster resize new/cluster --stores {}", addresses.join(","));
    for block_count in [1, 2] {
        run_on_full_disk(block_count, &resize).assert_error_contains(&["File too large"]);
        assert_eq!(read_files(&fixture.path("new")), files);
    }
    run_bpb(&fixture, &resize).assert_success();
}

#[test]
fn resizing_replaces_no_key() {
    let fixture = Fixture::small();
    let mut stores = TestCluster::init(&fixture, "cluster", 3);
    let keys_directory = fixture.path("cluster/keys");
    let keys = read_files(&keys_directory);
    // This simulates store 0's host, which has no other store's key.
    let absent_paths = ["store-1.key", "store-2.key"].map(|name| keys_directory.join(name));
    for path in &absent_paths {
        fs::remove_file(path).unwrap();
    }
    resize_cluster(&fixture, &stores.addresses[..2]).assert_success();
    resize_cluster(&fixture, &stores.addresses).assert_success();
    for path in &absent_paths {
        assert!(!path.exists());
        fs::write(path, &keys[path]).unwrap();
    }
    assert_eq!(read_files(&keys_directory), keys);

    stores.addresses.extend(find_free_addresses(1));
    resize_cluster(&fixture, &stores.addresses).assert_success();
    for (path, bytes) in &keys {
        assert!(fs::read(path).unwrap().starts_with(bytes), "{}", path.display());
    }
    let _stores = stores.start_stores("");
    assert_eq!(get_digest(&fixture, "cluster"), get_digest(&fixture, "dataset"));
}

#[test]
fn second_resize_before_a_restart_loses_no_partition() {
    let fixture = Fixture::small();
    let expected = get_digest(&fixture, "dataset");
    let stores = TestCluster::start(&fixture, "cluster", 3);
    resize_cluster(&fixture, &stores.addresses[..2]).assert_success();
    resize_cluster(&fixture, &stores.addresses[..1]).assert_success();
    fs::remove_dir_all(fixture.path("dataset")).unwrap();
    let mut stores = stores.start_stores("");
    for mut process in stores.processes.drain(1..) {
        process.wait_for_output("may be stopped");
    }
    assert_eq!(get_digest(&fixture, "cluster"), expected);

    // The stores serve this placement, so the removed stores are dropped from the cluster file.
    resize_cluster(&fixture, &stores.addresses[..1]).assert_success();
    assert_eq!(Cluster::open(&stores.config_path()).unwrap().stores.len(), 1);
}

#[test]
fn store_whose_name_resolves_to_loopback_is_reachable_from_another_host() {
    let fixture = Fixture::small();
    fixture.directory.write("hosts-local", "127.0.0.1 localhost\n127.0.1.1 alpha\n");
    fixture.directory.write("hosts-remote", "127.0.0.1 localhost\n10.9.0.1 alpha\n");
    let script = r#"
        mount --bind hosts-local /etc/hosts
        ip link set lo up
        unshare -nm sh -c 'mount --bind hosts-remote /etc/hosts; touch remote; exec sleep 600' &
        remote=$!
        until [ -e remote ]; do kill -0 $remote; sleep 0.1; done
        ip link add near type veth peer name far netns $remote
        ip address add 10.9.0.1/24 dev near
        ip link set near up
        nsenter -n -t $remote sh -c 'ip address add 10.9.0.2/24 dev far; ip link set far up'
        for address in alpha:7700 localhost:7701 127.0.1.1:7702; do
            "$0" cluster init $address --dataset dataset --stores $address
            "$0-store" $address/cluster.toml --id 0 --data data > $address.log &
            until grep -s ready $address.log; do kill -0 $!; sleep 0.1; done
        done
        "$0" inspect alpha:7700
        nsenter -n -m -t $remote "$0" inspect "$PWD/alpha:7700"
    "#;
    let stdout = run_in_namespaces(&fixture, script).assert_success().stdout;
    for address in ["0.0.0.0:7700", "127.0.0.1:7701", "127.0.1.1:7702"] {
        assert!(stdout.contains(&format!("ready on {address}")), "{stdout}");
    }
}

#[test]
fn store_that_fails_during_startup_never_prints_ready() {
    let directory = TestDirectory::with_generated_dataset(200_000);
    let stores = TestCluster::init(&directory, "cluster", 2);
    let mut peer = stores.launch(1);
    peer.wait_for_output(" ready ");
    // 5 MiB are enough to serve peers from disk, but not to plan the cache.
    let output = stores.launch_with(0, "--dram 5MiB").wait_for_exit();
    assert_eq!(output.stdout, "");
    output.assert_error_contains(&["of memory is needed"]);
}

#[test]
fn ready_store_stays_up_when_its_replicas_do_not_fit_on_disk() {
    let fixture = Fixture::new(bpb_tests::ReferenceGraph::random(20_000, 32, 1));
    let mut stores =
        TestCluster::init(&fixture, "cluster", 2).start_stores("--replica-policy none");
    stores.processes.remove(0);
    let arguments = "cluster/cluster.toml --id 0 --data cluster/data0";
    let mut store = Process::start_on_full_disk(16, "bpb-store", fixture.as_ref(), arguments);
    store.wait_for_output("building batches");
    assert!(store.read_output().contains("going on without replicas"), "{}", store.read_output());
    // The limit on file sizes applies to the store's shared memory too.
    assert_eq!(get_digest(&fixture, "cluster --store none"), get_digest(&fixture, "dataset"));
}

#[test]
fn inspect_fails_when_a_store_does_not_answer() {
    let fixture = Fixture::small();
    let stores = TestCluster::init_with(&fixture, "cluster", 2, "--copies 2").start_stores("");
    run_bpb(&fixture, "inspect cluster").assert_success();
    stores.processes[1].send_signal(Signal::STOP);
    let expected = format!("error: store 1 at {}", stores.addresses[1]);
    run_bpb(&fixture, "inspect cluster --json").assert_error_contains(&[&expected]);
}
