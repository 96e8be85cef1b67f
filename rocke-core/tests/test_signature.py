"""Signatures: the requests, the problems and the bindings that they give."""

import pickle

import attrs
import numpy as np
import pytest

from rocke import ArgumentError, PluginError, run
from rocke._runtime._interop import convert
from rocke.expr import Condition, evaluate
from rocke.family import DType, Flag, Float, In, Int, Out, Signature, Size, Text, Word, family_from
from rocke.family._binding import binder
from rocke.family._placement import tensor_rules
from rocke.plugin import Placeholder
from rocke.testing import use_plugins


class Pick(Signature, positional="rows col"):
    """Picks some of each row."""

    x = In("... col", dtypes=("fp16", "fp32"))
    weight = In("col", dtype=x.dtype)
    bias = In("... col", dtypes=("fp32", "bf16"), optional=True, broadcast=True)
    count = Int(2, at_least=1)
    eps = Float(0.5, at_least=0)
    order = Word(("", "up", "down"))
    sort = Flag(False)
    out_dtype = DType(("fp16", "fp32"), x.dtype, option=True)
    half = x.size("col") // 2
    fits = Condition(count <= half, "count is {count}, over half of {col}")
    y = Out("... col", dtype=out_dtype, in_place=("x",))
    best = Out("... count", dtype="int32")


def bind(*arrays, planned=None, signature=Pick, **named):
    tensors, _ = convert(dict(enumerate(arrays)) | named, None)
    arrays = [tensors.pop(n) for n in range(len(arrays))]
    return list(binder("pick", signature)(planned, "toy", *arrays, **tensors))


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


def test_a_request_is_a_frozen_value_in_one_spelling():
    request = Pick(np.int64(3), 8, dtype=np.float32, order=" UP", inputs="bias:bfloat16")
    assert request == Pick(3, 8, dtype="fp32", order="up", inputs="bias:bf16")
    assert hash(request) == hash(pickle.loads(pickle.dumps(request)))
    assert (request.out_dtype, request.facts()["out_dtype"]) == (None, "fp32")
    assert attrs.evolve(request, col=20).facts()["half"] == 10
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        request.col = 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rows": -1}, "rows is -1; it must be 0 to"),
        ({"rows": True}, "rows is True; pass an integer"),
        ({"count": 5}, "count is 5, over half of 8"),
        ({"eps": -1}, "eps is -1.0; it must be at least 0"),
        ({"eps": float("nan")}, "eps is nan"),
        ({"order": "upp"}, "did you mean 'up'"),
        ({"sort": 2}, "sort is 2; pass True or False"),
        ({"dtype": "int8"}, "dtype 'int8' is not supported"),
        ({"inputs": "bais"}, "did you mean 'bias'"),
        ({"inputs": "bias:fp32,bias:bf16"}, "two kinds of bias"),
    ],
)
def test_a_wrong_field_is_named(fields, message):
    with pytest.raises(ArgumentError, match=message):
        Pick(**{"rows": 3, "col": 8, **fields})


def test_arrays_give_the_sizes_types_and_strides_and_results_are_allocated():
    call = bind(ones(2, 3, 32)[..., :8], ones(8), ones(3, 1, dtype=np.float32), count=3)[0]
    facts = call.request.facts()
    assert [facts[name] for name in ("rows", "col", "x_stride_rows")] == [6, 8, 32]
    assert facts["inputs"] == "bias:fp32"
    assert [(x.shape, x.dtype) for x in call.result] == [((2, 3, 8), "fp16"), ((2, 3, 3), "int32")]
    # The bias's leading axes do not step evenly, so it alone is copied.
    assert [source.dtype for _, source in call.before] == ["fp32"]


@pytest.mark.parametrize(
    ("array", "fastest", "vector"),
    [
        (ones(4, 9)[:, :8], 1, 1),
        (ones(4, 16)[:, ::2], 1, 0),
        (ones(4, 12)[:, :8], 1, 4),
        (ones(8, 4).T, 0, 4),
        (ones(34)[2:].reshape(4, 8), 1, 2),
    ],
)
def test_each_tensors_vector_follows_from_its_strides_and_alignment(array, fastest, vector):
    def inferred(call):
        tensors, facts = call.request.declared.tensors, call.request.facts()
        rules = dict(rule for name in ("x", "weight") for rule in tensor_rules(tensors[name]))
        return [evaluate(rules[x][0], facts) for x in ("x_fastest", "x_vector", "weight_vector")]

    assert list(map(inferred, bind(array, ones(8)))) == [[fastest, vector, 8], [1, 8, 8]]


