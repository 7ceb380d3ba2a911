"""psd_worker trains exactly, on any number of workers, and its results can be used elsewhere."""

import gzip
import os
import pty
import re
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from trainer import MODEL, NAMES, assert_close, idx, samples, write_idx


def write_cifar(folder):
    folder.mkdir()
    for seed, name in enumerate([*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"], 1):
        images, labels = samples(20, (3, 32, 32), seed)
        (folder / name).write_bytes(np.column_stack([labels, images.reshape(20, -1)]).astype(np.uint8).tobytes())
    return images, labels


def numpy_test_metrics(weights, images, labels):
    """MODEL's accuracy and loss in float64, with PyTorch's layouts."""

    def windows(x, kernel, stride):
        return np.lib.stride_tricks.sliding_window_view(x, (kernel, kernel), (2, 3))[:, :, ::stride, ::stride]

    def conv(x, layer, stride):
        patches = windows(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), 3, stride)
        return (
            np.einsum("nihwyx,oiyx->nohw", patches, weights[f"{layer}.weight"])
            + weights[f"{layer}.bias"][:, None, None]
        )

    x = windows(conv(images / 255, 0, 1).clip(0), 2, 2).max((4, 5))
    x = conv(x, 3, 2).reshape(len(x), -1)
    x = (x @ weights["5.weight"].T + weights["5.bias"]).clip(0)
    scores = x @ weights["7.weight"].T + weights["7.bias"]
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(len(labels)), labels]
    return np.mean(scores.argmax(1) == labels), losses.mean()


# Exactness


@pytest.mark.parametrize("scheme", ["ps", "allreduce", "sfb", "auto"])
def test_three_workers_equal_one_with_three_times_the_batch(trainer, scheme):
    flags = ["--max_steps", 6, "--weight_decay", 0.01]
    _, reference = trainer(*flags, "--batch", 24)
    report, weights = trainer(*flags, "--batch", 8, "--scheme", scheme, "--servers", 2, "--block-size", 4096, ranks=5)

    assert_close(weights, reference)
    assert (report["workers"], report["servers"], report["steps"]) == (3, 2, 6)
    assert report["checksums"] == 3 * [f"{zlib.crc32(b''.join(weights[name].tobytes() for name in NAMES)):08x}"]
    assert [layer["name"] for layer in report["layers"]] == NAMES
    assert all(layer["bytes_sent"] > 0 for layer in report["layers"])
    assert report["median_step_ms"] > 0
    if scheme != "auto":
        assert report["layers"][NAMES.index("5.weight")]["scheme"] == scheme


def test_a_forced_scheme_repeats_bit_for_bit_and_the_seed_matters(trainer):
    flags = ["--max_steps", 6, "--batch", 8, "--scheme", "sfb", "--servers", 0]
    first, again, other = (trainer(*flags, "--seed", seed, ranks=3)[0]["checksums"] for seed in (5, 5, 6))
    assert first == again != other


@pytest.mark.parametrize("scheme", ["allreduce", "sfb"])
def test_103_samples_on_4_workers(trainer, scheme):
    """An epoch's last batch has 3 samples, so one worker has none."""
    _, reference = trainer("--epochs", 2, "--batch", 20)
    report, weights = trainer("--epochs", 2, "--batch", 5, "--scheme", scheme, "--servers", 0, ranks=4)
    assert report["steps"] == 12
    assert report["trained_samples"] == [52, 52, 52, 50]
    assert len(set(report["checksums"])) == 1
    assert_close(weights, reference)


