import importlib.util
import json
import re
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from forcing import forced

from benchmarks import (
    attention,
    budgets,
    contest_tables,
    contests,
    deep,
    dense,
    everyday,
    fit,
    gpu_compiler,
    gpu_plan,
    libraries,
    no_checkpoints,
    offload,
    records,
    report,
    run,
    tracing,
    training,
    unchanged,
)
from benchmarks.contenders import BASELINE, CONTENDERS, DEFAULT
from benchmarks.records import Record
from benchmarks.runner import Case, Runner, cases, check, fails_the_run
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.slow

PLAIN = [name for name, workload in WORKLOADS.items() if not workload.variant_of]

# Each framework's version of every workload, then every other way to loop on one workload.
SMOKE = list(
    dict.fromkeys(
        [(name, DEFAULT) for name in WORKLOADS]
        + [(name, contender) for name in PLAIN for contender in ("jax-checkpoint", "torch")]
        + [("tiny", name) for name in CONTENDERS if not name.endswith(("-64", "-kept", "-inverse"))]
        + [("xent", "recompute"), ("wave", "loopgrad-inverse")]
    )
)


def results_of(workload, contender):
    prepared = CONTENDERS[contender].prepare(WORKLOADS[workload], "smoke")
    return {name: prepared.to_numpy(result) for name, result in prepared.call().items()}


def call_once(record, repeats):
    return record, results_of(record.workload, record.contender)


@pytest.fixture(scope="module")
def runner():
    return Runner(measure=call_once)


@pytest.mark.parametrize(("workload", "contender"), SMOKE)
def test_contender_agrees_with_the_baseline(runner, workload, contender):
    record = runner.run(Case(workload, "smoke", contender))
    if record.status == "skipped":
        pytest.skip(record.reason)
    assert record.status == "ok", record.reason
    assert contender == BASELINE or record.error < 1e-4


def test_wave_hvp_agrees_with_nested_tapes_on_a_plain_loop():
    expected = results_of("wave_hvp", BASELINE)
    assert "Hessian product of velocity" in expected
    record = check(Record("wave_hvp", "smoke", DEFAULT), results_of("wave_hvp", DEFAULT), expected)
    assert record.status == "ok", record.reason


@pytest.mark.parametrize("gradient", [[1, 2.1], [0, 0], [1, np.nan], [[1, 2]]])
def test_a_wrong_gradient_fails_the_run_unless_it_is_a_peers(gradient):
    results, expected = {"gradient": np.float32(gradient)}, {"gradient": np.float32([1, 2])}
    record = check(Record("tiny", "smoke", DEFAULT), results, expected)
    assert record.status == "failed"
    assert fails_the_run(record)
    assert not fails_the_run(replace(record, contender="torch"))


def test_contenders_that_cannot_run_say_why(runner, monkeypatch):
    record = runner.run(Case("likelihood", "smoke", "recompute"))
    assert (record.status, record.reason) == ("unsupported", "tf.recompute_grad has no second derivative")
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "jax" else find_spec(name))
    record = runner.run(Case("likelihood", "smoke", "jax"))
    assert record.status == "skipped"
    assert "peers" in record.reason


def test_a_fresh_process_gives_a_whole_record(tmp_path, capsys):
    saved = tmp_path / "run.json"
    arguments = f"--size smoke --workloads tiny --contenders {BASELINE} --repeats 2".split()
    assert run.main([*arguments, "--output", str(saved)]) == 0
    assert "1/1" in capsys.readouterr().out

    machine, (record,) = records.load(saved)
    assert record.status == "ok"
    assert record.first_seconds > 0
    assert len(record.later_seconds) == 2
    assert record.result_bytes == 4 * (1 + 16 * 16)
    assert 0 <= record.working_bytes <= record.peak_bytes
    assert machine["cpu"] and machine["cores"] and machine["versions"]["tensorflow"]
    assert json.dumps(socket.gethostname()) not in saved.read_text()
    assert str(Path(records.__file__).parent) not in saved.read_text()


def invented(case):
    """loopgrad takes half the time and a hundredth of the memory of all others, but for one."""
    seconds, megabytes = (1, 10) if CONTENDERS[case.contender].is_loopgrad else (2, 1000)
    if case.size == "x10":
        seconds *= 10
    if case == ("conv", "full", "torch"):
        seconds, megabytes = 0.5, 5
    if case == ("likelihood", "full", "recompute"):
        return Record(*case, status="unsupported", reason="no second derivative")
    return Record(
        *case, first_seconds=3, later_seconds=[9 * seconds, seconds], peak_host_bytes=megabytes * 10**6
    )


def blocks_of(root):
    text = "".join(page.read_text() for page in report.pages(root))
    return re.findall(r"<!-- begin (\w+) -->\n\n(.*?)\n\n<!-- end", text, re.DOTALL)


