"""Paths in the form that the QNN plugin can open on Windows too. The crate's npu/wrapper.rs and os/ do the same."""

import ctypes
import sys
from collections.abc import Iterable
from pathlib import Path

from qnn_llama.errors import UsageError

# A step's wrapper names each binary behind this, which means the wrapper's own folder. It leaves room for the
# native runtime to write another folder there, when a store has delivered the binaries in several.
FOLDER_ROOM = "." + "/" * 511
_DOC_STRING_TAG = bytes([13 << 3 | 2])  # field 13 of an AttributeProto


def plugin_folder(folder: Path) -> Path:
    """On Windows the plugin takes UTF-8 for the system's code page, so other letters than ASCII need short names."""
    folder = folder.absolute()
    if sys.platform == "win32" and not str(folder).isascii():
        short = ctypes.create_unicode_buffer(1 << 15)
        if ctypes.windll.kernel32.GetShortPathNameW(str(folder), short, len(short)) and short.value.isascii():
            return Path(short.value)
        raise UsageError(f"QNN can't open files in {folder}. Move them to a path of ASCII letters alone.")
    return folder


def without_room(wrapper: bytes, names: Iterable[str]) -> bytes:
    """Windows may refuse a path of over 260 characters. The room becomes a doc_string, so that no size changes."""

    def sized(text: bytes) -> bytes:
        return bytes([len(text) & 0x7F | 0x80, len(text) >> 7]) + text

    room = FOLDER_ROOM.encode()
    for name in map(str.encode, names):
        wrapper = wrapper.replace(sized(room + name), sized(name) + _DOC_STRING_TAG + sized(room[3:]))
    return wrapper