@pytest.mark.parametrize("workers", [1, 3, 4])
def test_10_test_samples_are_each_counted_once(trainer, workers):
    report, weights = trainer("--max_steps", 8, "--batch", 12 // workers, "--servers", 0, ranks=workers)
    accuracy, loss = numpy_test_metrics(weights, *trainer.test_samples)
    assert report["test_samples"] == 10
    assert report["test_accuracy"] == accuracy
    assert report["test_loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(("schedule", "factor"), [("constant", 1), ("linear", 1 / 2), ("cosine", 1 / 2)])
def test_the_update_is_pytorchs_sgd(trainer, schedule, factor):
    """Runs of plain SGD reveal the gradients, from which two steps with momentum and decay follow."""
    rate, momentum, decay = 0.05, 0.7, 0.1
    w0 = trainer("--max_steps", 0)[1]
    plain = trainer("--max_steps", 1, "--lr", 1)[1]
    flags = ["--lr", rate, "--weight_decay", decay]
    w1 = trainer(*flags, "--max_steps", 1)[1]
    without_momentum = trainer(*flags, "--max_steps", 2, "--momentum", 0)[1]
    w2 = trainer(*flags, "--max_steps", 2, "--momentum", momentum, "--schedule", schedule)[1]

    first = {name: w0[name] - plain[name] + decay * w0[name] for name in NAMES}
    second = {name: (w1[name] - without_momentum[name]) / rate for name in NAMES}
    assert_close(w1, {name: w0[name] - rate * first[name] for name in NAMES}, 1e-6)
    assert_close(w2, {n: w1[n] - rate * factor * (momentum * first[n] + second[n]) for n in NAMES}, 1e-6)


# Ordinary use


def test_four_ranks_learn_as_two_workers_and_two_servers(trainer):
    write_idx(trainer.folder / "data", 640, 100)
    launcher_flags = ["--distributed=True", "--master_address=tcp://127.0.0.1:5555"]
    report, _ = trainer("--model", "cnn", "--batch", 16, *launcher_flags, ranks=4)
    assert (report["workers"], report["servers"]) == (2, 2)
    assert report["test_accuracy"] > 0.9


def test_mlp_learns_fashion_mnist(trainer):
    fashion = "/usr/share/datasets/fashion-mnist"
    for name, size_bytes in [("images-idx3", 784), ("labels-idx1", 1)]:
        (trainer.folder / f"data/train-{name}-ubyte").unlink()
        (trainer.folder / f"data/train-{name}-ubyte.gz").symlink_to(f"{fashion}/train-{name}-ubyte.gz")
        with gzip.open(f"{fashion}/t10k-{name}-ubyte.gz") as file:
            values = np.frombuffer(file.read()[-256 * size_bytes :], np.uint8)
        (trainer.folder / f"data/t10k-{name}-ubyte").write_bytes(
            idx(values.reshape(256, 28, -1) if size_bytes > 1 else values)
        )
    report, weights = trainer("--model", "mlp", "--max_steps", 16)
    assert [weights[f"{layer}.weight"].shape for layer in (1, 3, 5)] == [(4096, 784), (4096, 4096), (10, 4096)]
    assert report["test_accuracy"] > 0.5


def test_cifar_weights_work_in_numpy(trainer):
    test_samples = write_cifar(trainer.folder / "cifar")
    report, weights = trainer("--data", "cifar", "--batch", 5, "--epochs", 10, "--lr", 0.003, ranks=3)
    accuracy, loss = numpy_test_metrics(weights, *test_samples)
    assert weights["0.weight"].shape == (5, 3, 3, 3)
    assert sum(report["trained_samples"]) == 1000
    assert report["test_accuracy"] == accuracy > 0.5
    assert report["test_loss"] == pytest.approx(loss, abs=1e-5)


def test_files_as_people_keep_them_read_like_clean_ones(trainer):
    clean, _ = trainer("--max_steps", 2)
    messy = "\ufeff# Modèle\n\n" + MODEL.replace(" = ", "\t=  ").replace("\n", "  # note\n").replace('"', "'")
    (trainer.folder / "model.toml").write_bytes(messy.replace("\n", "\r\n").rstrip().encode())
    for path in list((trainer.folder / "data").iterdir()):
        if "train" in path.name:
            path.with_name(path.name + ".gz").write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
        else:
            path.rename(path.with_name(path.name.replace("-idx", ".idx")))
    report, _ = trainer("--max-steps=2", "--client_id=0")
    assert (report["checksums"], report["test_loss"]) == (clean["checksums"], clean["test_loss"])


@pytest.mark.parametrize(
    ("flags", "steps"), [("", 8), ("--max_steps 11", 11), ("--max_steps 11 --epochs 3", 6), ("--batch 1000000", 4)]
)
def test_how_long_training_lasts(trainer, flags, steps):
    assert trainer(*flags.split())[0]["steps"] == steps


def test_progress_is_plain_lines_in_a_log(trainer):
    output = trainer.run("--max_steps", 3, ranks=4).stdout
    assert len(re.findall(r"^epoch 3  step 3/3  loss [\d.]+  \d+ images/s  0:00 left$", output, re.MULTILINE)) == 1
    assert output.count("test accuracy") == 1
    assert "\x1b" not in output


def test_progress_is_one_line_on_a_terminal(trainer):
    ours, theirs = pty.openpty()
    argv = [*trainer.command, "--max_steps", "3"]
    subprocess.run(
        argv, cwd=trainer.folder, env=trainer.environment, stdout=theirs, stderr=theirs, timeout=300, check=True
    )
    output = b""
    while b"test accuracy" not in output:
        output += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert re.search(rb"step 1/3[^\n]*\repoch 2  step 3/3[^\n]*\ntest accuracy", output)


@pytest.mark.parametrize(("flag", "text"), [("--help", "--block-size"), ("--version", "psd_worker ")])
def test_one_rank_answers(trainer, flag, text):
    job = trainer.run(flag, ranks=4)
    assert job.returncode == 0
    assert job.stdout.count(text) == 1


# Bad input


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 0", "--batch is '0', but must be an integer from 1 to"),
        ("--batch 1.5", "--batch is '1.5'"),
        ("--lr nan", "--lr is 'nan', but must be a number from 0 to"),
        ("--lr=-1", "--lr is '-1'"),
        ("--lr 0,1", "--lr is '0,1'"),
        ("--momentum 1", "--momentum is '1'"),
        ("--weight-decay inf", "--weight_decay is 'inf'"),
        ("--seed=-1", "--seed is '-1'"),
        ("--epochs 99999999999999999999", "--epochs is '99999999999999999999'"),
        ("--schedule step", "must be constant, linear or cosine"),
        ("--bacth 3", "unknown argument '--bacth'"),
        ("--epochs", "--epochs"),
        ("--scheme ring", "ring"),
        ("-c absent.toml", "absent.toml"),
        ("--model resnet", "resnet: No such file or directory; --model takes cnn, mlp or a TOML file"),
        ("--model data", "data: Is a directory"),
        ("--data absent", "absent: no such folder"),
        ("--data .", "holds neither train-images-idx3-ubyte"),
        ("--save absent/w", "--save absent/w: cannot be written: No such file or directory"),
        ("--report data", "--report data: cannot be written: it is not a regular file"),
        ("--save out --report ./out", "--save and --report both name out"),
    ],
)
def test_a_bad_flag(trainer, flags, message):
    assert "step" not in trainer.refuses(message, *flags.split()).stdout
    assert sorted(path.name for path in trainer.folder.iterdir()) == ["data", "model.toml"]


