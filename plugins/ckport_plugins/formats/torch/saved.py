"""The archives of `torch.save` and `torch.jit.save`: `data.pkl` names storages by key, and each is `data/KEY`."""

import re
from collections.abc import Callable
from typing import Any

from ckport import Damaged, Node, argument, note
from ckport.text import some

from ..pickle import Record, Unpickled
from .members import Members
from .modules import script_state_dict

RECORD = "ckport.json"  # torch reads only the members that it asks for
#: A script's code, with the example that it was traced on.
_NOT_DATA = re.compile(
    r"extra/(producer|mobile)_info\.json"
    r"|code/.*|(bytecode|traced_inputs)(\.pkl|/.*)|(mobile_debug_handles|callstack_debug_map)\.pkl"
)


def load_saved(members: Members, constants: bool) -> Unpickled:
    is_old = "tensors/0" in members or members.text("version") == "1\n"

    def load(stem: str) -> Unpickled:
        def member_for(key: str) -> str:
            return f"tensors/{key}" if is_old and f"{stem}/{key}" not in members else f"{stem}/{key}"  # as in torch 1.4

        return members.load(f"{stem}.pkl", lambda identifier: members.storage(identifier, member_for))

    saved = load("data")
    if "constants.pkl" in members and type(saved.root) is Record:
        saved.root = script_state(saved.root, load("constants").root, source_code(members, "code"), constants)
    saved.structure = members.text(RECORD)
    members.note_unread(_NOT_DATA)
    return saved


def source_code(members: Members, directory: str) -> Callable[[str], str]:
    """Gives the text of each of a script's Python modules."""
    return lambda module: members.text(f"{directory}/{module.replace('.', '/')}.py") or ""


def script_state(module: Record, constants: Any, code: Callable[[str], str], wants_constants: bool) -> Node:
    if type(constants) not in (tuple, list):
        raise Damaged("its constants.pkl holds no sequence")
    named = {f"CONSTANTS.c{index}": value for index, value in enumerate(constants)}
    return with_constants(script_state_dict(module, code), named, wants_constants, "script")


def with_constants(state: Node, constants: dict[str, Any], is_wanted: bool, owner: str) -> Node:
    """Constants would stop a strict `load_state_dict`. But freezing leaves nothing else: the weights are among them."""
    if not constants:
        return state
    if not state and not is_wanted:
        note(f"The {owner} has no parameters or buffers, as when it is frozen, so its constants were opened.")
    elif not is_wanted:
        asking = argument("src_format", "torch constants=true")
        note(f"The {owner}'s constants were left out: {some(constants)}. Pass {asking} for them.", loss=True)
        return state
    if twice := sorted(state.keys() & constants.keys()):
        raise Damaged(f"its weights and its constants both have {some(twice)}")
    return Node(state.kind, state | constants)
