"""Seeded changes to a file. Random bytes seldom get past a parser's syntax, so half of the changes keep to it."""

import io
import json
import pickletools
import re
import zipfile

import msgpack

_VALUES = [None, True, 0, 1, -1, 3, 1 << 40, (1 << 64) - 1, 0.5, "", "x", "0", [], [0], [[]], ["x"], {}, {"x": 1}]
_LITERALS = [repr(value).encode() for value in _VALUES]
_OPCODES = [
    *(b"N", b"\x88", b"K\0", b"K\3", b"J\xff\xff\xff\xff", b"\x8a\x09" + b"\x7f" * 9, b"F0.5\n"),
    *(b"X\0\0\0\0", b"X\1\0\0\0x", b"C\1x", b")", b"]", b"}", b"K\1\x85", b"]K\1a", b"cx\ny\n", b"cx\ny\n)R"),
]
_LITERAL = re.compile(rb"'[^']*'|\"[^\"]*\"|\([^()]*\)|\b(True|False|true|false|\d+)\b")


def mutate(content, chance):
    """`content` with one to four changes."""
    change = chance.choice([_change_byte, _change_value])
    for _ in range(chance.choice([1, 1, 2, 4])):
        content = change(content, chance) if content else b"\0"
    return content


def _change_byte(content, chance):
    at = chance.randrange(len(content))
    byte = chance.choice([chance.randrange(256), content[at] ^ 1 << chance.randrange(8)])
    return content[:at] + bytes([byte]) + content[at + 1 :]


def _change_value(content, chance):
    """One value becomes another, in whichever syntax the file has."""
    for change in (_in_zip, _in_npy, _in_json, _in_safetensors, _in_msgpack, _in_pickle):
        try:
            return change(content, chance)
        except Exception:  # not this syntax, or no longer
            continue
    return _in_text(content, chance) if content.isascii() else _change_byte(content, chance)


def _in_zip(content, chance):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        chosen = chance.choice([name for name in old.namelist() if name.endswith((".pkl", ".npy", ".json"))])
        for member in old.infolist():
            inner = old.read(member)
            new.writestr(member, _change_value(inner, chance) if member.filename == chosen else inner)
    return buffer.getvalue()


def _in_npy(content, chance):
    assert content.startswith(b"\x93NUMPY\1")
    end = 10 + int.from_bytes(content[8:10], "little")
    if b"'|O'" in content[:end] and chance.random() < 0.8:
        return content[:end] + _in_pickle(content[end:], chance)
    header = _in_text(content[10:end], chance)
    return content[:8] + len(header).to_bytes(2, "little") + header + content[end:]


def _in_json(content, chance):
    return json.dumps(_in_tree(json.loads(content), chance)).encode()


def _in_safetensors(content, chance):
    end = 8 + int.from_bytes(content[:8], "little")
    header = _in_json(content[8:end], chance)
    return len(header).to_bytes(8, "little") + header + content[end:]


def _in_msgpack(content, chance):
    return msgpack.packb(_in_tree(msgpack.unpackb(content, strict_map_key=False), chance))


def _in_tree(tree, chance):
    if isinstance(tree, msgpack.ExtType) and chance.random() < 0.5:
        return msgpack.ExtType(tree.code, _in_msgpack(tree.data, chance))
    if not isinstance(tree, dict | list) or not tree or chance.random() < 0.15:
        return chance.choice(_VALUES)
    tree, key = tree.copy(), chance.choice(list(tree if isinstance(tree, dict) else range(len(tree))))
    if chance.random() < 0.1:
        del tree[key]
    else:
        tree[key] = _in_tree(tree[key], chance)
    return tree


def _in_pickle(content, chance):
    """After an opcode, drop what it made or put something else in its place, in any of the file's pickles."""
    file, ends = io.BytesIO(content), []
    while not ends or content[file.tell() :].startswith(b"\x80"):
        ends += [file.tell() for opcode, _, _ in pickletools.genops(file) if opcode.stack_after]
    at, other = chance.choice(ends), chance.choice(_OPCODES)
    known = b"h" + bytes([chance.randrange(40)])  # an earlier object, which may make a cycle
    return content[:at] + chance.choice([b"0" + other, b"0" + other, b"0" + known, b"0", other]) + content[at:]


def _in_text(content, chance):
    start, stop = chance.choice([found.span() for found in _LITERAL.finditer(content)] or [(0, 0)])
    return content[:start] + chance.choice(_LITERALS) + content[stop:]
