"""Paths as the QNN plugin can open them on Windows."""

import onnx
from onnx import helper

from qnn_llama.targets.app.paths import FOLDER_ROOM, without_room


def test_a_wrapper_without_its_room_names_each_binary_alone():
    names = ["a.bin", "a.bin.bin"]
    nodes = [helper.make_node("EPContext", [], [], ep_cache_context=FOLDER_ROOM + name) for name in names]
    wrapper = helper.make_model(helper.make_graph(nodes, "g", [], [])).SerializeToString()
    nodes = onnx.load_from_string(without_room(wrapper, names)).graph.node
    assert [node.attribute[0].s.decode() for node in nodes] == names
