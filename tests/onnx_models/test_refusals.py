"""Files and feeds that cannot be used get one error that names the cause."""

import os

import numpy as np
import onnx
import pytest

import gingham
from gingham.core.feeds import FeedWarning
from gingham.onnx import OnnxError, load
from gingham.onnx.reading import read_file
from onnx_models.making import normal, parsed

LOOKUP = """net (int64[N, T] ids, float[N, 3, 2, 4] image)
=> (float[N, T, 300] y, float[N, 3, 2, 4] z) {
    y = Gather (table, ids)
    z = Relu (image)
}"""
TABLE = normal(10, 300)
FEED = {"ids": np.array([[1, 2], [3, 4]]), "image": normal(2, 3, 2, 4)}

links = pytest.mark.skipif(os.name == "nt", reason="Symbolic links need an administrator.")


def saved(folder, location="weights.bin"):
    """Save a model with external data, and then say that the data is at `location`."""
    folder.mkdir(exist_ok=True)
    model, path = parsed(LOOKUP, table=TABLE), folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_all_that_is_unsupported_is_listed_with_its_nodes():
    text = """net (float[2, 2] x, string[1] words) => (float a, float b, float[2] c, float[2] d) {
        [first] a = Det (x)
        [second] b = Det (x)
        [fused] c = com.example.Fused (x)
        [padding] e = Pad <mode = "spiral"> (x, x)
        [narrow] d = Cast <to = 18> (e)
    }"""
    with pytest.raises(OnnxError) as caught:
        load(parsed(text))
    assert str(caught.value).splitlines()[1:] == [
        "  - the op Det: node 'first', node 'second'",
        "  - the op com.example.Fused: node 'fused'",
        "  - Pad with mode='spiral': node 'padding'",
        "  - the type float8e4m3fnuz: the Cast node 'narrow'",
        "  - the type string: the input 'words'",
        "A plugin can add an op: see docs/onnx.md.",
    ]


@pytest.mark.parametrize(("opset", "words"), [(99, "opset 99"), (6, "Dropout before opset 7")])
def test_an_opset_out_of_range(opset, words):
    with pytest.raises(OnnxError, match=f"{words}.*node 'y'"):
        load(parsed("net (float[2] x) => (float[2] y) { y = Dropout (x) }", opset))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole, path = parsed(LOOKUP, table=TABLE[:2, :2]).SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(OnnxError, match=r"cut\.onnx is truncated"):
            load(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(OnnxError, match="git lfs pull"):
        load(path)
    with pytest.raises(OnnxError, match=r"Could not read .*absent\.onnx"):
        load(tmp_path / "absent.onnx")


def test_large_weights_are_read_past_protobuf_and_a_cut_in_them_is_seen(tmp_path):
    table, path = normal(50, 300), tmp_path / "large.onnx"
    path.write_bytes(whole := parsed(LOOKUP, table=table).SerializeToString())
    assert list(read_file(path)[1]) == ["table"]
    np.testing.assert_array_equal(load(path).run(FEED)[0], table[FEED["ids"]])
    for length in (*range(0, len(whole), 997), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(OnnxError, match=f"is truncated.*{length:,} bytes"):
            load(path)


def test_external_data_must_be_there_and_whole(tmp_path):
    path, data = saved(tmp_path), tmp_path / "weights.bin"
    np.testing.assert_array_equal(load(path).run(FEED)[0], TABLE[FEED["ids"]])
    with pytest.raises(OnnxError, match="Load the model by its path"):
        load(path.read_bytes())
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(OnnxError, match=r"weights\.bin is truncated.*'table'"):
        load(path)
    data.unlink()
    with pytest.raises(OnnxError, match=r"weights\.bin, which holds .*'table'.* is missing"):
        load(path)


@pytest.mark.parametrize("way", ["relative", "absolute", pytest.param("link", marks=links)])
def test_external_data_outside_the_folder_is_not_read(tmp_path, way):
    outside = saved(tmp_path / "other").with_name("weights.bin")
    location = {"relative": "../other/weights.bin", "absolute": str(outside), "link": "link"}[way]
    path = saved(tmp_path / "own", location)
    if way == "link":
        path.with_name("link").symlink_to(outside)
    with pytest.raises(OnnxError, match="outside the model's folder"):
        load(path)


@links
def test_a_cache_that_links_both_files_is_read(tmp_path):
    saved(tmp_path / "blobs")
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    found = load(tmp_path / "snapshot/model.onnx").run(FEED)
    np.testing.assert_array_equal(found[0], TABLE[FEED["ids"]])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"idz": [[1]]}, r"no input 'idz'. Its inputs are 'ids': int64\[N, T\]"),
        ({"ids": [[1, 2], [3, 10]]}, "'ids', row 1, column 1: found 10.* from -10 to 9"),
        ({"ids": [[1, 2.5], [3, 4]]}, "'ids', row 0, column 1: found 2.5"),
        ({"ids": [[1, 2], [3]]}, "'ids', row 1"),
        ({"ids": [1, 2]}, r"add a batch axis"),
        ({"ids": [[1]] * 3}, "were given 3 and 2 rows"),
        ({"image": normal(2, 2, 4, 3)}, "takes channels first"),
    ],
)
def test_a_wrong_feed_is_located(change, words):
    with pytest.raises(gingham.FeedError, match=words):
        load(parsed(LOOKUP, table=TABLE)).run(FEED | change)


