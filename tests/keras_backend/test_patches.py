"""Patches of Keras are all in one module, and what they replace is as it was when last read."""

import ast
import functools
import importlib.util
import re
import zlib
from pathlib import Path

import keras  # noqa: F401 - It imports the backend.
import pytest

from keras_gingham.src import internals, patches

PATCHES = {name: each for name, each in vars(patches).items() if isinstance(each, patches.Patch)}

# If one of these fails, read the change upstream and make sure that the patch still does its job,
# on every path. Only then put in the new number.
CHECKSUMS = {
    "OPTIMIZER_APPLY": 1474797914,
    "SCALE_LOSS": 2448002454,
    "REDUCE_LOSS": 487886223,
    "UPDATE_MEAN": 921419658,
    "SAVE": 922910999,
    "INTERACTIVE_LOGGING": 974872266,
    "X64_MODE": 1050438255,
    "X64_BACKENDS": 2436407446,
    "SAVE_EDITED": 793477492,
    "SAVE_IMAGE": 901783626,
    "BACK_UP": 412071159,
    "SYMBOLIC_CALL": 2982020024,
    "CONVERT_INPUT": 4027377192,
    "SEQUENTIAL_DTYPE": 2970446593,
    "LOSS_CALL": 1624056784,
    "METRIC_UPDATE": 468501764,
    "LOSS_DTYPE": 1064289409,
    "IS_TRACING": 2929525144,
    "INPUT_SHAPE": 95510314,
    "HIDDEN_FRAMES": 3303196604,
    "TENSORFLOW": 2720669633,
    "DELETE_VARIABLE": 851950315,
    "RUN_GRAPH": 3906526723,
    "EXPORT": 2899942698,
    "TIME_DISTRIBUTED": 1900922308,
    "PLACE_CROP": 3912159860,
    "QUANTIZE": 1987402958,
    "SAVE_LAYER": 3016017770,
    "LOAD_LAYER": 4080481187,
    "HUB_ENABLE_LORA": 2654552513,
    "HUB_GENERATE": 2409642426,
    "HUB_CONVERT_SETTINGS": 3882015570,
    "HUB_LLAMA_CONFIG": 1832583725,
    "HUB_MAKE_LLAMA": 51291376,
    "HUB_BACKBONE_CONFIG": 2269895223,
    "HUB_BACKBONE_ARGUMENTS": 4140758220,
    "HUB_CONVERT_TOKENIZER": 954944874,
    "HUB_SAVE_ASSETS": 2201943504,
    "HUB_LOAD_ASSETS": 2609576046,
    "HUB_FETCH_ASSETS": 279483933,
    "HUB_TOKENIZER_CONFIG": 3704385222,
    "HUB_MAKE_TOKENIZER": 571996913,
    "HUB_SAVE_LORA": 3569861696,
    "HUB_SAVE_FOLDER": 2009581979,
    "HUB_EXPORT_BACKEND": 1487463288,
    "HUB_EXPORT_BACKBONE": 2170153367,
    "HUB_EXPORT_TOKENIZER": 2563619692,
    "HUB_INTERPOLATE": 3510518014,
    "ASK_FOR_TENSORFLOW": 1119943843,
    "SERIALIZED_SHAPES": 2720669633,
    "LOOKUP_BOOKKEEPING": 2720669633,
    "LOOKUP_METHODS": 1347883669,
    "LOOKUP_FILES": 3116818007,
    "TEXT_METHODS": 3720180330,
    "HASHING_METHODS": 2648357189,
    "ADAPT_NUMBERS": 2560655167,
    "SUMMARIZE_BINS": 706270375,
    "FEATURE_SPACE": 3341615099,
    "LOADERS": 351230700,
    "FIND_POLICY": 618216710,
    "SKIPPED_ATTRIBUTES": 3884755090,
    "HUB_LOAD_TASK": 3389246243,
    "EXTRACT_PATCHES": 304892045,
    "EXTRACT_VOLUMES": 277550251,
    "RECONSTRUCT_PATCHES": 3462036693,
    "EMBED": 409002215,
    "EMBED_QUANTIZED": 3334939901,
    "R2_UPDATE": 2442820978,
    "R2_RESULT": 2531065470,
    "LOAD_WEIGHTS": 3017013026,
    "LOAD_LEGACY_WEIGHTS": 3486356103,
    "SET_WEIGHTS": 2391731091,
    "CLIP_GRADIENTS": 2220904997,
    "SSIM": 1372060437,
    "SSIM_DTYPE": 2749922420,
    "DISCRETIZATION_DTYPE": 2718048340,
    "SEQUENTIAL_BUILD": 1133742547,
    "LOSS_OPS": 1037787761,
    "UPDATE_IOU": 1339563724,
    "MAKE_IOU": 1471493307,
    "CONFUSION_MATRIX": 843715602,
    "NORMALIZE": 388706809,
    "NORMALIZE_GROUPS": 253845103,
}
PRIVATE_CHECKSUMS = {
    "Variable": 3872626885,
    "config": 1805811705,
    "ProgbarLogger": 1631045620,
    "Layer": 4278009007,
    "FeatureSpace": 1015464610,
    "HashedCrossing": 4284953265,
    "IndexLookup": 2288924616,
    "Normalization": 1915899112,
    "TextVectorization": 1436567804,
    "Loss": 1174358969,
    "Metric": 3212555039,
    "R2Score": 989292186,
    "Functional": 785675841,
    "Sequential": 1735548483,
    "Function": 2343260595,
    "SymbolicArguments": 2484674975,
    "Int8Strategy": 3582426385,
    "H5IOStore": 2906952101,
    "PyDatasetAdapter": 1445600485,
    "EpochIterator": 3484911068,
    "BaseTrainer": 3473486682,
    "dataset_utils": 4243500589,
    "traceback_utils": 2878371364,
    "Backbone": 3499024323,
    "LlamaCausalLM": 685769541,
    "BytePairTokenizer": 1161201481,
}


