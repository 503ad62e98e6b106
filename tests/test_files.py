"""save and load."""

import json
import os

import numpy as np
import pytest
from array_helpers import assert_same, put

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, I32


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors.safetensors"


def test_round_trip_keeps_types_shapes_and_values(device, path):
    tensors = {str(dtype): put(device, [[1, 0, 3]], dtype) for dtype in (BF16, F16, F32, I32, np.dtype(bool))}
    tensors |= {"scalar": put(device, 2.5, BF16), "empty": cs.zeros((0, 3), device=device)}
    cs.save(tensors, str(path))
    loaded = cs.load(path)
    assert loaded.keys() == tensors.keys()
    for name, array in loaded.items():
        assert (type(array), array.dtype) == (np.ndarray, tensors[name].dtype)
        assert_same(array, tensors[name])


def test_views_are_saved_by_value(device, path):
    x = put(device, [[1, 2, 3], [4, 5, 6]], F32)
    cs.save({"transposed": x.T, "reversed": x[::-1, ::2], "broadcast": np.broadcast_to(x[:1], (2, 3))}, path)
    assert {name: array.tolist() for name, array in cs.load(path).items()} == {
        "transposed": [[1, 4], [2, 5], [3, 6]],
        "reversed": [[4, 6], [1, 3]],
        "broadcast": [[1, 2, 3], [1, 2, 3]],
    }


@pytest.mark.parametrize("kept", [0, 4, 20, -1])
def test_cut_file_is_named(path, kept):
    cs.save({"x": np.ones(100)}, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"load: .*tensors\.safetensors is cut short"):
        cs.load(path)


def test_bad_paths_are_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        cs.load(path)
    with pytest.raises(ValueError, match="got the folder"):
        cs.load(path.parent)
    with pytest.raises(ValueError, match=r"^save: path .* got the folder"):
        cs.save({}, path.parent)
    with pytest.raises(TypeError, match=r"^load: path must be"):
        cs.load(None)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        cs.save({}, path / "inner.safetensors")


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        (np.ones(2), TypeError, "tensors must be a dict"),
        ({"x": np.ones(2), "y": [1, 2]}, TypeError, "y must be a NumPy, CuPy or other DLPack array"),
        ({"z": np.ones(2, complex)}, TypeError, "z must hold bools, integers or floats.*got complex128"),
        ({1: np.ones(2)}, ValueError, "a name must be a string"),
        ({"__metadata__": np.ones(2)}, ValueError, "a name must be a string other than"),
    ],
)
def test_refused_save_keeps_the_old_file(path, tensors, error, message):
    cs.save({"old": np.ones(2)}, path)
    with pytest.raises(error, match=f"^save: {message}"):
        cs.save(tensors, path)
    assert list(cs.load(path)) == ["old"]


def test_full_disk_keeps_the_old_file_and_leaves_no_draft(path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    cs.save({"old": np.ones(2)}, path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        cs.save({"new": np.ones(2)}, path)
    assert list(cs.load(path)) == ["old"]
    assert list(path.parent.iterdir()) == [path]


def test_a_tensor_of_8_bit_floats_is_named(path):
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(2))
    with pytest.raises(ValueError, match=r"^load: w in .* got F8_E4M3"):
        cs.load(path)
