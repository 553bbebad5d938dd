"""Bytes become the text that was saved, or are refused with the cause."""

import gzip
import subprocess
import sys

import pytest
from bs4 import dammit
from hypothesis import given
from hypothesis import strategies as st
from support import scenario

import zsim
from zsim.io.files import read_text

WESTERN = "\u201cJos\xe9\u2019s\u201d \u2013 5 \u20ac\u2026"
DECLARATION = '<?xml version="1.0" encoding="cp1251"?>\n'


@pytest.fixture(autouse=True)
def no_guess(monkeypatch):
    """Fail if chardet or charset-normalizer would be asked, since users may have neither."""
    (name,) = (name for name in vars(dammit) if name.endswith("chardet_dammit"))
    monkeypatch.setattr(dammit, name, lambda _: pytest.fail("a guess"))


@pytest.mark.parametrize("name", ["\u2713.w", "\u0432\u0435\u0441", "\u5c42.w", "\xe9", "\xc3\xa9"])
def test_a_tiny_inventory_in_utf_8_keeps_its_name(name, saved):
    path = saved(f"name,shape\n{name},4x4\n", "model.csv")
    assert list(zsim.simulate(scenario(str(path))).parameters["name"]) == [name]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1f\ufeff"), min_size=1))
def test_any_text_comes_back_from_each_unicode_encoding(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    marked = [f"\ufeff{text}".encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")]
    for raw in (text.encode(), gzip.compress(text.encode()), *marked):
        path.write_bytes(raw)
        assert read_text(path) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("text", [WESTERN, DECLARATION + WESTERN])
def test_quotes_stay_and_a_declared_encoding_is_only_text(text, encoding, saved):
    assert read_text(saved(text.encode(encoding))) == text


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ("model: gpt2\n".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("# \xe9\nmodel: gpt2\n".encode("utf-16-be"), "UTF-16 without a byte-order mark"),
        ("model: gpt2\n".encode("utf-16")[:-1], "says utf-16le, but it is damaged"),
        (b"\xef\xbb\xbf# caf\xe9\n", "says utf-8, but it is damaged"),
        ("# \u3001\u3002\n".encode("shift-jis"), "not UTF-8, UTF-16 or Windows-1252"),
        (DECLARATION.encode() + b"\x81", "not UTF-8, UTF-16 or Windows-1252"),
    ],
)
def test_other_bytes_are_refused_with_the_cause(raw, cause, saved):
    with pytest.raises(zsim.ScenarioError, match=rf"run\.yaml: .*{cause}.*save it as UTF-8"):
        read_text(saved(raw))


def test_a_hole_in_a_log_does_not_lose_the_log(saved):
    text = "a line\n" * 100 + "\0" * 50 + "another\n"
    assert read_text(saved(text)) == text


def test_an_empty_file_is_read_in_silence(saved):
    """This needs a process of its own, because pytest catches what is logged."""
    code = "import sys, pathlib, zsim.io.files as f; print(f.read_text(pathlib.Path(sys.argv[1])))"
    done = subprocess.run([sys.executable, "-c", code, saved(b"")], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("\n", "")


JOBS = {
    "sft.yaml": "model_name_or_path: gpt2\nper_device_train_batch_size: 1\n"
    "gradient_accumulation_steps: 4\nmax_length: 128\nbf16: true\nrun_name: {0}\n",
    "sft.sh": "torchrun --nproc_per_node 2 sft.py --run_name '{0}' --model_name_or_path gpt2 \\\n"
    "  --per_device_train_batch_size 1 --gradient_accumulation_steps 4 --max_length 128 --bf16\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_file_that_is_written_back_keeps_its_text(name, encoding, saved, cli, tmp_path):
    text = f"# {WESTERN}\n{JOBS[name].format(WESTERN)}"
    path = saved(text.replace("\n", "\r\n").encode(encoding), name)
    pins = ["--pin", "sharding.stage", "--pin", "training.recompute"]
    done = cli("plan", path, "--ranks", 2, *pins, "--jobs", 1, "--out", tmp_path / "out")
    assert done.status == 0, done.err
    (written,) = (tmp_path / "out").rglob(name)
    after = written.read_bytes().decode()
    assert after != text
    assert after.startswith(f"# {WESTERN}\n") and after.count(WESTERN) == 2