@functools.cache
def sources(package):
    """Return the text of each module of an installed package, without importing it."""
    root = Path(importlib.util.find_spec(package).origin).parent
    names = {
        path: path.relative_to(root.parent).with_suffix("").parts for path in root.rglob("*.py")
    }
    return {".".join(name): path.read_text("utf-8") for path, name in names.items()}


def words_of(target):
    """Return the code that defines a name, without its comments, docstrings and layout."""
    module, _, path = target.partition(":")
    node = ast.parse(sources(module.partition(".")[0])[module])
    for name in path.split("."):
        node = next(each for each in node.body if name in names_bound(each))
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
        del node.body[0]
    return re.findall(r"[^\s()'\"]", ast.unparse(node))  # Python's versions differ in those.


def names_bound(statement):
    imported = [each.asname or each.name for each in getattr(statement, "names", ())]
    assigned = [getattr(each, "id", None) for each in getattr(statement, "targets", ())]
    return [getattr(statement, "name", None), *imported, *assigned]


def bypasses(target):
    """Return the modules that could miss the patch: they import its name, or define it again."""
    module, _, path = target.partition(":")
    name, folder = path.rpartition(".")[2], module.rpartition(".")[0]
    pattern = rf"def {name}\(" if "." in path else rf"from {module} import[\s\w,(]*?\b{name}\b"
    within = folder if "." in path else module.partition(".")[0]
    found = sources(module.partition(".")[0]).items()
    return sorted(m for m, text in found if m.startswith(within) and re.search(pattern, text))


def checksum(patch):
    described = [(words_of(target), bypasses(target)) for target in patch.targets]
    return zlib.crc32(repr(described).encode())


@pytest.mark.parametrize("name", PATCHES)
def test_what_a_patch_replaces_has_not_changed(name):
    if not importlib.util.find_spec(package := PATCHES[name].targets[0].partition(".")[0]):
        pytest.skip(f"{package} is not installed")
    assert checksum(PATCHES[name]) == CHECKSUMS.get(name), PATCHES[name].reason


def assignments_to_keras(text):
    tree = ast.parse(text)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    theirs = {
        (alias.asname or alias.name).partition(".")[0]
        for node in imports
        for alias in node.names
        if re.match(r"keras(_hub)?\b", getattr(node, "module", None) or alias.name)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            changed = node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "setattr":
            changed = node.args[0]
        else:
            continue
        if ast.unparse(changed).partition(".")[0] in theirs:
            yield node.lineno


def test_no_other_module_assigns_to_keras():
    assert [*assignments_to_keras("from keras.src import losses\nlosses.Loss.call = None")] == [2]
    texts = {**sources("keras_gingham"), **sources("gingham")}.items()
    assert not [
        (name, at) for name, text in texts if "keras" in text for at in assignments_to_keras(text)
    ]


def definitions(target, name):
    """Return the code by which a class or a module defines a private name, or assigns it."""
    module, _, owner = target.partition(":")
    tree = ast.parse(sources(module.partition(".")[0])[module])
    tree = next((each for each in tree.body if owner in names_bound(each)), tree)
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            found.append(words_of(f"{module}:{owner}.{name}" if owner else f"{module}:{name}"))
        elif isinstance(node, ast.Assign) and re.search(rf"\b{name}\b", ast.unparse(node.targets)):
            found.append(re.findall(r"[^\s()'\"]", ast.unparse(node)))
    return found


@pytest.mark.parametrize("target", internals.PRIVATE)
def test_the_private_attributes_in_use_have_not_changed(target):
    if not importlib.util.find_spec(package := target.partition(".")[0]):
        pytest.skip(f"{package} is not installed")
    found = [definitions(target, f"_{name}") for name in internals.PRIVATE[target].split()]
    assert all(found), internals.PRIVATE[target]
    label = target.rstrip(":").replace(":", ".").rpartition(".")[2]
    assert zlib.crc32(repr(found).encode()) == PRIVATE_CHECKSUMS.get(label)


def private_names_of_others(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = node.args[0], getattr(node.args[1], "value", "")
        else:
            continue
        is_own = ast.unparse(owner) in ("self", "cls", "super()")
        if not is_own and re.fullmatch(r"_(?!gingham)[a-z]\w+", str(name)):
            yield name


def test_no_other_module_reaches_into_keras():
    assert [*private_names_of_others("a._b, self._c, getattr(d, '_e1'), f._g1")] == ["_e1", "_g1"]
    theirs = set(re.findall(r"(?:self\.|def )(_\w+)", "".join(sources("keras").values())))
    commands = {name: text for name, text in sources("gingham").items() if ".cli." in name}
    texts = {**sources("keras_gingham"), **commands}.items()
    assert not [(at, x) for at, text in texts for x in private_names_of_others(text) if x in theirs]