def layers(*tables):
    return "layer = [\n" + "".join(f"{{{table}}},\n" for table in tables) + "]\n"


FLATTEN = 'type = "flatten"'
WIDE = 'type = "linear", outputs = 1000000'
BAD_MODELS = {
    "model.toml: the model has no [[layer]] table": "# nothing\n",
    "model.toml:2: not valid TOML": MODEL.replace('"conv"', "conv"),
    "model.toml:1: unknown key 'layers'": MODEL.replace("[layer]", "[layers]"),
    "model.toml:1: 'layer' must be a list of tables": '[layer]\ntype = "relu"',
    "model.toml:2: the layer needs the key 'type'": layers("outputs = 3"),
    'model.toml:7: the type is "gelu", but must be one of': MODEL.replace("relu", "gelu"),
    "model.toml:4: unknown key 'kernel_size'; a conv layer has": MODEL.replace("kernel", "kernel_size"),
    "model.toml:1: a conv layer needs the key 'channels'": MODEL.replace("channels = 5", ""),
    "model.toml:3: 'channels' is \"5\", but must be an integer": MODEL.replace("= 5", '= "5"'),
    "model.toml:4: 'kernel' is an array": MODEL.replace("kernel = 3", "kernel = [3, 3]"),
    "model.toml:15: 'stride' is 0": MODEL.replace("stride = 2", "stride = 0"),
    "model.toml:5: 'padding' is 3, but must be an integer from 0 to 2": MODEL.replace("padding = 1", "padding = 3"),
    "model.toml:8: a kernel of 11 does not fit the layer's 12 x 10 input": MODEL.replace("kernel = 2", "kernel = 11"),
    "model.toml:2: a linear layer needs a vector, but gets a 1 x 12 x 10 image": layers(WIDE),
    "model.toml:3: this layer needs an image": layers(FLATTEN, 'type = "max_pool", kernel = 1'),
    "model.toml:2: the model must end in one trained score a class": layers(FLATTEN),
    "model.toml:4: this layer brings the model to 1000122000000 parameters": layers(FLATTEN, WIDE, WIDE),
    "model.toml:2: this layer gives 120000000 values": layers('type = "conv", kernel = 1, channels = 1000000'),
    "the model has 257 layers, and the limit is 256": layers(*257 * [FLATTEN]),
    "a model file may have at most 32768 bytes": MODEL + 32768 * "#",
    "has label 9, but the model has 9 outputs": MODEL.replace("= 10", "= 9"),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model(trainer, message):
    (trainer.folder / "model.toml").write_text(BAD_MODELS[message])
    trainer.refuses(message)


def test_a_batch_beyond_the_hosts_memory(trainer):
    write_idx(trainer.folder / "data", 30000)
    wide = 'type = "conv", kernel = 1, channels = 800000'
    (trainer.folder / "model.toml").write_text(layers(wide, FLATTEN, 'type = "linear", outputs = 10'))
    trainer.refuses("GB on this host, which has", "--batch", 30000)


def claiming(count):
    return lambda good: good[:4] + struct.pack(">I", count) + good[8:]


IMAGES, LABELS = "data/train-images-idx3-ubyte", "data/train-labels-idx1-ubyte"
BAD_DATA = {
    "t10k-labels-idx1-ubyte: no such file": ("data/t10k-labels-idx1-ubyte", None),
    f"{IMAGES}: truncated within the IDX header": (IMAGES, lambda good: good[:9]),
    f"{LABELS}: truncated within the IDX header": (LABELS, lambda _: b""),
    "claims 103 images (12360 bytes), but the file holds only 12359": (IMAGES, lambda good: good[:-1]),
    "claims 102 images (12240 bytes), but the file holds more": (IMAGES, claiming(102)),
    "claims 30000000 images (3600000000 bytes), but the file holds only": (IMAGES, claiming(30_000_000)),
    "claims 20000000 images (2400000000 bytes), but": (IMAGES, lambda good: gzip.compress(claiming(20_000_000)(good))),
    "claims 4294967295 images (515396075400 bytes), and the limit is": (IMAGES, claiming(2**32 - 1)),
    "claims images of 4294967295 x 4294967295": (IMAGES, lambda good: good[:8] + 8 * b"\xff"),
    f"{IMAGES}: holds no images": (IMAGES, claiming(0)),
    "unexpected end of file; the gzip file is truncated": (IMAGES, lambda good: gzip.compress(good)[:-100]),
    "incorrect data check": (IMAGES, lambda good: gzip.compress(good)[:-8] + bytes(8)),
    f"{IMAGES}: not an IDX file": (IMAGES, lambda _: b"<html>Not Found</html>"),
    "holds IDX type 0x0d": (IMAGES, lambda good: b"\0\0\x0d" + good[3:]),
    "should hold images (3-dimensional), but holds labels": (IMAGES, lambda _: idx(np.zeros(103))),
    "should hold labels (1-dimensional), but holds images": (LABELS, lambda _: idx(np.zeros((103, 12, 10)))),
    f"holds 103 images, but {LABELS} holds 10 labels": (LABELS, lambda _: idx(np.zeros(10))),
    f"{LABELS}: sample 102 has label 10": (LABELS, lambda good: good[:-1] + b"\x0a"),
    "images are 10 x 12, but the test images are 12 x 10": (IMAGES, lambda _: idx(np.zeros((103, 10, 12)))),
    "data_batch_4.bin: no such file": ("cifar/data_batch_4.bin", None),
    "test_batch.bin: truncated, or not CIFAR-10": ("cifar/test_batch.bin", lambda good: good[:-1]),
    "data_batch_2.bin: sample 0 has label 77": ("cifar/data_batch_2.bin", lambda good: b"\x4d" + good[1:]),
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data(trainer, message):
    write_cifar(trainer.folder / "cifar")
    name, damage = BAD_DATA[message]
    path = trainer.folder / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    trainer.refuses(message, "--data", path.parent.name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr nan", "--lr is 'nan'"),
        ("--model data", "Is a directory"),
        ("--data absent", "no such folder"),
        ("--save absent/w", "cannot be written"),
        ("--lr 100 --weight_decay 1 --max_steps 100", "training diverged"),
    ],
)
def test_a_job_says_it_once(trainer, flags, message):
    (trainer.folder / "report.json").write_text("earlier")
    trainer.refuses(message, *flags.split(), "--report", "report.json", ranks=4)
    assert (trainer.folder / "report.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "sides"),
    [
        ("--lr 0.5", r"--lr is 0.02 for worker 0 .*, and 0.5 for worker 1"),
        ("--max_steps 3", r"--max_steps is not given for worker 0 .*, and 3 for worker 1"),
        ("--data other", r"training set is 103 images .* checksum (\w+) .*, and 103 images .* checksum (?!\1)"),
        ("--model other.toml", r"layer 6 is 'relu' for worker 0 .*, and 'flatten' for worker 1"),
    ],
)
def test_workers_that_differ_show_both_sides(trainer, flags, sides):
    write_idx(trainer.folder / "other", seed=2)
    (trainer.folder / "other.toml").write_text("flatten".join(MODEL.rsplit("relu", 1)))
    second = [":", "-np", 1, *trainer.command, "--servers", 0, *flags.split()]
    assert re.search(
        sides, trainer.refuses("the workers' flags or files differ", "--servers", 0, *second, ranks=1).stderr
    )


@pytest.mark.skipif("avx2" not in Path("/proc/cpuinfo").read_text(), reason="it needs a CPU with two kinds of GEMM")
def test_on_unlike_cpus_linear_layers_go_dense_and_the_replicas_stay_equal(trainer):
    flags = ["--batch", 32, "--servers", 0, "--scheme", "sfb", "--checkpoint_dir", "saved"]
    report, _ = trainer(*flags, "--max_steps", 1, ranks=2)
    assert "sfb" in [layer["scheme"] for layer in report["layers"]]
    older = '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || export ONEDNN_MAX_CPU_ISA=SSE41; exec "$@"'
    trainer.command = ["sh", "-c", older, "sh", *trainer.command]
    report, _ = trainer(*flags, "--max_steps", 6, ranks=2)
    assert "the workers round products differently" in trainer.output
    assert "differed from the chief" not in trainer.output
    assert len(set(report["checksums"])) == 1
