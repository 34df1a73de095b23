import numpy as np
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from haltwise.runtimes.onnx import int8
from haltwise.runtimes.onnx.writer import open_session

WIDTH = 96


def linear(weight, before="Identity(x)"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>
        linear (float[rows, {len(weight)}] x) => (float[rows, {weight.shape[1]}] y) {{
            value = {before}
            y = MatMul(value, weight)
        }}
    """)
    model.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), "weight"))
    return model


def error(model, values):
    """Quantise on half of the values, and give the relative error on the others."""
    seen, fresh = np.split(values.astype(np.float32), 2)
    [exact], [rounded] = (open_session(each).positional([fresh]) for each in (model, int8.quantise(model, [[seen]])))
    return np.abs(rounded - exact).mean() / np.abs(exact).mean()


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.integers(1, 40), st.sampled_from(["Identity(x)", "Relu(x)"]), st.floats(0, 5))
def test_no_two_neighbouring_products_overflow_16_bits(seed, width, before, shift):
    chance = np.random.default_rng(seed)
    values = chance.standard_cauchy((20, width)).astype(np.float32)
    rounded = int8.quantise(linear(chance.standard_t(3, (width, 7)) + shift, before), [[values]])
    [weight] = [numpy_helper.to_array(each) for each in rounded.graph.initializer if each.data_type == each.INT8]
    assert 255 * np.abs(weight[:-1].astype(int) + weight[1:]).max(initial=0) < 2**15
    assert np.abs(weight).max() >= 63


@pytest.mark.parametrize("activation", ["Gelu(x)", "Relu(x)"])
def test_values_on_one_side_of_zero_use_the_whole_byte(activation, monkeypatch):
    chance = np.random.default_rng(0)
    model, values = linear(np.eye(WIDTH), activation), chance.normal(-1, 1.5, (400, WIDTH))
    ours = error(model, values)
    monkeypatch.setattr(int8, "ONE_SIDED", 0)
    assert ours < 0.75 * error(model, values)


def test_an_outlying_channel_is_repeated_and_so_spares_the_others(monkeypatch):
    chance = np.random.default_rng(0)
    model, values = linear(chance.normal(size=(WIDTH, 16))), chance.normal(size=(400, WIDTH))
    assert "Concat" not in {node.op_type for node in int8.quantise(model, [[values.astype(np.float32)]]).graph.node}
    values[:, 5] = 300 * (np.arange(400) == 0)
    monkeypatch.setattr(int8, "EVEN", ["Identity"])
    ours = error(model, values)
    monkeypatch.setattr(int8, "WORTH_COPIES", np.inf)
    assert ours < 0.5 * error(model, values)


@pytest.mark.parametrize("before", ["Identity(x)", "Relu(x)"])
def test_a_silent_input_gives_zeros(before):
    zeros = np.zeros((3, WIDTH), np.float32)
    for seen in (zeros, zeros + 1):
        rounded = int8.quantise(linear(np.ones((WIDTH, 4)), before), [[seen]])
        assert not open_session(rounded).positional([zeros])[0].any()