def test_options_default_to_the_plans():
    planned = Pick(3, 8, eps=2, order="down")
    request = bind(ones(5, 8), ones(8), planned=planned, eps=3, order=None)[0].request
    assert (request.rows, request.eps, request.order) == (5, 3, "down")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": ones(7)}, r"weight has the shape \(7,\), but needs \(8\)"),
        ({"weight": ones(8, dtype=np.float32)}, "x is fp16 and weight is fp32; use one type"),
        ({"weight": None}, "weight is a NoneType; pass a NumPy array"),
        ({"x": ones()}, r"x has the shape \(\), but needs \(any\)"),
        ({"bias": ones(2, 8, dtype=np.float32)}, "does not broadcast to"),
        ({"bias": ones(8)}, "bias's dtype 'fp16' is not supported"),
        ({"y": ones(8, 3)}, r"y has the shape \(8, 3\), but needs \(3, 8\)"),
        ({"y": np.broadcast_to(ones(8), (3, 8))}, "y is read-only"),
        ({"y": np.lib.stride_tricks.as_strided(ones(24), (3, 8), (2, 2))}, "repeats its elements"),
        ({"y": ones(3, 8), "out_dtype": "fp32"}, "out_dtype is fp32 and y is fp16"),
        ({"epss": 1}, "pick has no option 'epss'; did you mean 'eps'"),
    ],
)
def test_wrong_arguments_are_named(changes, message):
    with pytest.raises(ArgumentError, match=message):
        bind(**{"x": ones(3, 8), "weight": ones(8), **changes})


def test_an_output_is_written_in_place_or_by_way_of_a_copy():
    x, weight = ones(4, 8), ones(8)
    assert not bind(x, weight, y=x)[0].after
    assert len(bind(x[:3], weight, y=x[1:])[0].after) == 1
    assert len(bind(x[:1], weight, y=weight[None])[0].after) == 1
    with pytest.raises(ArgumentError, match="y overlaps best"):
        bind(x, weight, y=(y := ones(4, 8)), best=y.view(np.int32)[:, :2])


class Sized(Signature):
    """Each of its axes gets a size in another way."""

    TYPES = ("float16", "float32")
    k = Int(2)
    x = In("... col", dtypes=TYPES, broadcast=True)
    y = In("... col", dtype=x.dtype, broadcast=True)
    half = x.size("col") // 2
    Cos = In("half", dtype=x.dtype, optional=True)
    seeds = In("k count", dtype=x.dtype, optional=True)
    flat = Out("rows k", dtypes=TYPES)
    bins = Out("... bin", dtype="bool")


def bind_sized(planned=None, **named):
    arrays = {"x": ones(3, 1), "y": ones(2, 1, 8), "bins": ones(2, 3, 5, dtype=bool)} | named
    return bind(signature=Sized, planned=planned, **arrays)[0]


def test_a_size_comes_from_broadcasting_a_fact_an_option_an_output_or_the_plan():
    call = bind_sized(Cos=ones(4))
    assert [x.shape for x in call.result] == [(6, 2), (2, 3, 5)]
    assert call.request.replace(arch=None) == Sized(rows=6, col=8, bin=5, inputs="cos")
    call = bind_sized(Sized(rows=1, col=8, bin=7, flat_dtype="fp32"), bins=None)
    assert [(x.shape, x.dtype) for x in call.result] == [((6, 2), "fp32"), ((2, 3, 7), "bool")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Cos": ones(3)}, "half is 4, but the arrays have 3"),
        ({"seeds": ones(3, 1), "k": 5}, "k is 5, but the arrays have 3"),
        ({"k": -1}, "k is -1; it must be at least 0"),
        ({"bins": None}, "no input has bins's axis 'bin'; pass bins"),
        ({"x": ones(4, 3)}, "does not broadcast"),
    ],
)
def test_sizes_that_disagree_are_refused(changes, message):
    with pytest.raises(ArgumentError, match=message):
        bind_sized(**changes)


