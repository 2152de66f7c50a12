"""Compare ingestion time with DGL's partitioning: benches/ingest.py DIRECTORY

Every BPB run starts from a cold page cache with a 1 GiB memory limit, which requires root.
"""

import argparse
import shutil
import time
from pathlib import Path

from harness import (
    BPB,
    GRAPHS,
    WITH_MEMORY_LIMIT,
    Argument,
    build_peer_command,
    ensure_graph,
    print_header,
    print_row,
    run_command,
    run_for_report,
)


def time_with_memory_limit(*command: Argument) -> tuple[float, int]:
    """Return the seconds and peak MiB of `command` under a 1 GiB limit, without the cache drop."""
    report_path = Path("/dev/shm") / f"bpb-ingest-{time.time_ns()}"
    run_command(
        WITH_MEMORY_LIMIT, "1G", "time", "--format", "%e %M", "--output", report_path, *command
    )
    seconds, kibibytes = report_path.read_text().split()
    report_path.unlink()
    return float(seconds), int(kibibytes) // 1024


def measure_ingestion(
    name: str, input_format: str, output_directory: Path, *sources: Argument
) -> None:
    shutil.rmtree(output_directory, ignore_errors=True)
    seconds, peak_mib = time_with_memory_limit(
        BPB, "ingest", output_directory, *sources, "--memory", "768MiB"
    )
    placement = run_for_report(BPB, "inspect", output_directory, "--stores", 4, "--json")
    cut = f"{placement['edge_cut']:.2%}"
    imbalance = f"{placement['imbalance']:.3f}"
    print_row(
        name, input_format, f"{placement['edges']:,}", f"{seconds:.1f}", peak_mib, cut, imbalance
    )
    shutil.rmtree(output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory for graphs")
    parser.add_argument(
        "--edge-lists", type=Path, nargs="*", default=[], help="additional edge lists to ingest"
    )
    args = parser.parse_args()
    output_directory = args.directory / "ingested.bpb"
    medium_directory = ensure_graph(args.directory, "medium")
    if not (medium_directory / "nodes.csv").exists():
        run_command(*build_peer_command("pyg", "make_tables.py"), medium_directory)

    print_header("Graph", "From", "Edges", "Seconds", "Peak MiB", "Cut, 4 stores", "Imbalance")
    for name in GRAPHS:
        measure_ingestion(
            name, "npy", output_directory, "--from", ensure_graph(args.directory, name)
        )
    for input_format in ["csv", "parquet"]:
        edges = medium_directory / f"edges.{input_format}"
        nodes = medium_directory / f"nodes.{input_format}"
        measure_ingestion(
            "medium", input_format, output_directory, "--edges", edges, "--nodes", nodes
        )
        seconds, _ = time_with_memory_limit("wc", "--lines", edges, nodes)
        print_row(
            "medium", f"{input_format}, only reading its bytes", "", f"{seconds:.1f}", "", "", ""
        )
    for path in args.edge_lists:
        measure_ingestion(
            path.name, "edge list, undirected", output_directory, "--edges", path, "--undirected"
        )
    dgl_report = run_for_report(
        *build_peer_command("dgl", "partition_dgl.py"), medium_directory, "--parts", 4
    )
    shutil.rmtree(medium_directory / "peer_dgl_4")
    cut = f"{dgl_report['edge_cut']:.2%}"
    print_row(
        "medium",
        "npy, by DGL, uncapped",
        "",
        dgl_report["seconds"],
        dgl_report["peak_rss_mb"],
        cut,
        "",
    )


if __name__ == "__main__":
    main()
