"""Real gloo ranks."""

import json
import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import TESTS, line_of, run

from lightning_guard.ranks.stalls import stall_fault

JOB = TESTS / "ranks_job.py"


def job(arguments):
    result = run(JOB, *arguments.split())
    result.ended = time.time()
    result.ranks = reports()
    result.messages = result.stderr.count("lightning_guard: ")
    return result


def two_nodes(arguments):
    """Two torchrun agents on loopback. NCCL takes them for two hosts, and so lets them share a GPU."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def agent(node):
        launch = f"-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 --master-port={port} --node-rank={node}"
        nccl = {"NCCL_HOSTID": f"node{node}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return run(*launch.split(), JOB, *arguments.split(), "nodes=2", "devices=1", **nccl)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(agent, range(2)))


def reports():
    return [json.loads(file.read_text()) for file in sorted(Path().glob("rank?.json"))]


def findings():
    return json.loads(Path("findings.json").read_text())


@pytest.mark.parametrize(
    "options",
    [
        "label",
        "label device",
        "label device scaler",
        "label scaler log",
        "nan log",
        "nan accumulate=2",
        "label reduce",
        "label gather device",
    ],
)
def test_a_fault_on_one_rank_ends_all_with_one_message(options):
    result = job(options)
    assert (result.returncode != 0, result.messages, result.stderr.count("Traceback")) == (True, 1, 1), result.stderr
    assert ", rank 1\n" in result.stderr
    assert "Sample: 37\n" in result.stderr
    assert result.ended - result.ranks[1]["began"] < 15
    assert result.ranks[1]["weights"] == result.ranks[1]["before"] == result.ranks[0]["weights"]
    assert all(rank["finite"] for rank in result.ranks)
    assert [finding["samples"] for finding in findings()] == [[37]]


@pytest.mark.parametrize("options", ["abort device", "abort device all"])
def test_an_abort_over_a_dead_device_is_one_message(options):
    result = job(options)
    assert (result.returncode != 0, result.stderr.count("device-error at train epoch 0, step 2")) == (True, 1)
    assert "terminate called" not in result.stderr


def test_the_same_fault_on_all_ranks_is_one_message_and_keeps_its_type():
    result = job("everywhere")
    assert (result.messages, result.stderr.count("Traceback")) == (1, 1), result.stderr
    assert all("IndexError" in rank["error"] for rank in result.ranks)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_findings_come_back_from_spawned_ranks(strategy):
    result = job(f"label strategy={strategy}")
    assert (result.messages, "Sample: 37" in result.stderr) == (1, True), result.stderr
    assert "Connection" not in result.stderr
    assert [finding["samples"] for finding in findings()] == [[37]]


def test_the_launchers_sigterm_does_not_cut_into_the_last_hooks_of_a_peer():
    result = job("label sigterm")
    assert (result.messages, result.stderr.count("Traceback")) == (1, 1), result.stderr
    assert "PeerError" in result.ranks[0]["error"]


def test_two_nodes_under_torchrun():
    agents = two_nodes("label")
    first, second = (agent.stderr for agent in agents)
    assert all(agent.returncode for agent in agents)
    assert (first.count("lightning_guard: "), second.count("lightning_guard: ")) == (0, 1), first + second
    assert "Sample: 37" in second
    assert "Connection" not in first


@pytest.mark.parametrize(
    "options", ["nan log", "nan accumulate=2 device", "nan scaler", "label log", "unreadable accumulate=2"]
)
def test_all_ranks_skip_the_same_step(options):
    result = job(f"{options} on_fault=skip")
    first, second = result.ranks
    assert result.returncode == 0, result.stderr
    assert first["finite"] and second["finite"]
    assert first["weights"] == second["weights"]
    assert first["step"] == second["step"] == (4 if "accumulate" in options else 8)
    assert all(map(math.isfinite, [*first["logged"].values(), *second["logged"].values()]))
    assert result.stderr.count("Sample: 37\n") == 1


def test_a_rank_that_skips_in_validation_still_joins_the_reduction():
    result = job("healthy validate on_fault=skip timeout=20")
    assert result.returncode == 0, result.stderr
    assert 0 < result.ranks[0]["logged"]["val_loss"] == result.ranks[1]["logged"]["val_loss"] < 5
    assert "Samples in evaluation: 1." in result.stderr


def test_a_sharded_model_stops_with_the_sample_by_its_position():
    result = job("label sharded device")
    assert (result.returncode != 0, result.messages) == (True, 2), result.stderr
    assert "neither saved nor run again" in result.stderr
    assert "Sample: 37\n" in result.stderr
    assert all(rank["weights"] == rank["before"] for rank in result.ranks)


def test_a_sharded_model_skips():
    result = job("nan sharded on_fault=skip")
    assert result.returncode == 0, result.stderr
    assert all(rank["finite"] and rank["step"] == 8 for rank in result.ranks)


def test_a_healthy_step_gets_no_collective_or_one_under_skip():
    plain, guarded, skipping = (job(f"healthy log {options}") for options in ("plain", "", "on_fault=skip"))
    assert guarded.messages == skipping.messages == 0
    assert plain.ranks[0]["weights"] == guarded.ranks[0]["weights"] == skipping.ranks[0]["weights"]
    assert [each.ranks[0]["collectives"] - plain.ranks[0]["collectives"] for each in (guarded, skipping)] == [0, 8]


@pytest.mark.parametrize("when", ["step", "epoch"])
def test_a_value_that_only_rank_0_reduces(when):
    result = job(f"alone {when} timeout=4")
    assert result.returncode != 0
    assert f"{line_of('alone', JOB)} in training_step\n" in result.stderr, result.stderr
    assert "sync_dist=True" in result.stderr


def test_by_default_a_stall_is_reported_and_the_job_goes_on():
    result = job("sleep patience=3 devices=3")
    assert (result.returncode, result.messages) == (0, 1), result.stderr
    assert f"{line_of('sleep', JOB)} in training_step" in result.stderr
    assert "ranks 0, 2: in the backward pass" in result.stderr
    assert "The odd one out is rank 1." in result.stderr


@pytest.mark.parametrize(
    ("doing", "idle", "reported"),
    [("compiling", 700, False), ("writing a file", 700, False), ("", 5, False), ("", 700, True)],
)
def test_slow_work_is_no_stall(doing, idle, reported):
    waiting = {"frames": [], "doing": "at a barrier", "stage": "train", "batches": [0, 3], "idle": 700, "unshared": []}
    assert bool(stall_fault([waiting, waiting | {"doing": doing, "idle": idle}], 600, lenient=True)) == reported


@pytest.mark.parametrize(("scenario", "counts"), [("lengths", ("8", "12")), ("uneven", ("4", "at least 5"))])
def test_different_numbers_of_batches(scenario, counts):
    result = job(f"{scenario} timeout=4")
    (line,) = [line for line in result.stderr.splitlines() if "in this epoch" in line]
    assert all(f"has {count}" in line for count in counts)


def test_keys_that_differ_between_ranks():
    result = job("keys")
    assert (result.returncode, result.messages) == (0, 1), result.stderr
    assert "is logged with sync_dist=True on rank" in result.stderr
    assert line_of("keys", JOB) in result.stderr


def test_unused_parameters_by_name():
    result = job("unused")
    assert result.messages == 1
    assert "2 got none: spare.weight, spare.bias." in result.stderr


@pytest.mark.parametrize("scenario", ["reshaping", "deep"])
def test_hard_graphs_train_to_the_end_still_compiled(scenario):
    fails = scenario == "reshaping"  # Torch has mended the other, so there the guard must stay silent.
    assert ("object has no attribute 'meta'" in job(f"{scenario} plain").stderr) == fails
    result = job(scenario)
    assert (result.returncode, result.messages) == (0, fails), result.stderr
    assert ("DDP's graph splitter failed" in result.stderr) == fails
    assert all(rank["calls"] == rank["step"] == 8 and rank["compiled"] >= 8 for rank in result.ranks)


@pytest.mark.parametrize(("action", "messages", "compiled"), [("auto", 0, 8), ("warn", 1, 8), ("disable", 1, 0)])
def test_compile_actions(action, messages, compiled):
    result = job(f"tiny compile={action}")
    assert (result.returncode, result.messages) == (0, messages), result.stderr
    assert [rank["compiled"] for rank in result.ranks] == [compiled] * 2
    assert result.ranks[0]["keys"] == ["net._orig_mod.weight", "net._orig_mod.bias"]