def test_c_learns_where_each_array_lies():
    facts, extents = Pick(3, 8, out_dtype="fp32").facts(), Pick.declared.extents
    found = [(evaluate(x.size, facts), evaluate(x.stride, facts)) for x in extents["y"].axes]
    assert (found, evaluate(extents["y"].itemsize, facts)) == ([(3, 8), (8, 1)], 4)
    assert [name for name in extents if extents[name].is_written] == ["y", "best"]


def test_a_subclass_replaces_and_hides_what_it_inherits():
    class Best(Pick, hidden="order bias"):
        count = 1
        limit = Size(9)

    request = Best(rows=3, col=8)
    assert (request.facts()["count"], request.limit, request.order) == (1, 9, "")
    assert isinstance(request, Signature) and not isinstance(request, Pick)
    assert not hasattr(request, "count")
    assert not {"count", "order"} & attrs.fields_dict(Best).keys()
    with pytest.raises(ArgumentError, match="no option 'bias'"):
        bind(ones(3, 8), ones(8), signature=Best, bias=ones(8))
    assert Pick(3, 8, order="up").order == "up"


def test_a_signature_with_two_bases_has_the_declarations_of_both():
    class Limited(Pick):
        limit = Size(9)
        count = Int(3)

    class Shifted(Pick):
        shift = In("col", dtype="fp32")
        is_short = Condition(Pick.col < 10, "col is {col}")

    class Both(Limited, Shifted):
        room = Limited.limit - Limited.count

    assert Both(rows=3, col=8).facts()["room"] == 6
    assert [*Both(rows=3, col=8).sample(np.random.default_rng(0))] == ["x", "weight", "shift"]
    with pytest.raises(ArgumentError, match="col is 10"):
        Both(rows=3, col=10)


def test_random_inputs_have_the_requests_shapes_and_types():
    inputs = Pick(3, 8, inputs="bias").sample(np.random.default_rng(0))
    found = {name: (array.shape, array.dtype) for name, array in inputs.items()}
    assert found == {"x": ((3, 8), "f2"), "weight": ((8,), "f2"), "bias": ((3, 8), "f4")}


def test_a_declaration_that_makes_no_sense_fails_at_import():
    with pytest.raises(PluginError, match="distinct names"):
        In("a *b", dtype="fp32")
    with pytest.raises(PluginError, match="needs its dtypes"):
        In("a")
    with pytest.raises(PluginError, match="cannot declare 'stream'"):

        class Wrong(Signature):
            stream = Int(0)

    with pytest.raises(PluginError, match="'out' is declared twice"):

        class Twice(Signature):
            out = Out("rows out", dtype="fp32")

    with pytest.raises(PluginError, match="y has its own 'y_stride_n'"):

        class Clashing(Signature):
            y_stride_n = Int(0)
            y = Out("n", dtype="fp32")


@pytest.mark.parametrize("value", [["a"], {"a": 1}, 3])
def test_a_field_of_text_refuses_other_values(value):
    class Named(Signature):
        label = Text("")

    assert Named(label="a").label == "a"
    with pytest.raises(ArgumentError, match="label is .*; pass text"):
        Named(label=value)


def test_a_call_on_placeholders_is_checked_and_gives_results_with_no_kernel(hooks):
    @attrs.frozen
    class Form:
        source: tuple

        def allocate(self, shape, dtype, transposed=False):
            form = {"shape": shape, "strides": np.empty(shape, np.int32).strides, "itemsize": 4}
            return Placeholder(**form, dtype=dtype, writable=True, storage=Form((shape, dtype)))

    x, weight = (Form(()).allocate(shape, "fp32") for shape in ((2, 3, 8), (8,)))
    parts = dict.fromkeys(["spec_fields", "validate", "program", "conformance"])
    with use_plugins({"p": hooks(families=[family_from("pick", Pick, **parts)])}, installed=False):
        assert run("pick", x, weight, count=3) == (((2, 3, 8), "fp32"), ((2, 3, 3), "int32"))
        with pytest.raises(ArgumentError, match=r"weight has the shape \(2, 3, 8\)"):
            run("pick", x, x)