def test_feeds_as_people_give_them():
    model = load(parsed(LOOKUP, table=TABLE))
    loose = {"image": np.asfortranarray(FEED["image"], ">f8"), "ids": [[1.0, 2], [3, 4]]}
    for found, expected in zip(model.run(loose), model.run(None, FEED), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert [each.shape for each in model.run(["z"], FEED)] == [(2, 3, 2, 4)]
    with pytest.raises(gingham.FeedError, match="Nothing was given for 'image'"):
        model.run({"ids": [[1]]})
    with pytest.raises(gingham.FeedError, match="by name, in a dict"):
        model.run(FEED["ids"])
    with pytest.warns(FeedWarning, match="'image', row 0.*NaN"):
        model.run(FEED | {"image": FEED["image"] * np.nan})


def test_shapes_that_do_not_fit_name_the_node():
    model = load(parsed("net (float[N, M] x) => (float[N, N] y) { [square] y = MatMul (x, x) }"))
    with pytest.raises(ValueError, match=r"In the MatMul node 'square', given float32\[2, 3\]"):
        model.run({"x": normal(2, 3)})


def test_a_length_past_the_table_of_positions_is_an_error():
    text = """net (float[T] x) => (float[T, 300] y) {
        start = Constant <value_int = 0> ()
        step = Constant <value_int = 1> ()
        length = Size (x)
        positions = Range (start, length, step)
        y = Gather (table, positions)
    }"""
    with pytest.raises(IndexError, match="index 10 is out of range: the axis has 10 entries"):
        load(parsed(text, table=TABLE)).run({"x": normal(11)})


@pytest.mark.parametrize(
    ("node", "shape", "good", "bad"),
    [
        ("Gather <axis = 1> (x, i)", [2], -3, 3),
        ("GatherElements <axis = 1> (x, i)", [2, 1], -3, -4),
        ("GatherND (x, i)", [1, 2], 1, 2),
        ("GatherND <batch_dims = 1> (x, i)", [2, 1], 2, 3),
        ("ScatterElements <axis = -1> (x, i, x)", [2, 3], -1, 3),
        ("ScatterND (x, i, x)", [2, 1], -2, 2),
        ("ReverseSequence (x, i)", [3], 2, 3),
        ("TensorScatter <axis = 1> (x, x, i)", [2], 0, 1),
        ("NegativeLogLikelihoodLoss <ignore_index = 7> (x, i)", [2], 7, 3),
        ("SoftmaxCrossEntropyLoss (x, i)", [2], 2, 3),
    ],
)
def test_a_computed_index_out_of_range_names_its_node(node, shape, good, bad):
    text = (
        f"net (float[2, 3] x, int64{shape} j) => (float[] y) {{ i = Neg (j) [picker] y = {node} }}"
    )
    model = load(parsed(text, 24))
    model.run({"x": normal(2, 3), "j": np.full(shape, -good)})
    with pytest.raises(IndexError, match=rf"In 'picker.* {bad} is out of range.* from 0 to \d"):
        model.run({"x": normal(2, 3), "j": np.full(shape, -bad)})


@pytest.mark.parametrize("node", ["At (s, i)", "Insert (s, x, i)", "Erase (s, i)"])
def test_a_position_outside_a_sequence(node):
    text = f"""net (float[2] x, int64 i) => (bool y) {{
        s = SequenceConstruct (x, x) t = Sequence{node} y = OptionalHasElement (t)
    }}"""
    with pytest.raises(IndexError, match=r"'t'.* 3 is out of range: the axis has 2"):
        load(parsed(text)).run({"x": normal(2), "i": 3})


def test_an_index_in_a_branch_that_is_not_taken_is_no_error():
    text = """net (float[2] x, bool c, int64 i) => (float y) {
        y = If (c) <then_branch = t () => (float a) { j = Neg (i) a = Gather (x, j) },
                    else_branch = e () => (float b) { b = ReduceSum <keepdims = 0> (x) }>
    }"""
    model, feed = load(parsed(text)), {"x": [1, 2], "i": 5}
    assert model.run(feed | {"c": False})[0] == 3
    with pytest.raises(IndexError, match="-5 is out of range"):
        model.run(feed | {"c": True})