def test_each_table_of_the_docs_is_that_of_the_saved_figures_and_stands_once():
    assert sorted(blocks_of(report.ROOT)) == sorted(report.blocks(records.RESULTS / "cpu.json").items())


def test_the_report_is_whole(tmp_path):
    shutil.copytree(records.RESULTS, tmp_path / "results")
    shutil.copytree(report.ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("*.png"))
    shutil.copy(report.ROOT / "README.md", tmp_path)
    records.save([invented(case) for case in cases("full") + cases("x10")], tmp_path / "results/run.json")
    report.main([str(tmp_path / "results/run.json"), "--root", str(tmp_path)])

    blocks = dict(blocks_of(tmp_path))
    assert "| loopgrad | 2.00x | 100x | 100x | 1.00x |" in blocks["summary"]
    assert "| An LSTM in `scan` | 100x | 2.00x |" in blocks["rewritten"]
    assert "| conv | none | none | torch.utils.checkpoint |" in blocks["ahead"]
    assert blocks["ahead"].count("| none | none | none |") == len(PLAIN) - 1
    assert blocks["scaling"].count("| 10.0x | 1.00x |") == len(PLAIN) + 1
    assert "no second derivative" in blocks["absent"]
    assert all(contender.label in blocks["workloads"] for contender in CONTENDERS.values())
    images = re.findall(r"\((images/[\w-]+\.png)\)", (tmp_path / "docs/benchmarks.md").read_text())
    assert len(images) == 3 and all((tmp_path / "docs" / image).stat().st_size for image in images)


PAIRS = everyday.CONTESTS | unchanged.CONTESTS | libraries.CONTESTS


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_agree(name):
    with forced("converting"):
        plain, ours = (each.prepare(small=True).call() for each in list(PAIRS[name].contenders.values())[:2])
    np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=1e-5)


def test_a_contest_is_saved_beside_the_earlier_ones(tmp_path):
    figures = contests.run(unchanged.CONTESTS["summed"], small=True, repeats=1)
    for name in "first", "second":
        records.save_figures("unchanged", {name: figures}, tmp_path)
    saved = records.load_figures("unchanged", tmp_path)
    assert [row[0] for row in contest_tables.pairs(saved).rows] == ["first", "second", "Geometric mean"]
    assert saved["first"]["Converted"]["error"] < 1e-5 and saved["first"]["Converted"]["seconds"] > 0


def test_tracing_and_predictions_are_measured():
    (traced,), (predicted,) = tracing.growth(True).rows, budgets.table(True).rows
    assert float(traced[2]) > 0 and predicted[0] == "energy" and len(predicted) == 7


def test_a_gradient_is_exported_for_a_gpu(tmp_path):
    assert gpu_plan.export(gpu_plan.Variant("lstm"), True, tmp_path / "lstm.mlir") > 0
    assert "stablehlo.while" in (tmp_path / "lstm.mlir").read_text()


def test_launches_are_counted_through_loops():
    module = """
%step (x: f32[]) -> f32[] {
  %a = f32[] fusion(%x), calls=%fused
  ROOT %b = (f32[], s8[4]) custom-call(%a)
}

%short (x: f32[]) -> f32[] {
  ROOT %a = f32[] fusion(%x), calls=%fused
}

ENTRY %main (x: f32[]) -> f32[] {
  %c = (s32[], f32[]) while(%x), condition=%test, body=%step, backend_config={"known_trip_count":{"n":"7"}}
  %e = f32[] conditional(%p, %x, %x), branch_computations={%step, %short}
  ROOT %d = (s32[], f32[]) while(%c), condition=%test, body=%step
}
"""
    assert gpu_compiler.counts(module) == {"launches": 7 * 2 + 1 + 2, "uncounted_loops": 1}


@pytest.mark.filterwarnings("ignore:memory_limit")
def test_offloading_gives_the_same_gradient_in_less_memory(tmp_path):
    default, offloaded, _ = offload.measure(str(tmp_path), small=True).rows
    assert offloaded[-2] == default[-2] and offloaded[4] != default[4] and float(offloaded[-1]) < 1e-4


CONTESTS = attention.CONTESTS | dense.CONTESTS | no_checkpoints.CONTESTS | training.CONTESTS
CONTESTS |= {name: contest for name, contest in deep.CONTESTS.items() if name != "resnet"}
CONTESTS |= {name: contest for name, contest in fit.CONTESTS.items() if not name.startswith("hub")}


@pytest.mark.parametrize("name", CONTESTS)
def test_contenders_agree(name):
    contest = CONTESTS[name]
    entered = [
        contender
        for label, contender in contest.contenders.items()
        if importlib.util.find_spec(contender.needs) and contender.is_compared and "XLA" not in label
    ]
    baseline, *others = (contests.measure(contender.prepare, contest.small, 1) for contender in entered)
    assert others and all(contests.error(found, baseline) < 1e-2 for found in others)
