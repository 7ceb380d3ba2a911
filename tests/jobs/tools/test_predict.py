"""psd_predict, on profiles whose steps can be worked out by hand."""

import json
import subprocess

import pytest
from conftest import ROOT

# 4 MB, which takes 32 ms at 1 Gbit/s.
DENSE = {"name": "w", "shape": [1000, 1000], "ready_ms": 100}
# 10 rows are 80 kB, and take 2 ms to multiply out.
FACTORED = DENSE | {"factors": "linear", "rows": 10}


def profile(*layers, **keys):
    return json.dumps({"gemm_gflops": 10, "add_gbytes_per_s": 1e6, "layers": layers} | keys)


@pytest.fixture
def predict(bin_dir, tmp_path):
    def run(text, *flags):
        (tmp_path / "p.json").write_bytes(text.encode())
        argv = [bin_dir / "psd_predict", "p.json", *map(str, flags)]
        return subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("layers", "hosts", "schemes", "step_ms"),
    [
        ([DENSE], 1, ["allreduce"], 100),
        ([DENSE], 2, ["allreduce"], 100 + 32),
        ([DENSE], 4, ["allreduce"], 100 + 48),
        # The layer that is ready first is hidden, wholly or in part.
        ([DENSE, DENSE | {"ready_ms": 50}], 2, ["allreduce"] * 2, 100 + 32),
        ([DENSE, DENSE | {"ready_ms": 90}], 2, ["allreduce"] * 2, 90 + 64),
        ([FACTORED], 2, ["sfb"], 100 + 0.64 + 4),
        ([FACTORED | {"input_ms": 20}], 2, ["sfb"], 100 + 0.32 + 4),
        ([FACTORED | {"product_ms": 1}], 2, ["sfb"], 100 + 0.64 + 2),
        ([FACTORED], 100, ["allreduce"], 100 + 2 + 64 * 0.99),
        # A sparse gradient stays rows, here 4 MB and their indices, even where they take longer than the dense table.
        ([DENSE | {"factors": "sparse", "rows": 1000}], 4, ["sfb"], 100 + 3 * 32.064),
    ],
)
def test_the_step_is_the_one_worked_out_by_hand(predict, layers, hosts, schemes, step_ms):
    answer = json.loads(predict(profile(*layers), "--hosts", hosts, "--gbit", 1, "--latency_ms", 0, "--json").stdout)
    assert [layer["scheme"] for layer in answer["plan"]] == schemes
    assert answer["predicted_step_ms"] == pytest.approx(step_ms, abs=0.05)


@pytest.mark.parametrize(
    ("setting", "gbit", "words", "step_ms"),
    [
        ("auto", 10, "off", 100 + 3.2),
        ("auto", 2, "gradients at 8 bits", 100 + 4.03),
        ("auto", 0.03, "updates at 2 bits", 100),
        ("64", 0.001, "updates at 1 bit, every 2 steps", 531.4),
    ],
)
def test_compression_is_chosen_as_in_a_job(predict, setting, gbit, words, step_ms):
    flags = ["--gbit", gbit, "--latency_ms", 0, "--compression", setting]
    answer = json.loads(predict(profile(DENSE), *flags, "--json").stdout)
    assert (answer["compression"], answer["predicted_step_ms"]) == (words, pytest.approx(step_ms, abs=0.1))
    assert f"Compression: {words}\n" in predict(profile(DENSE), *flags).stdout


def test_allgathers_go_to_every_other_worker(predict):
    text = profile(DENSE, gathered_bytes=1e6)
    answer = json.loads(predict(text, "--hosts", 4, "--gbit", 1, "--latency_ms", 0, "--json").stdout)
    assert answer["predicted_step_ms"] == pytest.approx(100 + 48 + 3 * 8, abs=0.05)
    assert "1.0 MB of allgathers" in predict(text, "--gbit", 1).stdout


