"""Lengths from files as people save them, and from distributions."""

import numpy as np
import pytest

import zsim
from zsim.io.schema import parse
from zsim.samples.lengths import sample_lengths
from zsim.scenario.data import Lengths


def lengths_of(stated, folder, limit=10**6, count=None):
    return sample_lengths(parse(Lengths, stated), folder, limit, count)


@pytest.mark.parametrize(
    "text",
    [
        "12\n1024\n7\n",
        "\ufeff12\r\n\r\n1024\r\n0\r\n7",
        "# from my tokenizer\nlength\n 12 \n1,024\n\n7.0\n",
        "[12, 1024, 7]",
        "12 1024 7",
        ",0\n0,12\n1,1024\n2,7\n",
        'id,text,n_tokens\n5,"a; b",12\n,,\n9,"two\nlines","1,024"\n3,c,7\n',
        "sep=;\nText;Length\na, b;12\nc;1024\nd;\ne;7\n",
        "id,text,length\n1,a\tb,\n2,c,12\n3,d,1024\n4,e,7\nTotal,,1043\n",
        "text\tn\na\t12\nb\t1024\nc\t7\n",
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, text):
    (tmp_path / "l.txt").write_text(text, newline="")
    assert lengths_of("l.txt", tmp_path).tolist() == [12, 1024, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no lengths"),
        ("length\n", "lists no lengths"),
        ("12\n-3\n", "l.txt:2.*cannot be -3"),
        ("12\n3.5\n", "l.txt:2.*whole number"),
        ("12\n1.000\n", "could be 1 or 1000"),
        ("12\ntotal\n", "l.txt:2"),
        ("12\n" + "9" * 30, "at most"),
        ("id,length\n1,NaN\n2,12\n", "l.txt:2.*NaN"),
        ("12,40\n13,50\n", "add a header"),
        ("prompt_len,response_len\n12,40\n", "which column has the lengths: prompt_len, resp"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "l.txt").write_text(text)
    with pytest.raises(zsim.ScenarioError, match=message):
        lengths_of("l.txt", tmp_path)


def test_a_column_is_chosen_by_name_and_cut_and_repeated(tmp_path):
    (tmp_path / "l.csv").write_text("prompt_len,response_len\n12,40\n13,900\n")
    stated = {"file": "l.csv", "column": "response_len", "max": 100}
    assert lengths_of(stated, tmp_path, count=3).tolist() == [40, 100, 40]


def test_a_log_normal_has_its_stated_quantiles(tmp_path):
    lengths = lengths_of({"median": 600, "p90": 2200}, tmp_path)
    assert np.quantile(lengths, [0.5, 0.9]) == pytest.approx([600, 2200], rel=0.002)


@pytest.mark.parametrize("mean", [110, 700, 1000, 1024])
def test_a_mean_is_that_after_the_cut(tmp_path, mean):
    assert lengths_of({"mean": mean, "max": 1024}, tmp_path).mean() == pytest.approx(mean, abs=0.1)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({}, "give one of"),
        ({"median": 600, "p90": 500}, "p90: this needs a median"),
        ({"mean": 600, "max": 500}, "after the cut"),
    ],
)
def test_an_impossible_distribution_is_refused(tmp_path, stated, message):
    with pytest.raises(zsim.ScenarioError, match=message):
        lengths_of(stated, tmp_path)
