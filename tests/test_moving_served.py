"""Embedding and permutations are replayed for new shapes, and served from a bundle, in C too."""

import functools
import logging

import numpy as np
import pytest

import rocke
import rocke_emulator
from paper_gpu import Tensor, paper_gpu
from rocke.family import signatures
from rocke_engine._engine import native
from rocke_family_elementwise import embedding, permute
from test_c_runtime import launch
from test_new_shapes import compare


@pytest.mark.parametrize("channels", [3, 64])
def test_a_template_launches_as_the_long_way_does(channels, caplog):
    def calls():
        for n in range(100, 130, 2):
            images = Tensor(1 << 44, (n, channels, 16, 8 * n), "bfloat16")
            yield functools.partial(permute, images, [0, 2, 3, 1])
            table = Tensor(2 << 44, (1000, channels), "bfloat16")
            yield functools.partial(embedding, Tensor(1 << 44, (2, n), "int64"), table)

    caplog.set_level(logging.DEBUG, "rocke")
    with paper_gpu("sm90") as gpu:
        assert compare(gpu, calls())["template"] >= 20
    assert not caplog.text, "a call could not be traced"


def test_c_permutes_by_the_sizes_and_the_order(tmp_path, monkeypatch, rocke_cache):
    monkeypatch.setenv("ROCKE_HIP_LIB", str(rocke_emulator.library_path()))
    fields = {"d5": 2, "d6": 1600, "d7": 3, "order": 1234576, "dtype": "int16"}
    rocke.build_bundle(tmp_path, [signatures()["permute"](**fields, arch="gfx950")])
    x, out = np.arange(9600, dtype=np.int16).reshape(2, 3, 1600), np.empty((2, 1600, 3), np.int16)
    selection = native().Bundle(str(tmp_path), "gfx950", 0).select("permute", fields)
    launch(selection, {"input": x, "out": out}, rocke.get_target("gfx950"))
    assert (out == x.transpose(0, 2, 1)).all()
