"""Inventories as people and spreadsheets save them."""

import gzip
import json

import pytest
from support import scenario

import zsim

ROWS = {"params": [{"name": "é.weight", "shape": [50257, 768]}]}


def simulate(path):
    return zsim.simulate(scenario(str(path)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.yaml", "params:\n- {name: é.weight, shape: [50257, 768]}\n---\n"),
        ("m.YML", json.dumps(ROWS)),
        ("m.txt", json.dumps(ROWS)),
        ("m.json", json.dumps({"$schema": "x"} | ROWS)),
        ("m.txt", "name\tshape\r\né.weight\t50257x768\r\n".encode("utf-16")),
        ("m.csv", "name;shape\né.weight;50,257\N{MULTIPLICATION SIGN}768\n".encode("cp1252")),
        ("m.csv.gz", gzip.compress("name,shape\né.weight,50 257 x 768\n".encode(), mtime=0)),
        ("m.csv", 'name,shape\né.weight,"50257,768"\n'),
    ],
)
def test_every_form_gives_the_same_tensor(name, content, saved):
    result = simulate(saved(content, name))
    assert [*result.parameters.name, *result.parameters.elements] == ["é.weight", 50257 * 768]
    assert not any(gap["key"] == "shape" for gap in result.gaps)


@pytest.mark.parametrize(
    ("cell", "elements", "other"),
    [("50,257", 50 * 257, "50257"), ("768,768", 768**2, "768768"), ("50 257", 50 * 257, "50257")],
)
def test_a_shape_with_two_readings_opens_as_ever_and_names_the_other(cell, elements, other, saved):
    result = simulate(saved(f'name,shape\na,"[768,768]"\nb,"{cell}"\nc,"{cell}"\n', "m.csv"))
    assert [*result.parameters.elements] == [768**2, elements, elements]
    (reason,) = (gap["reason"] for gap in result.gaps if gap["key"] == "shape")
    assert reason.startswith("m.csv:3 ")
    assert f"one dimension of {other}" in reason
    assert "1 more row" in reason


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("32.000x64", "32.000 could be 32 or 32000"),
        ("32.000", "32.000 could be 32 or 32000"),
        ("50.257x64", "expected a whole number"),
        ("[50,257, 768]", "mixes grouped digits"),
        ("50 257, 768", "mixes grouped digits"),
        ("1x" * 100 + "768", "longer than 200"),
    ],
)
def test_a_shape_that_would_be_misread_is_refused(cell, message, saved):
    with pytest.raises(zsim.ScenarioError, match=rf"m\.csv:2: shape.*{message}"):
        simulate(saved(f"name;shape\na;{cell}\n", "m.csv"))