def test_traffic_takes_time_from_the_computing_only_where_they_share_the_cores(predict):
    layers = [{"name": "bias", "shape": [1], "ready_ms": 100}, DENSE | {"ready_ms": 10}]
    steps_ms = [
        json.loads(predict(profile(*layers, add_gbytes_per_s=4, threads=threads), "--gbit", 1, "--json").stdout)
        for threads in (0, 1, 2)
    ]
    free, one, two = (answer["predicted_step_ms"] for answer in steps_ms)
    assert free == pytest.approx(100.2, abs=0.05)  # The last layer makes two trips.
    assert one - free == pytest.approx(2 * (two - free), rel=0.01)
    assert one > free + 1


def test_the_layers_trips_on_a_long_link_overlap(predict):
    layers = [{"name": f"bias{index}", "shape": [50_000], "ready_ms": 100 - 9 * index} for index in range(10)]
    near, far = (
        json.loads(predict(profile(*layers, threads=0), "--gbit", 1, "--latency_ms", ms, "--json").stdout)
        for ms in (0, 40)
    )
    assert far["predicted_step_ms"] - near["predicted_step_ms"] == pytest.approx(40, abs=0.1)


def test_the_example_is_the_papers_model_and_is_called_a_prediction(predict):
    text = (ROOT / "examples" / "vgg19_22k.json").read_text()
    answer = json.loads(predict(text, "--gbit", 10, "--hosts", 16, "--json").stdout)
    assert [point["hosts"] for point in answer["curve"]] == [2**k for k in range(11)]
    assert [layer["name"] for layer in answer["plan"] if layer["scheme"] == "sfb"] == [
        f"fc{k}.weight" for k in (6, 7, 8)
    ]
    assert predict("\ufeff" + text.replace("\n", "\r\n"), "--gbit", 10).stdout.startswith("This is a prediction")


def test_a_lone_workers_trace_is_a_profile(trainer, predict):
    _, traced = trainer("--max_steps", 5, "--batch", 3, "--trace", "t.json")
    text = (trainer.folder / "t.json").read_text()
    layers = {layer["name"]: layer for layer in json.loads(text)["profile"]["layers"]}
    assert layers.keys() == traced.keys()
    assert (layers["5.weight"]["shape"], layers["5.weight"]["rows"]) == ([300, 54], 3)
    assert 0 < layers["5.weight"]["input_ms"] < layers["5.weight"]["ready_ms"] < layers["0.weight"]["ready_ms"]
    assert layers["5.weight"]["product_ms"] > 0
    assert "Plan for 8 workers" in predict(text, "--gbit", 1, "--hosts", 8).stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "parse error at line 1"),
        ("[]", "expected an object"),
        ("[" * 100_000, "more than 8 levels"),
        ('{"traceEvents": []}', "this trace has no profile"),
        ('{"threads": 1, "threads": 2}', '"threads" is given twice'),
        (profile(), "the step takes no time"),
        (profile(DENSE, gemm_gflops=0), '"gemm_gflops" must be a number from'),
        (profile(DENSE, threads="two"), 'but is "two"'),
        (profile(DENSE, DENSE | {"ready": 1}), 'layer 2: unknown key "ready"'),
        (profile(DENSE | {"shape": [1.5]}), '"shape" must be a list of whole numbers'),
        (profile(DENSE | {"shape": [10**12] * 3}), "layer 1: "),
        (profile(DENSE | {"rows": 3}), '"rows" is for a layer with "factors"'),
        (profile(DENSE | {"factors": "linear"}), '"rows" is missing'),
        (profile(FACTORED | {"shape": [5]}), "only a matrix has factors"),
        (profile(FACTORED | {"input_ms": 101}), '"input_ms" must be a number from 0 to 100'),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_profile_is_refused_with_its_cause(predict, text, cause):
    result = predict(text, "--gbit", 1)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("poseidon: error: p.json: ")
    assert cause in result.stderr


@pytest.mark.parametrize("flags", [[], ["--gbit", 0], ["--gbit", "nan"], ["--gbit", 1, "--hosts", 1025]])
def test_a_bad_flag_is_named(predict, flags):
    result = predict(profile(DENSE), *flags)
    assert result.returncode == 2
    assert (flags[-2] if flags else "--gbit") in result.stderr
